"""A second file of a table, from which the validation, calibration and test rows come."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError
from neuroevo.data.tables.columns import as_text, type_of
from neuroevo.data.tables.dataset import TableDataset
from neuroevo.data.tables.identifiers import linked
from neuroevo.data.tables.names import fold, listing
from neuroevo.data.tables.options import ReadOptions
from neuroevo.data.tables.roles import Table, group_labels
from neuroevo.data.tables.sentinels import check_numbers
from neuroevo.data.tables.structure import Notes
from neuroevo.data.task import Task


def with_held_out(task: Task, table: Table, path: str | Path, options: ReadOptions, match_case: bool) -> Task:
    """The file's columns are found by name, and get the types and the classes of `table`'s."""
    chosen = table.groups if table.groups is not None and table.groups.name is not None else None
    known = table.identifiers if chosen is None else chosen.to_frame()
    types = {name: type_of(one) for part in (table.features, known) for name, one in part.items()}
    types[table.target.name] = type_of(table.target)
    said = Notes()
    try:
        (whole,) = table.source.chunks(path, types, options, said, whole=True)
        frame = whole[whole[table.target.name].notna().to_numpy()]
        if frame.empty:
            raise InputError("No row has a target.")
        for name in (name for name in (*table.features, table.target.name) if types[name] == "number"):
            check_numbers(frame[name], options.missing != (), table.features.get(name, table.target))
        y = _targets(frame[table.target.name], task.classes, match_case)
        if chosen is not None:
            group_labels(frame[chosen.name])
    except InputError as error:
        raise InputError(f"In task.held_out: {error}") from None

    notes = [*task.notes, *(f"In task.held_out: {note}" for note in said.texts())]
    if unobserved := len(whole) - len(frame):
        notes.append(f"Left out {unobserved:,} of {len(whole):,} held-out rows, which have no target.")
    both = pd.concat([known[table.target.notna()], frame[known.columns]])
    groups = linked(both, str if match_case else fold)
    if shared := np.isin(groups[-len(frame) :], groups[: -len(frame)]).sum():
        notes.append(f"The split leaves out {shared:,} held-out rows whose {listing(known)} is in training.")
    return replace(
        task,
        held_out=TableDataset(table.source.attach(frame[list(table.features)].reset_index(drop=True)), y),
        held_out_ids=frame.index.to_numpy(),
        groups=groups if chosen is not None or groups.max() + 1 < len(groups) else None,
        notes=tuple(notes),
    )


def _targets(target: pd.Series, classes: tuple[str, ...], match_case: bool) -> np.ndarray:
    if not classes:
        return target.to_numpy(dtype=np.float64, copy=True)
    spelling = str if match_case else fold
    index = {spelling(name): number for number, name in enumerate(classes)}
    codes, values = pd.factorize(target)
    names = [as_text(value) for value in values]
    if unknown := [name for name in names if spelling(name) not in index]:
        raise InputError(
            f"The class {unknown[0]!r} is not one of the training table's: {listing(classes)}. "
            "Spell the classes alike, or add training rows of it."
        )
    return np.array([index[spelling(name)] for name in names], dtype=np.int64)[codes]

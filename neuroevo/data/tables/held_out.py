"""A second file of a table, from which the validation, calibration and test rows come."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from neuroevo.data.tables.columns import as_text, type_of
from neuroevo.data.tables.dataset import TableDataset
from neuroevo.data.tables.encoders import check_finite
from neuroevo.data.tables.names import fold, listing
from neuroevo.data.tables.options import ReadOptions
from neuroevo.data.tables.roles import Table, group_labels
from neuroevo.data.task import Task
from neuroevo.errors import InputError


def with_held_out(task: Task, table: Table, path: str | Path, options: ReadOptions, match_case: bool) -> Task:
    """The file's columns are found by name, and get the types and the classes of `table`'s."""
    columns = [*(table.features[name] for name in table.features), table.target, table.groups]
    types = {str(column.name): type_of(column) for column in columns if column is not None}
    spelling = str if match_case else fold
    try:
        whole = table.source.read(path, types, options)
        frame = whole[whole[table.target.name].notna().to_numpy()]
        if frame.empty:
            raise InputError("No row has a target.")
        for name in (name for name, kind in types.items() if kind == "number"):
            check_finite(frame[name])
        y = _targets(frame[table.target.name], task.classes, match_case)
        groups = [] if table.groups is None else list(map(spelling, group_labels(frame[table.groups.name])))
    except InputError as error:
        raise InputError(f"In task.held_out: {error}") from None

    notes = list(task.notes)
    if unobserved := len(whole) - len(frame):
        notes.append(f"Left out {unobserved:,} of {len(whole):,} held-out rows, which have no target.")
    if task.groups is not None and (shared := sorted(set(groups) & set(map(spelling, task.groups)))):
        raise InputError(
            f"split.group keeps a group in one part, but both files have {listing(shared, 3)}. "
            "Remove their rows from one file."
        )
    return replace(
        task,
        held_out=TableDataset(frame[list(table.features)].reset_index(drop=True), y),
        held_out_ids=frame.index.to_numpy(),
        groups=None if task.groups is None else np.concatenate([task.groups, groups]),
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

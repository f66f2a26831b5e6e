"""Sorting a file's columns into target, features, identifier and groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from neuroevo.data.tables.columns import ColumnType, as_text, place, type_columns, type_of
from neuroevo.data.tables.encoders import check_finite
from neuroevo.data.tables.identifiers import could_be_identifier, has_identifier_name, why_identifier
from neuroevo.data.tables.names import find_column, fold, listing
from neuroevo.data.tables.options import ReadOptions, as_list
from neuroevo.data.tables.reading import read_cells
from neuroevo.data.tables.source import Source
from neuroevo.errors import InputError

ColumnKey = str | int  # a name, or a position from 0


@dataclass(frozen=True, kw_only=True)
class Table:
    """Every member has one entry for each row of the file."""

    features: pd.DataFrame
    target: pd.Series
    ids: np.ndarray
    groups: pd.Series | None
    source: Source
    notes: tuple[str, ...]


def read_roles(
    path: str | Path,
    options: ReadOptions,
    *,
    target: ColumnKey,
    group: ColumnKey | None = None,
    ignore: Sequence[ColumnKey] = (),
    keep: Sequence[ColumnKey] = (),
    categorical: Sequence[ColumnKey] = (),
    match_case: bool = False,
) -> Table:
    chosen = {"task.ignore": ignore, "task.keep": keep, "task.categorical": categorical}
    known = [target, *as_list(group), *(column for columns in chosen.values() for column in as_list(columns))]
    cells = read_cells(path, options, known=[str(column) for column in known])
    names = list(cells.frame.columns)
    notes = list(cells.notes)
    if not cells.header:
        notes.append("The table has no header: columns are named by position, from 0.")

    target = find_column(target, names, "task.target")
    group = None if group is None else find_column(group, names, "split.group")
    ignored, kept, categories = (
        {find_column(column, names, setting) for column in as_list(columns)}
        for setting, columns in chosen.items()
    )
    if target in ignored or target == group:
        raise InputError(f"The target {target!r} cannot also be in task.ignore or split.group.")
    if ignored & kept:
        raise InputError(
            f"Both task.ignore and task.keep have {listing(sorted(ignored & kept))}. Choose one."
        )

    # Identifiers and groups are labels, whatever they look like: as floats, long ones would lose digits.
    labels = {name for name in names if has_identifier_name(name) or name == group} - kept - {target}
    types: dict[str, ColumnType] = dict.fromkeys(categories | labels, "category")
    used = [name for name in names if name not in ignored or name in labels]
    frame, spelling = type_columns(cells.frame[used], types, options, cells.separator)
    if not match_case:
        for name in used:
            if type_of(frame[name]) == "category" and name not in labels - {group}:
                frame[name] = _merge_spellings(frame[name], notes)

    features, identifiers = [], []
    for name in used:
        reason = None if name in kept or name == target else why_identifier(frame[name])
        if reason is not None:
            identifiers.append(name)
        if name == target or name in ignored:
            continue
        if name == group and name not in kept:
            notes.append(f"Column {name!r} groups the rows, and is not a feature.")
        elif reason is not None:
            notes.append(f"Left out column {name!r}: {reason}. To use it, add it to task.keep.")
        else:
            features.append(name)
            if name == names[0] and name not in kept and could_be_identifier(frame[name]):
                notes.append(f"Column {name!r} is a feature. If it identifies rows, add it to task.ignore.")
    for name in [*features, target]:
        if type_of(frame[name]) == "number":
            check_finite(frame[name])

    identifier = next((name for name in identifiers if frame[name].nunique() == len(frame)), None)
    source = Source(
        names=tuple(names),
        header=cells.header,
        target=target,
        identifier=identifier,
        decimal=spelling.decimal,
        day_first=spelling.day_first,
        missing=None if options.missing is None else tuple(map(str, options.missing)),
    )
    return Table(
        features=frame[features],
        target=frame[target],
        ids=np.arange(len(frame)) if identifier is None else cells.frame[identifier].to_numpy(),
        groups=None if group is None else frame[group],
        source=source,
        notes=tuple(notes),
    )


def group_labels(groups: pd.Series) -> np.ndarray:
    if groups.isna().any():
        raise InputError(f"{place(groups, groups.isna().argmax())} is empty, but split.group needs a value.")
    return np.array([as_text(value) for value in groups])


def _merge_spellings(column: pd.Series, notes: list[str]) -> pd.Series:
    """Spellings that differ in letter case, Unicode form or a final period become the most frequent."""
    usual: dict[str, str] = {}
    spellings = {text: usual.setdefault(fold(text), text) for text in column.value_counts().index}
    changed = [text for text, merged in spellings.items() if text != merged]
    if not changed:
        return column
    notes.append(
        f"Column {column.name!r}: {changed[0]!r} is read as {spellings[changed[0]]!r}. "
        "To tell them apart, set task.match_case=true."
    )
    return column.map(spellings)

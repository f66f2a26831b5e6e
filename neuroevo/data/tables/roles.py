"""Giving each column of a table its role: the target, a feature, an identifier, or the groups of the rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError
from neuroevo.data.rarity import min_holders
from neuroevo.data.tables.columns import (
    ColumnParser,
    ColumnType,
    as_text,
    check_numbers,
    is_whole,
    locate,
    type_of,
)
from neuroevo.data.tables.dataset import TableDataset
from neuroevo.data.tables.dates import is_unknown_zone
from neuroevo.data.tables.identifiers import (
    ALIKE,
    could_be_measured,
    find_identifiers,
    grouping_columns,
    is_named_as_id,
    linked_groups,
    names_subjects,
)
from neuroevo.data.tables.names import find_column, fold, listing
from neuroevo.data.tables.options import ReadOptions, as_list
from neuroevo.data.tables.reading import read_cells
from neuroevo.data.tables.source import Source, ids_of
from neuroevo.data.tables.structure import Notes
from neuroevo.data.tables.time_of_day import find_clock, join_clock
from neuroevo.data.task import Task

ColumnKey = str | int  # a name, or a position from 0
_QUOTED_SHARE = 0.05  # a note may quote a value only if this share of the rows hold it


@dataclass(frozen=True, kw_only=True)
class Table:
    """A table whose columns have their roles. The frames and arrays have one entry for each row."""

    features: pd.DataFrame
    target: pd.Series  # all missing if no column is the target
    ids: np.ndarray  # the values of the identifier column, or else `numbers`
    numbers: np.ndarray  # the row numbers, from 0
    groups: pd.Series | None  # the column of split.group, or a Series without a name if identifiers gave them
    identifiers: pd.DataFrame  # the columns that can link a held-out row to a training row
    source: Source
    notes: tuple[str, ...]


def read_roles(
    path: str | Path,
    options: ReadOptions,
    *,
    target: ColumnKey | None,
    group: ColumnKey | None = None,
    ignore: Sequence[ColumnKey] = (),
    keep: Sequence[ColumnKey] = (),
    categorical: Sequence[ColumnKey] = (),
    match_case: bool = False,
    is_series: bool = False,
) -> Table:
    """Read a table, parse its columns, and give each its role.

    `group` is the setting `split.group`. Without it, identifiers that repeat give the groups, unless the
    table `is_series`. conf/task/table.yaml describes the other arguments.
    """
    chosen = {"task.ignore": ignore, "task.keep": keep, "task.categorical": categorical}
    known = [column for columns in (target, group, *chosen.values()) for column in as_list(columns)]
    reader_notes = Notes()
    cells = read_cells(path, options, [str(column) for column in known], reader_notes)
    raw = cells.named(trim=True)
    names = list(raw.columns)
    notes = reader_notes.texts()
    if not cells.header:
        notes.append("The table has no header: columns are named by position, from 0.")
        if raw.shape != cells.frame.shape:
            notes.append("Positions do not count the empty columns at its edges.")

    target = None if target is None else find_column(target, names, "task.target")
    targets = set(as_list(target))
    group = None if group is None else find_column(group, names, "split.group")
    ignored, kept, categories = (
        {find_column(column, names, setting) for column in as_list(columns)}
        for setting, columns in chosen.items()
    )
    if targets & {*ignored, group}:
        raise InputError(f"The target {target!r} cannot also be in task.ignore or split.group.")
    if ignored & kept:
        raise InputError(f"Remove {listing(sorted(ignored & kept))} from either task.ignore or task.keep.")

    # Identifiers and groups are always read as text. As floats, long ones would lose digits.
    id_names = {name for name in names if is_named_as_id(raw[name]) or name == group} - kept - targets
    types: dict[str, ColumnType] = dict.fromkeys(categories | id_names, "category")
    if clock := find_clock(raw, ignored | kept | categories | targets | id_names, is_series):
        raw = join_clock(raw, *clock)
        notes.append(f"Column {clock[1]!r} is read as the time of day of {clock[0]!r}.")
    parser = ColumnParser(types, options, cells.separator)
    frame = parser.parse(raw.drop(columns=list(ignored - id_names)))
    for name, zones in parser.zones.items():
        notes += [
            f"Column {name!r} has the unknown time zone {zone}, so its times are not converted to UTC. "
            "Use the same zone in new files."
            for zone in filter(is_unknown_zone, zones)
        ]

    for name, column in frame.items():
        if not match_case and type_of(column) == "category" and name not in id_names - {group}:
            frame[name] = _merge_spellings(column, notes)
    unread = raw[[name for name in names if name in ignored - id_names]].astype(str)
    finds_groups = group is None and not is_series
    reasons = find_identifiers(frame.drop(columns=[*kept, *targets]), id_names, unread, finds_groups)
    frame = frame.join(unread[[name for name in unread if name in reasons]])

    features = []
    for name, column in frame.items():
        reason = None if reasons.get(name) == ALIKE and could_be_measured(column) else reasons.get(name)
        if name in ignored:
            continue
        if name == group and name not in kept:
            notes.append(f"Column {name!r} groups the rows, and is not a feature.")
        elif reason is not None:
            notes.append(f"Left out column {name!r}: {reason}. To use it, add it to task.keep.")
        else:
            features.append(name)
            if name in id_names:
                notes.append(f"Column {name!r} has too few values to group the split, so it is a category.")
            if type_of(column) == "number":
                check_numbers(column, codes=name not in kept and options.missing != ())

    identifiers = [name for name in names if name in reasons]
    grouped_by = grouping_columns(frame[identifiers], notes) if finds_groups else []
    groups = pd.Series(linked_groups(frame[grouped_by]), frame.index) if grouped_by else frame.get(group)
    identifier = next((name for name in identifiers if frame[name].nunique() == len(frame)), None)
    decimal = parser.usual_convention("number")
    source = Source(
        names=tuple(names),
        header=cells.header,
        target=target,
        identifier=identifier,
        decimal=decimal,
        day_first=parser.usual_convention("date"),
        missing=None if options.missing is None else tuple(map(str, options.missing)),
        whole=tuple(name for name in frame if decimal == "comma" and is_whole(frame[name])),
        clock=clock,
        kept_group=group if group in kept else None,
    )
    return Table(
        features=frame[[name for name in features if name != target]],
        target=pd.Series(np.nan, frame.index) if target is None else frame[target],
        ids=cells.numbers if identifier is None else ids_of(raw[identifier]),
        numbers=cells.numbers,
        groups=groups,
        identifiers=frame[[name for name in identifiers if name in grouped_by or names_subjects(name)]],
        source=source,
        notes=tuple(notes),
    )


def group_labels(groups: pd.Series) -> np.ndarray:
    """Return `[rows]` the group of each row as text. Refuse a row that has none."""
    if groups.isna().any():
        raise InputError(f"{locate(groups, groups.isna().argmax())} is empty, but split.group needs a value.")
    return np.array([as_text(value) for value in groups])


def _merge_spellings(column: pd.Series, notes: list[str]) -> pd.Series:
    """Merge categories that differ only as `fold` allows, under their most frequent spelling."""
    usual: dict[str, str] = {}
    spellings = {text: usual.setdefault(fold(text), text) for text in column.value_counts().index}
    changed = [text for text, merged in spellings.items() if text != merged]
    if not changed:
        return column
    merged = column.map(spellings)
    # A note is saved with the run, so it quotes only a value that many rows hold.
    counts = merged.value_counts()
    example = max(changed, key=lambda text: counts[spellings[text]])
    if counts[spellings[example]] >= max(2, min_holders(len(column)), _QUOTED_SHARE * len(column)):
        change = f"Column {column.name!r}: {example!r} is read as {spellings[example]!r}."
    else:
        cell = locate(column, int((column == example).argmax()))
        change = f"{cell} is read as another spelling in the column."
    notes.append(f"{change} To tell them apart, set task.match_case=true.")
    return merged


def with_held_out(task: Task, table: Table, path: str | Path, options: ReadOptions, match_case: bool) -> Task:
    """Return the task with the held-out rows of the file at `path`.

    The file's columns are found by name. They get the types and the classes of the training `table`.
    """
    chosen = table.groups if table.groups is not None and table.groups.name is not None else None
    known = table.identifiers if chosen is None else chosen.to_frame()
    types = {name: type_of(column) for part in (table.features, known) for name, column in part.items()}
    types[table.target.name] = type_of(table.target)
    reader_notes = Notes()
    try:
        (whole,) = table.source.chunks(path, types, options, reader_notes, whole=True)
        observed = np.flatnonzero(whole[table.target.name].notna())
        frame = whole.iloc[observed]
        if frame.empty:
            raise InputError("No row has a target.")
        for name in (name for name in (*table.features, table.target.name) if types[name] == "number"):
            check_numbers(frame[name], options.missing != (), table.features.get(name, table.target))
        y = _targets(frame[table.target.name], task.classes, match_case)
        if chosen is not None:
            group_labels(frame[chosen.name])
    except InputError as error:
        raise InputError(f"In task.held_out: {error}") from None

    notes = [*task.notes, *(f"In task.held_out: {note}" for note in reader_notes.texts())]
    if unobserved := len(whole) - len(frame):
        notes.append(f"Left out {unobserved:,} of {len(whole):,} held-out rows, which have no target.")
    both = pd.concat([known[table.target.notna()], frame[known.columns]])
    groups = linked_groups(both, str if match_case else fold)
    if shared := np.isin(groups[-len(frame) :], groups[: -len(frame)]).sum():
        notes.append(f"The split leaves out {shared:,} held-out rows whose {listing(known)} is in training.")
    features = table.source.attach(frame[list(table.features)].reset_index(drop=True))
    return replace(
        task,
        held_out=TableDataset(features, y, observed),
        held_out_ids=frame.index.to_numpy(),
        groups=groups if chosen is not None or groups.max() + 1 < len(groups) else None,
        notes=tuple(notes),
    )


def _targets(target: pd.Series, classes: tuple[str, ...], match_case: bool) -> np.ndarray:
    """Return the class index of each held-out row or, without classes, its value."""
    if not classes:
        return target.to_numpy(dtype=np.float64, copy=True)
    spelling = str if match_case else fold
    index = {spelling(name): number for number, name in enumerate(classes)}
    codes, values = pd.factorize(target)
    names = [as_text(value) for value in values]
    if unknown := [name for name in names if spelling(name) not in index]:
        raise InputError(
            f"The class {unknown[0]!r} is not one of the training table's: {listing(classes)}. "
            "Spell the classes the same way, or add training rows of it."
        )
    return np.array([index[spelling(name)] for name in names], dtype=np.int64)[codes]

"""`task=table`: a user's own table, for classification, regression or forecasting."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError, check_choice
from neuroevo.data.labels import WITHOUT_LABELS, too_many_classes
from neuroevo.data.tables import clock, targets
from neuroevo.data.tables.columns import as_text, type_of
from neuroevo.data.tables.dataset import TableDataset
from neuroevo.data.tables.files import MAX_CELLS
from neuroevo.data.tables.lags import NO_FORECAST, Lags, lag_name, longest_fill
from neuroevo.data.tables.options import ReadOptions
from neuroevo.data.tables.roles import ColumnKey, Table, group_labels, read_roles, with_held_out
from neuroevo.data.task import OTHER_KINDS, TRAINING, Kind, Purpose, Task, check_kind

_FORECAST_DEFAULTS = {"lags": 24, "outside_lags": 1, "horizon": 1}
_USUALLY_PRESENT = 0.95  # a forecast requires the columns that have a recent value in this share of the rows


def load(
    path: str | Path,
    target: ColumnKey | None = None,
    kind: Kind | Literal["binary"] | None = None,
    positive: str | float | None = None,
    ignore: Sequence[ColumnKey] = (),
    group: ColumnKey | None = None,
    *,
    held_out: str | Path | None = None,
    keep: Sequence[ColumnKey] = (),
    categorical: Sequence[ColumnKey] = (),
    match_case: bool = False,
    lags: int = _FORECAST_DEFAULTS["lags"],
    outside_lags: int = _FORECAST_DEFAULTS["outside_lags"],
    horizon: int = _FORECAST_DEFAULTS["horizon"],
    purpose: Purpose = TRAINING,
    **reading: Any,
) -> Task:
    """Build a task from a table file. conf/task/table.yaml describes the arguments.

    `reading` holds fields of `ReadOptions`, such as `header`.
    """
    if kind in OTHER_KINDS:
        check_kind(kind)
    if kind is not None:
        check_choice("task.kind", kind, ("classification", "binary", "regression", "forecast"))
    stated_kind = kind
    if kind == "binary":
        kind = "classification"
    is_log = purpose.is_log and held_out is None and kind in (None, "classification")
    if purpose.preprocessor:
        raise InputError(
            "fallback=hub reads text or images. For a column of texts, use task=text task.column=NAME."
        )
    if getattr(purpose.spec, "kind", None) in ("tagging", "ranking"):
        raise InputError(
            f"A row of a table has no tokens or documents. For the kind {purpose.spec.kind}, use task=text "
            "or task=torch."
        )
    if purpose.spec and held_out is not None:
        raise InputError("This kind needs no task.held_out. Append its rows to the table.")
    if target is None and not is_log:
        fix = "" if purpose.is_log else f" {WITHOUT_LABELS}."
        raise InputError(f"task.target has no value. Add task.target=... to the command.{fix}")
    for name, value in {"lags": lags, "outside_lags": outside_lags, "horizon": horizon}.items():
        if not isinstance(value, int) or value < 1:
            raise InputError(f"task.{name} must be a whole number from 1, not {value!r}.")
        if kind != "forecast" and value != _FORECAST_DEFAULTS[name]:
            raise InputError(f"task.{name} applies only with task.kind=forecast.")
    if positive is not None and kind not in (None, "classification"):
        raise InputError(f"task.positive names a class, so it does not apply to task.kind={kind}.")
    if group is not None and kind == "forecast":
        raise InputError("split.group does not apply to a forecast, which is one series, split by time.")
    if not isinstance(held_out, str | Path | None):
        raise InputError("With task=table, task.held_out is a file: write task.held_out=FILE.")
    if held_out is not None and kind == "forecast":
        raise InputError("A forecast is tested on the end of its series. Append task.held_out's rows to it.")
    if held_out is not None and Path(held_out).expanduser().resolve() == Path(path).expanduser().resolve():
        raise InputError("task.held_out is the training table itself. Name a file of other rows.")

    options = ReadOptions(**reading)
    table = read_roles(
        path,
        options,
        target=target,
        group=group,
        ignore=ignore,
        keep=keep,
        categorical=categorical,
        match_case=match_case,
        is_series=kind == "forecast",
    )
    if purpose.spec:
        return replace(_unlabelled_task(Path(path).stem, table), spec=purpose.spec)
    if is_log:
        return _with_stated_kind(_log_task(Path(path).stem, table, positive), stated_kind)
    _check_target(table.target, kind)
    if kind == "forecast":
        return _forecast_task(Path(path).stem, table, lags, outside_lags, horizon)
    task = _with_stated_kind(_plain_task(Path(path).stem, table, kind, positive), stated_kind)
    if stated_kind == "binary" and len(task.classes) != 2:
        raise InputError(
            f"task.kind=binary needs two classes, but the target {table.target.name!r} has "
            f"{len(task.classes)}. Set task.kind=classification."
        )
    return task if held_out is None else with_held_out(task, table, held_out, options, match_case)


def _with_stated_kind(task: Task, stated_kind: str | None) -> Task:
    """Record the user's `task.kind`. With "binary", also put the positive class second.

    A model's single output is read as the score of the second class. Classes 0 and 1 keep their numbers.
    """
    task = replace(task, stated_kind=stated_kind)
    if stated_kind != "binary" or task.classes[:1] != (task.positive,) or task.classes == ("0", "1"):
        return task
    assert isinstance(task.train, TableDataset)
    train = TableDataset(task.train.frame, 1 - task.train.y, task.train.numbers)
    return replace(task, train=train, classes=task.classes[::-1])


def _check_target(target: pd.Series, kind: Kind | None) -> None:
    """Refuse a target that is constant, or whose type does not suit the kind of task."""
    values = target.dropna().unique()
    if len(values) < 2:
        fault = f"is always {as_text(values[0])!r}" if len(values) else "is empty"
        raise InputError(
            f"The target {target.name!r} {fault}, so there is nothing to learn. Check task.target."
        )
    if type_of(target) == "date":
        raise InputError(
            f"The target {target.name!r} holds dates, not classes or numbers. Check task.target."
        )
    if kind in ("regression", "forecast") and type_of(target) != "number":
        raise InputError(
            f"task.kind={kind} needs numbers, but the target {target.name!r} has text such as {values[0]!r}."
        )


def _unobserved_note(target: pd.Series) -> list[str]:
    count = target.isna().sum()
    return [f"Left out {count:,} of {len(target):,} rows, which have no target."] if count else []


def _log_task(name: str, table: Table, positive: object) -> Task:
    """Build the task for a log of inputs, which keeps every row.

    The target is used as labels only if it holds a class for each row.
    """
    target = table.target
    notes = table.notes
    numbers = type_of(target) == "number" and not (target % 1).any()
    fits = target.notna().all() and not too_many_classes(target.nunique(), len(target))
    if fits and (numbers or type_of(target) == "category"):
        return _plain_task(name, table, "classification", positive)
    if target.name is not None:
        notes += (f"The labels are not used, because {target.name!r} does not hold a class for every row.",)
    return _unlabelled_task(name, replace(table, notes=notes))


def _unlabelled_task(name: str, table: Table) -> Task:
    blank = replace(table, target=pd.Series(0, table.target.index))
    return replace(_plain_task(name, blank, "classification", None), classes=(), labelled=False)


def _plain_task(name: str, table: Table, kind: Kind | None, positive: object) -> Task:
    """Build a classification or regression task from the rows that have a target."""
    if table.features.columns.empty:
        sentences = [
            "The table has no feature column.",
            *table.notes,
            "For a series, set task.kind=forecast.",
        ]
        raise InputError(" ".join(sentences))
    notes = [*table.notes, *_unobserved_note(table.target)]
    observed = table.target.notna().to_numpy()
    target = table.target[observed]
    if kind is None:
        kind = "classification" if positive is not None or targets.holds_classes(target) else "regression"

    classes: tuple[str, ...] = ()
    positive_class = None
    if kind == "regression":
        y = target.to_numpy(dtype=np.float64, copy=True)
    else:
        y, classes = targets.number_classes(target)
        if positive is not None:
            positive_class = targets.find_positive(positive, classes)
        elif len(classes) == 2:
            positive_class = targets.usual_positive(y, classes)
            notes.append(f"The positive class is {positive_class!r}. To change it, set task.positive.")
    frame = table.source.attach(table.features[observed].reset_index(drop=True))
    return Task(
        name=name,
        train=TableDataset(frame, y, table.numbers[observed]),
        kind=kind,
        classes=classes,
        positive=positive_class,
        features=tuple(frame.columns),
        ids=table.ids[observed],
        groups=None if table.groups is None else group_labels(table.groups[observed]),
        notes=tuple(notes),
    )


def _forecast_task(name: str, table: Table, target_lags: int, outside_lags: int, horizon: int) -> Task:
    """Build a forecasting task, with a row of lagged values for each time that can be forecast and scored."""
    target = str(table.target.name)
    dates = [column for column in table.features if type_of(table.features[column]) == "date"]
    counts = {target: target_lags}
    counts |= {column: 1 if column in dates else outside_lags for column in table.features}
    lags = Lags(
        target=target,
        counts=counts,
        horizon=horizon,
        time=dates[0] if dates else None,
        time_parts={} if dates else clock.find_time_parts(table.features),
    )
    if table.target.count() <= lags.history + horizon:
        raise InputError(
            f"{table.target.count()} values are too few for {lags.history} lags and a horizon of {horizon}. "
            "Lower task.lags or task.horizon."
        )
    if len(table.target) * sum(counts.values()) > MAX_CELLS:
        raise InputError(f"The lags make over {MAX_CELLS:,} cells. Lower task.lags or task.outside_lags.")

    series = lags.in_order(pd.concat([table.target, table.features], axis=1))
    lags = replace(lags, required=[target, *_usually_present(series.drop(columns=target), outside_lags)])
    lags = lags.with_steps(series)
    frame = lags.apply(series)
    future = lags.future(series)[-len(frame) :]
    causes = frame.pop(NO_FORECAST)[~np.isnan(future)]
    scored = frame.index.isin(causes.index[causes == ""])
    rows = table.target.index.get_indexer(frame.index)  # the positions of the lagged rows in the file
    ids = table.ids[rows] if lags.time is None else series[lags.time].astype(str).to_numpy()[-len(frame) :]

    cause_counts = causes[causes != ""].value_counts()
    left_out = [f"Left out {count:,} rows: {cause}." for cause, count in cause_counts.items()]
    if scored.sum() < 2:
        sentences = ["The series has too many gaps.", *left_out, "Lower task.lags, or fill the gaps."]
        raise InputError(" ".join(sentences))
    unobserved = _unobserved_note(pd.Series(future[:-horizon]))
    notes = [*table.notes, *_order_notes(series, lags), *unobserved, *left_out]
    frame = replace(table.source, lags=lags).attach(frame[scored].reset_index(drop=True))
    return Task(
        name=name,
        train=TableDataset(frame, future[scored], table.numbers[rows][scored]),
        kind="forecast",
        features=tuple(frame.columns),
        ids=ids[scored],
        last_value=frame[lag_name(target, 0)].to_numpy(copy=True),
        # The last horizon - 1 targets of a part of the split are not yet known when the next part begins.
        gap=horizon - 1,
        notes=tuple(notes),
    )


def _usually_present(outside: pd.DataFrame, count: int) -> list[str]:
    """Return the columns of numbers that rarely have long gaps. A model learns to do without the others."""
    early = outside.head(len(outside) // 2).select_dtypes("number")  # later rows are for testing
    present = early.ffill(limit=longest_fill(count)).notna().mean()
    return list(present.index[present >= _USUALLY_PRESENT])


def _order_notes(series: pd.DataFrame, lags: Lags) -> list[str]:
    """Return the notes on how the rows were put in order."""
    if lags.step is None:
        notes = ["There is no date column: rows are taken to be evenly spaced, oldest first."]
        if any(clock.holds_serial_dates("date", column) for _, column in series.iloc[:, 1:].items()):
            notes.append("If a column holds a spreadsheet's day numbers, name it date to read it as dates.")
        if np.ptp(series.index) >= len(series):
            notes.append("Empty lines are not steps of the series. Write NA for a missing value.")
        return notes
    columns = ", ".join(map(repr, lags.time_parts.values() or [lags.time]))
    notes = [] if lags.even else [f"The times in {columns} are not evenly spaced, so each row is one step."]
    if not series.index.is_monotonic_increasing:
        notes.append(f"Sorted the rows by {columns}, oldest first.")
    return notes

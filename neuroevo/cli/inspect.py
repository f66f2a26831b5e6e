"""`neuroevo inspect`: shows the data as a run would read and split it, without any training."""

from collections.abc import Iterator, Sequence
from functools import partial

import pandas as pd
from rich.cells import cell_len, set_cell_size

from neuroevo.cascade.models.settings import OwnModelError
from neuroevo.cascade.risk import least_budget
from neuroevo.cli import control
from neuroevo.cli.arguments import parse, path
from neuroevo.cli.config import composed, is_gym, settings_of, task_of
from neuroevo.cli.forms import form_lines
from neuroevo.cli.predict import LOADING, given
from neuroevo.core.errors import InputError
from neuroevo.data.log import as_log
from neuroevo.data.splits import Parts, Splits
from neuroevo.data.tables.columns import type_of
from neuroevo.data.tables.dataset import TableDataset
from neuroevo.data.tables.encoding import TableEncoding
from neuroevo.data.tables.names import listing
from neuroevo.pipeline.checks import check
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.fallback import with_own_classes
from neuroevo.pipeline.splitting import splitter_for
from neuroevo.runs.storage import REPORT, load_cascade


def main(arguments: list[str]) -> None:
    """Describe a task or, given only the folder of a finished run, the form in which its models run here."""
    if flags := [argument for argument in arguments if argument.startswith("-")]:
        raise InputError(f"inspect takes only KEY=VALUE settings, for one task; {flags[0]} belongs to run.")
    if _names_finished_run(arguments):
        settings = parse(arguments, {"run_dir": path}, LOADING, "neuroevo inspect run_dir=DIR")
        load = partial(load_cascade, settings["run_dir"], **given(settings, LOADING))
        try:
            cascade = load()
        except OwnModelError:  # most stages run without the user's fallback
            cascade = load(stages_only=True)
        print(*form_lines(cascade), sep="\n")
        return
    _inspect_task(arguments)


def _names_finished_run(arguments: list[str]) -> bool:
    values = dict(argument.partition("=")[::2] for argument in arguments)
    is_only_a_run = "run_dir" in values and values.keys() <= {"run_dir", *LOADING}
    return is_only_a_run and (path(values["run_dir"]) / REPORT).is_file()


def _inspect_task(arguments: list[str]) -> None:
    """Print the inputs, the columns and the split of a task, and whether its budget can be certified."""
    config = composed(arguments)
    if is_gym(config):
        print(*control.overview(control.prepared(config, arguments)), sep="\n")
        return
    settings = settings_of(config)
    task = task_of(config)
    # The notes come first, as they often explain a refusal below.
    for note in task.notes:
        print(f"Note: {note}")
    splitter = splitter_for(task, settings)
    folds = settings.split.folds
    splits = splitter.whole(settings.certified)
    print(*_overview(splits), sep="\n")
    if isinstance(task.train, TableDataset) and splits.encoding:
        print("", *_aligned(_columns(task.train.frame, splits.encoding)), sep="\n")
    print("", *_aligned(_parts(splits)), "", sep="\n")
    if folds:
        sizes = [len(fold.test) for fold in splitter.folds()]
        print(f"Tested by cross-validation: {folds} folds of {min(sizes):,} to {max(sizes):,} rows.")
    print(" ".join(splits.notes) or "No duplicate rows across the splits.")
    print(_verdict(Context(splits, settings)))


def _overview(splits: Splits) -> Iterator[str]:
    task = splits.task
    x = splits.train.x
    kind = task.spec.kind if task.spec else task.kind
    yield f"{task.name}: {kind}, {sum(len(getattr(splits, name)) for name in Parts._fields):,} rows"
    if not as_log(x).in_memory:
        yield f"Inputs: {as_log(x).layout}"
    elif splits.encoding is None:
        yield f"Inputs: shape {list(x.shape[1:])}, from {x.min():.4g} to {x.max():.4g} in training"
    else:
        yield f"Inputs: {x.shape[1]:,} features from {len(splits.encoding.columns):,} columns"
        if target := splits.encoding.source.target:
            yield f"Target: column {target!r}"
    if task.preprocessor:
        yield f"They are made from {task.preprocessor.reads}, in the hub model's own way"
    if task.spec:
        yield f"Kind of output: {task.spec.kind}, which needs no labels"
    elif not task.labelled:
        yield "Labels: none, so the classes will be the fallback's outputs"
    if task.classes:
        yield f"Classes: {len(task.classes):,}" + (f", {task.positive!r} positive" if task.positive else "")


def _columns(frame: pd.DataFrame, encoding: TableEncoding) -> list[list[str]]:
    rows = [["Column", "Type", "Missing", "Values", "Encoding"]]
    for column in encoding.columns:
        values = frame[column.name].dropna()
        missing = f"{len(frame) - len(values):,}"
        rows.append([column.name, column.type, missing, _range_of(values), encoding.describe(column)])
    return rows


def _range_of(values: pd.Series) -> str:
    """Describe a column by its most frequent categories, or by its lowest and highest value."""
    if values.empty or type_of(values) == "category":
        return listing(values.value_counts().index, 3)
    if type_of(values) == "date":
        return f"{values.min()} to {values.max()}".replace(" 00:00:00", "")
    return f"{values.min():.7g} to {values.max():.7g}"


def _parts(splits: Splits) -> list[list[str]]:
    """Return a table with a column for each part of the split: its size, and its classes or targets."""
    targets = {name: y for name in Parts._fields if len(y := getattr(splits, name).y)}
    rows = [["", *targets], ["Rows", *(f"{len(y):,}" for y in targets.values())]]
    if classes := splits.task.classes:
        counts = [y.bincount(minlength=len(classes)).tolist() for y in targets.values()]
        rows += [[f"  {name}", *(f"{n:,}" for n in row)] for name, *row in zip(classes, *counts, strict=True)]
    elif splits.task.labelled:
        for name in ("min", "mean", "max"):
            rows.append([f"  target {name}", *(f"{getattr(y, name)():.6g}" for y in targets.values())])
    return rows


def _verdict(context: Context) -> str:
    """Run the checks that a run begins with, and describe their result."""
    settings = context.settings
    rows = len(context.splits.calibration.independent)
    try:
        context = with_own_classes(context)
        check(context)
    except InputError as error:
        return f"A run would stop. {error}"
    if not settings.certified:
        return f"Nothing is certified, as {'certify=false' if settings.has_fallback else 'fallback=none'}."
    name = "max_disagreement" if settings.max_disagreement else "max_added_error"
    return (
        f"{name}={settings.budget:g} can be certified: {rows:,} calibration rows "
        f"allow as little as {least_budget(rows, context.budget.delta):g}."
    )


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a table as aligned lines. Unlike a table of rich, they never shorten a name to fit."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(set_cell_size, row, widths)).rstrip() for row in rows]

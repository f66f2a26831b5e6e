"""Splitting a task into the rows of each fit, and noting the settings that will have no effect."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.progress import Progress
from neuroevo.core.ranks import Ranks
from neuroevo.data.splits import Splits, SplitSettings
from neuroevo.data.splitter import Splitter
from neuroevo.data.task import Task
from neuroevo.evolve.fitness import MADE_FOR_DONT_KNOW
from neuroevo.pipeline.agreement import check_agreement
from neuroevo.pipeline.clock import table_for
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.settings import Settings
from neuroevo.runs.storage import split_format
from neuroevo.runs.unfinished import format_of_fallback

WANTED_DISAGREEMENTS = 12  # the budget should allow so many among the calibration rows
MAX_CALIBRATION_SHARE = 0.35
INCOMPLETE_TABLE = (
    "serve.latency_table lacks some of the times that this run needs, so those are measured on this machine. "
    "The result may differ from that of the table's run."
)
CERTIFYING_KEYS = "cost serve.batch_size serve.latency_table split.near_duplicates"
TRAINING_KEYS = "fallback.epochs fallback.batch_size fallback.learning_rate fallback.weight_decay"


def contexts(
    task: Task, settings: Settings, progress: Progress, checkpoints: Checkpoints, ranks: Ranks
) -> tuple[Context, Iterator[Context]]:
    """Return the context of the fit on all the rows, and one for each fold of a cross-validation."""
    device = settings.torch_device(ranks.local_rank)
    latency = table_for(settings, checkpoints, ranks)
    splitter = splitter_for(task, settings, ranks.first(lambda: _format_of_fallback(settings, checkpoints)))
    folds = list(splitter.folds()) if settings.split.folds else []
    splits = splitter.whole(settings.certified).to(device)
    check_agreement(splits, settings, ranks)
    splits = with_notes(splits, settings, progress)
    context = Context(splits, settings, progress, checkpoints, ranks, latency=latency)
    if settings.serve.latency_table:
        latency.when_incomplete = partial(context.note, INCOMPLETE_TABLE)

    def by_fold() -> Iterator[Context]:
        for number, parts in enumerate(folds, 1):
            progress.say(f"Fold {number} of {len(folds)}")
            own = checkpoints.within(f"fold{number}")
            rows = splitter.splits(parts).to(device)
            yield replace(context, splits=rows, checkpoints=own, progress=progress.without_log())

    return context, by_fold()


def _format_of_fallback(settings: Settings, checkpoints: Checkpoints) -> int | None:
    """Return the older run format whose split trained the built-in fallback, if it comes from such a run."""
    reused = settings.fallback.reuse
    return split_format(reused) if reused else format_of_fallback(checkpoints)


def splitter_for(task: Task, settings: Settings, as_in_format: int | None = None) -> Splitter:
    """Return the splitter for a run. `as_in_format` asks for the split of an older run format.

    A short log gives a larger share to calibration, because more rows there allow looser thresholds.
    """
    split = settings.split
    is_log = bool(settings.max_disagreement) and settings.fallback.is_own
    splitter = Splitter(task, split, as_in_format, is_log)
    if is_log and task.held_out is None and split.calibration == SplitSettings.calibration:
        wanted = WANTED_DISAGREEMENTS / settings.budget / splitter.n_distinct()
        share = min(max(wanted, split.calibration), MAX_CALIBRATION_SHARE)
        splitter.settings = replace(split, calibration=share)
    return splitter


def with_notes(splits: Splits, settings: Settings, progress: Progress) -> Splits:
    """Show the notes on the split and the settings, and add them to the task's notes for the report."""
    notes = [*splits.notes, *idle_settings(settings, splits)]
    if settings.split.folds and splits.task.test is not None:
        notes.append("split.folds tests on the training data in turn; the task's own test set is not used.")
    for note in notes:
        progress.say(f"Note: {note}")
    return replace(splits, task=replace(splits.task, notes=(*splits.task.notes, *notes)))


def idle_settings(settings: Settings, splits: Splits) -> Iterator[str]:
    """Yield a sentence for each setting that the user has changed, but that has no effect in this run."""
    objective = settings.objective
    alone = objective.scoring == "auto" and not settings.certified and objective.dont_know
    competitive = alone or objective.scoring in ("competitive", "soft_competitive")
    dont_know = (
        objective.scoring in MADE_FOR_DONT_KNOW if objective.dont_know is None else objective.dont_know
    )
    # Each rule has a condition under which the settings are used, their keys, and the words for the note.
    rules: list[tuple[Any, str, str]] = [
        (competitive, "objective.runner_up_cost", "without competitive scoring"),
        (
            competitive and dont_know,
            "objective.max_unknown objective.min_correct",
            'without competitive scoring and a "don\'t know" output',
        ),
        (
            dont_know or (competitive and objective.min_margin),
            "objective.unknown_cost",
            'without a "don\'t know" output',
        ),
        (not settings.has_fallback, "search.edge_cost", "where the fallback's cost sets the cost of an edge"),
        (settings.certified, CERTIFYING_KEYS, "without a certified cascade"),
        (settings.has_fallback, TRAINING_KEYS, "without a fallback"),
        (not settings.fallback.reuse, TRAINING_KEYS, "as the fallback is reused"),
        (
            not splits.task.spec,
            "ensemble.members ensemble.combiner",
            "as only classifiers' nets form ensembles",
        ),
        (
            not splits.task.spec or splits.task.spec.kind in ("multilabel", "tagging"),
            "max_class_loss",
            "on answers without classes",
        ),
        (splits.train.x.ndim == 4, "pooling.size pooling.kind", "on vectors"),
        (splits.task.test is None, "split.test", "as the task has its own test set"),
        (splits.task.test is not None or not settings.split.folds, "split.test", "with split.folds"),
    ]
    for used, keys, reason in rules:
        for key in keys.split():
            if not used and _changed(settings, key):
                yield f"{key} has no effect {reason}."


def _changed(settings: Settings, key: str) -> bool:
    group, _, name = key.rpartition(".")
    owner = getattr(settings, group) if group else settings
    return getattr(owner, name) != getattr(type(owner), name)

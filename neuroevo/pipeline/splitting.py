"""From a task to the rows of each fit."""

from collections.abc import Iterator
from dataclasses import replace

from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.progress import Progress
from neuroevo.core.ranks import Ranks
from neuroevo.data.splits import Splitter
from neuroevo.data.task import Task
from neuroevo.pipeline.agreement import check_agreement
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.notes import with_notes
from neuroevo.pipeline.settings import Settings
from neuroevo.runs.unfinished import splits_by_row


def contexts(
    task: Task, settings: Settings, progress: Progress, checkpoints: Checkpoints, ranks: Ranks
) -> tuple[Context, Iterator[Context]]:
    """The context of the fit on all rows, and one for each fold."""
    device = settings.torch_device(ranks.local_rank)
    splitter = Splitter(task, settings.split, by_row=ranks.first(lambda: splits_by_row(checkpoints)))
    folds = list(splitter.folds()) if settings.split.folds else []
    splits = splitter.whole(settings.certified).to(device)
    check_agreement(splits, settings, ranks)
    context = Context(with_notes(splits, settings, progress), settings, progress, checkpoints, ranks)

    def by_fold() -> Iterator[Context]:
        for number, parts in enumerate(folds, 1):
            progress.say(f"Fold {number} of {len(folds)}")
            own = checkpoints.within(f"fold{number}")
            yield replace(context, splits=splitter.splits(parts).to(device), checkpoints=own)

    return context, by_fold()

"""The whole product, from a task to a tested model."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import pandas as pd

from neuroevo.candidates.ensemble.build import Ensembles
from neuroevo.cascade.assemble import Assembly, Guarantee
from neuroevo.cascade.module import Cascade
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.errors import InputError
from neuroevo.core.progress import Progress
from neuroevo.core.ranks import Ranks
from neuroevo.data.splits import Splitter
from neuroevo.data.task import Task
from neuroevo.measure.search_cost import SearchCost, Stopwatch
from neuroevo.pipeline.agreement import check_agreement
from neuroevo.pipeline.checks import check
from neuroevo.pipeline.context import Context, History
from neuroevo.pipeline.cost import search_cost
from neuroevo.pipeline.fallback import Fallback, get_fallback
from neuroevo.pipeline.notes import with_notes
from neuroevo.pipeline.pool import Pool, combine, fill_pool, refit_families
from neuroevo.pipeline.rivals import get_rivals
from neuroevo.pipeline.settings import Settings
from neuroevo.pipeline.stages import assemble
from neuroevo.report.figures import build_report
from neuroevo.report.outcomes import outcomes_on_test
from neuroevo.report.result import Result
from neuroevo.runs.unfinished import splits_by_row


class Fitted(NamedTuple):
    assembly: Assembly
    fallback: Fallback
    pool: Pool
    ensembles: Ensembles | None
    history: History
    cost: SearchCost

    @property
    def cascade(self) -> Cascade:
        return self.assembly.cascade

    @property
    def guarantee(self) -> Guarantee | None:
        return self.assembly.guarantee

    def tested(self, job: Context) -> pd.DataFrame:
        return outcomes_on_test(self.cascade, job.splits, self.pool.parts, self.ensembles, job.class_weights)


def fit(job: Context) -> Fitted:
    """Everything that learns or chooses. It never reads the test rows."""
    check(job)
    fallback = get_fallback(job)
    stopwatch = Stopwatch(job.checkpoints, job.ranks.size)  # only now: training is no cost of the search
    job = replace(job, checkpoints=stopwatch.checkpoints)
    pool = fill_pool(job, fallback)
    job = replace(job, ranks=Ranks())  # the rest is rank 0's alone
    ensembles = combine(job, pool)
    pool = refit_families(job, pool)
    assembly = assemble(job, pool, ensembles)
    history = [*fallback.history, *pool.history, *(ensembles.history if ensembles else [])]
    return Fitted(assembly, fallback, pool, ensembles, history, search_cost(job, pool, stopwatch))


def run(
    task: Task,
    settings: Settings,
    progress: Progress | None = None,
    checkpoints: Checkpoints | None = None,
    ranks: Ranks | None = None,
) -> Result:
    """With `split.folds`, each fold is fitted and tested apart, and the model kept is fitted on all rows.

    Of several `ranks`, rank 0 calls this, and the others `assist`.
    """
    if checkpoints is None and settings.logger != "csv":
        raise InputError(f"logger={settings.logger} writes into the run folder. Set run_dir.")
    job, folds = _jobs(task, settings, progress or Progress(), checkpoints or Checkpoints(), ranks or Ranks())
    by_fold = [fit(fold).tested(fold).assign(fold=number) for number, fold in enumerate(folds, 1)]
    fitted, splits = fit(job), job.splits
    rivals = get_rivals(job, fitted.fallback, fitted.pool.goal.lessons) if settings.rivals else None
    outcomes = pd.concat(by_fold, ignore_index=True) if by_fold else fitted.tested(job)

    report = build_report(fitted.assembly, fitted.pool.parts, splits, outcomes, fitted.cost, rivals)
    fitted.cascade.report = report
    keeps_rows = task.public if settings.keep_rows is None else settings.keep_rows
    return Result(fitted.cascade, report, fitted.history, outcomes, splits, keeps_rows)


def assist(task: Task, settings: Settings, ranks: Ranks) -> Fallback:
    """A further rank's part in `run`: the shared steps of each `fit`. It writes and prints nothing."""
    whole, folds = _jobs(task, settings, Progress(), Checkpoints(), ranks)
    for job in chain(folds, [whole]):
        check(job)
        fill_pool(job, fallback := get_fallback(job))
    return fallback


def _jobs(
    task: Task, settings: Settings, progress: Progress, checkpoints: Checkpoints, ranks: Ranks
) -> tuple[Context, Iterator[Context]]:
    """The job on all rows, and one for each fold."""
    device = settings.torch_device(ranks.local_rank)
    splitter = Splitter(task, settings.split, by_row=ranks.first(lambda: splits_by_row(checkpoints)))
    folds = list(splitter.folds()) if settings.split.folds else []
    splits = splitter.splits(splitter.parts(calibrate=settings.certified, test=not folds)).to(device)
    check_agreement(splits, settings, ranks)
    job = Context(with_notes(splits, settings, progress), settings, progress, checkpoints, ranks)

    def by_fold() -> Iterator[Context]:
        for number, parts in enumerate(folds, 1):
            progress.say(f"Fold {number} of {len(folds)}")
            own = checkpoints.within(f"fold{number}")
            yield replace(job, splits=splitter.splits(parts).to(device), checkpoints=own)

    return job, by_fold()

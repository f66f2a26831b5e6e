"""The whole product, from a task to a tested model."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import pandas as pd

from neuroevo import steps
from neuroevo.cascade.assemble import Assembly, Guarantee
from neuroevo.cascade.module import Cascade
from neuroevo.checkpoints import Checkpoints
from neuroevo.data.splits import Splits, Splitter
from neuroevo.data.task import Task
from neuroevo.ensemble.build import Ensembles
from neuroevo.errors import InputError
from neuroevo.measure.search_cost import SearchCost, Stopwatch
from neuroevo.progress import Progress
from neuroevo.ranks import Ranks
from neuroevo.runs.outcomes import outcomes_on_test
from neuroevo.runs.report import build_report
from neuroevo.runs.unfinished import splits_by_row
from neuroevo.settings import Settings


class Fitted(NamedTuple):
    assembly: Assembly
    fallback: steps.Fallback
    pool: steps.Pool
    ensembles: Ensembles | None
    history: steps.History
    cost: SearchCost

    @property
    def cascade(self) -> Cascade:
        return self.assembly.cascade

    @property
    def guarantee(self) -> Guarantee | None:
        return self.assembly.guarantee

    def tested(self, job: steps.Job) -> pd.DataFrame:
        return outcomes_on_test(self.cascade, job.splits, self.pool.parts, self.ensembles, job.class_weights)


class Result(NamedTuple):
    cascade: Cascade
    report: dict[str, Any]
    history: steps.History
    outcomes: pd.DataFrame  # a row for each test sample
    splits: Splits
    settings: Settings

    @property
    def keeps_rows(self) -> bool:
        return self.splits.task.public if self.settings.keep_rows is None else self.settings.keep_rows


def fit(job: steps.Job) -> Fitted:
    """Everything that learns or chooses. It never reads the test rows."""
    steps.check(job)
    fallback = steps.get_fallback(job)
    stopwatch = Stopwatch(job.checkpoints, job.ranks.size)  # only now: training is no cost of the search
    job = replace(job, checkpoints=stopwatch.checkpoints)
    pool = steps.fill_pool(job, fallback)
    job = replace(job, ranks=Ranks())  # the rest is rank 0's alone
    ensembles = steps.combine(job, pool)
    pool = steps.refit_families(job, pool)
    assembly = steps.assemble(job, pool, ensembles)
    history = [*fallback.history, *pool.history, *(ensembles.history if ensembles else [])]
    return Fitted(assembly, fallback, pool, ensembles, history, steps.search_cost(job, pool, stopwatch))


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
    rivals = steps.get_rivals(job, fitted.fallback, fitted.pool.goal.lessons) if settings.rivals else None
    outcomes = pd.concat(by_fold, ignore_index=True) if by_fold else fitted.tested(job)

    report = build_report(fitted.assembly, fitted.pool.parts, splits, outcomes, fitted.cost, rivals)
    fitted.cascade.report = report
    return Result(fitted.cascade, report, fitted.history, outcomes, splits, settings)


def assist(task: Task, settings: Settings, ranks: Ranks) -> steps.Fallback:
    """A further rank's part in `run`: the shared steps of each `fit`. It writes and prints nothing."""
    whole, folds = _jobs(task, settings, Progress(), Checkpoints(), ranks)
    for job in chain(folds, [whole]):
        steps.check(job)
        steps.fill_pool(job, fallback := steps.get_fallback(job))
    return fallback


def _jobs(
    task: Task, settings: Settings, progress: Progress, checkpoints: Checkpoints, ranks: Ranks
) -> tuple[steps.Job, Iterator[steps.Job]]:
    """The job on all rows, and one for each fold."""
    device = settings.torch_device(ranks.local_rank)
    splitter = Splitter(task, settings.split, by_row=ranks.first(lambda: splits_by_row(checkpoints)))
    folds = list(splitter.folds()) if settings.split.folds else []
    splits = splitter.splits(splitter.parts(calibrate=settings.certified, test=not folds)).to(device)
    steps.check_agreement(splits, settings, ranks)
    job = steps.Job(steps.with_notes(splits, settings, progress), settings, progress, checkpoints, ranks)

    def by_fold() -> Iterator[steps.Job]:
        for number, parts in enumerate(folds, 1):
            progress.say(f"Fold {number} of {len(folds)}")
            own = checkpoints.within(f"fold{number}")
            yield replace(job, splits=splitter.splits(parts).to(device), checkpoints=own)

    return job, by_fold()

"""The whole product, from a task to a tested model."""

from dataclasses import replace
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
from neuroevo.runs.outcomes import outcomes_on_test
from neuroevo.runs.report import build_report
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


def fit(job: steps.Job) -> Fitted:
    """Everything that learns or chooses. It never reads the test rows."""
    steps.check(job)
    fallback = steps.get_fallback(job)
    stopwatch = Stopwatch(job.checkpoints)  # only now: the fallback's training is no cost of the search
    job = replace(job, checkpoints=stopwatch.checkpoints)
    pool = steps.fill_pool(job, fallback)
    ensembles = steps.combine(job, pool)
    pool = steps.refit_families(job, pool)
    assembly = steps.assemble(job, pool, ensembles)
    history = [*fallback.history, *pool.history, *(ensembles.history if ensembles else [])]
    return Fitted(assembly, fallback, pool, ensembles, history, steps.search_cost(job, pool, stopwatch))


def run(
    task: Task, settings: Settings, progress: Progress | None = None, checkpoints: Checkpoints | None = None
) -> Result:
    """With `split.folds`, each fold is fitted and tested apart, and the model kept is fitted on all rows."""
    if checkpoints is None and settings.logger != "csv":
        raise InputError(f"logger={settings.logger} writes into the run folder. Set run_dir.")
    progress, checkpoints = progress or Progress(), checkpoints or Checkpoints()
    device, splitter = settings.torch_device(), Splitter(task, settings.split)
    folds = list(splitter.folds()) if settings.split.folds else []
    splits = splitter.splits(splitter.parts(calibrate=settings.certified, test=not folds)).to(device)
    splits = steps.with_notes(splits, settings, progress)

    by_fold = []
    for number, parts in enumerate(folds, 1):
        progress.say(f"Fold {number} of {len(folds)}")
        job = steps.Job(
            splitter.splits(parts).to(device), settings, progress, checkpoints.within(f"fold{number}")
        )
        by_fold.append(fit(job).tested(job).assign(fold=number))
    fitted = fit(job := steps.Job(splits, settings, progress, checkpoints))
    rivals = steps.get_rivals(job, fitted.fallback, fitted.pool.goal.lessons) if settings.rivals else None
    outcomes = pd.concat(by_fold, ignore_index=True) if folds else fitted.tested(job)

    report = build_report(fitted.assembly, fitted.pool.parts, splits, outcomes, fitted.cost, rivals)
    fitted.cascade.report = report
    return Result(fitted.cascade, report, fitted.history, outcomes, splits, settings)

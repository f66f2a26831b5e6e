"""The whole product, from a task to a tested model."""

import time
from typing import Any, NamedTuple

import pandas as pd

from neuroevo import steps
from neuroevo.cascade.assemble import Guarantee
from neuroevo.cascade.module import Cascade
from neuroevo.data.splits import Splits, Splitter
from neuroevo.data.task import Task
from neuroevo.ensemble.build import Ensembles
from neuroevo.progress import Progress
from neuroevo.runs.outcomes import outcomes_on_test
from neuroevo.runs.report import build_report
from neuroevo.settings import Settings


class Fitted(NamedTuple):
    cascade: Cascade
    guarantee: Guarantee | None
    pool: steps.Pool
    ensembles: Ensembles | None
    history: steps.History


class Result(NamedTuple):
    cascade: Cascade
    report: dict[str, Any]
    history: steps.History
    outcomes: pd.DataFrame  # a row for each test sample
    splits: Splits


def fit(splits: Splits, settings: Settings, progress: Progress) -> Fitted:
    """Everything that learns or chooses. It never reads the test rows."""
    profile = steps.check(splits, settings)
    fallback = steps.train_fallback(splits, settings, progress)
    pool = steps.fill_pool(splits, profile, fallback, settings, progress)
    ensembles = steps.combine(pool, splits, settings)
    pool = steps.refit_families(pool, splits, settings)
    cascade, guarantee = steps.assemble(pool, ensembles, splits, settings)
    history = [*fallback.history, *pool.history, *(ensembles.history if ensembles else [])]
    return Fitted(cascade, guarantee, pool, ensembles, history)


def run(task: Task, settings: Settings, progress: Progress | None = None) -> Result:
    """With `split.folds`, each fold is fitted and tested apart, and the model kept is fitted on all rows."""
    device, progress, start = settings.torch_device(), progress or Progress(), time.perf_counter()
    splitter, folds = Splitter(task, settings.split), settings.split.folds
    splits = splitter.splits(splitter.parts(calibrate=settings.certified, test=not folds)).to(device)

    def tested(fitted: Fitted, on: Splits) -> pd.DataFrame:
        return outcomes_on_test(fitted.cascade, on, fitted.pool.parts, fitted.ensembles)

    outcomes = []
    for number, parts in enumerate(list(splitter.folds()) if folds else [], 1):
        progress.say(f"Fold {number} of {folds}")
        fold = splitter.splits(parts).to(device)
        outcomes.append(tested(fit(fold, settings, progress), fold).assign(fold=number))
    fitted = fit(splits, settings, progress)
    results = pd.concat(outcomes, ignore_index=True) if folds else tested(fitted, splits)

    effort = {"seconds": time.perf_counter() - start, "row_evaluations": fitted.pool.row_evaluations}
    report = build_report(fitted.cascade, fitted.guarantee, splits, results, effort)
    return Result(fitted.cascade, report, fitted.history, results, splits)

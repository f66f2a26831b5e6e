"""The whole product, from a task to a tested model."""

from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import pandas as pd

from neuroevo.candidates.ensemble.build import Ensembles
from neuroevo.candidates.evolved import Searches
from neuroevo.cascade.assemble import Assembly, Guarantee
from neuroevo.cascade.group import Member
from neuroevo.cascade.module import Cascade
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.errors import InputError
from neuroevo.core.progress import Progress
from neuroevo.core.ranks import Ranks
from neuroevo.data.fingerprint import fingerprint_of
from neuroevo.data.rows import Rows
from neuroevo.data.task import Task
from neuroevo.measure.search_cost import SearchCost, Stopwatch
from neuroevo.nets.graph import Graph
from neuroevo.pipeline.answers import with_scores
from neuroevo.pipeline.checks import check, check_thin_classes
from neuroevo.pipeline.clock import check_costs
from neuroevo.pipeline.compression import get_views, slim_copy, standalone, whole_copies
from neuroevo.pipeline.context import Context, History
from neuroevo.pipeline.fallback import Fallback, get_candidates, get_fallback, with_own_classes
from neuroevo.pipeline.features import with_features
from neuroevo.pipeline.pool import Pool, combine, fill_pool, refit_families
from neuroevo.pipeline.rivals import get_rivals
from neuroevo.pipeline.searches import get_teacher, search_cost, start_searches
from neuroevo.pipeline.settings import Settings
from neuroevo.pipeline.splitting import contexts
from neuroevo.pipeline.stages import assemble, cost_figures
from neuroevo.report.figures import build_report
from neuroevo.report.outcomes import outcomes_on_test
from neuroevo.report.result import Result
from neuroevo.runtimes.model import is_external


class Fitted(NamedTuple):
    context: Context  # its rows have the fallback's scores, and perhaps its answers as labels
    assembly: Assembly
    fallback: Fallback
    copies: list[Member]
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

    def tested(self) -> pd.DataFrame:
        splits, weights = self.context.splits, self.context.class_weights
        return outcomes_on_test(self.cascade, splits, self.pool.parts, self.ensembles, weights)


class Searched(NamedTuple):
    context: Context
    own: list[Member]
    fallback: Fallback
    copies: list[Member]
    views: Rows | None
    stopwatch: Stopwatch
    searches: Searches
    champions: list[Graph]


def fit(context: Context) -> Fitted:
    """Everything that learns or chooses. No test row steers it."""
    context, own, fallback, copies, views, stopwatch, searches, champions = _search(context)
    context = replace(context, ranks=Ranks())  # the rest is rank 0's alone
    copies = [*slim_copy(context, fallback, copies, views), *copies]
    pool = fill_pool(context, fallback, searches.problem, champions)
    ensembles = combine(context, pool)
    pool = refit_families(context, pool)
    with context.progress.waiting("Certifying"):
        assembly = assemble(context, pool, ensembles, own, copies)  # which chooses the stages first
    history = [*fallback.history, *searches.history, *(ensembles.history if ensembles else [])]
    cost = search_cost(context, fallback.macs, searches, champions, stopwatch)
    return Fitted(context, assembly, fallback, copies, pool, ensembles, history, cost)


def _search(context: Context) -> Searched:
    """The part of `fit` that all ranks share."""
    context = with_own_classes(context)
    check(context)
    own = get_candidates(context)  # the user's small models, which will compete for the stages
    fallback = get_fallback(context)  # the user's own, an earlier run's, or one trained now
    stopwatch = Stopwatch(context.checkpoints, context.ranks.size)
    if fallback.module is not None and (context.settings.max_disagreement or is_external(fallback.module)):
        context = with_scores(context, fallback.module, fallback.macs)
    copies = whole_copies(context, fallback)  # cheaper forms of the fallback, which will compete too
    check_thin_classes(context, dict(copies))
    check_costs(context, fallback.module, [*own, *copies])
    views = get_views(context, fallback, copies)
    context = with_features(context, views)
    teacher = get_teacher(context, fallback)  # its logits, for distillation
    searches = start_searches(replace(context, checkpoints=stopwatch.checkpoints), fallback, teacher, copies)
    searches.evolve()
    searches.prune()
    return Searched(context, own, fallback, copies, views, stopwatch, searches, searches.champions())


def run(
    task: Task,
    settings: Settings,
    progress: Progress | None = None,
    checkpoints: Checkpoints | None = None,
    ranks: Ranks | None = None,
) -> Result:
    """With `split.folds`, each fold is fitted and tested apart, and the model kept is fitted on all rows."""
    if checkpoints is None and settings.logger != "csv":
        raise InputError(f"logger={settings.logger} writes into the run folder. Set run_dir.")
    context, folds = contexts(
        task, settings, progress or Progress(), checkpoints or Checkpoints(), ranks or Ranks()
    )
    by_fold = [fit(fold).tested().assign(fold=number) for number, fold in enumerate(folds, 1)]
    fitted = fit(context)
    context, task = fitted.context, fitted.context.splits.task
    splits = replace(context.splits, task=replace(task, notes=(*task.notes, *context.notes)))
    rivals = get_rivals(context, fitted.fallback, fitted.pool.teacher) if settings.rivals else None
    with context.progress.waiting("Testing and timing"):
        outcomes = pd.concat(by_fold, ignore_index=True) if by_fold else fitted.tested()
        batch_size, copies = settings.serve.batch_size, standalone(fitted.copies)
        report = build_report(fitted.assembly, splits, outcomes, fitted.cost, rivals, batch_size, copies)
    report["cost"] = cost_figures(context, fitted.cascade, outcomes)
    if settings.certified:
        report["fitted_on"] = fingerprint_of(*(rows.x for rows in splits.named().values()))
    if splits.as_in_format:  # for a later run that reuses this one's fallback
        report["split_as_in_format"] = splits.as_in_format
    fitted.cascade.report = report
    keeps_rows = task.public if settings.keep_rows is None else settings.keep_rows
    certified = {one.name: one.cascade for one in rivals or () if one.guarantee.certified}
    return Result(fitted.cascade, report, fitted.history, outcomes, splits, keeps_rows, certified)


def assist(task: Task, settings: Settings, ranks: Ranks) -> tuple[list[Member], Fallback]:
    """What the other ranks call while rank 0 calls `run`. It writes and prints nothing."""
    whole, folds = contexts(task, settings, Progress(), Checkpoints(), ranks)
    return [_search(context)[1:3] for context in chain(folds, [whole])][-1]

"""A whole run, from a task to a tested model. Each other module of this package is one of its steps."""

from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import pandas as pd
from torch import nn

from neuroevo.candidates.ensemble.build import Ensembles
from neuroevo.candidates.evolved import Searches
from neuroevo.cascade.assemble import Assembly, Guarantee
from neuroevo.cascade.group import Member
from neuroevo.cascade.module import Cascade
from neuroevo.compress.build import Compressed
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
from neuroevo.pipeline.clock import share_costs
from neuroevo.pipeline.compression import trained_models
from neuroevo.pipeline.context import Context, History
from neuroevo.pipeline.fallback import Fallback, get_candidates, get_fallback, with_own_classes
from neuroevo.pipeline.features import with_features
from neuroevo.pipeline.kinds import with_scores_seen, with_spec
from neuroevo.pipeline.pool import Pool, combine, fill_pool, refit_families
from neuroevo.pipeline.rivals import get_rivals
from neuroevo.pipeline.samples import augmented_rows
from neuroevo.pipeline.searches import get_teacher, search_cost, start_searches
from neuroevo.pipeline.settings import Settings
from neuroevo.pipeline.speed_check import unless_slower
from neuroevo.pipeline.splitting import contexts
from neuroevo.pipeline.stages import assemble, cost_figures
from neuroevo.pipeline.whole_models import standalone, whole_models
from neuroevo.report.comparisons import CONVERSIONS
from neuroevo.report.figures import build_report
from neuroevo.report.outcomes import outcomes_on_test
from neuroevo.report.result import Result
from neuroevo.runtimes.model import is_external


class Fitted(NamedTuple):
    """The result of `fit`: the model, and what the report needs to know about how it was made."""

    context: Context  # its rows have the fallback's scores, and perhaps its answers as labels
    assembly: Assembly
    fallback: Fallback
    conversions: dict[str, nn.Module]  # the whole fallback in float32 and in int8
    plans: list[dict[str, Any]]  # the report's record of each plan that was searched for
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
        """Run the model on the test rows, and return a table with the outcome for each."""
        context = self.context
        return outcomes_on_test(
            self.cascade, context.splits, self.pool.parts, self.ensembles, context.class_weights
        )


class Searched(NamedTuple):
    """The state of a fit after its searches, which is where the ranks other than 0 stop."""

    context: Context
    own: list[Member]  # the user's candidate stages
    fallback: Fallback
    whole: list[Compressed]  # the compressed models that keep all of the fallback's layers
    samples: Rows | None  # the training rows and augmented samples of them, if those were made
    stopwatch: Stopwatch
    searches: Searches
    champions: list[Graph]


def fit(context: Context) -> Fitted:
    """Do everything that learns or chooses. No test row has any influence on it."""
    context, own, fallback, whole, samples, stopwatch, searches, champions = _search(context)
    context = replace(context, ranks=Ranks())  # rank 0 does the rest alone
    nets_evolve = not (searches.searches and all(search.only_trains for search in searches.searches))
    trained = trained_models(context, fallback, whole, samples, nets_evolve)
    compressed = [*trained.models, *whole]
    pool = fill_pool(context, fallback, searches.problem, champions)
    ensembles = combine(context, pool)
    pool = refit_families(context, pool)
    with context.progress.waiting("Certifying"):
        assembly = unless_slower(context, assemble(context, pool, ensembles, own, compressed))
    history = [*fallback.history, *searches.history, *(ensembles.history if ensembles else [])]
    cost = search_cost(context, fallback.macs, searches, champions, stopwatch)
    members = {name for name, _ in assembly.cascade.members}
    serving = {part.plan_name for part in compressed if part.name in members}
    plans = [record | {"serves": record["name"] in serving} for record in trained.records]
    conversions = {name: model for name, model in standalone(whole).items() if name in CONVERSIONS}
    return Fitted(context, assembly, fallback, conversions, plans, pool, ensembles, history, cost)


def _search(context: Context) -> Searched:
    """Do the part of `fit` that all ranks share."""
    context = with_own_classes(context)
    check(context)
    own = get_candidates(context)
    fallback = get_fallback(context)
    stopwatch = Stopwatch(context.checkpoints, context.ranks.size)
    if fallback.module is not None and (context.settings.max_disagreement or is_external(fallback.module)):
        context = with_scores(context, fallback.module, fallback.macs)
    if context.spec:
        spec = with_scores_seen(context.spec, context.splits.train)
        context = replace(context, splits=with_spec(context.splits, spec))

    whole = whole_models(context, fallback)
    members = [part.member for part in whole]
    check_thin_classes(context, [part.origin for part in whole])
    share_costs(context, fallback.module, [*own, *members])

    samples = augmented_rows(context, fallback, whole)
    context = with_features(context, samples)
    teacher = get_teacher(context, fallback)
    searches = start_searches(replace(context, checkpoints=stopwatch.checkpoints), fallback, teacher, members)
    searches.evolve()
    searches.prune()
    return Searched(context, own, fallback, whole, samples, stopwatch, searches, searches.champions())


def run(
    task: Task,
    settings: Settings,
    progress: Progress | None = None,
    checkpoints: Checkpoints | None = None,
    ranks: Ranks | None = None,
) -> Result:
    """Fit a model for the task, test and time it, and return it with its report. Nothing is saved here.

    With `split.folds`, each fold is fitted and tested separately, and the result is fitted on all the rows.
    """
    if checkpoints is None and settings.logger != "csv":
        raise InputError(f"logger={settings.logger} writes into the run folder. Set run_dir.")
    context, folds = contexts(
        task, settings, progress or Progress(), checkpoints or Checkpoints(), ranks or Ranks()
    )
    by_fold = [fit(fold).tested().assign(fold=number) for number, fold in enumerate(folds, 1)]
    fitted = fit(context)
    context = fitted.context
    rivals = None
    if settings.rivals:
        rivals = get_rivals(context, fitted.fallback, fitted.pool.teacher)
    task = context.splits.task
    splits = replace(context.splits, task=replace(task, notes=(*task.notes, *context.notes)))

    with context.progress.waiting("Testing and timing"):
        outcomes = pd.concat(by_fold, ignore_index=True) if by_fold else fitted.tested()
        report = build_report(
            fitted.assembly, splits, outcomes, fitted.cost, rivals, context.time_cost, fitted.conversions
        )
    report["cost"] = cost_figures(context, fitted.cascade, outcomes, report["curve"])
    report["plans"] = fitted.plans
    if settings.certified:
        report["fitted_on"] = fingerprint_of(*(rows.x for rows in splits.by_input().named().values()))
    if splits.as_in_format:  # a later run that reuses this fallback must split in the same way
        report["split_as_in_format"] = splits.as_in_format
    fitted.cascade.report = report
    keeps_rows = task.public if settings.keep_rows is None else settings.keep_rows
    certified = {rival.name: rival.cascade for rival in rivals or () if rival.guarantee.certified}
    return Result(
        fitted.cascade, report, fitted.history, outcomes, splits, keeps_rows, certified, context.latency
    )


def assist(task: Task, settings: Settings, ranks: Ranks) -> tuple[list[Member], Fallback]:
    """Do another rank's share while rank 0 calls `run`, and return that rank's candidates and fallback.

    It writes and prints nothing.
    """
    whole, folds = contexts(task, settings, Progress(), Checkpoints(), ranks)
    for context in chain(folds, [whole]):
        searched = _search(context)
    return searched.own, searched.fallback

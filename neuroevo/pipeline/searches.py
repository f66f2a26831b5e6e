"""Setting up the searches: what they learn from and minimise. And adding up what they cost."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from statistics import fmean

import numpy as np

from neuroevo.candidates.evolved import Searches
from neuroevo.cascade.answers import ScoredRows
from neuroevo.cascade.group import Member
from neuroevo.cascade.risk import harms_allowed
from neuroevo.core.seeds import generator
from neuroevo.data.augment import Augment
from neuroevo.evolve.fitness import Fitness, objectives_for
from neuroevo.evolve.objectives import OwnObjective
from neuroevo.evolve.search import Problem
from neuroevo.evolve.serving import Serving
from neuroevo.evolve.targets import TargetScale
from neuroevo.measure.search_cost import SearchCost, Stopwatch
from neuroevo.nets.graph import Graph
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.fallback import Fallback
from neuroevo.runtimes.cost import Cost
from neuroevo.runtimes.onnx.model import OnnxModel
from neuroevo.train.distillation import TeacherLogits, teacher_logits

SELECTING_COST = 2.0  # the coded designers' price of an input; a column of noise gains about 0.5 by chance
LAST_STAGE_SHARE = 0.05  # about this share of rows pays for the largest net, as smaller ones stand before it
NEGLIGIBLE = 0.005  # of a copy's time; no net is pruned below this
GRADIENT_PASSES = 3  # a backward pass costs two forward ones; rows that were only scored are charged it too


def get_teacher(context: Context, fallback: Fallback) -> TeacherLogits | None:
    """The fallback's logits, if gradient steps are to distil them. A user's surrogate wants the labels."""
    settings, x = context.settings, context.splits.train.x
    if (
        fallback.module is None
        or not settings.tuner.distils
        or hasattr(settings.objective.scoring, "surrogate")
    ):
        return None
    scores = (context.features or context.splits.train).scores
    if scores is not None and not _augment(context).active:
        return TeacherLogits(scores[None], None)
    rng = generator(settings.seed, "lessons")  # a stream's name is part of what a seed gives
    return teacher_logits(
        fallback.module, fallback.macs, x, _augment(context), rng, context.progress, context.ranks
    )


def start_searches(
    context: Context, fallback: Fallback, teacher: TeacherLogits | None, copies: Sequence[Member] = ()
) -> Searches:
    """Where onnxruntime has `copies`, a deferred row costs no more than the cheapest whole one."""
    settings, augment, targets = context.settings, _augment(context), context.target_scale
    train, validation = (
        targets.scaled(rows) if targets else rows
        for rows in map(context.pooled, (context.splits.train, context.splits.validation))
    )
    whole = [one for _, one in copies if isinstance(one, OnnxModel) and len(one.outputs) == 1]
    chains = [(*last.before, last) for last in whole]
    edges = min((sum(context.cost.in_edges(one, 0) for one in chain) for chain in chains), default=0)
    problem = Problem(
        train=train,
        validation=validation,
        profile=context.ranks.first(lambda: context.profile),
        fitness=fitness_for(context, fallback, targets),
        tuner=settings.tuner,
        settings=settings.search,
        augment=replace(augment, shift=augment.shift * train.x.shape[-1] / context.shape[-1]),
        teacher=teacher,
        fallback_edges=_in_edges(context, fallback),
        least_edges=int(NEGLIGIBLE * edges) * settings.fallback.is_own,
        serving=_serving(context, fallback, chains) if settings.certified else None,
        seed=settings.seed,
        ranks=context.ranks,
    )
    has_thin_classes = settings.certified and context.budget.thin_classes  # which has been said already
    if has_thin_classes or (whole and not context.has_rows_to_learn):
        if not has_thin_classes:
            context.note(
                "The log has too few rows for each class to evolve nets from, so only copies are tried."
            )
        return Searches([], problem, context.progress, context.checkpoints)
    searches = settings.designer.searches(problem)
    for remark in {search.remark for search in searches if search.remark}:
        context.note(remark)
    return Searches(searches, problem, context.progress, context.checkpoints)


def _serving(context: Context, fallback: Fallback, chains: Sequence[Sequence[OnnxModel]]) -> Serving:
    """Each of the `chains` is a whole copy of the fallback, in its parts."""
    cost, featurizer, pooling = context.cost, context.featurizer, context.pooling
    prices = [Cost(*np.sum([cost.of_model(one, one.macs) for one in chain], 0)) for chain in chains]
    prices.append(cost.of_model(fallback.module, fallback.macs))

    n, settings = len(context.splits.calibration), context.settings
    harms = (harms_allowed(n, settings.budget, 1 - settings.confidence) + 1) / n

    def features(inputs: np.ndarray) -> Cost:
        made = featurizer and featurizer.making(inputs)
        return cost.of_features(made, made.macs if made else pooling.macs(context.shape) if pooling else 0)

    return Serving(
        cost=cost,
        last_resort=min(prices, key=lambda one: one.mean(1, cost.batch_size)),
        disagreement=harms
        + fallback.validation_error / 4,  # where the fallback errs, a change may do no harm
        max_stages=settings.max_stages,
        teacher=cache(lambda: ScoredRows.by(fallback.module, context.splits.validation).scores),
        features=features,
        frames=featurizer.frames if featurizer else None,
    )


def fitness_for(context: Context, fallback: Fallback, scale: TargetScale | None = None) -> Fitness:
    """For targets that have been through `scale`."""
    settings, n = context.settings, len(context.splits.train)
    if (input_cost := settings.search.input_cost) is None:
        input_cost = SELECTING_COST * (settings.designer.selects_inputs and not settings.has_fallback)
    mac_price = 1 / _in_edges(context, fallback) if settings.has_fallback else settings.search.edge_cost / n
    if settings.certified and settings.max_stages > 1:
        mac_price *= LAST_STAGE_SHARE
    # A stage's mistakes do no harm where the fallback errs too, as it does on about half of those rows.
    allowed = settings.budget + fallback.validation_error / 2 if settings.certified else None
    objective, judge = objectives_for(context.classes, settings.objective, allowed)
    if isinstance(objective, OwnObjective) and not context.classes:
        scale = scale or TargetScale(0.0, 1.0, None)
        y, centre = (
            scale.scaled(context.pooled(context.splits.train)).y,
            scale.centre + context.splits.target_offset,
        )
        objective = judge = objective.unscaling(centre, scale.scale, y)
    return Fitness(objective, judge, mac_price, input_cost / n)


def _in_edges(context: Context, fallback: Fallback) -> int:
    if fallback.module is None or not context.settings.certified:
        return fallback.macs
    return context.cost.in_edges(fallback.module, fallback.macs)


def _augment(context: Context) -> Augment:
    return context.settings.augment if context.settings.search.augment and not context.features else Augment()


def search_cost(
    context: Context, fallback_macs: int, searches: Searches, champions: list[Graph], stopwatch: Stopwatch
) -> SearchCost:
    """A generation's row evaluations count at its mean size, and those after the last at the champions'."""
    problem, splits, macs, done = searches.problem, context.splits, 0.0, dict[str, int]()
    for row in searches.history:
        macs += (row["row_evaluations"] - done.get(row["part"], 0)) * row["mean_macs"]
        done[row["part"]] = row["row_evaluations"]
    macs += (searches.row_evaluations - sum(done.values())) * fmean([one.macs for one in champions] or [0])
    macs *= GRADIENT_PASSES if problem.tuner.uses_gradients else 1
    scored = problem.teacher.scores.shape[:2].numel() if problem.teacher else 0
    scored += (len(splits.validation) + len(splits.calibration)) * problem.certified
    macs += scored * fallback_macs
    return SearchCost(
        stopwatch.stop(), searches.row_evaluations, round(macs), stopwatch.processes, searches.names
    )

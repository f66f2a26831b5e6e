"""Setting up the searches of a fit, with what they learn from and minimise, and adding up their cost."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from neuroevo.candidates.evolved import Searches
from neuroevo.cascade.group import Member
from neuroevo.core.seeds import generator
from neuroevo.data.augment import Augment
from neuroevo.evolve.fitness import Fitness, objectives_for
from neuroevo.evolve.imitation import Imitation
from neuroevo.evolve.objectives import OwnObjective
from neuroevo.evolve.search import Problem
from neuroevo.evolve.targets import TargetScale
from neuroevo.measure.search_cost import SearchCost, Stopwatch
from neuroevo.nets.graph import Graph
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.fallback import Fallback
from neuroevo.runtimes.chains import whole_chains
from neuroevo.train.distillation import TeacherLogits, teacher_logits

SELECTING_COST = 2.0  # the GA and GP designers' penalty for an input; a column of noise gains about 0.5
LAST_STAGE_SHARE = 0.05  # about this share of the rows reaches the largest net, behind the smaller ones
NEGLIGIBLE = 0.005  # no net is pruned below this share of the cost of a compressed model
GRADIENT_PASSES = 3  # a backward pass costs two forward passes; rows that were only scored count the same


def get_teacher(context: Context, fallback: Fallback) -> TeacherLogits | None:
    """Return the fallback's logits for distillation, or None if the nets learn from the labels.

    They learn from the labels without a fallback, with a tuner that does not distil, and with a user's own
    surrogate loss.
    """
    settings = context.settings
    x = context.splits.train.x
    if (
        fallback.module is None
        or not settings.tuner.distils
        or hasattr(settings.objective.scoring, "surrogate")
    ):
        return None
    if context.spec:
        return (
            None
            if context.why_no_nets
            else TeacherLogits(context.for_nets(context.features or context.splits.train).y[None], None)
        )
    scores = (context.features or context.splits.train).scores
    if scores is not None and not _augment(context).active:
        return TeacherLogits(scores[None], None)
    rng = generator(settings.seed, "lessons")  # another name would change seeded results
    return teacher_logits(
        fallback.module, fallback.macs, x, _augment(context), rng, context.progress, context.ranks
    )


def start_searches(
    context: Context, fallback: Fallback, teacher: TeacherLogits | None, compressed: Sequence[Member] = ()
) -> Searches:
    """Create the searches of a fit, ready for their first step.

    If there are `compressed` models of the fallback, a row that the nets pass on is expected to cost no more
    than the cheapest of those that answers on its own.
    """
    settings = context.settings
    augment = _augment(context)
    targets = context.target_scale
    train, validation = (
        targets.scaled(rows) if targets else context.for_nets(rows)
        for rows in map(context.pooled, (context.splits.train, context.splits.validation))
    )
    chains = whole_chains(model for _, model in compressed)
    edges = min((sum(context.cost.in_edges(part, 0) for part in chain) for chain in chains), default=0)
    problem = Problem(
        train=train,
        validation=validation,
        profile=context.ranks.first(lambda: None if context.why_no_nets else context.profile),  # type: ignore[arg-type]
        fitness=fitness_for(context, fallback, targets, scaled=True),
        tuner=settings.tuner,
        settings=settings.search,
        augment=replace(augment, shift=augment.shift * train.x.shape[-1] / context.shape[-1]),
        teacher=teacher,
        fallback_edges=_in_edges(context, fallback),
        least_edges=int(NEGLIGIBLE * edges) * settings.fallback.is_own,
        certified=settings.certified,
        of_classes=context.spec is None,
        seed=settings.seed,
        ranks=context.ranks,
    )
    if reason := context.why_no_nets:
        context.note(f"{reason}, so only compressed models are tried.")
        return Searches([], problem, context.progress, context.checkpoints)
    has_thin_classes = settings.certified and context.budget.thin_classes  # the user has already been told
    if has_thin_classes or (chains and not context.has_rows_to_learn):
        if not has_thin_classes:
            context.note(
                "The log has too few rows for each class to evolve nets from, so only compressed models "
                "are tried."
            )
        return Searches([], problem, context.progress, context.checkpoints)
    return Searches(settings.designer.searches(problem), problem, context.progress, context.checkpoints)


def n_net_outputs(context: Context) -> int:
    """Return the number of outputs of an evolved net."""
    return (
        context.spec.n_net_outputs
        if context.spec
        else fitness_for(context, Fallback(macs=1)).objective.n_outputs
    )


def fitness_for(
    context: Context, fallback: Fallback, scale: TargetScale | None = None, scaled: bool = False
) -> Fitness:
    """Return what the searches minimise.

    `scale` is the scaling that regression targets have been given. Nets that are `scaled` learn the scores of
    any other kind standardised.
    """
    settings = context.settings
    n = len(context.splits.train)
    if (input_cost := settings.search.input_cost) is None:
        input_cost = SELECTING_COST * (settings.designer.selects_inputs and not settings.has_fallback)
    mac_penalty = 1 / _in_edges(context, fallback) if settings.has_fallback else settings.search.edge_cost / n
    if settings.certified and settings.max_stages > 1:
        mac_penalty *= LAST_STAGE_SHARE
    # A stage's mistake does no harm if the fallback is wrong too, which holds for about half of its errors.
    allowed = settings.budget + fallback.validation_error / 2 if settings.certified else None
    if context.spec:
        assert context.splits.train.scores is not None and allowed is not None
        imitation = Imitation.of(*context.spec.for_nets(context.splits.train.scores), allowed, scaled)
        return Fitness(imitation, imitation, mac_penalty, input_cost / n)
    objective, judge = objectives_for(context.classes, settings.objective, allowed)
    if isinstance(objective, OwnObjective) and not context.classes:
        scale = scale or TargetScale(0.0, 1.0, None)
        y = scale.scaled(context.pooled(context.splits.train)).y
        centre = scale.centre + context.splits.target_offset
        objective = judge = objective.unscaling(centre, scale.scale, y)
    return Fitness(objective, judge, mac_penalty, input_cost / n)


def _in_edges(context: Context, fallback: Fallback) -> int:
    """Return the cost of the fallback, as the number of edges of an evolved net that would cost as much."""
    if fallback.module is None or not context.settings.certified:
        return fallback.macs
    return context.cost.in_edges(fallback.module, fallback.macs)


def _augment(context: Context) -> Augment:
    is_used = context.settings.search.augment and not (context.features or context.spec)
    return context.settings.augment if is_used else Augment()


def search_cost(
    context: Context, fallback_macs: int, searches: Searches, champions: list[Graph], stopwatch: Stopwatch
) -> SearchCost:
    """Estimate what the searches have cost, in seconds and multiply-accumulates.

    The rows that a generation evaluated count at the mean size of its nets. Those after the last generation
    count at the mean size of the champions.
    """
    problem = searches.problem
    splits = context.splits
    macs = 0.0
    done = dict[str, int]()
    for row in searches.history:
        macs += (row["row_evaluations"] - done.get(row["part"], 0)) * row["mean_macs"]
        done[row["part"]] = row["row_evaluations"]
    macs += (searches.row_evaluations - sum(done.values())) * fmean(
        [graph.macs for graph in champions] or [0]
    )
    macs *= GRADIENT_PASSES if problem.tuner.uses_gradients else 1
    scored = problem.teacher.scores.shape[:2].numel() if problem.teacher else 0
    scored += (len(splits.validation) + len(splits.calibration)) * problem.certified
    macs += scored * fallback_macs
    return SearchCost(
        stopwatch.stop(), searches.row_evaluations, round(macs), stopwatch.processes, searches.names
    )

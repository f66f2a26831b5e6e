"""From the pool of models to the cascade that is saved: choosing its stages, and certifying them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd

from neuroevo.candidates.ensemble.build import Ensembles, blend
from neuroevo.cascade.answers import ScoredRows
from neuroevo.cascade.assemble import Assembly, Certifier, Components, Guarantee
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.stage import LARGEST_DECIDES, Origin, StageSpec
from neuroevo.compress.build import Compressed
from neuroevo.compress.precision import is_half_precision
from neuroevo.core.seeds import generator
from neuroevo.evolve.evaluator import score
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.pool import Pool
from neuroevo.pipeline.whole_models import baselines

MAX_CANDIDATES = 10  # evolved and compressed models together; the sequences to try grow as a power of this
MIN_EVOLVED_CANDIDATES = 2


def assemble(
    context: Context,
    pool: Pool,
    ensembles: Ensembles | None,
    own: Sequence[Member] = (),
    compressed: Sequence[Compressed] = (),
) -> Assembly:
    """Choose the stages on the validation rows and, in front of a fallback, certify their thresholds.

    Args:
        context: the run.
        pool: the evolved nets and any other families of models.
        ensembles: the combinations of those, if any were built.
        own: the user's candidates. They compete as single stages, and join no ensemble.
        compressed: the compressed models, which compete in the same way.
    """
    settings = context.settings
    validation = context.splits.validation
    parts = pool.parts
    losses = np.zeros(1)
    if parts.pool:
        losses = score(pool.fitness.judge, parts.outputs(validation.x), context.for_nets(validation).y)
    best = Combination((int(losses.argmin()),))
    if ensembles:
        best = ensembles.combinations[settings.ensemble.combiner]
    members = [*parts.pool, *own, *(part.member for part in compressed)]

    def spec_of(combination: Combination, origin: Origin = Origin.INDEPENDENT) -> StageSpec:
        name = "ensemble" if len(combination.reads) > 1 else members[combination.reads[0]].name
        return StageSpec(name, combination, min_margin=settings.objective.min_margin, origin=origin)

    if not settings.certified:
        return _uncertified(context, parts, spec_of(best))

    room = max(MAX_CANDIDATES - len(compressed[1:]), MIN_EVOLVED_CANDIDATES)
    nets = spread_front(np.array([model.macs for _, model in parts.pool]), losses, room) if parts.pool else []
    first_compressed = len(parts.pool) + len(own)
    candidates = [
        spec_of(Combination((index,))) for index in (*nets, *range(len(parts.pool), first_compressed))
    ]
    assert parts.fallback is not None
    exact = []
    for index, part in enumerate(compressed, first_compressed):
        candidates.append(spec_of(Combination((index,)), part.origin))
        if part is baselines(compressed).get("float") and not is_half_precision(parts.fallback):
            exact.append(Combination((index,)))
    if len(best.reads) > 1:
        candidates.append(spec_of(best))
    if not candidates:
        reason = "neither an evolved net nor a compressed model could be built for this fallback"
        return Assembly(parts.cascade([]), Guarantee.none(context.budget, 0, reason))
    certifier = replace(certifier_of(context, parts._replace(pool=members)), exact=exact)
    return _certified(context, pool, certifier, candidates, first_compressed)


def cost_figures(
    context: Context, cascade: Cascade, outcomes: pd.DataFrame, curve: Any
) -> dict[str, Any] | None:
    """Return the report's `cost`: what the stages were chosen to save, and a batch's expected latency."""
    settings = context.settings
    if not settings.certified:
        return None
    cost_model = context.time_cost
    cascade_seconds, fallback_seconds = cost_model.seconds(cascade, outcomes["stage"].to_numpy())
    if context.splits.test.queries and curve:  # the outcomes do not show how far each document went
        cascade_seconds = next(point["modelled_seconds"] for point in curve if point["chosen"])
    return {
        "kind": settings.cost,
        "batch_size": settings.serve.batch_size,
        "modelled_seconds": cascade_seconds,
        "modelled_fallback_seconds": fallback_seconds,
    }


def spread_front(sizes: np.ndarray, losses: np.ndarray, most: int = MAX_CANDIDATES) -> list[int]:
    """Of nets in order of size, return the positions of at most `most` that beat all the smaller ones."""
    front = np.flatnonzero(losses <= np.minimum.accumulate(losses)).tolist()
    while len(front) > most:  # of the two that are closest in size, drop the smaller, which is the worse
        del front[int(np.diff(np.log(sizes[front] + 1)).argmin())]
    return front


def certifier_of(context: Context, parts: Components) -> Certifier:
    """Return the certifier for these components, with the run's rows, budget and cost model."""
    splits = context.splits
    return Certifier(
        parts=parts,
        validation=ScoredRows.by(parts.fallback, splits.validation),
        calibration=ScoredRows.by(parts.fallback, splits.calibration),
        budget=context.budget,
        max_stages=context.settings.max_stages,
        cost=context.cost,
        repeats=ScoredRows.by(parts.fallback, splits.repeats) if splits.repeats else None,
    )


def _uncertified(context: Context, parts: Components, spec: StageSpec) -> Assembly:
    """Return a model with one stage, whose largest output decides."""
    has_fallback = context.settings.has_fallback
    has_dont_know = parts.signature.n_outputs > len(context.classes) > 0
    if has_fallback or has_dont_know:
        spec = spec._replace(threshold=LARGEST_DECIDES)
    reason = "certify=false, so the largest output decides"
    return Assembly(
        parts.cascade([spec]), Guarantee.none(context.budget, 0, reason) if has_fallback else None
    )


def _certified(
    context: Context, pool: Pool, certifier: Certifier, candidates: list[StageSpec], first_compressed: int
) -> Assembly:
    """Choose the stages, let each leading one use the nets before it, and then choose and certify again."""
    dropped = []
    # Only nets that learnt the fallback's scores share one scale, on which a formula can be fitted to them.
    if (
        pool.teacher is not None
        and not context.spec
        and len(stages := certifier.choose(candidates)[0].stages) > 1
    ):
        dropped = [spec.name for index, spec in enumerate(candidates) if index not in stages]
        chosen = [candidates[index] for index in stages]
        leading = list(takewhile(lambda spec: max(spec.combination.reads) < first_compressed, chosen))
        nets = pool._replace(parts=pool.parts._replace(pool=certifier.parts.pool[:first_compressed]))
        candidates = [*_blended(context, nets, leading, certifier.validation), *chosen[len(leading) :]]
    cascade, guarantee, threshold_sets = certifier.certify(candidates)
    return Assembly(cascade, replace(guarantee, dropped=(*dropped, *guarantee.dropped)), threshold_sets)


def _blended(context: Context, pool: Pool, specs: list[StageSpec], seen: ScoredRows) -> list[StageSpec]:
    """Return these stages, with each single net combined with the nets before it where that helps."""
    if len(specs) < 2:
        return specs
    settings = context.settings
    outputs = pool.parts.outputs(seen.rows.x)
    rng = generator(settings.seed, "blends")
    blended = []
    for number, spec in enumerate(specs, 1):
        so_far = list(dict.fromkeys(model for stage in specs[:number] for model in stage.combination.reads))
        if spec.combination.reads == (so_far[-1],) and seen.scores is not None:
            combination = blend(so_far, outputs, seen.scores, pool.fitness.objective, settings.ensemble, rng)
            if len(combination.reads) > 1:
                spec = spec._replace(name=f"{spec.name}+", combination=combination, blend=True)
        blended.append(spec)
    return blended

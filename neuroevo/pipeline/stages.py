"""From the pool to the model that is saved."""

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
from neuroevo.cascade.cost import TimeCost
from neuroevo.cascade.group import Member
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.stage import LARGEST_DECIDES, StageSpec
from neuroevo.compress.precision import is_coarse
from neuroevo.core.seeds import generator
from neuroevo.data.log import typical
from neuroevo.evolve.evaluator import score
from neuroevo.pipeline.compression import FLOAT, WHOLE_COPIES
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.pool import Pool

MAX_CANDIDATES = 10  # single nets offered as stages; the sequences to weigh grow as a power of this


def assemble(
    context: Context,
    pool: Pool,
    ensembles: Ensembles | None,
    own: Sequence[Member] = (),
    copies: Sequence[Member] = (),
) -> Assembly:
    """Choose the stages on validation rows and, in front of a fallback, certify their thresholds.

    The user's `own` candidates and the `copies` compete as single stages, and join no ensemble.
    """
    settings, validation, parts = context.settings, context.splits.validation, pool.parts
    losses = (
        score(pool.fitness.judge, parts.outputs(validation.x), validation.y) if parts.pool else np.zeros(1)
    )
    best = Combination((int(losses.argmin()),))
    combination = ensembles.combinations[settings.ensemble.combiner] if ensembles else best

    def plan(combination: Combination) -> StageSpec:
        name = "ensemble" if len(combination.reads) > 1 else parts.pool[combination.reads[0]].name
        return StageSpec(name, combination, min_margin=settings.objective.min_margin)

    if settings.certified:
        sizes, most = np.array([model.macs for _, model in parts.pool]), MAX_CANDIDATES - len(copies[1:])
        nets = spread_front(sizes, losses, max(most, 2)) if parts.pool else []
        nets += range(len(parts.pool), len(parts.pool) + len(own) + len(copies))
        parts = parts._replace(pool=[*parts.pool, *own, *copies])
        candidates = [plan(Combination((index,))) for index in nets]
        candidates += [plan(combination)] if len(combination.reads) > 1 else []
        return _certified(context, pool._replace(parts=parts), candidates, len(sizes) + len(own))

    may_defer = settings.has_fallback or parts.signature.n_outputs > len(context.classes) > 0
    cascade = parts.cascade(
        [plan(combination)._replace(threshold=LARGEST_DECIDES) if may_defer else plan(combination)]
    )
    reason = "certify=false, so the largest output decides"
    return Assembly(cascade, Guarantee.none(context.budget, 0, reason) if settings.has_fallback else None)


def cost_figures(context: Context, cascade: Cascade, outcomes: pd.DataFrame) -> dict[str, Any] | None:
    """What the stages were chosen to save, and the modelled seconds of a batch of the test rows."""
    if not (settings := context.settings).certified:
        return None
    model = TimeCost(settings.serve.batch_size, typical(context.splits.train.x))
    seconds, alone = model.seconds(cascade, outcomes["stage"].to_numpy())
    return {
        "kind": settings.cost,
        "batch_size": model.batch_size,
        "modelled_seconds": seconds,
        "modelled_fallback_seconds": alone,
    }


def spread_front(sizes: np.ndarray, losses: np.ndarray, most: int = MAX_CANDIDATES) -> list[int]:
    """Of nets in order of size, those that beat all smaller ones; if too many, fewer over the same range."""
    front = np.flatnonzero(losses <= np.minimum.accumulate(losses)).tolist()
    while len(front) > most:  # of the two closest in size, the smaller is the worse
        del front[int(np.diff(np.log(sizes[front] + 1)).argmin())]
    return front


def certifier_of(context: Context, parts: Components) -> Certifier:
    splits = context.splits
    seen, unseen = (ScoredRows.by(parts.fallback, rows) for rows in (splits.validation, splits.calibration))
    return Certifier(
        parts,
        seen,
        unseen,
        context.budget,
        context.settings.max_stages,
        context.cost,
        repeats=ScoredRows.by(parts.fallback, splits.repeats) if splits.repeats else None,
        unlearned=WHOLE_COPIES,
    )


def _certified(context: Context, pool: Pool, candidates: list[StageSpec], first_copy: int) -> Assembly:
    exact = [] if pool.parts.fallback is None or is_coarse(pool.parts.fallback) else [FLOAT]
    certifier, dropped = replace(certifier_of(context, pool.parts), exact=exact), list[str]()
    # Only nets that learnt the fallback's scores share a scale, on which a formula can be held to them.
    if pool.teacher is not None and len(stages := certifier.choose(candidates)[0].stages) > 1:
        dropped = [plan.name for index, plan in enumerate(candidates) if index not in stages]
        chosen, nets = [candidates[index] for index in stages], pool.parts.pool[:first_copy]
        leading = list(takewhile(lambda plan: max(plan.combination.reads) < first_copy, chosen))
        own = pool._replace(parts=pool.parts._replace(pool=nets))
        candidates = [*_blended(context, own, leading, certifier.validation), *chosen[len(leading) :]]
    cascade, guarantee, settings = certifier.certify(candidates)
    return Assembly(cascade, replace(guarantee, dropped=(*dropped, *guarantee.dropped)), settings)


def _blended(context: Context, pool: Pool, plans: list[StageSpec], seen: ScoredRows) -> list[StageSpec]:
    """These stages, each of a single net joined with the nets that have run before it where that helps."""
    if len(plans) < 2:
        return plans
    settings, outputs = context.settings, pool.parts.outputs(seen.rows.x)
    blended, rng = list[StageSpec](), generator(settings.seed, "blends")
    for number, plan in enumerate(plans, 1):
        members = list(dict.fromkeys(model for one in plans[:number] for model in one.combination.reads))
        if plan.combination.reads == (members[-1],) and seen.scores is not None:
            combination = blend(members, outputs, seen.scores, pool.fitness.objective, settings.ensemble, rng)
            if len(combination.reads) > 1:
                plan = plan._replace(name=f"{plan.name}+", combination=combination, blend=True)
        blended.append(plan)
    return blended

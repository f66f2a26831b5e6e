"""From the pool to the model that is saved."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from neuroevo.candidates.ensemble.blend import blend
from neuroevo.candidates.ensemble.build import Ensembles
from neuroevo.cascade.assemble import Assembly, Guarantee, ScoredRows, certified_cascade, planned, sizes_of
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.stage import LARGEST_DECIDES, StageSpec
from neuroevo.core.seeds import generator
from neuroevo.evolve.evaluator import score
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.pool import Pool

MAX_CANDIDATES = 10  # single nets offered as stages; the sequences to weigh grow as a power of this


def assemble(job: Context, pool: Pool, ensembles: Ensembles | None) -> Assembly:
    """Choose the stages on validation rows and, in front of a fallback, certify their thresholds."""
    settings, validation, parts = job.settings, job.splits.validation, pool.parts
    outputs = parts.outputs(validation.x)
    verdicts = score(pool.fitness.judge, outputs, validation.y)
    combination = (
        ensembles.combinations[settings.ensemble.combiner]
        if ensembles
        else Combination((int(verdicts.argmin()),))
    )

    def plan(combination: Combination) -> StageSpec:
        name = "ensemble" if len(combination.reads) > 1 else parts.pool[combination.reads[0]].name
        return StageSpec(name, combination, min_margin=settings.objective.min_margin)

    if settings.certified:
        nets = spread_front(np.array([member.model.macs for member in parts.pool]), verdicts)
        combinations = [Combination((index,)) for index in nets] + [combination] * (
            len(combination.reads) > 1
        )
        return _certified(job, pool, list(map(plan, combinations)), outputs)

    may_defer = settings.has_fallback or parts.signature.n_outputs > len(job.classes) > 0
    cascade = parts.cascade(
        [plan(combination)._replace(threshold=LARGEST_DECIDES) if may_defer else plan(combination)]
    )
    reason = "certify=false, so the largest output decides"
    return Assembly(cascade, Guarantee.none(job.budget, 0, reason) if settings.has_fallback else None)


def spread_front(sizes: np.ndarray, verdicts: np.ndarray) -> list[int]:
    """Of nets in order of size, those that beat all smaller ones; if too many, fewer over the same range."""
    front = np.flatnonzero(verdicts <= np.minimum.accumulate(verdicts)).tolist()
    while len(front) > MAX_CANDIDATES:  # of the two closest in size, the smaller is the worse
        del front[int(np.diff(np.log(sizes[front] + 1)).argmin())]
    return front


def _certified(job: Context, pool: Pool, candidates: list[StageSpec], outputs: Tensor) -> Assembly:
    parts, splits, most = pool.parts, job.splits, job.settings.max_stages
    seen, unseen = (ScoredRows.by(parts.fallback, rows) for rows in (splits.validation, splits.calibration))
    dropped = list[str]()
    # Only nets that learnt the fallback's scores share a scale, on which a formula can be held to them.
    if pool.teacher is not None and seen.scores is not None:
        stages = planned(parts, candidates, seen, sizes_of(splits.calibration), job.budget, most)[0].stages
        if len(stages) > 1:
            dropped = [plan.name for index, plan in enumerate(candidates) if index not in stages]
            candidates = _blended(job, pool, [candidates[index] for index in stages], outputs, seen.scores)
    assembly = certified_cascade(parts, candidates, seen, unseen, job.budget, most)
    guarantee = assembly.guarantee
    assert guarantee is not None
    return assembly._replace(guarantee=replace(guarantee, dropped=(*dropped, *guarantee.dropped)))


def _blended(
    job: Context, pool: Pool, plans: list[StageSpec], outputs: Tensor, scores: Tensor
) -> list[StageSpec]:
    """These stages, each of a single net joined with the nets that have run before it where that helps."""
    blended, rng = list[StageSpec](), generator(job.settings.seed, "blends")
    for number, plan in enumerate(plans, 1):
        members = list(dict.fromkeys(model for one in plans[:number] for model in one.combination.reads))
        if plan.combination.reads == (members[-1],):
            combination = blend(members, outputs, scores, pool.fitness.objective, job.settings.ensemble, rng)
            if len(combination.reads) > 1:
                plan = plan._replace(name=f"{plan.name}+", combination=combination, blend=True)
        blended.append(plan)
    return blended

"""From the pool to the model that is saved."""

from neuroevo.cascade.assemble import Assembly, Guarantee, Marked, certified_cascade
from neuroevo.cascade.stage import LARGEST_DECIDES, Plan
from neuroevo.ensemble.build import Ensembles, Recipe
from neuroevo.evolve.arena import score
from neuroevo.steps.job import Job
from neuroevo.steps.pool import Pool

MAX_CANDIDATES = 8  # single nets offered as stages; the sequences to weigh grow as a power of this


def assemble(job: Job, pool: Pool, ensembles: Ensembles | None) -> Assembly:
    """Choose the stages on validation rows and, in front of a fallback, certify their thresholds."""
    settings, validation, parts = job.settings, job.splits.validation, pool.parts
    verdicts = score(pool.goal.judge, parts.outputs(validation.x), validation.y)
    recipe = ensembles.recipes[settings.ensemble.combiner] if ensembles else Recipe((int(verdicts.argmin()),))

    def plan(recipe: Recipe) -> Plan:
        name = "ensemble" if len(recipe.reads) > 1 else parts.pool[recipe.reads[0]].name
        return Plan(name, recipe, min_margin=settings.objective.min_margin)

    if settings.certified:
        front = [index for index, verdict in enumerate(verdicts) if verdict <= verdicts[: index + 1].min()]
        recipes = [Recipe((index,)) for index in front[-MAX_CANDIDATES:]] + [recipe] * (len(recipe.reads) > 1)
        seen, unseen = (Marked.by(parts.fallback, rows) for rows in (validation, job.splits.calibration))
        candidates = list(map(plan, recipes))
        return certified_cascade(parts, candidates, seen, unseen, job.budget, settings.max_stages)

    may_defer = settings.has_fallback or parts.signature.n_outputs > len(job.classes) > 0
    cascade = parts.cascade([plan(recipe)._replace(threshold=LARGEST_DECIDES) if may_defer else plan(recipe)])
    reason = "certify=false, so the largest output decides"
    return Assembly(cascade, Guarantee.none(job.budget, 0, reason) if settings.has_fallback else None)

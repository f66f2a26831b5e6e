"""Filling the pool of models, and choosing an ensemble from it."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from neuroevo.candidates.ensemble.build import Ensembles, build_ensemble
from neuroevo.candidates.families import fit_family
from neuroevo.cascade.assemble import Components
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.signature import Signature
from neuroevo.core.seeds import generator
from neuroevo.data.augment import Augment
from neuroevo.data.inputs import profile_inputs
from neuroevo.evolve.evaluator import Fitness
from neuroevo.evolve.search import Searches
from neuroevo.evolve.targets import TargetScale
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.pipeline.context import Context, History
from neuroevo.pipeline.fallback import Fallback
from neuroevo.train.distillation import teacher_logits


class Pool(NamedTuple):
    parts: Components
    goal: Fitness
    history: History
    row_evaluations: int


def fill_pool(job: Context, fallback: Fallback) -> Pool:
    """The champions of every search, smallest first, and then any other families."""
    splits, settings, goal = job.splits, job.settings, job.goal(fallback.macs, fallback.validation_error)
    augment = settings.augment if settings.search.augment else Augment()
    if fallback.module and isinstance(settings.tuner, HybridTuner) and settings.tuner.distil:
        rng = generator(settings.seed, "lessons")
        lessons = teacher_logits(
            fallback.module, fallback.macs, splits.train.x, augment, rng, job.progress, job.ranks
        )
        goal = replace(goal, lessons=lessons)

    train, validation = job.pooled(splits.train), job.pooled(splits.validation)
    targets = None if job.classes else TargetScale.fit(train)
    x = splits.train.x
    if (level := _level(job)) is not None:
        # The nets forecast a trend's change. What never varies is neither read by them nor guarded.
        x = x.clone()
        x[:, level] = 0
    found = Searches(
        train=targets.scaled(train) if targets else train,
        validation=targets.scaled(validation) if targets else validation,
        profile=job.ranks.first(
            lambda: job.profile if level is None else profile_inputs(x, settings.search.min_significance)
        ),
        goal=goal,
        designer=settings.designer,
        tuner=settings.tuner,
        settings=settings.search,
        augment=replace(augment, shift=augment.shift * train.x.shape[-1] / job.shape[-1]),
        seed=settings.seed,
        fallback_macs=fallback.macs,
        ranks=job.ranks,
    ).run(job.progress, job.checkpoints)
    graphs = [targets.restored(graph) if targets else graph for graph in found.graphs]
    pool = [Member(f"net{rank}", graph) for rank, graph in enumerate(sorted(graphs, key=lambda g: g.macs), 1)]
    pool += _other_families(job, splits.train.x, train.y)

    signature = Signature(
        shape=job.shape,
        classes=job.classes,
        n_outputs=goal.objective.n_outputs,
        encoding=splits.encoding,
        plain_images=splits.task.plain_images,
        pooling=job.pooling,
        target_offset=splits.target_offset,
    )
    parts = Components(signature, Guard.around(x), pool, fallback.module, fallback.macs)
    return Pool(parts, goal, found.history, found.row_evaluations)


def combine(job: Context, pool: Pool) -> Ensembles | None:
    settings, validation = job.settings.ensemble, job.splits.validation
    if settings.members == 1 and not settings.families:
        return None
    rng = generator(job.settings.seed, "ensemble")
    if settings.combiner == "gp" and _level(job) is not None:
        settings = replace(settings, combiner="mean")  # a fitted formula holds only at the levels it saw
    built = build_ensemble(pool.parts.outputs(validation.x), validation.y, pool.goal.objective, settings, rng)
    built.combinations.setdefault(job.settings.ensemble.combiner, built.combinations["mean"])
    return built


def refit_families(job: Context, pool: Pool) -> Pool:
    """Once the formula is fixed, the other families may learn from the validation rows too."""
    if not job.settings.ensemble.families:
        return pool
    refitted = _other_families(job, *job.splits.fitting_rows())
    return pool._replace(parts=pool.parts._replace(pool=[*pool.parts.pool[: -len(refitted)], *refitted]))


def _level(job: Context) -> int | None:
    return job.splits.encoding.level if job.splits.encoding else None


def _other_families(job: Context, x: Tensor, y: Tensor) -> list[Member]:
    weights = None if job.class_weights is None else job.class_weights[y.cpu().numpy()]
    return [
        Member(name, fit_family(name, job.pooling(x) if job.pooling else x, y, len(job.classes), weights))
        for name in job.settings.ensemble.families
    ]

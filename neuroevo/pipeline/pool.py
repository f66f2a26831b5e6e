"""The pool: the evolved nets and any other families of models, and the ensembles that are built from them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from neuroevo.candidates.ensemble.build import Ensembles, build_ensemble
from neuroevo.candidates.families import fit_family
from neuroevo.cascade.assemble import Components
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.signature import Signature
from neuroevo.core.seeds import generator
from neuroevo.data.log import layout_of
from neuroevo.data.ranges import without_rare_features
from neuroevo.evolve.fitness import Fitness
from neuroevo.evolve.imitation import Imitation
from neuroevo.evolve.search import Problem
from neuroevo.nets.graph import Graph
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.fallback import Fallback
from neuroevo.pipeline.searches import fitness_for
from neuroevo.train.distillation import TeacherLogits

FAMILIES_WITH_ROWS = ("neighbours", "forest")  # these store rows, or have leaves with a single row


class Pool(NamedTuple):
    """The models that stages and ensembles are chosen from, with what they were trained on and for."""

    parts: Components
    fitness: Fitness
    teacher: TeacherLogits | None


def fill_pool(context: Context, fallback: Fallback, problem: Problem, graphs: list[Graph]) -> Pool:
    """Return the pool of the searches' best `graphs`, smallest first, followed by any other families."""
    splits = context.splits
    objective = problem.fitness.objective
    targets = objective if isinstance(objective, Imitation) else context.target_scale
    graphs = [targets.restored(graph) if targets else graph for graph in graphs]
    pool = [Member(f"net{rank}", graph) for rank, graph in enumerate(sorted(graphs, key=lambda g: g.macs), 1)]
    pool += _other_families(context, splits.train.x, splits.train.y)
    if revealing := [name for name in context.settings.ensemble.families if name in FAMILIES_WITH_ROWS]:
        context.note(
            f"A saved {' or '.join(revealing)} model holds values of single training rows. If the rows are "
            "private, keep the run and its exports private too, or change ensemble.families."
        )
    fitness = fitness_for(context, fallback)  # the restored nets give targets in the task's units
    return Pool(components(context, fallback, pool, fitness.objective.n_outputs), fitness, problem.teacher)


def components(context: Context, fallback: Fallback, pool: list[Member], n_outputs: int) -> Components:
    """Return all that a cascade needs but its stages. A featuriser computes only what the pool reads."""
    splits = context.splits
    featurizer = context.featurizer
    if featurizer and pool:
        featurizer = featurizer.making(np.concatenate([model.inputs_read for _, model in pool]))
    signature = Signature(
        shape=context.shape,
        classes=context.classes,
        n_outputs=n_outputs,
        encoding=splits.encoding,
        columns=splits.task.columns,
        plain_images=splits.task.plain_images,
        preprocessor=splits.task.preprocessor,
        pooling=context.pooling,
        layout=layout_of(splits.train.x),
        featurizer=featurizer,
        target_offset=splits.target_offset,
        spec=context.spec,
    )
    rows = context.readable
    if featurizer:
        guard = Guard.behind_featurizer(rows.x.device)
    else:
        guard = Guard.around(rows.x, rows.cluster, context.settings.has_fallback)
    return Components(signature, guard, pool, fallback.module, fallback.macs)


def combine(context: Context, pool: Pool) -> Ensembles | None:
    """Build ensembles of the pool's models on the validation rows, unless the settings ask for none."""
    settings = context.settings.ensemble
    validation = context.splits.validation
    if not pool.parts.pool or context.spec or (settings.members == 1 and not settings.families):
        return None
    rng = generator(context.settings.seed, "ensemble")
    if settings.combiner == "gp" and context.level is not None:
        settings = replace(settings, combiner="mean")  # a fitted formula holds only at the levels it saw
    built = build_ensemble(
        pool.parts.outputs(validation.x), validation.y, pool.fitness.objective, settings, rng
    )
    built.combinations.setdefault(context.settings.ensemble.combiner, built.combinations["mean"])
    return built


def refit_families(context: Context, pool: Pool) -> Pool:
    """Fit the other families again with the validation rows added. The formula must be fixed first."""
    if not context.settings.ensemble.families:
        return pool
    refitted = _other_families(context, *context.splits.fitting_rows())
    return pool._replace(parts=pool.parts._replace(pool=[*pool.parts.pool[: -len(refitted)], *refitted]))


def _other_families(context: Context, x: Tensor, y: Tensor) -> list[Member]:
    names = context.settings.ensemble.families
    if not names:
        return []
    weights = None if context.class_weights is None else context.class_weights[y.cpu().numpy()]
    x = context.pooling(x) if context.pooling else x
    train = context.splits.train
    x = without_rare_features(x, context.pooling(train.x) if context.pooling else train.x, train.cluster)
    return [Member(name, fit_family(name, x, y, len(context.classes), weights)) for name in names]

"""The steps of `pipeline.py`: each takes what it needs from the run's settings to one component."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from neuroevo.baselines.networks import check_fits
from neuroevo.cascade.assemble import Guarantee, Parts, certified_cascade
from neuroevo.cascade.certify import Budget, check_feasible, rare_classes
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.module import Cascade, Signature
from neuroevo.cascade.stage import LARGEST_DECIDES, Plan
from neuroevo.data.inputs import InputProfile, profile_inputs
from neuroevo.data.splits import Splits
from neuroevo.ensemble.bank import Member
from neuroevo.ensemble.build import Ensembles, Recipe, build_ensemble
from neuroevo.ensemble.families import fit_family
from neuroevo.errors import InputError
from neuroevo.evolve.arena import Goal, score
from neuroevo.evolve.goal import Prices, make_goal
from neuroevo.evolve.neat.settings import NeatSettings
from neuroevo.evolve.search import Searches
from neuroevo.evolve.targets import TargetScale
from neuroevo.evolve.teacher import prepare_lessons
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.nets.macs import count_macs
from neuroevo.progress import Progress
from neuroevo.seeds import generator
from neuroevo.settings import Settings

History = list[dict[str, Any]]
SELECTING_COST = 1.5  # the coded designers' price of an input; a column of noise gains about 0.5 by chance
MAX_CANDIDATES = 8  # single nets offered as stages; the sequences to weigh grow as a power of this


class Fallback(NamedTuple):
    module: nn.Module | None = None
    macs: int = 0
    validation_error: float = 0.0
    history: tuple[dict[str, Any], ...] = ()


class Pool(NamedTuple):
    parts: Parts
    goal: Goal
    history: History
    row_evaluations: int


def budget_of(splits: Splits, settings: Settings) -> Budget:
    return Budget(
        max_added_error=settings.max_added_error,
        max_class_loss=settings.max_class_loss,
        confidence=settings.confidence,
        rare_classes=rare_classes(splits.train.y.cpu().numpy(), len(splits.task.classes)),
    )


def check(splits: Splits, settings: Settings) -> InputProfile:
    """Refuse now, before any training, what could only fail later."""
    classes, shape = splits.task.classes, splits.train.x.shape[1:]
    settings.augment.check(shape)
    if settings.has_fallback:
        if not classes:
            raise InputError(
                f"A cascade needs classes, and this task is a {splits.task.kind}. Use fallback=none."
            )
        check_fits(settings.fallback.kind_for(len(shape)), shape)
    if settings.certified:
        held, spare = (
            np.bincount(rows.y.cpu().numpy(), minlength=len(classes))
            for rows in (splits.calibration, splits.train)
        )
        check_feasible(held, spare, classes, budget_of(splits, settings))
    goal = _goal(splits, settings, Fallback(macs=1))
    if settings.ensemble.families and goal.objective.n_outputs > max(len(classes), 1):
        raise InputError("ensemble.families needs objective.dont_know=false.")
    return profile_inputs(splits.train.x, settings.search.min_significance)


def train_fallback(splits: Splits, settings: Settings, progress: Progress) -> Fallback:
    if not settings.has_fallback:
        return Fallback()
    from neuroevo.baselines import training  # Lightning takes seconds to import

    module, history = training.train_fallback(
        splits, settings.fallback, settings.augment, settings.seed, progress
    )
    return Fallback(
        module, count_macs(module, splits.train.x), history[-1]["validation_error"], tuple(history)
    )


def _goal(splits: Splits, settings: Settings, fallback: Fallback) -> Goal:
    search, n = settings.search, len(splits.train)
    input_cost = search.input_cost
    if input_cost is None:
        input_cost = (
            0 if isinstance(settings.designer, NeatSettings) or settings.has_fallback else SELECTING_COST
        )
    prices = Prices(1 / fallback.macs if settings.has_fallback else search.edge_cost / n, input_cost / n)
    # A stage's mistakes do no harm where the fallback errs too, as it does on about half of those rows.
    allowed = settings.max_added_error + fallback.validation_error / 2 if settings.certified else None
    return make_goal(splits.task.classes, settings.objective, prices, allowed)


def fill_pool(
    splits: Splits, profile: InputProfile, fallback: Fallback, settings: Settings, progress: Progress
) -> Pool:
    """The champions of every search, and any other families."""
    train, classes, goal = splits.train, splits.task.classes, _goal(splits, settings, fallback)
    if fallback.module and isinstance(settings.tuner, HybridTuner) and settings.tuner.distil:
        rng = generator(settings.seed, "lessons")
        goal = replace(goal, lessons=prepare_lessons(fallback.module, train.x, settings.augment, rng))
    targets = None if classes else TargetScale.fit(train)
    found = Searches(
        train=targets.scaled(train) if targets else train,
        validation=targets.scaled(splits.validation) if targets else splits.validation,
        profile=profile,
        goal=goal,
        designer=settings.designer,
        tuner=settings.tuner,
        settings=settings.search,
        augment=settings.augment,
        seed=settings.seed,
    ).run(progress)
    graphs = sorted(
        (targets.restored(graph) if targets else graph for graph in found.graphs), key=lambda g: g.macs
    )
    pool = [Member(f"net{number}", graph) for number, graph in enumerate(graphs, 1)]

    pool += _other_families(train.x, train.y, classes, settings)
    signature = Signature(
        shape=tuple(train.x.shape[1:]),
        classes=classes,
        n_outputs=goal.objective.n_outputs,
        encoding=splits.encoding,
    )
    parts = Parts(signature, Guard.around(train.x), pool, fallback.module, fallback.macs)
    return Pool(parts, goal, found.history, found.row_evaluations)


def _other_families(x: Tensor, y: Tensor, classes: tuple[str, ...], settings: Settings) -> list[Member]:
    weights = None
    if named := settings.objective.class_weights:
        weights = np.array([named.get(name, 1.0) for name in classes])[y.cpu().numpy()]
    return [
        Member(name, fit_family(name, x, y, len(classes), weights)) for name in settings.ensemble.families
    ]


def combine(pool: Pool, splits: Splits, settings: Settings) -> Ensembles | None:
    if settings.ensemble.members == 1 and not settings.ensemble.families:
        return None
    outputs, rng = pool.parts.outputs(splits.validation.x), generator(settings.seed, "ensemble")
    return build_ensemble(outputs, splits.validation.y, pool.goal.objective, settings.ensemble, rng)


def refit_families(pool: Pool, splits: Splits, settings: Settings) -> Pool:
    """Once the formula is fixed, the other families may learn from the validation rows too."""
    if not settings.ensemble.families:
        return pool
    refitted = _other_families(*splits.fitting_rows(), splits.task.classes, settings)
    return pool._replace(parts=pool.parts._replace(pool=[*pool.parts.pool[: -len(refitted)], *refitted]))


def assemble(
    pool: Pool, ensembles: Ensembles | None, splits: Splits, settings: Settings
) -> tuple[Cascade, Guarantee | None]:
    """Choose the stages on validation rows and, in front of a fallback, certify their thresholds."""
    parts, members = pool.parts, pool.parts.pool
    verdicts = score(pool.goal.judge, parts.outputs(splits.validation.x), splits.validation.y)
    singles = [Plan(member.name, Recipe((index,))) for index, member in enumerate(members)]
    recipe = ensembles.recipes[settings.ensemble.combiner] if ensembles else None
    ensemble = [Plan("ensemble", recipe)] if recipe and len(recipe.reads) > 1 else []

    if settings.certified:
        front = [plan for index, plan in enumerate(singles) if verdicts[index] <= verdicts[: index + 1].min()]
        candidates = front[-MAX_CANDIDATES:] + ensemble
        budget = budget_of(splits, settings)
        return certified_cascade(
            parts, candidates, splits.validation, splits.calibration, budget, settings.max_stages
        )

    if recipe:
        plan = ensemble[0] if ensemble else Plan(members[recipe.reads[0]].name, recipe)
    else:
        plan = singles[int(verdicts.argmin())]
    if settings.has_fallback or parts.signature.n_outputs > len(splits.task.classes) > 0:
        plan = plan._replace(threshold=LARGEST_DECIDES)
    cascade = parts.cascade([plan._replace(min_margin=settings.objective.min_margin)])
    if not settings.has_fallback:
        return cascade, None
    return cascade, Guarantee.none(
        budget_of(splits, settings), 0, "certify=false, so the largest output decides"
    )

"""Would something simpler do as well? Rivals get the rows, lessons and certification of the evolved nets."""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from neuroevo.candidates import rivals as networks
from neuroevo.candidates.coaching import BATCH_SIZE, Coach, Course
from neuroevo.candidates.rivals import Rival
from neuroevo.cascade.assemble import Components, ScoredRows, answers_of, certified_cascade, sizes_of
from neuroevo.cascade.certify import certify, choose_test
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.models.built_in import run_batched
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import StageSpec
from neuroevo.core.seeds import generator
from neuroevo.evolve.evaluator import score
from neuroevo.evolve.objectives import CrossEntropy
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.fallback import Fallback
from neuroevo.pipeline.searches import fitness_for
from neuroevo.report.rivals import Entry, Rivals
from neuroevo.train.distillation import TeacherLogits, teacher_logits

EPOCHS, MIN_STEPS, MAX_STEPS = 20, 1_500, 8_000
FIRST_PRUNING, LATER_PRUNING, PLAIN = 2.0, 1.5, 0.15  # the lengths of those courses, in `rival_steps`


class _Untrained(NamedTuple):
    dense: list[Rival]
    cnns: list[Rival]
    wide: Rival  # to be pruned


def get_rivals(job: Context, fallback: Fallback, lessons: TeacherLogits | None) -> Rivals:
    """Trained and certified. Like `pipeline.fit`, it never reads the test rows."""
    trained = _trained(job, fallback, lessons)
    signature = Signature(
        shape=job.shape, classes=job.classes, n_outputs=len(job.classes), pooling=job.pooling
    )
    pool = [Member(rival.name, rival) for rival in trained]  # type: ignore[arg-type]
    parts = Components(signature, Guard.around(job.splits.train.x), pool, fallback.module, fallback.macs)
    plans = [StageSpec(rival.name, Combination((index,))) for index, rival in enumerate(trained)]
    seen, unseen = (
        ScoredRows.by(fallback.module, rows) for rows in (job.splits.validation, job.splits.calibration)
    )

    entries = []
    for rival, plan in zip(trained, plans, strict=True):
        assembly = certified_cascade(parts, [plan], seen, unseen, job.budget, 1)
        entries.append(Entry(rival.name, rival.family, [plan], assembly))
    if plans and job.settings.max_stages > 1:
        # The evolved cascade may have several stages, so its rivals may join forces too.
        assembly = certified_cascade(parts, plans, seen, unseen, job.budget, job.settings.max_stages)
        if len(assembly.plans) > 1:
            entries.append(Entry("rivals in sequence", "sequence", assembly.plans, assembly))
    for rival, plan in zip(trained, plans, strict=True):
        if rival.family == "cnn":
            # The same test, of the one setting that defers nothing.
            test, _ = choose_test(sizes_of(unseen.rows), job.budget, answers_of(parts, [plan], seen))
            verdict = certify(answers_of(parts, [plan], unseen), np.full((1, 1), -np.inf), test, job.budget)
            entries.append(Entry(f"{rival.name} alone", "cnn", [plan], None, verdict.setting is not None))
    return Rivals(parts, entries)


def _trained(job: Context, fallback: Fallback, lessons: TeacherLogits | None) -> list[Rival]:
    settings, train, n_classes = job.settings, job.pooled(job.splits.train), len(job.classes)
    assert fallback.module is not None
    if lessons is None:
        x, rng = job.splits.train.x, generator(settings.seed, "lessons")
        lessons = teacher_logits(fallback.module, fallback.macs, x, settings.augment, rng, job.progress)
    coach = Coach(
        train=train,
        lessons=lessons,
        objective=CrossEntropy(job.classes, False, settings.objective),
        seed=settings.seed,
        progress=job.progress,
        checkpoints=job.checkpoints.within("rivals"),
    )
    steps = settings.rival_steps or int(np.clip(EPOCHS * len(train) / BATCH_SIZE, MIN_STEPS, MAX_STEPS))
    judge, validation = (
        fitness_for(job, fallback).judge,
        job.pooled(job.splits.validation),
    )

    def best_forms(course: Course, rivals: Sequence[Rival]) -> list[Rival]:
        """Augmentation can be too much for a small net, so a copy ends on the plain rows and labels."""
        if not rivals:
            return []
        coach.run(course, rivals)
        taught, plain = copy.deepcopy(rivals), copy.deepcopy(rivals)
        ending = Course(
            name=f"{course.name} plain",
            steps=math.ceil(PLAIN * steps),
            learning_rate=course.learning_rate / 2,
            taught=False,
            edges=course.edges,
        )
        coach.run(ending, plain)
        pairs = list(zip(taught, plain, strict=True))
        outputs = (torch.stack([run_batched(net, validation.x) for net in pair]) for pair in pairs)
        return [
            pair[score(judge, one, validation.y).argmin()] for pair, one in zip(pairs, outputs, strict=True)
        ]

    dense, cnns, wide = _untrained(job, tuple(train.x.shape[1:]), fallback.macs)
    rivals = best_forms(Course(name="MLPs", steps=steps, learning_rate=0.005), dense)
    budgets = [
        edges for edges in networks.edge_budgets(train.x.shape[1:], n_classes) if edges < fallback.macs
    ]
    for number, edges in enumerate(budgets):  # each is cut from the one before, and so has all its training
        wide.name, length = f"pruned MLP {edges:,}", LATER_PRUNING if number else FIRST_PRUNING
        course = Course(
            name=f"pruned {edges}", steps=math.ceil(length * steps), learning_rate=0.004, edges=edges
        )
        rivals += best_forms(course, [wide])
    return rivals + best_forms(Course(name="CNNs", steps=steps, learning_rate=0.01), cnns)


def _untrained(job: Context, shape: tuple[int, ...], fallback_macs: int) -> _Untrained:
    """Without those that cost as much as the fallback."""
    task, device = (job.profile, shape, len(job.classes)), job.splits.train.x.device
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(
            int(generator(job.settings.seed, "rival weights").integers(2**62))
        )
        dense, cnns = (
            [rival.to(device) for rival in family if rival.macs < fallback_macs]
            for family in (networks.dense_rivals(*task), networks.small_cnns(*task))
        )
        return _Untrained(
            dense, cnns, networks.perceptron("", "pruned_mlp", networks.PRUNED_FROM, *task).to(device)
        )

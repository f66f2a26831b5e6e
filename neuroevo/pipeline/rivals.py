"""Would something simpler do as well? Rivals get the rows, teacher and certification of the evolved nets."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from neuroevo.cascade.assemble import Certifier
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.cost import MacCost, StageCost, mean_cost
from neuroevo.cascade.routing import Work
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import ANSWERS_ALL, Origin, StageSpec
from neuroevo.compress.build import Compressed
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.rivals import BATCH_SIZE, INT8_RIVAL, RivalPlans
from neuroevo.core.seeds import generator
from neuroevo.data.augment import Augment
from neuroevo.evolve.objectives import CrossEntropy
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.fallback import Fallback
from neuroevo.pipeline.plan_runner import PlanRunner, job_for
from neuroevo.pipeline.pool import components
from neuroevo.pipeline.stages import certifier_of
from neuroevo.report.figures import RivalCascade
from neuroevo.train.distillation import TeacherLogits, teacher_logits
from neuroevo.train.sampler import Sampler
from neuroevo.train.trainer import Trainer

# The default length of a rival's training.
EPOCHS = 20
MIN_STEPS = 1_500
MAX_STEPS = 8_000


class _FreeStages(MacCost):
    """A cost model in which stages cost nothing, so that even a slow rival is certified and then timed."""

    def of_stage(self, combination: Combination, models: Sequence[Any], signature: Signature) -> StageCost:
        return StageCost(Work({}))


def get_rivals(context: Context, fallback: Fallback, teacher: TeacherLogits | None) -> list[RivalCascade]:
    """Train the rivals, and certify each in front of the fallback. The test rows are never read."""
    certifier = certifier_of(context, components(context, fallback, [], len(context.classes)))
    families, models = zip(*_built_rivals(context, fallback, teacher, certifier), strict=True)
    joint, specs = _offering(certifier, models)
    single = replace(joint, cost=_FreeStages())

    def certified(name: str, family: str, offered: list[StageSpec], alone: bool = False) -> RivalCascade:
        cascade, guarantee, _ = (joint if family == "sequence" else single).certify(offered, alone)
        if not guarantee.certified:
            cascade = joint.parts.cascade([offered[0]._replace(threshold=ANSWERS_ALL)])
        return RivalCascade(name, family, cascade, guarantee, alone)

    rivals = [certified(spec.name, family, [spec]) for family, spec in zip(families, specs, strict=True)]
    # The evolved cascade may have several stages, so the rivals may be combined too.
    sequence = certified("rivals in sequence", "sequence", specs)
    if len(sequence.cascade.stages) > 1:
        rivals.append(sequence)
    for family, spec in zip(families, specs, strict=True):
        if family in ("cnn", "pruned_cnn"):
            rivals.append(certified(f"{spec.name} alone", family, [spec], alone=True))
    return rivals


def _built_rivals(
    context: Context, fallback: Fallback, teacher: TeacherLogits | None, certifier: Certifier
) -> list[tuple[str, Compressed]]:
    """Return each rival's family and model. Of the pruned CNNs, only the size with the fastest cascade."""
    module = fallback.module
    assert module is not None
    job = _student_job(context, fallback, teacher)
    n_rows = len(context.features or context.splits.train)
    default_steps = int(np.clip(EPOCHS * n_rows / BATCH_SIZE, MIN_STEPS, MAX_STEPS))
    students = list(
        RivalPlans(
            shape=job.x.shape[1:],
            n_classes=len(context.classes),
            max_macs=fallback.macs,
            steps=context.settings.rival_steps or default_steps,
            augmented=context.settings.augment.active or context.features is not None,
            on_cpu=job.x.is_cpu,
        )
    )
    runner = PlanRunner(context, [plan for _, plan in students], lambda: job, "rival")
    built = [
        (family, part._replace(origin=Origin.INDEPENDENT))
        for family, plan in students
        for part in runner.run(plan, f"rival {plan.name}")
    ]
    if sizes := [part for family, part in built if family == "pruned_cnn"]:
        fastest = min(sizes, key=lambda part: _cascade_seconds(context, certifier, part))
        built = [(family, part) for family, part in built if family != "pruned_cnn"]
        built.append(("pruned_cnn", fastest._replace(name="pruned CNN")))
    family, plan = INT8_RIVAL
    runner = PlanRunner(context, [plan], lambda: job_for(context, module, context.splits.train), "rival")
    return built + [(family, part) for part in runner.run(plan, f"rival {plan.name}")]


def _student_job(context: Context, fallback: Fallback, teacher: TeacherLogits | None) -> CompressionJob:
    """Return the job whose samples are those that the evolved nets train on."""
    settings = context.settings
    train = context.pooled(context.splits.train)
    assert fallback.module is not None
    if teacher is None and context.features and train.scores is not None:
        teacher = TeacherLogits(train.scores[None], None)
    elif teacher is None:
        raw = context.splits.train.x
        rng = generator(settings.seed, "lessons")
        teacher = teacher_logits(fallback.module, fallback.macs, raw, settings.augment, rng, context.progress)
    loss = CrossEntropy(context.classes, False, settings.objective).surrogate
    return CompressionJob(
        model=fallback.module,
        x=teacher.samples(train.x),
        known_scores=teacher.scores.flatten(0, 1),
        seed=settings.seed,
        external=False,
        trainer=Trainer(Sampler(train, context.profile, Augment(), teacher), loss),
        progress=context.progress,
        latency=context.latency,
    )


def _offering(certifier: Certifier, models: Sequence[Compressed]) -> tuple[Certifier, list[StageSpec]]:
    """Return a certifier whose pool holds these models, and a candidate stage for each."""
    specs = [StageSpec(part.name, Combination((n,)), origin=part.origin) for n, part in enumerate(models)]
    return replace(certifier, parts=certifier.parts._replace(pool=[part.member for part in models])), specs


def _cascade_seconds(context: Context, certifier: Certifier, rival: Compressed) -> float:
    """Return the expected latency per validation row with this rival as the only stage."""
    parts = certifier.parts
    time = context.time_cost
    alone, specs = _offering(replace(certifier, cost=_FreeStages()), [rival])
    choice, _ = alone.choose(specs)
    stage_cost = time.of_model(rival.model, rival.model.macs, parts.signature.pooled)
    costs = [stage_cost, time.of_model(parts.fallback, parts.fallback_macs)]
    # If the rival is not chosen, it runs and every row goes on to the fallback.
    answering_stage = choice.answering_stage if choice.stages else np.ones_like(choice.answering_stage)
    return mean_cost(costs, answering_stage, time.batch_size)

"""Would something simpler do as well? Rivals get the rows, teacher and certification of the evolved nets."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from neuroevo.backends.onnx_copies import float_copy, int8_copy
from neuroevo.candidates.rivals import BATCH_SIZE, Rival, RivalTraining
from neuroevo.cascade.assemble import Certifier
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.cost import MAC, MacCost, StageCost, TimeCost, mean_cost
from neuroevo.cascade.group import Member
from neuroevo.cascade.models.dense import DenseNetwork
from neuroevo.cascade.routing import Work
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import ANSWERS_ALL, StageSpec
from neuroevo.core.seeds import generator
from neuroevo.data.augment import Augment
from neuroevo.evolve.evaluator import score
from neuroevo.evolve.objectives import CrossEntropy
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.fallback import Fallback
from neuroevo.pipeline.pool import components
from neuroevo.pipeline.searches import fitness_for
from neuroevo.pipeline.stages import certifier_of
from neuroevo.report.figures import RivalCascade
from neuroevo.runtimes.cost import Cost
from neuroevo.runtimes.model import run_batched
from neuroevo.train.distillation import TeacherLogits, teacher_logits
from neuroevo.train.sampler import Sampler
from neuroevo.train.trainer import Trainer

EPOCHS, MIN_STEPS, MAX_STEPS = 20, 1_500, 8_000


class _Free(MacCost):
    """Under it any stage pays. A single stage's threshold needs no cost, and the clock will judge it."""

    def of_stage(self, combination: Combination, models: Sequence[Any], signature: Signature) -> StageCost:
        return StageCost(Work({}))


def get_rivals(
    context: Context, fallback: Fallback, teacher: TeacherLogits | None, only_onnx: bool = False
) -> list[RivalCascade]:
    """Trained and certified. Like `flow.fit`, it never reads the test rows."""
    training = _training(context, fallback, teacher)
    joint = certifier_of(context, components(context, fallback, [], len(context.classes)))
    trained = [] if only_onnx else list(map(_fastest, training.rivals()))
    trained += _pruned_cnn(context, list(training.pruned_cnns()), joint) + _int8_copy(context, fallback)
    joint, specs = _offered(joint, [Member(rival.name, rival.model) for rival in trained])
    single = replace(joint, cost=_Free())

    def certified(name: str, family: str, specs: list[StageSpec], alone: bool = False) -> RivalCascade:
        cascade, guarantee, _ = (joint if family == "sequence" else single).certify(specs, alone)
        if not guarantee.certified:
            cascade = joint.parts.cascade([specs[0]._replace(threshold=ANSWERS_ALL)])
        return RivalCascade(name, family, cascade, guarantee, alone)

    pairs = list(zip(trained, specs, strict=True))
    found = [certified(rival.name, rival.family, [spec]) for rival, spec in pairs]
    # The evolved cascade may have several stages, so its rivals may join forces too.
    several = [certified("rivals in sequence", "sequence", specs)] if specs and not only_onnx else []
    found += [one for one in several if len(one.cascade.stages) > 1]
    cnns = [(rival.family, spec) for rival, spec in pairs if rival.family in ("cnn", "pruned_cnn")]
    return found + [
        certified(f"{spec.name} alone", family, [spec], True) for family, spec in cnns if not only_onnx
    ]


def _offered(certifier: Certifier, pool: list[Member]) -> tuple[Certifier, list[StageSpec]]:
    specs = [StageSpec(name, Combination((index,))) for index, (name, _) in enumerate(pool)]
    return replace(certifier, parts=certifier.parts._replace(pool=pool)), specs


def _fastest(rival: Rival) -> Rival:
    """On a CPU, PyTorch's calls would take several times as long as a small dense net's arithmetic."""
    net = rival.model
    return (
        rival._replace(model=float_copy(net)) if isinstance(net, DenseNetwork) and net.scale.is_cpu else rival
    )


def _pruned_cnn(context: Context, sizes: list[DenseNetwork], certifier: Certifier) -> list[Rival]:
    """The size whose cascade has the least modelled time on the validation rows."""
    if not sizes:
        return []
    x, parts, batch_size = context.splits.train.x[:2], certifier.parts, context.settings.serve.batch_size
    fallback = TimeCost(batch_size, x[:1]).of_model(parts.fallback, parts.fallback_macs)

    def seconds(net: DenseNetwork) -> float:
        alone, specs = _offered(replace(certifier, cost=_Free()), [Member("", net)])
        choice = alone.choose(specs)[0]
        return mean_cost([Cost(MAC * net.macs), fallback], choice.expected + (not choice.stages), batch_size)

    best = min(sizes, key=seconds)
    return [Rival("pruned CNN", "pruned_cnn", float_copy(best))]


def _int8_copy(context: Context, fallback: Fallback) -> list[Rival]:
    assert fallback.module is not None
    try:
        return [Rival("int8 copy", "int8", int8_copy(fallback.module, fallback.macs, context.splits.train.x))]
    except ValueError as error:
        context.progress.say(f"Note: no int8 copy of the fallback is among the rivals ({error}).")
        return []


def _training(context: Context, fallback: Fallback, teacher: TeacherLogits | None) -> RivalTraining:
    settings, splits = context.settings, context.splits
    train, validation = context.pooled(splits.train), context.pooled(splits.validation)
    assert fallback.module is not None
    if teacher is None:
        x, rng = splits.train.x, generator(settings.seed, "lessons")
        teacher = teacher_logits(fallback.module, fallback.macs, x, settings.augment, rng, context.progress)
    plain = Sampler(train, context.profile, Augment())
    loss = CrossEntropy(context.classes, False, settings.objective).surrogate
    judge = fitness_for(context, fallback).judge

    def validation_loss(nets: nn.Module) -> np.ndarray:
        by_row = run_batched(lambda x: nets(plain.scaled(x)).transpose(0, 1), validation.x)
        return score(judge, by_row.transpose(0, 1), validation.y)

    return RivalTraining(
        distilling=Trainer(Sampler(train, context.profile, Augment(), teacher), loss),
        plain=Trainer(plain, loss),
        validation_loss=validation_loss,
        n_classes=len(context.classes),
        max_macs=fallback.macs,
        steps=settings.rival_steps or int(np.clip(EPOCHS * len(train) / BATCH_SIZE, MIN_STEPS, MAX_STEPS)),
        seed=settings.seed,
        progress=context.progress,
        checkpoints=context.checkpoints.within("rival"),
    )

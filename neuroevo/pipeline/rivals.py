"""Would something simpler do as well? Rivals get the rows, teacher and certification of the evolved nets."""

import numpy as np
from torch import nn

from neuroevo.candidates.rivals import BATCH_SIZE, Rival, RivalTraining
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.models.protocol import run_batched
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
from neuroevo.train.distillation import TeacherLogits, teacher_logits
from neuroevo.train.sampler import Sampler
from neuroevo.train.trainer import Trainer

EPOCHS, MIN_STEPS, MAX_STEPS = 20, 1_500, 8_000


def get_rivals(context: Context, fallback: Fallback, teacher: TeacherLogits | None) -> list[RivalCascade]:
    """Trained and certified. Like `flow.fit`, it never reads the test rows."""
    trained = _trained(context, fallback, teacher)
    pool = [Member(rival.name, rival.model) for rival in trained]
    certifier = certifier_of(context, parts := components(context, fallback, pool, len(context.classes)))
    specs = [StageSpec(rival.name, Combination((index,))) for index, rival in enumerate(trained)]

    def certified(name: str, family: str, specs: list[StageSpec], alone: bool = False) -> RivalCascade:
        cascade, guarantee, _ = certifier.certify(specs, alone)
        if not guarantee.certified:
            cascade = parts.cascade([specs[0]._replace(threshold=ANSWERS_ALL)])
        return RivalCascade(name, family, cascade, guarantee, alone)

    pairs = list(zip(trained, specs, strict=True))
    found = [certified(rival.name, rival.family, [spec]) for rival, spec in pairs]
    # The evolved cascade may have several stages, so its rivals may join forces too.
    several = [certified("rivals in sequence", "sequence", specs)] if specs else []
    found += [one for one in several if len(one.cascade.stages) > 1]
    cnns = [spec for rival, spec in pairs if rival.family == "cnn"]
    return found + [certified(f"{spec.name} alone", "cnn", [spec], alone=True) for spec in cnns]


def _trained(context: Context, fallback: Fallback, teacher: TeacherLogits | None) -> list[Rival]:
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

    training = RivalTraining(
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
    return list(training.rivals())

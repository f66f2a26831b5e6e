"""From candidate stages and a fallback to a certified cascade."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.cascade.certify import Answers, Budget, certify, choose_test
from neuroevo.cascade.choice import Choice, Option, choose_stages
from neuroevo.cascade.group import Member, ModelGroup
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.models.built_in import run_batched
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import StageSpec
from neuroevo.data.rows import Rows


@dataclass(frozen=True, kw_only=True)
class Guarantee:
    max_added_error: float
    confidence: float
    calibration_samples: int  # with copies counted once
    certified: bool
    reason: str | None = None  # why not, if not certified
    test: str | None = None  # "harm" or "net"
    harms: int | None = None  # on the calibration rows, at the thresholds kept
    rescues: int | None = None
    deferred_share: float | None = None  # of the calibration rows, to the fallback
    max_class_loss: float | None = None  # None without rare classes
    rare_classes: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()  # candidate stages that did not pay on the validation rows
    validation_macs: float | None = None  # per sample, expected before calibration

    @classmethod
    def none(cls, budget: Budget, calibration_samples: int, reason: str) -> "Guarantee":
        return cls(
            max_added_error=budget.max_added_error,
            confidence=budget.confidence,
            calibration_samples=calibration_samples,
            certified=False,
            reason=reason,
        )


class Assembly(NamedTuple):
    cascade: Cascade
    guarantee: Guarantee | None
    # If certified: the stages before they got thresholds, and the list that was walked, [settings, stages].
    plans: Sequence[StageSpec] = ()
    settings: np.ndarray | None = None


class ScoredRows(NamedTuple):
    """Rows on which the fallback has been run, so that it need not run again for each candidate."""

    rows: Rows
    fallback_right: np.ndarray  # [N]
    scores: Tensor | None = None  # the fallback's, [N, classes]

    @classmethod
    def by(cls, fallback: nn.Module | None, rows: Rows) -> "ScoredRows":
        assert fallback is not None
        scores = run_batched(fallback, rows.x)
        return cls(rows, (scores.argmax(1) == rows.y).cpu().numpy(), scores)


class Components(NamedTuple):
    """Everything that a cascade is made of, but its stages."""

    signature: Signature
    guard: Guard
    pool: Sequence[Member]
    fallback: nn.Module | None
    fallback_macs: int

    def cascade(self, plans: Sequence[StageSpec]) -> Cascade:
        return Cascade(self.signature, self.guard, self.pool, plans, self.fallback, self.fallback_macs)

    @torch.no_grad()
    def outputs(self, x: Tensor) -> Tensor:
        """The whole pool's, `[models, N, outputs]`."""
        return ModelGroup(self.pool).to(x.device)(self.signature.pooled(x))


@torch.no_grad()
def answers_of(parts: Components, plans: Sequence[StageSpec], marked: ScoredRows) -> Answers:
    """Through the very modules that will serve, so that what is certified is what runs."""
    cascade, rows, n_classes = parts.cascade(plans), marked.rows, len(parts.signature.classes)
    x, trusted, known = cascade.signature.pooled(rows.x), cascade.guard(rows.x), None
    margins, right = [], []
    for stage in cascade.evolved:
        scores, known = stage.resume(x, known)
        sure, margin = stage.answers(scores, n_classes)
        margins.append(torch.where(sure & trusted, margin, -torch.inf))
        right.append(scores[:, :n_classes].argmax(1) == rows.y)
    by_stage = [torch.stack(tensors).cpu().numpy() for tensors in (margins, right)]
    return Answers(by_stage[0], by_stage[1], marked.fallback_right, rows.y.cpu().numpy(), rows.independent)


def sizes_of(calibration: Rows) -> set[int]:
    """All that the choice of a test may know about these rows."""
    return {len(calibration), len(calibration.independent)}


def planned(
    parts: Components,
    candidates: Sequence[StageSpec],
    validation: ScoredRows,
    sizes: Collection[int],
    budget: Budget,
    max_stages: int,
) -> tuple[Choice, str]:
    """The stages, their list of thresholds, and the test that calibration rows of these `sizes` will face."""
    seen = answers_of(parts, candidates, validation)
    options = [
        Option(
            # Pooling is paid for once, like a model that every stage reads.
            {-1: parts.signature.pooling_macs}
            | {model: parts.pool[model].model.macs for model in plan.combination.reads},
            plan.combination.operations(parts.signature.n_outputs),
            margin,
            seen.fallback_right & ~right,
        )
        for plan, margin, right in zip(candidates, seen.margin, seen.right, strict=True)
    ]
    test, harm_rate = choose_test(sizes, budget, seen)
    return choose_stages(options, parts.fallback_macs, harm_rate, max_stages), test


def certified_cascade(
    parts: Components,
    candidates: Sequence[StageSpec],
    validation: ScoredRows,
    calibration: ScoredRows,
    budget: Budget,
    max_stages: int,
) -> Assembly:
    """Stages, test and thresholds to try are all fixed on validation rows; calibration rows are used once."""
    classes, sizes = parts.signature.classes, sizes_of(calibration.rows)
    choice, test = planned(parts, candidates, validation, sizes, budget, max_stages)
    refusal = replace(
        Guarantee.none(budget, min(sizes), "no evolved stage saved compute on the validation rows"),
        max_class_loss=budget.max_class_loss if budget.rare_classes else None,
        rare_classes=tuple(classes[label] for label in budget.rare_classes),
        dropped=tuple(plan.name for index, plan in enumerate(candidates) if index not in choice.stages),
        validation_macs=choice.expected_macs,
    )
    if not choice.stages:
        return Assembly(parts.cascade([]), refusal)

    plans = [candidates[index] for index in choice.stages]
    answers = answers_of(parts, plans, calibration)
    setting, harms, rescues, rare = certify(answers, choice.settings, test, budget)
    if setting is None or choice.macs[setting] >= parts.fallback_macs:
        limit = "the budget" if rare is None else f"max_class_loss for the rare class {classes[rare]!r}"
        reason = f"no threshold that saves compute kept within {limit} on the calibration rows"
        return Assembly(parts.cascade([]), replace(refusal, reason=reason, test=test))
    kept = [
        plan._replace(threshold=float(t)) for plan, t in zip(plans, choice.settings[setting], strict=True)
    ]
    deferred = float((answers.margin < choice.settings[setting][:, None]).all(axis=0).mean())
    guarantee = replace(
        refusal, certified=True, reason=None, test=test, harms=harms, rescues=rescues, deferred_share=deferred
    )
    return Assembly(parts.cascade(kept), guarantee, plans, choice.settings)

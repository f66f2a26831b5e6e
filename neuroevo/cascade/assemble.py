"""From candidate stages and a fallback to a certified cascade."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.cascade.certify import Budget, certify, choose_test
from neuroevo.cascade.choice import Choice, Option, choose_stages
from neuroevo.cascade.cost import MacCost
from neuroevo.cascade.group import Member, ModelGroup
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.models.protocol import run_batched
from neuroevo.cascade.module import Cascade, predict_batched
from neuroevo.cascade.routing import Answers, mean_macs
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import ANSWERS_ALL, StageSpec
from neuroevo.data.log import Inputs
from neuroevo.data.rows import Rows


@dataclass(frozen=True, kw_only=True)
class Guarantee:
    max_added_error: float
    max_disagreement: float | None = None  # if the budget is one of those, which bounds the added error too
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
    uncovered_classes: int = 0  # with max_disagreement: those with too few rows for a bound of their own
    dropped: tuple[str, ...] = ()  # candidate stages that did not pay on the validation rows
    validation_macs: float | None = None  # per sample, expected before calibration

    @classmethod
    def none(cls, budget: Budget, calibration_samples: int, reason: str) -> "Guarantee":
        return cls(
            max_added_error=budget.max_added_error,
            max_disagreement=budget.max_added_error if budget.disagreement else None,
            uncovered_classes=budget.uncovered_classes,
            confidence=budget.confidence,
            calibration_samples=calibration_samples,
            certified=False,
            reason=reason,
        )


class ScoredRows(NamedTuple):
    """Rows on which the fallback has been run, so that it need not run again for each candidate."""

    rows: Rows
    fallback_right: np.ndarray  # [N]
    scores: Tensor | None = None  # the fallback's, [N, classes]

    @classmethod
    def by(cls, fallback: nn.Module | None, rows: Rows) -> "ScoredRows":
        assert fallback is not None
        scores = run_batched(fallback, rows.x) if rows.scores is None else rows.scores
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
    def outputs(self, x: Inputs) -> Tensor:
        """The whole pool's, `[models, N, outputs]`."""
        group, pooled = ModelGroup(self.pool, self.signature.n_outputs, x.device), self.signature.pooled
        if isinstance(x, Tensor):
            return group(pooled(x), x)
        return run_batched(lambda batch: group(pooled(batch), batch).transpose(0, 1), x).transpose(0, 1)


class Assembly(NamedTuple):
    cascade: Cascade
    guarantee: Guarantee | None
    # If certified: the list of thresholds that was walked, [settings, stages].
    settings: np.ndarray | None = None


def answers_of(cascade: Cascade, scored: ScoredRows) -> Answers:
    """Whatever the thresholds, and through the very code that will serve, whose rounding is certified."""
    rows, members, margins, right = scored.rows, cascade.members, [], []
    for stage in cascade.stages:
        alone = Cascade(cascade.signature, cascade.guard, members, [stage.plan._replace(threshold=-math.inf)])
        found = predict_batched(alone, rows.x)
        margins.append(torch.where(found.answered, found.margin, -torch.inf))
        right.append(found.scores.argmax(1) == rows.y.cpu())
    by_stage = [torch.stack(tensors).cpu().numpy() for tensors in (margins, right)]
    return Answers(by_stage[0], by_stage[1], scored.fallback_right, rows.y.cpu().numpy(), rows.independent)


Certified = tuple[Cascade, Guarantee, np.ndarray | None]  # an `Assembly` that has a guarantee


@dataclass(frozen=True)
class Certifier:
    """Stages, test and thresholds to try are all fixed on validation rows; calibration rows are used once."""

    parts: Components
    validation: ScoredRows
    calibration: ScoredRows
    budget: Budget
    max_stages: int
    cost: MacCost

    @property
    def _sizes(self) -> set[int]:
        """All that the choice of a test may know about the calibration rows."""
        return {len(self.calibration.rows), len(self.calibration.rows.independent)}

    def choose(self, candidates: Sequence[StageSpec]) -> tuple[Choice, str]:
        """The stages, their list of thresholds, and the test that those will face."""
        parts, models = self.parts, [model for _, model in self.parts.pool]
        seen = answers_of(parts.cascade(candidates), self.validation)
        options = [
            Option(
                self.cost.of_stage(plan.combination, models, parts.signature),
                margins,
                seen.fallback_right & ~right,
            )
            for plan, margins, right in zip(candidates, seen.margin, seen.right, strict=True)
        ]
        test, harm_rate = choose_test(self._sizes, self.budget, seen)
        fallback = self.cost.of_model(parts.fallback, parts.fallback_macs)
        alone = self.cost.to_beat(parts.fallback, parts.fallback_macs)
        return choose_stages(options, fallback, alone, self.cost, harm_rate, self.max_stages), test

    def certify(self, candidates: Sequence[StageSpec], alone: bool = False) -> Certified:
        """`alone` tries only the first candidate, answering every row inside the guard."""
        parts, budget, classes = self.parts, self.budget, self.parts.signature.classes
        choice, test = self.choose(candidates)
        if alone:
            choice = Choice((0,), np.full((1, 1), ANSWERS_ALL), np.ones(1, bool), np.zeros(1, int))
        plans = [candidates[index] for index in choice.stages]
        chosen = parts.cascade(plans)
        refusal = replace(
            Guarantee.none(
                budget, min(self._sizes), f"no stage saved {self.cost.unit} on the validation rows"
            ),
            max_class_loss=budget.max_class_loss if budget.rare_classes else None,
            rare_classes=tuple(classes[label] for label in budget.rare_classes),
            dropped=tuple(plan.name for index, plan in enumerate(candidates) if index not in choice.stages),
            validation_macs=mean_macs(choice.expected, chosen.macs_by_stage),
        )
        if not choice.stages:
            return parts.cascade([]), refusal, None

        answers = answers_of(chosen, self.calibration)
        setting, harms, rescues, rare = certify(answers, choice.settings, test, budget)
        if setting is None or not choice.saves[setting]:
            limit = "the budget" if rare is None else f"max_class_loss for the rare class {classes[rare]!r}"
            reason = f"no threshold that saves {self.cost.unit} kept within {limit} on the calibration rows"
            return parts.cascade([]), replace(refusal, reason=reason, test=test), None
        thresholds = choice.settings[setting]
        kept = [plan._replace(threshold=float(t)) for plan, t in zip(plans, thresholds, strict=True)]
        guarantee = replace(refusal, certified=True, reason=None, test=test, harms=harms, rescues=rescues)
        guarantee = replace(guarantee, deferred_share=answers.deferred_share(thresholds))
        return parts.cascade(kept), guarantee, choice.settings

"""From candidate stages and a fallback to a certified cascade."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.cascade.answers import ScoredRows, answers_of
from neuroevo.cascade.certify import Budget, certify, choose_test, effective_rows
from neuroevo.cascade.choice import Choice, Option, choose_stages
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.cost import MacCost
from neuroevo.cascade.group import Member, ModelGroup
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.routing import Answers, mean_macs
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import ANSWERS_ALL, StageSpec
from neuroevo.data.log import Inputs
from neuroevo.runtimes.chains import without_gaps
from neuroevo.runtimes.model import run_batched

# Where a class is thin, a stage answers only from this many times the mean error of its margin.
SAFE_MARGIN = 8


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
    max_class_loss: float | None = None  # None where it had no effect
    rare_classes: tuple[str, ...] = ()
    uncovered_classes: int = 0  # with max_disagreement: those with too few rows for a bound of their own
    thin_classes: tuple[str, ...] = ()  # the rare ones among those, for whose sake no learned stage serves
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


class Components(NamedTuple):
    """Everything that a cascade is made of, but its stages."""

    signature: Signature
    guard: Guard
    pool: Sequence[Member]
    fallback: nn.Module | None
    fallback_macs: int

    def cascade(self, plans: Sequence[StageSpec]) -> Cascade:
        used = {number for plan in plans for number in plan.combination.reads}
        models = without_gaps([model for _, model in self.pool], used)
        pool = [member._replace(model=model) for member, model in zip(self.pool, models, strict=True)]
        return Cascade(self.signature, self.guard, pool, plans, self.fallback, self.fallback_macs)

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
    exact: Collection[str] = ()  # candidates that are known to give the fallback's scores
    repeats: ScoredRows | None = None  # those of `Splits.repeats`
    unlearned: Collection[str] = ()  # candidates that are the whole fallback, at most with other rounding
    _seen: dict[Combination, Answers] = field(default_factory=dict, init=False)

    @property
    def _sizes(self) -> set[int]:
        """All that the choice of a test may know about the calibration rows."""
        rows = self.calibration.rows
        n_distinct = len(rows.independent)
        n_repeats = len(self.repeats.rows) if self.repeats else 0
        return {effective_rows(n_distinct, rows.evidence, self.budget), n_distinct, n_distinct + n_repeats}

    def _least_margins(self, candidates: Sequence[StageSpec], seen: Answers) -> np.ndarray:
        """For each candidate, the margin below which it may never answer."""
        if not self.budget.thin_classes:
            return np.full(len(candidates), -np.inf)
        return np.array(
            [
                SAFE_MARGIN * noise if plan.name in self.unlearned and noise is not None else np.inf
                for plan, noise in zip(candidates, seen.noise, strict=True)
            ]
        )

    def _on_validation(self, candidates: Sequence[StageSpec]) -> Answers:
        """Each candidate is run on those rows once, however often it is weighed."""
        if new := [plan for plan in candidates if plan.combination not in self._seen]:
            found = answers_of(self.parts.cascade(new), self.validation, exact=self.exact)
            for plan, margin, right, noise in zip(new, found.margin, found.right, found.noise, strict=True):
                self._seen[plan.combination] = found._replace(margin=margin, right=right, noise=[noise])
        own = [self._seen[plan.combination] for plan in candidates]
        margins, rights = np.stack([one.margin for one in own]), np.stack([one.right for one in own])
        return own[0]._replace(margin=margins, right=rights, noise=[one.noise[0] for one in own])

    def choose(self, candidates: Sequence[StageSpec]) -> tuple[Choice, str]:
        """The stages, their list of thresholds, and the test that those will face."""
        parts, models = self.parts, [model for _, model in self.parts.pool]
        seen = self._on_validation(candidates)
        least = self._least_margins(candidates, seen)
        seen = seen._replace(margin=np.where(seen.margin >= least[:, None], seen.margin, -np.inf))
        options = [
            Option(
                self.cost.of_stage(plan.combination, models, parts.signature),
                margins,
                seen.fallback_right & ~right,
                noise,
            )
            for plan, margins, right, noise in zip(
                candidates, seen.margin, seen.right, seen.noise, strict=True
            )
        ]
        test, harm_rate = choose_test(self._sizes, self.budget, seen)
        fallback = self.cost.of_model(parts.fallback, parts.fallback_macs)
        alone = self.cost.to_beat(parts.fallback, parts.fallback_macs)
        choice = choose_stages(options, fallback, alone, self.cost, harm_rate, self.max_stages)
        return choice._replace(settings=np.maximum(choice.settings, least[list(choice.stages)])), test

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
                budget,
                len(self.calibration.rows.independent),
                f"no stage saved {self.cost.unit} on the validation rows",
            ),
            max_class_loss=budget.max_class_loss if budget.protects_classes else None,
            rare_classes=tuple(classes[label] for label in budget.rare_classes),
            thin_classes=tuple(classes[label] for label in budget.thin_classes),
            dropped=tuple(plan.name for index, plan in enumerate(candidates) if index not in choice.stages),
            validation_macs=mean_macs(choice.expected, chosen.macs_by_stage),
        )
        if not choice.stages:
            return parts.cascade([]), refusal, None

        answers = answers_of(chosen, self.calibration, choice.settings[0].tolist())
        repeats = self.repeats and answers_of(chosen, self.repeats, choice.settings[0].tolist())
        setting, harms, rescues, rare = certify(answers, choice.settings, test, budget, repeats)
        if setting is None or not choice.saves[setting]:
            limit = "the budget" if rare is None else f"max_class_loss for the rare class {classes[rare]!r}"
            reason = f"no threshold that saves {self.cost.unit} kept within {limit} on the calibration rows"
            return parts.cascade([]), replace(refusal, reason=reason, test=test), None
        thresholds = choice.settings[setting]
        guarantee = replace(refusal, certified=True, reason=None, test=test, harms=harms, rescues=rescues)
        guarantee = replace(guarantee, deferred_share=answers.deferred_share(thresholds))
        for stage, threshold in zip(chosen.stages, thresholds, strict=True):
            stage.plan = stage.plan._replace(threshold=float(threshold))
        return chosen, guarantee, choice.settings

"""From candidate stages and a fallback to a certified cascade."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.cascade.answers import ScoredRows
from neuroevo.cascade.arithmetic import ArithmeticCheck
from neuroevo.cascade.certify import Budget, Certificate, certify, choose_test, effective_rows
from neuroevo.cascade.choice import Choice, Option, choose_stages
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.cost import MacCost, reaching
from neuroevo.cascade.fingerprint import portable_forms
from neuroevo.cascade.group import Member, ModelGroup
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.machine_check import are_same
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.query_answers import HARMS_PER_QUERY, answers_for
from neuroevo.cascade.routing import Answers, mean_macs, route
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import ANSWERS_ALL, Origin, StageSpec
from neuroevo.data.log import Inputs, as_log
from neuroevo.runtimes.chains import without_gaps

# If a rare class has too few rows for a test, a stage answers only where its margin is at least so many
# times the mean error of that margin.
SAFE_MARGIN = 8
# Where an answer holds several labels or tags, the test of some rare one tends to fail at about this share of
# the budget. More rows are then deferred, so the stages are chosen for that.
SHARE_WITH_RARE_LABELS = 0.5


@dataclass(frozen=True, kw_only=True)
class Guarantee:
    """The certificate of a cascade, or the reason why it has none. `report.json` holds it as `guarantee`."""

    max_added_error: float
    max_disagreement: float | None = None  # if that was the budget; it bounds the added error too
    confidence: float
    calibration_samples: int  # with duplicates counted once
    certified: bool
    reason: str | None = None  # why the cascade is not certified
    test: str | None = None  # "harm" or "net"
    harms: int | None = None  # on the calibration rows, with the certified thresholds
    rescues: int | None = None
    deferred_share: float | None = None  # of the calibration rows, the share that reached the fallback
    runtimes: dict[str, str] | None = None  # by model, the runtime and version that scored those rows
    max_class_loss: float | None = None  # None if it had no effect
    rare_classes: tuple[str, ...] = ()
    uncovered_classes: int = 0  # as in `Budget`
    thin_classes: tuple[str, ...] = ()  # as in `Budget`
    dropped: tuple[str, ...] = ()  # the candidate stages that saved nothing on the validation rows
    differs_when: str | None = None  # `OutputSpec.describe`, unless the answer is the top class
    validation_macs: float | None = None  # per row, as expected before calibration
    validation_shares: tuple[float, ...] = ()  # that reach each stage, and then the fallback

    @classmethod
    def none(cls, budget: Budget, calibration_samples: int, reason: str) -> "Guarantee":
        """Return the record of a cascade that is not certified, for this reason."""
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
    """Everything that a cascade is made of, except the choice of stages. See `Cascade` for the fields."""

    signature: Signature
    guard: Guard
    pool: Sequence[Member]
    fallback: nn.Module | None
    fallback_macs: int

    def cascade(self, specs: Sequence[StageSpec]) -> Cascade:
        """Return the cascade with these stages, whose combinations number the models of the pool."""
        used = {number for spec in specs for number in spec.combination.reads}
        models = without_gaps([model for _, model in self.pool], used)
        pool = [member._replace(model=model) for member, model in zip(self.pool, models, strict=True)]
        return Cascade(self.signature, self.guard, pool, specs, self.fallback, self.fallback_macs)

    @torch.no_grad()
    def outputs(self, x: Inputs) -> Tensor:
        """Return the `[models, N, outputs]` outputs of every model in the pool."""
        group = ModelGroup.of(self.pool, self.signature, x.device)
        pooled = self.signature.pooled
        return as_log(x).apply(lambda batch: group(pooled(batch), batch).transpose(0, 1)).transpose(0, 1)


class Assembly(NamedTuple):
    """A finished cascade, with its guarantee if it has a fallback."""

    cascade: Cascade
    guarantee: Guarantee | None
    threshold_sets: np.ndarray | None = None  # if it is certified, the `[sets, stages]` list that was tested


Certified = tuple[Cascade, Guarantee, np.ndarray | None]  # the fields of an `Assembly` that has a guarantee


@dataclass(frozen=True)
class Certifier:
    """Chooses the stages of a cascade and certifies their thresholds.

    The stages, the test and the list of thresholds are all fixed on the validation rows. The calibration rows
    are then used once. The guarantee depends on that separation.
    """

    parts: Components
    validation: ScoredRows
    calibration: ScoredRows
    budget: Budget
    max_stages: int
    cost: MacCost
    exact: Collection[Combination] = ()  # the candidates that are known to give the fallback's scores
    repeats: ScoredRows | None = None  # the rows of `Splits.repeats`
    _validation_answers: dict[Combination, Answers] = field(default_factory=dict, init=False)

    def choose(self, candidates: Sequence[StageSpec]) -> tuple[Choice, str]:
        """Return the chosen stages with their threshold sets, and the name of the test to certify with."""
        parts = self.parts
        models = [model for _, model in parts.pool]
        seen = self._on_validation(candidates)
        lowest = self._lowest_margins(candidates, seen)
        seen = replace(seen, margin=np.where(seen.margin >= lowest[:, None], seen.margin, -np.inf))
        costs = [self.cost.of_stage(spec.combination, models, parts.signature) for spec in candidates]
        harmed = seen.fallback_right & ~seen.right
        options = list(map(Option, costs, seen.margin, harmed, seen.noise))
        test, harm_rate = choose_test(self._calibration_sizes(), self.budget, seen)
        if queries := self.validation.rows.queries:
            harm_rate *= HARMS_PER_QUERY * len(queries.rows) / len(seen)
        elif self.budget.rare_classes and self.validation.rows.holds is not None:
            harm_rate *= SHARE_WITH_RARE_LABELS
        fallback = self.cost.of_model(parts.fallback, parts.fallback_macs)
        cost_to_beat = self.cost.to_beat(parts.fallback, parts.fallback_macs)
        choice = choose_stages(options, fallback, cost_to_beat, self.cost, harm_rate, self.max_stages)
        return choice._replace(thresholds=np.maximum(choice.thresholds, lowest[list(choice.stages)])), test

    def certify(self, candidates: Sequence[StageSpec], alone: bool = False) -> Certified:
        """Choose among the candidates, and certify the loosest thresholds that keep within the budget.

        Args:
            candidates: the possible stages. Their thresholds are ignored.
            alone: test only whether the first candidate may answer every row that passes the range check.

        Returns:
            The cascade, its guarantee, and the threshold sets that were tested. If nothing can be certified,
            the cascade has no stages, and the guarantee says why.
        """
        choice, test = self.choose(candidates)
        if alone:
            choice = Choice((0,), np.full((1, 1), ANSWERS_ALL), np.ones(1, bool), np.zeros(1, int))
        cascade = self.parts.cascade([candidates[index] for index in choice.stages])
        refusal = self._refusal(candidates, choice, cascade)
        if not choice.stages:
            return cascade, refusal, None

        answers, (passed, harms, rescues, losing_class) = self._tested(cascade, choice.thresholds, test)
        if passed is None or not choice.saves[passed]:
            limit = "the budget"
            if losing_class is not None:
                limit = f"max_class_loss for the rare class {cascade.classes[losing_class]!r}"
            reason = f"no threshold that saves {self.cost.unit} kept within {limit} on the calibration rows"
            return self.parts.cascade([]), replace(refusal, reason=reason, test=test), None

        thresholds = choice.thresholds[passed]
        for stage, threshold in zip(cascade.stages, thresholds, strict=True):
            stage.plan = stage.plan._replace(threshold=float(threshold))
        cascade.arithmetic = ArithmeticCheck.recorded(cascade, self.validation.rows, self.validation.scores)
        guarantee = replace(refusal, certified=True, reason=None, test=test, harms=harms, rescues=rescues)
        routed = route(self._on_validation(candidates).margin[list(choice.stages)], thresholds)
        guarantee = replace(
            guarantee,
            deferred_share=answers.deferred_share(thresholds),
            validation_shares=tuple(reaching(routed, len(thresholds) + 1)),
            runtimes=cascade.runtimes(),
        )
        return cascade, guarantee, choice.thresholds

    def _tested(self, cascade: Cascade, sets: np.ndarray, test: str) -> tuple[Answers, Certificate]:
        """Return the answers on the calibration rows, and the last of the `sets` that passes in both forms.

        Only one form serves on a machine, and its own test covers every set up to the last that it passed.
        So the stricter of the two results needs no correction.
        """

        def answers_in(form: Cascade) -> tuple[Answers, Answers | None]:
            repeats = self.repeats and answers_for(form, self.repeats, sets)
            return answers_for(form, self.calibration, sets), repeats

        answers, repeats = answers_in(cascade)
        found = certify(answers, sets, test, self.budget, repeats)
        models = [model for _, model in cascade.members]
        forms = portable_forms(models)
        if found.setting is None or are_same(forms, models):
            return answers, found

        pool = [member._replace(model=form) for member, form in zip(cascade.members, forms, strict=True)]
        specs = [stage.plan for stage in cascade.stages]
        other_answers, other_repeats = answers_in(Cascade(cascade.signature, cascade.guard, pool, specs))
        other = certify(other_answers, sets[: found.setting + 1], test, self.budget, other_repeats)
        if other.setting is None:
            return answers, other
        if other.setting < found.setting:
            found = certify(answers, sets[: other.setting + 1], test, self.budget, repeats)
            found = found._replace(stopped_by=other.stopped_by)
        return answers, found

    def _refusal(self, candidates: Sequence[StageSpec], choice: Choice, cascade: Cascade) -> Guarantee:
        """Return what is known before the calibration rows are read, as a guarantee that is not certified."""
        budget = self.budget
        reason = f"no stage saved {self.cost.unit} on the validation rows"
        return replace(
            Guarantee.none(budget, len(self.calibration.rows.independent), reason),
            differs_when=spec.describe() if (spec := cascade.signature.spec) else None,
            max_class_loss=budget.max_class_loss if budget.protects_classes else None,
            rare_classes=tuple(cascade.classes[label] for label in budget.rare_classes),
            thin_classes=tuple(cascade.classes[label] for label in budget.thin_classes),
            dropped=tuple(own.name for index, own in enumerate(candidates) if index not in choice.stages),
            validation_macs=mean_macs(choice.answering_stage, cascade.macs_by_stage),
        )

    def _calibration_sizes(self) -> set[int]:
        """Return each count of the calibration rows. Nothing else about them may decide the test."""
        rows = self.calibration.rows
        n_distinct = len(rows.independent)
        n_repeats = len(self.repeats.rows.by_input()) if self.repeats else 0
        return {effective_rows(n_distinct, rows.evidence, self.budget), n_distinct, n_distinct + n_repeats}

    def _lowest_margins(self, candidates: Sequence[StageSpec], seen: Answers) -> np.ndarray:
        """Return for each candidate the margin below which it may never answer. See `Budget.thin_classes`."""
        if not self.budget.thin_classes:
            return np.full(len(candidates), -np.inf)
        lowest = np.full(len(candidates), np.inf)
        for index, (spec, noise) in enumerate(zip(candidates, seen.noise, strict=True)):
            if spec.origin == Origin.ROUNDED and noise is not None:
                lowest[index] = SAFE_MARGIN * noise
        return lowest

    def _on_validation(self, candidates: Sequence[StageSpec]) -> Answers:
        """Return the candidates' answers on the validation rows. Each candidate is run only once."""
        known = self._validation_answers
        if new := [spec for spec in candidates if spec.combination not in known]:
            exact = [index for index, spec in enumerate(new) if spec.combination in self.exact]
            cascade = self.parts.cascade(new)
            found = answers_for(cascade, self.validation, exact=exact)
            found = found.by_document(cascade.stages) if self.validation.rows.queries else found
            for spec, margin, right, noise in zip(new, found.margin, found.right, found.noise, strict=True):
                known[spec.combination] = replace(found, margin=margin, right=right, noise=[noise], lost=None)
        by_candidate = [known[spec.combination] for spec in candidates]
        return replace(
            by_candidate[0],
            margin=np.stack([answers.margin for answers in by_candidate]),
            right=np.stack([answers.right for answers in by_candidate]),
            noise=[answers.noise[0] for answers in by_candidate],
        )

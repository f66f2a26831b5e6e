"""Certifying thresholds by Learn-then-Test. This is the only code that sees the calibration rows."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import special

from neuroevo.cascade import risk
from neuroevo.cascade.routing import Answers
from neuroevo.core.errors import InputError

RARE = 0.25  # a class is rare below this share of the largest class's rows
MANY_CLASSES = 100
ENOUGH_SHARE = 0.2  # of the rows go to calibration by default, or more
BOUND_RISK = 1e-6


@dataclass(frozen=True, kw_only=True)
class Budget:
    max_added_error: float
    max_class_loss: float = 0.05
    confidence: float = 0.95
    rare_classes: tuple[int, ...] = ()
    disagreement: bool = False  # whether the labels are the fallback's answers
    uncovered_classes: int = 0  # then, those with too few rows for a bound of their own
    # The rare ones among those. Of very many classes they are bounded as one; otherwise they are thin, and
    # no stage that learns from the rows may serve, since it could overlook them all and still pass.
    pooled_classes: tuple[int, ...] = ()
    thin_classes: tuple[int, ...] = ()

    @property
    def key(self) -> str:
        return "max_disagreement" if self.disagreement else "max_added_error"

    @property
    def protects_classes(self) -> bool:
        return bool(self.rare_classes or self.pooled_classes or self.thin_classes)

    @property
    def delta(self) -> float:
        return 1 - self.confidence


class Certificate(NamedTuple):
    setting: int | None  # the last of the list to pass; None if the first fails
    harms: int
    rescues: int
    stopped_by: int | None  # the rare class that failed the next setting, if one did


def rare_classes(labels: np.ndarray, n_classes: int) -> tuple[int, ...]:
    counts = np.bincount(labels, minlength=n_classes)
    return tuple(np.flatnonzero((counts > 0) & (counts < RARE * counts.max())).tolist())


def with_coverage(budget: Budget, fitted: np.ndarray, calibration: np.ndarray) -> Budget:
    """Sort out the rare classes that have too few calibration rows for a bound of their own.

    `fitted` and `calibration` count each class among the training rows and the distinct calibration rows. A
    class that the log never shows is rare too.
    """
    needed = risk.rows_needed(budget.max_class_loss, budget.delta)
    is_rare, is_uncovered = fitted == 0, calibration < needed
    is_rare[list(budget.rare_classes)] = True
    thin = tuple(np.flatnonzero(is_rare & is_uncovered).tolist())
    budget = replace(
        budget,
        rare_classes=tuple(np.flatnonzero(is_rare & ~is_uncovered).tolist()),
        uncovered_classes=int(is_uncovered.sum()),
    )
    together = calibration[list(thin)].sum()
    if len(calibration) < MANY_CLASSES or (together < needed and calibration.max() >= needed):
        return replace(budget, thin_classes=thin)
    is_pool_rare = needed <= together < RARE * (calibration.sum() - together)
    return replace(budget, pooled_classes=thin) if is_pool_rare else budget


def choose_test(sizes: Collection[int], budget: Budget, validation: Answers) -> tuple[str, float]:
    """The test that should allow more harms among calibration rows of these numbers, and their rate.

    The net test is open only where its true error rate is within the stated one.
    """
    validation, n = validation.once(), min(sizes)
    arguments, mistakes = (budget.max_added_error, budget.delta), ~validation.fallback_right
    # Rescues lie among the hard rows, so about half of the best candidate's will be deferred.
    rescue_rate = (validation.right[validation.right.mean(axis=1).argmax()] & mistakes).mean() / 2
    exact = risk.harms_allowed(n, *arguments)
    if budget.disagreement:
        return "harm", (exact + 1) / n
    net = int(risk.net_harms_allowed(np.array([round(rescue_rate * n)]), n, *arguments)[0])
    # No cascade rescues more rows than the fallback gets wrong. The chance that this bound on its error
    # fails is charged to the test.
    ceiling = 1.0 if mistakes.all() else special.bdtri(mistakes.sum(), len(mistakes), BOUND_RISK)
    sound = (risk.net_test_size(size, *arguments, ceiling) + BOUND_RISK <= budget.delta for size in sizes)
    return ("net", (net + 1) / n) if net > exact and all(sound) else ("harm", (exact + 1) / n)


def effective_rows(n_distinct: int, evidence: float, budget: Budget) -> int:
    """Return how many independent rows all the rows of `n_distinct` inputs or groups are worth.

    It is never so few that even a faultless cascade would fail for that reason alone.
    """
    least = risk.rows_needed(budget.max_added_error, budget.delta)
    return min(n_distinct, max(round(evidence * n_distinct), least))


class _Sample(NamedTuple):
    """One way to count the calibration rows."""

    answers: Answers
    n: int  # the independent rows that they are worth


def _samples(answers: Answers, repeats: Answers | None, budget: Budget) -> list[_Sample]:
    """Duplicates may be real traffic or an oversampled file, which the rows cannot tell. So all must pass."""
    once = answers.once()
    n_distinct = len(once.label)
    # All the rows, for long bursts and large groups, which may be harder than the rest.
    samples = [_Sample(answers, effective_rows(n_distinct, answers.evidence, budget))]
    if n_distinct < len(answers.label):  # each input once, for new inputs
        samples.append(_Sample(once, n_distinct))
    if repeats is not None:  # the traffic by row, for frequent inputs, wherever in the split those lie
        samples.append(_Sample(once.followed_by(repeats), n_distinct + len(repeats.label)))
    return samples


def certify(
    answers: Answers, settings: np.ndarray, test: str, budget: Budget, repeats: Answers | None = None
) -> Certificate:
    """Walk `settings`, `[settings, stages]` from strict to loose, and keep the last before a failure.

    `repeats` are the answers for `Splits.repeats`.
    """
    passed, samples = Certificate(None, 0, 0, None), _samples(answers, repeats, budget)
    for index, thresholds in enumerate(settings):
        changes = [sample.answers.changes(thresholds) for sample in samples]
        for (rows, n), (harmed, rescued) in zip(samples, changes, strict=True):
            weight, arguments = n / len(harmed), (n, budget.max_added_error, budget.delta)
            if not (
                risk.net_test(weight * harmed.sum(), weight * rescued.sum(), *arguments)
                if test == "net"
                else risk.harm_test(weight * harmed.sum(), *arguments)
            ):
                return passed
            if (label := _losing_class(harmed, rows.label, budget)) is not None:
                return passed._replace(stopped_by=label)
        passed = Certificate(index, int(changes[0][0].sum()), int(changes[0][1].sum()), None)
    return passed


def _losing_class(harmed: np.ndarray, labels: np.ndarray, budget: Budget) -> int | None:
    """A rare class that may lose more than `max_class_loss`, if there is one."""
    tested = [(label,) for label in budget.rare_classes] + [budget.pooled_classes] * bool(
        budget.pooled_classes
    )
    for classes in tested:
        lost = harmed[np.isin(labels, classes)]
        if not risk.harm_test(lost.sum(), len(lost), budget.max_class_loss, budget.delta):
            return classes[0]
    for label in budget.thin_classes:  # too few rows for a test, but they must not show a loss either
        if (lost := harmed[labels == label]).sum() > budget.max_class_loss * len(lost):
            return label
    return None


def check_feasible(
    class_rows: np.ndarray,
    spare: np.ndarray,
    classes: tuple[str, ...],
    budget: Budget,
    cluster_size: float = 1,
    remark: str = "",
) -> None:
    """Stop if not even a faultless cascade could be certified, and name overrides with which it could.

    `class_rows` counts the independent calibration rows of each class, and `spare` those that could join
    them. Each stands for `cluster_size` rows of the data, as `remark` explains.
    """
    n, delta = int(class_rows.sum()), budget.delta
    causes, overrides, wanted = [], [], risk.rows_needed(budget.max_added_error, delta)
    if n < wanted:
        causes.append(f"{budget.key}={budget.max_added_error:g} needs {wanted:,} calibration rows, not {n:,}")
        overrides.append(f"{budget.key}={risk.least_budget(n, delta):g}" if n > 1 else "")
    if budget.rare_classes:
        rarest = min(budget.rare_classes, key=lambda label: class_rows[label])
        have, need = int(class_rows[rarest]), risk.rows_needed(budget.max_class_loss, delta)
        # One row more than needed, as a class's count in a part may round down.
        share = max(class_rows[rarest] + spare[rarest], 1) / (n + spare.sum())
        wanted = max(wanted, math.ceil((need + 1) / share))
        if have < need:
            causes.append(
                f"max_class_loss={budget.max_class_loss:g} needs {need} calibration rows of the rare class "
                f"{classes[rarest]!r}, not {have}"
            )
            overrides.append(f"max_class_loss={risk.least_budget(have, delta):g}" if have else "")
    if not causes:
        return
    fixes = [" ".join(overrides)] if all(overrides) else []
    if cluster_size > 1:
        causes[-1] += f" ({remark})"
        wanted = math.ceil(1.2 * wanted)  # clusters differ in size
    if wanted - n <= 0.75 * spare.sum():
        fixes.insert(0, f"split.calibration={math.ceil(wanted * cluster_size)}")
    enough = f"about {math.ceil(wanted / ENOUGH_SHARE):,} distinct rows"
    advice = f"Run with {' or with '.join(fixes)}, or bring {enough}" if fixes else f"Bring {enough}"
    raise InputError(f"Too few rows to certify: {'; '.join(causes)}. {advice}.")

"""Certifying thresholds with Learn-then-Test. This is the only code that decides from the calibration rows.

The sets of thresholds are tested in a fixed order, from strict to loose, and testing stops at the first
failure. In that order, the tests need no correction for their number.
"""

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
MANY_CLASSES = 100  # from this number on, rare classes with few rows are tested together
CALIBRATION_SHARE = 0.2  # by default, at least this share of the rows goes to calibration
BOUND_RISK = 1e-6  # the probability that the upper bound on the fallback's error rate is wrong


@dataclass(frozen=True, kw_only=True)
class Budget:
    """What a certificate must guarantee.

    Attributes:
        max_added_error: the bound on the added error or, with `disagreement`, on the disagreement.
        max_class_loss: the bound on the share of a rare class's rows that the stages harm.
        confidence: the probability with which the bounds hold.
        rare_classes: the classes that are each tested against `max_class_loss`.
        disagreement: whether the labels are the fallback's answers. The other attributes apply only then.
        uncovered_classes: the number of classes with too few calibration rows for a test of their own.
        pooled_classes: the rare ones among those, if there are very many classes. They are tested together.
        thin_classes: the rare ones among those otherwise. No stage that learns from the rows may then serve,
            because it could miss these classes completely and still pass.
    """

    max_added_error: float
    max_class_loss: float = 0.05
    confidence: float = 0.95
    rare_classes: tuple[int, ...] = ()
    disagreement: bool = False
    uncovered_classes: int = 0
    pooled_classes: tuple[int, ...] = ()
    thin_classes: tuple[int, ...] = ()

    @property
    def key(self) -> str:
        """The name of the setting that holds this budget."""
        return "max_disagreement" if self.disagreement else "max_added_error"

    @property
    def protects_classes(self) -> bool:
        """Whether `max_class_loss` has any effect."""
        return bool(self.rare_classes or self.pooled_classes or self.thin_classes)

    @property
    def delta(self) -> float:
        """The accepted probability that the guarantee is false."""
        return 1 - self.confidence


class Certificate(NamedTuple):
    """The result of testing a list of threshold sets on the calibration rows."""

    setting: int | None  # the position of the last set that passed; None if the first one failed
    harms: int  # on the calibration rows, with that set
    rescues: int
    stopped_by: int | None  # the rare class for which the next set failed, if that was the reason


def rare_classes(labels: np.ndarray, n_classes: int) -> tuple[int, ...]:
    """Return the classes that occur in `labels`, but far less often than the most frequent one."""
    counts = np.bincount(labels, minlength=n_classes)
    return tuple(np.flatnonzero((counts > 0) & (counts < RARE * counts.max(initial=0))).tolist())


def rarely_held(holds: np.ndarray) -> tuple[int, ...]:
    """Return the classes that some, but few, of the answers hold. `holds` is `[classes, N]`."""
    shares = holds.mean(1)
    return tuple(np.flatnonzero((shares > 0) & (shares < RARE)).tolist())


def with_coverage(budget: Budget, fitted: np.ndarray, calibration: np.ndarray) -> Budget:
    """Return the budget with its rare classes sorted by whether they have enough rows for their own test.

    `fitted` and `calibration` count each class among the training rows and the distinct calibration rows. A
    class that never occurs in the training rows is rare too.
    """
    needed = risk.rows_needed(budget.max_class_loss, budget.delta)
    is_uncovered = calibration < needed
    is_rare = fitted == 0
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
    """Choose the test that is expected to allow more harms.

    The net test is asymptotic, so it is used only where its true error rate is within the stated one.

    Args:
        sizes: each number of calibration rows on which the test will be run.
        budget: what must be guaranteed.
        validation: the answers of the candidate stages on the validation rows.

    Returns:
        "harm" or "net", and the rate of harms at which the thresholds should aim.
    """
    validation = validation.once()
    n = min(sizes)
    arguments = (budget.max_added_error, budget.delta)
    mistakes = ~validation.fallback_right
    # Rescues lie among the hard rows, so about half of the best candidate's will be deferred.
    rescue_rate = (validation.right[validation.right.mean(axis=1).argmax()] & mistakes).mean() / 2
    exact = risk.harms_allowed(n, *arguments)
    if budget.disagreement:
        return "harm", (exact + 1) / n
    net = int(risk.net_harms_allowed(np.array([round(rescue_rate * n)]), n, *arguments)[0])
    # No cascade rescues more rows than the fallback gets wrong. The probability that this bound on its error
    # rate is wrong is added to that of the test.
    ceiling = 1.0 if mistakes.all() else special.bdtri(mistakes.sum(), len(mistakes), BOUND_RISK)
    sound = (risk.net_test_size(size, *arguments, ceiling) + BOUND_RISK <= budget.delta for size in sizes)
    return ("net", (net + 1) / n) if net > exact and all(sound) else ("harm", (exact + 1) / n)


def effective_rows(n_distinct: int, evidence: float, budget: Budget) -> int:
    """Return how many independent rows all the rows of `n_distinct` inputs or groups are worth.

    `evidence` is the worth of one of them, as in `Rows`. The result is never so low that a cascade without
    any harm would fail for that reason alone.
    """
    least = risk.rows_needed(budget.max_added_error, budget.delta)
    return min(n_distinct, max(round(evidence * n_distinct), least))


class _Sample(NamedTuple):
    """One way to count the calibration rows."""

    answers: Answers
    n: int  # the number of independent rows that they are worth


def _samples(answers: Answers, repeats: Answers | None, budget: Budget) -> list[_Sample]:
    """Return each way to count the calibration rows. The thresholds must pass in all of them.

    Duplicates may be real traffic, or may come from an oversampled file. The rows do not show which.
    """
    once = answers.once()
    n_distinct = len(once)
    # All the rows. This covers long bursts and large groups, which may be harder than the rest.
    samples = [_Sample(answers, effective_rows(n_distinct, answers.evidence, budget))]
    if n_distinct < len(answers):  # each input once, which covers new inputs
        samples.append(_Sample(once, n_distinct))
    if repeats is not None:  # the traffic row by row, which covers frequent inputs in any part of the split
        samples.append(_Sample(once.followed_by(repeats), n_distinct + len(repeats)))
    return samples


def certify(
    answers: Answers, settings: np.ndarray, test: str, budget: Budget, repeats: Answers | None = None
) -> Certificate:
    """Test each set of thresholds in turn, and keep the last one before the first failure.

    Args:
        answers: the answers of the stages on the calibration rows.
        settings: the `[sets, stages]` thresholds, from strict to loose.
        test: "harm" or "net", from `choose_test`.
        budget: what must be guaranteed.
        repeats: the answers of the stages on `Splits.repeats`.
    """
    passed = Certificate(None, 0, 0, None)
    samples = _samples(answers, repeats, budget)
    for index, thresholds in enumerate(settings):
        changes = [sample.answers.changes(thresholds) for sample in samples]
        for (rows, n), (harmed, rescued) in zip(samples, changes, strict=True):
            if not _within_budget(harmed, rescued, n, test, budget):
                return passed
            if (label := _losing_class(rows, thresholds, harmed, budget)) is not None:
                return passed._replace(stopped_by=label)
        passed = Certificate(index, int(changes[0][0].sum()), int(changes[0][1].sum()), None)
    return passed


def _within_budget(harmed: np.ndarray, rescued: np.ndarray, n: int, test: str, budget: Budget) -> np.ndarray:
    """Run the test on rows that are worth `n` independent ones."""
    weight = n / len(harmed)
    if test == "harm":
        return risk.harm_test(weight * harmed.sum(), n, budget.max_added_error, budget.delta)
    return risk.net_test(
        weight * harmed.sum(), weight * rescued.sum(), n, budget.max_added_error, budget.delta
    )


def _losing_class(rows: Answers, thresholds: np.ndarray, harmed: np.ndarray, budget: Budget) -> int | None:
    """Return a rare class that may lose more than `max_class_loss`, or None."""
    tested = [*((label,) for label in budget.rare_classes), budget.pooled_classes]
    for classes in filter(None, tested):
        lost = rows.losses_of(classes, thresholds, harmed)
        if not risk.harm_test(lost.sum(), len(lost), budget.max_class_loss, budget.delta):
            return classes[0]
    for label in budget.thin_classes:  # too few rows for a test, but they must not show a loss either
        lost = rows.losses_of([label], thresholds, harmed)
        if lost.sum() > budget.max_class_loss * len(lost):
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
    """Raise an InputError, which names settings that would work, if no cascade at all could be certified.

    Args:
        class_rows: the number of independent calibration rows of each class.
        spare: the number of further rows of each class that could be moved to calibration.
        classes: the names of the classes.
        budget: what must be guaranteed.
        cluster_size: how many rows of the data one independent row stands for, on average.
        remark: the reason why that is more than 1, for the message.
    """
    n = int(class_rows.sum())
    delta = budget.delta
    wanted = risk.rows_needed(budget.max_added_error, delta)
    causes = []
    overrides = []
    if n < wanted:
        causes.append(f"{budget.key}={budget.max_added_error:g} needs {wanted:,} calibration rows, not {n:,}")
        overrides.append(f"{budget.key}={risk.least_budget(n, delta):g}" if n > 1 else "")
    if budget.rare_classes:
        rarest = min(budget.rare_classes, key=lambda label: class_rows[label])
        have = int(class_rows[rarest])
        need = risk.rows_needed(budget.max_class_loss, delta)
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
    enough = f"about {math.ceil(wanted / CALIBRATION_SHARE):,} distinct rows"
    advice = f"Run with {' or with '.join(fixes)}, or bring {enough}" if fixes else f"Bring {enough}"
    raise InputError(f"Too few rows to certify: {'; '.join(causes)}. {advice}.")

"""Certifying thresholds by Learn-then-Test. This is the only code that sees the calibration rows."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from neuroevo.cascade import risk
from neuroevo.cascade.routing import Answers
from neuroevo.core.errors import InputError

RARE = 0.25  # a class is rare below this share of the largest class's rows
BOUND_RISK = 1e-6


@dataclass(frozen=True, kw_only=True)
class Budget:
    max_added_error: float
    max_class_loss: float = 0.05
    confidence: float = 0.95
    rare_classes: tuple[int, ...] = ()
    disagreement: bool = False  # whether the labels are the fallback's answers
    uncovered_classes: int = 0  # then, those with too few rows for a bound of their own

    @property
    def key(self) -> str:
        return "max_disagreement" if self.disagreement else "max_added_error"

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


def choose_test(sizes: Collection[int], budget: Budget, validation: Answers) -> tuple[str, float]:
    """The test that should allow more harms among calibration rows of these numbers, and their rate.

    The net test is open only where its true error rate is within the stated one.
    """
    validation, n = validation.both_ways()[-1], min(sizes)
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


def certify(answers: Answers, settings: np.ndarray, test: str, budget: Budget) -> Certificate:
    """Walk `settings`, `[settings, stages]` from strict to loose, and keep the last before a failure."""
    passed, ways = Certificate(None, 0, 0, None), answers.both_ways()
    for index, thresholds in enumerate(settings):
        changes = [way.changes(thresholds) for way in ways]
        for way, (harmed, rescued) in zip(ways, changes, strict=True):
            harms, arguments = harmed.sum(), (len(harmed), budget.max_added_error, budget.delta)
            if not (
                risk.net_test(harms, rescued.sum(), *arguments)
                if test == "net"
                else risk.harm_test(harms, *arguments)
            ):
                return passed
            for label in budget.rare_classes:
                lost = harmed[way.label == label]
                if not risk.harm_test(lost.sum(), len(lost), budget.max_class_loss, budget.delta):
                    return passed._replace(stopped_by=label)
        passed = Certificate(index, int(changes[0][0].sum()), int(changes[0][1].sum()), None)
    return passed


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
        overrides.append(f"{budget.key}={risk.least_budget(n, delta):g}")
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
    advice = f"Run with {' or with '.join(fixes)}" if fixes else "Bring more rows, or use fallback=none"
    raise InputError(f"Too few rows to certify: {'; '.join(causes)}. {advice}.")

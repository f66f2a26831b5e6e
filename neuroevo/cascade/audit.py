"""The audit: while a cascade serves, a random share of its answers is checked against the fallback.

`Cascade` and `Predictor` share it, so it imports no torch.
"""

import copy
import math
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from neuroevo.core.batches import Array, Batch, as_array, is_tensor, take, tensors_of
from neuroevo.core.errors import InputError, check_range
from neuroevo.core.seeds import generator

# The alternative hypotheses: the rate exceeds the budget by so many times the budget.
EXCESS = np.array([0.25, 0.5, 1, 2, 4, 16])

Found = TypeVar("Found", bound=Any)  # a prediction, of tensors or of arrays


class Comparing(Protocol):
    """The part of `OutputSpec` that the audit needs."""

    field: str

    def differing(self, answers: Array, reference_scores: Array) -> Array: ...


class BudgetWarning(RuntimeWarning):
    """The certificate no longer holds, so the fallback answers every row."""


class DisagreementBudget(NamedTuple):
    """The highest acceptable share of the rows on which a cascade's answer differs from the fallback's."""

    rate: float
    confidence: float
    basis: str  # where the rate comes from: "certified", "stated" or "tested"

    @classmethod
    def of(cls, report: Mapping[str, Any] | None, stated: float | None = None) -> "DisagreementBudget | None":
        """Return the budget that the user has `stated`, or else the one in a run's report, if it has any.

        `max_added_error` does not bound disagreement. Such a run gets the upper bound from its test rows.
        """
        guarantee, test = ((report or {}).get(key) or {} for key in ("guarantee", "test"))
        confidence = guarantee.get("confidence", 0.95)
        if stated is not None:
            if not 0 < stated < 1:
                raise InputError(f"max_disagreement is a fraction above 0 and below 1, not {stated}.")
            return cls(stated, confidence, "stated")
        if certified := guarantee.get("max_disagreement"):
            return cls(certified, confidence, "certified")
        if test.get("disagreement") is None:
            return None
        count = round(test["disagreement"] * test["samples"])
        return cls(rate_bounds(count, test["samples"], 1 - confidence)[1], confidence, "tested")


def audit_of(
    share: float,
    seed: int,
    budget: DisagreementBudget | None,
    output: Comparing,
    macs: Sequence[int],
    has_fallback: bool,
) -> "Auditor | None":
    """Return a new audit, or None if `share` is 0. `macs` has the cost of each stage, and of the fallback."""
    if not share:
        return None
    if not has_fallback:
        raise InputError("An audit compares the stages with the fallback, and this model has none.")
    if budget is None:
        raise InputError(
            "This run neither bounds nor records its disagreement with the fallback. Give the audit a "
            "max_disagreement; `neuroevo measure input=PATH` shows what is usual."
        )
    return Auditor(share, seed, budget, output, len(macs) - 1, macs[-1])


def rate_bounds(count: int, rows: int, delta: float) -> tuple[float, float]:
    """Return Clopper-Pearson bounds on the rate `count / rows`. Each is one-sided, at the level `delta`."""
    from scipy import special  # slow to import, and serving needs none of it

    low = special.betaincinv(count, rows - count + 1, delta) if count else 0
    high = special.betaincinv(count + 1, rows - count, 1 - delta) if count < rows else 1
    return float(low), float(high)


class Evidence:
    """The evidence that disagreements are more frequent than the budget allows. It may be read at any time.

    It is a mixture of likelihood ratios. While the budget holds, it is at most a supermartingale that starts
    from 1. By Ville's inequality, it then reaches 1 / delta with a probability of at most delta. The mixture
    is over three things:

    - How far the rate exceeds the budget.
    - When the excess began. Otherwise a good year would hide a bad week.
    - Two ways to count a call. One takes its distinct inputs as independent. The other counts duplicates too,
      and is linear in the count, so that it holds however the rows of a call depend on each other.
    """

    def __init__(self) -> None:
        self._logs = np.full((2, len(EXCESS)), -np.inf)  # the logarithm of each ratio times its weight
        self._reserve = 1.0  # the weight that is kept for an excess that begins later
        self._expected = 0.0  # the disagreements that the budget has allowed so far
        self._quiet = 0.0  # those that it has allowed since the last real one

    def add(self, expected: float, count: int, distinct: int) -> float:
        """Record one call, and return the logarithm of the evidence, or -inf if it had no disagreement.

        Args:
            expected: the mean number of disagreements in this call, if their rate were at the budget.
            count: the disagreements that were found.
            distinct: the different inputs among them.
        """
        if not count:  # the ratios can only fall, so the update can wait
            self._quiet += expected
            return -math.inf
        self._begin(self._quiet)
        self._logs -= EXCESS * self._quiet
        self._begin(expected)
        self._logs[0] += distinct * np.log1p(EXCESS) - EXCESS * expected
        self._logs[1] += np.log1p(-np.expm1(-EXCESS * expected) * (count / expected - 1))
        self._quiet = 0.0
        return float(np.logaddexp.reduce(self._logs, axis=None))

    def _begin(self, expected: float) -> None:
        """Give weight to an excess that begins here. The first row gets half, and the rest never runs out."""
        self._expected += expected
        reserve = 0.5 / math.log(math.e + self._expected)
        if reserve < self._reserve:
            self._logs = np.logaddexp(self._logs, math.log((self._reserve - reserve) / self._logs.size))
            self._reserve = reserve


class Auditor:
    """The running audit that `Cascade.audit` or `Predictor.audit` starts. Threads may share it.

    Each row is sampled with the probability `share`, whichever model answers it. A row that the fallback
    answered needs no check. So if the rate over all rows is at the budget, each row gives a sampled
    disagreement with the probability `share * budget`, however many rows the stages answer.

    Attributes:
        broken: whether the audit has shown that the budget is broken. The fallback then answers every row.
    """

    def __init__(
        self,
        share: float,
        seed: int,
        budget: DisagreementBudget,
        output: Comparing,
        n_stages: int,
        fallback_macs: int,
    ) -> None:
        check_range("The audited share", share, 0, 1)
        check_range("seed", seed, 0)
        self.share = share
        self.budget = budget
        self._output = output
        self._n_stages = n_stages
        self._fallback_macs = fallback_macs
        self._rng = generator(seed, "audit")
        self._lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        """Forget all that was counted, and let the stages answer again."""
        with self._lock:
            self._evidence = Evidence()
            self._by_stage = np.zeros(self._n_stages + 1, np.int64)
            self._tested = self._audited = self._disagreements = 0
            self._seconds = 0.0
            self.broken = False

    def counters(self) -> dict[str, Any]:
        """Return a consistent snapshot of the audit, as plain data."""
        with self._lock:
            estimate = min(self._disagreements / (self.share * self._tested), 1.0) if self._audited else None
            return {
                "state": "broken" if self.broken else "watching",
                "rows": int(self._by_stage.sum()),
                "rows_by_stage": self._by_stage.tolist(),
                "audited": self._audited,
                "disagreements": self._disagreements,
                "disagreement": estimate,
                "max_disagreement": self.budget.rate,
                "basis": self.budget.basis,
                "confidence": self.budget.confidence,
                "share": self.share,
                "audit_macs": self._audited * self._fallback_macs,
                "audit_seconds": self._seconds,
            }

    def served(
        self,
        predict: Callable[[], Found],
        bypass: Callable[[], Found],
        fallback: Callable[[Batch], Array],
        x: Batch,
    ) -> Found:
        """Answer the batch `x` with `predict`, and audit the result.

        From the call that breaks the budget on, `bypass` answers instead. It must use only the fallback.
        `fallback` gives the fallback's scores for some rows of `x`, on the CPU.
        """
        if not self.broken:
            found = predict()
            stage = as_array(found.stage)
            self._check(found, stage, fallback, x)
        if self.broken:
            found = bypass()
            stage = as_array(found.stage)
        counts = np.bincount(stage, minlength=self._n_stages + 1)
        with self._lock:
            self._by_stage += counts
        return found

    def _check(self, found: Any, stage: np.ndarray, fallback: Callable[[Batch], Array], x: Batch) -> None:
        expected = len(stage) * self.share * self.budget.rate
        differing: list[bytes] = []  # the inputs
        seconds = 0.0
        with self._lock:
            drawn = self._rng.binomial(len(stage), self.share)
            rows = self._rng.choice(len(stage), drawn, replace=False) if drawn else stage[:0]
        if drawn and len(rows := np.sort(rows[stage[rows] < self._n_stages])):
            start = time.perf_counter()
            sample = take(x, rows)
            served = getattr(found, self._output.field)[rows]
            differs = self._output.differing(served.cpu() if is_tensor(served) else served, fallback(sample))
            arrays = [as_array(tensor) for tensor in tensors_of(sample).values()]
            differing = [
                b"".join(array[row].tobytes() for array in arrays)
                for row in np.flatnonzero(as_array(differs))
            ]
            seconds = time.perf_counter() - start
        with self._lock:
            self._tested += len(stage)
            self._audited += len(rows)
            self._disagreements += len(differing)
            self._seconds += seconds
            evidence = self._evidence.add(expected, len(differing), len(set(differing)))
            if self.broken or evidence < -math.log1p(-self.budget.confidence):
                return
            self.broken = True
            counted = f"{self._disagreements:,} of {self._audited:,}"
        warnings.warn(
            f"The audit shows the budget of {100 * self.budget.rate:.3g}% disagreement broken ({counted} "
            "audited answers differed), so the fallback now answers every row. Certify the stages on recent "
            "inputs with `neuroevo recalibrate`.",
            BudgetWarning,
            stacklevel=5,
        )

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return copy.deepcopy({name: value for name, value in vars(self).items() if name != "_lock"})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

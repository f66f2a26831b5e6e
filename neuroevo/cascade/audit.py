"""Checking a random share of a served cascade's answers against its fallback."""

import copy
import math
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.cascade.prediction import Prediction
from neuroevo.core.batches import Batch, first_of, take
from neuroevo.core.errors import InputError, check_range
from neuroevo.core.seeds import generator
from neuroevo.data.log import hash_of

EXCESS = np.array([0.25, 0.5, 1, 2, 4, 16])  # the alternatives: rates this many budgets above the budget


class BudgetWarning(RuntimeWarning):
    """The certificate no longer holds, so the fallback answers every row."""


class DisagreementBudget(NamedTuple):
    rate: float
    confidence: float
    basis: str  # certified, stated or tested

    @classmethod
    def of(cls, report: Mapping[str, Any] | None, stated: float | None = None) -> "DisagreementBudget | None":
        """`max_added_error` bounds no disagreement, so such a run is held to what its test rows showed."""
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


def rate_bounds(count: int, rows: int, delta: float) -> tuple[float, float]:
    """Exact (Clopper-Pearson), and each one-sided at level `delta`."""
    from scipy import special  # slow to import, and serving needs none of it

    low = special.betaincinv(count, rows - count + 1, delta) if count else 0
    high = special.betaincinv(count + 1, rows - count, 1 - delta) if count < rows else 1
    return float(low), float(high)


class Evidence:
    """A mixture of likelihood ratios against "disagreements come no more often than the budget allows".

    While that is true it is at most a supermartingale that starts from 1, so by Ville's inequality the chance
    that it ever reaches 1 / delta is at most delta. It mixes over three things:

    - How far the rate exceeds the budget.
    - Since when. Otherwise a good year would hide a bad week.
    - Two ways to count a call. One takes its distinct inputs as independent. The other counts copies too, and
      is linear in the count, so that it holds however the rows of a call depend on each other.
    """

    def __init__(self) -> None:
        self._logs = np.full((2, len(EXCESS)), -np.inf)  # of each ratio times its weight
        self._reserve, self._expected = 1.0, 0.0  # the weight of later starts; the count allowed so far
        self._quiet = 0.0  # the count allowed in the calls since the last disagreement

    def add(self, expected: float, count: int, distinct: int) -> float:
        """A call in which the budget would give `expected` disagreements. If it had any, the log evidence."""
        if not count:  # the ratios only fall, which can wait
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
        """Half the weight is on the first row. The rest is given out so slowly that it lasts for ever."""
        self._expected += expected
        reserve = 0.5 / math.log(math.e + self._expected)
        if reserve < self._reserve:
            self._logs = np.logaddexp(self._logs, math.log((self._reserve - reserve) / self._logs.size))
            self._reserve = reserve


class Auditor:
    """What `Cascade.audit` starts. Threads may share it.

    A row is sampled with the chance `share` whoever answers it, and one that the fallback answered needs no
    second look. So, with the rate over all rows at the budget, each row gives a sampled disagreement with the
    chance `share` x budget, however many the stages answer.
    """

    def __init__(
        self, share: float, seed: int, budget: DisagreementBudget, n_stages: int, fallback_macs: int
    ) -> None:
        check_range("The audited share", share, 0, 1)
        check_range("seed", seed, 0)
        self.share, self.budget, self._last, self._fallback_macs = share, budget, n_stages, fallback_macs
        self._rng, self._lock = generator(seed, "audit"), threading.Lock()
        self.reset()

    def reset(self) -> None:
        """Forget all that was counted, and let the stages answer again."""
        with self._lock:
            self._evidence, self._by_stage = Evidence(), np.zeros(self._last + 1, np.int64)
            self._tested = self._audited = self._disagreements = 0
            self._seconds, self.broken = 0.0, False

    def counters(self) -> dict[str, Any]:
        """Plain data, as of one moment."""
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
        self, predict: Callable[[], Prediction], bypass: Callable[[], Prediction], fallback: Any, x: Batch
    ) -> Prediction:
        """The stages' answers by `predict` or, from the call that breaks the budget on, those of `bypass`."""
        if not self.broken:
            found = predict()
            self._check(found, stage := found.stage.numpy(force=True), fallback, x)
        if self.broken:
            found = bypass()
            stage = found.stage.numpy(force=True)
        counts = np.bincount(stage, minlength=self._last + 1)
        with self._lock:
            self._by_stage += counts
        return found

    def _check(self, found: Prediction, stage: np.ndarray, fallback: nn.Module, x: Batch) -> None:
        expected, differing, seconds = len(stage) * self.share * self.budget.rate, list[int](), 0.0
        with self._lock:
            drawn = self._rng.binomial(len(stage), self.share)
            rows = self._rng.choice(len(stage), drawn, replace=False) if drawn else stage[:0]
        if drawn and len(rows := np.sort(rows[stage[rows] < self._last])):
            start, sample = time.perf_counter(), take(x, torch.from_numpy(rows))
            theirs, ours = fallback_labels(fallback, sample).numpy(), found.label.numpy(force=True)[rows]
            differing = [hash_of(take(sample, [row])) for row in np.flatnonzero(disagree(ours, theirs))]
            seconds = time.perf_counter() - start
        with self._lock:
            self._tested += len(stage)
            self._audited += len(rows)
            self._disagreements += len(differing)
            self._seconds += seconds
            evidence = self._evidence.add(expected, len(differing), len(set(differing)))
            if self.broken or evidence < -math.log1p(-self.budget.confidence):
                return
            self.broken, counted = True, f"{self._disagreements:,} of {self._audited:,}"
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


@torch.no_grad()
def fallback_labels(fallback: nn.Module, x: Batch) -> Tensor:
    """`[N]`, on the CPU; -1 where its scores are not finite."""
    with torch.autocast("cuda" if first_of(x).is_cuda else "cpu", enabled=False):
        scores = fallback(x)
    return torch.where(scores.isfinite().all(1), scores.argmax(1), -1).cpu()


def disagree(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Where the fallback has no answer, there is none to differ from."""
    return (ours != theirs) & (theirs >= 0)

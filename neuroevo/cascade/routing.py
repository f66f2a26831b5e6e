"""The arithmetic of routing: where each row is answered, and what that costs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from neuroevo.cascade.combination import Combination
from neuroevo.cascade.signature import Signature
from neuroevo.runtimes.model import Model, is_external

POOLING = -1  # stands among the models' numbers, as it too is paid for once


class Work(NamedTuple):
    """What a stage needs for each sample: MACs, or any other cost."""

    models: Mapping[int, Any]
    combiner: Any = 0

    @classmethod
    def of(cls, combination: Combination, models: Sequence[Model], signature: Signature) -> "Work":
        before = [one for number in combination.reads for one in getattr(models[number], "before", ())]
        earlier = [number for number, model in enumerate(models) if any(model is one for one in before)]
        macs = {number: models[number].macs for number in (*earlier, *combination.reads)}
        if not all(is_external(models[number]) for number in combination.reads):
            macs[POOLING] = signature.pooling_macs
        return cls(macs, combination.operations(signature.n_outputs))


def stage_macs(stages: Iterable[Work]) -> list[int]:
    """Per sample that reaches each. What an earlier stage has run is not paid for again."""
    costs, done = [], set[int]()
    for work in stages:
        costs.append(work.combiner + sum(macs for model, macs in work.models.items() if model not in done))
        done |= set(work.models)
    return costs


def route(margin: np.ndarray, thresholds: ArrayLike) -> np.ndarray:
    """From `[stages, N]` margins to `[N]`: the first stage sure enough, or `stages` for the fallback."""
    sure = margin >= np.asarray(thresholds, dtype=np.float64)[:, None]
    return np.logical_and.accumulate(~sure).sum(axis=0)


def mean_macs(stage: np.ndarray, macs: Sequence[int], inside: ArrayLike = True) -> float:
    """`macs` are the stages' and then the fallback's. Rows not `inside` the guard skip the stages."""
    return float(np.where(inside, np.cumsum(macs)[stage], macs[-1]).mean())


class Answers(NamedTuple):
    """What each stage would say about each row, were the row to reach it."""

    margin: np.ndarray  # [stages, N]; -inf where a stage may not answer
    right: np.ndarray  # [stages, N]
    fallback_right: np.ndarray  # [N]
    label: np.ndarray  # [N]: the true class
    independent: np.ndarray | slice = slice(None)  # one row of each input, or of each group
    noise: Sequence[float | None] = ()  # for each stage that is a close copy of the fallback
    evidence: float = 1.0  # as in `Rows`

    def once(self) -> "Answers":
        """Return one row of each input, or of each group."""
        margin, right, fallback_right, label = (array[..., self.independent] for array in self[:4])
        return Answers(margin, right, fallback_right, label)

    def followed_by(self, other: "Answers") -> "Answers":
        """Return these rows and then the other's."""
        margin, right, fallback_right, label = (
            np.concatenate(pair, -1) for pair in zip(self[:4], other[:4], strict=True)
        )
        return Answers(margin, right, fallback_right, label)

    def changes(self, thresholds: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The rows harmed, and the rows rescued."""
        right = np.choose(route(self.margin, thresholds), [*self.right, self.fallback_right])
        return self.fallback_right & ~right, right & ~self.fallback_right

    def deferred_share(self, thresholds: ArrayLike) -> float:
        return float(np.mean(route(self.margin, thresholds) == len(self.margin)))

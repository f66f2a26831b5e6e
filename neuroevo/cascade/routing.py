"""The arithmetic of routing: which stage answers each row, and what that costs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from neuroevo.cascade.combination import Combination
from neuroevo.cascade.signature import Signature
from neuroevo.runtimes.chains import earlier_parts
from neuroevo.runtimes.model import Model, is_external

POOLING = -1  # a key beside the models' numbers, because the features too are computed only once


class Work(NamedTuple):
    """What a stage needs for one row, in MACs or in any other unit.

    Attributes:
        models: the cost of each model that must have run, by its position in the pool.
        combiner: the cost of the stage's formula.
    """

    models: Mapping[int, Any]
    combiner: Any = 0

    @classmethod
    def of(cls, combination: Combination, models: Sequence[Model], signature: Signature) -> "Work":
        """Return the MACs of a stage, including the earlier parts of any chain that it continues."""
        before = {id(part) for number in combination.reads for part in earlier_parts(models[number])}
        earlier = [number for number, model in enumerate(models) if id(model) in before]
        macs = {number: models[number].macs for number in (*earlier, *combination.reads)}
        if not all(is_external(models[number]) for number in combination.reads):
            macs[POOLING] = signature.pooling_macs
        return cls(macs, combination.operations(signature.n_outputs))


def stage_macs(stages: Iterable[Work]) -> list[int]:
    """Return the cost of one row at each stage in turn. A model that has already run costs nothing more."""
    costs = []
    done: set[int] = set()
    for work in stages:
        costs.append(work.combiner + sum(macs for model, macs in work.models.items() if model not in done))
        done |= set(work.models)
    return costs


def route(margin: np.ndarray, thresholds: ArrayLike) -> np.ndarray:
    """From `[stages, N]` margins, return the `[N]` stage that answers each row; `stages` is the fallback."""
    accepted = margin >= np.asarray(thresholds, dtype=np.float64)[:, None]
    return np.logical_and.accumulate(~accepted).sum(axis=0)


def mean_macs(stage: np.ndarray, macs: Sequence[int], inside: ArrayLike = True) -> float:
    """Return the mean cost of a row.

    Args:
        stage: the `[N]` stage that answers each row.
        macs: the cost of each stage, and then of the fallback.
        inside: the `[N]` mask of the rows that pass the range check. The others skip the stages.
    """
    return float(np.where(inside, np.cumsum(macs)[stage], macs[-1]).mean())


class Answers(NamedTuple):
    """What each stage would answer for each row, if the row reached it."""

    margin: np.ndarray  # [stages, N]; -inf where a stage may not answer
    right: np.ndarray  # [stages, N]: whether its answer is the label
    fallback_right: np.ndarray  # [N]
    label: np.ndarray  # [N]: the true class
    independent: np.ndarray | slice = slice(None)  # selects one row of each input, or of each group
    noise: Sequence[
        float | None
    ] = ()  # the mean error of each stage's margin, if it is close to the fallback
    evidence: float = 1.0  # as in `Rows`

    def once(self) -> "Answers":
        """Return one row of each input, or of each group."""
        margin, right, fallback_right, label = (array[..., self.independent] for array in self[:4])
        return Answers(margin, right, fallback_right, label)

    def followed_by(self, other: "Answers") -> "Answers":
        """Return these rows and then those of `other`."""
        pairs = zip(self[:4], other[:4], strict=True)
        margin, right, fallback_right, label = (np.concatenate(pair, -1) for pair in pairs)
        return Answers(margin, right, fallback_right, label)

    def changes(self, thresholds: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the `[N]` masks of the rows that the stages harm and rescue with these thresholds."""
        right = np.choose(route(self.margin, thresholds), [*self.right, self.fallback_right])
        return self.fallback_right & ~right, right & ~self.fallback_right

    def deferred_share(self, thresholds: ArrayLike) -> float:
        """Return the share of the rows that reach the fallback with these thresholds."""
        return float(np.mean(route(self.margin, thresholds) == len(self.margin)))

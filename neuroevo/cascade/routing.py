"""The arithmetic of routing: which stage answers each row, and what that costs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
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


@dataclass(frozen=True)
class Answers:
    """What each stage would answer for each row, if the row reached it."""

    margin: np.ndarray  # [stages, N]; -inf where a stage may not answer
    right: np.ndarray  # [stages, N]: whether its answer is the label
    fallback_right: np.ndarray  # [N]
    label: np.ndarray  # [N]: the true class. If an answer has several, `[classes, N]` as in `Rows.holds`
    independent: Any = field(default_factory=lambda: slice(None))  # selects one row of each input or group
    noise: Sequence[float | None] = ()  # the mean error of each stage's margin, if close to the fallback
    evidence: float = 1.0  # as in `Rows`
    lost: np.ndarray | None = None  # [stages, classes, N], if an answer has several: those that it lacks

    def __len__(self) -> int:
        return len(self.fallback_right)

    def once(self) -> "Answers":
        """Return one row of each input, or of each group."""
        kept: dict[str, Any] = {name: array[..., self.independent] for name, array in self._by_row().items()}
        return Answers(**kept)

    def followed_by(self, other: "Answers") -> "Answers":
        """Return these rows and then those of `other`."""
        theirs = other._by_row()
        joined: dict[str, Any] = {
            name: np.concatenate([own, theirs[name]], -1) for name, own in self._by_row().items()
        }
        return Answers(**joined)

    def _by_row(self) -> dict[str, Any]:
        names = ("margin", "right", "fallback_right", "label", "lost")
        return {name: array for name in names if (array := getattr(self, name)) is not None}

    def routed(self, thresholds: ArrayLike) -> np.ndarray:
        """Return the stage that answers each row with these thresholds."""
        return route(self.margin, thresholds)

    def losses_of(self, classes: Sequence[int], thresholds: ArrayLike, harmed: np.ndarray) -> np.ndarray:
        """For each row that has any of these classes, return whether the stages lose it."""
        if self.lost is None:
            return harmed[np.isin(self.label, classes)]
        by_stage: Any = self.lost[:, list(classes)].any(1)
        lost = np.choose(self.routed(thresholds), [*by_stage, False])
        return lost[self.label[list(classes)].any(0)]

    def changes(self, thresholds: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the `[N]` masks of the rows that the stages harm and rescue with these thresholds."""
        right = np.choose(route(self.margin, thresholds), [*self.right, self.fallback_right])
        return self.fallback_right & ~right, right & ~self.fallback_right

    def deferred_share(self, thresholds: ArrayLike) -> float:
        """Return the share of the rows that reach the fallback with these thresholds."""
        return float(np.mean(route(self.margin, thresholds) == len(self.margin)))

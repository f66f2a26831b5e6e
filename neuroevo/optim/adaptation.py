"""The rules by which the GA and GP set their own operators, mutation rate and population size.

Each rule is updated once a generation from [n] vectors: the offspring's losses, with their operators or
the loss of each one's better parent. Losses are only compared, so their scale does not matter and NaN
ranks last. A rule that is switched off is never updated, and keeps its starting value.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from neuroevo.core.errors import check_range
from neuroevo.optim.losses import is_better, ranks

_LEVEL_LIMIT = 8.0
_UNHARMED_TARGET = 0.2
_EASY_SUCCESS = 0.1
_SMALLEST_SHARE = 0.65


@dataclass(kw_only=True)
class Adaptations:
    """Which rules a search updates. Only the first measurably helps (docs/optimisers.md, docs/gp.md)."""

    self_configuration: bool = True  # draw the operators that do well more often
    adaptive_mutation: bool = False  # raise the mutation rate while many offspring succeed
    adaptive_size: bool = False  # shrink the population while many offspring succeed


class SelfConfiguration:
    """The probabilities of one group's operator variants, over a search of about `generations` updates.

    At each update every variant gives up 2 / (z * generations), z being their number, and the best one takes
    it all. A share `reserve` of the probability stays spread evenly, so that a loser can come back.
    """

    def __init__(self, variants: Sequence[str], generations: int, reserve: float = 0.3) -> None:
        check_range("The number of operator variants", len(variants), 1)
        check_range("generations", generations, 1)
        check_range("reserve", reserve, 0, 1)
        self.variants = tuple(variants)
        self.probabilities = np.full(len(variants), 1 / len(variants))
        self._floor = reserve / len(variants)
        self._step = 2 / (len(variants) * generations)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """[count] indices into `variants`, one for each offspring."""
        return self.probabilities[:-1].cumsum().searchsorted(rng.random(count), side="right")

    def update(self, choices: np.ndarray, losses: np.ndarray) -> None:
        """Favour the variant whose offspring have the best mean rank."""
        self.reward(choices, -ranks(losses))

    def reward(self, choices: np.ndarray, rewards: np.ndarray) -> None:
        """Favour the variant whose offspring have the largest mean reward; equals share the gain."""
        if len(self.variants) == 1 or len(choices) == 0:
            return
        uses = np.bincount(choices, minlength=len(self.variants))
        totals = np.bincount(choices, rewards, minlength=len(self.variants))
        means = np.where(uses > 0, totals / np.maximum(uses, 1), -np.inf)
        winners = means == means.max()
        kept = np.maximum(self.probabilities - self._step, self._floor)
        self.probabilities = kept + winners * ((1 - kept.sum()) / winners.sum())

    def record(self, group: str) -> dict[str, float]:
        """The probabilities under keys such as "crossover/uniform", for a run's history."""
        return {f"{group}/{v}": p for v, p in zip(self.variants, self.probabilities.tolist(), strict=True)}

    def state_dict(self) -> dict[str, Any]:
        return {"probabilities": self.probabilities.copy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.probabilities = np.array(state["probabilities"], dtype=np.float64)


class AdaptiveMutation:
    """A mutation rate of `level` / L, where `level` starts at 1 and stays between 1/8 and 8.

    The level rises while more than a fifth of the offspring are at least as good as their better parent, and
    falls otherwise. Ties count as good, so a plateau raises it. A short search moves it in larger steps.
    """

    def __init__(self, generations: int) -> None:
        check_range("generations", generations, 1)
        self.level = 1.0
        self._gain = min(1.0, 4 / math.sqrt(generations))

    def rate(self, length: int) -> float:
        """The chance that each gene of a genome of `length` genes mutates."""
        return min(0.5, self.level / length)

    def update(self, losses: np.ndarray, parent_losses: np.ndarray) -> None:
        if len(losses) == 0:
            return
        unharmed = 1 - np.count_nonzero(is_better(parent_losses, losses)) / len(losses)
        level = self.level * math.exp(self._gain * (unharmed - _UNHARMED_TARGET))
        self.level = min(max(level, 1 / _LEVEL_LIMIT), _LEVEL_LIMIT)

    def state_dict(self) -> dict[str, Any]:
        return {"level": self.level}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.level = state["level"]


class AdaptiveSize:
    """A population size between 65% and all of `initial`.

    While offspring often beat their better parent the search is easy, and fewer of them will do. When they
    rarely do, the population grows back. Each update moves it by 5% of `initial`.
    """

    def __init__(self, initial: int) -> None:
        check_range("population_size", initial, 2)
        self._initial = initial
        self._share = 1.0
        self._mean_success: float | None = None

    @property
    def size(self) -> int:
        return max(2, math.ceil(self._share * self._initial - 1e-9))

    def update(self, losses: np.ndarray, parent_losses: np.ndarray) -> None:
        if len(losses) == 0:
            return
        success = int(np.count_nonzero(is_better(losses, parent_losses))) / len(losses)
        mean = success if self._mean_success is None else self._mean_success
        self._mean_success = 0.9 * mean + 0.1 * success
        change = -0.05 if self._mean_success > _EASY_SUCCESS else 0.05
        self._share = min(max(self._share + change, _SMALLEST_SHARE), 1.0)

    def state_dict(self) -> dict[str, Any]:
        return {"share": self._share, "mean_success": self._mean_success}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._share, self._mean_success = state["share"], state["mean_success"]

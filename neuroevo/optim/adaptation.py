"""The rules by which the GA and genetic programming adapt their operators, mutation rate and population size.

Each rule is updated once per generation from the `[n]` losses of the offspring. Losses are only compared, so
their scale does not matter, and NaN ranks last. A rule that is switched off keeps its starting value.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from neuroevo.core.errors import check_range
from neuroevo.optim.losses import is_better, ranks
from neuroevo.optim.state import Stateful

_LEVEL_LIMIT = 8.0  # the mutation rate stays within this factor of its start
_UNHARMED_TARGET = 0.2  # the share of offspring that should be no worse than their better parent
_EASY_SUCCESS = 0.1  # the search counts as easy while more than this share beat their better parent
_SMALLEST_SHARE = 0.65  # of the initial population size


@dataclass(kw_only=True)
class Adaptations:
    """Which rules a search uses. Only self-configuration has been measured to help."""

    self_configuration: bool = True  # draw the operators that do well more often
    adaptive_mutation: bool = False  # raise the mutation rate while many offspring succeed
    adaptive_size: bool = False  # shrink the population while many offspring succeed


class SelfConfiguration(Stateful):
    """The probabilities with which offspring choose among the variants of one operator.

    At each update, each of the z variants gives up a probability of 2 / (z * generations) to the best
    variant. The share `reserve` of the total always stays spread evenly, so that a losing variant can come
    back.
    """

    saved = ("probabilities",)

    def __init__(self, variants: Sequence[str], generations: int, reserve: float = 0.3) -> None:
        check_range("The number of operator variants", len(variants), 1)
        check_range("generations", generations, 1)
        check_range("reserve", reserve, 0, 1)
        self.variants = tuple(variants)
        self.probabilities = np.full(len(variants), 1 / len(variants))
        self._floor = reserve / len(variants)
        self._step = 2 / (len(variants) * generations)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `[count]` indices into `variants`, one for each offspring."""
        return self.probabilities[:-1].cumsum().searchsorted(rng.random(count), side="right")

    def update(self, choices: np.ndarray, losses: np.ndarray) -> None:
        """Favour the variant whose offspring have the best mean rank. `choices` come from `draw`."""
        self.reward(choices, -ranks(losses))

    def reward(self, choices: np.ndarray, rewards: np.ndarray) -> None:
        """Favour the variant whose offspring have the largest mean reward. Tied variants share the gain."""
        if len(self.variants) == 1 or len(choices) == 0:
            return
        uses = np.bincount(choices, minlength=len(self.variants))
        totals = np.bincount(choices, rewards, minlength=len(self.variants))
        means = np.where(uses > 0, totals / np.maximum(uses, 1), -np.inf)
        winners = means == means.max()
        kept = np.maximum(self.probabilities - self._step, self._floor)
        self.probabilities = kept + winners * ((1 - kept.sum()) / winners.sum())

    def record(self, group: str) -> dict[str, float]:
        """Return the probabilities under keys such as "crossover/uniform", for the history of a run."""
        pairs = zip(self.variants, self.probabilities.tolist(), strict=True)
        return {f"{group}/{variant}": probability for variant, probability in pairs}


class AdaptiveMutation(Stateful):
    """A mutation rate of `level` / L for genomes of L genes. The level starts at 1, and stays between 1/8 and
    8.

    It rises while more than a fifth of the offspring are at least as good as their better parent, and falls
    otherwise. Ties count as good, so a plateau raises it. In a short search it moves in larger steps.
    """

    saved = ("level",)

    def __init__(self, generations: int) -> None:
        check_range("generations", generations, 1)
        self.level = 1.0
        self._gain = min(1.0, 4 / math.sqrt(generations))

    def rate(self, length: int) -> float:
        """Return the chance that a gene mutates, in a genome of `length` genes."""
        return min(0.5, self.level / length)

    def update(self, losses: np.ndarray, parent_losses: np.ndarray) -> None:
        """Take the losses of the offspring, and the loss of the better parent of each."""
        if len(losses) == 0:
            return
        unharmed = 1 - np.count_nonzero(is_better(parent_losses, losses)) / len(losses)
        level = self.level * math.exp(self._gain * (unharmed - _UNHARMED_TARGET))
        self.level = min(max(level, 1 / _LEVEL_LIMIT), _LEVEL_LIMIT)


class AdaptiveSize(Stateful):
    """A population size between 65% and 100% of `initial`.

    While offspring often beat their better parent, the search is easy and a smaller population is enough.
    When they rarely do, the population grows back. Each update moves the size by 5% of `initial`.
    """

    saved = ("_share", "_mean_success")

    def __init__(self, initial: int) -> None:
        check_range("population_size", initial, 2)
        self._initial = initial
        self._share = 1.0
        self._mean_success: float | None = None

    @property
    def size(self) -> int:
        """The size of the next generation."""
        return max(2, math.ceil(self._share * self._initial - 1e-9))

    def update(self, losses: np.ndarray, parent_losses: np.ndarray) -> None:
        """Take the losses of the offspring, and the loss of the better parent of each."""
        if len(losses) == 0:
            return
        success = int(np.count_nonzero(is_better(losses, parent_losses))) / len(losses)
        mean = success if self._mean_success is None else self._mean_success
        self._mean_success = 0.9 * mean + 0.1 * success
        change = -0.05 if self._mean_success > _EASY_SUCCESS else 0.05
        self._share = min(max(self._share + change, _SMALLEST_SHARE), 1.0)

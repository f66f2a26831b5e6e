"""The interface of a source of nets in the search for a policy."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from neuroevo.control.playing import Played
from neuroevo.evolve.encoding import Member, Members
from neuroevo.optim.state import Stateful

GAIN = 0.05  # a gain below this share of the best lead over random actions is not progress


class Outcome(NamedTuple):
    """One generation of a lineage."""

    members: Members
    played: Played
    challengers: list[Member]  # the nets that deserve validation, the most promising first
    record: dict[str, Any]  # values for the history


def mean_returns(played: Played) -> np.ndarray:
    """Return the `[P]` mean returns, with minus infinity for a net that has one which is not finite."""
    finite = np.isfinite(played.returns).all(1)
    return np.where(finite[:, None], played.returns, -np.inf).mean(1)


class Lineage(Stateful, ABC):
    """Proposes nets one generation at a time, and learns from their episodes.

    Attributes:
        score: An estimate of the return of its latest good net.
        idle_steps: The environment steps that it has taken since its score last made progress.
        clock: Its steps so far, each divided by its share of the search at that time.
    """

    name: ClassVar[str]
    saved: ClassVar[tuple[str, ...]] = ("score", "idle_steps", "clock", "restarts", "_mark")

    def __init__(self) -> None:
        self.score = self._mark = -np.inf
        self.idle_steps = 0
        self.clock = 0.0
        self.restarts = 0

    @property
    @abstractmethod
    def least_episodes(self) -> int:
        """The fewest episodes that its next generation can do with."""

    @abstractmethod
    def generation(self, number: int, episodes_left: int, champion_return: float) -> Outcome:
        """Play the generation with this `number`, in at most `episodes_left` episodes, and set `score`.

        A net is a challenger only if it may beat `champion_return`.
        """

    def restart(self, around: Member | None) -> None:
        """Begin again, around a net or from nothing."""
        self.restarts += 1
        self.score = self._mark = -np.inf
        self.idle_steps = 0

    def count(self, steps: int, share: float, best_lead: float) -> None:
        """Record the `steps` of a generation. `best_lead` is the best score's lead over random actions."""
        self.clock += steps / share
        self.idle_steps += steps
        if self.score > self._mark + GAIN * abs(best_lead) or self._mark == -np.inf:
            self._mark = self.score
            self.idle_steps = 0

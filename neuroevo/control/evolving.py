"""The lineage that evolves by selection alone. It works in every environment."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from neuroevo.control.budget import StepBudget
from neuroevo.control.champion import Player
from neuroevo.control.lineage import Lineage, Outcome, mean_returns
from neuroevo.control.probe import Probe, episode_seeds
from neuroevo.control.task import MAX_EPISODES
from neuroevo.core.seeds import generator
from neuroevo.evolve.encoding import Member
from neuroevo.evolve.evolution import Evolution
from neuroevo.nets.graph import Graph

# Creates an `Evolution` from a seed, around a net if one is given.
NewEvolution = Callable[[int, Member | None], Evolution]

MIN_EPISODES = 2  # with one episode for each net, luck cannot be told from skill
VECTOR_EPISODES = 2048  # a vector environment steps this many episodes almost as quickly as a few
VECTOR_WINNERS = 8  # so it validates this many winners of a generation, and not just one
# The share of the variance between the mean returns of nets that is not luck should stay in this range.
MIN_RELIABILITY = 0.3
MAX_RELIABILITY = 0.6
# A net plays several episodes only while the budget leaves room for this many generations.
MIN_GENERATIONS = 50


class EvolvingLineage(Lineage):
    """An `Evolution` whose nets all play the same new episodes in each generation.

    Args:
        new_evolution: Creates the evolution. It is called again for each restart.
        start: The net to begin around, if any.
        player: Plays the episodes.
        probe: What random actions showed of the environment.
        budget: The steps of the whole search.
        episodes: The episodes for each net, or None for as many as the noise calls for.
        seed: The seed of the run.
    """

    name = "selection"
    saved = (*Lineage.saved, "evolution", "_wanted", "_largest_population", "_episode_steps")

    def __init__(
        self,
        new_evolution: NewEvolution,
        start: Member | None,
        player: Player,
        probe: Probe,
        budget: StepBudget,
        episodes: int | None,
        seed: int,
    ) -> None:
        super().__init__()
        self.evolution = new_evolution(seed, start)
        self._new_evolution = new_evolution
        self._player = player
        self._vectorised = probe.vectorised
        self._budget = budget
        self._episodes = episodes
        self._seed = seed
        self._wanted = float(MIN_EPISODES)  # the number of episodes for each net that the noise calls for
        self._largest_population = len(self.evolution.members())
        self._episode_steps = probe.mean_length  # the mean length of the latest episodes

    @property
    def least_episodes(self) -> int:
        return self._largest_population * (self._episodes or 1)

    def generation(self, number: int, episodes_left: int, champion_return: float) -> Outcome:
        members = self.evolution.members()
        self._largest_population = max(self._largest_population, len(members))
        episodes = self._episodes or max(
            min(self._episodes_for(len(members)), episodes_left // len(members)), 1
        )
        played = self._player(members, episode_seeds(self._seed, "training", episodes, number))
        means = mean_returns(played)
        finite = np.isfinite(means)
        self.evolution.tell(np.where(finite, -means, np.nan))
        self._episode_steps = float(played.lengths.mean())
        self._adapt(played.returns[finite], len(members))
        self.score = float(np.sort(means)[-1 - len(means) // 8])  # the very best may have been lucky

        # The best net of the search is the steadier guess, and the winners of this generation are newer.
        winners = np.argsort(-means, kind="stable")[: VECTOR_WINNERS if self._vectorised else 1]
        promising = members.take(winners[means[winners] >= champion_return])
        challengers = [self.evolution.best_member, *promising] if finite.any() else []
        record = {key: value for key, value in self.evolution.record().items() if not key.endswith("_loss")}
        del record["generation"]
        return Outcome(members, played, challengers, record)

    def _affordable(self, members: int) -> float:
        """Return the episodes for each net at which the budget lasts for `MIN_GENERATIONS`."""
        return min(self._budget.total / MIN_GENERATIONS / (members * self._episode_steps), MAX_EPISODES)

    def _episodes_for(self, members: int) -> int:
        if self._vectorised:
            return min(max(round(self._wanted), math.ceil(VECTOR_EPISODES / members)), MAX_EPISODES)
        return round(self._wanted) if self._affordable(members) >= 1 else 1

    def _adapt(self, returns: np.ndarray, population: int) -> None:
        """Ask for more episodes if luck decides the ranking, and for fewer if it hardly matters."""
        members, episodes = returns.shape
        if members < 2 or episodes < 2 or not (spread := returns.mean(1).var(ddof=1)):
            return
        luck = (returns - returns.mean(0)).var(1, ddof=1).mean() / episodes
        reliability = 1 - luck / spread
        factor = 1.25 if reliability < MIN_RELIABILITY else 0.8 if reliability > MAX_RELIABILITY else 1
        self._wanted = max(min(self._wanted * factor, self._affordable(population)), MIN_EPISODES)

    def restart(self, around: Graph | None) -> None:
        super().restart(around)
        self._wanted = MIN_EPISODES
        self.evolution = self._restarted(around)

    def _restarted(self, around: Graph | None) -> Evolution:
        seed = int(generator(self._seed, "restart", self.restarts).integers(2**62))
        return self._new_evolution(seed, around)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.restarts = state["restarts"]
        if self.restarts:  # the saved evolution has the seed of its restart
            self.evolution = self._restarted(None)
        super().load_state_dict(state)

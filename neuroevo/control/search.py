"""The search for a policy. `Evolution` proposes nets, training episodes score them, and validation episodes
choose the champion.
"""

import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from neuroevo.control.budget import VALIDATION_SHARE, StepBudget
from neuroevo.control.champion import Player, PolicyChampion
from neuroevo.control.probe import Probe, episode_seeds
from neuroevo.control.task import MAX_EPISODES, GymTask
from neuroevo.core.seeds import generator
from neuroevo.evolve.evolution import Evolution
from neuroevo.evolve.search import Search
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph

GENERATIONS = 5000  # the default limit; with very short episodes the steps would last for millions
MIN_EPISODES = 2  # with one episode for each net, luck could not be told from skill
VECTOR_EPISODES = 2048  # a vector environment steps this many episodes almost as quickly as a few
VECTOR_WINNERS = 8  # so it validates this many winners of a generation, and not just one
# The share of the variance between the mean returns of nets that is not luck should stay in this range.
MIN_RELIABILITY = 0.3
MAX_RELIABILITY = 0.6
MIN_GENERATIONS = 50  # episodes are added only while the budget leaves room for this many generations
GAIN = 0.05  # a gain below this share of the champion's lead over random actions is not progress
PATIENCE = (0.2, 40)  # it restarts after this share of the steps and this many generations without progress
# The attributes that are saved as they are, under these keys.
STATE = (
    "evaluations",
    "restarts",
    "_training_steps",
    "_wanted",
    "_validated",
    "_bar",
    "_since",
    "_largest_population",
    "_out_of_steps",
)


class PolicySearch(Search):
    """Evolves a policy within a budget of environment steps. Each step of the search is one generation.

    Each generation has new training episodes, and all its nets play the same ones.

    Args:
        start: Creates an `Evolution` from a seed. It is called again for each restart.
        player: Plays the episodes.
        task: The budget and the numbers of episodes.
        probe: What random actions showed of the environment.
        seed: The seed of the run.
        generations: The most generations, or None for the default.
        target: The search stops early once the champion's mean return is safely above this.
    """

    saved = ("evolution", "champion")

    def __init__(
        self,
        start: Callable[[int], Evolution],
        player: Player,
        task: GymTask,
        probe: Probe,
        *,
        seed: int,
        generations: int | None,
        target: float,
    ) -> None:
        self.evolution = start(seed)
        super().__init__("neat", seed)
        self._start = start
        self._player = player
        self._task = task
        self._vectorised = probe.vectorised
        self._random_return = probe.mean_return
        self._budget = StepBudget(task.budget(probe.vectorised), probe.time_limit, probe.longest_episode)
        self._generations = generations or GENERATIONS
        self._largest_population = 0
        self._out_of_steps = False
        episodes = self._budget.validation_episodes(task.validation_episodes, probe.has_own_limit)
        self.champion = PolicyChampion(player, seed, episodes, target, in_rounds=not probe.vectorised)
        self.evaluations = self.restarts = self._training_steps = 0
        self._wanted = float(MIN_EPISODES)  # the number of episodes for each net that the noise calls for
        self._validated: list[int] = []  # the checksums of the nets that have been validated
        self._bar = -np.inf  # a champion's return above this counts as progress
        self._since = [0, 0]  # the environment steps and the generation at the last progress or restart

    @property
    def environment_steps(self) -> int:
        """The steps that training and validation have taken so far."""
        return self._training_steps + self.champion.steps

    @property
    def progress(self) -> float:
        """The share of the search that is done. It is exactly 1 once the search has ended."""
        return self._progress_after(self.steps)

    def _progress_after(self, generations: int) -> float:
        spent = max(self.environment_steps / self._budget.total, generations / self._generations)
        return min(max(spent, self.champion.solved, self._out_of_steps), 1)

    @property
    def stopped_by(self) -> str:
        """Why the search ended: "target", "steps" or "generations"."""
        return "target" if self.champion.solved else "steps" if self._out_of_steps else "generations"

    def champions(self) -> list[Graph]:
        """Return the champion, or nothing if no net has had finite returns."""
        return [self.champion.graph] if self.champion.graph else []

    def _step(self) -> dict[str, Any]:
        self._restart_if_stuck()
        graphs = self.evolution.ask().graphs
        self._largest_population = max(self._largest_population, len(graphs))
        episodes = self._task.episodes or self._episodes_for(len(graphs))
        played = self._player(graphs, episode_seeds(self.seed, "training", episodes, self.steps))
        finite = np.isfinite(played.returns).all(1)
        means = np.where(finite[:, None], played.returns, -np.inf).mean(1)
        self.evolution.tell(np.where(finite, -means, np.nan))
        self.evaluations += len(graphs)
        self._training_steps += played.steps
        self._budget.longest_episode = max(self._budget.longest_episode, int(played.lengths.max()))
        self._adapt(played.returns[finite], played.steps / episodes)
        self._out_of_steps = self._episodes_to_spare() < 0
        if finite.any():
            self._validate(graphs, means)
        row = {key: value for key, value in self.evolution.record().items() if not key.endswith("_loss")}
        del row["generation"]
        return row | {
            "evaluations": self.evaluations,
            "restarts": self.restarts,
            "episodes": episodes,
            "environment_steps": self.environment_steps,
            "best_return": float(means.max()) if finite.any() else None,
            "median_return": float(np.median(means[finite])) if finite.any() else None,
            "champion_return": self.champion.graph and float(self.champion.returns.mean()),
        }

    def _episodes_for(self, members: int) -> int:
        """Return how many episodes each net of the next generation should play."""
        least = math.ceil(VECTOR_EPISODES / members) if self._vectorised else 1
        wanted = min(max(round(self._wanted), least), MAX_EPISODES)
        affordable = (
            self._budget.episodes_left(self.environment_steps) - len(self.champion.returns)
        ) // members
        return max(min(wanted, affordable), 1)

    def _episodes_to_spare(self) -> int:
        """Return the episodes that are left beyond the smallest next generation and its validation."""
        needed = self._largest_population * (self._task.episodes or 1) + len(self.champion.returns)
        return self._budget.episodes_left(self.environment_steps) - needed

    def _validate(self, graphs: GraphBatch, mean_returns: np.ndarray) -> None:
        """Let the most promising new nets of this generation challenge the champion, if the budget allows."""
        champion = self.champion
        generation = self.steps + 1
        is_last = self._progress_after(generation) == 1
        if not is_last and champion.steps > VALIDATION_SHARE * self.environment_steps:
            return
        # The best net of the search is the steadier guess, and the winners of this generation are newer.
        winners = np.argsort(-mean_returns, kind="stable")[: VECTOR_WINNERS if self._vectorised else 1]
        promising = graphs.take(winners[mean_returns[winners] >= champion.returns.mean()])
        challengers = [self.evolution.best.graph, *(graph.pruned() for graph in promising)]
        by_checksum = {_checksum(graph): graph for graph in challengers}

        steps_per_net = len(champion.returns) * self._budget.episode_steps
        allowance = self._budget.validation_left(self.environment_steps, champion.steps)
        if not is_last:  # keep enough steps to validate a net of the last generation
            allowance -= steps_per_net
        count = max(allowance // steps_per_net, 0 if champion.graph else 1)
        if new := [checksum for checksum in by_checksum if checksum not in self._validated][:count]:
            self._validated += new
            champion.challenge(
                GraphBatch.of(by_checksum[checksum] for checksum in new), generation, allowance
            )
        self._out_of_steps |= self._episodes_to_spare() < 0

    def _adapt(self, returns: np.ndarray, steps_per_episode: float) -> None:
        """Ask for more episodes if luck decides the ranking, and for fewer if it hardly matters."""
        members, episodes = returns.shape
        if members < 2 or episodes < 2 or not (spread := returns.mean(1).var(ddof=1)):
            return
        luck = (returns - returns.mean(0)).var(1, ddof=1).mean() / episodes
        reliability = 1 - luck / spread
        factor = 1.25 if reliability < MIN_RELIABILITY else 0.8 if reliability > MAX_RELIABILITY else 1
        affordable = min(self._budget.total / MIN_GENERATIONS / steps_per_episode, MAX_EPISODES)
        self._wanted = max(min(self._wanted * factor, affordable), MIN_EPISODES)

    def _restart_if_stuck(self) -> None:
        """Start a new population if progress has stopped. One that has learnt to hover will rarely learn to
        land.
        """
        reached = float(self.champion.returns.mean())
        now = [self.environment_steps, self.steps]
        if reached > self._bar:
            self._bar = reached + GAIN * abs(reached - self._random_return)
            self._since = now
        elif (np.subtract(now, self._since) >= (PATIENCE[0] * self._budget.total, PATIENCE[1])).all():
            self.restarts += 1
            self._since = now
            self._wanted = MIN_EPISODES
            self.evolution = self._restarted()

    def _restarted(self) -> Evolution:
        return self._start(int(generator(self.seed, "restart", self.restarts).integers(2**62)))

    def state_dict(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in STATE}
        return super().state_dict() | own | {"longest_episode": self._budget.longest_episode}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in STATE})
        self._budget.longest_episode = state["longest_episode"]
        if self.restarts:  # the saved evolution has the seed of its restart
            self.evolution = self._restarted()
        super().load_state_dict(state)


def _checksum(graph: Graph) -> int:
    return zlib.crc32(np.r_[graph.vector, graph.source, graph.activation].tobytes())

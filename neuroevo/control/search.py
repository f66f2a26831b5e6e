"""The search for a policy: `Evolution` proposes nets, episodes score them, and others choose the champion."""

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
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph

GENERATIONS = 5000  # where episodes are very short, the steps would otherwise last for millions
LEAST_EPISODES = 2  # with one, luck could not be told from skill
VECTOR_EPISODES = 2048  # in all; with fewer, a vector environment's step takes hardly less time
VECTOR_WINNERS = 8  # and for that reason it validates several nets as quickly as one
RELIABLE = 0.3, 0.6  # the share of the variance between nets' mean returns that should be more than luck
MIN_GENERATIONS = 50  # no more episodes are added than leave room for so many
GAIN = 0.05  # less than this share of the champion's lead over random actions is no progress
PATIENCE = 0.2, 40  # the share of the steps, and the generations, without progress before a restart
STATE = (
    "generation",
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


class PolicySearch:
    """It can stop after any generation. Each has episodes of its own, which all its members play."""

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
        """`start` takes a seed. `generations` is a second budget, and at the `target` it stops sooner."""
        self._start, self._player, self._task, self._seed = start, player, task, seed
        self._vectorised, self._random_return = probe.vectorised, probe.mean_return
        self._budget = StepBudget(task.budget(probe.vectorised), probe.time_limit, probe.longest_episode)
        self._generations = generations or GENERATIONS
        self._largest_population = 0
        self._out_of_steps = False
        self.evolution = start(seed)
        episodes = self._budget.validation_episodes(task.validation_episodes, probe.has_own_limit)
        self.champion = PolicyChampion(player, seed, episodes, target, not probe.vectorised)
        self.generation = self.evaluations = self.restarts = self._training_steps = 0
        self._wanted, self._validated = float(LEAST_EPISODES), list[int]()
        self._bar, self._since = -np.inf, [0, 0]  # the return that counts as progress, and when it was set

    @property
    def steps(self) -> int:
        return self._training_steps + self.champion.steps

    @property
    def progress(self) -> float:
        """From 0 to 1, at which it has ended."""
        spent = self.steps / self._budget.total, self.generation / self._generations
        return min(max(*spent, self.champion.solved, self._out_of_steps), 1)

    @property
    def stopped_by(self) -> str:
        return "target" if self.champion.solved else "steps" if self._out_of_steps else "generations"

    def step(self) -> dict[str, Any]:
        """One generation, and its row of the history."""
        self._restart_if_stuck()
        evolution, champion = self.evolution, self.champion
        graphs = evolution.ask().graphs
        self._largest_population = max(self._largest_population, len(graphs))
        episodes = self._task.episodes or self._episodes_for(len(graphs))
        seeds = episode_seeds(self._seed, "training", episodes, self.generation)
        played = self._player(graphs, seeds)
        sound = np.isfinite(played.returns).all(1)
        means = np.where(sound[:, None], played.returns, -np.inf).mean(1)
        evolution.tell(np.where(sound, -means, np.nan))
        self.generation, self.evaluations = self.generation + 1, self.evaluations + len(graphs)
        self._training_steps += played.steps
        self._budget.longest_episode = max(self._budget.longest_episode, int(played.lengths.max()))
        self._adapt(played.returns[sound], played.steps / episodes)
        self._out_of_steps = self._episodes_to_spare() < 0
        if sound.any() and (self.progress == 1 or champion.steps <= VALIDATION_SHARE * self.steps):
            # The search's best net is the steadier guess, and this generation's winners the more recent.
            winners = np.argsort(-means, kind="stable")[: VECTOR_WINNERS if self._vectorised else 1]
            promising = graphs.take(winners[means[winners] >= champion.returns.mean()])
            self._validate([evolution.best.graph, *(graph.pruned() for graph in promising)])
            self._out_of_steps |= self._episodes_to_spare() < 0
        row = {key: value for key, value in evolution.record().items() if not key.endswith("_loss")}
        del row["generation"]
        return row | {
            "step": self.generation,
            "evaluations": self.evaluations,
            "restarts": self.restarts,
            "episodes": episodes,
            "environment_steps": self.steps,
            "best_return": float(means.max()) if sound.any() else None,
            "median_return": float(np.median(means[sound])) if sound.any() else None,
            "champion_return": champion.graph and float(champion.returns.mean()),
        }

    def _episodes_for(self, members: int) -> int:
        least = -(-VECTOR_EPISODES // members) if self._vectorised else 1
        wanted = min(max(round(self._wanted), least), MAX_EPISODES)
        affordable = (self._budget.episodes_left(self.steps) - len(self.champion.returns)) // members
        return max(min(wanted, affordable), 1)

    def _episodes_to_spare(self) -> int:
        """The episodes that the budget allows beyond the smallest next generation and its validation."""
        needed = self._largest_population * (self._task.episodes or 1) + len(self.champion.returns)
        return self._budget.episodes_left(self.steps) - needed

    def _validate(self, graphs: list[Graph]) -> None:
        """Let as many of the new `graphs` challenge the champion as the budget allows, in their order."""
        steps_per_net = len(self.champion.returns) * self._budget.episode_steps
        allowance = self._budget.validation_left(self.steps, self.champion.steps)
        if self.progress < 1:  # the last generation must get its turn
            allowance -= steps_per_net
        count = max(allowance // steps_per_net, 0 if self.champion.graph else 1)
        marked = {zlib.crc32(np.r_[one.vector, one.source, one.activation].tobytes()): one for one in graphs}
        if new := [mark for mark in marked if mark not in self._validated][:count]:
            self._validated += new
            self.champion.challenge(GraphBatch.of(marked[mark] for mark in new), self.generation, allowance)

    def _adapt(self, returns: np.ndarray, steps_per_episode: float) -> None:
        """More episodes where luck decides the ranking, and fewer where it plays little part."""
        members, episodes = returns.shape
        if members < 2 or episodes < 2 or not (spread := returns.mean(1).var(ddof=1)):
            return
        luck = (returns - returns.mean(0)).var(1, ddof=1).mean() / episodes
        reliability = 1 - luck / spread
        factor = 1.25 if reliability < RELIABLE[0] else 0.8 if reliability > RELIABLE[1] else 1
        affordable = min(self._budget.total / MIN_GENERATIONS / steps_per_episode, MAX_EPISODES)
        self._wanted = max(min(self._wanted * factor, affordable), LEAST_EPISODES)

    def _restart_if_stuck(self) -> None:
        """A population that has settled on, say, hovering in place of landing rarely leaves it."""
        reached, now = float(self.champion.returns.mean()), [self.steps, self.generation]
        if reached > self._bar:
            self._bar, self._since = reached + GAIN * abs(reached - self._random_return), now
        elif (np.subtract(now, self._since) >= (PATIENCE[0] * self._budget.total, PATIENCE[1])).all():
            self.restarts, self._since, self._wanted = self.restarts + 1, now, LEAST_EPISODES
            self.evolution = self._restarted()

    def _restarted(self) -> Evolution:
        return self._start(int(generator(self._seed, "restart", self.restarts).integers(2**62)))

    def state_dict(self) -> dict[str, Any]:
        parts = {"evolution": self.evolution.state_dict(), "champion": self.champion.state_dict()}
        own = {name: getattr(self, name) for name in STATE}
        return parts | own | {"longest_episode": self._budget.longest_episode}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in STATE})
        self._budget.longest_episode = state["longest_episode"]
        self.evolution = self._restarted() if self.restarts else self.evolution
        self.evolution.load_state_dict(state["evolution"])
        self.champion.load_state_dict(state["champion"])

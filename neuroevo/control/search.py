"""The search for a policy: `Evolution` proposes nets, episodes score them, and others choose the champion."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from neuroevo.control.probe import episode_seeds
from neuroevo.control.rollouts import Played
from neuroevo.control.task import MAX_EPISODES, GymTask
from neuroevo.evolve.evolution import Evolution
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph

Player = Callable[[GraphBatch, Sequence[int]], Played]

FIRST_EPISODES = 2
VECTOR_EPISODES = 2048  # in all; with fewer, a vector environment's step takes hardly less time
RELIABLE = 0.5, 0.8  # the share of the spread between nets' mean returns that should be more than luck
MIN_GENERATIONS = 50  # no more episodes are added than leave room for so many
VALIDATION_SHARE = 0.2  # of the steps
FIRST_HEAT = 0.1  # the share of the validation episodes after which a worse net drops out
SURE = 3  # standard errors by which the champion must pass the target, as it is the luckiest of many


class PolicyChampion:
    """The net with the best mean return on the validation episodes, which steer no breeding."""

    def __init__(self, player: Player, seeds: list[int]) -> None:
        self._player, self._seeds = player, seeds
        self.graph: Graph | None = None
        self.returns = np.full(len(seeds), -np.inf)
        self.generation = self.steps = 0

    def challenge(self, graph: Graph, generation: int) -> None:
        """It plays the episodes in heats, and drops out once it is behind by more than a standard error."""
        returns, total = np.empty(0), len(self._seeds)
        for end in sorted({min(max(math.ceil(share * total), 2), total) for share in (FIRST_HEAT, 1 / 3, 1)}):
            played = self._player(GraphBatch.of([graph]), self._seeds[len(returns) : end])
            returns, self.steps = np.append(returns, played.returns), self.steps + played.steps
            if not np.isfinite(returns).all():
                return
            if self.graph is not None:
                lead = returns - self.returns[:end]
                if lead.mean() + standard_error(lead) < 0 if end < total else lead.mean() <= 0:
                    return
        self.graph, self.returns, self.generation = graph, returns, generation

    def reaches(self, target: float) -> bool:
        return self.graph is not None and self.returns.mean() - SURE * standard_error(self.returns) >= target

    def state_dict(self) -> dict[str, Any]:
        graph = self.graph and self.graph.state_dict()
        return {"graph": graph, "returns": self.returns, "counts": [self.generation, self.steps]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.graph, self.returns = state["graph"] and Graph(**state["graph"]), state["returns"]
        self.generation, self.steps = state["counts"]


class PolicySearch:
    """It can stop after any generation. Each has episodes of its own, which all its members play."""

    def __init__(
        self,
        evolution: Evolution,
        player: Player,
        task: GymTask,
        *,
        generations: int | None,
        target: float,
        vectorised: bool,
    ) -> None:
        """`generations` is a second budget, and `target` is the return at which it stops sooner."""
        self.evolution, self._player, self._task, self._vectorised = evolution, player, task, vectorised
        self.budget, self._generations, self.target = task.budget(vectorised), generations or math.inf, target
        self.champion = PolicyChampion(
            player, episode_seeds(evolution.seed, "validation", task.validation_episodes)
        )
        self._training_steps, self._wanted, self._validated = 0, float(FIRST_EPISODES), list[int]()

    @property
    def steps(self) -> int:
        return self._training_steps + self.champion.steps

    @property
    def progress(self) -> float:
        """The share of the budget that is spent."""
        return min(max(self.steps / self.budget, self.evolution.generation / self._generations), 1)

    @property
    def solved(self) -> bool:
        return self.champion.reaches(self.target)

    def step(self) -> dict[str, Any]:
        """One generation, and its row of the history."""
        evolution, champion = self.evolution, self.champion
        graphs = evolution.ask().graphs
        least = -(-VECTOR_EPISODES // len(graphs)) if self._vectorised else 1
        episodes = self._task.episodes or min(max(round(self._wanted), least), MAX_EPISODES)
        played = self._player(
            graphs, episode_seeds(evolution.seed, "training", episodes, evolution.generation)
        )
        with np.errstate(invalid="ignore"):
            means = played.returns.mean(1)
        sound = np.isfinite(means)
        evolution.tell(np.where(sound, -means, np.nan))
        self._training_steps += played.steps
        self._adapt(played.returns[sound], played.steps / episodes)
        winner = int(np.where(sound, means, -np.inf).argmax())
        if sound.any() and (self.progress == 1 or champion.steps <= VALIDATION_SHARE * self.steps):
            self._validate(evolution.best.graph, graphs[winner], means[winner])
        row = {key: value for key, value in evolution.record().items() if not key.endswith("_loss")}
        row["step"] = row.pop("generation")
        return row | {
            "episodes": episodes,
            "environment_steps": self.steps,
            "best_return": float(means[sound].max()) if sound.any() else None,
            "median_return": float(np.median(means[sound])) if sound.any() else None,
            "champion_return": champion.graph and float(champion.returns.mean()),
        }

    def _validate(self, best: Graph, winner: Graph, promise: float) -> None:
        """The search's best net is the steadier guess, and a generation's winner the more recent."""
        for graph, bar in ((best, -np.inf), (winner.pruned(), self.champion.returns.mean())):
            mark = zlib.crc32(graph.vector.tobytes() + graph.activation.tobytes())
            if mark not in self._validated and promise >= bar and not self.solved:
                self._validated.append(mark)
                self.champion.challenge(graph, self.evolution.generation)

    def _adapt(self, returns: np.ndarray, steps_per_episode: float) -> None:
        """More episodes where luck decides the ranking, and fewer where it plays no part."""
        members, episodes = returns.shape
        if members < 2 or episodes < 2 or not (spread := returns.mean(1).var(ddof=1)):
            return
        luck = (returns - returns.mean(0)).var(1, ddof=1).mean() / episodes
        reliability = 1 - luck / spread
        factor = 1.25 if reliability < RELIABLE[0] else 0.8 if reliability > RELIABLE[1] else 1
        affordable = min(self.budget / MIN_GENERATIONS / steps_per_episode, MAX_EPISODES)
        self._wanted = max(min(self._wanted * factor, affordable), FIRST_EPISODES)

    def state_dict(self) -> dict[str, Any]:
        return {
            "evolution": self.evolution.state_dict(),
            "champion": self.champion.state_dict(),
            "own": [self._training_steps, self._wanted, self._validated],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.evolution.load_state_dict(state["evolution"])
        self.champion.load_state_dict(state["champion"])
        self._training_steps, self._wanted, self._validated = state["own"]


def standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1)) / math.sqrt(len(values))

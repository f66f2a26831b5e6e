"""Choosing the net that a search keeps, and deciding whether it has solved its task."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from neuroevo.control.budget import HEADROOM
from neuroevo.control.probe import episode_seeds
from neuroevo.control.rollouts import Played
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph

Player = Callable[[GraphBatch, Sequence[int]], Played]

HEATS = 0.1, 1 / 3  # shares of the validation episodes, after which a worse net drops out
CONFIRMING = 3  # times as many episodes as validation has
SURE = 2.5  # standard errors of a validation's mean by which the target must be passed


class PolicyChampion:
    """The net with the best mean return on the validation episodes, which steer no breeding."""

    def __init__(self, player: Player, seed: int, episodes: int, target: float, in_heats: bool) -> None:
        self._player, self._seed, self.target = player, seed, target
        self._seeds = episode_seeds(seed, "validation", episodes)
        self._heats = sorted({max(math.ceil(share * episodes), 2) for share in (*HEATS * in_heats, 1)})
        self.graph: Graph | None = None
        self.returns = np.full(episodes, -np.inf)
        self.generation, self.steps, self.solved = 0, 0, False

    def challenge(self, graphs: GraphBatch, generation: int, allowance: float = math.inf) -> None:
        """They play together. One drops out once it is behind the champion by more than a standard error.

        A new champion is confirmed only if that keeps this call within an `allowance` of steps.
        """
        step_limit = self.steps + allowance
        returns, steps = np.empty((len(graphs), 0)), np.zeros(len(graphs))
        for end in self._heats:
            played = self._play(graphs, self._seeds[returns.shape[1] : end])
            returns = np.hstack([returns, played.returns])
            steps += played.lengths.sum(1)
            left = np.flatnonzero([self._keeps_up(own) for own in returns])
            if not len(left):
                return
            graphs, returns, steps = graphs.take(left), returns[left], steps[left]
        best = int(returns.mean(1).argmax())
        # Where many nets reach the highest return there is, a later one may be the first to be confirmed.
        if returns[best].mean() >= self.returns.mean():
            self.graph, self.returns, self.generation = graphs[best], returns[best], generation
            # It is the luckiest of many, and may fail rarely, so more and other episodes must agree.
            more = episode_seeds(self._seed, "confirmation", CONFIRMING * len(self._seeds), generation)
            affordable = self.steps + HEADROOM * CONFIRMING * steps[best] <= step_limit
            if affordable and self._passes(self.returns):
                self.solved = self._passes(self._play(GraphBatch.of([self.graph]), more).returns[0])

    def _keeps_up(self, returns: np.ndarray) -> bool:
        if not (sound := bool(np.isfinite(returns).all())) or self.graph is None:
            return sound
        lead = returns - self.returns[: len(returns)]
        return bool(lead.mean() + standard_error(lead) >= 0)

    def _play(self, graphs: GraphBatch, seeds: list[int]) -> Played:
        played = self._player(graphs, seeds)
        self.steps += played.steps
        return played

    def _passes(self, returns: np.ndarray) -> bool:
        return bool(returns.mean() - SURE * returns.std(ddof=1) / math.sqrt(len(self._seeds)) >= self.target)

    def state_dict(self) -> dict[str, Any]:
        graph = self.graph and self.graph.state_dict()
        return {"graph": graph, "returns": self.returns, "own": [self.generation, self.steps, self.solved]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.graph, self.returns = state["graph"] and Graph(**state["graph"]), state["returns"]
        self.generation, self.steps, self.solved = state["own"]


def standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1)) / math.sqrt(len(values))

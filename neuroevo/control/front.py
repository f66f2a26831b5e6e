"""The front of return against size: pruned versions of the champion, and the returns that they get."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from neuroevo.control.champion import Player
from neuroevo.control.lineage import mean_returns
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import SparseNet
from neuroevo.optim.pareto import non_dominated

EPISODES = 10
SHRINK = 0.7  # each version has this share of the edges of the one before
MAX_VERSIONS = 12
ROUND_SHARE = 0.85  # the weights are fitted again whenever the edges have fallen to this share
ROWS = 2000  # the most observations on which they are fitted
RIDGE = 1e-4


class FrontPoint(NamedTuple):
    """A net, and its mean return on the episodes that all nets of the front played."""

    graph: Graph
    mean_return: float


class ReturnFront(NamedTuple):
    """The nets that beat all smaller ones, followed by the champion, and what it took to measure them."""

    points: list[FrontPoint]
    episodes: int
    steps: int


def return_front(champion: Graph, player: Player, seeds: list[int]) -> ReturnFront:
    """Prune the champion to several sizes, and let each version play the episode of each seed."""
    own = player(GraphBatch.of([champion]), seeds, noise=np.zeros(1))  # given a noise, even of 0, it records
    inputs = np.concatenate([episode.inputs[:-1] for episode in own.trajectories])
    points = [FrontPoint(champion, float(mean_returns(own)[0]))]
    steps = own.steps
    if np.isfinite(inputs).all() and (
        smaller := pruned_versions(champion, inputs[:: 1 + len(inputs) // ROWS])
    ):
        played = player(GraphBatch.of(smaller), seeds)
        steps += played.steps
        returns = mean_returns(played)
        kept = non_dominated(np.column_stack([[graph.macs for graph in smaller], -returns]))
        points = [FrontPoint(smaller[index], float(returns[index])) for index in kept] + points
    return ReturnFront([point for point in points if np.isfinite(point.mean_return)], len(seeds), steps)


def pruned_versions(graph: Graph, x: np.ndarray) -> list[Graph]:
    """Return ever smaller nets that imitate `graph` on the `[N, inputs]` inputs `x`.

    The edges that matter least go first, and least squares fits the remaining weights into each node to that
    node's earlier sums. A recurrent net is pruned by the size of its weights alone.
    """
    wanted = _node_values(graph, x)
    versions: list[Graph] = []
    current = graph
    goal = int(SHRINK * graph.macs)
    while goal > 0 and len(versions) < MAX_VERSIONS:
        count = max(int(ROUND_SHARE * len(current.weight)), goal)
        current = current.with_edges(np.sort(np.argsort(-_importance(current, x), kind="stable")[:count]))
        current = current.with_edges(current.live_edges)
        if not graph.recurrent:
            current = _refitted(current, graph, wanted, x)
        if len(current.weight) <= goal:
            versions.append(current.pruned())
            goal = int(SHRINK * len(current.weight))
    return versions


def _node_values(graph: Graph, x: np.ndarray) -> np.ndarray:
    """Return the `[N, nodes]` values of all nodes, beginning with the inputs."""
    values, _ = SparseNet(replace(graph, n_outputs=len(graph.bias))).step(x)
    return np.hstack([x, values]).astype(np.float64)


def _incoming(graph: Graph) -> list[tuple[int, np.ndarray]]:
    """Return each output and each other node that has edges into it, with the positions of those edges."""
    nodes = np.union1d(graph.target, graph.n_inputs + np.arange(graph.n_outputs))
    return [(node, np.flatnonzero(graph.target == node)) for node in nodes.tolist()]


def _covariance(sources: np.ndarray) -> np.ndarray:
    centred = sources - sources.mean(0)
    return centred.T @ centred / len(sources) + RIDGE * np.eye(sources.shape[1])


def _importance(graph: Graph, x: np.ndarray) -> np.ndarray:
    """Estimate the squared change in the outputs if an edge goes, and those beside it make up for it."""
    squares = np.square(graph.weight, dtype=np.float64)
    if graph.recurrent:
        return squares
    values = _node_values(graph, x)
    reach = np.bincount(graph.source, squares, values.shape[1])
    reach[graph.n_inputs : graph.n_inputs + graph.n_outputs] += 1
    for node, edges in _incoming(graph):
        squares[edges] *= reach[node] / np.diag(np.linalg.inv(_covariance(values[:, graph.source[edges]])))
    return squares


def _refitted(graph: Graph, original: Graph, wanted: np.ndarray, x: np.ndarray) -> Graph:
    """Fit the weights into each node to its sums in the `original`, whose nodes have the values `wanted`."""
    first_hidden = graph.n_inputs + graph.n_outputs
    for fits_hidden in (True, False):  # the outputs come last, so that they make up for the hidden nodes
        values = _node_values(graph, x)
        weight = graph.weight.copy()
        bias = graph.bias.copy()
        for node, edges in _incoming(graph):
            if (node >= first_hidden) == fits_hidden:
                own = original.target == node
                sums = (
                    wanted[:, original.source[own]] @ original.weight[own]
                    + original.bias[node - graph.n_inputs]
                )
                sources = values[:, graph.source[edges]]
                weight[edges] = np.linalg.solve(
                    _covariance(sources), sources.T @ (sums - sums.mean()) / len(x)
                )
                bias[node - graph.n_inputs] = sums.mean() - sources.mean(0) @ weight[edges]
        graph = replace(graph, weight=weight, bias=bias)
    return graph

"""Pruning sparse nets.

A net that is cut down from a large one, and retrained after each cut, beats a net that grew to the same size.
Once it is small, its choice of edges limits it more than its training does, so new edges get a chance too.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from neuroevo.nets.graph import Graph
from neuroevo.nets.topology import depths, stable_order, starts_of
from neuroevo.train.trainer import AdamW, Trainer

CUTS = 8  # the number of cuts on the way to each size
FINAL_SHARE = 0.4  # the share of the training steps that follows the last cut
STEADY_SHARE = 0.7  # between two cuts, the learning rate stays at its peak for this share of the steps
FULL_RATE_EDGES = 4_000  # a larger net gets a lower learning rate, by the square root of its size
# For `prune_and_grow`.
GROWTH = 0.3  # the new edges of each round, as a share of the net's edges
CUTTING_SHARE = 2 / 3  # the size falls over this share of the rounds, and then stays
SETTLING_SHARE = 0.25  # the share of the training steps that follows the last round


def strongest(graph: Graph, edges: int, trainer: Trainer | AdamW, rng: np.random.Generator) -> Graph:
    """Return the graph with at most `edges` edges: those whose removal would raise the loss most.

    The mean signal of a removed edge is added to its target's bias, so only its variation is lost. To second
    order, that costs weight ** 2 * the variance of the source * the mean squared gradient at the target.
    """
    squared_gradient, mean, variance = trainer.statistics(graph, rng)
    swing = graph.weight.astype(np.float64) ** 2 * variance[graph.source]
    # No gradient passes a step function, so ties go to the edge whose signal varies more.
    order = np.lexsort((-swing, -swing * squared_gradient[graph.target]))
    kept = np.sort(order[:edges])
    cut = order[edges:]
    mean_signal = graph.weight[cut] * mean[graph.source[cut]]
    shift = np.bincount(graph.target[cut] - graph.n_inputs, mean_signal, len(graph.bias))
    return replace(graph.with_edges(kept), bias=(graph.bias + shift).astype(np.float32)).pruned()


def can_halve(graph: Graph) -> bool:
    """Return whether each output could keep a few edges if the graph lost half of them."""
    return graph.macs >= 8 * graph.n_outputs


def prune(
    graph: Graph,
    edges: int,
    trainer: Trainer | AdamW,
    rng: np.random.Generator,
    retrained: Callable[[Graph], Graph],
) -> Graph:
    """Prune to at most `edges` edges, in CUTS cuts of equal ratio, calling `retrained` after each."""
    for size in _sizes(graph, edges, CUTS):
        graph = retrained(strongest(graph, size, trainer, rng))
    return graph


def prune_with_adamw(
    graph: Graph, edges: int, training: AdamW, steps: int, rng: np.random.Generator
) -> Graph:
    """Prune a graph that reads scaled inputs to at most `edges` edges, with about `steps` steps in all."""
    training = _for_size(training, edges)

    def retrained(graph: Graph) -> Graph:
        return training.trained(graph, math.ceil((1 - FINAL_SHARE) * steps / CUTS), rng, STEADY_SHARE)

    pruned = prune(graph, edges, training, rng, retrained)
    return training.trained(pruned, math.ceil(FINAL_SHARE * steps), rng, 0)


def prune_and_grow(
    graph: Graph, edges: int, training: AdamW, steps: int, rounds: int, rng: np.random.Generator
) -> Graph:
    """Do what `prune_with_adamw` does, but in each of `rounds` rounds let new edges compete with the old.

    This is sparse evolutionary training (Mocanu et al., 2018), with new edges only between neighbours.
    """
    training = _for_size(training, edges)
    cuts = math.ceil(CUTTING_SHARE * rounds)
    round_steps = math.ceil((1 - SETTLING_SHARE) * steps / rounds)
    for size in _sizes(graph, edges, cuts) + [edges] * (rounds - cuts):
        graph = grown(strongest(graph, size, training, rng), int(GROWTH * size), rng)
        graph = training.trained(graph, round_steps, rng, STEADY_SHARE)
    return training.trained(strongest(graph, edges, training, rng), math.ceil(SETTLING_SHARE * steps), rng, 0)


def grown(graph: Graph, count: int, rng: np.random.Generator) -> Graph:
    """Return the graph with up to `count` new edges of weight 0, which leave its outputs as they were.

    A node gets a source of another node with which it shares a source. In a net that was a CNN, that source
    lies in the layer before and nearby in the image.
    """
    source = graph.source
    target = graph.target
    n_nodes = graph.n_inputs + len(graph.bias)
    drawn = rng.integers(len(source), size=3 * count)  # many will give an edge that exists
    neighbours = target[_edge_at(source, source[drawn], rng)]
    new_source = source[_edge_at(target, neighbours, rng)]
    new_target = target[drawn]
    depth = depths(source, target, n_nodes)
    pairs = (new_source * n_nodes + new_target)[depth[new_source] < depth[new_target]]  # so no cycle forms
    pairs = rng.permutation(np.setdiff1d(pairs, source * n_nodes + target))[:count]
    return replace(
        graph,
        source=np.r_[source, pairs // n_nodes],
        target=np.r_[target, pairs % n_nodes],
        weight=np.r_[graph.weight, np.zeros(len(pairs), np.float32)],
        delayed=np.r_[graph.delayed, np.zeros(len(pairs), bool)],
    )


def _edge_at(ends: np.ndarray, nodes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw for each of the `nodes` one of the edges that have it as their entry in `ends`, `[edges]`."""
    starts = starts_of(np.bincount(ends))
    return stable_order(ends)[rng.integers(starts[nodes], starts[nodes + 1])]


def _sizes(graph: Graph, edges: int, cuts: int) -> list[int]:
    """Return the size after each of `cuts` cuts of equal ratio, which end at `edges`."""
    return [*np.geomspace(graph.macs, edges, cuts + 1)[1:-1].astype(int).tolist(), edges]


def _for_size(training: AdamW, edges: int) -> AdamW:
    share = min(1, math.sqrt(FULL_RATE_EDGES / edges))
    return replace(training, learning_rate=share * training.learning_rate)

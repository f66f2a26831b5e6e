"""Pruning sparse nets.

A net that is cut down from a large one, and retrained after each cut, beats a net that grew to the same size.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from neuroevo.nets.graph import Graph
from neuroevo.train.trainer import AdamW, Trainer

CUTS = 8  # the number of cuts on the way to each size
FINAL_SHARE = 0.4  # the share of the training steps that follows the last cut
STEADY_SHARE = 0.7  # between two cuts, the learning rate stays at its peak for this share of the steps
FULL_RATE_EDGES = 4_000  # a larger net gets a lower learning rate, by the square root of its size

Factors = Callable[[Graph], np.ndarray | float]  # returns a factor on the importance of each edge


def strongest(
    graph: Graph,
    edges: int,
    trainer: Trainer | AdamW,
    rng: np.random.Generator,
    factors: Factors | None = None,
) -> Graph:
    """Return the graph with at most `edges` edges: those whose removal would raise the loss most.

    The mean signal of a removed edge is added to its target's bias, so only its variation is lost. To second
    order, that costs weight ** 2 * the variance of the source * the mean squared gradient at the target.
    """
    squared_gradient, mean, variance = trainer.statistics(graph, rng)
    swing = graph.weight.astype(np.float64) ** 2 * variance[graph.source] * (factors(graph) if factors else 1)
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
    factors: Factors | None = None,
    cuts: int = CUTS,
) -> Graph:
    """Prune to at most `edges` edges, in `cuts` cuts of equal ratio, calling `retrained` after each."""
    for size in [*np.geomspace(graph.macs, edges, cuts + 1)[1:-1].astype(int).tolist(), edges]:
        graph = retrained(strongest(graph, size, trainer, rng, factors))
    return graph


def prune_with_adamw(
    graph: Graph,
    edges: int,
    training: AdamW,
    steps: int,
    rng: np.random.Generator,
    factors: Factors | None = None,
    cuts: int = CUTS,
) -> Graph:
    """Prune a graph that reads scaled inputs to at most `edges` edges, with about `steps` steps in all."""
    share = min(1, math.sqrt(FULL_RATE_EDGES / edges))
    training = replace(training, learning_rate=share * training.learning_rate)

    def retrained(graph: Graph) -> Graph:
        return training.trained(graph, math.ceil((1 - FINAL_SHARE) * steps / cuts), rng, STEADY_SHARE)

    pruned = prune(graph, edges, training, rng, retrained, factors, cuts)
    return training.trained(pruned, math.ceil(FINAL_SHARE * steps), rng, 0)

"""Pruning. A net that is cut down from a large one, and retrained after each cut, beats one that grew."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from neuroevo.nets.graph import Graph
from neuroevo.train.trainer import AdamW, Trainer

CUTS = 8  # on the way to each size
RESTING = 0.4  # the share of the steps that follows the last cut
FULL_RATE_EDGES = 4_000  # a larger net gets a lower rate, by the square root of its size

Factors = Callable[[Graph], np.ndarray | float]  # on the importance of each edge


def strongest(
    graph: Graph,
    edges: int,
    trainer: Trainer | AdamW,
    rng: np.random.Generator,
    factors: Factors | None = None,
) -> Graph:
    """With at most `edges` edges: those whose loss would be felt most.

    A cut edge leaves its mean in its target's bias, so only its variation is lost. To second order that
    costs weight squared x the source's variance x the mean squared gradient at the target.
    """
    felt, mean, variance = trainer.statistics(graph, rng)
    swing = graph.weight.astype(np.float64) ** 2 * variance[graph.source] * (factors(graph) if factors else 1)
    # Behind a step no gradient is felt, so ties go to the larger swing.
    order, mean = np.lexsort((-swing, -swing * felt[graph.target])), mean[graph.source]
    kept, cut = np.sort(order[:edges]), order[edges:]
    left = np.bincount(graph.target[cut] - graph.n_inputs, graph.weight[cut] * mean[cut], len(graph.bias))
    return replace(graph.with_edges(kept), bias=(graph.bias + left).astype(np.float32)).pruned()


def can_halve(graph: Graph) -> bool:
    """Whether each output could keep a few edges."""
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
    """Down to at most `edges`, in cuts of equal ratio."""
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
    """With about `steps` gradient steps in all. The graph reads scaled inputs."""
    share = min(1, math.sqrt(FULL_RATE_EDGES / edges))
    training = replace(training, learning_rate=share * training.learning_rate)

    def retrained(graph: Graph, steps: float = (1 - RESTING) * steps / cuts, steady: float = 0.7) -> Graph:
        return training.trained(graph, math.ceil(steps), rng, steady)

    return retrained(prune(graph, edges, training, rng, retrained, factors, cuts), RESTING * steps, 0)

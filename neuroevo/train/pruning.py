"""Pruning. A net that is cut down from a large one, and retrained after each cut, beats one that grew."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import PopulationNet
from neuroevo.train.trainer import AdamW, Trainer

CUTS = 8  # on the way to each size
PROBE_ROWS = 1024
RESTING = 0.4  # the share of the steps that follows the last cut
FULL_RATE_EDGES = 4_000  # a larger net gets a lower rate, by the square root of its size


@torch.no_grad()
def strongest(graph: Graph, edges: int, trainer: Trainer, rng: np.random.Generator) -> Graph:
    """With at most `edges` edges: those whose loss would be felt most.

    A cut edge leaves its mean in its target's bias, so only its variation is lost. To second order that
    costs weight squared x the source's variance x the mean squared gradient at the target.
    """
    net, (x, y) = PopulationNet([graph], trainer.sampler.device), trainer.sampler.draw(PROBE_ROWS, rng)
    schedule, (values, delta) = net.schedule, trainer.backpropagated(net, x, y)
    trainer.counter.count += len(x)
    felt = delta.square_().mean(1).cpu().numpy()
    variance, mean = (
        moment.cpu().numpy()[schedule.row_of[graph.source]]
        for moment in torch.var_mean(values, dim=1, correction=0)
    )
    swing = graph.weight.astype(np.float64) ** 2 * variance
    # Behind a step no gradient is felt, so ties go to the larger swing.
    order = np.lexsort((-swing, -swing * felt[schedule.row_of[graph.target] - schedule.first_node]))
    kept, cut = np.sort(order[:edges]), order[edges:]
    left = np.bincount(graph.target[cut] - graph.n_inputs, graph.weight[cut] * mean[cut], len(graph.bias))
    return replace(graph.with_edges(kept), bias=(graph.bias + left).astype(np.float32)).pruned()


def can_halve(graph: Graph) -> bool:
    """Whether each output could keep a few edges."""
    return graph.macs >= 8 * graph.n_outputs


def prune(
    graph: Graph, edges: int, trainer: Trainer, rng: np.random.Generator, retrained: Callable[[Graph], Graph]
) -> Graph:
    """Down to at most `edges`, in cuts of equal ratio."""
    for size in [*np.geomspace(graph.macs, edges, CUTS + 1)[1:-1].astype(int).tolist(), edges]:
        graph = retrained(strongest(graph, size, trainer, rng))
    return graph


def prune_with_adamw(
    graph: Graph, edges: int, training: AdamW, steps: int, rng: np.random.Generator
) -> Graph:
    """With about `steps` gradient steps in all. The graph reads scaled inputs."""
    share = min(1, math.sqrt(FULL_RATE_EDGES / edges))
    training = replace(training, learning_rate=share * training.learning_rate)

    def retrained(graph: Graph, steps: float = (1 - RESTING) * steps / CUTS, steady: float = 0.7) -> Graph:
        training.fit(
            net := PopulationNet([graph], training.trainer.sampler.device), math.ceil(steps), rng, steady
        )
        return net.graphs[0]

    return retrained(prune(graph, edges, training.trainer, rng, retrained), RESTING * steps, 0)

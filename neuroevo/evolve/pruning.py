"""Smaller descendants of a champion.

A net that is cut down from a large one, and mended after each cut, beats one that grew to the same size.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from neuroevo.evolve.components import Tuner
from neuroevo.evolve.evaluator import RowEvaluator
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import PopulationNet

CUTS = 8  # to each halving
MENDING = 0.8  # the tuner works as it does this far into a search
PROBE_ROWS = 1024


@torch.no_grad()
def strongest(graph: Graph, edges: int, evaluator: RowEvaluator, rng: np.random.Generator) -> Graph:
    """With at most `edges` edges: those whose loss would be felt most.

    A cut edge leaves its mean in its target's bias, so only its variation is lost. To second order that
    costs weight squared x the source's variance x the mean squared gradient at the target.
    """
    net, (x, y) = PopulationNet([graph], evaluator.device), evaluator.lesson(PROBE_ROWS, rng)
    schedule, numbers = net.schedule, net.numbers.detach()
    values, sums = schedule.trace(numbers, x)
    with torch.enable_grad():
        outputs = values[schedule.outputs].requires_grad_()
        (upstream,) = torch.autograd.grad(
            evaluator.goal.objective.surrogate(outputs.T[None], y).sum(), outputs
        )
    evaluator.evaluations += len(x)
    felt = schedule.deltas(numbers, values, sums, upstream).square_().mean(1).cpu().numpy()
    variance, mean = (
        moment.cpu().numpy()[schedule.row_of[graph.source]]
        for moment in torch.var_mean(values, dim=1, correction=0)
    )
    swing = graph.weight.astype(np.float64) ** 2 * variance
    # Behind a step no gradient is felt, so ties go to the larger swing.
    order = np.lexsort((-swing, -swing * felt[schedule.row_of[graph.target] - schedule.first_node]))
    kept, cut = np.sort(order[:edges]), order[edges:]
    left = np.bincount(graph.target[cut] - graph.n_inputs, graph.weight[cut] * mean[cut], len(graph.bias))
    return replace(
        graph,
        source=graph.source[kept],
        target=graph.target[kept],
        weight=graph.weight[kept],
        bias=(graph.bias + left).astype(np.float32),
    ).pruned()


def can_halve(graph: Graph) -> bool:
    """Whether each output could keep a few edges."""
    return graph.macs >= 8 * graph.n_outputs


def cut_sizes(first: int, last: int) -> list[int]:
    return [*np.geomspace(first, last, CUTS + 1)[1:-1].astype(int).tolist(), last]


def halvings(
    graph: Graph, count: int, tuner: Tuner, evaluator: RowEvaluator, rng: np.random.Generator
) -> Iterator[Graph]:
    """Up to `count` nets, each half the size of the one before."""
    for _ in range(count):
        if not can_halve(graph):
            return
        for edges in cut_sizes(graph.macs, graph.macs // 2):
            cut = GraphBatch.of([strongest(graph, edges, evaluator, rng)])
            graph = tuner.tune(cut, np.ones(1, dtype=bool), evaluator, MENDING, rng).graphs[0]
        yield graph

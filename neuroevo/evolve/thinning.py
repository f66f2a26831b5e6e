"""Smaller descendants of a champion.

A net that is cut down from a large one, and mended after each cut, beats one that grew to the same size.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from neuroevo.evolve.arena import Arena
from neuroevo.evolve.roles import Tuner
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph

CUTS = 8  # to each halving
MENDING = 0.8  # the tuner works as it does this far into a search


def strongest(graph: Graph, edges: int) -> Graph:
    """With at most `edges` edges: the largest from inputs and from hidden nodes, to each and to outputs.

    One bar for all four kinds could empty a kind whose weights are small. So a squared weight is measured
    against the sum of those of its kind that are at least as large (LAMP; Lee and others, 2021).
    """
    kind = 2 * (graph.source >= graph.n_inputs) + (graph.target < graph.n_inputs + graph.n_outputs)
    order = np.argsort(-np.abs(graph.weight), kind="stable")
    squares = graph.weight[order].astype(np.float64) ** 2
    totals = np.cumsum(squares * (kind[order] == np.arange(4)[:, None]), axis=1)
    shares = squares / np.maximum(totals[kind[order], np.arange(len(order))], 1e-300)
    kept = np.sort(order[np.argsort(-shares, kind="stable")[:edges]])
    return replace(
        graph, source=graph.source[kept], target=graph.target[kept], weight=graph.weight[kept]
    ).pruned()


def halvings(
    graph: Graph, count: int, tuner: Tuner, arena: Arena, rng: np.random.Generator
) -> Iterator[Graph]:
    """Up to `count` nets, each half the size of the one before, while each output can keep a few edges."""
    for _ in range(count):
        if graph.macs < 8 * graph.n_outputs:
            return
        for edges in np.geomspace(graph.macs, graph.macs / 2, CUTS + 1)[1:]:
            cut = GraphBatch.of([strongest(graph, int(edges))])
            graph = tuner.tune(cut, np.ones(1, dtype=bool), arena, MENDING, rng).graphs[0]
        yield graph

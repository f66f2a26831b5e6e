"""What the ONNX export starts from: the networks that a stage adds, merged and sorted into layers."""

from dataclasses import dataclass

import numpy as np

from neuroevo.cascade.group import ModelGroup
from neuroevo.nets.activations import IDENTITY
from neuroevo.nets.graph import Graph
from neuroevo.nets.topology import depths, starts_of


@dataclass(frozen=True)
class Layers:
    """Values are numbered in the order of execution: the inputs that are read, then the nodes.

    A layer reads only earlier ones, and its nodes are sorted by activation. The last layer is
    every member's outputs, end to end. Edges are sorted by target, then by source.
    """

    n_inputs: int
    reads: np.ndarray  # [inputs read]: their positions in the input
    starts: np.ndarray  # [layers + 1]: each layer's first value
    source: np.ndarray  # [edges]
    target: np.ndarray
    weight: np.ndarray
    bias: np.ndarray  # [nodes]
    activation: np.ndarray


def layers_of(group: ModelGroup) -> Layers:
    """Of the graphs in `group`."""
    graph = _merged([member.model.pruned() for member in group.members if member.is_graph])
    n_inputs, reads = graph.n_inputs, graph.inputs_read
    # As if an input fed every node, so one without sources joins the first layer, and its readers do not.
    nodes = n_inputs + np.arange(len(graph.bias))
    depth = depths(np.r_[graph.source, 0 * nodes], np.r_[graph.target, nodes], nodes[-1] + 1)[n_inputs:]
    depth[: graph.n_outputs] = depth[graph.n_outputs :].max(initial=0) + 1
    # With equal numbers of edges side by side, a processor foresees where C's loop over them ends.
    degree = np.bincount(graph.target - n_inputs, minlength=len(depth))
    degree[: graph.n_outputs] = 0  # the outputs keep their order
    order = np.lexsort((degree, graph.activation, depth))
    number = np.zeros(n_inputs + len(order), dtype=np.int64)
    number[np.concatenate([reads, n_inputs + order])] = np.arange(len(reads) + len(order))
    source, target = number[graph.source], number[graph.target]
    edges = np.lexsort((source, target))
    return Layers(
        n_inputs=n_inputs,
        reads=reads,
        starts=len(reads) + starts_of(np.unique(depth, return_counts=True)[1]),
        source=source[edges],
        target=target[edges],
        weight=graph.weight[edges],
        bias=graph.bias[order],
        activation=graph.activation[order],
    )


def _merged(graphs: list[Graph]) -> Graph:
    """One graph with the outputs of all, none of which feeds another node."""
    n_inputs, n_outputs = graphs[0].n_inputs, graphs[0].n_outputs
    total = len(graphs) * n_outputs
    bias, activation = [np.zeros(total, np.float32)], [np.full(total, IDENTITY, np.uint8)]
    source, target, weight = [], [], []
    for member, graph in enumerate(graphs):
        outputs = n_inputs + member * n_outputs + np.arange(n_outputs)
        # An output that feeds a node becomes a hidden node, and the real output copies it.
        feeds = np.isin(n_inputs + np.arange(n_outputs), graph.source)
        hidden = np.concatenate([feeds, np.ones(graph.n_hidden, bool)])
        nodes = n_inputs + sum(map(len, bias)) + np.cumsum(hidden) - 1
        nodes[~hidden] = outputs[~feeds]
        number = np.concatenate([np.arange(n_inputs), nodes])
        source += [number[graph.source], nodes[:n_outputs][feeds]]
        target += [number[graph.target], outputs[feeds]]
        weight += [graph.weight, np.ones(feeds.sum(), np.float32)]
        bias[0][outputs[~feeds] - n_inputs] = graph.bias[~hidden]
        bias.append(graph.bias[hidden])
        activation.append(graph.activation[hidden])
    return Graph(n_inputs, total, *map(np.concatenate, (source, target, weight, bias, activation)))

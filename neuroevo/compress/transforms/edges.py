"""Unstructured pruning: turning a perceptron into a sparse graph, in the way that evolved nets are pruned."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from neuroevo.cascade.models.dense import DenseNetwork
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.plan import Transform
from neuroevo.nets.graph import Graph
from neuroevo.runtimes.sparse import graph_of_layers
from neuroevo.train.pruning import prune_with_adamw
from neuroevo.train.trainer import AdamW


@dataclass(frozen=True)
class PruneEdges(Transform):
    """Prunes a perceptron or a graph to at most `edges` edges, with about `steps` steps of AdamW on the way.

    The result is a graph that reads scaled inputs, so `FoldScaling` must follow.
    """

    edges: int
    steps: int
    batch_size: int
    learning_rate: float
    weight_decay: float

    def apply(self, model: DenseNetwork | Graph, job: CompressionJob, rng: np.random.Generator) -> Graph:
        assert job.trainer is not None
        training = AdamW(job.trainer, self.learning_rate, self.weight_decay, self.batch_size)
        with job.progress.phase("Pruning", 1) as advance:
            graph = model if isinstance(model, Graph) else as_graph(model)
            graph = prune_with_adamw(graph, self.edges, training, self.steps, rng)
            advance(f"{graph.macs:,} edges")
        return graph


@torch.no_grad()
def as_graph(perceptron: DenseNetwork) -> Graph:
    """Return the graph of a perceptron's layers, without its input scaling."""
    linear = [layer for layer in perceptron.layers if isinstance(layer, nn.Linear)]
    layers = [torch.cat([layer.bias[None], layer.weight.T]).cpu() for layer in linear]
    return graph_of_layers(layers, ["relu"] * (len(layers) - 1), linear[-1].out_features)

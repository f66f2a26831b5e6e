"""The runtime of the sparse nets: neuroevo's own compiled kernels, which make no PyTorch calls.

A small dense network can run there too, once it is converted to a `Graph`. Between two activation functions
a network is an affine map, whatever operators it is written with. So the weights of each such layer can be
read off by passing every unit vector through it.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from neuroevo.core.failures import tolerating_errors
from neuroevo.data.inputs import subsample
from neuroevo.data.log import collated
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import PopulationNet
from neuroevo.runtimes.runtime import Compilation, NotApplicable, Runtime, Samples

MAX_MACS = 200_000  # above this, PyTorch's dense matrix products are faster than the kernels
MAX_PROBE_VALUES = 2**22  # in the matrix of unit vectors for one layer
CHECKED_ROWS = 256
ACTIVATIONS = ("relu", "tanh", "sigmoid", "abs")
SOFTMAXES = ("_softmax", "_log_softmax")
TOLERANCE = 1e-3  # the graph's mean error, as a share of the standard deviation of the scores


class SparseRuntime(Runtime):
    """The numba kernels on a CPU, and the Triton kernels on a GPU."""

    name = "neuroevo"
    fuses_stages = True

    def compile(self, model: Any, samples: Samples) -> Compilation:
        if isinstance(model, Graph):
            return Compilation([model])
        rows = collated(samples.x[subsample(len(samples.x), CHECKED_ROWS)])
        graph = unrolled(model, rows, samples.n_outputs, samples.spec is None)
        if graph is None:
            raise NotApplicable
        return Compilation([graph])


class _LayerFinished(Exception):
    """Ends a forward pass once the probed layer has run."""


class _ActivationRecorder(TorchDispatchMode):
    """Records the name and the input of each activation function that a forward pass calls.

    To probe one layer, the activation numbered `replaced` returns `values`, and the next one ends the pass.
    """

    def __init__(self, replaced: int | None = None, values: Tensor | None = None) -> None:
        super().__init__()
        self.replaced = replaced
        self.values = values
        self.names: list[str] = []
        self.inputs: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.removesuffix("_")
        if name not in (*ACTIVATIONS, *SOFTMAXES):
            return func(*args, **kwargs or {})
        self.names.append(name)
        self.inputs.append(args[0].clone())
        if self.replaced is not None and len(self.inputs) > self.replaced + 1:
            raise _LayerFinished
        if self.values is not None and len(self.inputs) - 1 == self.replaced:
            return args[0].copy_(self.values.view(args[0].shape))
        return func(*args, **kwargs or {})


@torch.no_grad()
def unrolled(
    model: Callable[[Tensor], Tensor], x: Tensor, n_outputs: int, of_classes: bool = True
) -> Graph | None:
    """Convert a small network that is a plain sequence of layers to a graph.

    Args:
        model: a function from `[N, ...]` inputs to `[N, classes]` scores.
        x: the rows on which the graph must give the model's scores.
        n_outputs: the graph's outputs. An extra one stands for "don't know", and never wins.
        of_classes: whether the answer is the top class. Otherwise every score must be kept as it is, and an
            extra output is a predicted error, which is always the same.

    Returns:
        The graph, or None if the model is too large or is not such a sequence.
    """
    with tolerating_errors():  # the user's code may raise anything
        with _ActivationRecorder() as recorder:
            scores = model(x)
        names = recorder.names
        # A final softmax or sigmoid is no layer of the graph, because reading the scores undoes it.
        is_last_output = bool(names) and recorder.inputs[-1].shape[1:].numel() in (1, scores.shape[1])
        if is_last_output and names[-1] in (*SOFTMAXES, "sigmoid"):
            names = names[:-1]
        sizes = [values[0].numel() for values in (x, *recorder.inputs[: len(names)])]
        if max(sizes) ** 2 > MAX_PROBE_VALUES:
            return None
        layers = [_probed_layer(model, x, number, size) for number, size in enumerate(sizes)]
        graph = graph_of_layers(layers, names, n_outputs, of_classes)
        error = PopulationNet([graph], x.device)(x)[0, :, : scores.shape[1]] - scores
        # Adding a constant to all the scores of a row changes neither its answer nor its margin.
        error, scores = (values - values.mean(1, True) * of_classes for values in (error, scores))
        if error.abs().mean() <= TOLERANCE * scores.std():
            return graph if graph.macs <= MAX_MACS else None
    return None


def _probed_layer(model: Callable[[Tensor], Tensor], x: Tensor, number: int, size: int) -> Tensor:
    """Return `[1 + size, outputs]` for the layer with `size` inputs: its biases, and then its weights."""
    origin = x.new_zeros(size)
    step = x.new_ones(size)
    if number == 0:
        # Step from the mean by about one standard deviation, or a large offset would drown the step.
        origin = x.flatten(1).mean(0)
        spread = x.flatten(1).std(0)
        step = torch.exp2(torch.where(spread > 0, spread, 1).log2().round())
    values = origin + torch.cat([step.new_zeros(1, size), step.diag()])
    rows = x[:1].expand(size + 1, *x.shape[1:]).contiguous() if number else values.view(-1, *x.shape[1:])
    with suppress(_LayerFinished), _ActivationRecorder(number - 1, values if number else None) as recorder:
        recorder.inputs.append(model(rows))
    sums = recorder.inputs[number].reshape(size + 1, -1).double()
    weights = (sums[1:] - sums[0]) / step[:, None]
    biases = sums[0] - origin.double() @ weights
    return torch.cat([biases[None], weights]).cpu()


def graph_of_layers(
    layers: list[Tensor], activations: list[str], n_outputs: int, of_classes: bool = True
) -> Graph:
    """Build the graph of a perceptron. A weight of zero gets no edge.

    Args:
        layers: for each layer, `[1 + inputs, outputs]` on the CPU: its biases, and then its weights.
        activations: the activation function after each layer but the last.
        n_outputs, of_classes: as in `unrolled`.
    """
    if of_classes and layers[-1].shape[1] == 1:  # one logit becomes the scores of two classes
        layers[-1] = layers[-1] * torch.tensor([-0.5, 0.5])
    sizes = [len(layer) - 1 for layer in layers]
    # A graph numbers its inputs first, then its outputs, and then its hidden nodes.
    hidden_starts = sizes[0] + n_outputs + np.cumsum([0, *sizes[1:]])[:-1]
    edges = []
    for layer, start, end in zip(layers, [0, *hidden_starts], [*hidden_starts, sizes[0]], strict=True):
        weights = layer[1:].numpy()
        source, target = weights.nonzero()
        edges.append((start + source, end + target, weights[source, target]))
    never_wins = np.full(n_outputs - layers[-1].shape[1], -math.sqrt(np.finfo(np.float32).max) * of_classes)
    bias = np.concatenate([layers[-1][0], never_wins, *(layer[0] for layer in layers[:-1])])
    names = np.repeat(activations, sizes[1:]).tolist()
    source, target, weight = map(np.concatenate, zip(*edges, strict=True))
    return Graph.from_edges(sizes[0], n_outputs, source, target, weight, names, bias)

"""A small network as a `Graph`, which compiled code runs without any of PyTorch's calls.

Between two activations a layer is affine, whatever operators make it. So its weights can be read off by
handing it each unit vector in turn.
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
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import PopulationNet

MAX_MACS, MAX_VALUES = 200_000, 2**22  # above these PyTorch's dense products win; of one probe
ACTIVATIONS = ("relu", "tanh", "sigmoid", "abs")
ENDINGS = ("_softmax", "_log_softmax")
TOLERANCE = 1e-3  # of the scores' spread


class _Stop(Exception):
    pass


class _Layers(TorchDispatchMode):
    """It notes what each activation takes. The one numbered `replaced` gives `values`, and the next stops."""

    def __init__(self, replaced: int | None = None, values: Tensor | None = None) -> None:
        super().__init__()
        self.replaced, self.values = replaced, values
        self.names: list[str] = []
        self.sums: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.removesuffix("_")
        if name not in (*ACTIVATIONS, *ENDINGS):
            return func(*args, **kwargs or {})
        self.names.append(name)
        self.sums.append(args[0].clone())
        if self.replaced is not None and len(self.sums) > self.replaced + 1:
            raise _Stop
        if self.values is not None and len(self.sums) - 1 == self.replaced:
            return args[0].copy_(self.values.view(args[0].shape))
        return func(*args, **kwargs or {})


@torch.no_grad()
def unrolled(model: Callable[[Tensor], Tensor], x: Tensor, n_outputs: int) -> Graph | None:
    """None unless it is a chain of layers that gives the model's scores on the rows `x`.

    Any outputs past the model's stand for "don't know", which the copy never says.
    """
    with tolerating_errors():  # the user's code may raise anything
        with _Layers() as seen:
            scores = model(x)
        # A closing softmax, or sigmoid, is undone when the scores are read.
        ends = bool(seen.sums) and seen.sums[-1].shape[1:].numel() in (1, scores.shape[1])
        ends = ends and seen.names[-1] in (*ENDINGS, "sigmoid")
        names = seen.names[: len(seen.names) - ends]
        sizes = [one[0].numel() for one in (x, *seen.sums[: len(names)])]
        if max(sizes) ** 2 > MAX_VALUES:
            return None
        layers = [_affine(model, x, number, size) for number, size in enumerate(sizes)]
        graph = _graph(layers, names, n_outputs)
        found = PopulationNet([graph], x.device)(x)[0, :, : scores.shape[1]]
        error, centred = found - scores, scores - scores.mean(1, True)
        if (error - error.mean(1, True)).abs().mean() <= TOLERANCE * centred.std():
            return graph if graph.macs <= MAX_MACS else None
    return None


def _affine(model: Callable[[Tensor], Tensor], x: Tensor, number: int, size: int) -> Tensor:
    """`[1 + size, outputs]`: the biases of that layer, and then its weights."""
    # The inputs move from their mean by their spread, or an offset would swamp the step.
    origin, step = x.new_zeros(size), x.new_ones(size)
    if not number:
        origin, step = x.flatten(1).mean(0), x.flatten(1).std(0)
        step = torch.exp2(torch.where(step > 0, step, 1).log2().round())
    values = origin + torch.cat([step.new_zeros(1, size), step.diag()])
    rows = x[:1].expand(size + 1, *x.shape[1:]).contiguous() if number else values.view(-1, *x.shape[1:])
    with suppress(_Stop), _Layers(number - 1, values if number else None) as seen:
        seen.sums.append(model(rows))
    sums = seen.sums[number].reshape(size + 1, -1).double()
    weights = (sums[1:] - sums[0]) / step[:, None]
    return torch.cat([(sums[0] - origin.double() @ weights)[None], weights]).cpu()


def _graph(layers: list[Tensor], activations: list[str], n_outputs: int) -> Graph:
    if layers[-1].shape[1] == 1:
        layers[-1] = layers[-1] * torch.tensor([-0.5, 0.5])
    sizes, width = [len(layer) - 1 for layer in layers], layers[-1].shape[1]
    hidden = sizes[0] + n_outputs + np.cumsum([0, *sizes[1:]])[:-1]
    edges = []
    for layer, start, end in zip(layers, [0, *hidden], [*hidden, sizes[0]], strict=True):
        source, target = layer[1:].numpy().nonzero()
        edges.append((start + source, end + target, layer[1:].numpy()[source, target]))
    never = np.full(n_outputs - width, -math.sqrt(np.finfo(np.float32).max))
    bias = np.concatenate([layers[-1][0], never, *(layer[0] for layer in layers[:-1])])
    names = np.repeat(activations, sizes[1:]).tolist()
    source, target, weight = map(np.concatenate, zip(*edges, strict=True))
    return Graph.from_edges(sizes[0], n_outputs, source, target, weight, names, bias)

"""Early exits. A model is cut where a single tensor holds all that it has computed, and a small head answers
from that tensor. For the rows that the head defers, the next part goes on from it."""

from collections.abc import Iterable, Mapping
from copy import copy
from typing import NamedTuple

import numpy as np
import torch
from onnx import NodeProto, TensorProto, ValueInfoProto, helper
from torch import Tensor, nn

from neuroevo.core.batches import Batch
from neuroevo.runtimes.chains import link
from neuroevo.runtimes.onnx.cost import PRODUCTS, stage_model
from neuroevo.runtimes.onnx.graph import OnnxGraph, Shapes, reads
from neuroevo.runtimes.onnx.model import STATE, OnnxModel
from neuroevo.train.distillation import distil

SHARES = (0.33, 0.5, 0.67, 0.83)  # of the model's time, after which an exit is offered
NEAR = 0.09
UNITS, EPOCHS, BATCH_SIZE, RATE = 128, 12, 128, 0.003  # of a head


class Cut(NamedTuple):
    tensor: str
    channels_first: bool  # as after a convolution; else the last axis holds the features


def cuts_of(graph: OnnxGraph, seconds: Mapping[str, float]) -> list[Cut]:
    """What the inputs alone decide, such as an attention mask, is cheap, and each part makes it again."""
    nodes = graph.needed_for([graph.output])
    last_read = {name: place for place, node in enumerate(nodes) for name in reads(node)}
    total, spent = sum(seconds[node.output[0]] for node in nodes), 0.0
    deep, live, product = set[str](), set[str](), NodeProto()
    found: dict[str, tuple[float, Cut]] = {}  # the last cut after each product
    for place, node in enumerate(nodes):
        spent += seconds[node.output[0]]
        product = node if node.op_type in PRODUCTS else product
        if node is product or not deep.isdisjoint(reads(node)):
            deep.update(node.output)
            live = {name for name in (*live, *node.output) if last_read.get(name, -1) > place}
            if live == {node.output[0]} and node.op_type != "DequantizeLinear":
                found[product.output[0]] = spent / total, Cut(node.output[0], product.op_type == "Conv")
    nearest = (min(found.values(), key=lambda one: abs(one[0] - share), default=None) for share in SHARES)
    pairs = zip(SHARES, nearest, strict=True)
    return list(dict.fromkeys(one[1] for share, one in pairs if one and abs(one[0] - share) < NEAR))


class Exits:
    """Call `fit`, and then `models`. `padding` names the input that holds tokens, and the one that pads."""

    def __init__(
        self,
        graph: OnnxGraph,
        cuts: list[Cut],
        shapes: list[Shapes],
        ragged: bool,
        padding: tuple[str, int] | None,
    ) -> None:
        """`shapes` are those of batches that differ in their rows and, if they can, in their length."""
        self.graph, self.pooled, self.heads = graph.emptied(), list[str](), list[str]()
        self.states: dict[str, list[int | None]] = {}  # with the shape of a row; None where it varies
        rows = [own[next(iter(graph.inputs))][0] for own in shapes]
        cuts = [cut for cut in cuts if [own[cut.tensor][:1] for own in shapes] == [(n,) for n in rows]]
        names = {cut.tensor: f"{STATE}{number}" for number, cut in enumerate(cuts, 1)}
        self.graph.nodes = [_renamed(node, names) for node in graph.nodes]
        for cut in cuts:
            sizes = [own[cut.tensor] for own in shapes]
            masked = padding and all(own[cut.tensor][:-1] == own[padding[0]] for own in shapes)
            # Without a mask, a mean over a padded axis would depend on the batch.
            if masked or not ragged or (len(sizes[0]) == 2 and sizes[0][1] == sizes[1][1]):
                self.states[name := names[cut.tensor]] = [None if masked else size for size in sizes[0][1:]]
                self.pooled.append(self._pooled(name, cut.channels_first, padding if masked else None))

    def _pooled(self, state: str, channels_first: bool, padding: tuple[str, int] | None) -> str:
        op, n_axes = self.graph, len(self.states[state]) + 1
        x = op("Cast", state, to=TensorProto.FLOAT)
        if n_axes == 2:
            return x
        axes = np.arange(1, n_axes - 1) + channels_first
        if padding:
            tokens = op("Cast", padding[0], to=TensorProto.INT64)
            real = op("Cast", op("Not", op("Equal", tokens, padding[1])), to=TensorProto.FLOAT)
            real = op("Unsqueeze", real, np.array([-1]))
            count = op("Max", op("ReduceSum", real, axes, keepdims=0), 1.0)
            mean = op("Div", op("ReduceSum", op("Mul", x, real), axes, keepdims=0), count)
            place = op("Expand", op("ArgMax", real, axis=1), op("Shape", op("Unsqueeze", mean, axes)))
            other = op("Squeeze", op("GatherElements", x, place, axis=1), axes)
        else:
            mean = op("ReduceMean", x, axes, keepdims=0)
            by_token = n_axes == 3 and not channels_first
            other = op("Gather", x, 0, axis=1) if by_token else op("ReduceMax", x, axes, keepdims=0)
        return op("Concat", mean, other, axis=1)  # a transformer gathers its verdict in its first token

    def fit(self, batches: Iterable[Batch], scores: Tensor, rng: np.random.Generator) -> None:
        """On the rows of these batches, in their order."""
        found = zip(*self.graph.values(self.pooled, batches), strict=True)
        for pooled, parts in zip(self.pooled, found, strict=True):
            x = torch.from_numpy(np.concatenate(parts))
            spread, centre = torch.std_mean(x, 0)
            scale = 1 / (spread + 0.1 * spread.mean() + 1e-20)
            first, second = _head(x.sub_(centre).mul_(scale), scores, rng)
            weight = first.weight.detach() * scale
            arrays = (
                one.detach().numpy() for one in (weight, first.bias - weight @ centre, *second.parameters())
            )
            hidden = self.graph("Relu", self.graph("Gemm", pooled, next(arrays), next(arrays), transB=1))
            self.heads.append(self.graph("Gemm", hidden, *arrays, transB=1))

    def models(self, work: Mapping[str, np.ndarray], example: Batch) -> list[OnnxModel]:
        """One for each exit, and the rest of the model."""
        graph, models, given = self.graph, [], dict[str, ValueInfoProto]()
        values = next(graph.values(list(self.states), [example]))
        for head, state, value in zip(self.heads, self.states, values, strict=True):
            models.append(stage_model(graph, work, [head, state], given))
            kind = helper.np_dtype_to_tensor_dtype(value.dtype)
            given = {state: helper.make_tensor_value_info(state, kind, [None, *self.states[state]])}
        link(models := [*models, stage_model(graph, work, [graph.output], given)])
        return models


def _head(x: Tensor, scores: Tensor, rng: np.random.Generator) -> tuple[nn.Linear, nn.Linear]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(rng.integers(2**62)))
        first, second = nn.Linear(x.shape[1], UNITS), nn.Linear(UNITS, scores.shape[1])
        head = nn.Sequential(nn.Dropout(0.2), first, nn.ReLU(), second)
        steps = EPOCHS * len(x) // BATCH_SIZE + 50
        draws = (rng.integers(len(x), size=BATCH_SIZE) for _ in range(steps))
        distil(head, ((x[rows], scores[rows]) for rows in draws), steps, RATE)
    return first, second


def _renamed(node: NodeProto, names: Mapping[str, str]) -> NodeProto:
    node = copy(node)
    for own in (node.input, node.output):
        own[:] = [names.get(name, name) for name in own]
    return node

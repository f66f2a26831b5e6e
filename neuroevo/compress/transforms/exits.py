"""Early exits.

The graph is cut where a single tensor holds everything that has been computed so far, and a small head is
trained to answer from that tensor. For the rows that the head defers, the next part continues from it.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from onnx import NodeProto, TensorProto, ValueInfoProto, helper
from torch import Tensor, nn

from neuroevo.cascade.outputs import Tagging
from neuroevo.compress.job import CompressionJob, SampleBudget
from neuroevo.compress.plan import GraphTransform
from neuroevo.data.log import collated, spans_of
from neuroevo.runtimes.chains import link
from neuroevo.runtimes.cost import Cost
from neuroevo.runtimes.onnx.cost import PRODUCTS
from neuroevo.runtimes.onnx.graph import OnnxGraph, reads
from neuroevo.runtimes.onnx.model import OnnxModel
from neuroevo.runtimes.onnx.trace import Trace
from neuroevo.runtimes.relay import STATE
from neuroevo.train.distillation import distil

DEPTH_TOLERANCE = 0.09  # how far an exit may lie from the depth that was asked for
HEAD_SAMPLES = SampleBudget(seconds=45, min_rows=500, max_rows=16_000)
HEAD_UNITS = 128
HEAD_DROPOUT = 0.2
HEAD_EPOCHS = 12
HEAD_EXTRA_STEPS = 50  # so that a short log gets past the warm-up
HEAD_BATCH_SIZE = 128
HEAD_LEARNING_RATE = 0.003


@dataclass(frozen=True)
class EarlyExits(GraphTransform):
    """Cuts the model into a chain of parts, each of which can be a stage. The last gives the same scores.

    Attributes:
        depths: where to put exits, as shares of the model's time. A depth with no cut near it is skipped.
    """

    depths: tuple[float, ...] = (0.33, 0.5, 0.67, 0.83)
    only_rounds = True  # the last part still computes the whole model, and learns nothing
    stream = "exits"  # the name of its random stream

    def apply(self, model: Trace, job: CompressionJob, rng: np.random.Generator) -> Trace:
        if isinstance(job.spec, Tagging) or not job.output.has_margin:  # a head gives one row of scores
            return model
        work = model.work(model.graph)
        seconds = {name: Cost(row, call).mean(1, job.batch_size) for name, (_, row, call) in work.items()}
        cuts = _cuts_near(self.depths, model.graph, seconds)
        if not cuts:
            return model
        exits = _GraphWithExits(model, cuts, job.tokens)
        if not exits.states:
            return model
        with job.progress.phase("Early exits", 1) as advance:
            exits.train_heads(job, rng)
            advance(f"{len(exits.states)} heads are trained")
        return model.with_models(exits.parts())


class Cut(NamedTuple):
    """A tensor at which the graph can be cut."""

    tensor: str
    channels_first: bool  # as after a convolution; otherwise the last axis holds the features


def _cuts_near(depths: Sequence[float], graph: OnnxGraph, seconds: Mapping[str, float]) -> list[Cut]:
    """Return the cut that is nearest to each depth. `seconds` is the time of each node, by its output.

    Values that pass through no convolution or matrix product, such as an attention mask, do not prevent a
    cut. They are cheap, so each part computes them again from the inputs.
    """
    nodes = graph.needed_for([graph.output])
    last_read = {name: place for place, node in enumerate(nodes) for name in reads(node)}
    total = sum(seconds[node.output[0]] for node in nodes)
    spent = 0.0
    after_product: set[str] = set()  # the values that depend on a product
    live: set[str] = set()  # those of them that a later node reads
    product = NodeProto()
    by_product: dict[str, tuple[float, Cut]] = {}  # the depth and the last cut after each product
    for place, node in enumerate(nodes):
        spent += seconds[node.output[0]]
        if node.op_type in PRODUCTS:
            product = node
        if node is product or not after_product.isdisjoint(reads(node)):
            after_product.update(node.output)
            live = {name for name in (*live, *node.output) if last_read.get(name, -1) > place}
            if live == {node.output[0]} and node.op_type != "DequantizeLinear":
                by_product[product.output[0]] = (
                    spent / total,
                    Cut(node.output[0], product.op_type == "Conv"),
                )
    cuts = []
    for wanted in sorted(depths) if by_product else ():
        depth, cut = min(by_product.values(), key=lambda found: abs(found[0] - wanted))
        if abs(depth - wanted) < DEPTH_TOLERANCE and cut not in cuts:
            cuts.append(cut)
    return cuts


class _GraphWithExits:
    """A duplicate of a traced graph, to which the heads are added. Call `train_heads`, and then `parts`.

    Attributes:
        states: for each usable cut, by its new name, the shape of one row, with None for a varying size.
    """

    def __init__(self, trace: Trace, cuts: list[Cut], tokens: tuple[str, int] | None) -> None:
        self._trace = trace
        self._graph = trace.graph.emptied()
        self._features: list[str] = []  # the input of each head
        self._heads: list[str] = []  # the output of each head
        self.states: dict[str, list[int | None]] = {}

        # These two batches differ in their number of rows and, if the rows vary, in their length.
        batches = trace.graph.shapes([trace.example, trace.typical])
        first_input = next(iter(trace.graph.inputs))
        by_row = [cut for cut in cuts if all(at[cut.tensor][:1] == at[first_input][:1] for at in batches)]
        names = {cut.tensor: f"{STATE}{number}" for number, cut in enumerate(by_row, 1)}
        self._graph.nodes = [_renamed(node, names) for node in trace.graph.nodes]
        for cut in by_row:
            shape, other_shape = (at[cut.tensor] for at in batches)
            by_token = tokens and all(at[cut.tensor][:-1] == at[tokens[0]] for at in batches)
            is_fixed_vector = len(shape) == 2 and shape[1] == other_shape[1]
            # Without the tokens as a mask, a mean over a padded axis would depend on the rest of the batch.
            if by_token or is_fixed_vector or not trace.ragged:
                state = names[cut.tensor]
                self.states[state] = [None if by_token else size for size in shape[1:]]
                self._features.append(self._pooled(state, cut.channels_first, tokens if by_token else None))

    def _pooled(self, state: str, channels_first: bool, tokens: tuple[str, int] | None) -> str:
        """Add nodes that reduce a state to `[N, features]`: its mean, and its maximum or its first token.

        A transformer collects its answer in its first token.
        """
        op = self._graph  # calling it appends a node, and returns the name of its output
        n_axes = len(self.states[state]) + 1
        x = op("Cast", state, to=TensorProto.FLOAT)
        if n_axes == 2:
            return x
        axes = np.arange(1, n_axes - 1) + channels_first
        if tokens:
            name, padding_id = tokens
            ids = op("Cast", name, to=TensorProto.INT64)
            is_real = op("Cast", op("Not", op("Equal", ids, padding_id)), to=TensorProto.FLOAT)
            is_real = op("Unsqueeze", is_real, np.array([-1]))
            count = op("Max", op("ReduceSum", is_real, axes, keepdims=0), 1.0)
            mean = op("Div", op("ReduceSum", op("Mul", x, is_real), axes, keepdims=0), count)
            first_real = op("Expand", op("ArgMax", is_real, axis=1), op("Shape", op("Unsqueeze", mean, axes)))
            extra = op("Squeeze", op("GatherElements", x, first_real, axis=1), axes)
        else:
            mean = op("ReduceMean", x, axes, keepdims=0)
            is_sequence = n_axes == 3 and not channels_first
            extra = op("Gather", x, 0, axis=1) if is_sequence else op("ReduceMax", x, axes, keepdims=0)
        return op("Concat", mean, extra, axis=1)

    def train_heads(self, job: CompressionJob, rng: np.random.Generator) -> None:
        """Train one head for each state, and add its nodes to the graph."""
        op = self._graph
        rows = job.affordable_rows(self._trace.model, HEAD_SAMPLES)
        batches = [rows[span] for span in spans_of(job.x[rows])]
        scores = job.scores[np.concatenate(batches)]
        by_batch = op.values(self._features, (collated(job.x[positions]) for positions in batches))
        for features, values in zip(self._features, zip(*by_batch, strict=True), strict=True):
            x = torch.from_numpy(np.concatenate(values))
            spread, centre = torch.std_mean(x, 0)
            scale = 1 / (spread + 0.1 * spread.mean() + 1e-20)
            first, second = _trained_head(x.sub_(centre).mul_(scale), scores, job, rng)
            # Fold the standardisation into the first layer.
            weight = first.weight * scale
            bias = first.bias - weight @ centre
            hidden = op("Relu", op("Gemm", features, weight.numpy(), bias.numpy(), transB=1))
            self._heads.append(op("Gemm", hidden, second.weight.numpy(), second.bias.numpy(), transB=1))

    def parts(self) -> list[OnnxModel]:
        """Return one model for each exit, and then the rest of the model, linked into a chain."""
        graph = self._graph
        work = self._trace.work(graph, self._heads)
        examples = next(graph.values(list(self.states), [self._trace.example]))
        parts = []
        given: dict[str, ValueInfoProto] = {}
        for head, state, example in zip(self._heads, self.states, examples, strict=True):
            parts.append(self._trace.part(graph, work, [head, state], given))
            dtype = helper.np_dtype_to_tensor_dtype(example.dtype)
            given = {state: helper.make_tensor_value_info(state, dtype, [None, *self.states[state]])}
        parts.append(self._trace.part(graph, work, [graph.output], given))
        link(parts)
        return parts


def _trained_head(
    x: Tensor, scores: Tensor, job: CompressionJob, rng: np.random.Generator
) -> tuple[nn.Linear, nn.Linear]:
    """Return the two layers of a perceptron that imitates the `scores` from `[N, features]` inputs."""
    torch.default_generator.manual_seed(int(rng.integers(2**62)))
    first = nn.Linear(x.shape[1], HEAD_UNITS)
    second = nn.Linear(HEAD_UNITS, scores.shape[1])
    head = nn.Sequential(nn.Dropout(HEAD_DROPOUT), first, nn.ReLU(), second)
    steps = HEAD_EPOCHS * len(x) // HEAD_BATCH_SIZE + HEAD_EXTRA_STEPS
    draws = (rng.integers(len(x), size=HEAD_BATCH_SIZE) for _ in range(steps))
    distil(head, ((x[rows], scores[rows]) for rows in draws), steps, HEAD_LEARNING_RATE, loss=job.loss)
    head.requires_grad_(False)
    return first, second


def _renamed(node: NodeProto, names: Mapping[str, str]) -> NodeProto:
    node = copy(node)
    for listed in (node.input, node.output):
        listed[:] = [names.get(name, name) for name in listed]
    return node

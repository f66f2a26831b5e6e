"""The first nodes of an encoder's int8 graph: the user's embeddings, in the fastest form that suits them."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper
from torch import Tensor, nn

from neuroevo.compress.encoders.layers import linear
from neuroevo.compress.encoders.model import Embeddings
from neuroevo.compress.encoders.rounding import LARGEST_LEVEL, InputMoments, plain_norm, rounded_dense
from neuroevo.compress.job import CompressionJob
from neuroevo.core.batches import ONLY, Batch, tensors_of
from neuroevo.core.failures import tolerating_errors
from neuroevo.data.log import Inputs, as_log, collated, shortest_and_longest
from neuroevo.runtimes.encoder.graph import Tokens
from neuroevo.runtimes.encoder.lookups import Lookups, Tables
from neuroevo.runtimes.encoder.patches import Patches
from neuroevo.runtimes.onnx.graph import OnnxGraph
from neuroevo.runtimes.onnx.runtime import OnnxRuntime
from neuroevo.runtimes.onnx.tracing import OPSET
from neuroevo.runtimes.onnx.unpadding import Padding

IR_VERSION = 10
TOLERANCE = 0.05  # the error of a token's embedding that rounding explains, as a share of its length
CALL_TOKENS = 16  # in onnxruntime, about so many tokens take as long as one more call


class EmbeddingGraph(NamedTuple):
    """A graph that computes the embeddings, their names in it, and the padding that it may skip."""

    graph: OnnxGraph
    tokens: Tokens
    padding: Padding | None = None


def embedding_graph(embeddings: Embeddings, rows: Inputs, job: CompressionJob) -> EmbeddingGraph:
    """Return the embeddings as table lookups or patches if they behave like those, and otherwise traced.

    The `rows` give the statistics for rounding.
    """
    with tolerating_errors():  # a wrong guess may fail in any way
        lookups = _as_lookups(embeddings, job)
        if guess := lookups or _as_patches(embeddings, rows, job):
            graph = _graph_of_inputs(job)
            tokens = guess.write(graph)
            if _agrees(graph, tokens, embeddings, job):
                padding = lookups and Padding(lookups.mask, lookups.pad, call_tokens=CALL_TOKENS)
                return EmbeddingGraph(graph, tokens, padding or None)
    return _traced(embeddings, job)


class _SideBySide(nn.Module):
    """Joins the embeddings and their mask in one tensor, so that a trace and its check cover both."""

    def __init__(self, embeddings: Embeddings) -> None:
        super().__init__()
        self.embeddings = embeddings

    def forward(self, batch: Batch) -> Tensor:
        x, mask = self.embeddings(batch)
        return x if mask is None else torch.cat([x, mask[:, :, None].float()], 2)


def _traced(embeddings: Embeddings, job: CompressionJob) -> EmbeddingGraph:
    trace: Any = OnnxRuntime().compile(_SideBySide(embeddings).eval(), job)
    graph = trace.graph.emptied()
    graph.nodes = trace.graph.needed_for([graph.output])
    if embeddings.mask_rule is None:
        return EmbeddingGraph(graph, Tokens(graph.output, None))
    x, mask = graph.nodes.pop().input
    return EmbeddingGraph(graph, Tokens(x, graph("Cast", mask, to=TensorProto.BOOL)))


def _graph_of_inputs(job: CompressionJob) -> OnnxGraph:
    """Return a graph without nodes, whose inputs are those of a batch."""
    tensors = tensors_of(job.sample)
    inputs = []
    for field in as_log(job.x).layout.fields:
        kind = helper.np_dtype_to_tensor_dtype(tensors[field.name].numpy().dtype)
        inputs.append(helper.make_tensor_value_info(field.name, kind, ["rows", *field.shape]))
    graph = helper.make_graph([], "embeddings", inputs, inputs[:1])
    return OnnxGraph(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    )


def _calls(embeddings: Embeddings, batch: Batch, kinds: Any) -> list[tuple[Any, Tensor]]:
    """Return each module of these `kinds` that the embeddings call, with its input."""
    calls: list[tuple[Any, Tensor]] = []
    modules = (module for module in embeddings.modules() if isinstance(module, kinds))
    hooks = [
        module.register_forward_pre_hook(lambda *call: calls.append((call[0], call[1][0])))
        for module in modules
    ]
    try:
        embeddings(batch)
    finally:
        for hook in hooks:
            hook.remove()
    return calls


def _as_lookups(embeddings: Embeddings, job: CompressionJob) -> Lookups | None:
    """Guess the tables of the words, the token types and the positions, from the indices that each gets."""
    rule = embeddings.mask_rule
    if not (job.tokens and rule and rule.test == "differs"):
        return None
    *lookups, (norm, _) = _calls(embeddings, job.sample, nn.Embedding | nn.LayerNorm)
    inputs = {name: tensor.long() for name, tensor in tensors_of(job.sample).items()}
    by_input = {}
    constant = torch.zeros(())
    positions = None
    for table, indices in lookups:
        names = [name for name, tensor in inputs.items() if torch.equal(tensor, indices.long())]
        first = indices.flatten()[0]
        if names:
            by_input[names[0]] = table.weight.numpy(force=True)
        elif (indices == first).all():
            constant = constant + table.weight[first]
        else:
            positions = table.weight[first:]
    if positions is None:
        return None
    words = by_input.pop(job.tokens[0])
    feature_scales = np.maximum(np.abs(words).max(0), 1e-20)  # a few features are huge
    words = words / feature_scales
    scales = np.maximum(np.abs(words).max(1, keepdims=True), 1e-20) / LARGEST_LEVEL
    levels = np.rint(words / scales).astype(np.int8)
    type_ids, types = next(iter(by_input.items()), (None, scales[:0]))
    tables = Tables(levels, scales, feature_scales, (positions + constant).numpy(force=True), types)
    return Lookups(job.tokens[0], type_ids, rule.name, rule.value, tables, plain_norm(norm))


def _as_patches(embeddings: Embeddings, rows: Inputs, job: CompressionJob) -> Patches | None:
    """Guess that one convolution reads the patches, perhaps after a normalisation of each channel."""
    sample = job.sample
    if (
        embeddings.mask_rule
        or not isinstance(sample, Tensor)
        or sample.ndim != 4
        or not sample.is_floating_point()
    ):
        return None
    black = torch.zeros_like(sample[:1])
    ((convolution, at_zero),) = _calls(embeddings, black, nn.Conv2d)
    ((_, at_one),) = _calls(embeddings, black + 1, nn.Conv2d)
    weights = convolution.weight * (at_one - at_zero)[0, :, :1, :1]
    size = weights.shape[2]
    moments = InputMoments()
    for batch in rows.split(1):
        moments.add(F.unfold(batch, size, stride=size)[0].T)
    dense = rounded_dense([linear(weights.flatten(1), None)], moments)
    patches = Patches(ONLY, list(sample.shape[1:]), size, dense, embeddings(black)[0][0].numpy(force=True))
    return patches if patches.suits_kernel else None


def _agrees(graph: OnnxGraph, tokens: Tokens, embeddings: Embeddings, job: CompressionJob) -> bool:
    """Return whether the graph gives the embeddings of each real token, also beside the longest row."""
    batches = [job.sample, collated(job.x[shortest_and_longest(job.x)])]
    for batch, (found,) in zip(batches, graph.values([tokens.x], batches), strict=True):
        expected, mask = embeddings(batch)
        lengths = expected.norm(dim=2)
        is_close = (torch.from_numpy(found) - expected).norm(dim=2) <= TOLERANCE * lengths.maximum(
            lengths.mean()
        )
        if not (is_close if mask is None else is_close[mask]).all():
            return False
    return True

"""Turning an `Encoder` into int8 ONNX graphs for the fused kernel: one for each part of its chain."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import TensorProto
from torch import Tensor, nn

from neuroevo.cascade.outputs.labels import NOT_ZERO
from neuroevo.compress.encoders.embeddings import EmbeddingGraph, embedding_graph
from neuroevo.compress.encoders.layers import EncoderLayer
from neuroevo.compress.encoders.model import Encoder, Head, TokenHead
from neuroevo.compress.encoders.rounding import (
    Statistics,
    activation_name,
    ending_after,
    observe,
    plain_norm,
    rounded_dense,
    rounded_layer,
)
from neuroevo.compress.job import CompressionJob
from neuroevo.data.inputs import subsample
from neuroevo.data.log import collated, typical, without_long_rows
from neuroevo.runtimes.chains import link
from neuroevo.runtimes.encoder.graph import (
    ACTIVATIONS,
    LayerWriter,
    Tokens,
    between,
    with_names,
    write_dense,
    write_norm,
)
from neuroevo.runtimes.onnx.graph import OnnxGraph
from neuroevo.runtimes.onnx.model import OnnxModel
from neuroevo.runtimes.onnx.options import ENCODER_KERNEL, RunOptions
from neuroevo.runtimes.onnx.tracing import traced
from neuroevo.runtimes.relay import STATE
from neuroevo.runtimes.runtime import NotApplicable

CALIBRATION_MACS = 6e10  # of the fallback, for the statistics of the activations
MIN_CALIBRATION_ROWS = 24
MAX_CALIBRATION_ROWS = 256
CALIBRATION_BATCH = 8
MIN_INT8_WEIGHTS = 2**17  # a smaller dense layer of a head is as fast in float32
OPTIONS = RunOptions(ENCODER_KERNEL, call_rows=64)  # the states of so many rows are in memory at once
ROUNDING_TOLERANCE = 0.25  # the mean error that int8 explains, as a share of the spread of the scores


class _Progress(NamedTuple):
    """The tokens after some layers, their number in a typical row, and the MACs of the part so far."""

    tokens: Tokens
    n_tokens: int
    macs: int


@torch.no_grad()
def quantised_parts(encoder: Encoder, job: CompressionJob) -> list[OnnxModel]:
    """Return a model for each exit of the encoder and one for its head, linked into a chain.

    Raises:
        NotApplicable: if the kernel cannot run its layers, or if int8 changes its scores too much.
    """
    count = np.clip(CALIBRATION_MACS / job.macs, MIN_CALIBRATION_ROWS, MAX_CALIBRATION_ROWS)
    rows = without_long_rows(job.x[subsample(len(job.x), int(count))])
    statistics = observe(encoder, rows.split(CALIBRATION_BATCH))
    parts = list(_parts(encoder, statistics, embedding_graph(encoder.embeddings, rows, job), job))
    link(parts)
    batch = collated(rows[:CALIBRATION_BATCH])
    if not (parts[-1](batch) - encoder(batch)).abs().mean() <= ROUNDING_TOLERANCE * job.spread:
        raise NotApplicable("int8 changes its scores too much")
    return parts


def _parts(
    encoder: Encoder, statistics: Statistics, start: EmbeddingGraph, job: CompressionJob
) -> Iterator[OnnxModel]:
    op, tokens, padding = start
    row = typical(job.x)
    x, mask = encoder.embeddings(row)
    n_tokens = x.shape[1] if mask is None else int(mask.sum())
    given: dict[str, Any] = {}

    def write(layer: EncoderLayer, before: _Progress, name: str) -> _Progress:
        rounded = rounded_layer(layer, statistics)
        n_kept = layer.n_kept(before.n_tokens)
        macs = before.macs + rounded.macs(before.n_tokens, n_kept)
        return _Progress(LayerWriter(op, rounded).write(before.tokens, name), n_kept, macs)

    trunk = _Progress(tokens, n_tokens, int(job.count_macs(encoder.embeddings)))
    for number, layer in enumerate(encoder.layers, 1):
        end = trunk = write(layer, trunk, f"{STATE}{number}")
        if ending := ending_after(encoder, number):
            is_exit = number < len(encoder.layers)
            if is_exit and trunk.tokens.sizes:
                raise NotApplicable("a layer before an exit merges tokens")
            for place, extra in enumerate(ending.layers, number + 1):
                end = write(extra, end, f"shortcut {number}/{place}")
            scores = _write_head(op, ending.head, end.tokens, statistics, x)
            macs = end.macs + (end.n_tokens if isinstance(ending.head, TokenHead) else 1) * sum(
                dense.weight.numel() for dense in ending.head.pooled if isinstance(dense, nn.Linear)
            )
            state = trunk.tokens.declared(x.shape[2]) if is_exit else {}
            yield OnnxModel(
                op.model([scores, *state], given), macs, job.external, padding=padding, options=OPTIONS
            )
            given = state
            trunk = trunk._replace(macs=0)


def _write_head(op: OnnxGraph, head: Head, tokens: Tokens, statistics: Statistics, example: Tensor) -> str:
    """Add the nodes of a head, and return the name of its scores. `example` is a batch of states."""
    x, mask, _ = tokens
    start, stop = (0, head.n_leading) if head.n_leading else (head.n_skipped, np.iinfo(np.int32).max)
    x = between(op, x, start, stop)
    for norm in head.per_token:
        x = write_norm(op, plain_norm(norm), x)
    if isinstance(head, TokenHead):
        x = op("Flatten", x, axis=2)
    elif head.n_leading:
        x = op("Flatten", x)
    elif mask:
        is_real = op("Cast", between(op, mask, start, stop), to=TensorProto.FLOAT)
        count = op("Max", op("ReduceSum", is_real, np.array([1]), keepdims=0), 1.0)
        x = op("Div", op("ReduceSum", op("Mul", x, is_real), np.array([1]), keepdims=0), count)
    else:
        x = op("ReduceMean", x, np.array([1]), keepdims=0)

    pooled = torch.zeros(2, example.shape[2] * max(head.n_leading, 1))
    # The last dense layer stays in float32, because rounding it would blur the margins.
    inner_layers = [module for module in head.pooled if isinstance(module, nn.Linear)][:-1]
    for module in head.pooled:
        if module in inner_layers and module.weight.numel() >= MIN_INT8_WEIGHTS:
            (x,) = write_dense(op, x, with_names(op, rounded_dense([module], statistics[module])))
        elif isinstance(module, nn.Linear):
            x = op("Gemm", x, module.weight.numpy(force=True), module.bias.numpy(force=True), transB=1)
        elif isinstance(module, nn.LayerNorm):
            x = write_norm(op, plain_norm(module), x)
        elif activation := activation_name(module):
            x = ACTIVATIONS[activation](op, x)
        else:
            x = _write_traced(op, module, x, pooled)
        pooled = module(pooled)
    if isinstance(head, TokenHead):  # as `without_padding` does
        x = op("Reshape", x, op("Concat", op("Shape", tokens.x, end=2), np.array([pooled.shape[1]]), axis=0))
        x = op("Where", mask, op("Add", x, NOT_ZERO), 0.0) if mask else x
    return op("Identity", x)


def _write_traced(op: OnnxGraph, module: nn.Module, x: str, example: Tensor) -> str:
    """Add the nodes of any module that maps `[N, features]` to one tensor."""
    graph = OnnxGraph(onnx.compose.add_prefix(traced(module, example), f"after {x}/"))
    op("Identity", x, output=next(iter(graph.inputs)))
    op.nodes += graph.nodes
    op.constants |= graph.constants
    return graph.output

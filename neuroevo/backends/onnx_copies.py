"""Copies of a module that onnxruntime runs, in float32 or in 8-bit integers."""

from copy import deepcopy
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import torch
from onnx import ModelProto, load
from torch import Tensor, nn

from neuroevo.backends.onnx_modules import exported, quiet
from neuroevo.cascade.models.dense import DenseNetwork
from neuroevo.core.failures import raise_if_transient
from neuroevo.data.inputs import subsample
from neuroevo.data.log import batch_size_for
from neuroevo.runtimes.onnx.model import OnnxModel
from neuroevo.runtimes.onnx.sessions import imported

RANGE_ROWS = 512
PRODUCTS = ("Conv", "Gemm", "MatMul")
FEW_CHANNELS = 4  # a first convolution over so few is faster in float32


@torch.no_grad()
def float_copy(network: DenseNetwork) -> OnnxModel:
    """With its input scaling folded into its first layer, which must not pad."""
    layers, centre, scale = deepcopy(network.layers), network.centre, network.scale
    first: Any = next(layer for layer in layers if isinstance(layer, nn.Conv2d | nn.Linear))
    if isinstance(first, nn.Linear):
        centre, scale = (one.expand(network.shape).flatten() for one in (centre, scale))
    first.weight /= scale
    first.bias -= (first.weight * centre).flatten(1).sum(1)
    return OnnxModel(exported(layers, centre.new_zeros(2, *network.shape)).SerializeToString(), network.macs)


def int8_copy(module: nn.Module, macs: int, x: Tensor) -> OnnxModel:
    """Its ranges are fixed on some of the raw rows `x`, so that no row's scores depend on its batch.

    A ValueError says why there is none.
    """
    quantisation = imported("onnxruntime.quantization")
    try:
        model, rows = (
            exported(module, x[:2].to(getattr(module, "device", None) or x.device)),
            x[subsample(len(x), RANGE_ROWS)].cpu(),
        )
        nodes = list(model.graph.node)
        for number, node in enumerate(nodes):
            node.name = f"node{number}"
        products = [node for node in nodes if node.op_type in PRODUCTS]
        if not products:
            raise ValueError("it has no convolution or matrix product")
        first = products[len(products) > 1 and _reads_few_channels(model, products[0].input[1])]
        before = takewhile(lambda node: node is not first, nodes)
        after = takewhile(lambda node: node is not products[-1], reversed(nodes))
        feeds = ({model.graph.input[0].name: part.numpy()} for part in rows.split(batch_size_for(rows)))
        with TemporaryDirectory() as folder, quiet():
            quantisation.quantize_static(
                model,
                path := Path(folder, "int8.onnx"),
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                per_channel=True,
                activation_type=quantisation.QuantType.QUInt8,
                nodes_to_exclude=[node.name for node in (*before, *after)],
            )
            copy = OnnxModel(
                _with_float_scores(load(path), products[-1].name).SerializeToString(), macs, external=True
            )
        if not copy(rows).isfinite().all():
            raise ValueError("its scores are not finite")
    except Exception as error:  # the exporter, the quantiser and onnxruntime share no other base
        raise_if_transient(error)
        raise ValueError(str(error).strip().partition("\n")[0][:200]) from error
    return copy


def _reads_few_channels(model: ModelProto, weight: str) -> bool:
    shape: Any = next((one.dims for one in model.graph.initializer if one.name == weight), [])
    return len(shape) > 2 and shape[1] <= FEW_CHANNELS


def _with_float_scores(model: ModelProto, last: str) -> ModelProto:
    """Rounded to 256 levels, the last product's outputs would tie, and blur the margins."""
    nodes = model.graph.node
    product = next(node for node in nodes if node.name == last)
    readers = [node for node in nodes if product.output[0] in node.input]
    if [node.op_type for node in readers] == ["QuantizeLinear"]:
        restoring = [node for node in nodes if readers[0].output[0] in node.input]
        if [node.op_type for node in restoring] == ["DequantizeLinear"]:
            product.output[0] = restoring[0].output[0]
            for node in (*readers, *restoring):
                nodes.remove(node)
    return model

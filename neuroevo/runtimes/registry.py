"""The runtimes by name."""

from typing import Any

from neuroevo.core.batches import Batch
from neuroevo.data.layout import Layout
from neuroevo.nets.graph import Graph
from neuroevo.runtimes.encoder.runtime import EncoderRuntime
from neuroevo.runtimes.model import StageModel
from neuroevo.runtimes.onnx.model import OnnxModel
from neuroevo.runtimes.onnx.runtime import OnnxRuntime
from neuroevo.runtimes.openvino.runtime import OpenVinoRuntime
from neuroevo.runtimes.runtime import Runtime, TorchRuntime
from neuroevo.runtimes.sparse import SparseRuntime

RUNTIMES = {
    runtime.name: runtime
    for runtime in (TorchRuntime(), SparseRuntime(), OnnxRuntime(), OpenVinoRuntime(), EncoderRuntime())
}


def runtime_of(model: Any, compiled: bool = True) -> Runtime:
    """Return the runtime that runs a stage model, a graph or any other module.

    `compiled` says whether the sparse kernels are in use. Without them, PyTorch runs the graphs too.
    """
    if isinstance(model, StageModel):
        return RUNTIMES[model.runtime]
    return RUNTIMES[SparseRuntime.name if compiled and isinstance(model, Graph) else TorchRuntime.name]


def as_exported(model: StageModel, example: Batch, layout: Layout | None) -> StageModel:
    """Return a model that computes what the export of `model` will, so that the two can be compared."""
    return OnnxModel(model.exported(example, layout).SerializeToString(), macs=0, external=True)

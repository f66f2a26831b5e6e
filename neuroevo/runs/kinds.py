"""The table of all kinds of model, which says how each is saved, loaded and described in the report."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from neuroevo.cascade.models import custom
from neuroevo.cascade.models.dense import DenseNetwork
from neuroevo.cascade.models.families import Boosting, Forest, Neighbours
from neuroevo.cascade.models.settings import Role
from neuroevo.cascade.signature import Signature
from neuroevo.nets.graph import Graph
from neuroevo.runtimes.model import Model, Saved
from neuroevo.runtimes.onnx.model import OnnxModel
from neuroevo.runtimes.torch.model import ProgramModel, RoundedFallback


class Loading(NamedTuple):
    """What may be needed to load a model, apart from its own saved data."""

    signature: Signature
    activations: Sequence[str]  # the name of each activation code in a saved graph
    role: Role  # whether it is the fallback or a candidate, for error messages
    given: Any  # the module that the caller passed, if the model is the user's own
    trust_code: bool


class Kind(NamedTuple):
    """The functions that load, save and describe one kind of model."""

    load: Callable[[Saved, Loading], Model]
    save: Callable[[Any], Saved] = lambda model: model.saved()
    figures: Callable[[Any], dict[str, int]] = lambda model: {}  # for report.json


def save_graph(graph: Graph) -> Saved:
    """Return a graph's edges, biases and activations as tensors."""
    arrays = {name: getattr(graph, name) for name in ("weight", "bias", "activation")}
    arrays |= {name: getattr(graph, name).astype(np.int32) for name in ("source", "target")}
    arrays |= {"delayed": graph.delayed} if graph.recurrent else {}
    return Saved({}, {name: torch.tensor(array) for name, array in arrays.items()})


def restore_graph(saved: Saved, n_inputs: int, n_outputs: int, activations: Sequence[str]) -> Graph:
    """Rebuild a graph from the result of `save_graph`. `activations` names its activation codes."""
    arrays = {name: tensor.numpy() for name, tensor in saved.tensors.items()}
    hidden = [activations[code] for code in arrays.pop("activation")[n_outputs:]]
    return Graph.from_edges(n_inputs, n_outputs, activation=hidden, **arrays)


def _load_graph(saved: Saved, loading: Loading) -> Graph:
    return restore_graph(saved, loading.signature.n_inputs, loading.signature.n_outputs, loading.activations)


def _graph_figures(graph: Graph) -> dict[str, int]:
    return {"hidden": graph.n_hidden, "biases": len(graph.bias), "inputs_read": len(graph.inputs_read)}


KINDS = {
    "graph": Kind(_load_graph, save_graph, _graph_figures),
    "cnn": Kind(lambda saved, _: DenseNetwork.restored(saved)),
    "mlp": Kind(lambda saved, _: DenseNetwork.restored(saved)),
    "neighbours": Kind(lambda saved, _: Neighbours(**saved.tensors)),
    "boosting": Kind(lambda saved, _: Boosting(**saved.tensors)),
    "forest": Kind(lambda saved, _: Forest(**saved.tensors)),
    "onnx": Kind(lambda saved, _: OnnxModel.restored(saved)),
    "program": Kind(lambda saved, _: ProgramModel.restored(saved)),
    "rounded": Kind(lambda saved, _: RoundedFallback.restored(saved)),
    "custom": Kind(lambda saved, at: custom.restore(saved, at.given, at.trust_code, at.signature, at.role)),
}


def to_checkpoint(model: Any) -> dict[str, Any]:
    """Return a compressed model as arrays and JSON values, which is what a checkpoint can hold."""
    if isinstance(model, Graph):
        return {"graph": model.state_dict()}
    data, tensors = model.saved()
    arrays = {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
    return {"data": {"kind": model.kind, "macs": model.macs, **data}, "arrays": arrays}


def from_checkpoint(state: dict[str, Any]) -> Model:
    """Rebuild a model from the result of `to_checkpoint`."""
    if "graph" in state:
        return Graph(**state["graph"])
    tensors = {name: torch.tensor(array) for name, array in state["arrays"].items()}
    no_context: Any = None  # only graphs and the user's own models need one
    return KINDS[state["data"]["kind"]].load(Saved(state["data"], tensors), no_context)

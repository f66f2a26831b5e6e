"""Converting an `Estimator` to ONNX with skl2onnx or onnxmltools, inside the trace of a larger model."""

import warnings
from copy import copy, deepcopy
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, compose, helper, numpy_helper

from neuroevo.core.errors import one_line
from neuroevo.core.failures import raise_if_transient, tolerating_errors
from neuroevo.runtimes.functions import PLACEHOLDER, Estimator
from neuroevo.runtimes.onnx.sessions import session_of

ML = "ai.onnx.ml"  # the domain of ONNX's operators for trees and other classical models
ML_OPSET = 3
BOOSTER_OPSET = 15  # the newest that onnxmltools writes
PREFIX = "estimator/"
CHECKED_ROWS = 64
SAME_SHARE = 0.9  # a row that lies on a split of a tree may take the other side in float32


def fill_in(model: ModelProto, estimator: Estimator, opset: int) -> None:
    """Replace the placeholder in a traced `model` by the estimator's operators, or raise a ValueError."""
    domain, name = PLACEHOLDER.split("::")
    graph = model.graph
    nodes = list(map(copy, graph.node))
    place = next(place for place, node in enumerate(nodes) if (node.domain, node.op_type) == (domain, name))
    inner = compose.add_prefix(_converted(estimator, opset), PREFIX).graph
    added = [helper.make_node("Identity", nodes[place].input, [inner.input[0].name]), *inner.node]
    constants = {f"{PREFIX}shape": [-1, estimator.n_outputs]}
    scores = inner.output[-1].name
    if isinstance(getattr(estimator.estimator, "classes_", None), list):  # they are [labels, N, 2]
        constants[f"{PREFIX}yes"] = 1  # type: ignore[assignment]
        added.append(helper.make_node("Gather", [scores, f"{PREFIX}yes"], [f"{PREFIX}by label"], axis=2))
        added.append(helper.make_node("Transpose", added[-1].output, [scores := f"{PREFIX}by row"]))
    elif estimator.n_outputs == 1:  # a classifier's single score is written as those of two classes
        constants[f"{PREFIX}last"] = [-1]
        added.append(helper.make_node("Flatten", [scores], [f"{PREFIX}by row"]))
        added.append(
            helper.make_node(
                "Gather", [f"{PREFIX}by row", f"{PREFIX}last"], [scores := f"{PREFIX}one"], axis=1
            )
        )
    added.append(helper.make_node("Reshape", [scores, f"{PREFIX}shape"], nodes[place].output))
    del graph.node[:]
    graph.node.extend([*nodes[:place], *added, *nodes[place + 1 :]])
    graph.initializer.extend(inner.initializer)
    graph.initializer.extend(
        numpy_helper.from_array(np.array(value), key) for key, value in constants.items()
    )
    kept = [copy(entry) for entry in model.opset_import if entry.domain != domain]
    del model.opset_import[:]
    model.opset_import.extend([*kept, helper.make_opsetid(ML, ML_OPSET)])
    _check_conversion(model, added, estimator, inner.input[0].type.tensor_type.shape.dim[1].dim_value)


def _check_conversion(model: ModelProto, nodes: list[NodeProto], estimator: Estimator, width: int) -> None:
    """Raise a ValueError unless the `nodes` give the estimator's scores. The converters do not check that."""
    x = np.random.default_rng(0).standard_normal((CHECKED_ROWS, width), np.float32)
    given = helper.make_tensor_value_info(nodes[0].input[0], TensorProto.FLOAT, [None, width])
    result = ValueInfoProto(name=nodes[-1].output[0])
    graph = helper.make_graph(nodes, "estimator", [given], [result], model.graph.initializer)
    alone = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    found: Any = None
    expected = None
    with tolerating_errors():  # the estimator may refuse made-up rows, which then show nothing
        expected = estimator.scores(torch.from_numpy(x)).reshape(CHECKED_ROWS, -1).numpy()
    with tolerating_errors():
        (found,) = session_of(alone.SerializeToString()).run(None, {given.name: x})
    if expected is None:
        return
    is_shaped = found is not None and found.shape == expected.shape
    if not is_shaped or np.isclose(found, expected, 1e-3, 1e-3 * np.abs(expected).max()).mean() < SAME_SHARE:
        raise ValueError(f"{type(estimator.estimator).__name__} gives other scores once it is converted")


def _converted(wrapper: Estimator, opset: int) -> ModelProto:
    """Return the estimator in ONNX, with one float32 input. Its last output is the scores."""
    estimator = wrapper.estimator
    library = type(estimator).__module__.partition(".")[0]
    try:
        with warnings.catch_warnings(action="ignore"):
            if library in ("xgboost", "lightgbm"):
                return _of_booster(estimator, library)
            from skl2onnx import to_onnx

            options = {"zipmap": False} if hasattr(estimator, "classes_") else {}
            options |= {"raw_scores": True} if wrapper.method == "decision_function" else {}
            example = np.zeros((1, estimator.n_features_in_), np.float32)
            return to_onnx(
                estimator,
                example,
                "estimator",
                options=options or None,
                target_opset={"": opset, ML: ML_OPSET},
            )
    except Exception as error:  # the converters raise many kinds
        raise_if_transient(error)
        raise ValueError(f"{type(estimator).__name__} cannot be converted: {one_line(error)}") from error


def _of_booster(estimator: Any, library: str) -> ModelProto:
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    count = getattr(estimator, "num_features", None) or getattr(estimator, "num_feature", None)
    inputs = [("x", FloatTensorType([None, count() if count else estimator.n_features_in_]))]
    if library == "lightgbm":
        if hasattr(estimator, "classes_"):  # the converter fails on the classes False and True
            estimator = estimator.booster_
        return onnxmltools.convert_lightgbm(
            estimator, "estimator", inputs, target_opset=BOOSTER_OPSET, zipmap=False
        )
    estimator = deepcopy(estimator)  # the converter reads only features that have no names
    (estimator.get_booster() if hasattr(estimator, "get_booster") else estimator).feature_names = None
    return onnxmltools.convert_xgboost(estimator, "estimator", inputs, target_opset=BOOSTER_OPSET)

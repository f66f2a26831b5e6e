"""The VNNI kernel's int8 convolutions against onnxruntime's, which must give the same bits."""

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

from neuroevo.compress.quantiser import Quantiser
from neuroevo.kernels import vnni
from neuroevo.runtimes.onnx import vnni as trunk
from neuroevo.runtimes.onnx.graph import OnnxGraph
from neuroevo.runtimes.onnx.model import OnnxModel
from neuroevo.runtimes.onnx.sessions import session_of

pytestmark = pytest.mark.skipif(not vnni.is_supported(), reason="needs a processor with AVX-512 VNNI")
LAYER = st.tuples(st.sampled_from([5, 16, 32, 48]), st.integers(1, 5), st.integers(1, 2), st.booleans())


def quantised(shape, layers, rng, **options):
    """Each layer has its outputs, kernel and stride, and is followed by a ReLU and a pool, or by a sum."""
    ends = (
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [None, *shape])],
        [onnx.ValueInfoProto(name="y")],
    )
    opsets = [helper.make_opsetid("", 18)]
    op = OnnxGraph(
        helper.make_model(helper.make_graph([], "net", *ends), opset_imports=opsets, ir_version=10)
    )
    x, channels, axes = "x", shape[0], len(shape) - 1

    def convolved(x, inputs, outputs, kernel, stride):
        weights, pads = (
            rng.normal(0, 0.3, (outputs, inputs, *[kernel] * axes)),
            [kernel // 2] * axes + [(kernel - 1) // 2] * axes,
        )
        return op("Conv", x, weights, rng.normal(size=outputs), strides=[stride] * axes, pads=pads, **options)

    for outputs, kernel, stride, pools in layers:
        x, channels = convolved(x, channels, outputs, kernel, stride), outputs
        if pools:
            x = op("MaxPool", op("Relu", x), kernel_shape=[3] * axes, strides=[2] * axes, pads=[1] * 2 * axes)
        else:
            x = op("Add", x, convolved(x, outputs, outputs, 3, 1))
    op("MatMul", op("ReduceMean", x, np.arange(2, 2 + axes), keepdims=0), np.eye(channels), output="y")
    rows = torch.tensor(rng.normal(size=(5, *shape))).float()
    graph = Quantiser(op, op.shapes([rows])[0], [rows], True).graph()
    return OnnxModel(graph.model(["y"]), 1), 1.5 * rows


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from([(1, 37), (3, 9, 14), (20, 5, 3)]), st.lists(LAYER, min_size=1, max_size=3))
def test_any_layers_give_onnxruntimes_scores(shape, layers):
    model, x = quantised(shape, layers, np.random.default_rng(0))
    assert isinstance(model._session(), trunk.VnniSession)
    expected = session_of(model.content).run(None, {"x": x.numpy()})[0]
    np.testing.assert_array_equal(model(x), expected)


def test_what_the_kernel_lacks_is_left_to_onnxruntime(monkeypatch):
    rng, layers = np.random.default_rng(0), [(16, 3, 1, True)]
    model, x = quantised((3, 9, 9), layers, rng, dilations=[2, 2])
    assert not isinstance(model._session(), trunk.VnniSession) and model(x).isfinite().all()
    monkeypatch.setattr(vnni, "is_supported", lambda: False)
    assert not isinstance(quantised((3, 9, 9), layers, rng)[0]._session(), trunk.VnniSession)


@pytest.mark.parametrize("strides", [[0, 0], [-1, -1]])
def test_strides_that_would_lead_outside_the_arena_are_refused(strides):
    model, _ = quantised((3, 1, 1), [(16, 5, 1, True)], np.random.default_rng(0))
    graph = onnx.load_from_string(model.content)
    for one in next(node for node in graph.graph.node if node.op_type == "Conv").attribute:
        one.ints[:] = strides if one.name == "strides" else [0] * 4
    with pytest.raises(trunk.Unsuited):
        trunk.VnniSession(graph)

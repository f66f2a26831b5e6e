"""Where an export keeps its weights, which decides how much memory onnxruntime needs for it."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper, parser

from neuroevo import Cascade
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import Origin, StageSpec
from neuroevo.runs.export import onnx_model, onnx_routing
from neuroevo.runs.export.onnx_weights import MIN_BYTES
from neuroevo.runtimes.onnx.graph import subgraphs_of
from neuroevo.runtimes.onnx.model import OnnxModel
from neuroevo.runtimes.onnx.saturation import exact_everywhere

HEADER = '<ir_version: 10, opset_import: ["": 18]>'
RNG = np.random.default_rng(0)
SHAPES = {"kernel": (64, 16, 3, 3), "table": (64, 512), "matrix": (512, 128), "head": (128, 2)}
WEIGHTS = {name: RNG.normal(0, 0.1, shape).astype(np.float32) for name, shape in SHAPES.items()}
X = torch.randn(60, 16, 3, 3, generator=torch.Generator().manual_seed(0))
NETWORK = """g (float[N,16,3,3] x) => (float[N,2] scores) {
    maps = Conv(x, kernel)
    flat = Flatten(maps)
    token = ArgMax<axis=1, keepdims=0>(flat)
    embedded = Gather(table, token)
    product = MatMul(embedded, matrix)
    hidden = Relu(product)
    scores = MatMul(hidden, head)
}"""


def network(as_constants=False):
    model = parser.parse_model(HEADER + NETWORK)
    for name, values in WEIGHTS.items():
        if as_constants:
            constant = helper.make_node("Constant", [], [name], value=numpy_helper.from_array(values))
            model.graph.node.insert(0, constant)
        else:
            model.graph.initializer.append(numpy_helper.from_array(values, name))
    return OnnxModel(model.SerializeToString(), onnx_routing.LARGE_MACS, external=True)


@pytest.fixture(scope="module")
def cascade():
    """Two stages and the fallback have the same weights, and each answers about a third of the rows."""
    pool = [Member("first", network(as_constants=True)), Member("second", network())]
    margins = pool[0].model(X).diff().abs().flatten().unique()
    thresholds = [margins[third * len(margins) // 3 :][:2].mean().item() for third in (2, 1)]
    plans = [
        StageSpec(member.name, Combination((number,)), thresholds[number], origin=Origin.DISTILLED)
        for number, member in enumerate(pool)
    ]
    signature = Signature(shape=X.shape[1:], classes=("a", "b"), n_outputs=2)
    return Cascade(signature, Guard.around(X), pool, plans, network())


def graphs_in(graph):
    yield graph
    for node in graph.node:
        for branch in subgraphs_of(node):
            yield from graphs_in(branch)


def run(model, x):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})


def test_each_large_weight_is_stored_once_in_the_main_graph(cascade):
    model = onnx_model.to_onnx(cascade)
    onnx.checker.check_model(model, full_check=True)
    main, *branches = graphs_in(model.graph)
    large = [tuple(tensor.dims) for tensor in main.initializer if tensor.ByteSize() >= MIN_BYTES]
    assert sorted(large) == sorted(SHAPES[name] for name in ("kernel", "table", "matrix"))
    assert model.ByteSize() < sum(values.nbytes for values in WEIGHTS.values()) + 2 * MIN_BYTES

    # Each convolution needs its own kernel. The second stage's matrix is near enough to the fallback.
    shapes = {tensor.name: tuple(tensor.dims) for tensor in main.initializer}
    reshaped = [node.input[0] for branch in branches for node in branch.node if node.op_type == "Reshape"]
    duplicated = [shapes[name] for name in reshaped if name in shapes]
    assert sorted(duplicated) == [SHAPES["kernel"]] * 3 + [SHAPES["matrix"]]


def test_a_fallback_that_is_seldom_reached_duplicates_no_weight(cascade, monkeypatch):
    usual = onnx_model.to_onnx(cascade)
    monkeypatch.setattr(
        cascade, "report", {"guarantee": {"validation_shares": [1] * len(cascade.stages) + [0.01]}}
    )
    model = onnx_model.to_onnx(cascade)
    made = [
        [node.output[0] for graph in graphs_in(own.graph) for node in graph.node] for own in (usual, model)
    ]
    assert set(made[0]) - set(made[1]) == {"fallback/kernel"}
    for ours, theirs in zip(run(model, X.numpy()), run(usual, X.numpy()), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_sharing_changes_no_answer_and_no_optimised_operator(cascade, tmp_path, monkeypatch):
    def optimised_layers(model):
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
        onnxruntime.InferenceSession(model.SerializeToString(), options)
        graphs = graphs_in(onnx.load(options.optimized_model_filepath).graph)
        return sorted((node.domain, node.op_type) for graph in graphs for node in graph.node)

    shared = onnx_model.to_onnx(cascade)
    monkeypatch.setattr(onnx_model, "share_weights", lambda *_: None)
    assert optimised_layers(shared) == optimised_layers(onnx_model.to_onnx(cascade))

    monkeypatch.setattr(onnx_routing, "LARGE_MACS", np.inf)
    nested = onnx_model.to_onnx(cascade)
    x = X.numpy().copy()
    x[:3, 0, 0, 0] = 100, np.nan, np.inf
    label, stage, *_ = run(shared, x)
    assert set(stage) == {0, 1, 2} and stage[0] == 2 and label[0] >= 0 and label[1:3].tolist() == [-1, -1]
    for batch in (x, x[:0], x[1:2], x[stage == 1]):
        np.testing.assert_equal(run(shared, batch), run(nested, batch))


@pytest.mark.parametrize("is_exact", [True, False])
def test_a_processor_that_saturates_gets_the_same_weights_in_uint8(is_exact):
    model = parser.parse_model(
        HEADER + "g (uint8[N,256] x) => (int32[N,256] y) { y = MatMulInteger(x, weights, x_zero, zero) }"
    )
    weights = np.tile(np.arange(-128, 128).astype(np.int8), (256, 1))
    values = {"weights": weights, "x_zero": np.uint8(0), "zero": np.int8(0)}
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in values.items())
    exact_everywhere(model)
    (choice,) = (node for node in model.graph.node if node.op_type == "If")
    choice.input[0] = "is_exact"
    model.graph.initializer.append(numpy_helper.from_array(np.array(is_exact), "is_exact"))
    np.testing.assert_array_equal(run(model, np.eye(256, dtype=np.uint8))[0], weights)

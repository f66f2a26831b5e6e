"""The models that the rivals' plans build."""

import copy
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from neuroevo import SparseNet
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.models.dense import DenseNetwork, perceptron
from neuroevo.cascade.models.frozen import Frozen, Reading
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import StageSpec
from neuroevo.compress import rivals
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.transforms.channels import PruneChannels
from neuroevo.compress.transforms.edges import as_graph
from neuroevo.compress.transforms.student import FoldScaling
from neuroevo.data.pooling import Pooling
from neuroevo.runs.export.onnx_model import to_onnx
from neuroevo.runtimes.onnx.model import OnnxModel

X = torch.rand(64, 1, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def models(build):
    torch.manual_seed(0)
    fallback = DenseNetwork.built_in("cnn", (1, 8, 8), 3).eval().requires_grad_(False)
    return fallback, build(fallback, X).int8


def test_the_int8_model_is_in_integers_close_and_free_of_its_batch(models):
    fallback, int8 = models
    types = [
        one.data_type for one in onnx.load_from_string(int8.content).graph.initializer if len(one.dims) > 1
    ]
    assert types.count(onnx.TensorProto.INT8) == 2  # all but the last layer
    scores = int8(X)
    assert 0 < (scores - fallback(X)).abs().max() < 0.01 and len(scores.unique()) > 180
    torch.testing.assert_close(torch.cat([int8(row) for row in X.split(1)]), scores)
    assert int8(X[:0]).shape == (0, 3) and torch.equal(copy.deepcopy(int8)(X), scores)


@pytest.mark.parametrize("pooling", [None, Pooling("mean", 4, 4)])
def test_such_a_stage_answers_alike_compiled_eagerly_and_exported(models, pooling):
    fallback, int8 = models
    best = int8(X).topk(2).values
    spec = StageSpec("int8", Combination((0,)), float((best[:, 0] - best[:, 1]).quantile(0.5)))
    signature = Signature(shape=(1, 8, 8), classes=tuple("abc"), n_outputs=3, pooling=pooling)
    cascade = Cascade(signature, Guard.around(X), [Member("int8", int8)], [spec], fallback, fallback.macs)
    served = cascade.predict(X)
    assert served.stage.sum() == 32
    cascade.compiled = False
    torch.testing.assert_close(list(cascade.predict(X)), list(served), equal_nan=True)
    session = onnxruntime.InferenceSession(to_onnx(cascade).SerializeToString())
    np.testing.assert_allclose(session.run(["scores"], {"x": X.numpy()})[0], served.scores, atol=1e-5)


def test_a_users_fallback_is_traced_in_the_tasks_order_or_refused_with_the_cause(build):
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x) if x.sum().item() > 0 else -super().forward(x)

    x, reading = X.flatten(1), Reading(columns=[2, 0, 1], probabilities=True, threshold=0.5)
    own = Frozen(nn.Sequential(nn.Linear(64, 3), nn.Softmax(1)), lambda x: 2 * x, reading)
    torch.testing.assert_close(build(own, x).float(x), own(x), atol=1e-5, rtol=0)
    with pytest.raises(ValueError, match="data-dependent"):
        build(Frozen(Branching(64, 3), None, reading), x)


def test_a_saved_graph_may_name_no_file_and_no_other_operator(models):
    model = onnx.load_from_string(models[1].content)
    model.graph.node[0].domain = "com.microsoft"
    with pytest.raises(ValueError, match="not a standard operator"):
        OnnxModel(model.SerializeToString(), 1)
    model = onnx.load_from_string(models[1].content)
    model.graph.initializer[0].external_data.add(key="location", value="weights.bin")
    with pytest.raises(ValueError, match="another file"):
        OnnxModel(model.SerializeToString(), 1)
    with pytest.raises(ValueError, match="cannot run"):
        OnnxModel(b"damaged", 1)


def test_other_models_load_without_onnxruntime(request):
    folder = request.config.rootpath / "tests/runs/format_1/cascade"
    code = "import sys, neuroevo; neuroevo.load(sys.argv[1]); sys.exit('onnxruntime' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, folder], check=True)


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 21), (2, 3, 40), (1, 1, 1)])
def test_pruning_removes_the_channels_that_do_nothing(shape):
    torch.manual_seed(0)
    x, scaling = torch.rand(32, *shape), (torch.rand(shape[0], 1, 1), 0.1 + torch.rand(shape[0], 1, 1))
    wide = DenseNetwork(rivals.fast_cnn(shape, [8] * 3, 3), shape, *scaling)
    for layer in (wide.layers[index] for index in (0, 2, 5)):
        layer.bias.data[::2] = -100
    job = CompressionJob(wide, x, torch.randn(32, 3))
    narrow = PruneChannels(rivals.fast_cnn(shape, [4] * 3, 3)).apply(wide, job, np.random.default_rng(0))
    assert narrow.macs <= wide.macs / 2
    torch.testing.assert_close(narrow(x), wide(x))


@pytest.mark.parametrize(
    ("layers", "scaled"),
    [(perceptron(128, 5, 3), (2, 8, 8)), (rivals.fast_cnn((2, 8, 8), [4] * 3, 3), (2, 1, 1))],
)
def test_folding_the_scaling_keeps_the_function(layers, scaled):
    net, x = (
        DenseNetwork(layers, (2, 8, 8), torch.rand(scaled), 0.5 + torch.rand(scaled)),
        torch.rand(5, 2, 8, 8),
    )
    torch.testing.assert_close(FoldScaling().apply(copy.deepcopy(net), None, None)(x), net(x))


def test_an_mlp_and_its_graph_are_one_function():
    mlp, x = DenseNetwork(perceptron(5, 4, 3, 2), (5,), torch.zeros(5), torch.ones(5)), torch.randn(9, 5)
    torch.testing.assert_close(SparseNet(graph := as_graph(mlp))(x), mlp(x))
    assert graph.macs == mlp.macs == 5 * 4 + 4 * 3 + 3 * 2


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 21), (1, 8, 8), (2, 3, 40), (1, 1, 1)])
def test_the_small_cnns_fit_any_image(shape):
    x, cnns = torch.rand(4, *shape), rivals.small_cnns(shape, 10)
    nets = [DenseNetwork(layers, shape, x.mean(), x.std()) for layers in cnns.values()]
    assert [net(x).shape for net in nets] == [(4, 10)] * 3
    assert shape != (1, 28, 28) or nets[-1].macs == 117_632

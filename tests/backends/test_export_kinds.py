"""Exports of cascades on tokens and signals, and of those whose stages are ONNX models."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, parser
from torch import nn

from neuroevo import Cascade, Graph, InputError
from neuroevo.backends.c_source import to_c
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.models.frozen import Frozen, Reading
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import Origin, StageSpec
from neuroevo.cli.main import main
from neuroevo.core.batches import take, tensors_of
from neuroevo.data.featurizer import Bag, Featurizer, Moments, Spectrum
from neuroevo.data.layout import Field, Layout
from neuroevo.runs.export.onnx_model import to_onnx
from neuroevo.runs.storage import model_files
from neuroevo.runtimes.chains import link
from neuroevo.runtimes.onnx.model import OnnxModel

CPU = torch.device("cpu")


def onnx_model(inputs, body, state=None):
    """The body's `scores` are the output, and `h` is the state that it hands on or gets."""
    model = parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 18]> g ({inputs}) => (float[N,2] scores) {{{body}}}'
    )
    if state:
        model.graph.node.append(helper.make_node("Identity", [state], ["state/h"]))
        model.graph.output.append(helper.make_tensor_value_info("state/h", TensorProto.FLOAT, None))
    for value in model.graph.input:
        value.name = "state/h" if value.name == "h" else value.name
    for node in model.graph.node:
        node.input[:] = ["state/h" if name == "h" else name for name in node.input]
    return OnnxModel(model.SerializeToString(), 10, external=True)


def cascade_of(models, signature, x, fallback):
    """Each stage's threshold lies between two margins, and passes on about two thirds of the rows."""
    link(models)
    pool = [Member(f"model {number}", model) for number, model in enumerate(models)]
    guard = Guard.behind_featurizer(CPU) if signature.featurizer else Guard.around(x)
    origins = [Origin.INDEPENDENT if member.is_graph else Origin.DISTILLED for member in pool]
    plans = [StageSpec(pool[n].name, Combination((n,)), origin=origin) for n, origin in enumerate(origins)]
    for number, stage in enumerate(Cascade(signature, guard, pool, plans).stages):
        margins = stage(x).diff().abs().flatten().unique()
        plans[number] = plans[number]._replace(threshold=float(margins[2 * len(margins) // 3 :][:2].mean()))
    return Cascade(signature, guard, pool, plans, fallback)


def linear_net(n_inputs):
    weight = np.random.default_rng(0).normal(size=n_inputs)
    return Graph.from_edges(n_inputs, 2, np.arange(n_inputs), n_inputs + np.arange(n_inputs) % 2, weight)


def assert_agrees(session, cascade, batch):
    values = session.run(None, {name: one.numpy() for name, one in tensors_of(batch).items()})
    expected = cascade.predict(batch)
    for output, found in zip(session.get_outputs(), values, strict=True):
        np.testing.assert_allclose(
            found, getattr(expected, output.name), rtol=1e-3, atol=1e-3, err_msg=output.name
        )
    return expected


class Reader(nn.Module):
    def forward(self, ids, weights):
        return torch.stack([(weights * (ids % 2)).sum(1), (weights * (ids % 3)).sum(1)], 1)


def test_ragged_fields_go_through_a_bag_of_tokens_two_exits_and_the_fallback():
    def batch_of(rows, length):
        real = torch.arange(length) < torch.randint(1, length + 1, (rows, 1), generator=rng)
        ids, weights = (
            torch.randint(1, 50_000, real.shape, generator=rng),
            torch.rand(real.shape, generator=rng),
        )
        return {"ids": ids * real, "weights": weights * real}

    rng, bag = torch.Generator().manual_seed(0), Bag(2, 0, 6)
    bag.table.normal_(generator=rng)
    layout = Layout("dict", (Field("ids", "int64", (None,)), Field("weights", "float32", (None,))))
    featurizer = Featurizer({"ids": bag, "weights": Moments([1], 1, 12)}, {"weights": (-3, 4)})
    signature = Signature(
        shape=(6 * 1024,), classes=("a", "b"), n_outputs=2, layout=layout, featurizer=featurizer
    )
    ends = "one = Constant<value_ints=[1]>() a = ReduceSum(v, one) b = ReduceMax(v, one) "
    ends += "scores = Concat<axis=1>(a, b)"
    first = onnx_model("int32[N,L] ids", f"f = Cast<to=1>(ids) v = Sin(f) {ends}", state="v")
    second = onnx_model("float[N,L] h, float[N,L] weights", f"v = Mul(h, weights) {ends}")
    batch, fallback = (
        batch_of(200, 9),
        Frozen(Reader(), None, Reading(columns=[0, 1], probabilities=False, threshold=0.5)),
    )
    fallback.adapt(batch)
    cascade = cascade_of([linear_net(9), first, second], signature, batch, fallback)
    session = onnxruntime.InferenceSession(to_onnx(cascade).SerializeToString())
    inputs = [(one.name, one.type, one.shape) for one in session.get_inputs()]
    assert inputs == [
        ("ids", "tensor(int64)", ["N", "ids_1"]),
        ("weights", "tensor(float)", ["N", "weights_1"]),
    ]

    batch["weights"][:2, 0] = torch.tensor([5, torch.nan])
    found = assert_agrees(session, cascade, batch)
    assert set(found.stage.tolist()) == {0, 1, 2, 3} and found.stage[0] == 3 and found.label[1] == -1
    for other in (batch_of(20, 1), batch_of(20, 30), take(batch, slice(0)), take(batch, [2])):
        assert_agrees(session, cascade, other)
    with pytest.raises(InputError, match=r"featuriser\. Export it to \.onnx\.$"):
        to_c(cascade)


def test_a_signals_spectrum_and_its_guard_are_inside():
    x = torch.randn(100, 2, 70, generator=torch.Generator().manual_seed(0))
    featurizer = Featurizer({"x": Spectrum(2, 70, 16, 4, 1e-3, kept=[0, 2, 3])}, {"x": (-9, 9)})
    signature = Signature(shape=(2, 70), classes=("a", "b"), n_outputs=2, featurizer=featurizer)
    fallback = onnx_model(
        "float[N,2,70] x", "time = Constant<value_ints=[2]>() scores = ReduceMax<keepdims=0>(x, time)"
    )
    cascade = cascade_of([linear_net(32)], signature, x, fallback)
    x[:3, 1, -1] = torch.tensor([10, -torch.inf, torch.nan])  # past the last frame, where no net looks
    found = assert_agrees(onnxruntime.InferenceSession(to_onnx(cascade).SerializeToString()), cascade, x)
    assert set(found.stage.tolist()) == {0, 1} and found.label[:3].tolist() == [1, -1, -1]
    with pytest.raises(InputError, match="cost=macs"):
        to_c(cascade)


def test_c_holds_the_leading_graphs_unless_that_voids_the_guarantee(tmp_path, capsys):
    x, signature = torch.randn(30, 2), Signature(shape=(2,), classes=("a", "b"), n_outputs=2)
    net, copy = linear_net(2), onnx_model("float[N,2] x", "scores = Neg(x)")
    cascade = cascade_of([net, copy, linear_net(2)], signature, x, None)
    cascade.report = {"task": {"classes": []}, "guarantee": {"certified": True, "test": "harm"}, "test": {}}
    for name, content in {**model_files(cascade), "report.json": json.dumps(cascade.report).encode()}.items():
        (tmp_path / name).write_bytes(content)
    assert main(["export", f"run_dir={tmp_path}", f"output={tmp_path / 'model.c'}"]) == 0
    source = (tmp_path / "model.c").read_text()
    assert all(
        "first 1 of the 3 stages" in text and "still holds" in text
        for text in (capsys.readouterr().out, source)
    )
    alone = to_c(cascade_of([net], signature, x, None))
    assert source.partition("*/")[2] == alone.partition("*/")[2]
    with pytest.raises(InputError, match=r"first stage uses 'model 0' \(onnx\).*\.onnx.*cost=macs"):
        to_c(cascade_of([copy, net], signature, x, None))
    cascade.report["guarantee"]["test"] = "net"
    with pytest.raises(InputError, match="relies on fallback errors that the later stages fix"):
        to_c(cascade)

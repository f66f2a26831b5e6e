"""Both exports, run in onnxruntime and as compiled code, against PyTorch and values worked out by hand."""

import ctypes
import json
import math
import shutil
import subprocess
from itertools import count

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torchvision.transforms import Normalize

from neuroevo import Cascade, Graph, InputError
from neuroevo.backends.c_source import to_c
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.models.dense import DenseNetwork
from neuroevo.cascade.models.frozen import Frozen, Reading
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import LARGEST_DECIDES, StageSpec
from neuroevo.cli.main import main
from neuroevo.data.pooling import Pooling
from neuroevo.gp.formula import FUNCTIONS, call, constant, variable
from neuroevo.nets.operations import NAMES
from neuroevo.runs.export.onnx_model import to_onnx
from neuroevo.runs.storage import model_files

NAN, INF = math.nan, math.inf
# The first net's margin is |x0| and the second's |x1|.
POOL = [Member(f"net{k}", Graph.from_edges(2, 2, [k], [2], [1.0])) for k in (0, 1)]
PLANS = [
    StageSpec("net0", Combination((0,)), 2.0),
    StageSpec("ensemble", Combination((0, 1), call("add", variable(0), variable(1))), 2.0),
]
FIRST, SECOND, HARD, FAR = [3.0, 0.0], [-1.0, -1.5], [0.5, 0.25], [255.0, 0.0]
_libraries = count()


def cascade_of(pool=POOL, plans=PLANS, fallback=None, shape=(2,), classes=("a", "b"), pooling=None):
    n_outputs = pool[0].model.n_outputs
    signature = Signature(shape=shape, classes=classes, n_outputs=n_outputs, pooling=pooling)
    guard = Guard.around(torch.stack([torch.full(shape, -3.0), torch.full(shape, 3.0)]))
    return Cascade(signature, guard, pool, plans, fallback)


def random_net(rng, n_inputs, n_outputs, activations=NAMES):
    """Edges follow a random order of the nodes, so outputs feed other nodes, and some nodes are dead."""
    order = np.concatenate([np.arange(n_inputs), n_inputs + rng.permutation(n_outputs + len(activations))])
    source, target = np.nonzero(np.triu(rng.random((len(order), len(order))) < 0.4, 1))
    source, target = order[source[target >= n_inputs]], order[target[target >= n_inputs]]
    weight, bias = rng.normal(0, 0.5, len(source)), rng.normal(0, 0.5, len(order) - n_inputs)
    return Member("net", Graph.from_edges(n_inputs, n_outputs, source, target, weight, activations, bias))


def session_of(model, options=None):
    onnx.checker.check_model(model, full_check=True)
    options = options or onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def outputs_of(session, x):
    values = session.run(None, {"x": np.asarray(x, dtype=np.float32)})
    return {output.name: value for output, value in zip(session.get_outputs(), values, strict=True)}


def compiled(source, folder):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler, as cc")
    path = folder / f"library{next(_libraries)}.so"
    flags = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-O1", "-shared", "-fPIC", "-x", "c"]
    subprocess.run(["cc", *flags, "-", "-o", path, "-lm"], input=source.encode("ascii"), check=True)
    return ctypes.CDLL(str(path))


@pytest.fixture(params=["onnx", "c"])
def exported(request, tmp_path):
    """Runs the export of a cascade on x, and gives its outputs by name."""

    def in_c(cascade, x):
        predict = compiled(to_c(cascade), tmp_path).model_predict
        predict.restype = ctypes.c_int if cascade.classes else ctypes.c_float
        stage, margin, rows = ctypes.c_int(), ctypes.c_float(), []
        places = [ctypes.byref(stage), ctypes.byref(margin)][: 2 if cascade.classes else 1]
        for row in np.ascontiguousarray(x, dtype=np.float32):
            rows.append((predict(row.ctypes, *places), stage.value, margin.value))
        names = ("label", "stage", "margin") if cascade.classes else ("value", "stage")
        return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=False))

    return in_c if request.param == "c" else lambda cascade, x: outputs_of(session_of(to_onnx(cascade)), x)


def assert_agrees(outputs, cascade, x):
    expected = cascade.predict(torch.as_tensor(np.asarray(x), dtype=torch.float32))
    for name, values in outputs.items():
        np.testing.assert_allclose(values, getattr(expected, name), rtol=1e-4, atol=2e-5, err_msg=name)


def test_rows_leave_at_the_first_sure_stage_and_bad_ones_get_no_answer(exported):
    out = exported(cascade_of(), [HARD, FIRST, SECOND, [2, 0], FAR, [3, NAN], [NAN, 3], [3, -INF]])
    assert out["label"].tolist() == [-1, 0, 1, 0, -1, -1, -1, -1]
    assert out["stage"].tolist() == [2, 0, 1, 0, 2, 2, 2, 2]
    np.testing.assert_array_equal(out["margin"], [0.75, 3, 2.5, 2, NAN, NAN, NAN, NAN])


def test_every_activation_in_any_topology(exported):
    rng = np.random.default_rng(0)
    # In the last member, every activation has its own path from an input to an output.
    hidden = 8 + np.arange(len(NAMES))
    edges = [*(hidden % 5), *hidden], [*hidden, *(5 + hidden % 3)], np.ones(2 * len(NAMES))
    pool = [
        random_net(rng, 5, 3),
        random_net(rng, 5, 3),
        Member("all", Graph.from_edges(5, 3, *edges, NAMES)),
    ]
    plans = [
        StageSpec("one", Combination((1,)), 1.5),
        StageSpec(
            "three",
            Combination((2, 1, 0), call("sub", variable(0), call("mul", variable(1), variable(2)))),
            3.0,
        ),
        StageSpec("nothing new", Combination((2,)), 0.5),
    ]
    cascade, x = cascade_of(pool, plans, shape=(5,), classes=("a", "b", "c")), rng.normal(size=(400, 5))
    out = exported(cascade, x)
    assert set(out["stage"]) == {0, 1, 2, 3}
    assert_agrees(out, cascade, x)


def test_every_function_at_zero_too(exported):
    pool = [Member("net", Graph.from_edges(2, 1, [k], [2], [1.0])) for k in (0, 1)]
    formula = constant(-0.5)
    for weight, (name, function) in enumerate(FUNCTIONS.items(), start=1):
        term = call(name, *map(variable, range(function.arity)))
        formula = call("add", formula, call("mul", constant(weight), term))
    cascade = cascade_of(pool, [StageSpec("all", Combination((0, 1), formula))], classes=())
    x = [[0, 0], [0, -2], [1.5, 0], [-0.3, 0.7], [2, 1], FAR]
    out = exported(cascade, x)
    assert out["value"][0] == -0.5 + 6 + 8  # the cosine and the exponential
    assert_agrees(out, cascade, x)


def test_overflow_saturates(exported):
    huge = call("exp", call("exp", variable(0)))
    pool = [Member("net", Graph.from_edges(1, 1, [0], [1], [1.0]))]
    plans = [StageSpec("net", Combination((0,), call("div", huge, call("max", huge, constant(1e300)))))]
    out = exported(cascade_of(pool, plans, shape=(1,), classes=()), [[9.0], [NAN]])
    np.testing.assert_array_equal(out["value"], [1, NAN])


def test_dont_know_ties_and_min_margin_defer(exported):
    pool = [Member("net", Graph.from_edges(2, 3, [0, 1], [2, 4], [1.0, 1.0]))]
    x = [[2.0, -1], [2, 3], [0.1, -1], [0, -1], [-1, -2]]
    for min_margin, labels in ((0.0, [0, -1, 0, -1, 1]), (0.1, [0, -1, -1, -1, 1])):
        cascade = cascade_of(pool, [StageSpec("net", Combination((0,)), LARGEST_DECIDES, min_margin)])
        out = exported(cascade, x)
        assert out["label"].tolist() == labels
        assert_agrees(out, cascade, x)


def test_a_margin_that_overflows_is_no_answer(exported):
    pool = [Member("net", Graph.from_edges(2, 2, [0, 0], [2, 3], [1e38, -1e38]))]
    assert exported(cascade_of(pool, [StageSpec("net", Combination((0,)))]), [[1, 0], [3, 0]])[
        "label"
    ].tolist() == [
        0,
        -1,
    ]


def test_nets_without_edges_constant_formulas_and_closed_stages(exported):
    pool = [Member("net", Graph.from_edges(2, 2, [], [], [], bias=[1, 4]))]
    plans = [
        StageSpec("closed", Combination((0,)), INF),
        StageSpec("tie", Combination((0,), constant(2)), 1),
        StageSpec("open", Combination((0,))),
    ]
    out = exported(cascade_of(pool, plans), [FIRST, HARD])
    assert [out[name].tolist() for name in ("label", "stage", "margin")] == [[1, 1], [2, 2], [3, 3]]


@pytest.mark.parametrize("kind", ["mean", "max"])
@pytest.mark.parametrize("size", [(6, 8), (7, 10)])
def test_pooling_and_the_guard_on_raw_pixels(exported, kind, size):
    rng = np.random.default_rng(1)
    dense = Graph.from_edges(24, 2, np.arange(24), 24 + np.arange(24) % 2, rng.normal(size=24))
    plans, pooling = [StageSpec("net", Combination((0,)))], Pooling(kind, 3, 4)
    cascade = cascade_of([Member("net", dense)], plans, shape=(2, *size), pooling=pooling)
    x = rng.normal(size=(20, 2, *size))
    x[:3, 1, 2, 3] = -30, NAN, 30
    out = exported(cascade, x)
    assert out["stage"].tolist() == [1] * 3 + [0] * 17
    assert_agrees(out, cascade, x)


def test_the_guard_sees_each_pixel_of_a_large_image_though_no_net_reads_it(exported):
    graph = Graph.from_edges(400, 2, [0], [400], [1.0])
    cascade = cascade_of([Member("net", graph)], [StageSpec("net", Combination((0,)))], shape=(1, 20, 20))
    values, places = [21, -21, 21.01, -21.01, NAN, INF, -INF], [1, 17, 200, 399]
    x = np.ones((len(places), len(values), 400))
    x[np.arange(len(places)), :, places] = values
    assert exported(cascade, x.reshape(-1, 1, 20, 20))["stage"].tolist() == [0, 0, 1, 1, 1, 1, 1] * 4


def test_nets_of_unequal_depth_and_mixed_activations_on_many_inputs(exported):
    rng, pool = np.random.default_rng(2), []
    for depth in (1, 3, 6):
        layers = np.r_[303 + np.arange(3 * depth), 300:303].reshape(-1, 3)
        source = np.r_[rng.choice(300, layers.size, replace=False), layers[:-1].ravel()]
        target, names = np.r_[layers.ravel(), layers[1:].ravel()], list(rng.choice(NAMES, 3 * depth))
        pool.append(
            Member("net", Graph.from_edges(300, 3, source, target, rng.normal(size=len(source)), names))
        )
    formula = call("add", variable(0), call("sub", variable(1), variable(2)))
    plans = [StageSpec("all", Combination((0, 1, 2), formula))]
    cascade, x = cascade_of(pool, plans, shape=(300,), classes=tuple("abc")), rng.normal(size=(20, 300))
    assert_agrees(exported(cascade, x), cascade, x)


def test_a_net_that_reads_few_of_many_inputs(exported):
    graph = Graph.from_edges(70_000, 2, [69_999, 300], [70_000, 70_001], [2.0, -1.0])
    x = np.zeros((1, 1, 350, 200))
    x.flat[[69_999, 300]] = 1.5, 0.25
    cascade = cascade_of([Member("net", graph)], [StageSpec("net", Combination((0,)))], shape=x.shape[1:])
    assert exported(cascade, x)["margin"].tolist() == [3.25]


def test_a_node_that_reads_only_a_constant_one(exported):
    # Node 5 is sigmoid(0) = 0.5, node 4 is relu(6 x 0.5), and the first output adds x0 to that.
    graph = Graph.from_edges(2, 2, [5, 4, 0], [4, 2, 2], [6.0, 1.0, 1.0], ["relu", "sigmoid"])
    cascade = cascade_of([Member("net", graph)], [StageSpec("net", Combination((0,)))])
    assert exported(cascade, [[1.0, 0.0]])["margin"].tolist() == [4]


@pytest.mark.parametrize("activation", ["relu", "sigmoid"])
def test_wide_layers_of_local_nodes_run_as_stacks_of_small_matrices(exported, activation):
    rng = np.random.default_rng(0)
    first, second = 503 + np.arange(600), 1103 + np.arange(300)
    near = [(rng.integers(490, size=(600, 1)), first), (first[rng.integers(590, size=(300, 1))], second)]
    source = np.concatenate([*((start + np.array([0, 2, 3, 7])).ravel() for start, _ in near), second])
    target = np.concatenate([*(nodes.repeat(4) for _, nodes in near), 500 + second % 3])
    weight, bias = rng.normal(0, 0.3, len(source)), rng.normal(0, 0.3, 903)
    pool = [Member("net", Graph.from_edges(500, 3, source, target, weight, activation, bias))]
    cascade = cascade_of(pool, [StageSpec("net", Combination((0,)))], shape=(500,), classes=tuple("abc"))
    x = rng.normal(size=(9, 500))
    assert_agrees(exported(cascade, x), cascade, x)
    assert to_onnx(cascade).ByteSize() < 300_000  # two dense layers would take over 1 MB


class Centring(nn.Module):
    """Its scores depend on the whole batch, and so show which rows it was given."""

    def forward(self, x):
        return x - x.sum(0) + torch.tensor([0.0, 7.0])


@pytest.fixture(scope="module")
def routed():
    return to_onnx(cascade_of(fallback=Centring()))


@pytest.mark.parametrize(
    "rows",
    [[], [FIRST], [HARD], [FIRST, SECOND], [HARD, HARD], [SECOND, HARD, [NAN, 0], FIRST, FAR], [[INF, 0]]],
)
def test_onnx_takes_any_batch(routed, rows):
    x = np.reshape(rows, (-1, 2))
    assert_agrees(outputs_of(session_of(routed), x), cascade_of(fallback=Centring()), x)


def test_the_onnx_fallback_runs_only_on_deferred_rows(routed, tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = session_of(routed, options)
    outputs_of(session, [FIRST, SECOND])
    assert outputs_of(session, [FIRST, HARD, SECOND, [1, 0]])["scores"][1].tolist() == [-1, 7]
    session.end_profiling()
    events = json.loads(next(tmp_path.iterdir()).read_text())
    sums = [
        one for one in events if one["name"].startswith("fallback/") and one["args"]["op_name"] == "ReduceSum"
    ]
    assert [one["args"]["input_type_shape"][0] for one in sums] == [{"float": [2, 2]}]


def test_onnx_names_the_classes_and_no_file_of_this_machine(routed):
    notes = {entry.key: json.loads(entry.value) for entry in routed.metadata_props}
    assert notes == {"classes": ["a", "b"], "stages": ["net0", "ensemble"]}
    assert b".py" not in routed.SerializeToString()


class Roots(nn.Module):
    def forward(self, x):
        return x.sqrt()


def test_without_stages_onnx_is_the_fallback_and_c_is_refused():
    cascade = cascade_of(plans=[], fallback=Roots())
    session = session_of(to_onnx(cascade))
    assert outputs_of(session, [FIRST, [NAN, 0], [0, 1], [4, -1]])["label"].tolist() == [0, -1, 1, -1]
    assert outputs_of(session, np.zeros((0, 2)))["scores"].shape == (0, 2)
    with pytest.raises(InputError, match="no evolved stage"):
        to_c(cascade)


class OneLogit(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1).sum(1, keepdim=True).squeeze()


def test_a_users_fallback_is_exported_with_its_transform_and_class_order():
    reading = Reading(columns=[1, 0], probabilities=False, threshold=0.5)
    fallback = Frozen(OneLogit(), Normalize([1.0, 0.0], [2.0, 4.0]), reading)
    session = session_of(to_onnx(cascade_of(fallback=fallback, shape=(2, 1, 1))))
    for rows, scores in (([HARD], [[-3 / 32, 3 / 32]]), ([HARD, FAR], [[-3 / 32, 3 / 32], [63.5, -63.5]])):
        assert outputs_of(session, np.reshape(rows, (-1, 2, 1, 1)))["scores"].tolist() == scores


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Looping(nn.Module):
    def forward(self, x):
        return torch.stack([x[row] for row in range(len(x))])


@pytest.mark.parametrize(("fallback", "cause"), [(Branching(), "cannot export"), (Looping(), "batch size")])
def test_a_fallback_that_cannot_be_exported_gets_a_short_message(fallback, cause, capfd):
    with pytest.raises(InputError, match=cause) as caught:
        to_onnx(cascade_of(fallback=fallback))
    assert len(str(caught.value)) < 350 and capfd.readouterr() == ("", "")


def test_class_names_stay_text_in_c(tmp_path):
    names = ('"); exit(1); /* \\', "*/ ??/\n#error é7 %s {0}")
    library = compiled(to_c(cascade_of(classes=names), "2 */ données"), tmp_path)
    name_of = library.model_2_donn_es_class_name
    name_of.restype = ctypes.c_char_p
    assert [name_of(index) for index in (-1, 0, 1, 2)] == [None, *map(str.encode, names), None]


def test_the_command_exports_a_saved_run_and_replaces_only_its_own_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rng, shape = np.random.default_rng(2), (1, 8, 8)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        fallback = DenseNetwork.built_in("cnn", shape, 2)
    plans = [StageSpec("net", Combination((0,)), 2.0)]
    cascade = cascade_of(
        [random_net(rng, 16, 2, ["relu"])], plans, fallback, shape, pooling=Pooling("max", 4, 4)
    )
    for name, content in {**model_files(cascade), "report.json": b"{}", "main.c": b"int main;"}.items():
        (tmp_path / name).write_bytes(content)

    for output in ("new (1)/é=1.onnx", "new (1)/é=1.onnx", "digits.c", "digits.c"):
        assert main(["export", "run_dir=.", f"output={output}"]) == 0
    assert "int digits_predict(const float *x, int *stage, float *margin);" in capsys.readouterr().out
    x, session = rng.normal(size=(50, *shape)), session_of(onnx.load("new (1)/é=1.onnx"))
    assert set(outputs_of(session, x)["stage"]) == {0, 1}
    assert_agrees(outputs_of(session, x), cascade, x)
    assert outputs_of(session, x[:0])["scores"].shape == (0, 2)

    for output, cause in (("main.c", "did not write it"), ("model.json", "must end in .onnx")):
        assert main(["export", "run_dir=.", f"output={output}"]) == 2
        assert cause in capsys.readouterr().err
    assert (tmp_path / "main.c").read_bytes() == b"int main;"

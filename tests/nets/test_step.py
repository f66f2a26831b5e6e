"""Recurrent nets, `step` and the exports of one net, against a naive interpreter."""

import ctypes
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import onnxruntime
import pytest
import torch
from torch._subclasses import FakeTensorMode

from neuroevo import Graph, GraphBatch, InputError, PopulationNet, SparseNet, export
from neuroevo.nets import cpu_step, step
from neuroevo.nets.activations import ACTIVATIONS
from neuroevo.nets.operations import NAMES

SMOOTH = ("tanh", "sigmoid", "gaussian", "sine", "identity")


def random_graph(rng, names=NAMES, late=0.3, n_inputs=3, n_outputs=2):
    """Any node may feed any other: at once if it comes earlier in a random order, or with a delay."""
    n_hidden = rng.integers(6)
    rank = np.r_[np.full(n_inputs, -1), rng.permutation(n_outputs + n_hidden)]
    source, target, delayed = np.indices((len(rank), len(rank), 2)).reshape(3, -1)
    chance = np.where(delayed, late * rng.integers(2), 0.6 * (rank[source] < rank[target]))
    kept = rng.permutation(np.flatnonzero((target >= n_inputs) & (rng.random(len(source)) < chance)))
    weight, bias = rng.normal(0, 0.5, len(kept)), rng.normal(0, 0.5, n_outputs + n_hidden)
    hidden = list(rng.choice(names, n_hidden))
    return Graph.from_edges(
        n_inputs, n_outputs, source[kept], target[kept], weight, hidden, bias, delayed[kept]
    )


def interpreted(graph, inputs):
    """`[steps, N, inputs]` to `[steps, N, outputs]`, node by node."""
    before, outputs, first = {}, [], graph.n_inputs
    for x in inputs.double():
        now = dict(enumerate(x.T))

        def value(node, now=now, before=before, x=x):
            if node not in now:
                total = torch.full_like(x[:, 0], graph.bias[node - first])
                for edge in np.flatnonzero(graph.target == node):
                    source = graph.source[edge]
                    read = before.get(source, 0) if graph.delayed[edge] else value(source)
                    total = total + float(graph.weight[edge]) * read
                now[node] = torch.empty_like(total)
                ACTIVATIONS[graph.activation[node - first]].apply(total, now[node])
            return now[node]

        outputs.append(torch.stack([value(first + node) for node in range(len(graph.bias))], 1))
        before = now
    return torch.stack(outputs)[..., : graph.n_outputs].float()


def stepped(net, inputs):
    state, outputs = None, []
    for x in inputs:
        y, state = net.step(x, state)
        outputs.append(torch.as_tensor(y))
    return torch.stack(outputs)


@pytest.fixture(scope="module")
def graphs():
    rng = np.random.default_rng(0)
    return [random_graph(rng) for _ in range(24)]


def inputs_for(graphs, rows, steps=4):
    return torch.randn(steps, len(graphs), rows, 3, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("way", ["compiled", "in parts", "torch"])
@pytest.mark.parametrize("rows", [1, 17, 20])
def test_a_population_steps_as_the_interpreter_does(graphs, rows, way, monkeypatch):
    if way == "torch":
        monkeypatch.setattr(step, "_cpu_kernel", lambda: None)
    if way == "in parts":
        monkeypatch.setattr(cpu_step, "PART_SLOTS", 40)
    x = inputs_for(graphs, rows)
    expected = torch.stack([interpreted(graph, x[:, place]) for place, graph in enumerate(graphs)], 1)
    torch.testing.assert_close(stepped(PopulationNet(graphs), x), expected, atol=1e-4, rtol=1e-4)


def test_a_net_gives_the_same_bits_alone_on_one_row_from_numpy_and_in_numba(graphs):
    x = inputs_for(graphs, 5)
    nets = PopulationNet(graphs)
    together, compiled = stepped(nets, x), nets.compiled()
    for place, graph in enumerate(graphs):
        assert torch.equal(stepped(SparseNet(graph), x[:, place, 2:3].numpy()), together[:, place, 2:3])
        state, y = np.zeros(compiled.n_state, np.float32), np.zeros(2, np.float32)
        for row in x[:, place, 2].numpy():
            cpu_step.step_one(compiled, place, row, state, y)
        assert y.tolist() == together[-1, place, 2].tolist()
    with pytest.raises(ValueError, match="position"):
        cpu_step.step_one(compiled, len(graphs), row, state, y)


def test_calling_a_net_takes_its_first_step_and_pruning_changes_nothing(graphs):
    x, nets = inputs_for(graphs, 3), PopulationNet(graphs)
    torch.testing.assert_close(nets(x[0, 0]), nets.step(x[0, :1].expand(len(nets), -1, -1))[0])
    assert torch.equal(stepped(PopulationNet([one.pruned() for one in graphs]), x), stepped(nets, x))
    np.testing.assert_array_equal(nets.graphs.weight, GraphBatch.of(graphs).weight)


def test_gradients_flow_through_time():
    rng = np.random.default_rng(1)
    nets = PopulationNet([random_graph(rng, SMOOTH) for _ in range(3)])
    x = inputs_for(nets, 2, steps=3).requires_grad_()
    compiled = torch.autograd.grad(stepped(nets, x)[-1].sum(), [nets.numbers, x])
    assert compiled[1][0].any()

    nets, x = nets.double(), x.detach().double().requires_grad_()
    assert torch.autograd.gradcheck(lambda _, x: stepped(nets, x)[-1], [nets.numbers, x], fast_mode=True)
    exact = torch.autograd.grad(stepped(nets, x)[-1].sum(), [nets.numbers, x])
    torch.testing.assert_close(compiled, exact, check_dtype=False, atol=1e-4, rtol=1e-4)


def test_feedback_that_explodes_gives_no_nan():
    graph = Graph.from_edges(1, 2, [0, 1, 1, 2], [1, 1, 2, 2], [1, 9, 9, -9], delayed=[0, 1, 1, 1])
    assert stepped(SparseNet(graph), np.ones((200, 1, 1))).isfinite().all()


def test_neat_python_agrees_where_every_edge_but_the_inputs_is_delayed():
    neat, rng = pytest.importorskip("neat"), np.random.default_rng(0)
    source, target = np.argwhere(rng.random((7, 4)) < 0.7).T + np.array([[0], [3]])
    weight, bias = rng.normal(0, 0.5, len(source)), rng.normal(size=4)
    graph = Graph.from_edges(3, 2, source, target, weight, "relu", bias, source >= 3)
    nodes = [
        (node, (lambda z: max(z, 0)) if node > 4 else float, sum, bias[node - 3], 1, list(links))
        for node in range(3, 7)
        for links in [zip(source[target == node], weight[target == node], strict=True)]
    ]
    peer, x = neat.nn.RecurrentNetwork([0, 1, 2], [3, 4], nodes), rng.normal(size=(6, 1, 3))
    np.testing.assert_allclose(stepped(SparseNet(graph), x)[:, 0], [peer.activate(row[0]) for row in x], 1e-4)


@pytest.fixture(params=["recurrent", "feed-forward", "without edges"])
def single(request, graphs):
    kinds = {kind: [one for one in graphs if one.recurrent == kind] for kind in (True, False)}
    graph = max(kinds[request.param == "recurrent"], key=lambda one: one.macs)
    graph = graph.with_edges(np.arange(0)) if request.param == "without edges" else graph
    x = inputs_for([graph], 2)[:, 0]
    return SparseNet(graph), x.numpy(), interpreted(graph, x).numpy()


def test_a_net_runs_in_onnx(single, tmp_path):
    net, inputs, expected = single
    export(net, tmp_path / "net.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    state = [np.zeros((2, one.shape[1]), np.float32) for one in session.get_inputs()[1:]]
    for x, wanted in zip(inputs, expected, strict=True):
        y, *state = session.run(None, dict(zip(("x", "state"), (x, *state), strict=False)))
        np.testing.assert_allclose(y, wanted, atol=1e-5)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler, as cc")
def test_a_net_runs_in_c(single, tmp_path):
    net, inputs, expected = single
    export(net, tmp_path / "my net.c")
    flags = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, "my net.c", "-o", "net.so", "-lm"], cwd=tmp_path, check=True)
    library, y, state = ctypes.CDLL(tmp_path / "net.so"), np.zeros(2, np.float32), np.zeros(99, np.float32)
    for x, wanted in zip(inputs[:, 0], expected[:, 0], strict=True):
        if net.graph.recurrent:
            library.my_net_step(x.ctypes, state.ctypes, y.ctypes)
        else:
            library.my_net_predict(x.ctypes, y.ctypes)
        np.testing.assert_allclose(y, wanted, atol=1e-5)


def test_a_net_is_saved_and_draws_itself(single, tmp_path):
    net, inputs, expected = single
    net.save(tmp_path / "net")
    np.testing.assert_allclose(stepped(SparseNet.load(tmp_path / "net"), inputs), expected, atol=1e-5)
    net.draw(tmp_path / "net.svg", names=["a", "b", "c", "<left & up>", "right"])
    svg, graph = ElementTree.parse(tmp_path / "net.svg"), net.graph.pruned()
    dashes = [one.get("stroke-dasharray") != "none" for one in svg.iterfind("{*}path")]
    assert sorted(dashes) == sorted(graph.delayed) and "<left & up>" in svg.getroot().itertext()


def test_pytorch_can_follow_a_net_and_leaves_it_whole(graphs):
    net, x = SparseNet(graphs[0]), inputs_for(graphs, 2)[:, 0]
    torch.testing.assert_close(torch.export.export(net, (x[0],)).module()(x[1]), net(x[1]))
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert net.step(torch.zeros(5, 3))[0].shape == (5, 2)
    stepped(net, x).sum().backward()
    assert net.numbers.grad.any()


def test_bad_input_is_named(graphs, tmp_path):
    with pytest.raises(InputError, match=r"\.onnx or \.c"):
        export(SparseNet(graphs[0]), tmp_path / "net.pt")
    with pytest.raises(InputError, match="not a net"):
        SparseNet.load(tmp_path / "missing")
    nets = PopulationNet(graphs)
    with pytest.raises(InputError, match=r"\[24 nets, N, 3\]"):
        nets.step(torch.zeros(24, 3))
    with pytest.raises(InputError, match="state=None"):
        nets.step(torch.zeros(24, 2, 3), nets.step(torch.zeros(24, 1, 3))[1])
    with pytest.raises(InputError, match="cycle"):
        Graph.from_edges(1, 1, [1], [1], [1.0], delayed=[False])
    with pytest.raises(InputError, match="True or False"):
        Graph.from_edges(1, 1, [0, 1], [1, 1], [1.0, 1.0], delayed=[True])


def test_what_is_no_array_or_no_graph_is_named(graphs):
    nets, net, x = PopulationNet(graphs), SparseNet(graphs[0]), torch.zeros(2, 3)
    for misuse, cause in [
        (lambda: net.step(x, net.step(x)), "y, state ="),
        (lambda: net.step((np.zeros(3), {})), "this tuple"),
        (lambda: nets([[0, 1, 2], [3]]), "equal lengths"),
        (lambda: nets(torch.zeros(24, 2, 3)), r"nets\.step"),
        (lambda: SparseNet(nets.graphs), "not a GraphBatch"),
        (lambda: PopulationNet([net]), "not a SparseNet"),
    ]:
        with pytest.raises(InputError, match=cause):
            misuse()


def test_flipped_arrays_and_a_state_with_a_gradient_are_taken(graphs):
    net, x = SparseNet(graphs[0]), inputs_for(graphs, 4)[0, 0]
    flipped, state = x.flip(0).numpy()[::-1], net.step(x)[1]
    np.testing.assert_array_equal(net(flipped), net(x).detach())
    np.testing.assert_array_equal(net.step(flipped, state)[0], net.step(x, state)[0].detach())

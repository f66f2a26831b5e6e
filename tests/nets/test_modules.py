"""The compiled modules against an interpreter that handles one node and one edge at a time."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from neuroevo import Graph, InputError, PopulationNet, SparseNet
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.operations import NAMES
from neuroevo.nets.topology import stable_order

FORMULAS = {
    "identity": lambda z: z,
    "relu": lambda z: torch.where(z > 0, z, 0),
    "sigmoid": lambda z: 1 / (1 + torch.exp(-z)),
    "bipolar_sigmoid": lambda z: 2 / (1 + torch.exp(-z)) - 1,
    "tanh": lambda z: 2 / (1 + torch.exp(-2 * z)) - 1,
    "gaussian": lambda z: torch.exp(-(z**2) / 2),
    "gaussian_complement": lambda z: 1 - torch.exp(-(z**2) / 2),
    "step": lambda z: torch.where(z > 0, 1.0, 0.0) + 0 * z,
    "sine": torch.sin,
    "abs": lambda z: z * z.sign(),
    "ramp": lambda z: torch.where(z <= 0, 0, torch.where(z >= 1, 1, z)),
    "bipolar_ramp": lambda z: torch.where(z.abs() < 1, z, z.sign()),
    "square": lambda z: torch.where(z.abs() < 1, z * z, 1),
    "cube": lambda z: torch.where(z.abs() < 1, z * z * z, z.sign()),
    "exp": lambda z: torch.exp(torch.where(z < 1, z, 1)),
}
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]


def interpret(graph, x, weight, bias):
    known = {node: x[:, node] for node in range(graph.n_inputs)}

    def value(node):
        if node not in known:
            total = bias[node - graph.n_inputs].expand(len(x))
            for edge in np.flatnonzero(graph.target == node):
                total = total + weight[edge] * value(int(graph.source[edge]))
            known[node] = FORMULAS[NAMES[graph.activation[node - graph.n_inputs]]](total)
        return known[node]

    return torch.stack([value(graph.n_inputs + k) for k in range(graph.n_outputs)], dim=1)


def random_graph(rng, n_inputs, n_outputs):
    """Any order of outputs and hidden nodes, so that outputs feed other nodes too."""
    n_hidden = int(rng.integers(0, 7))
    order = np.concatenate([np.arange(n_inputs), n_inputs + rng.permutation(n_outputs + n_hidden)])
    early, late = np.triu_indices(len(order), 1)
    chosen = rng.permutation(np.flatnonzero((late >= n_inputs) & (rng.random(len(late)) < rng.random())))
    return Graph.from_edges(
        n_inputs,
        n_outputs,
        order[early[chosen]],
        order[late[chosen]],
        rng.normal(0, 0.7, len(chosen)),
        list(rng.choice(NAMES, n_hidden)),
        rng.normal(size=n_outputs + n_hidden),
    )


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(1, 4), st.integers(1, 3), st.sampled_from([1, 5, 1100]))
def test_outputs_and_gradients_match_the_interpreter(device, seed, n_inputs, n_outputs, n_rows):
    rng = np.random.default_rng(seed)
    graphs = [random_graph(rng, n_inputs, n_outputs) for _ in range(3)]
    x = torch.tensor(rng.normal(size=(n_rows, n_inputs)), requires_grad=True)
    mix = torch.tensor(rng.normal(size=(3, n_rows, n_outputs)))
    weights = [torch.tensor(g.weight, dtype=torch.float64, requires_grad=True) for g in graphs]
    biases = [torch.tensor(g.bias, dtype=torch.float64, requires_grad=True) for g in graphs]
    expected = torch.stack([interpret(g, x, w, b) for g, w, b in zip(graphs, weights, biases, strict=True)])
    for_x, *for_numbers = torch.autograd.grad(
        (expected * mix).sum(), [x, *weights, *biases], materialize_grads=True
    )

    net = PopulationNet(graphs).double().to(device)
    outputs = net(x.to(device)).cpu()
    (outputs * mix).sum().backward()

    torch.testing.assert_close(outputs, expected)
    torch.testing.assert_close(x.grad, for_x)
    np.testing.assert_allclose(
        np.concatenate(net.split(net.numbers.grad)), torch.cat(for_numbers), rtol=1e-5, atol=1e-6
    )


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 2**32))
def test_pruning_and_folding_keep_the_function(seed):
    rng = np.random.default_rng(seed)
    graph = random_graph(rng, 3, 2)
    x = torch.tensor(rng.normal(size=(8, 3)), dtype=torch.float32)
    centre, scale = rng.normal(size=3), rng.uniform(0.5, 2, 3)
    expected = SparseNet(graph)(x)

    torch.testing.assert_close(SparseNet(graph.pruned())(x), expected)
    raw = (x * torch.tensor(scale) + torch.tensor(centre)).float()
    torch.testing.assert_close(
        SparseNet(graph.reading_raw(centre, scale))(raw), expected, atol=1e-4, rtol=1e-4
    )
    batch = GraphBatch.of([graph, graph.pruned()])
    assert batch.macs.tolist() == [len(graph.pruned().weight)] * 2
    assert batch.n_inputs_read.tolist() == [len(set(graph.pruned().source) & {0, 1, 2})] * 2


def test_a_hidden_node_without_inputs_gives_its_activated_bias():
    graph = Graph.from_edges(1, 1, [2], [1], [4.0], "sigmoid", bias=[1.0, 0.0])
    assert SparseNet(graph)(torch.tensor([[7.0], [-7.0]])).tolist() == [[3.0], [3.0]]


def test_a_net_that_has_trained_can_be_sent_to_another_process():
    net = SparseNet(Graph.from_edges(1, 1, [0, 2], [2, 1], [1.0, 4.0], "sigmoid"))
    net(torch.ones(2, 1)).sum().backward()
    assert pickle.loads(pickle.dumps(net))(torch.zeros(1, 1)).item() == 2


def test_dead_ends_cost_nothing():
    assert Graph.from_edges(2, 1, [0, 1, 3], [2, 3, 4], [1, 1, 1]).macs == 1


def test_it_learns_xor_with_an_ordinary_optimiser():
    source, target = [0, 1] * 4 + [3, 4, 5, 6], [3, 3, 4, 4, 5, 5, 6, 6] + [2] * 4
    net = SparseNet(Graph.from_edges(2, 1, source, target, np.random.default_rng(0).normal(size=12), "tanh"))
    x, y = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]]), torch.tensor([[0.0], [1], [1], [0]])
    optimiser = torch.optim.Adam(net.parameters(), lr=0.05)
    for _ in range(200):
        optimiser.zero_grad()
        (net(x) - y).square().mean().backward()
        optimiser.step()
    torch.testing.assert_close(SparseNet(net.graph)(x), y, atol=0.05, rtol=0)


def test_an_empty_batch_gives_an_empty_result():
    assert SparseNet(Graph.from_edges(2, 3, [0], [2], [1.0]))(torch.empty(0, 2)).shape == (0, 3)


class LargestAllocation(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize(("n_inputs", "n_rows"), [(784, 2_000), (4, 100_000)])
def test_memory_follows_the_tile_not_the_rows_or_a_dense_matrix(n_inputs, n_rows):
    hidden = n_inputs + 1 + np.arange(3_000)
    source, target = np.r_[hidden % n_inputs, hidden], np.r_[hidden, np.full(3_000, n_inputs)]
    net, x = (
        SparseNet(Graph.from_edges(n_inputs, 1, source, target, np.ones(6_000))),
        torch.ones(n_rows, n_inputs),
    )
    with LargestAllocation() as watch:
        outputs = net(x)
    assert outputs.unique().tolist() == [3_000]
    assert watch.largest <= 2**20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([3, 4], [4, 3], [1, 1]), "cycle"),
        (([3], [3], [1]), "cycle"),
        (([2], [0], [1]), "ends at input 0"),
        (([0, 0], [2, 2], [1, 1]), "same pair"),
        (([0], [2], [1, 2]), "one entry for each edge"),
        (([0.5], [2], [1]), "node numbers"),
        (([0], [2], [np.nan]), "finite"),
        (([0], [3], [1], "unheard_of"), "Choose from identity"),
    ],
)
def test_bad_edges_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        Graph.from_edges(2, 1, *arguments)


def test_a_wrong_width_is_named():
    with pytest.raises(InputError, match=r"\[N, 2\], not \[4, 3\]"):
        SparseNet(Graph.from_edges(2, 1, [0], [2], [1.0]))(torch.zeros(4, 3))


def test_parts_slabs_and_a_large_result_change_no_output_or_gradient(monkeypatch):
    rng = np.random.default_rng(0)
    graphs = [random_graph(rng, 3, 2) for _ in range(12)]
    x = torch.tensor(rng.normal(size=(1100, 3)), dtype=torch.float32)
    for name, value in (("CPU_PART", 16), ("CPU_SLAB", 3), ("HUGE_BYTES", 1)):
        monkeypatch.setattr(f"neuroevo.nets.schedule.{name}", value)
    net = PopulationNet(graphs).double()
    outputs = net(x.double())
    outputs.square().mean().backward()

    numbers = [[torch.tensor(a).double().requires_grad_() for a in (g.weight, g.bias)] for g in graphs]
    expected = torch.stack([interpret(g, x.double(), *own) for g, own in zip(graphs, numbers, strict=True)])
    weights, biases = zip(*numbers, strict=True)
    slopes = torch.autograd.grad(expected.square().mean(), [*weights, *biases], materialize_grads=True)
    torch.testing.assert_close(outputs, expected)
    np.testing.assert_allclose(np.concatenate(net.split(net.numbers.grad)), torch.cat(slopes), atol=1e-6)


@pytest.mark.parametrize("largest", [0, 5, 2**62])
def test_stable_order_is_numpys_stable_argsort(largest):
    keys = np.random.default_rng(0).choice([0, largest // 2, largest], 100)
    assert stable_order(keys).tolist() == np.argsort(keys, kind="stable").tolist()

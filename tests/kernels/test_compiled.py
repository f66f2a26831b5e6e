"""Compiled serving against the eager path, which other tests hold to worked values."""

import copy
import dataclasses
import io
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from neuroevo import Cascade, Graph, PopulationNet
from neuroevo.cascade import compiled, dispatch
from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import Member
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.models.dense import DenseNetwork
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import StageSpec
from neuroevo.data.pooling import Pooling
from neuroevo.gp.formula import FUNCTIONS, call, constant, variable
from neuroevo.nets.operations import NAMES

CONTINUOUS = [name for name in NAMES if name != "step"]  # rounding may tip a step either way
SPECIAL = [0, 1e-30, 1e-4, 0.2, 0.26, 0.9, 1, 3, 17, 87, 89, 104, 1e20, 3e38]


def random_net(rng, n_inputs, n_outputs):
    """Edges follow a random order of the nodes, so outputs feed other nodes, and some nodes are dead."""
    order = np.r_[np.arange(n_inputs), n_inputs + rng.permutation(n_outputs + len(CONTINUOUS))]
    source, target = np.nonzero(np.triu(rng.random((len(order), len(order))) < rng.uniform(0.02, 0.4), 1))
    source, target = order[source[target >= n_inputs]], order[target[target >= n_inputs]]
    weight, bias = rng.normal(0, 0.4, len(source)), rng.normal(0, 0.5, len(order) - n_inputs)
    return Graph.from_edges(n_inputs, n_outputs, source, target, weight, CONTINUOUS, bias)


def random_cascade(seed=0, shape=(20,), pooling=None, dont_know=False, dense=False, fallback=True):
    rng = np.random.default_rng(seed)
    signature = Signature(shape=shape, classes=tuple("abc"), n_outputs=3 + dont_know, pooling=pooling)
    pool = [Member(f"net{k}", random_net(rng, signature.n_inputs, signature.n_outputs)) for k in range(3)]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        last = nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(shape)), 3)).requires_grad_(False)
        pool.append(
            Member("mlp", DenseNetwork.built_in("mlp", signature.pooled_shape, 3).requires_grad_(False))
        )
    blend = call("add", call("mul", constant(0.5), variable(0)), variable(1))
    plans = [
        StageSpec("one", Combination((1,)), 1.2, min_margin=0.2 * dont_know),
        StageSpec("two", Combination((2,)), 1.2),
        *[StageSpec("dense", Combination((3,)), 0.1)] * dense,
        StageSpec("blend", Combination((1, 0), blend), 1.0),
        StageSpec("nothing new", Combination((2,)), 0.6),
    ]
    guard = Guard.around(torch.stack([torch.full(shape, -1.0), torch.full(shape, 1.0)]))
    return Cascade(signature, guard, pool, plans, last if fallback else None, 1000)


def rows(count, shape=(20,), seed=0):
    """One in eight is far away, or not finite."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, int(np.prod(shape))))
    odd = np.flatnonzero(rng.random(count) < 0.125)
    x[odd, rng.integers(x.shape[1], size=len(odd))] = rng.choice([50, -50, np.nan, np.inf], len(odd))
    return torch.tensor(x).float().view(count, *shape)


def assert_as_eager(cascade, x, rtol=1e-4, atol=2e-5):
    eager, own = copy.deepcopy(cascade).cpu(), x.to(cascade.guard.low.device)
    eager.compiled = False
    for found, expected in zip(cascade.predict(own), eager.predict(x.cpu()), strict=True):
        assert found.device == own.device
        torch.testing.assert_close(found.cpu(), expected, rtol=rtol, atol=atol, equal_nan=True)
    assert cascade._compiled and not eager._compiled


def same_bits(one, other):
    for found, expected in zip(one, other, strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


INPUTS = [
    *(((size,), None) for size in (1, 15, 16, 37)),
    ((2, 3, 5), None),
    ((2, 9, 20), Pooling("mean", 4, 7)),
    ((1, 6, 7), Pooling("max", 4, 3)),
]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.integers(0, 999), st.sampled_from(INPUTS), st.sampled_from([0, 1, 2, 17, 100]), *[st.booleans()] * 3
)
def test_any_cascade_gives_the_eager_answers(device, seed, inputs, count, dont_know, dense, fallback):
    cascade = random_cascade(seed, *inputs, dont_know, dense, fallback).to(device)
    assert_as_eager(cascade, rows(count, inputs[0], seed))


@pytest.mark.parametrize(
    ("inputs", "dont_know", "dense", "fallback"),
    [(INPUTS[3], True, False, True), (INPUTS[5], False, True, True), (INPUTS[6], False, False, False)],
)
def test_a_few_rows_of_every_fate(device, inputs, dont_know, dense, fallback):
    cascade, x = random_cascade(0, *inputs, dont_know, dense, fallback), rows(300, inputs[0])
    cascade.compiled = False
    found = cascade.predict(x)
    kinds = torch.stack([found.stage, found.macs, found.answered], 1)
    _, firsts = np.unique(kinds.numpy(), axis=0, return_index=True)
    assert len(firsts) >= 5
    cascade.compiled = True
    assert_as_eager(cascade.to(device), x[firsts])


def test_a_few_rows_of_a_step(device, request):
    ends = [0, 1, 3, 3, 4, 2, 0], [3, 4, 3, 4, 2, 2, 2]
    late, weights = [0, 0, 1, 0, 0, 1, 1], [0.5, -1, 0.7, 2, 1.5, 3, -0.3]
    graphs = [
        Graph.from_edges(2, 1, *ends, weights, ["tanh", "abs"], [0.1, 0.2, 0.3], late),
        Graph.from_edges(2, 1, [1], [2], [2.0]),
        Graph.from_edges(2, 1, [0, 3, 3], [3, 3, 2], weights[:3], "sigmoid", delayed=[0, 1, 0]),
    ]
    nets, x = PopulationNet(graphs, device).requires_grad_(False), torch.arange(198.0).sin().view(3, 33, 2)
    state = torch.linspace(-1, 1, 3 * 33 * 3).view(3, 33, 3)
    state[0, 0] = 1e18
    given = nets.numbers, x.to(device), state.to(device)
    if request.node.callspec.id == "numba":
        found = nets.step(*given[1:])
    else:
        found = nets._stepper.on_gpu(import_module("neuroevo.nets.triton_step"), *given)
    torch.testing.assert_close(found, nets._stepper.through_torch(*given))


def test_a_few_rows_through_every_operation_at_once(device):
    values = torch.tensor([0, -1e-30, 0.26, -0.9, 3, -89, 104, 3e38, -3e38])
    n, wide = len(values), torch.full((2 * len(values),), torch.finfo().max)
    signature = Signature(shape=(2 * n,), classes=tuple("abcdefghi"), n_outputs=n)
    pool = [
        Member("net", Graph.from_edges(2 * n, n, start + np.arange(n), 2 * n + np.arange(n), np.ones(n)))
        for start in (0, n)
    ]
    x = torch.cat([values, values.roll(4)])[None]
    for name, function in FUNCTIONS.items():
        plan = StageSpec(name, Combination((0, 1), call(name, *map(variable, range(function.arity)))))
        assert_as_eager(Cascade(signature, Guard(-wide, wide), pool, [plan]).to(device), x, 2e-6, 1e-37)

    size = n * len(NAMES)
    outputs, hidden = n + np.arange(size), n + size + np.arange(size)
    edges = np.r_[np.arange(size) % n, hidden], np.r_[hidden, outputs], np.ones(2 * size)
    net = Member("net", Graph.from_edges(n, size, *edges, np.repeat(NAMES, n).tolist()))
    signature = Signature(shape=(n,), classes=tuple(map(str, range(size))), n_outputs=size)
    cascade = Cascade(signature, Guard(-wide[:n], wide[:n]), [net], [StageSpec("all", Combination((0,)))])
    assert_as_eager(cascade.to(device), values[None], 2e-6, 2e-7)


def test_a_few_rows_of_a_regression_that_overflows(device):
    cascade = one_stage([Graph.from_edges(1, 1, [0], [1], [2.0])], variable(0), 1)
    cascade.signature = dataclasses.replace(cascade.signature, target_offset=1e9)
    cascade.fallback = nn.Identity()
    assert_as_eager(cascade.to(device), torch.tensor([[0.25], [3e38], [torch.nan]]), 0, 0)


@pytest.mark.parametrize("count", [1, 3, 7, 20])
def test_stages_that_read_scattered_inputs_through_wide_layers(device, count):
    rng = np.random.default_rng(0)
    pool = []
    for number, read in enumerate(([0, 15, 16, 40, 69], [3, 15, 50, 60, 66, 68])):
        hidden = 73 + np.arange(21)
        source = np.r_[np.tile(read, 21), hidden.repeat(3)]
        target = np.r_[hidden.repeat(len(read)), np.tile([70, 71, 72], 21)]
        graph = Graph.from_edges(
            70, 3, source, target, rng.normal(0, 0.3, len(source)), ["relu", "tanh"][number]
        )
        pool.append(Member(f"net{number}", graph))
    plans = [StageSpec("one", Combination((0,)), 0.5), StageSpec("two", Combination((1,)), 0.1)]
    signature = Signature(shape=(70,), classes=tuple("abc"), n_outputs=3)
    cascade = Cascade(signature, Guard(torch.tensor([-9.0]), torch.tensor([9.0])), pool, plans)
    assert_as_eager(cascade.to(device), rows(count, (70,)))


@pytest.mark.parametrize("kind", ["mean", "max"])
def test_large_images(device, kind):
    shape = (3, 100, 224)
    assert_as_eager(random_cascade(0, shape, Pooling(kind, 7, 32)).to(device), rows(20, shape) / 2)


def one_stage(graphs, tree, n_inputs):
    wide = torch.full((n_inputs,), torch.finfo().max)
    plan = StageSpec("stage", Combination(tuple(range(len(graphs))), tree))
    signature = Signature(shape=(n_inputs,), classes=(), n_outputs=1)
    return Cascade(signature, Guard(-wide, wide), [Member("net", one) for one in graphs], [plan])


@pytest.mark.parametrize("name", NAMES)
def test_every_activation_from_tiny_to_overflowing_sums(device, name):
    cascade = one_stage([Graph.from_edges(1, 1, [0, 2], [2, 1], [2.0, 1.0], name)], variable(0), 1)
    x = torch.cat([torch.tensor(SPECIAL) / 2, torch.linspace(0, 12, 500), torch.tensor([3e38])])
    assert_as_eager(
        cascade.to(device), torch.cat([x, -x])[:, None], rtol=2e-6, atol=2e-7 * ("complement" in name) + 1e-37
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_function_of_a_formula_saturates_alike(device, name):
    graphs = [Graph.from_edges(2, 1, [k], [2], [1.0]) for k in (0, 1)]
    cascade = one_stage(graphs, call(name, *map(variable, range(FUNCTIONS[name].arity))), 2)
    values = torch.tensor([*SPECIAL, *(-one for one in SPECIAL)])
    assert_as_eager(cascade.to(device), torch.cartesian_prod(values, values), rtol=2e-6, atol=1e-37)


def test_a_row_has_the_same_bits_alone_in_a_batch_and_in_threads(device, monkeypatch):
    cascade, x = random_cascade(fallback=False).to(device), rows(300).to(device)
    whole = cascade.predict(x)
    assert set(whole.stage.tolist()) == {0, 1, 2, 3, 4}
    for size in (1, 3, 7):  # the CPU has other code for each
        same_bits(whole, map(torch.cat, zip(*map(cascade.predict, x.split(size)), strict=True)))
    same_bits(whole, cascade.predict(x.T.contiguous().T.double()))
    same_bits((torch.cat([one] * 20) for one in whole), cascade.predict(torch.cat([x] * 20)))
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(cascade.predict, [x] * 8):
            same_bits(whole, found)
    monkeypatch.setattr(dispatch, "THREAD_WORK", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    same_bits(whole, copy.deepcopy(cascade).predict(x))
    assert_as_eager(random_cascade(1, *INPUTS[5]).to(device), rows(100, INPUTS[5][0]))


def test_it_follows_every_change_to_the_cascade(device):
    cascade, x = random_cascade().to(device), rows(50)
    state, stage = copy.deepcopy(cascade.state_dict()), cascade.stages[0]
    changes = [
        lambda: stage.group.nets.numbers.mul_(2),
        lambda: cascade.load_state_dict(state, assign=True),
        lambda: cascade.guard.high.fill_(2),
        lambda: setattr(stage, "plan", stage.plan._replace(threshold=0.1)),
        lambda: setattr(cascade.guard, "low", cascade.guard.low / 5),
        lambda: setattr(stage.group.nets, "numbers", nn.Parameter(-stage.group.nets.numbers, False)),
        lambda: setattr(cascade, "fallback", None),
    ]
    for change in changes:
        before = cascade(x)
        change()
        assert not torch.equal(before.nan_to_num(), cascade(x).nan_to_num())
        assert_as_eager(cascade, x)


def test_gradients_flow_wherever_they_are_wanted(device):
    cascade, x = random_cascade().to(device), torch.randn(50, 20, generator=torch.Generator().manual_seed(0))
    assert not cascade(x).requires_grad
    assert torch.autograd.grad(cascade(x.requires_grad_()).sum(), x)[0].any()
    for part in (cascade.fallback, cascade.stages[0]):
        cascade.requires_grad_(False), part.requires_grad_()
        cascade(x.detach()).sum().backward()
        assert next(part.parameters()).grad.any()


def test_a_used_cascade_and_its_prediction_can_be_pickled(device):
    with torch.inference_mode():
        cascade, x = random_cascade().to(device), rows(20).to(device)
    found = cascade.predict(x)
    torch.save(found, io.BytesIO())
    twin, kept = pickle.loads(pickle.dumps((cascade, found)))
    del cascade
    same_bits(twin.predict(x), kept)


def test_without_its_compiler_it_is_served_eagerly(device, monkeypatch):
    expected = random_cascade().to(device).predict(rows(20))
    for name in ("cpu", "cuda"):
        monkeypatch.setitem(sys.modules, f"neuroevo.kernels.{name}", None)
        monkeypatch.setattr(compiled, f"{name}_kernels", getattr(compiled, f"{name}_kernels").__wrapped__)
    cascade = random_cascade().to(device)
    assert torch.equal(cascade.predict(rows(20)).label, expected.label)
    assert not cascade._compiled


def test_a_stage_that_torch_runs_runs_no_earlier_net_again():
    pytest.importorskip("numba")
    cascade, ran = random_cascade(dense=True), []
    for number, stage in enumerate(cascade.stages[:3]):
        stage.group.register_forward_hook(lambda *_, number=number: ran.append(number))
    cascade.stages[2](rows(5))
    assert ran == [2]


def test_lent_weights_and_a_lazy_sign_are_heeded():
    cascade, x = random_cascade(), rows(50)
    lent = {name: 2 * weight for name, weight in cascade.named_parameters() if name.startswith("stages.")}
    doubled = torch.func.functional_call(cascade, lent, (x,))
    assert not torch.equal(doubled.nan_to_num(), cascade(x).nan_to_num())
    same_bits(cascade.predict(torch._neg_view(-x)), random_cascade().predict(x))

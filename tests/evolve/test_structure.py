"""Nets that widen and shrink, and activations that a user adds."""

import itertools

import numpy as np
import pytest
import torch

import neuroevo
from neuroevo import Evolution, Graph, InputError, NeatDesigner, SparseNet
from neuroevo.evolve.neat.shrinking import smaller_nets
from neuroevo.nets.activation_codes import OWN


def bits(count):
    return torch.tensor(list(itertools.product([-1.0, 1], repeat=count)))


def test_six_bit_parity_is_solved():
    x = bits(6)
    search = Evolution(6, 1)
    while search.best_loss > 0.02 and search.evaluations < 8000:
        search.tell((search.ask()(x)[..., 0] - (x.prod(1) > 0).float()).square().mean(1))
    assert torch.equal(search.best(x)[:, 0] > 0.5, x.prod(1) > 0)


def test_a_penalty_on_edges_leaves_only_those_that_are_needed_also_across_saves():
    x = bits(6)
    y = (x[:, 1] != x[:, 4]).float()

    def generation(search):
        nets = search.ask()
        search.tell((nets(x)[..., 0] - y).square().mean(1).numpy() + 0.002 * nets.graphs.macs)

    search = Evolution(6, 1)
    resumed = 0
    while search.evaluations < 6000:
        twin = None
        if search.population.lines[0].shrinking:
            (twin := Evolution(6, 1)).load_state_dict(search.state_dict())
            generation(twin)
        generation(search)
        if twin:
            np.testing.assert_equal(twin.state_dict(), search.state_dict())
            resumed += 1
    assert resumed and search.best.macs <= 6 and search.best.graph.inputs_read.tolist() == [1, 4]
    assert (search.best(x)[:, 0] - y).abs().max() < 0.3


def test_a_smaller_net_is_the_least_squares_fit_without_its_edge():
    x = np.random.default_rng(0).standard_normal((50, 3)) @ [[1, 0.9, 0], [0, 0.3, 0], [0, 0, 1]]
    design = np.column_stack([x, np.ones(50)])
    graph = Graph.from_edges(3, 1, [0, 1, 2], [3, 3, 3], [1.0, 0.5, 2.0], bias=[0.2])
    versions = smaller_nets(graph, np.linalg.cholesky(np.linalg.inv(design.T @ design)), 9)
    assert {len(net.weight) for net, _ in versions} == {0, 1, 2, 3}
    for net, kept in versions[1:]:
        if not kept.all():
            fitted = np.linalg.lstsq(design[:, np.append(kept, True)], design @ graph.vector)[0]
            np.testing.assert_allclose(net.vector, fitted, atol=1e-4)
    np.testing.assert_allclose(*(SparseNet(net)(x) for net, _ in versions[:2]), atol=1e-6)


@pytest.fixture
def bump():
    def function(z):
        return 1 / (1 + z.neg_() ** 2)  # it works in place, which must do no harm

    OWN.clear()
    neuroevo.add_activation("bump", function)
    yield lambda z: 1 / (1 + z * z)
    OWN.clear()


def test_an_added_activation_runs_steps_trains_and_is_drawn_and_saved(bump, tmp_path):
    x = bits(2)
    net = SparseNet(
        Graph.from_edges(2, 1, [0, 1, 3, 0, 4], [3, 3, 2, 4, 2], [1, 2, 3, 1, 1.0], ["bump", "relu"])
    )
    rows = x.clone().requires_grad_()
    expected = 3 * bump(rows[:, 0] + 2 * rows[:, 1]) + rows[:, 0].relu()
    for outputs in (net(rows), net.step(rows)[0]):
        torch.testing.assert_close(outputs[:, 0], expected)
        slopes = [torch.autograd.grad(y.sum(), rows, retain_graph=True) for y in (outputs, expected)]
        torch.testing.assert_close(*slopes)
    np.testing.assert_allclose(net.step(x.numpy())[0][:, 0], expected.detach(), rtol=1e-6)
    assert "bump" in net.draw()
    net.save(tmp_path / "net")
    torch.testing.assert_close(SparseNet.load(tmp_path / "net")(x), net(x))
    for refused in (net.compiled, lambda: neuroevo.export(net, tmp_path / "net.c")):
        with pytest.raises(InputError, match="only the built-in activations, and not bump"):
            refused()
    OWN.clear()
    with pytest.raises(InputError, match=r"no activation 'bump'.*add_activation"):
        SparseNet.load(tmp_path / "net")


def test_a_search_uses_an_added_activation_and_goes_on_whatever_else_was_added(bump, tmp_path):
    designer = NeatDesigner(activations=["bump"])
    search = Evolution(2, 1, designer)
    x = bits(2)
    best = search.run(lambda net: (net(x)[:, 0] - x.prod(1)).square().sum(), 3000, target=0.5)
    assert search.best_loss <= 0.5 and "bump" in best.draw()
    search.save(tmp_path / "search")
    OWN.clear()
    neuroevo.add_activation("other", torch.cos)
    neuroevo.add_activation("bump", bump)
    torch.testing.assert_close(Evolution.load(tmp_path / "search", designer=designer).best(x), best(x))


@pytest.mark.parametrize(
    ("name", "function"), [("relu", torch.cos), ("a b", torch.cos), ("soft", torch.nn.Softmax(0))]
)
def test_a_bad_activation_is_refused(name, function):
    with pytest.raises(InputError, match="activation"):
        neuroevo.add_activation(name, function)

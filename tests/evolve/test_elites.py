"""Fronts for several objectives, and archives of behaviours."""

from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from neuroevo import Evolution, InputError, NeatDesigner
from neuroevo.evolve.elites import archive
from neuroevo.optim.pareto import crowding_distances, non_dominated

X = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])
Y = torch.tensor([0.0, 1, 1, 0])
LINEAR = nn.Linear(2, 1)
SEARCHES = {
    "neat": lambda: Evolution(2, 1),
    "recurrent": lambda: Evolution(2, 1, recurrent=True),
    "cgp": lambda: Evolution(2, 1, "cgp", population=20),
    "module": lambda: Evolution.from_module(LINEAR, 16),
}


def two_pulls(nets):
    """One loss wants an output of 0, and the other an output of 1."""
    return (nets(X)[..., 3, :] - torch.tensor([0.0, 1])).square()


def both(search):
    nets = search.ask()
    search.tell(two_pulls(nets), measures=nets(X)[:, :2, 0].tanh())


@settings(max_examples=50, derandomize=True)
@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3), min_size=1, max_size=12))
def test_non_dominated_rows_are_those_of_the_definition(rows):
    beaten = [any(other != row and np.less_equal(other, row).all() for other in rows) for row in rows]
    expected = {rows.index(row) for row, lost in zip(rows, beaten, strict=True) if not lost}
    assert sorted(non_dominated(np.array(rows))) == sorted(expected)


def test_crowding_distances_of_a_worked_example():
    losses = np.array([[1.0, 6], [0, 10], [4, 0], [2, 1]])
    assert crowding_distances(losses).tolist() == [2 / 4 + 9 / 10, np.inf, np.inf, 3 / 4 + 6 / 10]


@pytest.mark.parametrize("name", ["neat", "module"])
def test_a_front_spreads_along_the_true_one(name):
    search = SEARCHES[name]()
    for _ in range(60):
        search.tell(two_pulls(search.ask()))
    front = search.front
    assert isinstance(front, list) and 50 < len(front) <= 100 and search.record()["front_size"] == len(front)
    np.testing.assert_allclose(
        torch.stack([two_pulls(net) for net in front]).detach(), front.losses, atol=1e-4
    )
    np.testing.assert_allclose(np.sqrt(front.losses).sum(1), 1, atol=0.1)
    assert np.diff(np.sqrt(front.losses[:, 0]), prepend=0, append=1).max() < 0.15
    assert search.best_loss == pytest.approx(front.losses[0, 0], abs=1e-6)


def test_a_front_of_error_against_size_reaches_from_no_edge_to_a_small_solution():
    search = Evolution(2, 1, NeatDesigner(max_edges=12))
    for _ in range(150):
        nets = search.ask()
        assert nets.graphs.macs.max() <= 12
        search.tell(np.column_stack([(nets(X)[..., 0] - Y).square().sum(1), nets.graphs.macs]))
    losses = search.front.losses
    assert losses[:, 1].tolist() == [net.macs for net in search.front]
    assert losses[-1, 1] == 0 and losses[losses[:, 0] < 0.1, 1].min() <= 6


def test_an_archive_holds_the_best_net_of_each_cell_whatever_the_scales(monkeypatch):
    monkeypatch.setattr(archive, "CAPACITY", 60)
    search = Evolution(2, 1)
    told = []
    for generation in range(20):
        outputs = search.ask()(X)[..., 0].numpy().astype(float)
        measures = outputs[:, :2] * [1e-4, 1e5]
        measures[0] = (np.nan, 1e30)[generation % 2]
        search.tell(outputs[:, 3] ** 2, measures)
        told += [row for row in np.column_stack([outputs[:, 3] ** 2, measures]) if np.isfinite(row).all()]
    widths = search.state_dict()["elites"]["archive"]["widths"]
    best = {}
    for row in sorted(told, key=lambda row: row[0]):
        best.setdefault(tuple(np.floor(row[1:] / widths)), row)
    kept = search.archive
    np.testing.assert_array_equal(np.hstack([kept.losses, kept.measures]), list(best.values()))
    assert 25 < len(kept) <= 60 and len({net.macs for net in kept}) > 2
    assert kept[5](X)[3].item() ** 2 == pytest.approx(kept.losses[5, 0], abs=1e-4)


def test_an_archive_crosses_a_ridge_that_the_loss_alone_does_not():
    def lowest(with_measures):
        search = Evolution(2, 1)
        for _ in range(100):
            place = search.ask()(X)[:, 3, 0].numpy()
            search.tell(np.where(place > 40, -1, np.abs(place)), place if with_measures else None)
        return search.best_loss

    assert lowest(True) == -1 < 0 <= lowest(False)


@pytest.mark.parametrize("name", SEARCHES)
def test_a_search_with_elites_is_saved_exactly_and_draws_them(name, tmp_path):
    whole, search = SEARCHES[name](), SEARCHES[name]()
    for generation in range(10):
        if generation % 2:
            search.ask()
        search.save(tmp_path / "search")
        search = Evolution.load(tmp_path / "search", module=LINEAR if name == "module" else None)
        both(whole), both(search)
    np.testing.assert_equal(search.state_dict(), whole.state_dict())
    if name == "neat":
        search.archive.draw(tmp_path / "archive.svg", names=["<left>", "$right", "to 0", "to 1"])
        texts = list(ElementTree.parse(tmp_path / "archive.svg").getroot().itertext())
        assert {"<left>", "$right", "to 0"} <= set(texts)
        assert {"loss 0", "loss 1"} <= set(ElementTree.fromstring(search.front.draw()).itertext())


def test_misuse_is_named_and_loses_nothing():
    search = Evolution(2, 1)
    for name in ("front", "archive"):
        with pytest.raises(InputError, match=f"no {name} until"):
            getattr(search, name)
    search.tell(two_pulls(search.ask()))
    nets = search.ask()
    for arguments, cause in [
        ((np.zeros(32),), "2 losses and 0 measures before"),
        ((np.zeros((32, 11)),), "K up to 10"),
        ((two_pulls(nets), np.zeros(5)), "measures for each of the 32"),
    ]:
        with pytest.raises(InputError, match=cause):
            search.tell(*arguments)
    assert search.ask() is nets and search.evaluations == 32
    with pytest.raises(InputError, match="svg"):
        search.front.draw("front.png")

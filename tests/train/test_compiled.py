"""The compiled trainer, against PyTorch's autograd and AdamW."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from neuroevo import Graph, SparseNet
from neuroevo.data.augment import Augment
from neuroevo.data.inputs import profile_inputs
from neuroevo.data.rows import Rows
from neuroevo.evolve.objectives import TEMPERATURE, CrossEntropy, ObjectiveSettings
from neuroevo.train import compiled
from neuroevo.train.compiled import CompiledAdamW, Tiles
from neuroevo.train.distillation import TeacherLogits
from neuroevo.train.sampler import Minibatch, Sampler
from neuroevo.train.trainer import AdamW, Trainer

RNG = np.random.default_rng(0)
X = torch.tensor(RNG.normal(size=(700, 6)), dtype=torch.float32)
LOGITS = X @ torch.tensor(RNG.normal(0, 2, (6, 3)), dtype=torch.float32)


def tangled():
    """Hidden nodes out of order, skip edges, an input that is not read, and a node without sources."""
    order = [*range(5), *RNG.permutation(np.arange(9, 21)), 6, 7, 8]
    pairs = [(a, b) for i, a in enumerate(order[:-3]) for b in order[max(i + 1, 6) :] if RNG.random() < 0.5]
    weight, bias = RNG.normal(0, 0.5, len(pairs)), RNG.normal(0.3, 0.2, 15)
    return Graph.from_edges(6, 3, *np.array(pairs).T, weight, bias=bias).pruned()


def sampler():
    rows = Rows(X, LOGITS.argmax(1), np.arange(len(X)))
    return Sampler(rows, profile_inputs(X), Augment(), TeacherLogits(LOGITS[None], None))


def rows_of(tiles, numbers):
    x = torch.from_numpy(tiles.x[numbers]).view(torch.bfloat16).float()
    logits = TEMPERATURE * torch.from_numpy(tiles.taught[numbers]).log()
    return Minibatch(x.mT.flatten(0, 1), logits.mT.flatten(0, 1))


def both(steps, size):
    """The two trainers, which will see the same rows if the compiled one is given seed 1."""
    own, loss = sampler(), CrossEntropy(tuple("abc"), False, ObjectiveSettings()).surrogate
    tiles = Tiles.drawn(own, TEMPERATURE, np.random.default_rng(0))
    batches = iter(tiles.batches(steps, size, 0.5, np.random.default_rng(1)))
    own.draw = lambda *_: rows_of(tiles, next(batches))
    plain = AdamW(Trainer(own, loss), 0.05, 0.1, 128)
    return plain, CompiledAdamW(**vars(plain), tiles=tiles).focused(0.5)


def test_its_steps_are_pytorchs():
    graph, (plain, fast) = tangled(), both(40, 2)
    expected, found = (one.trained(graph, 40, np.random.default_rng(1), 0.5) for one in (plain, fast))
    assert np.abs(expected.vector - graph.vector).mean() > 0.1
    np.testing.assert_allclose(found.vector, expected.vector, atol=2e-3)
    assert plain.trainer.counter.count == 2 * 40 * 128


def test_its_statistics_are_pytorchs():
    graph, (plain, fast) = tangled(), both(1, 16)
    expected, found = (one.statistics(graph, np.random.default_rng(1)) for one in (plain, fast))
    np.testing.assert_allclose(found.felt[6:], expected.felt[6:], rtol=1e-3, atol=1e-8)
    read = np.unique(graph.source)
    for name in ("mean", "variance"):
        np.testing.assert_allclose(
            getattr(found, name)[read], getattr(expected, name)[read], rtol=1e-3, atol=1e-5
        )


def test_it_learns_the_teacher():
    trained = both(0, 2)[1].trained(tangled(), 400, np.random.default_rng(1))
    scores = SparseNet(trained)(sampler().scaled(X))
    assert F.cross_entropy(scores, LOGITS.argmax(1)) < 0.5  # chance is 1.1, and one input is not read


@pytest.mark.parametrize("room", [10_000, 256])
def test_tiles_hold_each_view_with_its_logits_the_hardest_first(room, monkeypatch):
    monkeypatch.setattr(compiled, "MAX_VALUES", 6 * room)
    tiles = Tiles.drawn(own := sampler(), TEMPERATURE, np.random.default_rng(0))
    x, logits = rows_of(tiles, np.arange(len(tiles.x)))
    origin = torch.cdist(x, own.scaled(X)).argmin(1)
    torch.testing.assert_close(logits.softmax(1), LOGITS[origin].softmax(1))
    assert len(origin.unique()) == min(room, 700)
    margins = -LOGITS.topk(2).values.diff()[:, 0]
    hard = margins[origin] <= margins.quantile(0.2)
    assert hard.tolist() == [row < 64 * tiles.n_hard for row in range(len(x))]
    assert (tiles.batches(50, 2, 0.3, RNG) < tiles.n_hard).sum() == 30

"""Slim models: recognising a network, pruning it, costing it and training it."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from neuroevo.cascade.outputs.labels import divergence
from neuroevo.compress.convolutions.genes import SlimGenes
from neuroevo.compress.convolutions.pruning import Pruner, SlimShape
from neuroevo.compress.convolutions.recognise import recognised
from neuroevo.compress.convolutions.recovery import SlimTeacher
from neuroevo.compress.convolutions.refit import refit
from neuroevo.compress.convolutions.space import ConvolutionSpace
from neuroevo.compress.convolutions.structure import Structure
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.transforms.distil import Distil
from neuroevo.nets.macs import counted
from neuroevo.runtimes.runtime import NotApplicable


def rng():
    return np.random.default_rng(0)


class Inverted(nn.Module):
    """MobileNet's block: depthwise, with squeeze and excitation, and with operators that work in place."""

    def __init__(self):
        super().__init__()
        self.up = nn.Sequential(nn.Conv2d(16, 48, 1), nn.BatchNorm2d(48), nn.Hardswish(inplace=True))
        self.depthwise = nn.Conv2d(48, 48, 3, padding="same", groups=48)
        self.gate = nn.Sequential(nn.Linear(48, 32), nn.ReLU(), nn.Linear(32, 48), nn.Sigmoid())
        self.down = nn.Conv2d(48, 16, 1)

    def forward(self, x):
        y = self.depthwise(self.up(x))
        y = self.down(y * self.gate(y.mean((2, 3))).view(len(x), 48, 1, 1))
        y += x
        return y


class Branches(nn.Module):
    """The channels that are concatenated cannot be pruned, and those inside a branch can."""

    def __init__(self):
        super().__init__()
        self.left = nn.Conv2d(3, 32, 1)
        self.right = nn.Sequential(nn.Conv2d(3, 32, 1), nn.PReLU(32), nn.Conv2d(32, 32, 3, padding=1))
        self.end = nn.Linear(64, 3)

    def forward(self, x):
        y = torch.cat([self.left(x), self.right(x)], 1)
        return self.end(F.avg_pool2d(y, y.shape[3]).view(len(x), -1))


def mobile():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        Inverted(),
        Inverted(),
        nn.AvgPool2d(16),
        nn.Flatten(),
        nn.Linear(16, 3),
    )


def signal():
    stem = nn.Conv1d(1, 32, 8, 2, 3), nn.BatchNorm1d(32), nn.ReLU(), nn.MaxPool1d(2)
    middle = nn.Conv1d(32, 32, 3, padding=2, dilation=2), nn.ReLU()
    return nn.Sequential(*stem, *middle, nn.Flatten(), nn.Dropout(), nn.Linear(32 * 16, 3))


def perceptron():
    first = nn.Linear(8, 64), nn.ReLU(), nn.BatchNorm1d(64)
    return nn.Sequential(*first, nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3))


MODELS = {mobile: (3, 16, 16), Branches: (3, 8, 8), signal: (1, 64), perceptron: (8,)}


@torch.no_grad()
def made(make, rows=160):
    """Return a seeded model whose batch norms are not the identity, its rows and its structure."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, x = make(), torch.randn(rows, *MODELS[make])
        model(x + 1)
    return model.eval(), x, Structure(recognised(model, x[:8]), x[:2])


def unexplained(scores, teacher):
    return ((scores - teacher).square().mean() / teacher.var(0).mean()).item()


@pytest.mark.parametrize(
    ("make", "widths", "removable"),
    [
        (mobile, [16, 48, 32, 48, 32], ["1", "2"]),
        (Branches, [32], []),
        (signal, [32, 32], ["4"]),
        (perceptron, [64, 64], ["3"]),
    ],
)
@torch.no_grad()
def test_the_structure_is_found_and_every_uniform_plan_has_the_work_that_is_counted(make, widths, removable):
    model, x, structure = made(make)
    assert list(structure.widths.values()) == widths
    assert [structure.label(block.steps) for block in structure.removable] == removable
    pruner, genes = Pruner(structure, x, seed=0), SlimGenes(structure)
    assert unexplained(pruner.built(genes.architecture(genes.highest))(x), model(x)) < 1e-4
    genomes = np.concatenate(
        [genes.uniform()[::7], rng().integers(genes.highest + 1, size=(3, len(genes.genes)))]
    )
    for genome, work, weights in zip(genomes, *genes.work(genomes), strict=True):
        small = pruner.built(genes.architecture(genome), fitted=False)
        assert counted(small, x, 2).macs / 2 == pytest.approx(work[0] + work[1])
        assert sum(layer.weight.numel() for layer in small.layers().values()) == pytest.approx(weights)


def test_a_shortcut_that_pads_channels_becomes_a_layer(pictures):
    model, x, _ = pictures
    structure = Structure(recognised(model, x[:8]), x[:2])
    assert [structure.label(block.steps) for block in structure.removable] == [
        "2.0.body",
        "2.1.body",
        "2.3.body",
    ]
    without = SlimShape(removed=frozenset(structure.removable[1:]))
    expected = nn.Sequential(*model[:2], model[2][0], model[2][2], *model[3:])(x[:4])
    small = Pruner(structure, x[:8], seed=0).built(without, fitted=False)
    torch.testing.assert_close(small(x[:4]), expected, atol=1e-3, rtol=1e-3)
    assert sorted(structure.widths.values()) == [16, 16, 16, 32, 32, 32]


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (2 if len(x) > 4 else 1)


@pytest.mark.parametrize(
    "model",
    [
        nn.Sequential(nn.Linear(8, 64), Branching(64, 3)),
        nn.Linear(8, 3),
        nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 3)),
    ],
)
def test_a_model_that_cannot_be_recorded_or_made_smaller_is_skipped(model):
    with pytest.raises(NotApplicable):
        ConvolutionSpace(CompressionJob(model, torch.rand(40, 8)))


@torch.no_grad()
def test_pruning_loses_nothing_if_the_lost_channels_are_unused_or_duplicates():
    first, last = nn.Linear(20, 48), nn.Linear(48, 3)
    first.weight[16:32], first.bias[16:32] = 2 * first.weight[32:], 2 * first.bias[32:]
    first.weight[:16] *= 10
    last.weight[:, :16] = 0
    model, x = nn.Sequential(first, nn.ReLU(), last), torch.randn(2000, 20)
    structure = Structure(recognised(model, x[:8]), x[:2])
    small = Pruner(structure, x, seed=0).built(SlimShape(dict.fromkeys(structure.widths, 16)))
    assert small.steps[1].out_features == 16 and unexplained(small(x), model(x)) < 1e-3


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d])
@torch.no_grad()
def test_a_refit_finds_the_weights_of_a_convolution(kind):
    layer, wanted = (kind(2, 3, 3, stride=2, padding=1, dilation=2) for _ in range(2))
    x = torch.randn(200, 2, *[21] * len(layer.stride))
    refit(layer, x, wanted(x), rng())
    torch.testing.assert_close(layer.state_dict(), wanted.state_dict(), atol=0.01, rtol=0)


@pytest.mark.parametrize("make", [signal, perceptron])
def test_training_lowers_the_error_of_a_pruned_network_and_repeats_itself(make, monkeypatch):
    model, x, structure = made(make, rows=400)
    job, genes = CompressionJob(model, x), SlimGenes(structure)
    small = Pruner(structure, x, seed=0).built(genes.architecture(0 * genes.highest), fitted=False)
    monkeypatch.setattr("neuroevo.compress.convolutions.recovery.MAX_EPOCHS", 15)
    trained, again = (SlimTeacher(structure.network, job).train(small, 1e9, rng()) for _ in range(2))
    assert unexplained(trained(x), job.scores) < 0.6 * unexplained(small(x), job.scores)
    assert torch.equal(trained(x), again(x))
    assert list(map(type, trained.steps)) == list(map(type, small.steps))


def test_a_perceptrons_weights_do_not_show_which_features_only_one_row_has(monkeypatch):
    monkeypatch.setattr("neuroevo.compress.convolutions.recovery.MAX_EPOCHS", 2)
    monkeypatch.setattr("neuroevo.compress.convolutions.space.CLEAR_GAIN", np.inf)
    model, x, _ = made(perceptron)
    x[:, 6:] = 0
    other = x.clone()
    x[5, 6] = other[5, 7] = 1

    def trained(rows):
        space = ConvolutionSpace(CompressionJob(model, rows, runtime="torch"))
        pruned, recover, _ = space.plans([0 * space.highest])[0].transforms
        return recover.apply(pruned.module, space.job, rng()).state_dict()

    torch.testing.assert_close(trained(x), trained(other), rtol=0, atol=0)


def test_distil_trains_a_users_model_and_leaves_the_fallback_alone(pictures):
    model, x, built = pictures
    before = copy.deepcopy(model.state_dict())
    twin = built.job.editable_model()
    del twin[2][:2]
    start = divergence(twin(x), built.scores).mean().item()
    Distil(steps=20, batch_size=32).apply(twin, built.job, rng())
    assert divergence(twin(x), built.scores).mean() < start / 2
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not model.training and all(weight.grad is None for weight in model.parameters())

"""The compiled model, the slim model, and the augmented samples that it learns from."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from neuroevo import SparseNet
from neuroevo.cascade.models.custom import prepare
from neuroevo.cascade.models.settings import ModelSettings
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.transforms.blocks import DropBlocks, Skipped
from neuroevo.compress.transforms.distil import Distil
from neuroevo.compress.transforms.resolution import Downsampled, LowerResolution
from neuroevo.data.log import collated
from neuroevo.runtimes.runtime import NotApplicable
from neuroevo.runtimes.sparse import unrolled
from neuroevo.train.augmented import with_default_augmentation
from neuroevo.train.distillation import divergence


def frozen(model, x, **settings):
    return prepare(ModelSettings(model=model, **settings), (), x)


def transformed(job, *transforms):
    model = job.editable_model()
    for transform in transforms:
        model = transform.apply(model, job, np.random.default_rng(0))
    return model


SMALL = {
    "perceptron": (
        lambda: [nn.Linear(6, 9), nn.BatchNorm1d(9), nn.ReLU(True), nn.Dropout(), nn.Linear(9, 3)],
        (6,),
    ),
    "softmax": (
        lambda: [nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 9), nn.Sigmoid(), nn.Linear(9, 3), nn.Softmax(1)],
        (6,),
    ),
    "one probability": (lambda: [nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 1), nn.Sigmoid()], (6,)),
    "one logit": (lambda: [nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 1)], (6,)),
    "linear": (lambda: [nn.Linear(6, 3)], (6,)),
    "convolution": (
        lambda: [nn.Conv2d(1, 4, 3), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(36, 3)],
        (1, 8, 8),
    ),
}


@pytest.mark.parametrize("name", SMALL)
def test_a_chain_of_layers_becomes_a_graph_with_its_scores(name):
    torch.manual_seed(0)
    layers, shape = SMALL[name]
    x = 2 + torch.randn(200, *shape)
    model = frozen(nn.Sequential(*layers()), x)
    expected = model(x[100:])
    graph = unrolled(model, x[:100], expected.shape[1] + 1)
    found = SparseNet(graph)(x[100:].flatten(1))
    torch.testing.assert_close(found[:, :-1].log_softmax(1), expected.log_softmax(1), atol=1e-4, rtol=0)
    assert (found.argmin(1) == expected.shape[1]).all()  # it never says "don't know"
    assert graph.macs <= 2 * model.macs


@pytest.mark.parametrize(
    "middle", [nn.GELU(), nn.LayerNorm(9), nn.Sequential(nn.ReLU(), nn.MaxPool1d(3, 1, 1))]
)
def test_any_other_network_gets_no_graph(middle):
    torch.manual_seed(0)
    assert unrolled(nn.Sequential(nn.Linear(6, 9), middle, nn.Linear(9, 3)), torch.randn(50, 6), 3) is None


@pytest.mark.parametrize("cheap", [0, 0.03])
def test_a_slim_model_is_small_learns_and_leaves_the_model_alone(pictures, cheap):
    model, x, built = pictures
    before, fallback = copy.deepcopy(model.state_dict()), frozen(model, x)
    job = CompressionJob(fallback, x, built.scores)
    twin = transformed(job, LowerResolution(cheap), DropBlocks())
    assert job.count_macs(twin) < fallback.macs / 7 and isinstance(twin.model, Downsampled) == (not cheap)
    assert 1 <= sum(isinstance(one, Skipped) for one in twin.modules()) <= 3
    start = divergence(twin(x), built.scores).item()
    Distil(steps=40).apply(twin, job, np.random.default_rng(0))
    assert divergence(twin(x), built.scores) < start / 2
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not model.training and all(one.grad is None for one in model.parameters())


def test_a_model_that_cannot_shrink_gets_no_slim_model():
    x = torch.rand(20, 1, 24, 24)
    job = CompressionJob(frozen(nn.Sequential(nn.Flatten(), nn.Linear(576, 3)), x), x)
    with pytest.raises(NotApplicable):
        transformed(job, LowerResolution(), DropBlocks())


def test_a_plan_can_name_the_blocks_to_drop(pictures):
    model, x, _ = pictures
    blocks = model[2]
    expected = nn.Sequential(*model[:2], blocks[0], blocks[2], *model[3:])(x[:4])
    torch.testing.assert_close(
        transformed(CompressionJob(model, x), DropBlocks(blocks=(1, 2)))(x[:4]), expected
    )


@pytest.mark.parametrize("shape", [(2, 300), (3, 24, 24)])
def test_augmented_samples_begin_with_the_rows_and_are_the_same_whenever_they_are_fetched(shape):
    x = torch.rand(10, *shape)
    samples = with_default_augmentation(x, 50, np.random.default_rng(0))
    whole = collated(samples)
    assert torch.equal(whole[:10], x) and len(whole.flatten(1).unique(dim=0)) > 40
    torch.testing.assert_close(collated(samples[[33, 2]]), whole[[33, 2]])

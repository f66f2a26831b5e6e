"""The transforms that make the slim model."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from neuroevo.cascade.models.custom import prepare
from neuroevo.cascade.models.settings import ModelSettings
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.transforms.blocks import DropBlocks, Skipped
from neuroevo.compress.transforms.distil import Distil
from neuroevo.compress.transforms.resolution import Downsampled, LowerResolution
from neuroevo.runtimes.runtime import NotApplicable
from neuroevo.train.distillation import divergence


def frozen(model, x, **settings):
    return prepare(ModelSettings(model=model, **settings), (), x)


def transformed(job, *transforms):
    model = job.editable_model()
    for transform in transforms:
        model = transform.apply(model, job, np.random.default_rng(0))
    return model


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

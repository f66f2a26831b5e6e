"""What a gradient step is shown: moved images, each with its own label or its own teacher's logits."""

import numpy as np
import pytest
import torch

from neuroevo.core.progress import Progress
from neuroevo.data.augment import Augment
from neuroevo.data.inputs import profile_inputs
from neuroevo.data.rows import Rows
from neuroevo.train.distillation import teacher_logits
from neuroevo.train.sampler import Minibatch, Sampler

IMAGES = torch.rand(40, 1, 4, 4, generator=torch.Generator().manual_seed(0))
ROWS, PROFILE = Rows(IMAGES, torch.arange(40), np.arange(40)), profile_inputs(IMAGES)


def images_of(batch):
    return torch.tensor(batch.x.numpy() * PROFILE.scale + PROFILE.centre).float().view(-1, 1, 4, 4)


def equal(images, others):
    return (images - others).flatten(1).abs().amax(1) < 1e-4


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("several", [False, True])
def test_about_half_of_the_images_are_mirrored_if_asked_and_keep_their_labels(several, flip):
    sampler, rng = Sampler(ROWS, PROFILE, Augment(flip=flip)), np.random.default_rng(0)
    for batch in sampler.draws(2, 32, rng) if several else [sampler.draw(32, rng)]:
        plain, mirrored = (equal(images_of(batch), x) for x in (IMAGES[batch.y], IMAGES[batch.y].flip(3)))
        assert (plain | mirrored).all() and len(batch.y.unique()) == 32
        assert 8 < mirrored.sum() < 24 if flip else plain.all()


@pytest.mark.parametrize("augment", [Augment(), Augment(shift=1, rotate=20)])
def test_each_view_comes_with_the_logits_that_the_teacher_gives_that_view(augment):
    def teacher(x):
        return x.flatten(1)[:, :5]

    rng = np.random.default_rng(0)
    sampler = Sampler(ROWS, PROFILE, augment, teacher_logits(teacher, 16, IMAGES, augment, rng, Progress()))
    batches = [sampler.draw(32, rng) for _ in range(10)]
    for batch in batches:
        torch.testing.assert_close(batch.y, teacher(images_of(batch)), atol=1e-4, rtol=0)
    views = len(torch.cat([batch.y for batch in batches]).unique(dim=0))
    assert views > 200 if augment.active else views == 40


def test_a_focused_sampler_draws_that_share_from_the_fifth_with_the_least_margins():
    def teacher(x):
        return x.flatten(1)[:, :2]

    rng, augment = np.random.default_rng(0), Augment(rotate=20)
    sampler = Sampler(ROWS, PROFILE, augment, teacher_logits(teacher, 16, IMAGES, augment, rng, Progress()))
    limit = sampler.teacher.scores.diff().abs().quantile(0.2)
    for own, share in ((sampler.focused(0.7), 0.7), (sampler, 0.2)):
        x, y = map(torch.cat, zip(*(own.draw(32, rng) for _ in range(40)), strict=True))
        torch.testing.assert_close(y, teacher(images_of(Minibatch(x, y))), atol=1e-4, rtol=0)
        assert (y.diff().abs() <= limit).float().mean() == pytest.approx(share, abs=0.04)

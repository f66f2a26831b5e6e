import numpy as np
import pytest
import torch
import torch.nn.functional as F

from neuroevo import InputError
from neuroevo.data.augment import Augment
from neuroevo.data.inputs import profile_inputs, significance


def test_pixel_significance_by_hand():
    images = torch.tensor([[0, 128, 255, 64], [0, 128, 255, 0]]).view(2, 1, 2, 2) / 255
    np.testing.assert_allclose(significance(images), [0, 1, 1 / 128, 0.25], atol=1e-6)


def test_constant_and_insignificant_features_are_left_out():
    x = torch.stack([torch.ones(100), torch.arange(100) % 2, torch.arange(100) < 4], dim=1)
    assert profile_inputs(x).usable.tolist() == [1, 2]
    assert profile_inputs(x, 0.5).usable.tolist() == [1]
    with pytest.raises(InputError, match="leaves no input"):
        profile_inputs(x[:, 2:], 0.5)


def test_neighbours_in_smooth_images_are_nearby_pixels():
    images = F.avg_pool2d(torch.rand(2000, 1, 16, 16, generator=torch.Generator().manual_seed(0)), 5, 1)
    rows, columns = np.divmod(profile_inputs(images).neighbours[6 * 12 + 6], 12)
    assert max(np.abs(rows - 6).max(), np.abs(columns - 6).max()) <= 2


def lit_pixels(augment):
    image = torch.zeros(200, 1, 7, 9)
    image[:, 0, 3, 6] = 1
    moved = augment(image, np.random.default_rng(0))
    return {divmod(place, 9) for place in moved.flatten(1).argmax(1).tolist()}


def test_each_augmentation_moves_a_pixel_where_it_should():
    assert lit_pixels(Augment()) == {(3, 6)}
    assert lit_pixels(Augment(flip=True)) == {(3, 6), (3, 2)}
    assert lit_pixels(Augment(shift=1)) == {(row, column) for row in (2, 3, 4) for column in (5, 6, 7)}
    assert {(1, 4), (5, 4)} <= lit_pixels(Augment(rotate=90))
    assert {row for row, _ in lit_pixels(Augment(stretch=0.5))} == {3}


def test_periodic_and_rare_inputs_are_usable_in_a_long_table():
    hours = torch.eye(24)[torch.arange(35_000) % 24]
    rare = F.pad(torch.eye(8).repeat(7, 1), (0, 0, 0, 35_000 - 56))  # seven rows each
    profile = profile_inputs(torch.cat([hours, rare], dim=1))
    assert len(profile.usable) == 32 and (profile.scale > 0).all()

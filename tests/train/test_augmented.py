import numpy as np
import pytest
import torch

from neuroevo.data.log import collated
from neuroevo.train.augmented import with_default_augmentation


@pytest.mark.parametrize("shape", [(2, 300), (3, 24, 24)])
def test_augmented_samples_begin_with_the_rows_and_are_the_same_whenever_they_are_fetched(shape):
    x = torch.rand(10, *shape)
    samples = with_default_augmentation(x, 50, np.random.default_rng(0))
    whole = collated(samples)
    assert torch.equal(whole[:10], x) and len(whole.flatten(1).unique(dim=0)) > 40
    torch.testing.assert_close(collated(samples[[33, 2]]), whole[[33, 2]])

"""Altered copies of the training rows. A model can label any number of them, and a short log needs many."""

import numpy as np
import torch
from torch import Tensor

from neuroevo.data.augment import Augment, moved
from neuroevo.data.layout import Layout
from neuroevo.data.log import Inputs, Log, collated, typical

SHIFT = 1 / 12  # of an image's side, or of a signal's length
STRETCH, GAIN = 0.15, 0.3  # of a signal; the latter is the largest logarithm of a factor
MIXED, MIX = 0.5, 0.5  # the share of a signal's views into which another row is mixed, and how far at most


def views_of(x: Inputs, count: int, rng: np.random.Generator) -> Log:
    """Of images or of signals. The first `len(x)` are the rows themselves. None is stored."""
    example, n = typical(x), len(x)
    signal, side = example.ndim == 3, min(example.shape[2:])
    augment = Augment(shift=SHIFT * side, stretch=STRETCH * signal, flip=not signal)
    maps = augment.maps(count, example[:, :, None] if signal else example, rng)
    rows, others = np.arange(count) % n, rng.integers(n, size=count)
    mix = rng.uniform(0, MIX, count) * (rng.random(count) < MIXED)
    weights = example.new_tensor(np.exp(rng.uniform(-GAIN, GAIN, count)) * [1 - mix, mix])[..., None, None]

    def fetch(positions: np.ndarray) -> Tensor:
        own = collated(x[rows[positions]])
        if signal:
            altered = moved(own[:, :, None], maps[positions])[:, :, 0] * weights[0, positions]
            altered += collated(x[others[positions]]) * weights[1, positions]
        else:
            altered = moved(own, maps[positions])
        plain = torch.as_tensor(positions < n, device=own.device)
        altered[plain] = own[plain]
        return altered

    sizes = np.full(count, example.numel())
    return Log(fetch, Layout.of(example), np.arange(count), sizes, np.arange(count), x.device)

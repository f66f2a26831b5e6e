"""Augmented samples of the training rows, and a teacher's scores for them.

A model can label any number of samples, so a short log of inputs can still give a lot of training data. The
samples are never stored: each is computed from its row and its random parameters when it is fetched.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from neuroevo.core.progress import Progress
from neuroevo.core.ranks import Ranks
from neuroevo.data.augment import Augment, moved
from neuroevo.data.layout import Layout
from neuroevo.data.log import Inputs, Log, collated, spans_of, typical

# The default augmentation, for a user's model whose settings name none.
SHIFT = 1 / 12  # as a share of an image's side, or of a signal's length
SIGNAL_STRETCH = 0.15
MAX_LOG_GAIN = 0.3  # a signal is multiplied by a factor between exp(-0.3) and exp(0.3)
MIXED_SHARE = 0.5  # of a signal's samples, this share is mixed with another row
MAX_MIX = 0.5  # the largest weight of that other row

BATCHES_PER_ROUND = 16  # that each rank scores between two exchanges


def augmented(x: Inputs, maps: Tensor) -> Log:
    """Return one sample for each of the `[samples, 2, 3]` affine maps. Sample `i` is of row `i % len(x)`.

    The rows `x` are images `[N, channels, height, width]`, or signals `[N, channels, length]`.
    """
    example = typical(x)

    def fetch(positions: np.ndarray) -> Tensor:
        rows = collated(x[positions % len(x)])
        if rows.ndim == 3:  # a signal is moved like an image with one row of pixels
            return moved(rows[:, :, None], maps[positions])[:, :, 0]
        return moved(rows, maps[positions])

    numbers = np.arange(len(maps))
    return Log(fetch, Layout.of(example), numbers, np.full(len(maps), example.numel()), numbers, x.device)


def with_default_augmentation(x: Inputs, count: int, rng: np.random.Generator) -> Log:
    """Return `count` samples: the images or signals `x` themselves, and then augmented samples of them."""
    example = typical(x)
    is_signal = example.ndim == 3
    shift = SHIFT * min(example.shape[2:])
    augment = Augment(shift=shift, stretch=SIGNAL_STRETCH * is_signal, flip=not is_signal)
    shifted = augmented(x, augment.maps(count, example[:, :, None] if is_signal else example, rng))
    mixed_rows = rng.integers(len(x), size=count)
    mix = rng.uniform(0, MAX_MIX, count) * (rng.random(count) < MIXED_SHARE)
    gain = np.exp(rng.uniform(-MAX_LOG_GAIN, MAX_LOG_GAIN, count))
    own_weight, mixed_weight = example.new_tensor(gain * [1 - mix, mix])[..., None, None]

    def fetch(positions: np.ndarray) -> Tensor:
        samples = shifted.fetch(positions)
        if is_signal:
            samples = samples * own_weight[positions]
            samples += collated(x[mixed_rows[positions]]) * mixed_weight[positions]
        if len(plain := np.flatnonzero(positions < len(x))):
            samples[plain] = collated(x[positions[plain]])
        return samples

    return replace(shifted, fetch=fetch)


@torch.no_grad()
def scored(
    teacher: Callable[[Tensor], Tensor], parts: Sequence[Inputs], progress: Progress, ranks: Ranks
) -> Tensor:
    """Return the teacher's `[samples, classes]` scores, on the CPU, for all the samples of the `parts`.

    The ranks share the work. The batches do not depend on their number, so neither do the scores.
    """
    batches = [part[span] for part in parts for span in spans_of(part)]
    per_round = BATCHES_PER_ROUND * ranks.size
    # A list of small results would keep the allocator from releasing the large blocks between them.
    scores = torch.empty(0)
    done = 0
    with progress.phase("Teacher logits", len(batches)) as advance:
        for start in range(0, len(batches), per_round):
            for result in ranks.map(lambda x: teacher(collated(x)).cpu(), batches[start : start + per_round]):
                if not done:
                    scores = result.new_empty(sum(map(len, parts)), result.shape[1])
                scores[done : done + len(result)] = result
                done += len(result)
                advance("the fallback scores the training samples")
    return scores

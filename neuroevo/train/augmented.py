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
from neuroevo.data.ranges import without_outliers

# The default augmentation, for a user's model whose settings name none.
SHIFT = 1 / 12  # as a share of an image's side, or of a signal's length
SIGNAL_STRETCH = 0.15
MAX_LOG_GAIN = 0.3  # a signal is multiplied by a factor between exp(-0.3) and exp(0.3)
MIXED_SHARE = 0.5  # of a signal's samples, this share is mixed with another row
MAX_MIX = 0.5  # the largest weight of that other row
# Of the samples that are made while a student trains, these shares hold a part of another sample.
BLENDED_SHARE = 0.25
PATCHED_SHARE = 0.4
PATCH_RADIUS = (0.15, 0.45)  # as a share of each side

# For samples of vectors.
NEIGHBOURS = 10
NEIGHBOUR_NOISE = 0.5  # in each feature, as a share of its difference between the two rows
FEW_VALUES = 8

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
    shifted = augmented(x, _default_maps(count, example, rng))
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


def with_neighbours(x: Inputs, count: int, cluster: np.ndarray | None, rng: np.random.Generator) -> Inputs:
    """Return `count` samples of the vectors `x`, each of which lies around a row and one of its neighbours.

    The features with few values, such as categories, all come from one of the two rows. What only a few
    clusters of rows hold is left out, as so many samples would make it look common.
    """
    from sklearn.neighbors import NearestNeighbors

    given = collated(x)
    rows = without_outliers(given, cluster).numpy(force=True)
    scaled = rows / np.where(rows.std(0) > 0, rows.std(0), 1)
    near = (
        NearestNeighbors(n_neighbors=min(NEIGHBOURS, len(rows) - 1))
        .fit(scaled)
        .kneighbors(return_distance=False)
    )
    own = np.arange(count) % len(rows)
    first, second = rows[own], rows[near[own, rng.integers(near.shape[1], size=count)]]
    mixed = first + (second - first) * (
        rng.random((count, 1)) + NEIGHBOUR_NOISE * rng.standard_normal(first.shape)
    )
    mixed = mixed.clip(rows.min(0), rows.max(0))
    mixed = np.where((rows % 1 == 0).all(0), mixed.round(), mixed)
    has_few_values = (np.diff(np.sort(rows, 0), axis=0) > 0).sum(0) < FEW_VALUES
    samples = given.new_tensor(
        np.where(has_few_values, np.where(rng.random((count, 1)) < 0.5, first, second), mixed)
    )
    if isinstance(x, Tensor):
        return samples
    numbers = np.arange(count)
    return Log(
        lambda positions: samples[positions],
        x.layout,
        numbers,
        np.full(count, rows.shape[1]),
        numbers,
        x.device,
    )


def new_samples(x: Inputs, count: int, rng: np.random.Generator) -> Tensor:
    """Return a batch of `count` new augmented samples of random rows, which are float tensors of one shape.

    Images and signals get the default augmentation. Some samples of any kind are then mixed with another, and
    some get a patch of another, so that a student sees much more than the rows themselves.
    """
    samples = collated(x[rng.integers(len(x), size=count)])

    def for_each(values: np.ndarray) -> Tensor:
        return samples.new_tensor(values).view(count, *[1] * (samples.ndim - 1))

    if samples.ndim in (3, 4):
        samples = collated(augmented(samples, _default_maps(count, samples, rng)))
    if samples.ndim == 3:
        samples = samples * for_each(np.exp(rng.uniform(-MAX_LOG_GAIN, MAX_LOG_GAIN, count)))
    kind = rng.random(count)
    patch = for_each(kind < PATCHED_SHARE)
    for axis in range(min(2, samples.ndim - 1), samples.ndim):
        places = torch.linspace(0, 1, samples.shape[axis], device=samples.device)
        distances = (places.view(-1, *[1] * (samples.ndim - 1 - axis)) - for_each(rng.random(count))).abs()
        patch = patch * (distances < for_each(rng.uniform(*PATCH_RADIUS, count)))
    mix = for_each(rng.uniform(0, MAX_MIX, count) * (kind > 1 - BLENDED_SHARE))
    return samples.lerp(samples.roll(1, 0), patch + mix)


def _default_maps(count: int, like: Tensor, rng: np.random.Generator) -> Tensor:
    """Return `[count, 2, 3]` affine maps that shift and mirror images, or shift and stretch signals."""
    is_signal = like.ndim == 3
    shift = SHIFT * min(like.shape[2:])
    augment = Augment(shift=shift, stretch=SIGNAL_STRETCH * is_signal, flip=not is_signal)
    return augment.maps(count, like[:, :, None] if is_signal else like, rng)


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

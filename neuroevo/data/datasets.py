"""A task from any PyTorch datasets of `(x, y)`."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, TensorDataset

from neuroevo.core.errors import InputError, check_choice
from neuroevo.core.seeds import generator
from neuroevo.data.images import Shape, check_values, common_shape, shape_of, to_tensor
from neuroevo.data.labels import origin, targets_of
from neuroevo.data.loading import Loader, allot, channels_last
from neuroevo.data.task import Kind, Task

MAX_GIGABYTES = 2.0
MIN_SAMPLE_ROWS = 10
IMAGES_MEASURED = 200  # of each part, to choose their common shape
IMAGES_COMPARED, RESAMPLING_GAP = 16, 0.02  # two ways of resizing differ by less, on a scale of 0 to 1
TRAIN, HELD_OUT, TEST = "the training data", "the held-out data", "the test data"


def task_from_datasets(
    train: Dataset,
    test: Dataset | None = None,
    held_out: Dataset | None = None,
    name: str = "dataset",
    *,
    kind: Kind | None = None,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    max_gigabytes: float | None = None,
    seed: int = 0,
) -> Task:
    """Reads every row once, or a sample that fits `max_gigabytes`. Row ids are positions in each dataset.

    Images become `[channels, height, width]` in 0..1. Other inputs only become float32.
    """
    if kind is not None:
        check_choice("task.kind", kind, ("classification", "regression"))
    max_gigabytes = MAX_GIGABYTES if max_gigabytes is None else max_gigabytes
    given = {TRAIN: train, HELD_OUT: held_out, TEST: test}
    loaders = {part: Loader(data, part) for part, data in given.items() if part == TRAIN or data is not None}
    # Random transforms then give the same rows in every run, and leave the caller's generator alone.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        shape, images, notes = _input_shape(list(loaders.values()), size, channels)
        limits = _row_limits([loader.size for loader in loaders.values()], shape, max_gigabytes)
        classes = kind == "classification" or (kind is None and not loaders[TRAIN].has_float_labels())
        parts = {
            part: loader.load(shape, limit, classes, generator(seed, part))
            for (part, loader), limit in zip(loaders.items(), limits, strict=True)
        }
    targets = targets_of({part: loaded.labels for part, loaded in parts.items()}, kind)
    for part, loaded in parts.items():
        if len(loaded.rows) < loaded.total:
            how = "with the same class shares" if classes and not loaders[part].streams else "at random"
            notes.append(
                f"Sampled {len(loaded.rows):,} of the {loaded.total:,} rows of {part}, {how}, to fit "
                f"task.max_gigabytes={max_gigabytes:g}."
            )
    datasets = {part: TensorDataset(loaded.x, targets.y[part]) for part, loaded in parts.items()}
    return Task(
        name=name,
        train=datasets[TRAIN],
        test=datasets.get(TEST),
        held_out=datasets.get(HELD_OUT),
        plain_images=images,
        kind=targets.kind,
        classes=targets.classes,
        ids=parts[TRAIN].rows,
        held_out_ids=parts[HELD_OUT].rows if HELD_OUT in parts else None,
        test_ids=parts[TEST].rows if TEST in parts else None,
        notes=(*notes, *targets.notes),
    )


def _input_shape(
    loaders: Sequence[Loader], size: int | Sequence[int] | None, channels: int | None
) -> tuple[tuple[int, ...], bool, list[str]]:
    """The shape of a row, whether rows are plain images, and notes."""
    first, *others = (next(loader.glance(1)) for loader in loaders)
    if any(isinstance(other, Image.Image) != isinstance(first, Image.Image) for other in others):
        raise InputError("One dataset yields images and another tensors. Give them all the same transform.")
    if not isinstance(first, Image.Image):
        if size is not None or channels is not None:
            raise InputError("task.size and task.channels apply to PIL images, but the inputs are arrays.")
        check_values(first.shape)
        if first.dtype == torch.float64:
            with torch.random.fork_rng(devices=[]):
                loaders[0].check_precision(tuple(first.shape))
        note = f"Inputs of shape {list(first.shape)} are read as channels, height, width. Are channels last?"
        return tuple(first.shape), False, [note] if channels_last(first.shape) else []
    inputs = (x for loader in loaders for x in loader.glance(IMAGES_MEASURED))
    shape, notes = common_shape([shape_of(x) for x in inputs if isinstance(x, Image.Image)], size, channels)
    with torch.random.fork_rng(devices=[]):
        plain = _transform_only_resizes(loaders[-1], shape)
    if not plain:
        notes.append("The dataset's transform is not saved, so `neuroevo predict` takes .npy files only.")
    return shape, plain, notes


def _transform_only_resizes(loader: Loader, shape: Shape) -> bool:
    """Whether an image file, read as `neuroevo predict` would, gives what the dataset yields for it."""
    if loader.streams:
        return getattr(loader.dataset, "transform", None) is None
    for row in np.linspace(0, loader.size - 1, IMAGES_COMPARED).astype(int):
        source, place = origin(loader.dataset, int(row))
        if getattr(source, "transform", None) is None:
            continue
        try:
            (bare := copy.copy(source)).transform = None
            own, raw = (to_tensor(one[place][0], shape) for one in (source, bare))
        except Exception:  # the user's code may need its transform
            return False
        if (own - raw).abs().mean() > RESAMPLING_GAP:
            return False
    return True


def _row_limits(sizes: Sequence[float], shape: tuple[int, ...], max_gigabytes: Any) -> list[int]:
    if not isinstance(max_gigabytes, int | float) or not 0 < max_gigabytes < math.inf:
        raise InputError(f"task.max_gigabytes must be a number above 0, not {max_gigabytes!r}.")
    limits = allot(sizes, int(max_gigabytes * 1e9 / (4 * math.prod(shape))))
    if any(limit < min(size, MIN_SAMPLE_ROWS) for size, limit in zip(sizes, limits, strict=True)):
        raise InputError(
            f"task.max_gigabytes={max_gigabytes:g} holds only {sum(limits)} inputs of shape {list(shape)}. "
            "Raise it, or make the inputs smaller."
        )
    return limits

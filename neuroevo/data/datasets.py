"""Making a `Task` from PyTorch datasets, or from lists, tensors and arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from neuroevo.core.errors import InputError
from neuroevo.core.seeds import generator
from neuroevo.data.input_shape import input_shape
from neuroevo.data.items import Collate
from neuroevo.data.labels import optional_targets, targets_of
from neuroevo.data.loading import LoadedTask, Loader
from neuroevo.data.own_model_inputs import read_for_own_model
from neuroevo.data.rows import LogDataset
from neuroevo.data.store import seeded
from neuroevo.data.task import TRAINING, Purpose, Task, check_kind

MAX_GIGABYTES = 2.0
MIN_SAMPLE_ROWS = 10

# What messages call each dataset.
TRAIN = "the training data"
HELD_OUT = "the held-out data"
TEST = "the test data"


def task_from_datasets(
    train: Any,
    test: Any = None,
    held_out: Any = None,
    name: str = "dataset",
    *,
    kind: str | None = None,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    max_gigabytes: float | None = None,
    seed: int = 0,
    collate_fn: Collate | None = None,
    purpose: Purpose = TRAINING,
) -> Task:
    """Read up to three datasets into a task. The id of each row is its position in its dataset.

    For a built-in fallback, rows become float32, and images `[channels, height, width]` in 0..1. If they do
    not fit in `max_gigabytes`, a sample is taken. The user's own model gets every row, in any form.

    Args:
        train: A Dataset, DataLoader, list, tensor or array.
        test: Rows to report on. Without them, the test rows are split off.
        held_out: Rows that the fallback never saw. If given, only they are used to validate and calibrate.
        name: The task's name in reports.
        kind: "classification", "binary" or "regression". None judges it from the labels.
        size: The side, or the height and width, to which PIL images are resized. None chooses it.
        channels: 1 to read PIL images in grey, or 3 in colour. None chooses it.
        max_gigabytes: The memory that the rows may take. None means MAX_GIGABYTES.
        seed: The seed of any sampling, and of the datasets' random transforms.
        collate_fn: Makes a batch for the user's own model from a list of items.
        purpose: What the rows are read for.
    """
    check_kind(kind)
    stated_kind = "binary" if kind == "binary" else purpose.stated_kind
    kind = "classification" if stated_kind == "binary" else kind
    max_gigabytes = MAX_GIGABYTES if max_gigabytes is None else max_gigabytes
    if not isinstance(max_gigabytes, int | float) or not 0 < max_gigabytes < math.inf:
        raise InputError(f"task.max_gigabytes must be a number above 0, not {max_gigabytes!r}.")
    if collate_fn is not None and not callable(collate_fn):
        raise InputError(f"collate_fn must be a function of a list of items, not {collate_fn!r:.40}.")

    given = {TRAIN: train, HELD_OUT: held_out, TEST: test}
    loaders = [
        Loader(data, part, purpose) for part, data in given.items() if part == TRAIN or data is not None
    ]
    collate_fn = collate_fn or next((loader.collate_fn for loader in loaders if loader.collate_fn), None)
    with seeded(seed):
        if purpose.own_model:
            read = read_for_own_model(loaders, collate_fn, size, channels, max_gigabytes * 1e9)
        elif collate_fn:
            raise InputError("collate_fn makes the batches of your own fallback, and none was given.")
        else:
            read = _read_samples(loaders, kind, size, channels, max_gigabytes, seed)

    parts = {loader.part: loaded for loader, loaded in zip(loaders, read.parts, strict=True)}
    labels = {part: loaded.labels for part, loaded in parts.items()}
    needs_labels = not purpose.is_log or kind == "regression"
    if purpose.spec:
        labels = {part: own._replace(values=[None] * len(own.values)) for part, own in labels.items()}
    targets = targets_of(labels, kind) if needs_labels else optional_targets(labels)
    datasets = {part: LogDataset(loaded.x, targets.y[part]) for part, loaded in parts.items()}
    ids = {part: loaded.positions for part, loaded in parts.items()}
    return Task(
        name=name,
        train=datasets[TRAIN],
        test=datasets.get(TEST),
        held_out=datasets.get(HELD_OUT),
        plain_images=read.plain_images,
        preprocessor=read.preprocessor,
        kind=targets.kind,
        stated_kind=stated_kind,
        spec=purpose.spec,
        classes=targets.classes,
        labelled=bool(targets.classes) or targets.kind != "classification",
        ids=ids[TRAIN],
        held_out_ids=ids.get(HELD_OUT),
        test_ids=ids.get(TEST),
        notes=(*read.notes, *targets.notes),
    )


def _read_samples(
    loaders: Sequence[Loader],
    kind: str | None,
    size: int | Sequence[int] | None,
    channels: int | None,
    max_gigabytes: float,
    seed: int,
) -> LoadedTask:
    """Read each dataset as one float32 tensor, or a sample of it if all would not fit in `max_gigabytes`."""
    shape, plain_images, notes = input_shape(loaders, size, channels)
    limits = _row_limits([loader.size for loader in loaders], shape, max_gigabytes)
    has_classes = kind == "classification" or (kind is None and not loaders[0].has_float_labels())
    parts = []
    for loader, limit in zip(loaders, limits, strict=True):
        loaded = loader.load_sample(shape, limit, has_classes, generator(seed, loader.part))
        parts.append(loaded)
        if len(loaded.x) < loaded.total:
            how = "with the same class shares" if has_classes and not loader.streams else "at random"
            notes.append(
                f"Sampled {len(loaded.x):,} of the {loaded.total:,} rows of {loader.part}, {how}, to fit "
                f"task.max_gigabytes={max_gigabytes:g}."
            )
    return LoadedTask(parts, notes, plain_images)


def _row_limits(sizes: Sequence[float], shape: tuple[int, ...], max_gigabytes: float) -> list[int]:
    """Return how many rows each dataset may keep. Small ones stay whole, and the others share the rest."""
    capacity = int(max_gigabytes * 1e9 / (4 * math.prod(shape)))
    limits = [0] * len(sizes)
    for n_done, index in enumerate(np.argsort(sizes, kind="stable")):
        limits[index] = int(min(sizes[index], capacity // (len(sizes) - n_done)))
        capacity -= limits[index]
    if any(limit < min(size, MIN_SAMPLE_ROWS) for size, limit in zip(sizes, limits, strict=True)):
        raise InputError(
            f"task.max_gigabytes={max_gigabytes:g} holds only {sum(limits)} inputs of shape {list(shape)}. "
            "Raise it, or make the inputs smaller."
        )
    return limits

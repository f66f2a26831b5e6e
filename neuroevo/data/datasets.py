"""A task from any PyTorch datasets."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import TensorDataset

from neuroevo.core.errors import InputError
from neuroevo.core.seeds import generator
from neuroevo.data.images import MAX_ROW_VALUES, Shape, check_values, common_shape, shape_of, to_tensor
from neuroevo.data.items import Collate, as_tensors, is_several, stacked
from neuroevo.data.labels import optional_targets, origin, targets_of
from neuroevo.data.layout import Layout
from neuroevo.data.loading import Loaded, Loader, allot, as_input, channels_last, in_shape
from neuroevo.data.log import Log, collated, spans_of
from neuroevo.data.logs import read_collated, read_log, read_preprocessed, untouched
from neuroevo.data.preprocessors import Preprocessor, Tokenizer
from neuroevo.data.rows import LogDataset
from neuroevo.data.sources import is_at_hand
from neuroevo.data.store import Store, seeded
from neuroevo.data.task import TRAINING, Purpose, Task, check_kind
from neuroevo.data.texts.items import SAMPLE_ITEMS, form_of

MAX_GIGABYTES = 2.0
MAX_OWN_VALUES = 16_000_000  # of one input of the user's own model
TENSOR_SHARE = 1 / 4  # of max_gigabytes: a larger log is not held as one tensor, which a run would copy
MIN_SAMPLE_ROWS = 10
IMAGES_MEASURED = 200  # of each part, to choose their common shape
IMAGES_COMPARED, RESAMPLING_GAP = 16, 0.02  # two ways of resizing differ by less, on a scale of 0 to 1
TRAIN, HELD_OUT, TEST = "the training data", "the held-out data", "the test data"


class _Read(NamedTuple):
    parts: list[Loaded]
    notes: Sequence[str] = ()
    plain_images: bool = False
    preprocessor: Preprocessor | None = None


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
    """Row ids are positions in each dataset.

    For a network that is trained here, the rows, or a sample that fits `max_gigabytes`, become float32, and
    images `[channels, height, width]` in 0..1. The user's own model gets every row, in any form.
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
    named = {
        one: Loader(data, one, purpose) for one, data in given.items() if one == TRAIN or data is not None
    }
    loaders, classes = list(named.values()), True
    collate_fn = collate_fn or next((loader.collate_fn for loader in loaders if loader.collate_fn), None)
    with seeded(seed):
        if purpose.own_model:
            read = _for_own_model(loaders, collate_fn, size, channels, max_gigabytes * 1e9)
        elif collate_fn:
            raise InputError("collate_fn makes the batches of your own fallback, and none was given.")
        else:
            shape, images, notes = _input_shape(loaders, size, channels)
            limits = _row_limits([loader.size for loader in loaders], shape, max_gigabytes)
            classes = kind == "classification" or (kind is None and not loaders[0].has_float_labels())
            pairs = zip(loaders, limits, strict=True)
            sampled = [one.load(shape, limit, classes, generator(seed, one.part)) for one, limit in pairs]
            read = _Read(sampled, notes, images)
    parts, notes = dict(zip(named, read.parts, strict=True)), list(read.notes)
    labels = {part: loaded.labels for part, loaded in parts.items()}
    targets = (
        optional_targets(labels) if purpose.is_log and kind != "regression" else targets_of(labels, kind)
    )
    for part, loaded in parts.items():
        if len(loaded.rows) < loaded.total:
            how = "with the same class shares" if classes and not named[part].streams else "at random"
            notes.append(
                f"Sampled {len(loaded.rows):,} of the {loaded.total:,} rows of {part}, {how}, to fit "
                f"task.max_gigabytes={max_gigabytes:g}."
            )
    datasets = {
        part: LogDataset(x, targets.y[part]) if isinstance(x, Log) else TensorDataset(x, targets.y[part])
        for part, (x, *_) in parts.items()
    }
    return Task(
        name=name,
        train=datasets[TRAIN],
        test=datasets.get(TEST),
        held_out=datasets.get(HELD_OUT),
        plain_images=read.plain_images,
        preprocessor=read.preprocessor,
        kind=targets.kind,
        stated_kind=stated_kind,
        classes=targets.classes,
        labelled=bool(targets.classes) or targets.kind != "classification",
        ids=parts[TRAIN].rows,
        held_out_ids=parts[HELD_OUT].rows if HELD_OUT in parts else None,
        test_ids=parts[TEST].rows if TEST in parts else None,
        notes=(*notes, *targets.notes),
    )


def _for_own_model(
    loaders: Sequence[Loader],
    collate_fn: Collate | None,
    size: int | Sequence[int] | None,
    channels: int | None,
    room: float,
) -> _Read:
    """Every row. `room` is the memory that they may take, in bytes."""
    purpose, stores = loaders[0].purpose, [Store(room)]

    def store() -> Store:
        stores.append(Store(stores[-1].room))  # each is filled before the next is made
        return stores[-1]

    for loader in loaders:
        if loader.streams:
            loader.keep(store())
    tokenizer, text_notes = (None, []) if collate_fn else _read_as_text(loaders)
    first, tensor_room = loaders[0].first(), room * (TENSOR_SHARE if purpose.is_log else 1)
    is_image = isinstance(first, Image.Image)
    is_raw = is_image or isinstance(first, str | PathLike)
    preprocessor = tokenizer or (purpose.preprocessor if is_raw else None)
    if not (collate_fn or preprocessor or is_image):
        with loaders[0].naming(0):
            first = as_tensors(first)
    as_float = not is_several(first) and (not purpose.is_log or getattr(first, "dtype", 0) == torch.float32)

    if not (collate_fn or preprocessor) and (is_image or as_float):
        shape, images, notes = _input_shape(loaders, size, channels)
        if 4 * math.prod(shape) * sum(loader.size for loader in loaders) <= tensor_room:
            parts = [one.load(shape, int(one.size), False, generator(0, one.part)) for one in loaders]
        else:
            parts = [
                read_log(
                    one,
                    lambda x: in_shape(as_input(x), shape),
                    stacked,
                    None if is_at_hand(one.items) and not is_image else store(),
                )
                for one in loaders
            ]
        return _Read(parts, notes, images)

    if size is not None or channels is not None:
        raise InputError("task.size and task.channels do not apply, as the model gets its own kind of input.")
    if collate_fn:
        parts, preprocessor = [read_collated(one, collate_fn, store()) for one in loaders], None
    elif preprocessor:
        parts = [read_preprocessed(loader, preprocessor, store()) for loader in loaders]
    else:
        prepared = untouched(first)
        parts = [
            read_log(one, prepared, stacked, None if is_at_hand(one.items) else store()) for one in loaders
        ]
    parts = _alike(parts, tensor_room, isinstance(preprocessor, Tokenizer))
    return _Read(parts, text_notes, preprocessor=preprocessor)


def _read_as_text(loaders: Sequence[Loader]) -> tuple[Tokenizer | None, list[str]]:
    """If a hub model gets texts, tell each loader their form. Returns the tokenizer to save, and notes."""
    purpose, forms = loaders[0].purpose, []
    if not isinstance(tokenizer := purpose.preprocessor, Tokenizer):
        return None, []
    for loader in loaders:
        sample = loader.sample(SAMPLE_ITEMS)
        form = form_of(sample, purpose.classes, tokenizer.columns, needs_labels=not purpose.is_log)
        if form is None:
            return None, []
        loader.parted = form.parts
        forms.append(form)
    return replace(tokenizer, columns=forms[0].columns), list(forms[0].notes)


def _alike(parts: list[Loaded], room: float, any_length: bool) -> list[Loaded]:
    """Logs of one layout or, if that is plain and they fit, tensors."""
    logs: list[Any] = [part.x for part in parts]
    layout = reduce(Layout.joined, (log.layout for log in logs))
    if any_length:
        layout = layout._replace(fields=tuple(field._replace(shape=(None,)) for field in layout.fields))
    logs = [replace(log, layout=layout) for log in logs]
    if layout.is_plain and 4 * sum(log.shape.numel() for log in logs) <= room:
        logs = list(map(_as_tensor, logs))
    return [part._replace(x=x) for part, x in zip(parts, logs, strict=True)]


def _as_tensor(log: Log) -> Tensor:
    whole = torch.empty(log.shape)
    for span in spans_of(log):
        whole[span] = collated(log[span])
    return whole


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
        check_values(first.shape, MAX_OWN_VALUES if loaders[0].purpose.own_model else MAX_ROW_VALUES)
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
    if loader.streams or loader.items is not loader.dataset:
        return getattr(loader.dataset, "transform", None) is None
    for row in np.linspace(0, loader.size - 1, IMAGES_COMPARED).astype(int):
        source, place = origin(loader.dataset, int(row))
        if getattr(source, "transform", None) is None:
            continue
        try:
            (bare := copy.copy(source)).transform = None
            own, raw = (to_tensor(loader.parts_of(one[place])[0], shape) for one in (source, bare))
        except Exception:  # the user's code may need its transform
            return False
        if (own - raw).abs().mean() > RESAMPLING_GAP:
            return False
    return True


def _row_limits(sizes: Sequence[float], shape: tuple[int, ...], max_gigabytes: float) -> list[int]:
    limits = allot(sizes, int(max_gigabytes * 1e9 / (4 * math.prod(shape))))
    if any(limit < min(size, MIN_SAMPLE_ROWS) for size, limit in zip(sizes, limits, strict=True)):
        raise InputError(
            f"task.max_gigabytes={max_gigabytes:g} holds only {sum(limits)} inputs of shape {list(shape)}. "
            "Raise it, or make the inputs smaller."
        )
    return limits

"""Reading datasets for the user's own model, which gets every row in the form that it expects.

The rows become one float32 tensor if they have that form and fit in memory. Otherwise they become a `Log`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from os import PathLike
from typing import Any

import numpy as np
import torch
from PIL import Image

from neuroevo.core.batches import Batch, tensors_of
from neuroevo.core.errors import InputError
from neuroevo.data.input_shape import input_shape
from neuroevo.data.items import Collate, Collation, as_tensors, check_order, has_several_tensors, stacked
from neuroevo.data.labels import Labels, class_names
from neuroevo.data.layout import Layout
from neuroevo.data.loading import Loaded, LoadedTask, Loader, as_input, evenly_spaced, in_shape
from neuroevo.data.log import Log, map_batches, shortest_and_longest
from neuroevo.data.preprocessors import Preprocessor, QueryTokenizer, Tokenizer
from neuroevo.data.sources import is_in_memory
from neuroevo.data.store import Store
from neuroevo.data.texts.items import SAMPLE_ITEMS, form_of
from neuroevo.data.texts.queries import query_in

TENSOR_SHARE = 1 / 4  # a log above this share of max_gigabytes is not made one tensor, which a run would copy
TRIED_ROWS = 64  # the rows on which a collate_fn is examined
CHECKED_ROWS = (
    8  # the rows on which a hub model is compared with its library, besides the shortest and longest
)


def read_for_own_model(
    loaders: Sequence[Loader],
    collate_fn: Collate | None,
    size: int | Sequence[int] | None,
    channels: int | None,
    max_bytes: float,
) -> LoadedTask:
    """Read every row of each loader. The arguments are those of `task_from_datasets`.

    Rows beyond `max_bytes` of memory are read again when they are needed, or kept in a temporary file.
    """
    purpose = loaders[0].purpose
    stores = _stores(max_bytes)
    max_tensor_bytes = max_bytes * (TENSOR_SHARE if purpose.is_log else 1)
    for loader in loaders:
        if loader.streams:
            loader.keep(next(stores))
    tokenizer, notes = (None, []) if collate_fn else _set_text_form(loaders)
    first = loaders[0].first_input()
    is_image = isinstance(first, Image.Image)
    is_raw = is_image or isinstance(first, str | PathLike)
    preprocessor = None if collate_fn else tokenizer or (purpose.preprocessor if is_raw else None)

    def read_stacked(prepare: Callable[[Any], Any]) -> Iterator[Loaded]:
        for loader in loaders:
            needs_store = is_image or not is_in_memory(loader.items)
            yield _read_log(loader, prepare, stacked, next(stores) if needs_store else None)

    if not (collate_fn or preprocessor):
        if not is_image:
            with loaders[0].naming(0):
                first = as_tensors(first)
        # A log keeps its dtype. Labelled rows become float32, as they do for a built-in fallback.
        if is_image or (
            not has_several_tensors(first) and (not purpose.is_log or first.dtype == torch.float32)
        ):
            shape, plain_images, notes = input_shape(loaders, size, channels)
            if 4 * math.prod(shape) * sum(loader.size for loader in loaders) > max_tensor_bytes:
                parts = list(read_stacked(lambda x: in_shape(as_input(x), shape)))
            else:
                parts = [loader.load(shape) for loader in loaders]
            return LoadedTask(parts, notes, plain_images)

    if size is not None or channels is not None:
        raise InputError("task.size and task.channels do not apply, as the model gets its own kind of input.")
    if collate_fn:
        parts = [_read_collated(loader, collate_fn, next(stores)) for loader in loaders]
    elif preprocessor:
        parts = [_read_preprocessed(loader, preprocessor, next(stores)) for loader in loaders]
    else:
        parts = list(read_stacked(_same_shapes_as(first)))
    parts = _in_one_layout(parts, max_tensor_bytes, any_length=isinstance(preprocessor, Tokenizer))
    return LoadedTask(parts, notes, preprocessor=preprocessor)


def _stores(max_bytes: float) -> Iterator[Store]:
    """Yield stores that share `max_bytes` of memory. Fill each before taking the next."""
    while True:
        store = Store(max_bytes)
        yield store
        max_bytes = store.free_bytes


def _set_text_form(loaders: Sequence[Loader]) -> tuple[Tokenizer | None, list[str]]:
    """If a hub model gets texts, tell each loader where they are. Return the tokenizer to save, and notes."""
    purpose = loaders[0].purpose
    tokenizer = purpose.preprocessor
    if not isinstance(tokenizer, Tokenizer):
        return None, []
    if isinstance(tokenizer, QueryTokenizer):
        for loader in loaders:
            loader.split_item = lambda item: (query_in(item, tokenizer.columns), None)
        return tokenizer, []
    forms = []
    for loader in loaders:
        sample = loader.sample_items(SAMPLE_ITEMS)
        form = form_of(sample, purpose.classes, tokenizer.columns, needs_labels=not purpose.is_log)
        if form is None:
            return None, []
        loader.split_item = form.parts
        forms.append(form)
    return replace(tokenizer, columns=forms[0].columns), list(forms[0].notes)


def _read_log(loader: Loader, prepare: Callable[[Any], Any], collate: Collate, store: Store | None) -> Loaded:
    """Call `prepare` on each input and keep the result in `store`. With no store, call it at each fetch."""
    labels = []

    def read(row: int) -> tuple[Any, Any]:
        with loader.naming(row):
            x, label = loader.input_and_label(loader.items[row])
            label = loader.checked_label(label)
            return prepare(x), label

    def read_first_time(row: int) -> Batch:
        x, label = read(row)
        labels.append(label)
        if store is not None:
            store.add(x, lambda row: read(row)[0])
        return collate([x])

    def fetch(rows: np.ndarray) -> Batch:
        return collate([read(row)[0] if store is None else store[row] for row in rows.tolist()])

    return _loaded(loader, Log.read(fetch, len(loader.items), read_first_time), labels)


def _read_preprocessed(loader: Loader, preprocessor: Preprocessor, store: Store) -> Loaded:
    """Read texts or images through a hub model's `preprocessor`, and check the model on some of them."""
    loaded = _read_log(loader, preprocessor.prepared, preprocessor.collate, store)
    if loader.purpose.check:
        rows = np.union1d(evenly_spaced(loader.size, CHECKED_ROWS), shortest_and_longest(loaded.x)).tolist()
        loader.purpose.check([loader.input_and_label(loader.items[row])[0] for row in rows])
    return loaded


def _read_collated(loader: Loader, collate_fn: Collate, store: Store) -> Loaded:
    """Read items through the user's `collate_fn`. It gets fresh items from `store`, as it may change them."""
    for row in range(len(loader.items)):
        store.add(loader.item(row), loader.item)
    tried = evenly_spaced(len(store), TRIED_ROWS)
    collation = Collation(collate_fn, [store[row] for row in tried])
    labels = []

    def read_first_time(row: int) -> Batch:
        item = store[row]
        with loader.naming(row):
            item_label = loader.input_and_label(item)[1]
            batch, batch_label = collation.with_labels([item])
            labels.append(loader.checked_label(item_label if batch_label is None else batch_label))
        return batch

    def fetch(rows: np.ndarray) -> Batch:
        return collation.with_labels([store[row] for row in rows.tolist()])[0]

    log = Log.read(fetch, len(store), read_first_time)
    check_order(fetch, np.append(tried, shortest_and_longest(log)))
    return _loaded(loader, log, labels)


def _loaded(loader: Loader, log: Log, labels: list[Any]) -> Loaded:
    return Loaded(log, Labels(labels, class_names(loader.dataset, range(len(log)))), log.positions, len(log))


def _same_shapes_as(first: Batch) -> Callable[[Any], Batch]:
    """Return a function that converts an input to tensors, and refuses other shapes than those of `first`."""

    def shapes(x: Batch) -> dict[str, list[int]]:
        return {name: list(tensor.shape) for name, tensor in tensors_of(x).items()}

    def shown(by_name: dict[str, list[int]]) -> object:
        return next(iter(by_name.values())) if len(by_name) == 1 else by_name

    def prepare(x: Any) -> Batch:
        x = as_tensors(x)
        if shapes(x) != expected:
            raise InputError(
                f"its input has the shape {shown(shapes(x))}, but others have {shown(expected)}. "
                "Give a collate_fn that pads them"
            )
        return x

    expected = shapes(first)
    return prepare


def _in_one_layout(parts: list[Loaded], max_bytes: float, any_length: bool) -> list[Loaded]:
    """Give the logs of all parts one layout. If that is plain and they fit in memory, make them tensors."""
    logs: list[Any] = [part.x for part in parts]
    layout = reduce(Layout.joined, (log.layout for log in logs))
    if any_length:  # later texts may have any length, even if all of these have the same
        fields = (field._replace(shape=(None,) * len(field.shape)) for field in layout.fields)
        layout = layout._replace(fields=tuple(fields))
    logs = [replace(log, layout=layout) for log in logs]
    if layout.is_plain and 4 * sum(log.shape.numel() for log in logs) <= max_bytes:
        logs = [map_batches(lambda batch: batch, log) for log in logs]
    return [part._replace(x=x) for part, x in zip(parts, logs, strict=True)]

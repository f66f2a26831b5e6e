"""Reading the rows of one of the user's datasets. Whatever goes wrong, the error names the row.

An *item* is what the dataset yields for one row: an input, often together with a label.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count, islice
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset

from neuroevo.core.errors import InputError
from neuroevo.data.images import to_tensor
from neuroevo.data.items import split_item
from neuroevo.data.labels import WITHOUT_LABELS, Label, Labels, class_names, origin, plain_label
from neuroevo.data.log import Inputs
from neuroevo.data.preprocessors import Preprocessor, Tokenizer
from neuroevo.data.sources import as_dataset
from neuroevo.data.store import Store
from neuroevo.data.task import TRAINING, Purpose

MAX_ROWS = 10_000_000

Input = Image.Image | Tensor


class Loaded(NamedTuple):
    """The N rows that were read from one dataset."""

    x: Inputs
    labels: Labels
    positions: np.ndarray  # [N]: the position of each row in the dataset
    total: int  # the rows in the dataset, which is more than N if a sample was taken


class LoadedTask(NamedTuple):
    """The rows of each of a task's datasets, with the fields of `Task` that reading them decides."""

    parts: list[Loaded]
    notes: Sequence[str]
    plain_images: bool = False
    preprocessor: Preprocessor | None = None


class Loader:
    """Reads one dataset.

    Attributes:
        part: What messages call the dataset, such as "the test data".
        dataset: The user's data, as something to index or iterate.
        items: The same, or the `Store` that holds its items once a stream has been kept.
        streams: Whether the items can only be iterated, and not indexed.
        size: The number of rows, which is infinite for a stream.
        collate_fn: The function that came with a DataLoader, if any.
        split_item: Splits an item for the user's own model into its input and its label.
    """

    def __init__(self, data: Any, part: str, purpose: Purpose = TRAINING) -> None:
        dataset, self.collate_fn = as_dataset(data, by_name=isinstance(purpose.preprocessor, Tokenizer))
        self.dataset = self.items = dataset
        self.part = part
        self.purpose = purpose
        self.split_item: Callable[[Any], tuple[Any, Any]] = split_item
        # An iterator can be read only once. That is enough for the user's own model, as every row is kept.
        self.streams = isinstance(dataset, IterableDataset) or (
            purpose.own_model and isinstance(dataset, Iterator)
        )
        is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        if isinstance(dataset, str | bytes | PathLike):
            raise InputError(
                f"{part.capitalize()} must be a list or a Dataset of inputs, not the single value "
                f"{dataset!r:.40}. If that is a file, read it first, or give it to `neuroevo run`."
            )
        if isinstance(dataset, Mapping) or not (self.streams or is_indexed):
            raise InputError(
                f"{part.capitalize()} must be a Dataset, a list, a tensor or an array, "
                f"not a {type(dataset).__name__}."
            )
        self.size = math.inf if self.streams else len(dataset)
        if not self.streams:
            self._check_size(len(dataset))

    def keep(self, store: Store) -> None:
        """Read a stream to its end into `store`, after which its items can be indexed."""
        for _, item in self._streamed_items():
            store.add(item)
        self.items = store
        self.streams = False
        self.size = len(store)

    @contextmanager
    def naming(self, row: int) -> Iterator[None]:
        """Turn any error inside the block into an InputError that names this row."""
        try:
            yield
        except InputError as error:
            raise InputError(f"Row {row} of {self.part}: {str(error).rstrip('.')}.") from None
        except Exception as error:  # the dataset is the user's code, which may raise anything
            cause = " ".join([f"{type(error).__name__}:", *str(error).splitlines()[:1]])
            raise InputError(f"Reading row {row} of {self.part} failed with {cause}") from error

    def item(self, row: int) -> Any:
        """Return the item of this row, as the dataset yields it."""
        with self.naming(row):
            return self.items[row]

    def input_and_label(self, item: Any) -> tuple[Any, Any]:
        """Split an item into its input and its label, and convert neither."""
        if self.purpose.own_model:
            return self.split_item(item)
        if not isinstance(item, tuple | list) or len(item) != 2:
            found = f"{len(item)} values" if isinstance(item, tuple | list) else f"a {type(item).__name__}"
            raise InputError(f"it is {found}, but a dataset must yield pairs (x, y). {WITHOUT_LABELS}")
        return item[0], item[1]

    def checked_label(self, label: Any) -> Any:
        """Return `label` as a number or a name. In a log, a missing or unusable label becomes None."""
        if label is None and not self.purpose.is_log:
            raise InputError(f"its label is None, or missing. {WITHOUT_LABELS}")
        try:
            return plain_label(label)
        except InputError:
            if self.purpose.is_log:
                return None
            raise

    def first_input(self) -> Any:
        """Return the input of the first row, unconverted."""
        with self.naming(0), torch.random.fork_rng(devices=[]):
            return self.input_and_label(self.items[0])[0]

    def sample_items(self, n_rows: int) -> list[Any]:
        """Return up to `n_rows` items from all over a dataset that can be indexed."""
        with torch.random.fork_rng(devices=[]):
            return [self.item(row) for row in evenly_spaced(self.size, n_rows)]

    def sample_inputs(self, n_rows: int) -> Iterator[Input]:
        """Yield up to `n_rows` inputs from all over the dataset, or from the start of a stream."""
        return (x for _, x, _ in self._sample(n_rows))

    def has_float_labels(self) -> bool:
        """Return whether the first label is a float, which suggests a regression."""
        _, _, label = next(self._sample(1))
        return isinstance(label, float)

    def load(self, shape: tuple[int, ...], rows: np.ndarray | None = None) -> Loaded:
        """Read the given `rows`, or all rows, into one float32 tensor of `[N, *shape]`."""
        rows = np.arange(len(self.items)) if rows is None else rows
        x = torch.empty(len(rows), *shape)
        labels = []
        for slot, (row, value, label) in enumerate(self._read(rows.tolist())):
            with self.naming(row):
                x[slot] = in_shape(value, shape)
            labels.append(label)
        return Loaded(x, Labels(labels, class_names(self.dataset, rows.tolist())), rows, len(self.items))

    def load_sample(
        self, shape: tuple[int, ...], limit: int, has_classes: bool, rng: np.random.Generator
    ) -> Loaded:
        """Read at most `limit` rows, as `load` does. With `has_classes`, a sample keeps the class shares."""
        if self.streams:
            return self._load_stream(shape, limit, rng)
        if self.size <= limit:
            return self.load(shape)
        strata = self._all_labels() if has_classes else np.zeros(len(self.items))
        return self.load(shape, _stratified_sample(strata, limit, rng))

    def _load_stream(self, shape: tuple[int, ...], limit: int, rng: np.random.Generator) -> Loaded:
        """Take a reservoir sample in one pass, as a stream may give its rows in another order each time."""
        kept: dict[int, tuple[int, Tensor, Label]] = {}
        for row, value, label in self._converted(self._streamed_items()):
            slot = row if row < limit else int(rng.integers(row + 1))
            if slot < limit:
                with self.naming(row):
                    kept[slot] = row, in_shape(value, shape).clone(), label
        rows, inputs, labels = zip(*sorted(kept.values(), key=lambda entry: entry[0]), strict=True)
        names = class_names(self.dataset, rows)
        return Loaded(torch.stack(inputs), Labels(list(labels), names), np.array(rows), row + 1)

    def _all_labels(self) -> np.ndarray:
        """Return each row's label as text. A list of `targets`, as in torchvision, saves reading the rows."""
        rows = range(len(self.dataset))
        labels = []
        for source, index in (origin(self.dataset, row) for row in rows):
            targets: Any = getattr(source, "targets", None)
            if not isinstance(targets, list | np.ndarray | Tensor) or len(targets) != len(source):
                return np.array([str(label) for _, _, label in self._read(rows)])
            labels.append(targets[index].tolist() if isinstance(targets, Tensor) else targets[index])
        return np.array(list(map(str, labels)))

    def _sample(self, n_rows: int) -> Iterator[tuple[int, Input, Label]]:
        if self.streams:
            return self._converted(islice(self._streamed_items(), n_rows))
        return self._read(evenly_spaced(self.size, n_rows))

    def _read(self, rows: Iterable[int]) -> Iterator[tuple[int, Input, Label]]:
        return self._converted((row, self.item(row)) for row in rows)

    def _converted(self, items: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Input, Label]]:
        """Yield the position, the checked input and the checked label of each numbered item."""
        for row, item in items:
            with self.naming(row):
                x, label = self.input_and_label(item)
                label = self.checked_label(label)
                x = as_input(x)
            yield row, x, label

    def _streamed_items(self) -> Iterator[tuple[int, Any]]:
        end = object()
        with self.naming(0):
            items = iter(self.dataset)
        for row in count():
            with self.naming(row):
                item = next(items, end)
            if item is end:
                break
            self._check_size(row + 1)
            yield row, item
        self._check_size(row)

    def _check_size(self, n_rows: int) -> None:
        if not n_rows:
            raise InputError(f"There are no rows in {self.part}.")
        if n_rows > MAX_ROWS:
            raise InputError(f"There are over {MAX_ROWS:,} rows in {self.part}, the limit. Give a subset.")


def evenly_spaced(n_rows: float, count: int) -> list[int]:
    """Return up to `count` distinct positions, evenly spaced from the first row to the last."""
    return np.unique(np.linspace(0, n_rows - 1, count).astype(int)).tolist()


def as_input(x: Any) -> Input:
    """Convert one input to a PIL image, or to a float tensor on the CPU that holds its values exactly."""
    if isinstance(x, Image.Image):
        return x
    if not isinstance(x, Tensor):
        array = np.asarray(x)
        if array.dtype.kind not in "biuf":
            raise InputError(f"its input is {x!r:.40}, not an image, or an array or tensor of real numbers")
        if array.dtype == np.uint8 and channels_last(array.shape):
            return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
        x = torch.from_numpy(np.array(array, np.float32 if np.can_cast(array.dtype, "f") else np.float64))
    if x.is_complex() or not x.numel():
        raise InputError(f"its input is {'complex' if x.numel() else 'empty'}, but must hold real numbers")
    needs_float64 = x.dtype in (torch.float64, torch.int64, torch.int32)
    return torch.atleast_1d(x.detach().to("cpu", torch.float64 if needs_float64 else torch.float32))


def in_shape(value: Input, shape: tuple[int, ...]) -> Tensor:
    """Return one input as a finite float32 tensor of `shape`. Only an image is resized to fit."""
    if isinstance(value, Image.Image):
        if len(shape) != 3 or shape[0] not in (1, 3):
            raise InputError(f"it is an image, but other inputs have the shape {list(shape)}")
        return to_tensor(value, shape)
    if value.shape != shape:
        raise InputError(
            f"its input has the shape {list(value.shape)}, but others have {list(shape)}. "
            "Resize or pad the inputs to one shape or, for your own fallback, give a collate_fn"
        )
    value = value.float()
    if not value.isfinite().all():
        raise InputError("it has a NaN or infinite input. Fill it in, or leave the row out")
    return value


def channels_last(shape: Sequence[int]) -> bool:
    """Return whether `shape` looks like that of an image stored as `[height, width, channels]`."""
    return len(shape) == 3 and shape[2] in (1, 3, 4) and min(shape[:2]) > 4


def _stratified_sample(strata: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` sorted positions, with each stratum's natural share and, if possible, one of each."""
    order = rng.permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    # The rows of each stratum are spread evenly from 0 to 1, and those with the lowest keys are taken.
    keys = np.empty(len(strata))
    for members in np.split(order, np.unique(strata[order], return_index=True)[1][1:]):
        keys[members] = (np.arange(len(members)) + 0.5) / len(members)
        keys[members[0]] = 0
    return np.sort(np.argsort(keys, kind="stable")[:count])

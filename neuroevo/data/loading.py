"""Reading the rows of a user's dataset into one tensor. Whatever goes wrong, the row is named."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from neuroevo.data.items import parted
from neuroevo.data.labels import WITHOUT_LABELS, Label, Labels, class_names, origin, plain_label
from neuroevo.data.log import Inputs
from neuroevo.data.preprocessors import Tokenizer
from neuroevo.data.sources import as_dataset
from neuroevo.data.store import Store
from neuroevo.data.task import TRAINING, Purpose

MAX_ROWS = 10_000_000
PRECISION_ROWS = 32

Input = Image.Image | Tensor


class Loaded(NamedTuple):
    x: Inputs
    labels: Labels
    rows: np.ndarray  # [N]: positions in the dataset
    total: int  # rows in the dataset


class Loader:
    def __init__(self, data: Any, part: str, purpose: Purpose = TRAINING) -> None:
        """`part` names the dataset in messages, such as "the test data"."""
        dataset, self.collate_fn = as_dataset(data, by_name=isinstance(purpose.preprocessor, Tokenizer))
        self.parted: Callable[[Any], tuple[Any, Any]] = parted  # how an item for the user's model comes apart
        self.dataset, self.items, self.part, self.purpose = dataset, dataset, part, purpose
        indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        # What can be read only once will do where every row is kept.
        self.streams = isinstance(
            dataset, IterableDataset | Iterator if purpose.own_model else IterableDataset
        )
        if isinstance(dataset, str | bytes | PathLike):
            raise InputError(
                f"{part.capitalize()} must be a list or a Dataset of inputs, not the single value "
                f"{dataset!r:.40}. If that is a file, read it first, or give it to `neuroevo run`."
            )
        if isinstance(dataset, Mapping) or not (self.streams or indexed):
            raise InputError(
                f"{part.capitalize()} must be a Dataset, a list, a tensor or an array, "
                f"not a {type(dataset).__name__}."
            )
        self.size = math.inf if self.streams else len(dataset)
        if not self.streams:
            self._check_size(len(dataset))

    def keep(self, store: Store) -> None:
        """Read a stream to its end, after which it can be indexed."""
        for _, item in self._streamed():
            store.add(item)
        self.items, self.streams, self.size = store, False, len(store)

    def _check_size(self, rows: int) -> None:
        if not rows:
            raise InputError(f"There are no rows in {self.part}.")
        if rows > MAX_ROWS:
            raise InputError(f"There are over {MAX_ROWS:,} rows in {self.part}, the limit. Give a subset.")

    @contextmanager
    def naming(self, row: int) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"Row {row} of {self.part}: {str(error).rstrip('.')}.") from None
        except Exception as error:  # the dataset is the user's code, which may raise anything
            cause = " ".join([f"{type(error).__name__}:", *str(error).splitlines()[:1]])
            raise InputError(f"Reading row {row} of {self.part} failed with {cause}") from error

    def parts_of(self, item: Any) -> tuple[Any, Any]:
        """Its input and its label, as they are."""
        if self.purpose.own_model:
            return self.parted(item)
        if not isinstance(item, tuple | list) or len(item) != 2:
            found = f"{len(item)} values" if isinstance(item, tuple | list) else f"a {type(item).__name__}"
            raise InputError(f"it is {found}, but a dataset must yield pairs (x, y). {WITHOUT_LABELS}")
        return item[0], item[1]

    def label(self, label: Any) -> Any:
        """A `Label` or, in a log, perhaps None."""
        if label is None and not self.purpose.is_log:
            raise InputError(f"its label is None, or missing. {WITHOUT_LABELS}")
        try:
            return plain_label(label)
        except InputError:
            if self.purpose.is_log:
                return None
            raise

    def pair(self, item: Any) -> tuple[Any, Label]:
        x, label = self.parts_of(item)
        return x, self.label(label)

    def first(self) -> Any:
        """The first input, as it is."""
        with self.naming(0), torch.random.fork_rng(devices=[]):
            return self.parts_of(self.items[0])[0]

    def sample(self, count: int) -> list[Any]:
        """Return up to `count` items as they are, from all over a dataset that can be indexed."""
        items = []
        for row in np.unique(np.linspace(0, self.size - 1, count).astype(int)).tolist():
            with self.naming(row), torch.random.fork_rng(devices=[]):
                items.append(self.items[row])
        return items

    def _checked(self, row: int, item: Any) -> tuple[int, Input, Label]:
        with self.naming(row):
            x, label = self.pair(item)
            return row, as_input(x), label

    def _pairs(self, rows: Sequence[int]) -> Iterator[tuple[int, Input, Label]]:
        for row in rows:
            with self.naming(row):
                item = self.items[row]
            yield self._checked(row, item)

    def _streamed(self) -> Iterator[tuple[int, Any]]:
        with self.naming(0):
            items, end = iter(self.dataset), object()
        for row in count():
            with self.naming(row):
                if (item := next(items, end)) is end:
                    break
            self._check_size(row + 1)
            yield row, item
        self._check_size(row)

    def _stream(self) -> Iterator[tuple[int, Input, Label]]:
        return (self._checked(row, item) for row, item in self._streamed())

    def glance(self, rows: int) -> Iterator[Input]:
        """A few inputs, from all over the dataset if it can be indexed."""
        if self.streams:
            return (x for _, x, _ in islice(self._stream(), rows))
        spread = np.unique(np.linspace(0, self.size - 1, rows).astype(int))
        return (x for _, x, _ in self._pairs(spread.tolist()))

    def check_precision(self, shape: tuple[int, ...]) -> None:
        """The model reads float32, in which a small change far from zero is lost."""
        rows = [x for x in self.glance(PRECISION_ROWS) if isinstance(x, Tensor) and x.shape == shape]
        x = torch.stack(rows).flatten(1).double()
        lost, spread = (x - x.float()).std(0, correction=0), x.std(0, correction=0)
        if (blurred := (lost > 0.01 * spread) & (spread > 1e-12 * x[0].abs())).any():
            at = int(blurred.int().argmax())
            raise InputError(
                f"Input {at} of {self.part} varies by {spread[at]:.3g} around {x[:, at].mean():.9g}, which "
                "float32 cannot hold. Subtract that offset in the dataset, and from new inputs."
            )

    def has_float_labels(self) -> bool:
        return isinstance(next(self._stream() if self.streams else self._pairs([0]))[2], float)

    def load(self, shape: tuple[int, ...], limit: int, classes: bool, rng: np.random.Generator) -> Loaded:
        """At most `limit` rows. With `classes`, a sample keeps the shares of the labels."""
        if self.streams:
            return self._load_stream(shape, limit, rng)
        rows = np.arange(total := len(self.items))
        if total > limit:
            rows = stratified(self._strata() if classes else np.zeros(total), limit, rng)
        x, labels = torch.empty(len(rows), *shape), []
        for slot, (row, value, label) in enumerate(self._pairs(rows.tolist())):
            x[slot] = self._tensor(row, value, shape)
            labels.append(label)
        return Loaded(x, Labels(labels, class_names(self.dataset, rows.tolist())), rows, total)

    def _load_stream(self, shape: tuple[int, ...], limit: int, rng: np.random.Generator) -> Loaded:
        """Reservoir sampling, as a stream may give its rows in another order each time."""
        kept: dict[int, tuple[int, Tensor, Label]] = {}
        for row, value, label in self._stream():
            if (slot := row if row < limit else int(rng.integers(row + 1))) < limit:
                kept[slot] = row, self._tensor(row, value, shape).clone(), label
        rows, inputs, labels = zip(*sorted(kept.values(), key=lambda one: one[0]), strict=True)
        names = class_names(self.dataset, rows)
        return Loaded(torch.stack(inputs), Labels(list(labels), names), np.array(rows), row + 1)

    def _strata(self) -> np.ndarray:
        """From `targets` where the dataset lists them, as torchvision's do; otherwise by a pass over it."""
        labels, rows = [], range(len(self.dataset))
        for source, place in (origin(self.dataset, row) for row in rows):
            targets: Any = getattr(source, "targets", None)
            if not isinstance(targets, list | np.ndarray | Tensor) or len(targets) != len(source):
                return np.array([str(label) for _, _, label in self._pairs(rows)])
            labels.append(targets[place].tolist() if isinstance(targets, Tensor) else targets[place])
        return np.array(list(map(str, labels)))

    def _tensor(self, row: int, value: Input, shape: tuple[int, ...]) -> Tensor:
        with self.naming(row):
            return in_shape(value, shape)


def in_shape(value: Input, shape: tuple[int, ...]) -> Tensor:
    if isinstance(value, Image.Image):
        if len(shape) != 3 or shape[0] not in (1, 3):
            raise InputError(f"it is an image, but other inputs have the shape {list(shape)}")
        return to_tensor(value, shape)
    if value.shape != shape:
        raise InputError(
            f"its input has the shape {list(value.shape)}, but others have {list(shape)}. "
            "Resize or pad the inputs to one shape or, for your own fallback, give a collate_fn"
        )
    if not (value := value.float()).isfinite().all():
        raise InputError("it has a NaN or infinite input. Fill it in, or leave the row out")
    return value


def as_input(x: Any) -> Input:
    if isinstance(x, Image.Image):
        return x
    if not isinstance(x, Tensor):
        array = np.asarray(x)
        if array.dtype.kind not in "biuf":
            raise InputError(f"its input is {x!r:.40}, not an image, or an array or tensor of real numbers")
        if array.dtype == np.uint8 and channels_last(array.shape):
            return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
        x = torch.from_numpy(
            np.array(array, dtype=np.float32 if np.can_cast(array.dtype, "f") else np.float64)
        )
    if x.is_complex() or not x.numel():
        raise InputError(f"its input is {'complex' if x.numel() else 'empty'}, but must hold real numbers")
    exact = x.dtype not in (torch.float64, torch.int64, torch.int32)
    return torch.atleast_1d(x.detach().to("cpu", torch.float32 if exact else torch.float64))


def channels_last(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and shape[2] in (1, 3, 4) and min(shape[:2]) > 4


def allot(sizes: Sequence[float], capacity: int) -> list[int]:
    """How many rows each part may keep: small parts stay whole, and the others share the rest equally."""
    allowed = [0] * len(sizes)
    for done, part in enumerate(np.argsort(sizes, kind="stable")):
        allowed[part] = int(min(sizes[part], capacity // (len(sizes) - done)))
        capacity -= allowed[part]
    return allowed


def stratified(strata: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` sorted positions, with the natural share of each stratum and, room allowing, one of each."""
    place = np.empty(len(strata))
    order = rng.permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    for members in np.split(order, np.unique(strata[order], return_index=True)[1][1:]):
        place[members] = (np.arange(len(members)) + 0.5) / len(members)
        place[members[0]] = 0
    return np.sort(np.argsort(place, kind="stable")[:count])

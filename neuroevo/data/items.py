"""Turning the items of a dataset into the batches that the user's own model takes, and their labels."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuroevo.core.batches import Batch, tensors_of
from neuroevo.core.errors import InputError, one_line
from neuroevo.data.layout import Layout
from neuroevo.data.records import LABEL_KEYS

Collate = Callable[[list[Any]], Any]


def split_item(item: Any) -> tuple[Any, Any]:
    """Return an item's input, and its label or None. A list of numbers or of words is all input."""
    if isinstance(item, Mapping):
        label = next((item[key] for key in LABEL_KEYS if key in item), None)
        return {key: value for key, value in item.items() if key not in LABEL_KEYS}, label
    if not isinstance(item, tuple | list) or not item:
        return item, None
    if isinstance(item, list) and (_all_are(item, Number) or _all_are(item, str)):
        return item, None
    if len(item) == 1:
        return split_item(item[0]) if isinstance(item[0], Mapping) else (item[0], None)
    last_shape = _shape(item[-1])
    if len(item) == 2:  # the second value is the label, unless it has the first one's shape, as a mask does
        is_mask = last_shape == _shape(item[0]) and np.prod(last_shape) > 1
        return (item, None) if is_mask else (item[0], item[1])
    if isinstance(item, tuple) and last_shape == () and not _all_are(item, Number):
        return item[:-1], item[-1]
    return item, None


def _all_are(values: Sequence[Any], kind: type) -> bool:
    return all(isinstance(value, kind) for value in values)


def _shape(value: Any) -> tuple[int, ...]:
    return (len(value),) if isinstance(value, list | tuple) else tuple(getattr(value, "shape", ()))


def has_several_tensors(x: Any) -> bool:
    """Return whether one input is a dict or tuple of arrays, and not a single array."""
    return isinstance(x, Mapping) or (isinstance(x, tuple) and any(map(_shape, x)))


def as_tensors(x: Any) -> Batch:
    """Convert the arrays of one input or batch to tensors on the CPU, keeping their dtypes and keys."""
    if isinstance(x, Mapping):
        return {key: _tensor(value, f"its {key!r}") for key, value in x.items()}
    if has_several_tensors(x):
        return getattr(x, "_make", tuple)(_tensor(value, "a part of it") for value in x)
    return torch.atleast_1d(_tensor(x, "its input"))


def _tensor(value: Any, noun: str) -> Tensor:
    if isinstance(value, str):
        raise InputError(f"{noun} is text. Give a collate_fn that tokenises it, or use fallback=hub")
    try:
        if isinstance(value, np.ndarray | np.generic):
            value = np.array(value, value.dtype.newbyteorder("="), order="C")
        tensor = torch.as_tensor(value).detach().cpu()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{noun} is {value!r:.40}, not an array or tensor of numbers") from None
    if tensor.is_complex() or not tensor.numel():
        raise InputError(f"{noun} is {'complex' if tensor.numel() else 'empty'}, but must hold real numbers")
    return tensor


def stacked(rows: Sequence[Batch]) -> Batch:
    """Stack single rows of equal shapes into a batch with the same container."""
    if isinstance(first := rows[0], Tensor):
        return torch.stack(list(rows))
    if isinstance(first, Mapping):
        return {key: torch.stack([row[key] for row in rows]) for key in first}
    return getattr(first, "_make", tuple)(torch.stack(column) for column in zip(*rows, strict=True))


class Collation:
    """Calls the user's `collate_fn`, and separates the batch for the model from any labels.

    If the function returns a tuple, a `sample` of items shows whether its last element holds the labels.
    """

    def __init__(self, collate_fn: Collate, sample: Sequence[Any]) -> None:
        self.collate_fn = collate_fn
        labels = [split_item(item)[1] for item in sample]
        self.ends_in_labels = _end_in_labels([self._called([item]) for item in sample], labels)

    def _called(self, items: list[Any]) -> Any:
        try:
            return self.collate_fn(items)
        except Exception as error:  # the user's code may raise anything
            raise InputError(f"collate_fn failed with {type(error).__name__}: {one_line(error)}.") from error

    def with_labels(self, items: list[Any]) -> tuple[Batch, Any]:
        """Return the batch of these items, and the labels that came with it or None."""
        n_items = len(items)  # the user's function may change the list
        batch = self._called(items)
        labels = None
        if isinstance(batch, tuple | list):
            if self.ends_in_labels:
                *batch, labels = batch
            batch = batch[0] if len(batch) == 1 else batch
        if isinstance(batch, Mapping):
            batch, named_labels = split_item(batch)
            labels = labels if named_labels is None else named_labels
        try:
            batch = as_tensors(tuple(batch) if isinstance(batch, list) else batch)
            Layout.of(batch, n_items)
        except InputError as error:
            raise InputError(f"collate_fn gave no batch for a model: {one_line(error)}.") from None
        return batch, labels


def _end_in_labels(batches: Sequence[Any], labels: Sequence[Any]) -> bool:
    """Return whether the last element of these one-item batches is the label, and not an input.

    `labels` are those that the items themselves hold. A common last input is the length of each row.
    """
    if not all(isinstance(batch, tuple | list) and len(batch) > 1 for batch in batches):
        return False
    if any(batch[-1] is None for batch in batches):
        return True
    if any(label is None for label in labels) or any(np.prod(_shape(batch[-1])) > 1 for batch in batches):
        return False
    ends = [str(_scalar(batch[-1])) for batch in batches]
    given = [str(_scalar(label)) for label in labels]
    if len(set(ends)) == 1:
        return ends == given
    are_lengths = all(end in map(str, _shape(batch[0])[1:]) for end, batch in zip(ends, batches, strict=True))
    # The function may have translated the labels, for example each name to a number.
    return not are_lengths and len(set(zip(given, ends, strict=True))) == len(set(given))


def _scalar(value: Any) -> Any:
    """Unwrap a single value from tensors and lists, so that `tensor([1.0])` and `1` compare equal."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple) and len(value) == 1:
        return _scalar(value[0])
    return int(value) if isinstance(value, int | float) and float(value).is_integer() else value


def _same(a: Tensor, b: Tensor) -> bool:
    if a.is_floating_point() and a.shape == b.shape:  # a row's position in the batch may change its rounding
        return bool((a - b).abs().max() <= 1e-5 * a.abs().max())
    return torch.equal(a, b)


def check_order(fetch: Callable[[np.ndarray], Batch], rows: np.ndarray) -> None:
    """Refuse a `fetch` that reorders the rows of a batch, as scores would then go to the wrong rows."""
    forward, backward = (tensors_of(fetch(order)).values() for order in (rows, rows[::-1]))
    if not all(_same(a, b.flip(0)) for a, b in zip(forward, backward, strict=True)):
        raise InputError(
            "collate_fn sorts its batch, or changes it at random, so answers could not be matched to rows. "
            "Make it keep the items' order (pack_padded_sequence takes enforce_sorted=False), and move "
            "anything random into the dataset."
        )

"""From the items that a dataset yields to the batches that a user's model takes, and their labels."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuroevo.core.batches import Batch, tensors_of
from neuroevo.core.errors import InputError, one_line
from neuroevo.data.layout import Layout

LABEL_KEYS = ("labels", "label")

Collate = Callable[[list[Any]], Any]


def parted(item: Any) -> tuple[Any, Any]:
    """An item's input, and its label or None. A list of numbers, or of words, is all input."""
    if isinstance(item, Mapping):
        label = next((item[key] for key in LABEL_KEYS if key in item), None)
        return {key: value for key, value in item.items() if key not in LABEL_KEYS}, label
    flat = isinstance(item, list) and any(
        all(isinstance(one, kind) for one in item) for kind in (Number, str)
    )
    if flat or not isinstance(item, tuple | list) or not item:
        return item, None
    if len(item) == 1:
        return parted(item[0]) if isinstance(item[0], Mapping) else (item[0], None)
    first, last = _shape(item[0]), _shape(item[-1])
    if len(item) == 2:  # unless the second is like the first, as a mask is
        return (item, None) if last == first and np.prod(last) > 1 else (item[0], item[1])
    if isinstance(item, tuple) and last == () and not all(isinstance(one, Number) for one in item):
        return item[:-1], item[-1]
    return item, None


def _shape(value: Any) -> tuple[int, ...]:
    return (len(value),) if isinstance(value, list | tuple) else tuple(getattr(value, "shape", ()))


def is_several(x: Any) -> bool:
    return isinstance(x, Mapping) or (isinstance(x, tuple) and any(map(_shape, x)))


def as_tensors(x: Any) -> Batch:
    """With the same dtypes and keys."""
    if isinstance(x, Mapping):
        return {key: _tensor(value, f"its {key!r}") for key, value in x.items()}
    if is_several(x):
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
    if isinstance(first := rows[0], Tensor):
        return torch.stack(list(rows))
    if isinstance(first, Mapping):
        return {key: torch.stack([row[key] for row in rows]) for key in first}
    return getattr(first, "_make", tuple)(torch.stack(column) for column in zip(*rows, strict=True))


class Collation:
    """A user's `collate_fn`. From a `sample` of items it learns whether a tuple ends in the labels."""

    def __init__(self, collate_fn: Collate, sample: Sequence[Any]) -> None:
        self.collate_fn = collate_fn
        labels = [parted(item)[1] for item in sample]
        self.ends_in_labels = _end_in_labels([self._called([item]) for item in sample], labels)

    def _called(self, items: list[Any]) -> Any:
        try:
            return self.collate_fn(items)
        except Exception as error:  # the user's code may raise anything
            raise InputError(f"collate_fn failed with {type(error).__name__}: {one_line(error)}.") from error

    def with_labels(self, items: list[Any]) -> tuple[Batch, Any]:
        count, batch, labels = len(items), self._called(items), None
        if isinstance(batch, tuple | list):
            if self.ends_in_labels:
                *batch, labels = batch
            batch = batch[0] if len(batch) == 1 else batch
        if isinstance(batch, Mapping):
            batch, own = parted(batch)
            labels = labels if own is None else own
        try:
            batch = as_tensors(tuple(batch) if isinstance(batch, list) else batch)
            Layout.of(batch, count)
        except InputError as error:
            raise InputError(f"collate_fn gave no batch for a model: {one_line(error)}.") from None
        return batch, labels

    def __call__(self, items: list[Any]) -> Batch:
        return self.with_labels(items)[0]


def _end_in_labels(batches: Sequence[Any], labels: Sequence[Any]) -> bool:
    """Of batches of one item each. Their last part might also be an input, such as the lengths."""
    if not all(isinstance(batch, tuple | list) and len(batch) > 1 for batch in batches):
        return False
    if any(batch[-1] is None for batch in batches):
        return True
    if any(label is None for label in labels) or any(np.prod(_shape(one[-1])) > 1 for one in batches):
        return False
    ends, given = ([str(_scalar(one)) for one in part] for part in ([one[-1] for one in batches], labels))
    if len(set(ends)) == 1:
        return ends == given
    lengths = all(end in map(str, _shape(one[0])[1:]) for end, one in zip(ends, batches, strict=True))
    # The labels may have been put in other terms, such as a number for each name.
    return not lengths and len(set(zip(given, ends, strict=True))) == len(set(given))


def _scalar(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple) and len(value) == 1:
        return _scalar(value[0])
    return int(value) if isinstance(value, int | float) and float(value).is_integer() else value


def _same(one: Tensor, other: Tensor) -> bool:
    if one.is_floating_point() and one.shape == other.shape:  # a row's place may change its rounding
        return bool((one - other).abs().max() <= 1e-5 * one.abs().max())
    return torch.equal(one, other)


def check_order(fetch: Callable[[np.ndarray], Batch], rows: np.ndarray) -> None:
    """A batch must hold its rows in the order given, or scores would go to the wrong rows."""
    forward, backward = (tensors_of(fetch(order)).values() for order in (rows, rows[::-1]))
    if not all(_same(one, other.flip(0)) for one, other in zip(forward, backward, strict=True)):
        raise InputError(
            "collate_fn sorts its batch, or changes it at random, so answers could not be matched to rows. "
            "Make it keep the items' order (pack_padded_sequence takes enforce_sorted=False), and move "
            "anything random into the dataset."
        )

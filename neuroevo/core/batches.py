"""What a model takes in one call: a tensor, or a dict or tuple of tensors whose first axis is the row."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

Batch = Any  # a Tensor, a Mapping of them, or a tuple or list of them
ONLY = "x"  # the name of a batch's tensor, if that is all it is


def tensors_of(batch: Batch) -> dict[str, Tensor]:
    if isinstance(batch, Tensor):
        return {ONLY: batch}
    if isinstance(batch, Mapping):
        return dict(batch)
    return {f"{ONLY}{place}": tensor for place, tensor in enumerate(batch)}


def first_of(batch: Batch) -> Tensor:
    return batch if isinstance(batch, Tensor) else next(iter(tensors_of(batch).values()))


def n_rows(batch: Batch) -> int:
    return first_of(batch).shape[0]


def mapped(batch: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
    if isinstance(batch, Tensor):
        return change(batch)
    if isinstance(batch, Mapping):
        return {name: change(tensor) for name, tensor in batch.items()}
    return getattr(batch, "_make", type(batch))(map(change, batch))


def take(batch: Batch, rows: Any) -> Batch:
    """The rows of a slice, a list, or a tensor of positions. They keep any padding that they had."""
    if isinstance(rows, Tensor):
        return mapped(batch, lambda tensor: tensor.index_select(0, rows.to(tensor.device)))
    return mapped(batch, lambda tensor: tensor[rows])

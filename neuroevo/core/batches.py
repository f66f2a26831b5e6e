"""Batches. A batch is what a model takes in one call: a tensor, or a dict or tuple of tensors.

The first axis of every tensor counts the rows.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

Batch = Any  # a Tensor, a Mapping of them, or a tuple or list of them
ONLY = "x"  # the name of the tensor of a batch that is a single tensor


def tensors_of(batch: Batch) -> dict[str, Tensor]:
    """Return the tensors of `batch` by name. Those of a tuple are named x0, x1 and so on."""
    if isinstance(batch, Tensor):
        return {ONLY: batch}
    if isinstance(batch, Mapping):
        return dict(batch)
    return {f"{ONLY}{index}": tensor for index, tensor in enumerate(batch)}


def first_of(batch: Batch) -> Tensor:
    """Return the first tensor of `batch`."""
    return batch if isinstance(batch, Tensor) else next(iter(tensors_of(batch).values()))


def n_rows(batch: Batch) -> int:
    """Return the number of rows in `batch`."""
    return first_of(batch).shape[0]


def mapped(batch: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
    """Apply `change` to each tensor of `batch`, and return the results in the same kind of container."""
    if isinstance(batch, Tensor):
        return change(batch)
    if isinstance(batch, Mapping):
        return {name: change(tensor) for name, tensor in batch.items()}
    return getattr(batch, "_make", type(batch))(map(change, batch))


def take(batch: Batch, rows: Any) -> Batch:
    """Return the `rows` of `batch`, with their padding. `rows` is a slice, or positions in any form."""
    if isinstance(rows, Tensor):
        return mapped(batch, lambda tensor: tensor.index_select(0, rows.to(tensor.device)))
    return mapped(batch, lambda tensor: tensor[rows])

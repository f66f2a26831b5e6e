"""Batches. A batch is what a model takes in one call: a tensor, or a dict or tuple of tensors.

The first axis of every tensor counts the rows. A bundle is served without PyTorch, so this module does not
import it, and takes NumPy arrays in place of tensors too.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Array = Any  # a tensor or a NumPy array
Batch = Any  # an Array, a Mapping of them, or a tuple or list of them
ONLY = "x"  # the name of the tensor of a batch that is a single tensor


def is_tensor(x: object) -> bool:
    """Return whether `x` is a PyTorch tensor."""
    return hasattr(x, "data_ptr")


def as_array(x: Array) -> np.ndarray:
    """Return the values of `x` in NumPy. Floats of 16 bits become float32, as NumPy has no bfloat16."""
    if isinstance(x, np.ndarray):
        return x
    return (x.float() if x.itemsize == 2 and x.is_floating_point() else x).numpy(force=True)


def as_tensors(batch: Batch) -> Batch:
    """Return a batch of NumPy arrays as tensors that share their memory."""
    import torch

    return mapped(batch, torch.from_numpy)


def tensors_of(batch: Batch) -> dict[str, Array]:
    """Return the tensors of `batch` by name. Those of a tuple are named x0, x1 and so on."""
    if hasattr(batch, "shape"):
        return {ONLY: batch}
    if isinstance(batch, Mapping):
        return dict(batch)
    return {f"{ONLY}{index}": tensor for index, tensor in enumerate(batch)}


def first_of(batch: Batch) -> Array:
    """Return the first tensor of `batch`."""
    return batch if hasattr(batch, "shape") else next(iter(tensors_of(batch).values()))


def n_rows(batch: Batch) -> int:
    """Return the number of rows in `batch`."""
    return first_of(batch).shape[0]


def mapped(batch: Batch, change: Callable[[Array], Array]) -> Batch:
    """Apply `change` to each tensor of `batch`, and return the results in the same kind of container."""
    if hasattr(batch, "shape"):
        return change(batch)
    if isinstance(batch, Mapping):
        return {name: change(tensor) for name, tensor in batch.items()}
    return getattr(batch, "_make", type(batch))(map(change, batch))


def take(batch: Batch, rows: Any) -> Batch:
    """Return the `rows` of `batch`, with their padding. `rows` is a slice, or positions in any form."""
    if is_tensor(rows):
        return mapped(batch, lambda tensor: tensor.index_select(0, rows.to(tensor.device)))
    return mapped(batch, lambda tensor: tensor[rows])

"""Converting the many things that a user may pass as rows, such as a DataLoader or a dict, to datasets."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from neuroevo.core.errors import InputError
from neuroevo.data.items import Collate
from neuroevo.data.records import n_rows_of, records_of


class NamedTensors(Dataset):
    """A dataset over named tensors, each with the rows on its first axis. An item is a dict."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self.tensors = tensors
        self.length = n_rows_of(tensors)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {name: tensor[row] for name, tensor in self.tensors.items()}


def as_dataset(data: Any, by_name: bool = False) -> tuple[Any, Collate | None]:
    """Return `data` as something to index or iterate, and the `collate_fn` that came with it.

    With `by_name`, the rows of a DataFrame are dicts, and not arrays.
    """
    if by_name and hasattr(data, "iloc") and data.ndim == 2:
        return records_of(data), None
    if isinstance(data, DataLoader):
        if data.batch_sampler is None:
            raise InputError("This DataLoader's dataset yields whole batches. Give one that yields rows.")
        chosen = getattr(data.sampler, "indices", data.sampler)
        is_subset = isinstance(chosen, list | range | np.ndarray | Tensor)
        dataset = Subset(data.dataset, list(map(int, chosen))) if is_subset else data.dataset
        return as_dataset(dataset)[0], None if data.collate_fn is default_collate else data.collate_fn
    if isinstance(data, Mapping) and all(isinstance(x, Tensor | np.ndarray | list) for x in data.values()):
        return NamedTensors(data), None
    return data.to_numpy() if hasattr(data, "iloc") else data, None  # pandas would index by label


def is_in_memory(dataset: Any) -> bool:
    """Return whether the rows are already in memory or mapped, so that storing them gains nothing."""
    if isinstance(dataset, Subset):
        return is_in_memory(dataset.dataset)
    return isinstance(dataset, Tensor | np.ndarray) or type(dataset) in (list, TensorDataset, NamedTensors)

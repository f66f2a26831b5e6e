"""A part of the data, as tensors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from neuroevo.errors import InputError


@dataclass(frozen=True)
class Rows:
    x: Tensor  # float32 [N, ...], as the task yields it
    y: Tensor  # [N]: int64 class indices, or float32 values
    ids: np.ndarray  # [N]
    last_value: np.ndarray | None = None  # [N], for forecasts

    def __len__(self) -> int:
        return len(self.y)

    def to(self, device: torch.device) -> "Rows":
        return Rows(self.x.to(device), self.y.to(device), self.ids, self.last_value)


def stack(dataset: Dataset) -> tuple[Tensor, Tensor]:
    """All of a dataset's `(x, y)` pairs as two tensors."""
    if isinstance(dataset, TensorDataset):
        x, y = dataset.tensors
        return x.float(), y
    sized: Any = dataset
    pairs = [sized[index] for index in range(len(sized))]
    if not pairs:
        raise InputError("The dataset has no rows.")
    inputs = [torch.as_tensor(x, dtype=torch.float32) for x, _ in pairs]
    if len(shapes := {tuple(x.shape) for x in inputs}) > 1:
        raise InputError(f"The inputs differ in shape ({sorted(shapes)[:3]}); resize them to one.")
    return torch.stack(inputs), torch.stack([torch.as_tensor(y) for _, y in pairs])

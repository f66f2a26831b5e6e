"""A part of the data, as tensors."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from neuroevo.core.errors import InputError
from neuroevo.core.seeds import generator
from neuroevo.data.log import Inputs, Log


@dataclass(frozen=True)
class Rows:
    x: Any  # `Inputs`: float32 [N, ...] as the task yields it, or a `Log`
    y: Tensor  # [N]: int64 class indices, or float32 values less `Splits.target_offset`
    ids: np.ndarray  # [N]
    last_value: np.ndarray | None = None  # [N], for forecasts
    # [N]: rows with one value are copies, or of one group, and so one piece of evidence. None: no two are.
    cluster: np.ndarray | None = None
    scores: Tensor | None = None  # [N, classes]: the fallback's, once it has scored these rows
    # [N]: where `y` holds the fallback's answers, the true classes, if they are known.
    truth: Tensor | None = None
    evidence: float = 1.0  # what a cluster is worth if all its rows count; less where a few are very large

    def __len__(self) -> int:
        return len(self.y)

    @property
    def independent(self) -> np.ndarray:
        """The positions of one random row of each cluster."""
        if self.cluster is None:
            return np.arange(len(self))
        order = generator(0, "independent rows").permutation(len(self))
        return np.sort(order[np.unique(self.cluster[order], return_index=True)[1]])

    def to(self, device: torch.device) -> "Rows":
        return replace(self, x=self.x.to(device), y=self.y.to(device))


@dataclass(frozen=True)
class LogDataset(Dataset):
    x: Log
    y: Tensor

    def __len__(self) -> int:
        return len(self.y)


def stack(dataset: Dataset) -> tuple[Inputs, Tensor]:
    """All of a dataset's `(x, y)` pairs."""
    if isinstance(dataset, LogDataset):
        return dataset.x, dataset.y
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
    return torch.stack(inputs), torch.as_tensor(np.array([y for _, y in pairs]))

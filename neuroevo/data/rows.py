"""The rows of one part of a split, and the conversion of a dataset to inputs and targets."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from neuroevo.core.errors import InputError
from neuroevo.core.seeds import generator
from neuroevo.data.log import Inputs


class Queries(NamedTuple):
    """The queries of a ranking, whose documents are the rows that the models score."""

    rows: "Rows"  # one for each query
    present: Tensor  # [queries, documents]: the documents that are no padding, in the order of their rows


@dataclass(frozen=True)
class Rows:
    """The inputs and targets of N rows, with what is known about each."""

    x: Any  # `Inputs`: a float32 tensor [N, ...], or a `Log`
    y: Tensor  # [N]: int64 class indices, or float32 values from which `Splits.target_offset` was subtracted
    ids: np.ndarray  # [N]: the name by which reports identify each row
    last_value: np.ndarray | None = None  # [N], for forecasts: the newest target that is known at each row
    # [N]: rows with the same value are duplicates or belong to one group, so they count once as evidence.
    # None means that all rows are independent.
    cluster: np.ndarray | None = None
    scores: Tensor | None = None  # [N, classes]: the fallback's outputs, once it has scored these rows
    truth: Tensor | None = (
        None  # [N]: the true classes, if they are known and `y` holds the fallback's answers
    )
    # How many independent rows a cluster is worth when all its rows are used: 1, or less if a few are huge.
    evidence: float = 1.0
    holds: np.ndarray | None = None  # [classes, N], if an answer has several: those in the fallback's answer
    queries: Queries | None = None  # if each row is a document of a ranking

    def __len__(self) -> int:
        return len(self.y)

    @property
    def independent(self) -> np.ndarray:
        """The positions of one random row of each cluster. They are the same on every call."""
        if self.cluster is None:
            return np.arange(len(self))
        order = generator(0, "independent rows").permutation(len(self))
        return np.sort(order[np.unique(self.cluster[order], return_index=True)[1]])

    def by_input(self) -> "Rows":
        """Return one row for each of the cascade's inputs. In a ranking, those are the queries."""
        if self.queries is None:
            return self
        rows, present = self.queries
        if self.scores is None:
            return rows
        scores = self.scores.new_full(present.shape, -torch.inf)
        return replace(rows, scores=scores.masked_scatter_(present.to(scores.device), self.scores))

    def to(self, device: torch.device) -> "Rows":
        """Return these rows with the inputs and targets on `device`."""
        return replace(self, x=self.x.to(device), y=self.y.to(device))


class LogDataset(TensorDataset):
    """A `TensorDataset` of inputs `x` and `[N]` targets `y`, in which `x` may also be a `Log`."""

    def __init__(self, x: Any, y: Tensor) -> None:
        self.tensors = (x, y)

    def __len__(self) -> int:
        return len(self.tensors[1])


def stack(dataset: Dataset) -> tuple[Inputs, Tensor]:
    """Return the inputs and the targets of all the `(x, y)` pairs of a dataset."""
    if isinstance(dataset, TensorDataset):
        x, y = dataset.tensors
        return x if isinstance(dataset, LogDataset) else x.float(), y
    sized: Any = dataset
    pairs = [sized[index] for index in range(len(sized))]
    if not pairs:
        raise InputError("The dataset has no rows.")
    inputs = [torch.as_tensor(x, dtype=torch.float32) for x, _ in pairs]
    shapes = {tuple(x.shape) for x in inputs}
    if len(shapes) > 1:
        raise InputError(f"The inputs differ in shape ({sorted(shapes)[:3]}); resize them to one.")
    return torch.stack(inputs), torch.as_tensor(np.array([y for _, y in pairs]))

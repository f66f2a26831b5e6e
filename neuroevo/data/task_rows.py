"""All the rows of a task, checked and numbered end to end, so that a split is a set of positions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from neuroevo.core.errors import InputError
from neuroevo.data.rows import Rows, stack
from neuroevo.data.tables.dataset import TableDataset
from neuroevo.data.task import Task


class _Dataset(NamedTuple):
    """One of the task's datasets, read."""

    inputs: Any  # `Inputs`, or the DataFrame of a table that is not encoded yet
    y: Tensor
    ids: np.ndarray


class TaskRows:
    """The rows of `task.train`, then of `task.held_out`, then of `task.test`. Bad rows are refused here.

    Attributes:
        inputs: The inputs of each dataset that the task has. Those of a table are DataFrames.
        y: `[N]` int64 classes or float64 targets.
        starts: The position at which each dataset starts, and then N.
        train: The positions of the rows of `task.train`.
        held_out: Those of `task.held_out`.
        test: Those of `task.test`.
    """

    def __init__(self, task: Task) -> None:
        self._task = task
        train = _read("Row", task.train, task.ids)
        held_out = task.held_out is not None and _read(
            "Held-out row", task.held_out, task.held_out_ids, train
        )
        test = task.test is not None and _read("Test row", task.test, task.test_ids, train)
        self._datasets = [dataset for dataset in (train, held_out, test) if dataset]
        self.inputs = [dataset.inputs for dataset in self._datasets]
        self.y = torch.cat([_checked_targets(dataset.y, len(task.classes)) for dataset in self._datasets])
        self.starts = np.cumsum([0, *(len(dataset.y) for dataset in self._datasets)])
        test_start = self.starts[2 if held_out else 1]
        self.train, self.held_out, self.test = np.split(np.arange(len(self.y)), [self.starts[1], test_start])

    def __len__(self) -> int:
        return len(self.y)

    @property
    def is_table(self) -> bool:
        return isinstance(self.inputs[0], pd.DataFrame)

    @property
    def divided(self) -> np.ndarray:
        """The positions of the rows that a split divides: all but those of the task's own test set."""
        return np.concatenate([self.train, self.held_out])

    def take(self, positions: np.ndarray, inputs: Sequence[Any], y: Tensor, cluster: np.ndarray) -> Rows:
        """Return the rows at `positions`, which must all lie in one dataset.

        Args:
            positions: Positions among all N rows.
            inputs: The inputs of each dataset, encoded if they are tables.
            y: `[N]` targets, as the models are to learn them.
            cluster: `[N]` cluster labels.
        """
        index = int(np.searchsorted(self.starts, positions[0], side="right")) - 1 if len(positions) else 0
        within = positions - self.starts[index]
        last_value = None if self._task.last_value is None else self._task.last_value[positions]
        ids = self._datasets[index].ids[within]
        return Rows(inputs[index][within], y[positions], ids, last_value, cluster[positions])


def _read(noun: str, dataset: Any, ids: np.ndarray | None, train: _Dataset | None = None) -> _Dataset:
    """Read a dataset whose rows messages call `noun`. They must have the shape of the rows of `train`."""
    x, y = (dataset.frame, torch.tensor(dataset.y)) if isinstance(dataset, TableDataset) else stack(dataset)
    ids = np.arange(len(y)) if ids is None else ids
    if isinstance(x, Tensor):  # tables and logs were checked as they were read
        if train and x.shape[1:] != train.inputs.shape[1:]:
            raise InputError(
                f"{noun}s have the shape {list(x.shape[1:])}, training rows {list(train.inputs.shape[1:])}."
            )
        is_finite = x.flatten(1).isfinite().all(dim=1)
        if not is_finite.all():
            name = ids[int(is_finite.int().argmin())]
            raise InputError(f"{noun} {name} has a NaN or infinite input. Fill it in, or leave the row out.")
    return _Dataset(x, y, ids)


def _checked_targets(y: Tensor, n_classes: int) -> Tensor:
    if y.ndim != 1 or not y.isfinite().all():
        raise InputError(f"Each row needs one finite target; the targets have shape {list(y.shape)}.")
    if not n_classes:
        return y.double()
    if len(y) and (y.min() < 0 or y.max() >= n_classes):
        raise InputError(f"Labels must run from 0 to {n_classes - 1}, one for each class.")
    return y.long()

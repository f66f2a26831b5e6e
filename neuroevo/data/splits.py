"""What a split is: its settings, and its four parts. `splitter.py` holds the algorithm that makes one.

Models learn from the *training* rows. The *validation* rows choose nets, stages and thresholds. The
*calibration* rows are used only for the certificate, and the *test* rows only for the report.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from neuroevo.core.errors import InputError, check_range
from neuroevo.data.rows import Rows
from neuroevo.data.tables.encoding import TableEncoding
from neuroevo.data.task import Task


@dataclass(kw_only=True)
class SplitSettings:
    """A size below 1 is a share of the task's rows, and a size of 1 or more is a number of rows.

    If the task has held-out rows, all of them are used. Parts that are given as numbers are taken first, and
    the rest is divided in the ratio of the shares.
    """

    validation: float = 0.15  # the rows on which nets, stages and thresholds are chosen
    calibration: float = 0.2  # the rows for the certificate; set aside only when a cascade is certified
    test: float = 0.2  # the rows for the report; set aside only when the task has no test set
    folds: int | None = None  # cross-validate with this many folds, instead of using one test part
    # A column of the table. Rows with the same value in it stay in one part. None: an identifier column whose
    # values repeat, if there is one.
    group: str | None = None
    # Whether a certificate counts nearly equal inputs once. Set it to false if your rows are independent.
    near_duplicates: bool = True
    seed: int = 0  # the seed of the split, and of any sampling of the data

    def __post_init__(self) -> None:
        for name in ("validation", "calibration", "test"):
            if not 0 < (size := getattr(self, name)) < np.inf:
                raise InputError(f"split.{name} must be a share or a number of rows above 0, not {size}.")
        check_range("split.folds", self.folds, 2)
        check_range("split.seed", self.seed, 0, 2**32 - 1)


class Parts(NamedTuple):
    """The positions of each part's rows. They count through `task.train`, `task.held_out` and `task.test`."""

    train: np.ndarray
    validation: np.ndarray
    calibration: np.ndarray
    test: np.ndarray


@dataclass(frozen=True)
class Splits:
    """The rows of each part, ready for the models."""

    task: Task
    train: Rows
    validation: Rows
    calibration: Rows
    test: Rows
    encoding: TableEncoding | None = None  # of a table: how its columns became the features in `x`
    notes: tuple[str, ...] = ()  # for the user: which rows are duplicates, and what became of them
    target_offset: float = 0.0  # subtracted from targets that lie far from zero, before they became float32
    repeats: Rows | None = None  # more rows for calibration: a sample of those that repeat an earlier input
    has_near_duplicates: bool = False  # whether near-duplicates were common enough to shape the split
    as_in_format: int | None = None  # the older run format whose split this imitates; see `Splitter`

    def named(self) -> dict[str, Rows]:
        """Return all the rows by the name of their field, for `dataclasses.replace`."""
        parts = {name: getattr(self, name) for name in (*Parts._fields, "repeats")}
        return {name: rows for name, rows in parts.items() if rows is not None}

    def by_input(self) -> "Splits":
        """Return the split with `Rows.by_input` of each part."""
        parts: dict[str, Any] = {name: rows.by_input() for name, rows in self.named().items()}
        return replace(self, **parts)

    def fitting_rows(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return `x` and `y` of the training and validation rows, for a model with nothing left to choose."""
        return torch.cat([self.train.x, self.validation.x]), torch.cat([self.train.y, self.validation.y])

    def to(self, device: torch.device) -> "Splits":
        """Return this split with all inputs and targets on `device`."""
        moved: dict[str, Any] = {name: rows.to(device) for name, rows in self.named().items()}
        return replace(self, **moved)

"""The parts of a task's rows, train, validation, calibration and test, and the settings that size them."""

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
    """A size under 1 is a share of the task's rows; from 1 up it is a number of rows.

    Held-out rows are all used: what the numbers leave of them is divided in the ratio of the shares.
    """

    validation: float = 0.15  # the rows that choose nets, stages and thresholds
    calibration: float = 0.2  # the rows that certify; set aside only when a cascade is certified
    test: float = 0.2  # the rows that are reported on; set aside only when the task has no test set
    folds: int | None = None  # cross-validate with this many folds, in place of one test part
    # A table's column whose rows with one value stay in one part. None: an identifier that repeats.
    group: str | None = None
    # Whether a certificate counts nearly equal inputs once. Set false if your rows are independent.
    near_duplicates: bool = True
    seed: int = 0  # the seed of the split, and of any sampling of the data

    def __post_init__(self) -> None:
        for name in ("validation", "calibration", "test"):
            if not 0 < (size := getattr(self, name)) < np.inf:
                raise InputError(f"split.{name} must be a share or a number of rows above 0, not {size}.")
        check_range("split.folds", self.folds, 2)
        check_range("split.seed", self.seed, 0, 2**32 - 1)


class Parts(NamedTuple):
    """Positions in the task's rows: those of `train`, then of `held_out`, then of `test`."""

    train: np.ndarray
    validation: np.ndarray
    calibration: np.ndarray
    test: np.ndarray


@dataclass(frozen=True)
class Splits:
    task: Task
    train: Rows
    validation: Rows
    calibration: Rows
    test: Rows
    encoding: TableEncoding | None = None
    notes: tuple[str, ...] = ()  # on copies of rows, and what became of them
    target_offset: float = 0.0  # what was taken from targets far from zero, before they became float32
    repeats: Rows | None = None  # more rows for calibration: a sample of those that repeat an earlier input
    has_near_duplicates: bool = False  # whether they are common enough to have shaped the split
    as_in_format: int | None = None  # as `Splitter` took it

    def named(self) -> dict[str, Rows]:
        """Return all the rows by the name of their field, for `dataclasses.replace`."""
        names = [*Parts._fields, *["repeats"] * (self.repeats is not None)]
        return {name: getattr(self, name) for name in names}

    def fitting_rows(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The training and validation rows together, for a model that has nothing left to choose."""
        return torch.cat([self.train.x, self.validation.x]), torch.cat([self.train.y, self.validation.y])

    def to(self, device: torch.device) -> "Splits":
        moved: dict[str, Any] = {name: rows.to(device) for name, rows in self.named().items()}
        return replace(self, **moved)

"""Dividing a task's rows into disjoint parts: train, validation, calibration and test."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from neuroevo.data.rows import Rows, stack
from neuroevo.data.tables.dataset import TableDataset
from neuroevo.data.tables.encoding import TableEncoding
from neuroevo.data.task import Task
from neuroevo.errors import InputError, check_range
from neuroevo.seeds import generator


@dataclass(kw_only=True)
class SplitSettings:
    """A size under 1 is a share of the task's rows; from 1 up it is a number of rows.

    Held-out rows are all used: what the numbers leave of them is divided in the ratio of the shares.
    """

    validation: float = 0.15
    calibration: float = 0.2  # set aside only when a cascade is certified
    test: float = 0.2  # set aside only when the task has no test set
    folds: int | None = None  # cross-validate, in place of one test part
    group: str | None = None  # a table's column: rows with the same value stay in one part
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("validation", "calibration", "test"):
            if not 0 < (size := getattr(self, name)) < np.inf:
                raise InputError(f"split.{name} must be a share or a number of rows above 0, not {size}.")
        check_range("split.folds", self.folds, 2)
        check_range("split.seed", self.seed, 0, 2**32 - 1)


class Parts(NamedTuple):
    """Positions in the task's rows: those of `train`, followed by those of `held_out`."""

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

    def fitting_rows(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The training and validation rows together, for a model that has nothing left to choose."""
        return torch.cat([self.train.x, self.validation.x]), torch.cat([self.train.y, self.validation.y])

    def to(self, device: torch.device) -> "Splits":
        parts = (self.train, self.validation, self.calibration, self.test)
        train, validation, calibration, test = (part.to(device) for part in parts)
        return Splits(self.task, train, validation, calibration, test, self.encoding)


class Splitter:
    """Parts keep the class shares, the groups and, for forecasts, the order of time."""

    def __init__(self, task: Task, settings: SplitSettings) -> None:
        self.task, self.settings = task, settings
        sources = [task.train] if task.held_out is None else [task.train, task.held_out]
        self._frames = [source.frame for source in sources if isinstance(source, TableDataset)]
        pairs = [
            (torch.empty(0), torch.tensor(source.y)) if isinstance(source, TableDataset) else stack(source)
            for source in sources
        ]
        self._inputs, y = [x for x, _ in pairs], torch.cat([self._checked(y) for _, y in pairs])
        self._y, self._n_train = y, len(pairs[0][1])
        ids = [
            _ids(named, len(y)) for named, (_, y) in zip((task.ids, task.held_out_ids), pairs, strict=False)
        ]
        self._ids = ids[0] if len(ids) == 1 else np.concatenate([one.astype(object) for one in ids])
        if task.held_out is not None and settings.folds:
            raise InputError("split.folds tests on the training data in turn. Remove it, or task.held_out.")
        if settings.group is not None and task.groups is None:
            raise InputError(f"split.group needs a table's column, and task {task.name} has none to give.")
        self.strata = self._y.numpy() if task.classes else np.zeros(len(y), dtype=np.int64)
        if task.classes and len(np.unique(self.strata)) < 2:
            raise InputError("All rows have the same class; a classifier needs at least two.")

    def _checked(self, y: torch.Tensor) -> torch.Tensor:
        if y.ndim != 1 or not y.isfinite().all():
            raise InputError(f"Each row needs one finite target; the targets have shape {list(y.shape)}.")
        if not self.task.classes:
            return y.float()
        if len(y) and (y.min() < 0 or y.max() >= len(self.task.classes)):
            raise InputError(f"Labels must run from 0 to {len(self.task.classes) - 1}, one for each class.")
        return y.long()

    def count(self, size: float) -> int:
        return int(size) if size >= 1 else max(1, round(size * len(self._y)))

    def parts(self, *, calibrate: bool, test: bool) -> Parts:
        if self.task.held_out is not None:
            return self._held_out_parts(calibrate, test and self.task.test is None)
        rest, held = np.arange(len(self._y)), np.arange(0)
        if test and self.task.test is None:
            rest, held = self._take(rest, "test")
        return self._divide(rest, held, calibrate)

    def _held_out_parts(self, calibrate: bool, test: bool) -> Parts:
        wanted = {"test": test, "calibration": calibrate, "validation": True}
        sizes = {name: getattr(self.settings, name) for name in wanted if wanted[name]}
        rest, taken = np.arange(self._n_train, len(self._y)), dict.fromkeys(wanted, np.arange(0))
        # Numbers of rows go first, so that the last share takes all that is left.
        for name in sorted(sizes, key=lambda name: sizes[name] < 1):
            size = sizes.pop(name)
            count = int(size) if size >= 1 else round(len(rest) * size / (size + sum(sizes.values())))
            if not 0 < count <= len(rest) - len(sizes):
                raise InputError(
                    f"The {len(self._y) - self._n_train:,} held-out rows are too few for split.{name}="
                    f"{size:g} and the other parts. Ask for fewer rows, or hold out more."
                )
            rest, taken[name] = self._cut(rest, name, count)
        return self._complete(Parts(train=np.arange(self._n_train), **taken))

    def folds(self) -> Iterator[Parts]:
        from sklearn import model_selection as sk

        folds, seed, groups = self.settings.folds, self.settings.seed, self.task.groups
        if self.task.ordered:
            scheme = sk.TimeSeriesSplit(folds, gap=self.task.gap)
        elif groups is not None:
            scheme = sk.StratifiedGroupKFold(folds, shuffle=True, random_state=seed)
        else:
            scheme = (sk.StratifiedKFold if self.task.classes else sk.KFold)(
                folds, shuffle=True, random_state=seed
            )
        try:
            pairs = list(scheme.split(self.strata, self.strata, None if self.task.ordered else groups))
        except ValueError as error:
            raise InputError(f"split.folds={folds} is too many for these rows: {error}") from None
        for rest, held in pairs:
            # An early fold of a series is short, so there a share is of the fold's own rows.
            yield self._divide(rest, held, False, len(rest) / len(self._y) if self.task.ordered else 1.0)

    def _divide(self, rest: np.ndarray, test: np.ndarray, calibrate: bool, scale: float = 1.0) -> Parts:
        calibration = np.arange(0)
        if calibrate:
            rest, calibration = self._take(rest, "calibration")
        train, validation = self._take(rest, "validation", scale)
        return self._complete(Parts(train, validation, calibration, test))

    def _complete(self, parts: Parts) -> Parts:
        if lost := sorted(set(self.strata) - set(self.strata[parts.train])):
            raise InputError(
                f"Class {self.task.classes[lost[0]]!r} has no row left to train on. "
                "Add rows of it, or make the other parts of the split smaller."
            )
        if self.task.groups is None or not len(parts.calibration):
            return parts
        # The guarantee counts on independent rows, and those of one group are not.
        rows = generator(self.settings.seed, "one of each group").permutation(parts.calibration)
        return parts._replace(
            calibration=np.sort(rows[np.unique(self.task.groups[rows], return_index=True)[1]])
        )

    def _take(self, rows: np.ndarray, part: str, scale: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """What is left of `rows`, and the part."""
        size = getattr(self.settings, part)
        count = self.count(size * scale if size < 1 else size)
        rest, taken = self._cut(rows, part, count)
        if len(rest) < 2:
            raise InputError(
                f"split.{part}={size:g} takes {max(count, len(taken))} of the {len(rows)} rows left, "
                "and leaves too few to train on. Make it smaller, or bring more rows."
            )
        return rest, taken

    def _cut(self, rows: np.ndarray, part: str, count: int) -> tuple[np.ndarray, np.ndarray]:
        if self.task.ordered:
            return rows[: max(0, len(rows) - count - self.task.gap)], rows[-count:]
        order = self._interleaved(rows, generator(self.settings.seed, part))
        if self.task.groups is not None and count < len(rows):
            # The part ends with a whole group.
            count += int((self.task.groups[order[count:]] == self.task.groups[order[count - 1]]).sum())
        return np.sort(order[count:]), np.sort(order[:count])

    def _interleaved(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A random order, group by group, in which every prefix has about the natural class shares."""
        groups = rows if self.task.groups is None else self.task.groups[rows]
        _, first, group = np.unique(groups, return_index=True, return_inverse=True)
        strata, place = self.strata[rows[first]], np.empty(len(first))
        for stratum in np.unique(strata):
            members = np.flatnonzero(strata == stratum)
            place[members] = (rng.permutation(len(members)) + 0.5) / len(members)
        return rows[np.lexsort((group, place[group]))]

    def splits(self, parts: Parts) -> Splits:
        """The parts as tensors. A table's encoding is fitted on the training rows alone."""
        task, inputs, encoding = self.task, self._inputs, None
        if self._frames:
            encoding = TableEncoding.fit(self._frames[0].iloc[parts.train])
            inputs = [encoding.encode(frame) for frame in self._frames]
        x = inputs[0]
        _check_inputs(x, self._ids, x, "Row")
        if task.held_out is not None:
            _check_inputs(inputs[1], self._ids[self._n_train :], x, "Held-out row")

        def rows(part: np.ndarray) -> Rows:
            held = len(part) and part[0] >= self._n_train
            last_value = None if task.last_value is None else task.last_value[part]
            chosen = inputs[1][part - self._n_train] if held else x[part]
            return Rows(chosen, self._y[part], self._ids[part], last_value)

        train, validation, calibration, test = map(rows, parts)
        if task.test is not None and not len(test):
            test_x, test_y = stack(task.test)
            test = Rows(test_x, self._checked(test_y), _ids(task.test_ids, len(test_y)))
            _check_inputs(test.x, test.ids, x, "Test row")
        return Splits(task, train, validation, calibration, test, encoding)


def _ids(named: np.ndarray | None, count: int) -> np.ndarray:
    return np.arange(count) if named is None else named


def _check_inputs(x: torch.Tensor, ids: np.ndarray, train: torch.Tensor, row: str) -> None:
    if x.shape[1:] != train.shape[1:]:
        raise InputError(f"{row}s have the shape {list(x.shape[1:])}, training rows {list(train.shape[1:])}.")
    if not (finite := x.flatten(1).isfinite().all(dim=1)).all():
        name = ids[int(finite.int().argmin())]
        raise InputError(f"{row} {name} has a NaN or infinite input. Fill it in, or leave the row out.")

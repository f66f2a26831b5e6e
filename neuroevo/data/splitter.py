"""Dividing a task's rows into parts that share no input and no group."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from neuroevo.core.errors import InputError
from neuroevo.core.seeds import generator
from neuroevo.data.centring import offset_of
from neuroevo.data.duplicates import Duplicates
from neuroevo.data.near_duplicates import first_members, near_duplicates
from neuroevo.data.rows import Rows, stack
from neuroevo.data.splits import Parts, Splits, SplitSettings
from neuroevo.data.tables.dataset import TableDataset
from neuroevo.data.tables.encoding import TableEncoding
from neuroevo.data.task import Task
from neuroevo.data.traffic import evidence_per_cluster, sampled_repeats

MAX_COPIED_SHARE = 0.5  # of held-out or test rows; more means that they are the training data itself
MAX_SHARED_BY_GROUPS = 0.9  # of a part's rows, which may have the input of a row in another group
COMMON_NEAR_DUPLICATES = 0.05  # from this share of the rows on, they shape the split as exact duplicates do


class Splitter:
    """Parts keep the class shares and, for forecasts, the order of time. No two share a group or an input."""

    def __init__(
        self, task: Task, settings: SplitSettings, as_in_format: int | None = None, log: bool = False
    ) -> None:
        """The rows of a `log` are divided without a look at their labels, which no model will learn.

        `as_in_format` chooses and encodes the training rows as runs of that older format did, for a fallback
        that was trained then. Format 2 kept only exact duplicates together, and format 1 not even those.
        """
        self.task, self.settings, self.as_in_format, self.log = task, settings, as_in_format, log
        self.by_row = as_in_format == 1
        if task.held_out is not None and settings.folds:
            raise InputError("split.folds tests on the training data in turn. Remove it, or task.held_out.")
        if settings.group is not None and task.groups is None:
            raise InputError(f"split.group needs a table's column, and task {task.name} has none to give.")
        given = {
            "Row": (task.train, task.ids),
            "Held-out row": (task.held_out, task.held_out_ids),
            "Test row": (task.test, task.test_ids),
        }
        self._sources = [_Source.of(name, *pair) for name, pair in given.items() if pair[0] is not None]
        for source in self._sources:
            source.check(self._sources[0])
        self._starts = np.cumsum([0, *(len(source.y) for source in self._sources)])
        self._n_train, self._n_divided = self._starts[1], self._starts[1 + (task.held_out is not None)]
        self._y = torch.cat([self._checked(source.y) for source in self._sources])
        self.strata = self._y.numpy() if task.classes and not log else np.zeros(len(self._y), dtype=np.int64)
        if task.classes and not log and len(np.unique(self.strata[: self._n_divided])) < 2:
            raise InputError("All rows have the same class; a classifier needs at least two.")
        self._duplicates = (
            Duplicates(np.arange(len(self._y)), False, False)  # a series' rows are told apart by their times
            if task.ordered
            else Duplicates.among([source.inputs for source in self._sources])
        )

        self._exact = self._duplicates.first

    def _checked(self, y: torch.Tensor) -> torch.Tensor:
        if y.ndim != 1 or not y.isfinite().all():
            raise InputError(f"Each row needs one finite target; the targets have shape {list(y.shape)}.")
        if not self.task.classes:
            return y.double()
        if len(y) and (y.min() < 0 or y.max() >= len(self.task.classes)):
            raise InputError(f"Labels must run from 0 to {len(self.task.classes) - 1}, one for each class.")
        return y.long()

    @cached_property
    def _similar(self) -> np.ndarray:
        """`[N]`: the first row with the same input or nearly so. Only a certificate needs it."""
        if self.task.ordered or not self.settings.near_duplicates:
            return self._exact
        inputs = [source.inputs for source in self._sources]
        if isinstance(inputs[0], pd.DataFrame):  # this encoding serves for distances alone, and is not kept
            encoding = TableEncoding.fit(inputs[0], exact=True)
            inputs = [encoding.encode(frame) for frame in inputs]
        return near_duplicates(inputs, self._exact)

    def n_distinct(self) -> int:
        """Return how many of the task's own rows a certificate can count: one for each group or input."""
        groups, rows = self.task.groups, slice(self._n_train)
        return len(np.unique(self._similar[rows] if groups is None else groups[rows]))

    def count(self, size: float) -> int:
        return int(size) if size >= 1 else max(1, round(size * self._n_divided))

    def parts(self, *, calibrate: bool, test: bool) -> Parts:
        if calibrate and not self.as_in_format:
            n_near = len(np.unique(self._exact)) - len(np.unique(self._similar))
            if n_near >= COMMON_NEAR_DUPLICATES * len(self._y):
                self._duplicates = self._duplicates._replace(first=self._similar)
        clusters, rest = self._clusters(calibrate), np.arange(self._n_train)
        if self.task.held_out is not None:
            parts = self._held_out_parts(clusters, calibrate, test and self.task.test is None)
        elif test and self.task.test is None:
            parts = self._divide(*self._take(rest, clusters, "test"), clusters, calibrate)
        else:
            parts = self._divide(rest, rest[:0], clusters, calibrate)
        if test and self.task.test is not None:
            own = np.arange(self._n_divided, len(self._y))
            parts = parts._replace(test=self._unseen(own, np.arange(self._n_divided), "test"))
        if not calibrate:
            return parts
        # A few near-duplicates have not shaped the split, so those of fitted rows must leave calibration.
        fitted = np.concatenate([parts.train, parts.validation])
        near, same = (
            np.isin(first[parts.calibration], first[fitted])
            for first in (self._similar, self._duplicates.first)
        )
        return parts._replace(calibration=parts.calibration[same | ~near])

    def _clusters(self, calibrate: bool) -> np.ndarray:
        """`[N]`: rows with one value stay in one part.

        Where new rows will repeat these inputs, a model should learn them all. A certificate cannot count on
        that, as an oversampled file looks the same.
        """
        if (groups := self.task.groups) is not None:
            numbers = np.unique(groups, return_inverse=True)[1]
            return np.concatenate([numbers, np.arange(len(numbers), len(self._y))])
        if self.by_row or (self._duplicates.exhaustive and not calibrate):
            return np.arange(len(self._y))
        return self._duplicates.first

    def _unseen(
        self, rows: np.ndarray, earlier: np.ndarray, name: str, most: float = MAX_COPIED_SHARE
    ) -> np.ndarray:
        """Without the rows that give away, or are given away by, one of `earlier`."""
        seen = self._duplicates.copied(rows, earlier)
        if self.task.groups is not None:
            seen |= np.isin(*(self._clusters(False)[part] for part in (rows, earlier)))
        if len(rows) and seen.mean() > most:
            fix = f"Give {name} data that stands nowhere else."
            if self.task.groups is not None and most == MAX_SHARED_BY_GROUPS:
                fix = "Put the versions of one input into one group, or leave the groups out."
            if self._duplicates.first is not self._exact:
                fix += " If your rows are known to be independent, set split.near_duplicates=false."
            raise InputError(
                f"{seen.mean():.0%} of the {name} rows are copies or near-duplicates of "
                f"{'training' if name == 'held-out' else 'other'} rows, or of their groups, which would make "
                f"every figure false. {fix}"
            )
        return rows[~seen]

    def _held_out_parts(self, clusters: np.ndarray, calibrate: bool, test: bool) -> Parts:
        wanted = {"test": test, "calibration": calibrate, "validation": True}
        sizes = {name: getattr(self.settings, name) for name in wanted if wanted[name]}
        train, taken = np.arange(self._n_train), dict.fromkeys(wanted, np.arange(0))
        rest = held = self._unseen(np.arange(self._n_train, self._n_divided), train, "held-out")
        # Numbers of rows go first, so that the last share takes all that is left.
        for name in sorted(sizes, key=lambda name: sizes[name] < 1):
            size = sizes.pop(name)
            count = int(size) if size >= 1 else round(len(rest) * size / (size + sum(sizes.values())))
            if not 0 < count <= len(rest) - len(sizes):
                raise InputError(
                    f"The {self._counted(held, clusters, 'held-out rows')} are too few for split.{name}="
                    f"{size:g} and the other parts. Ask for fewer rows, or hold out more."
                )
            rest, taken[name] = self._cut(rest, clusters, name, count, rest)
        return self._complete(Parts(train=train, **taken))

    def folds(self) -> Iterator[Parts]:
        from sklearn import model_selection as sk

        folds, seed, clusters = self.settings.folds, self.settings.seed, self._clusters(False)
        strata, groups = self.strata[: self._n_train], clusters[: self._n_train]
        if grouped := len(np.unique(groups)) < len(groups):
            kind = sk.StratifiedGroupKFold
        else:
            kind = sk.StratifiedKFold if self.task.classes else sk.KFold
        if self.task.ordered:
            scheme = sk.TimeSeriesSplit(folds, gap=self.task.gap)
        else:
            scheme = kind(folds, shuffle=True, random_state=seed)
        try:
            pairs = list(scheme.split(strata, strata, groups if grouped else None))
        except ValueError as error:
            raise InputError(f"split.folds={folds} is too many for these rows: {error}") from None
        for rest, held in pairs:
            # An early fold of a series is short, so there a share is of the fold's own rows.
            yield self._divide(
                rest, held, clusters, False, len(rest) / len(strata) if self.task.ordered else 1
            )

    def _divide(
        self, rest: np.ndarray, test: np.ndarray, clusters: np.ndarray, calibrate: bool, scale: float = 1
    ) -> Parts:
        calibration = np.arange(0)
        if calibrate:
            rest, calibration = self._take(rest, clusters, "calibration")
        train, validation = self._take(rest, clusters, "validation", scale)
        return self._complete(Parts(train, validation, calibration, test))

    def _complete(self, parts: Parts) -> Parts:
        if lost := sorted(set(self.strata[: self._n_divided]) - set(self.strata[parts.train])):
            raise InputError(
                f"Class {self.task.classes[lost[0]]!r} has no row left to train on. "
                "Add distinct rows of it, or make the other parts of the split smaller."
            )
        if self.task.groups is None and not self.by_row:
            return parts
        # A copy may stand under another group's name.
        kept = [parts.train]
        for name, rows in zip(Parts._fields[1:], parts[1:], strict=True):
            kept.append(self._unseen(rows, np.concatenate(kept), name, MAX_SHARED_BY_GROUPS))
        return Parts(*kept)

    def _take(
        self, rows: np.ndarray, clusters: np.ndarray, part: str, scale: float = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """What is left of `rows`, and the part."""
        size = getattr(self.settings, part)
        count = self.count(size * scale if size < 1 else size)
        rest, taken = self._cut(rows, clusters, part, count, np.arange(self._n_train))
        if len(rest) < 2:
            raise InputError(
                f"split.{part}={size:g} takes {max(count, len(taken))} of the "
                f"{self._counted(rows, clusters, 'rows left')}, and leaves too few to train on. "
                "Make it smaller, or bring more rows."
            )
        return rest, taken

    def _counted(self, rows: np.ndarray, clusters: np.ndarray, noun: str) -> str:
        count = len(np.unique(clusters[rows]))
        kind = "distinct inputs" if self.task.groups is None else "groups"
        return f"{len(rows):,} {noun}" + f" ({count:,} {kind})" * (count < len(rows))

    def _cut(
        self, rows: np.ndarray, clusters: np.ndarray, part: str, count: int, whole: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """What is left of `rows`, and about `count` of them: the share that this is of the rows `whole`."""
        if self.task.ordered:
            return rows[: max(0, len(rows) - count - self.task.gap)], rows[-count:]
        order = self._interleaved(rows, clusters, generator(self.settings.seed, part))
        ends = np.append(np.flatnonzero(np.diff(clusters[order])) + 1, len(rows))
        if self.task.groups is None:
            # That share of the distinct inputs, or one that stands in most rows would fill a part alone.
            last = max(round(count * len(np.unique(clusters[whole])) / len(whole)), 1) - 1
        else:
            last = int(np.searchsorted(ends, count))
        count = ends[min(last, len(ends) - 1)]
        return np.sort(order[count:]), np.sort(order[:count])

    def _interleaved(self, rows: np.ndarray, clusters: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A random order, cluster by cluster, in which every prefix has about the natural class shares."""
        _, first, cluster = np.unique(clusters[rows], return_index=True, return_inverse=True)
        strata, place = self.strata[rows[first]], np.empty(len(first))
        for stratum in np.unique(strata):
            members = np.flatnonzero(strata == stratum)
            place[members] = (rng.permutation(len(members)) + 0.5) / len(members)
        return rows[np.lexsort((cluster, place[cluster]))]

    def whole(self, calibrate: bool) -> Splits:
        """For the fit on all rows. Cross-validation leaves it no test part."""
        return self.splits(self.parts(calibrate=calibrate, test=not self.settings.folds))

    def splits(self, parts: Parts) -> Splits:
        """The parts as tensors. A table's encoding is fitted on the training rows alone."""
        task, sources, encoding = self.task, self._sources, None
        calibrates = len(parts.calibration) > 0
        clusters = evidence = self._clusters(calibrates)
        repeats = np.arange(0)
        source_rows = np.arange(0 if task.held_out is None else self._n_train, self._n_divided)
        if calibrates:
            # Groups that begin with the same input may be copies, and a certificate counts them once.
            evidence = self._similar[first_members(clusters)]
            n_calibrated = len(np.unique(evidence[parts.calibration]))
            rng = generator(self.settings.seed, "repeats")
            repeats = sampled_repeats(self._similar, source_rows, np.concatenate(parts), n_calibrated, rng)
            parts = self._without(parts, repeats)
        trained = self._y[parts.train].numpy()
        if isinstance(frame := sources[0].inputs, pd.DataFrame):
            targets = None if task.classes else trained
            encoding = TableEncoding.fit(
                frame.iloc[parts.train], targets, clusters[parts.train], exact=bool(self.as_in_format)
            )
            sources = [source._replace(inputs=encoding.encode(source.inputs)) for source in sources]
        offset = 0.0 if task.classes else offset_of(trained)
        y = self._y if task.classes else (self._y - offset).float()

        def rows(part: np.ndarray, clusters: np.ndarray) -> Rows:
            number = int(np.searchsorted(self._starts, part[0], side="right")) - 1 if len(part) else 0
            source, own = sources[number], part - self._starts[number]
            last_value = None if task.last_value is None else task.last_value[part]
            return Rows(source.inputs[own], y[part], source.ids[own], last_value, clusters[part])

        worth = evidence_per_cluster(evidence[source_rows], task.groups is not None)
        return Splits(
            task,
            train=rows(parts.train, evidence),
            validation=rows(parts.validation, clusters),
            calibration=replace(rows(parts.calibration, evidence), evidence=worth),
            test=rows(parts.test, clusters),
            encoding=encoding,
            notes=tuple(self._notes(parts)),
            target_offset=offset,
            repeats=rows(repeats, evidence) if len(repeats) else None,
            has_near_duplicates=self._duplicates.first is not self._exact,
            as_in_format=self.as_in_format,
        )

    def _without(self, parts: Parts, repeats: np.ndarray) -> Parts:
        """Take the sampled `repeats` out of the parts that they would otherwise steer, or be tested in.

        A built-in fallback keeps all its training rows, so that `fallback.reuse` finds them as they were.
        """

        def kept(rows: np.ndarray) -> np.ndarray:
            left = np.setdiff1d(rows, repeats)
            return left if len(left) else rows

        train = kept(parts.train) if self.log else parts.train
        return Parts(train, kept(parts.validation), parts.calibration, kept(parts.test))

    def _notes(self, parts: Parts) -> Iterator[str]:
        first = self._duplicates.first
        if not (repeats := int((first != np.arange(len(first))).sum())):
            return
        shared = np.isin(first[parts.test], first[np.concatenate(parts[:3])]).sum()
        if shared or (self._duplicates.exhaustive and not len(parts.calibration)):
            fate = "The inputs take so few values that new rows will too, so the figures include such rows."
        else:
            fate = "No input stands in two parts of the split."
        nearly = "" if first is self._exact else ", exactly or nearly"
        yield f"{repeats:,} of the {len(first):,} rows repeat the input of another{nearly}. {fate}"
        for start, end in pairwise(self._starts[1:]):
            if copies := self._duplicates.copied(np.arange(start, end), np.arange(start)).sum():
                name = "held-out" if end <= self._n_divided else "test"
                yield f"Left out {copies:,} of the {end - start:,} {name} rows, which are such copies."


class _Source(NamedTuple):
    """One of a task's datasets."""

    row: str  # what messages call a row of it
    inputs: Any  # a tensor or, until it is encoded, a table's frame
    y: torch.Tensor
    ids: np.ndarray

    @classmethod
    def of(cls, row: str, dataset: Any, ids: np.ndarray | None) -> "_Source":
        x, y = (
            (dataset.frame, torch.tensor(dataset.y)) if isinstance(dataset, TableDataset) else stack(dataset)
        )
        return cls(row, x, y, np.arange(len(y)) if ids is None else ids)

    def check(self, train: "_Source") -> None:
        if not isinstance(x := self.inputs, torch.Tensor):
            return
        if (shape := list(x.shape[1:])) != list(train.inputs.shape[1:]):
            raise InputError(
                f"{self.row}s have the shape {shape}, training rows {list(train.inputs.shape[1:])}."
            )
        if not (finite := x.flatten(1).isfinite().all(dim=1)).all():
            name = self.ids[int(finite.int().argmin())]
            raise InputError(
                f"{self.row} {name} has a NaN or infinite input. Fill it in, or leave the row out."
            )

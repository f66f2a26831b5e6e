"""Which rows of a task belong together: duplicates, near-duplicates and the members of a group.

If related rows fall into two parts of a split, a model looks better than it will be on new inputs.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np

from neuroevo.core.errors import InputError
from neuroevo.data.duplicates import Duplicates
from neuroevo.data.near_duplicates import near_duplicates
from neuroevo.data.splits import Parts
from neuroevo.data.tables.encoding import TableEncoding
from neuroevo.data.task import Task
from neuroevo.data.task_rows import TaskRows

MAX_SEEN_SHARE = 0.5  # if more of the held-out or test rows are duplicates, they are the training data itself
MAX_SEEN_SHARE_OF_GROUPS = 0.9  # the share of a part's rows that may have the input of a row in another group
COMMON_NEAR_DUPLICATES = 0.05  # from this share of the rows on, they shape the split as exact duplicates do


class RelatedRows:
    """The relations between the N rows of a task. All positions are those of `TaskRows`.

    Attributes:
        duplicates: The rows that the split treats as having the same input.
        has_near_duplicates: Whether `duplicates` includes near-duplicates, or only exact ones.
    """

    def __init__(self, task: Task, rows: TaskRows, finds_near_duplicates: bool, splits_by_row: bool) -> None:
        """With `splits_by_row`, duplicates do not form clusters. Only groups do."""
        self._task = task
        self._rows = rows
        self._finds_near_duplicates = finds_near_duplicates and not task.ordered
        self._splits_by_row = splits_by_row
        # The rows of a time series are told apart by their times, even if their inputs are equal.
        self.duplicates = Duplicates(np.arange(len(rows))) if task.ordered else Duplicates.among(rows.inputs)
        self._first_equal = self.duplicates.first
        self.has_near_duplicates = False

    @cached_property
    def first_similar(self) -> np.ndarray:
        """`[N]`: the first row whose input is the same or nearly the same. Only a certificate needs this."""
        if not self._finds_near_duplicates:
            return self._first_equal
        inputs = self._rows.inputs
        if self._rows.is_table:  # this encoding only serves to measure distances, and is not kept
            encoding = TableEncoding.fit(inputs[0], exact=True)
            inputs = [encoding.encode(frame) for frame in inputs]
        return near_duplicates(inputs, self._first_equal)

    def include_near_duplicates(self) -> None:
        """Treat near-duplicates as duplicates in all later calls, if they are common."""
        n_near = len(np.unique(self._first_equal)) - len(np.unique(self.first_similar))
        if n_near >= COMMON_NEAR_DUPLICATES * len(self._rows):
            self.duplicates = self.duplicates._replace(first=self.first_similar)
            self.has_near_duplicates = True

    def clusters(self, calibrate: bool) -> np.ndarray:
        """Return `[N]` labels. Rows with the same label must stay in one part of the split.

        If the inputs take so few values that new rows will repeat them, a model should learn them all, and
        each row is its own cluster. A split that is to `calibrate` a certificate cannot rely on that, because
        an oversampled file looks the same.
        """
        if self._task.groups is not None:
            codes = np.unique(self._task.groups, return_inverse=True)[1]
            return np.concatenate([codes, np.arange(len(codes), len(self._rows))])
        if self._splits_by_row or (self.duplicates.exhaustive and not calibrate):
            return np.arange(len(self._rows))
        return self.duplicates.first

    def unseen(
        self, rows: np.ndarray, earlier: np.ndarray, name: str, max_share: float = MAX_SEEN_SHARE
    ) -> np.ndarray:
        """Return the `rows` that share neither an input nor a group with any of the `earlier` rows.

        If that leaves out more than `max_share` of them, raise an InputError that calls them `name` rows.
        """
        has_groups = self._task.groups is not None
        seen = self.duplicates.leaked(rows, earlier)
        if has_groups:
            groups = self.clusters(calibrate=False)
            seen |= np.isin(groups[rows], groups[earlier])
        if len(rows) and seen.mean() > max_share:
            fix = f"Give {name} data that appears nowhere else."
            if has_groups and max_share == MAX_SEEN_SHARE_OF_GROUPS:
                fix = "Put the versions of one input into one group, or leave the groups out."
            if self.has_near_duplicates:
                fix += " If your rows are known to be independent, set split.near_duplicates=false."
            raise InputError(
                f"{seen.mean():.0%} of the {name} rows are duplicates or near-duplicates of "
                f"{'training' if name == 'held-out' else 'other'} rows, or belong to their groups, so the "
                f"results would be too optimistic. {fix}"
            )
        return rows[~seen]

    def without_leaks(self, parts: Parts) -> Parts:
        """Remove from each part the duplicates of an earlier part's rows that the clusters did not catch."""
        if self._task.groups is None and not self._splits_by_row:
            return parts
        kept = [parts.train]
        for name, rows in zip(Parts._fields[1:], parts[1:], strict=True):
            kept.append(self.unseen(rows, np.concatenate(kept), name, MAX_SEEN_SHARE_OF_GROUPS))
        return Parts(*kept)

    def without_near_leaks(self, parts: Parts) -> Parts:
        """Remove near-duplicates of fitted rows from calibration, if too rare to shape the split."""
        fitted = np.concatenate([parts.train, parts.validation])
        is_near = np.isin(self.first_similar[parts.calibration], self.first_similar[fitted])
        is_same = np.isin(self.duplicates.first[parts.calibration], self.duplicates.first[fitted])
        return parts._replace(calibration=parts.calibration[is_same | ~is_near])

    def notes(self, parts: Parts) -> Iterator[str]:
        """Yield notes for the user on the duplicates, and on what the split did with them."""
        first = self.duplicates.first
        n_repeats = int((first != np.arange(len(first))).sum())
        if not n_repeats:
            return
        test_has_seen_inputs = np.isin(first[parts.test], first[np.concatenate(parts[:3])]).any()
        if test_has_seen_inputs or (self.duplicates.exhaustive and not len(parts.calibration)):
            outcome = (
                "The inputs take so few values that new rows will too, so the figures include such rows."
            )
        else:
            outcome = "No input appears in two parts of the split."
        nearly = ", exactly or nearly" if self.has_near_duplicates else ""
        yield f"{n_repeats:,} of the {len(first):,} rows repeat the input of another{nearly}. {outcome}"
        for start, end in pairwise(self._rows.starts[1:]):
            if n_leaked := self.duplicates.leaked(np.arange(start, end), np.arange(start)).sum():
                name = "held-out" if start in self._rows.held_out else "test"
                yield f"Left out {n_leaked:,} of the {end - start:,} {name} rows, which are such duplicates."

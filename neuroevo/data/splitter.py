"""The algorithm that divides a task's rows into parts. `splits.py` defines its settings and its results.

It works in two steps. `Splitter.parts` (or `folds`) chooses the positions of each part's rows, and
`Splitter.splits` then gathers the inputs and targets at those positions.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from neuroevo.core.errors import InputError
from neuroevo.core.seeds import generator
from neuroevo.data.centring import offset_of
from neuroevo.data.near_duplicates import first_members
from neuroevo.data.related_rows import RelatedRows
from neuroevo.data.splits import Parts, Splits, SplitSettings
from neuroevo.data.tables.encoding import TableEncoding
from neuroevo.data.task import Task
from neuroevo.data.task_rows import TaskRows
from neuroevo.data.traffic import evidence_per_cluster, sampled_repeats

NO_ROWS = np.arange(0)


class Splitter:
    """Divides a task into training, validation, calibration and test rows.

    Each part keeps the shares of the classes and, for a forecast, the order of time. No two parts share a
    group or an input.

    Args:
        task: The task to divide.
        settings: The sizes of the parts, and the seed.
        as_in_format: Choose and encode the training rows as runs of this older format did, for a fallback
            that was trained by such a run. Format 2 kept only exact duplicates together, and format 1 none.
        log: Whether the rows are a log of inputs, whose labels no model will learn. They are then ignored.
    """

    def __init__(
        self, task: Task, settings: SplitSettings, as_in_format: int | None = None, log: bool = False
    ) -> None:
        if task.held_out is not None and settings.folds:
            raise InputError("split.folds tests on the training data in turn. Remove it, or task.held_out.")
        if settings.group is not None and task.groups is None:
            raise InputError(f"split.group needs a table's column, and task {task.name} has none to give.")
        self.task = task
        self.settings = settings
        self._as_in_format = as_in_format
        self._is_log = log
        self._rows = TaskRows(task)
        uses_classes = bool(task.classes) and not log
        self._strata = self._rows.y.numpy() if uses_classes else np.zeros(len(self._rows), np.int64)
        if uses_classes and len(np.unique(self._strata[self._rows.divided])) < 2:
            raise InputError("All rows have the same class; a classifier needs at least two.")
        self._related = RelatedRows(task, self._rows, settings.near_duplicates, as_in_format == 1)

    def n_distinct(self) -> int:
        """Return how many rows of `task.train` a certificate can count: one for each group or input."""
        labels = self._related.first_similar if self.task.groups is None else self.task.groups
        return len(np.unique(labels[self._rows.train]))

    def whole(self, calibrate: bool) -> Splits:
        """Return the split for the final fit. With cross-validation it has no test rows."""
        return self.splits(self.parts(calibrate=calibrate, test=not self.settings.folds))

    def parts(self, *, calibrate: bool, test: bool) -> Parts:
        """Choose the rows of each part. The calibration and test parts are empty unless asked for."""
        if calibrate and not self._as_in_format:
            self._related.include_near_duplicates()
        clusters = self._related.clusters(calibrate)
        cuts_test = test and self.task.test is None
        if self.task.held_out is not None:
            parts = self._divide_held_out(clusters, calibrate, cuts_test)
        else:
            rest = self._rows.train
            rest, test_rows = self._take(rest, clusters, "test") if cuts_test else (rest, NO_ROWS)
            rest, calibration = self._take(rest, clusters, "calibration") if calibrate else (rest, NO_ROWS)
            train, validation = self._take(rest, clusters, "validation")
            parts = Parts(train, validation, calibration, test_rows)
        parts = self._checked(parts)
        if test and not cuts_test:
            parts = parts._replace(test=self._related.unseen(self._rows.test, self._rows.divided, "test"))
        return self._related.without_near_leaks(parts) if calibrate else parts

    def folds(self) -> Iterator[Parts]:
        """Yield the parts of each fold of a cross-validation. They have no calibration rows."""
        from sklearn import model_selection  # slow to import, and only folds need it

        n_folds = self.settings.folds
        clusters = self._related.clusters(calibrate=False)
        strata = self._strata[self._rows.train]
        groups = clusters[self._rows.train]
        is_grouped = len(np.unique(groups)) < len(groups)
        if self.task.ordered:
            scheme = model_selection.TimeSeriesSplit(n_folds, gap=self.task.gap)
        else:
            kind = model_selection.StratifiedKFold if self.task.classes else model_selection.KFold
            kind = model_selection.StratifiedGroupKFold if is_grouped else kind
            scheme = kind(n_folds, shuffle=True, random_state=self.settings.seed)
        try:
            folds = list(scheme.split(strata, strata, groups if is_grouped else None))
        except ValueError as error:
            raise InputError(f"split.folds={n_folds} is too many for these rows: {error}") from None
        for rest, test in folds:
            # An early fold of a time series is short, so there a share refers to the fold's own rows.
            scale = len(rest) / len(strata) if self.task.ordered else 1
            train, validation = self._take(rest, clusters, "validation", scale)
            yield self._checked(Parts(train, validation, NO_ROWS, test))

    def splits(self, parts: Parts) -> Splits:
        """Gather the inputs and targets of the parts. A table's encoding is fitted on the training rows."""
        task = self.task
        calibrates = len(parts.calibration) > 0
        clusters = self._related.clusters(calibrates)
        calibration_source = self._rows.train if task.held_out is None else self._rows.held_out
        evidence = clusters  # labels the rows that a certificate counts once
        repeats = NO_ROWS
        if calibrates:
            similar = self._related.first_similar
            # Groups that begin with the same input may be duplicates of each other, so they count once.
            evidence = similar[first_members(clusters)]
            n_calibrated = len(np.unique(evidence[parts.calibration]))
            rng = generator(self.settings.seed, "repeats")
            repeats = sampled_repeats(similar, calibration_source, np.concatenate(parts), n_calibrated, rng)
            parts = self._without_repeats(parts, repeats)

        inputs = self._rows.inputs
        y = self._rows.y
        targets = None if task.classes or task.spec else y[parts.train].numpy()
        encoding = None
        if self._rows.is_table:
            frame = inputs[0].iloc[parts.train]
            encoding = TableEncoding.fit(
                frame, targets, clusters[parts.train], exact=bool(self._as_in_format)
            )
            inputs = [encoding.encode(frame) for frame in inputs]
        offset = 0.0 if targets is None else offset_of(targets)
        y = y if task.classes else (y - offset).float()

        calibration = self._rows.take(parts.calibration, inputs, y, evidence)
        worth = evidence_per_cluster(evidence[calibration_source], task.groups is not None)
        return Splits(
            task,
            train=self._rows.take(parts.train, inputs, y, evidence),
            validation=self._rows.take(parts.validation, inputs, y, clusters),
            calibration=replace(calibration, evidence=worth),
            test=self._rows.take(parts.test, inputs, y, clusters),
            encoding=encoding,
            notes=tuple(self._related.notes(parts)),
            target_offset=offset,
            repeats=self._rows.take(repeats, inputs, y, evidence) if len(repeats) else None,
            has_near_duplicates=self._related.has_near_duplicates,
            as_in_format=self._as_in_format,
        )

    def _divide_held_out(self, clusters: np.ndarray, calibrate: bool, test: bool) -> Parts:
        """Train on all of `task.train`, and divide all of `task.held_out` among the other parts."""
        wanted = {"test": test, "calibration": calibrate, "validation": True}
        sizes = {name: getattr(self.settings, name) for name in wanted if wanted[name]}
        taken = dict.fromkeys(wanted, NO_ROWS)
        rest = held_out = self._related.unseen(self._rows.held_out, self._rows.train, "held-out")
        # Sizes that are numbers of rows go first, so that the last share takes all that is left.
        for name in sorted(sizes, key=lambda name: sizes[name] < 1):
            size = sizes.pop(name)
            count = int(size) if size >= 1 else round(len(rest) * size / (size + sum(sizes.values())))
            if not 0 < count <= len(rest) - len(sizes):
                raise InputError(
                    f"The {self._described(held_out, clusters, 'held-out rows')} are too few for "
                    f"split.{name}={size:g} and the other parts. Ask for fewer rows, or hold out more."
                )
            rest, taken[name] = self._cut(rest, clusters, name, count, whole=rest)
        return Parts(train=self._rows.train, **taken)

    def _take(
        self, rows: np.ndarray, clusters: np.ndarray, name: str, scale: float = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Cut the part `name` from `rows`, and return the rest and the part. `scale` multiplies a share."""
        size = getattr(self.settings, name)
        count = int(size) if size >= 1 else max(1, round(size * scale * len(self._rows.train)))
        rest, taken = self._cut(rows, clusters, name, count, whole=self._rows.train)
        if len(rest) < 2:
            raise InputError(
                f"split.{name}={size:g} takes {max(count, len(taken))} of the "
                f"{self._described(rows, clusters, 'rows left')}, and leaves too few to train on. "
                "Make it smaller, or bring more rows."
            )
        return rest, taken

    def _cut(
        self, rows: np.ndarray, clusters: np.ndarray, name: str, count: int, whole: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Cut whole clusters of about `count` rows from `rows`, and return the rest and the cut rows.

        Without groups, `count` is turned into a share of the rows `whole`, and that share of their distinct
        inputs is cut. Otherwise one very frequent input could fill a part alone.
        """
        if self.task.ordered:
            return rows[: max(0, len(rows) - count - self.task.gap)], rows[-count:]
        order = self._shuffled(rows, clusters, generator(self.settings.seed, name))
        cluster_ends = np.append(np.flatnonzero(np.diff(clusters[order])) + 1, len(rows))
        if self.task.groups is None:
            last_cluster = max(round(count * len(np.unique(clusters[whole])) / len(whole)), 1) - 1
        else:
            last_cluster = int(np.searchsorted(cluster_ends, count))
        end = cluster_ends[min(last_cluster, len(cluster_ends) - 1)]
        return np.sort(order[end:]), np.sort(order[:end])

    def _shuffled(self, rows: np.ndarray, clusters: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Shuffle whole clusters so that every prefix of the result has about the natural class shares."""
        _, first, cluster = np.unique(clusters[rows], return_index=True, return_inverse=True)
        strata = self._strata[rows[first]]
        # The clusters of each class are spread evenly from 0 to 1, and then all are sorted together.
        sort_keys = np.empty(len(first))
        for stratum in np.unique(strata):
            members = np.flatnonzero(strata == stratum)
            sort_keys[members] = (rng.permutation(len(members)) + 0.5) / len(members)
        return rows[np.lexsort((cluster, sort_keys[cluster]))]

    def _checked(self, parts: Parts) -> Parts:
        """Refuse parts that leave a class without training rows, and remove the rows that leak."""
        lost = np.setdiff1d(self._strata[self._rows.divided], self._strata[parts.train])
        if len(lost):
            raise InputError(
                f"Class {self.task.classes[lost[0]]!r} has no row left to train on. "
                "Add distinct rows of it, or make the other parts of the split smaller."
            )
        return self._related.without_leaks(parts)

    def _without_repeats(self, parts: Parts, repeats: np.ndarray) -> Parts:
        """Remove the rows that were sampled as `repeats` for calibration from the other parts.

        A built-in fallback keeps all its training rows, so that `fallback.reuse` finds them unchanged.
        """

        def kept(rows: np.ndarray) -> np.ndarray:
            left = np.setdiff1d(rows, repeats)
            return left if len(left) else rows

        train = kept(parts.train) if self._is_log else parts.train
        return Parts(train, kept(parts.validation), parts.calibration, kept(parts.test))

    def _described(self, rows: np.ndarray, clusters: np.ndarray, noun: str) -> str:
        """Return words for a message, such as "120 rows left (30 groups)"."""
        n_clusters = len(np.unique(clusters[rows]))
        kind = "distinct inputs" if self.task.groups is None else "groups"
        return f"{len(rows):,} {noun}" + (f" ({n_clusters:,} {kind})" if n_clusters < len(rows) else "")

"""Finding the columns that identify rows or their subjects, such as `id` and `patient`.

As features they would leak the target. Where they repeat, their rows must stay in one part of the split.

Identifiers are columns with names such as `id`, `user_id` or `patient`, row numbers, text that differs in
nearly every row, and a first column of long distinct numbers in a file with no header. So is any column of
text or whole numbers with 20 values or more, if the rows that share a value are much alike. If those numbers
could be measurements, the column groups the rows and also stays a feature.

An identifier with fewer than 10 values (5 for people) is a category instead. So is one that does not name
people, if its rows are not alike and each value has many rows. A row with a missing identifier is a group of
its own. With several identifiers, rows that share any of them stay together, unless that leaves too few
groups. Held-out rows whose subject is also in training are left out. Forecasts have no groups.
"""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from neuroevo.data.tables.columns import is_whole, type_of
from neuroevo.data.tables.encoders import MAX_CATEGORIES
from neuroevo.data.tables.names import fold
from neuroevo.data.tables.options import VALUE_MARKERS

_SAMPLE_ROWS = 4000  # the likeness of rows is measured on a sample
_SAMPLE_FEATURES = 32
_MIN_PAIRS = 20  # of rows that share a value
_COUNTABLE = "person|user|customer|cust|client|member|student|employee|passenger|player|household|animal"
_SUBJECTS = f"patient|subject|subj|participant|respondent|speaker|writer|{_COUNTABLE}"
_COUNT_NAME = re.compile(rf"({_COUNTABLE})[\W_]*(no|nr|number)?[.#]?", re.IGNORECASE)
_THINGS = "row|record|case|sample|order|session|visit|account|device|sensor|machine|item|product|store|movie"
_SUBJECT_NAME = re.compile(
    rf"(.*[\W_])?({_SUBJECTS})[\W_]*u?id|({_SUBJECTS})[\W_]*(no|nr|number|code|key|name)?[.#]?|mrn", re.I
)
_ID_NAME = re.compile(
    rf"(?i:(^|[\W_])(id|uid|uuid|guid|identifier)$|^id[\W_]|({_SUBJECTS}|{_THINGS})id$|^unnamed: 0$)"
    r"|[a-z](Id|ID)$"
)
_COUNTER_NAME = re.compile(r"(^|[\W_])(idx|nr|code|key|row|serial)\.?$|^#$", re.IGNORECASE)
# These also name measurements, such as "price index" and "NO".
_WEAK_NAME = re.compile(r"(^|[\W_])(index|no|num|number)\.?$", re.IGNORECASE)
_HINT = re.compile(r"(id|idx|index|no|nr|nbr|num|number|code|key)\.?$", re.IGNORECASE)
ALIKE = "the rows that share a value of it are very similar"
_EDGE = 30  # in a wide table, only this many columns at each end are tested for likeness
_MIN_ROWS = 20  # with fewer rows, distinct values are weak evidence
_MIN_GROUPS = 10  # a column with fewer values is a category
_MIN_SUBJECTS = 5  # the same, for a column that names people


class Likeness:
    """Tests whether the rows that share a column's value have similar features, as a patient's rows do."""

    def __init__(self, features: pd.DataFrame) -> None:
        rng = np.random.default_rng(0)
        rows = rng.permutation(len(features))[:_SAMPLE_ROWS]
        columns = rng.permutation(features.shape[1])[:_SAMPLE_FEATURES]
        sample = features.iloc[rows, columns]
        by_column = [pd.factorize(column, sort=True)[0] for _, column in sample.items()]
        ranks = np.array(by_column).reshape(-1, len(rows)).T  # [rows, features]
        # Duplicate rows are left out, because they would look similar for any column.
        distinct = np.sort(np.unique(ranks, axis=0, return_index=True)[1])
        self._rows = rows[distinct]
        self._ranks = ranks[distinct]
        self._names = sample.columns
        # Categories have no order, so two different ones are always at distance 1.
        self._max_distance = [1 if type_of(sample[name]) == "category" else _SAMPLE_ROWS for name in sample]

    def groups_rows(self, column: pd.Series, min_groups: int) -> bool:
        """Return whether the column has `min_groups` values, and behaves like an identifier.

        In half of the other features, rows with the same value must be close, and rows with neighbouring
        values must not be. For a measurement, rows with neighbouring values are close too.
        """
        values = pd.factorize(column.iloc[self._rows], sort=True)[0]
        order = np.argsort(values, kind="stable")[np.count_nonzero(values < 0) :]
        same = np.diff(values[order]) == 0
        if same.sum() < _MIN_PAIRS or (~same).sum() < min_groups - 1:
            return False
        # The mean distance in each feature: within a value, from one value to the next, and between any rows.
        distances = np.minimum(abs(np.diff(self._ranks[order], axis=0)), self._max_distance)
        within = distances[same].mean(axis=0)
        to_next = distances[~same].mean(axis=0)
        at_random = np.minimum(abs(np.diff(self._ranks, axis=0)), self._max_distance).mean(axis=0)
        others = (self._names != column.name) & (at_random > 0)
        alike = others & (within < np.minimum(to_next, at_random) / 2) & (to_next > at_random / 2)
        return alike.sum() >= max(2, others.sum() / 2)


def names_subjects(name: str) -> bool:
    """Return whether the name is that of a column of people or animals, such as `patient_id`."""
    return bool(_SUBJECT_NAME.fullmatch(name))


def is_named_as_id(cells: pd.Series) -> bool:
    """Return whether the name of an unparsed column marks it as an identifier.

    The cells are checked too, because "subject" may hold "maths", and "household" may hold a count.
    """
    name = str(cells.name)
    if _ID_NAME.search(name) or not names_subjects(name):
        return bool(_ID_NAME.search(name))
    texts = pd.Series(cells.dropna().unique()).astype(str)
    if texts.str.contains(r"\d").mean() <= 0.5:
        return len(texts) >= _MIN_ROWS
    if _COUNT_NAME.fullmatch(name) and texts.str.fullmatch(r"\d{1,3}(\.0)?|\D*").all():
        return False
    return len(texts) >= _MIN_SUBJECTS and not texts.str.fullmatch(r"-?\d*[.,]\d*[1-9]\d*").any()


def find_identifiers(
    frame: pd.DataFrame, id_names: set[str], ignored: pd.DataFrame, grouping: bool
) -> dict[str, str]:
    """Return the identifier columns, each with a reason for the user.

    Args:
        frame: the parsed columns.
        id_names: the columns that pass `is_named_as_id`.
        ignored: the unparsed columns of `task.ignore`, which may still group the rows.
        grouping: whether the identifiers will group the rows. Only then is their likeness tested.
    """
    reasons = {name: _why_identifier(column, name in id_names) for name, column in frame.items()}
    found = {name: reason for name, reason in reasons.items() if reason}
    if not grouping:
        return found
    likeness = Likeness(frame.drop(columns=[*found, *id_names]))
    for name in id_names & set(found):
        count = frame[name].nunique()
        few = count <= max(min(MAX_CATEGORIES, len(frame) / 20), len(frame) / 100)
        if few and not names_subjects(name) and not likeness.groups_rows(frame[name], _MIN_GROUPS):
            del found[name]  # such as a dozen stores, whose rows are independent
    grouped = any(frame[name].duplicated().any() for name in id_names & set(found))
    columns = [column for part in (frame, ignored) for name, column in part.items() if name not in id_names]
    ranked = []
    for column in columns[:_EDGE] + columns[_EDGE:][-_EDGE:]:
        name = str(column.name)
        is_text = type_of(column) == "category"
        hinted = bool(_HINT.search(name)) or names_subjects(name)
        possible = name not in found and (hinted or not grouped) and (is_text or is_whole(column))
        if possible and likeness.groups_rows(column, _min_groups(name) if hinted else _MIN_ROWS):
            ranked.append((hinted, is_text, column.nunique(), name))
    # Only the best column is taken, because a patient's height is also the same in all their rows.
    return found | {name: ALIKE for *_, name in sorted(ranked)[-1:]}


def could_be_measured(column: pd.Series) -> bool:
    """Return whether the column could hold measurements: it has no identifier's name, and skips numbers."""
    name = str(column.name)
    if type_of(column) != "number" or _HINT.search(name) or names_subjects(name):
        return False
    return column.nunique() <= column.max() - column.min()


def _why_identifier(column: pd.Series, has_id_name: bool) -> str | None:
    """Return why this column alone looks like an identifier, or None if it does not."""
    name = str(column.name)
    values = column.dropna()
    if has_id_name:
        few = values.nunique() < min(_min_groups(name), len(values) / 2)
        return None if few else "its name marks an identifier"
    if type_of(column) == "category":
        is_distinct = _nearly_unique(values) or (values.is_unique and len(values) >= _MIN_ROWS // 2)
        return "nearly every row has its own text" if is_distinct else None
    if not is_whole(values) or values.min() < 0 or fold(name) in ("year", "age"):
        return None
    if len(values) >= 5 and values.is_unique:
        counts_up = (np.abs(np.diff(values)) == 1).all() and values.min() in (0, 1)
        if counts_up or (len(values) >= _MIN_ROWS and np.ptp(values) == len(values) - 1):
            return "it numbers the rows"
    same_length = values.min() >= 10_000 and len(f"{values.min():.0f}") == len(f"{values.max():.0f}")
    has_weak_name = _WEAK_NAME.search(name) and (same_length or values.is_monotonic_increasing)
    if (_COUNTER_NAME.search(name) or has_weak_name) and _nearly_unique(values):
        return "its name and its distinct values mark an identifier"
    if name == "0" and _nearly_unique(values) and values.median() >= 10_000:
        return "it comes first, and nearly every row has its own long number"
    return None


def grouping_columns(identifiers: pd.DataFrame, notes: list[str]) -> list[str]:
    """Choose the identifiers that group the rows, and explain the choice in `notes`.

    Columns of people come first. A column is passed over if it would leave too few groups to split.
    """
    counts = {name: ids.nunique() for name, ids in identifiers.items() if not ids.dropna().is_unique}
    chosen: list[str] = []
    for name in sorted(counts, key=lambda name: (not names_subjects(name), -counts[name])):
        sizes = np.bincount(linked_groups(identifiers[[*chosen, name]]))
        if sizes.max() == 1:
            continue
        if len(sizes) >= _min_groups(name) and not (chosen and sizes.max() > len(identifiers) / 2):
            chosen.append(name)
            notes.append(
                f"Column {name!r} repeats, so rows that share its value stay in one part of the split "
                f"({len(sizes):,} groups). To group by another column, set split.group."
            )
        elif chosen:
            notes.append(f"Column {name!r} also repeats, but across the groups. To use it, set split.group.")
    return chosen


def linked_groups(identifiers: pd.DataFrame, normalise: Callable[[object], str] = fold) -> np.ndarray:
    """Return `[rows]` the group of each row, from 0.

    Rows that share a value in any column, after `normalise`, are in one group. Missing values link no rows.
    """
    rows = len(identifiers)
    groups = np.arange(rows)
    for _, column in identifiers.items():
        codes, values = pd.factorize(column)
        names = [None if name.casefold() in VALUE_MARKERS else name for name in map(normalise, values)]
        keys = np.append(pd.factorize(np.array(names, object))[0], -1)[codes]
        keys = np.where(keys < 0, np.arange(rows) + len(names), keys)
        if groups.max(initial=-1) + 1 < rows:
            from scipy.sparse import coo_array, csgraph  # slow to import, and rarely needed

            size = 2 * rows + len(names)
            edges = coo_array((np.ones(rows), (groups, rows + keys)), shape=(size, size))
            keys = csgraph.connected_components(edges, directed=False)[1][groups]
        groups = pd.factorize(keys)[0]
    return groups


def _min_groups(name: str) -> int:
    return _MIN_SUBJECTS if names_subjects(name) else _MIN_GROUPS


def _nearly_unique(values: pd.Series) -> bool:
    return len(values) >= _MIN_ROWS and values.nunique() >= 0.9 * len(values)

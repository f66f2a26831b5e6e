"""Columns that name rows or their subjects. As features they leak; where they repeat, they group the rows."""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from neuroevo.data.tables.columns import is_whole, type_of
from neuroevo.data.tables.encoders import MAX_CATEGORIES
from neuroevo.data.tables.names import fold
from neuroevo.data.tables.options import VALUE_MARKERS

_SAMPLE_ROWS, _SAMPLE_FEATURES = 4000, 32  # of a larger table, a sample
_MIN_PAIRS = 20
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
ALIKE = "the rows that share a value of it are much alike"
_EDGE = 30  # of a wide table, so many columns at each end may be identifiers without a telling name
_MIN_ROWS = 20  # below this, distinct values prove little
_MIN_GROUPS, _MIN_SUBJECTS = 10, 5  # fewer are the levels of a category


class Likeness:
    """Whether the rows that share a column's value are alike in their features, as one patient's are."""

    def __init__(self, features: pd.DataFrame) -> None:
        rng = np.random.default_rng(0)
        rows, columns = (
            rng.permutation(len(features))[:_SAMPLE_ROWS],
            rng.permutation(features.shape[1])[:_SAMPLE_FEATURES],
        )
        sample = features.iloc[rows, columns]
        codes = (
            np.array([pd.factorize(one, sort=True)[0] for _, one in sample.items()]).reshape(-1, len(rows)).T
        )
        distinct = np.sort(np.unique(codes, axis=0, return_index=True)[1])  # copies are alike in any column
        self._rows, self._codes, self._names = rows[distinct], codes[distinct], sample.columns
        self._farthest = np.array(
            [1 if type_of(one) == "category" else _SAMPLE_ROWS for _, one in sample.items()]
        )

    def groups_rows(self, column: pd.Series, fewest: int) -> bool:
        """Whether it has `fewest` values, and half of the other features follow them in no order.

        Features also follow a measurement, but then they differ little between one value and the next.
        """
        values = pd.factorize(column.iloc[self._rows], sort=True)[0]
        order = np.argsort(values, kind="stable")[np.count_nonzero(values < 0) :]
        same = np.diff(values[order]) == 0
        if same.sum() < _MIN_PAIRS or (~same).sum() < fewest - 1:
            return False
        steps, at_random = (
            np.minimum(abs(np.diff(codes, axis=0)), self._farthest)
            for codes in (self._codes[order], self._codes)
        )
        within, to_next, at_random = (one.mean(axis=0) for one in (steps[same], steps[~same], at_random))
        others = (self._names != column.name) & (at_random > 0)
        alike = others & (within < np.minimum(to_next, at_random) / 2) & (to_next > at_random / 2)
        return alike.sum() >= max(2, others.sum() / 2)


def names_subjects(name: str) -> bool:
    return bool(_SUBJECT_NAME.fullmatch(name))


def is_label(cells: pd.Series) -> bool:
    """Whether its name marks an identifier. "subject" may also hold "maths", and "household" a count."""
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
    frame: pd.DataFrame, labels: set[str], ignored: pd.DataFrame, grouping: bool
) -> dict[str, str]:
    """The reason for each identifier among typed columns and `ignored` cells. `labels` pass `is_label`."""
    reasons = {name: _why_identifier(one, name in labels) for name, one in frame.items()}
    found = {name: reason for name, reason in reasons.items() if reason}
    if not grouping:
        return found
    likeness = Likeness(frame.drop(columns=[*found, *labels]))
    for name in labels & set(found):
        count = frame[name].nunique()
        few = count <= max(min(MAX_CATEGORIES, len(frame) / 20), len(frame) / 100)
        if few and not names_subjects(name) and not likeness.groups_rows(frame[name], _MIN_GROUPS):
            del found[name]  # such as a dozen stores, whose rows are independent
    grouped = any(frame[name].duplicated().any() for name in labels & set(found))
    columns = [one for part in (frame, ignored) for name, one in part.items() if name not in labels]
    ranked = []
    for column in columns[:_EDGE] + columns[_EDGE:][-_EDGE:]:
        name, text = str(column.name), type_of(column) == "category"
        hinted = bool(_HINT.search(name)) or names_subjects(name)
        possible = name not in found and (hinted or not grouped) and (text or is_whole(column))
        if possible and likeness.groups_rows(column, _fewest(name) if hinted else _MIN_ROWS):
            ranked.append((hinted, text, column.nunique(), name))
    # Only one, as a patient's height is the same in all their rows too.
    return found | {name: ALIKE for *_, name in sorted(ranked)[-1:]}


def could_be_measured(column: pd.Series) -> bool:
    """Whether neither its name nor a count without gaps shows that its numbers are labels."""
    name = str(column.name)
    if type_of(column) != "number" or _HINT.search(name) or names_subjects(name):
        return False
    return column.nunique() <= column.max() - column.min()


def _why_identifier(column: pd.Series, label: bool) -> str | None:
    name, values = str(column.name), column.dropna()
    if label:
        few = values.nunique() < min(_fewest(name), len(values) / 2)
        return None if few else "its name marks an identifier"
    if type_of(column) == "category":
        own = _nearly_unique(values) or (values.is_unique and len(values) >= _MIN_ROWS // 2)
        return "nearly every row has its own text" if own else None
    if not is_whole(values) or values.min() < 0 or fold(name) in ("year", "age"):
        return None
    if len(values) >= 5 and values.is_unique:
        counts_up = (np.abs(np.diff(values)) == 1).all() and values.min() in (0, 1)
        if counts_up or (len(values) >= _MIN_ROWS and np.ptp(values) == len(values) - 1):
            return "it numbers the rows"
    one_length = values.min() >= 10_000 and len(f"{values.min():.0f}") == len(f"{values.max():.0f}")
    named = _COUNTER_NAME.search(name) or (
        _WEAK_NAME.search(name) and (one_length or values.is_monotonic_increasing)
    )
    if named and _nearly_unique(values):
        return "its name and its distinct values mark an identifier"
    if name == "0" and _nearly_unique(values) and values.median() >= 10_000:
        return "it comes first, and nearly every row has its own long number"
    return None


def grouping_columns(identifiers: pd.DataFrame, notes: list[str]) -> list[str]:
    """Those that repeat, people first, as long as together they leave groups to divide."""
    counts = {name: one.nunique() for name, one in identifiers.items() if not one.dropna().is_unique}
    chosen: list[str] = []
    for name in sorted(counts, key=lambda name: (not names_subjects(name), -counts[name])):
        sizes = np.bincount(linked(identifiers[[*chosen, name]]))
        if sizes.max() == 1:
            continue
        if len(sizes) >= _fewest(name) and not (chosen and sizes.max() > len(identifiers) / 2):
            chosen.append(name)
            notes.append(
                f"Column {name!r} repeats, so rows that share its value stay in one part of the split "
                f"({len(sizes):,} groups). To group by another column, set split.group."
            )
        elif chosen:
            notes.append(f"Column {name!r} also repeats, but across the groups. To use it, set split.group.")
    return chosen


def linked(identifiers: pd.DataFrame, spelling: Callable[[object], str] = fold) -> np.ndarray:
    """Each row's group, from 0. Rows that share a value in any column are in one; a gap links nothing."""
    rows = len(identifiers)
    groups = np.arange(rows)
    for _, column in identifiers.items():
        codes, values = pd.factorize(column)
        names = [None if name.casefold() in VALUE_MARKERS else name for name in map(spelling, values)]
        keys = np.append(pd.factorize(np.array(names, object))[0], -1)[codes]
        keys = np.where(keys < 0, np.arange(rows) + len(names), keys)
        if groups.max(initial=-1) + 1 < rows:
            from scipy.sparse import coo_array, csgraph  # slow to import, and rarely needed

            size = 2 * rows + len(names)
            edges = coo_array((np.ones(rows), (groups, rows + keys)), shape=(size, size))
            keys = csgraph.connected_components(edges, directed=False)[1][groups]
        groups = pd.factorize(keys)[0]
    return groups


def _fewest(name: str) -> int:
    return _MIN_SUBJECTS if names_subjects(name) else _MIN_GROUPS


def _nearly_unique(values: pd.Series) -> bool:
    return len(values) >= _MIN_ROWS and values.nunique() >= 0.9 * len(values)

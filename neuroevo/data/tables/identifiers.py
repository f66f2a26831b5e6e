"""Recognising columns that name rows. As features they leak the order in which a file was put together."""

import re

import numpy as np
import pandas as pd

from neuroevo.data.tables.columns import type_of

_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid|identifier)$|^id[\W_]|^row_?id$|^unnamed: 0$)|[a-z](Id|ID)$"
)
# These also name measurements ("heat index", "NO"), so the values must agree.
_COUNTER_NAME = re.compile(r"(^|[\W_])(index|idx|no|nr|num|number|code|key|row|serial)\.?$|^#$|id$", re.I)
_MIN_ROWS = 20  # below this, distinct values prove little


def has_identifier_name(name: str) -> bool:
    return bool(_ID_NAME.search(name))


def why_identifier(column: pd.Series) -> str | None:
    """The reason to take a typed column for an identifier, if there is one."""
    name, values = str(column.name), column.dropna()
    if has_identifier_name(name):
        return "its name marks an identifier"
    if type_of(column) == "category":
        own = _nearly_unique(values) or (values.is_unique and len(values) >= _MIN_ROWS // 2)
        return "nearly every row has its own text" if own else None
    if not _whole_numbers(values):
        return None
    if len(values) >= 5 and values.is_unique:
        counts_up = (np.abs(np.diff(values)) == 1).all() and values.min() in (0, 1)
        if counts_up or (len(values) >= _MIN_ROWS and np.ptp(values) == len(values) - 1):
            return "it numbers the rows"
    if _COUNTER_NAME.search(name) and _nearly_unique(values):
        return "its name and its distinct values mark an identifier"
    if name == "0" and could_be_identifier(column):
        return "it comes first, and nearly every row has its own long number"
    return None


def could_be_identifier(column: pd.Series) -> bool:
    """Long whole numbers that rarely repeat: serial numbers, but also prices."""
    values = column.dropna()
    return _whole_numbers(values) and _nearly_unique(values) and values.median() >= 10_000


def _whole_numbers(values: pd.Series) -> bool:
    return type_of(values) == "number" and bool(((values >= 0) & (values % 1 == 0)).all())


def _nearly_unique(values: pd.Series) -> bool:
    return len(values) >= _MIN_ROWS and values.nunique() >= 0.9 * len(values)

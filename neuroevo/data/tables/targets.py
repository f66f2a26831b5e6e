"""Deciding whether a target column holds classes or numbers, and numbering its classes."""

import numpy as np
import pandas as pd

from neuroevo.core.errors import InputError
from neuroevo.data.labels import FEW_VALUES, too_many_classes
from neuroevo.data.tables.columns import as_text, type_of
from neuroevo.data.tables.names import fold, listing, match_names

_OPPOSITES = {"0": "1", "-1": "1", "no": "yes", "n": "y", "false": "true", "negative": "positive"}


def holds_classes(target: pd.Series) -> bool:
    """Return whether a target without missing values holds classes. Refuse one that could be either."""
    values = np.sort(target.unique())
    if type_of(target) == "category" or len(values) <= 2:
        return True
    whole = (values % 1 == 0).all()
    repeats = len(target) / len(values)
    codes = whole and values[0] in (0, 1) and values[-1] <= len(values) and repeats >= 5
    if codes or (len(values) <= FEW_VALUES and (whole or repeats >= 2)):
        raise InputError(
            f"The target {target.name!r} ({listing(map(as_text, values), 6)}) could be classes or numbers. "
            "Set task.kind=classification or task.kind=regression."
        )
    return False


def number_classes(target: pd.Series) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return `[rows]` the class index of each row, and the class names in sorted order."""
    codes, values = pd.factorize(target, sort=True)
    if too_many_classes(len(values), len(target)):
        raise InputError(
            f"The target {target.name!r} has {len(values):,} values in {len(target):,} rows: too many for "
            "classes. Check task.target, or set task.kind=regression if it is a quantity."
        )
    return codes.astype(np.int64), tuple(as_text(value) for value in values)


def find_positive(positive: object, classes: tuple[str, ...]) -> str:
    """Return the class that the setting `task.positive` names."""
    name = as_text(positive)
    found = match_names([name], classes).get(name)
    if found is None:
        raise InputError(f"task.positive={positive} is not one of the classes: {listing(classes)}.")
    if len(classes) != 2:
        raise InputError(f"task.positive needs two classes, but there are {len(classes)}. Remove it.")
    return found


def usual_positive(y: np.ndarray, classes: tuple[str, ...]) -> str:
    """Return the default positive class of two: the one that means "yes", or else the rarer one."""
    for no, yes in (classes, classes[::-1]):
        if _OPPOSITES.get(fold(no)) == fold(yes):
            return yes
    return classes[int(y.mean() <= 0.5)]

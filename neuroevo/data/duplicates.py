"""Finding rows with exactly the same input, and judging whether chance explains them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from neuroevo.data.log import as_log, hashes_of

MAX_DISCRETE_VALUES = 100  # a feature with more distinct values is not discrete
FEW_INPUTS = 32  # a task with no more distinct inputs may hold every input that exists
# Coverage is the chance that a new row has an input of the data, if each feature were drawn on its own.
DISCRETE_COVERAGE = 1e-6  # from this coverage on, unrelated rows may be equal
EXHAUSTIVE_COVERAGE = 0.8  # from this coverage on, the data holds nearly every possible input


class Duplicates(NamedTuple):
    """The duplicates among N rows."""

    first: np.ndarray  # [N]: the position of the first row with the same input
    discrete: bool = False  # whether the inputs take so few values that two unrelated rows may be equal
    exhaustive: bool = False  # whether they take so few that a new row is likely to equal one of these

    @classmethod
    def among(cls, sources: Sequence[Any]) -> "Duplicates":
        """Find the duplicates in several `Inputs` or DataFrames, whose rows are numbered end to end."""
        if isinstance(sources[0], pd.DataFrame):
            frame = pd.concat(sources, ignore_index=True)
            hashes = pd.util.hash_pandas_object(frame, index=False).to_numpy()
            columns = (column for _, column in frame.items())
        else:
            hashes = np.concatenate([hashes_of(x) for x in sources])
            tables = [as_log(x).content().reshape(len(x), -1).T for x in sources if len(x)]
            columns = (np.concatenate(pieces) for pieces in zip(*tables, strict=True))
        _, distinct, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        if len(distinct) == len(hashes):
            return cls(distinct[inverse])
        return cls(distinct[inverse], *_discreteness(columns, distinct))

    def leaked(self, rows: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        """Return which `rows` have the input of an `earlier` row, or none if chance explains so many."""
        new_inputs = self.first[rows]
        old_inputs = self.first[earlier]
        is_repeat = np.isin(new_inputs, old_inputs)
        if not (self.discrete and is_repeat.any()):
            return is_repeat
        # By chance, a new row equals an earlier one about as often as the earlier ones equal each other.
        # Oversampling inflates that rate, so it is also bounded by how often the new rows equal each other.
        new_counts = np.unique(new_inputs, return_counts=True)[1]
        old_counts = np.unique(old_inputs, return_counts=True)[1]
        old_rate = old_counts[old_counts > 1].sum() / len(earlier)
        pair_rate = (new_counts @ (new_counts - 1) + 2) / max(len(rows) * (len(rows) - 1), 2)
        chance = min(old_rate, 1 - math.exp(-pair_rate * len(earlier)))
        deviation = math.sqrt(max(chance, 1 / len(rows)) * (1 / len(rows) + 2 / len(earlier)))
        return is_repeat & (is_repeat.mean() > chance + 3 * deviation)


def _discreteness(columns: Iterable[np.ndarray], distinct: np.ndarray) -> tuple[bool, bool]:
    """Return `discrete` and `exhaustive`, given each feature's `[N]` values and the distinct rows."""
    chances = np.ones(len(distinct))
    most_values = 0
    for column in columns:
        codes = pd.factorize(column, use_na_sentinel=False)[0]
        counts = np.bincount(codes)
        chances = chances * counts[codes[distinct]] / len(codes)
        most_values = max(most_values, len(counts))
        if most_values > MAX_DISCRETE_VALUES or chances.sum() < DISCRETE_COVERAGE:
            return False, False
    # One-hot columns are far from independent, so their coverage is low even if the data holds every case.
    return True, bool(chances.sum() >= EXHAUSTIVE_COVERAGE) or 2 * most_values <= len(distinct) <= FEW_INPUTS

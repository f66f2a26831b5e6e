"""Whether the rows that share a column's value are alike in their features, as one patient's rows are."""

import numpy as np
import pandas as pd

from neuroevo.data.tables.columns import type_of

_ROWS, _FEATURES = 4000, 32  # of a larger table, a sample
_MIN_PAIRS = 20


class Likeness:
    def __init__(self, features: pd.DataFrame) -> None:
        rng = np.random.default_rng(0)
        rows, columns = rng.permutation(len(features))[:_ROWS], rng.permutation(features.shape[1])[:_FEATURES]
        sample = features.iloc[rows, columns]
        codes = (
            np.array([pd.factorize(one, sort=True)[0] for _, one in sample.items()]).reshape(-1, len(rows)).T
        )
        distinct = np.sort(np.unique(codes, axis=0, return_index=True)[1])  # copies are alike in any column
        self._rows, self._codes, self._names = rows[distinct], codes[distinct], sample.columns
        self._farthest = np.array([1 if type_of(one) == "category" else _ROWS for _, one in sample.items()])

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

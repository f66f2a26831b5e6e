"""Rows with the same input. In two parts of a split they make a model look better than it is on new data."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from neuroevo.data.log import Log

FEW_VALUES, FEW_INPUTS = 100, 32  # of one feature; of a whole task
LEAST_COVERAGE, FULL_COVERAGE = 1e-6, 0.8
_CHUNK_VALUES = 1 << 22


class Duplicates(NamedTuple):
    first: np.ndarray  # [N]: the position of the first row with the same input
    discrete: bool  # the inputs take so few values that two unrelated rows may have the same
    exhaustive: bool  # and a new row is likely to have one that is here already

    @classmethod
    def among(cls, sources: Sequence[Any]) -> "Duplicates":
        """Of tensors, logs or frames, whose rows are numbered end to end."""
        columns: Iterable[np.ndarray]
        if isinstance(sources[0], pd.DataFrame):
            frame = pd.concat(sources, ignore_index=True)
            hashes = pd.util.hash_pandas_object(frame, index=False).to_numpy()
            columns = (column for _, column in frame.items())
        elif isinstance(sources[0], Log):
            hashes = np.concatenate([log.hashes for log in sources])
            columns = [hashes]
        else:
            flat = [x.flatten(1) for x in sources]
            hashes = np.array([one for x in flat for one in row_hashes(x)])
            columns = (np.concatenate([x[:, j].cpu() for x in flat]) for j in range(flat[0].shape[1]))
        _, distinct, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        kinds = _kinds(columns, distinct) if len(distinct) < len(hashes) else (False, False)
        return cls(distinct[inverse], *kinds)

    def copied(self, rows: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        """Which of `rows` have the input of one of `earlier`; none, if chance explains so many."""
        own, others = self.first[rows], self.first[earlier]
        twins = np.isin(own, others)
        if not (self.discrete and twins.any()):
            return twins
        # A new row has a twin among the earlier ones as often as one of those has. Oversampling gives them
        # twins too, so that chance is also bounded by how often the new rows collide.
        own_counts, counts = (np.unique(inputs, return_counts=True)[1] for inputs in (own, others))
        collision = (own_counts @ (own_counts - 1) + 2) / max(len(own) * (len(own) - 1), 2)
        chance = min(counts[counts > 1].sum() / len(others), 1 - math.exp(-collision * len(others)))
        doubt = 3 * math.sqrt(max(chance, 1 / len(own)) * (1 / len(own) + 2 / len(others)))
        return twins & (twins.mean() > chance + doubt)


def _kinds(columns: Iterable[np.ndarray], distinct: np.ndarray) -> tuple[bool, bool]:
    """By coverage: the chance of one of the `distinct` rows, were each feature drawn on its own."""
    chance, widest = np.ones(len(distinct)), 0
    for column in columns:
        counts = np.bincount(codes := pd.factorize(column, use_na_sentinel=False)[0])
        chance, widest = chance * counts[codes[distinct]] / len(codes), max(widest, len(counts))
        if widest > FEW_VALUES or chance.sum() < LEAST_COVERAGE:
            return False, False
    # One-hot columns are far from independent, so their coverage is low even where every case is there.
    return True, bool(chance.sum() >= FULL_COVERAGE) or 2 * widest <= len(distinct) <= FEW_INPUTS


def row_hashes(x: Tensor) -> list[int]:
    flat = x.flatten(1)
    # Adding zero gives -0.0 the bytes of 0.0.
    chunks = ((chunk + 0.0).cpu().numpy() for chunk in flat.split(max(1, _CHUNK_VALUES // flat.shape[1])))
    return [hash(row.tobytes()) for chunk in chunks for row in chunk]

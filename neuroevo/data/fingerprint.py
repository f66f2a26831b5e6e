"""Recognising the rows that a run was fitted on, without keeping them.

A run keeps a Bloom filter with one hash function, in which half of the bits are set. Every fitted row matches
it, and so does half of all other rows. So the filter cannot reveal a row, and says little about whether one
given row was in the log. But among a few hundred rows, it shows clearly if many of them were.
"""

import base64
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from neuroevo.data.log import Inputs, as_log, batches_of, hashes_of, layout_of

DEVIATIONS = 3.5  # by chance, the matches of 1 in 4,000 sets of new rows exceed half by so many deviations
MIN_DISTINCT = 0.999


def fingerprint_of(*parts: Inputs) -> dict[str, Any]:
    """Return the filter of all the rows of the `parts`, as data that JSON can hold."""
    hashes = np.unique(np.concatenate([*map(hashes_of, parts), *map(_coarse_hashes, parts)]))
    bits = np.zeros(8 * math.ceil(len(hashes) / math.log(2) / 8), bool)
    bits[hashes % len(bits)] = True
    return {"rows": sum(map(len, parts)), "filter": base64.b64encode(np.packbits(bits).tobytes()).decode()}


def fitted_rows(x: Inputs, fingerprint: Mapping[str, Any] | None) -> np.ndarray:
    """Like `possibly_fitted`, but it also recognises rows that were rounded, as by a text file."""
    exact = hashes_of(x)
    coarse = _coarse_hashes(x)
    # Where rounding makes different rows equal, it would also make new rows match.
    if len(np.unique(coarse)) >= MIN_DISTINCT * len(np.unique(exact)):
        marked = possibly_fitted(coarse, fingerprint)
        if marked.any():
            return marked
    return possibly_fitted(exact, fingerprint)


def _coarse_hashes(x: Inputs) -> np.ndarray:
    """Return `[N]` hashes of the rows in bfloat16, or their exact hashes unless they are a float tensor."""
    if layout_of(x) or not as_log(x).in_memory:
        return hashes_of(x)
    return np.concatenate([hashes_of(batch.bfloat16().float()) for _, batch in batches_of(x)])


def possibly_fitted(hashes: np.ndarray, fingerprint: Mapping[str, Any] | None) -> np.ndarray:
    """Return `[N]` booleans that mark the rows that the run may have been fitted on, given their hashes.

    No row is marked unless more of them match the `fingerprint` than chance explains.
    """
    marked = np.zeros(len(hashes), bool)
    if fingerprint is None:
        return marked
    if "filter" not in fingerprint:
        # Format 2 stores only the sum of the hashes, which finds the whole log at either end of the rows.
        n_fitted = fingerprint["rows"]
        for start in (0, len(hashes) - n_fitted) if n_fitted <= len(hashes) else ():
            span = slice(start, start + n_fitted)
            marked[span] |= f"{sum(hashes[span].tolist()) % 2**64:016x}" == fingerprint["checksum"]
        return marked
    bits = np.unpackbits(np.frombuffer(base64.b64decode(fingerprint["filter"]), np.uint8)).astype(bool)
    distinct, inverse = np.unique(hashes, return_inverse=True)
    matches = bits[distinct % len(bits)]
    chance = bits.mean()
    excess = matches.sum() - chance * len(distinct)
    deviation = math.sqrt(len(distinct) * chance * (1 - chance))
    return matches[inverse] if excess > DEVIATIONS * deviation else marked

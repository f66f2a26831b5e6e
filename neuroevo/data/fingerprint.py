"""Recognising the rows that a run was fitted on, without keeping them.

A run keeps a Bloom filter with one hash function, in which half of the bits are set. Every fitted row is
found in it, and so is half of all other rows. So it cannot give a row away, and it hardly says whether one
given row was in the log, but it shows at once that many of some hundred rows were.
"""

import base64
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from neuroevo.data.log import Inputs, hashes_of

DEVIATIONS = 3.5  # by chance, one log of new rows in 4,000 has so many more matches than half


def fingerprint_of(*parts: Inputs) -> dict[str, Any]:
    """Return the filter of all the rows of the `parts`, as plain data."""
    hashes = np.unique(np.concatenate([hashes_of(x) for x in parts]))
    bits = np.zeros(8 * math.ceil(len(hashes) / math.log(2) / 8), bool)
    bits[hashes % len(bits)] = True
    return {"rows": sum(map(len, parts)), "filter": base64.b64encode(np.packbits(bits).tobytes()).decode()}


def possibly_fitted(hashes: np.ndarray, fingerprint: Mapping[str, Any] | None) -> np.ndarray:
    """Return which of the rows with these `[N]` hashes to leave out: none, unless too many match."""
    none = np.zeros(len(hashes), bool)
    if fingerprint is None:
        return none
    if "filter" not in fingerprint:  # format 2 has one sum of the hashes, which finds the log at either end
        n_fitted = fingerprint["rows"]
        for start in (0, len(hashes) - n_fitted) if n_fitted <= len(hashes) else ():
            span = slice(start, start + n_fitted)
            none[span] |= f"{sum(hashes[span].tolist()) % 2**64:016x}" == fingerprint["checksum"]
        return none
    bits = np.unpackbits(np.frombuffer(base64.b64decode(fingerprint["filter"]), np.uint8)).astype(bool)
    distinct, inverse = np.unique(hashes, return_inverse=True)
    matches, chance = bits[distinct % len(bits)], bits.mean()
    excess = matches.sum() - chance * len(distinct)
    return (
        matches[inverse] if excess > DEVIATIONS * math.sqrt(len(distinct) * chance * (1 - chance)) else none
    )

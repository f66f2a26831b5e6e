"""Random generators. Each phase of a run has its own, so one seed gives one result, even after a restart."""

import zlib

import numpy as np


def generator(seed: int, phase: str, *index: int) -> np.random.Generator:
    """Return a generator that depends only on the seed, the name of a `phase`, and any `index` in it."""
    return np.random.default_rng([seed, zlib.crc32(phase.encode()), *index])

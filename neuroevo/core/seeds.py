"""One seed gives one result: each phase and epoch draws from a generator of its own."""

import zlib

import numpy as np


def generator(seed: int, phase: str, *index: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(phase.encode()), *index])

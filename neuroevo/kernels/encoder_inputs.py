"""Computing the embeddings that the encoder kernel reads."""

import math

import numpy as np

from neuroevo.kernels.encoder_vectors import fma, load, plus, spread, total_of
from neuroevo.kernels.encoder_weights import LANES
from neuroevo.nets.caching import cached


@cached
def look_up(
    ids: np.ndarray,
    type_ids: np.ndarray,
    mask: np.ndarray,
    x: np.ndarray,
    levels: np.ndarray,
    scales: np.ndarray,
    positions: np.ndarray,
    types: np.ndarray,
    by_feature: np.ndarray,
    epsilon: float,
) -> bool:
    """Write the `[N, T, W]` embeddings `x` of the real tokens. Return False if an index is out of range.

    `runtimes.encoder.lookups.Tables` describes the tables. `by_feature` holds their feature scales, and
    then the weights and the biases of a layer norm.
    """
    n_rows, n_tokens, width = x.shape
    whole = width - width % LANES
    for row in range(n_rows):
        for token in range(n_tokens):
            if not mask[row, token]:
                continue
            word = ids[row, token]
            kind = type_ids[row, token]
            if not (0 <= word < len(levels) and 0 <= kind < len(types) and token < len(positions)):
                return False
            state = x[row, token]
            scale = scales[word]
            for at in range(width):
                value = np.float32(levels[word, at]) * scale * by_feature[0, at]
                state[at] = value + positions[token, at] + types[kind, at]
            first = np.int64(state.ctypes.data) // 4
            sums = squares = spread(0)
            for at in range(first, first + whole, LANES):
                sums = plus(sums, load(at))
                squares = fma(load(at), load(at), squares)
            total = total_of(sums)
            square = total_of(squares)
            for at in range(whole, width):
                total += state[at]
                square += state[at] * state[at]
            mean = np.float32(total / width)
            factor = np.float32(1 / math.sqrt(abs(square / width - mean * mean) + epsilon))
            for at in range(width):
                state[at] = (state[at] - mean) * factor * by_feature[1, at] + by_feature[2, at]
    return True

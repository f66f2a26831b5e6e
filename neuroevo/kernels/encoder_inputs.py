"""Computing the embeddings that the encoder kernel reads."""

import math

import numpy as np

from neuroevo.kernels.encoder_steps import ADDS, multiply, quantise
from neuroevo.kernels.encoder_vectors import fma, load, minus, plus, spread, store, total_of
from neuroevo.kernels.encoder_weights import LANES, TILE_TOKENS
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


@cached
def embed_patches(images: np.ndarray, size: int, dense: np.ndarray, x: np.ndarray, work: np.ndarray) -> None:
    """Add a dense layer of each square patch of `[N, channels, H, W]` images to the last tokens of `x`.

    `dense` is from `packed_dense`, and `work` has room for two tiles of patches.
    An image that is not finite gets a NaN in its first token.
    """
    _, channels, height, width = images.shape
    across = width // size
    n_patches = height // size * across
    span = channels * size * size
    n_features = x.shape[2]
    pixels = np.int64(work.ctypes.data) // 4
    levels = pixels + TILE_TOKENS * span
    grids = levels + TILE_TOKENS * span // 4
    weights = np.int64(dense.ctypes.data) // 4
    for row in range(len(images)):
        image = np.int64(images[row].ctypes.data) // 4
        target = np.int64(x[row].ctypes.data) // 4 + (x.shape[1] - n_patches) * n_features
        zeros = spread(0)
        for first in range(0, n_patches, TILE_TOKENS):
            count = min(TILE_TOKENS, n_patches - first)
            place = pixels
            for patch in range(first, first + count):
                corner = image + (patch // across * width + patch % across) * size
                for plane in range(corner, corner + channels * height * width, height * width):
                    for column in range(0, size, LANES):
                        for line in range(size):
                            vector = load(plane + line * width + column)
                            zeros = plus(zeros, minus(vector, vector))
                            store(place + line * size + column, vector)
                    place += size * size
            quantise(pixels, span, count, span, weights, levels, grids)
            multiply(
                levels, grids, count, weights, span, n_features, target + first * n_features, n_features, ADDS
            )
        x[row, 0, 0] += total_of(zeros)

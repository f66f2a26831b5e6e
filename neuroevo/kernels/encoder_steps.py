"""The steps of an encoder layer, each for many tokens. `encoder_vectors.py` explains addresses and words.

A matrix has one token in each row. Its `stride` is the distance between rows, and its `span` is the padded
number of features. No step lets a token's result depend on the other rows of its batch.
"""

import math

import numpy as np

from neuroevo.kernels.encoder_vectors import (
    BYTE_WORDS,
    dense_tile,
    fma,
    larger,
    largest_of,
    load,
    looked_up,
    number_at,
    plus,
    put,
    smaller,
    smallest_of,
    spread,
    store,
    store_bytes,
    total_of,
)
from neuroevo.kernels.encoder_weights import LANES, N_PIECES, N_STEPS, PANEL, SMALLEST_RANGE, TILE_TOKENS
from neuroevo.nets.lanes import ROUNDER, inlined, inner

ADDS = np.True_  # numba would compile a function again for each of Python's own two values
REPLACES = np.False_


@inlined
def copy(source: int, target: int, span: int) -> None:
    for at in range(0, span, LANES):
        store(target + at, load(source + at))


@inner
def normalise(source: int, target: int, stride: int, n_tokens: int, norm: int, width: int, span: int) -> None:
    """Apply a layer norm. The padding of `source` must be zero, and that of `target` will be."""
    share = np.float32(1 / width)
    for row in range(0, n_tokens * stride, stride):
        first = second = spread(0)
        for at in range(source + row, source + row + span, PANEL):
            first = plus(first, load(at))
            second = plus(second, load(at + LANES))
        mean = total_of(plus(first, second)) * share
        first = second = spread(0)
        for at in range(source + row, source + row + span, PANEL):
            left = plus(load(at), -mean)
            right = plus(load(at + LANES), -mean)
            first = fma(left, left, first)
            second = fma(right, right, second)
        variance = (total_of(plus(first, second)) - np.float32(span - width) * mean * mean) * share
        scale = np.float32(1) / math.sqrt(abs(variance) + number_at(norm + 2 * span))
        for at in range(0, span, LANES):
            standard = fma(load(source + row + at), scale, -mean * scale)
            store(target + row + at, fma(standard, load(norm + at), load(norm + span + at)))


@inner
def activate(x: int, stride: int, n_tokens: int, span: int, table: int) -> None:
    """Apply an activation in place. `encoder_weights._parabolas` makes its table."""
    squares = load(table), load(table + LANES)
    slopes = load(table + N_PIECES), load(table + N_PIECES + LANES)
    constants = load(table + 2 * N_PIECES), load(table + 2 * N_PIECES + LANES)
    pieces_per_unit = load(table + 3 * N_PIECES)
    for row in range(x, x + n_tokens * stride, stride):
        for at in range(row, row + span, LANES):
            value = load(at)
            piece = fma(value, pieces_per_unit, N_PIECES / 2 - 0.5)
            piece = plus(smaller(larger(piece, 0), N_PIECES - 1), ROUNDER)
            slope = fma(looked_up(piece, *squares), value, looked_up(piece, *slopes))
            store(at, fma(slope, value, looked_up(piece, *constants)))


@inner
def quantise(x: int, stride: int, n_tokens: int, span: int, dense: int, levels: int, grids: int) -> None:
    """Round tokens for a dense layer, and write their `levels` and `grids` as `dense_tile` reads them."""
    for first in range(0, n_tokens, TILE_TOKENS):
        count = min(TILE_TOKENS, n_tokens - first)
        for token in range(first, first + count):
            row = x + token * stride
            low = high = spread(0)
            for at in range(0, span, PANEL):
                left = fma(load(row + at), load(dense + at), load(dense + span + at))
                right = fma(load(row + at + LANES), load(dense + at + LANES), load(dense + span + at + LANES))
                low = smaller(low, smaller(left, right))
                high = larger(high, larger(left, right))
            lowest = smallest_of(low)
            scale = (largest_of(high) - lowest + np.float32(SMALLEST_RANGE)) * np.float32(1 / N_STEPS)
            put(grids + 2 * token, scale)
            put(grids + 2 * token + 1, np.rint(lowest / scale))
        for token in range(first, first + count):
            row = x + token * stride
            inverse = np.float32(1) / number_at(grids + 2 * token)
            offset = np.float32(ROUNDER) - number_at(grids + 2 * token + 1)
            target = levels + first * span // 4 + (token - first) * BYTE_WORDS
            for at in range(0, span, LANES):
                value = fma(load(row + at), load(dense + at), load(dense + span + at))
                store_bytes(target + at * (TILE_TOKENS // 4), fma(value, inverse, offset))


@inner
def multiply(
    levels: int,
    grids: int,
    n_tokens: int,
    dense: int,
    n_inputs: int,
    n_outputs: int,
    target: int,
    stride: int,
    adds: bool,
) -> None:
    """Apply a dense layer to the result of `quantise`. If it `adds`, `target` is a residual connection.

    With few tokens, reading the weights from memory takes as long as the arithmetic. So while one panel is
    in use, each tile of tokens fetches its share of the next.
    """
    panel = dense + 2 * n_inputs
    panel_words = (3 + n_inputs // 4) * PANEL
    n_tiles = -(-n_tokens // TILE_TOKENS)
    ahead_step = -(-LANES // n_tiles)
    for output in range(target, target + n_outputs, PANEL):
        ahead = panel + panel_words
        for first in range(0, n_tokens, TILE_TOKENS):
            count = min(TILE_TOKENS, n_tokens - first)
            tile = levels + first * n_inputs // 4
            place = output + first * stride
            dense_tile(
                count, tile, grids + 2 * first, panel, n_inputs, place, stride, adds, ahead, ahead_step
            )
            ahead += ahead_step * n_inputs // 2
        panel += panel_words

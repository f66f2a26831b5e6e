"""The steps of an encoder layer, each for many tokens. `encoder_vectors.py` explains addresses and words.

A matrix has one token in each row. Its `stride` is the distance between rows, and its `span` is the padded
number of features. No step lets a token's result depend on the other rows of its batch.
"""

import math

import numpy as np

from neuroevo.kernels.encoder_vectors import (
    ATTENTION_ROWS,
    BYTE_WORDS,
    absolute,
    dense_tile,
    fma,
    larger,
    largest_of,
    load,
    looked_up,
    mixing_tile,
    number_at,
    over,
    paired,
    plus,
    power_of_two,
    put,
    score_tile,
    smaller,
    smallest_of,
    spread,
    store,
    store_bytes,
    times,
    total_of,
)
from neuroevo.kernels.encoder_weights import LANES, N_PIECES, N_STEPS, PANEL, SMALLEST_RANGE, TILE_TOKENS
from neuroevo.nets.lanes import ROUNDER, inlined, inner

LOG2_E = math.log2(math.e)
LARGEST_SUM = 0.98 * 2**31  # of a product of int16, with room for their rounding
LARGEST_INT16 = 32_000
WEIGHTS_OVER_VALUES = 8  # attention's weights get so many times more levels than its values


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


@inner
def _int16_scale(x: int, stride: int, n_tokens: int, span: int, largest_level: float) -> float:
    """Return the factor that takes the largest entry of a matrix to `largest_level`."""
    first = second = spread(SMALLEST_RANGE**0.5)
    for row in range(x, x + n_tokens * stride, stride):
        for at in range(row, row + span, PANEL):
            first = larger(first, absolute(load(at)))
            second = larger(second, absolute(load(at + LANES)))
    return largest_level / largest_of(larger(first, second))


@inlined
def _in_pairs(first: int, second: int, scale: float) -> object:
    return paired(fma(load(first), scale, ROUNDER), fma(load(second), scale, ROUNDER))


@inner
def attend(
    queries: int,
    n_queries: int,
    keys: int,
    values: int,
    n_keys: int,
    stride: int,
    span: int,
    target: int,
    work: int,
) -> None:
    """Compute one head of one row in int16. It may overwrite `ATTENTION_ROWS` further rows of `target`.

    The scores are computed with a query in each lane, so that the softmax never combines lanes.
    """
    n_chunks = span // PANEL
    n_pairs = (n_keys + 1) // 2
    key_rows = -(-n_keys // ATTENTION_ROWS) * ATTENTION_ROWS
    key_words = work
    value_words = key_words + key_rows * span // 2
    query_words = value_words + n_pairs * span
    scales = query_words + span // 2 * PANEL
    scores = scales + PANEL

    largest_level = math.sqrt(LARGEST_SUM / span)
    largest_weight = min(math.sqrt(WEIGHTS_OVER_VALUES * LARGEST_SUM / n_keys), LARGEST_INT16)
    query_scale = _int16_scale(queries, stride, n_queries, span, largest_level)
    key_scale = _int16_scale(keys, stride, n_keys, span, largest_level)
    value_scale = _int16_scale(values, stride, n_keys, span, largest_weight / WEIGHTS_OVER_VALUES)
    to_exponent = LOG2_E / (query_scale * key_scale)

    for chunk in range(n_chunks):
        for key in range(n_keys):
            at = keys + key * stride + chunk * PANEL
            store(key_words + (chunk * key_rows + key) * LANES, _in_pairs(at, at + LANES, key_scale))
        for pair in range(n_pairs):
            at = values + 2 * pair * stride + chunk * PANEL
            below = at + stride * (2 * pair + 1 < n_keys)
            place = value_words + (chunk * n_pairs + pair) * PANEL
            store(place, _in_pairs(at, below, value_scale))
            store(place + LANES, _in_pairs(at + LANES, below + LANES, value_scale))

    for first in range(0, n_queries, PANEL):
        count = min(PANEL, n_queries - first)
        for chunk in range(n_chunks):
            for query in range(count):
                at = queries + (first + query) * stride + chunk * PANEL
                store(scores + query * LANES, _in_pairs(at, at + LANES, query_scale))
            for query in range(count):
                for word in range(LANES):
                    place = query_words + (chunk * LANES + word) * PANEL + query
                    put(place, number_at(scores + query * LANES + word))
        for key in range(0, n_keys, ATTENTION_ROWS):
            score_tile(key_words + key * LANES, n_chunks, key_rows * LANES, query_words, scores + key * PANEL)
        for lane in range(0, count, LANES):
            totals = _softmax(scores + lane, n_keys, to_exponent, largest_weight)
            store(scales + lane, over(1 / value_scale, totals))
        for chunk in range(n_chunks):
            for query in range(0, count, ATTENTION_ROWS):
                place = target + (first + query) * stride + chunk * PANEL
                panel = value_words + chunk * n_pairs * PANEL
                mixing_tile(scores + query, n_pairs, panel, scales + query, place, stride)


@inlined
def _softmax(scores: int, n_keys: int, to_exponent: float, largest_weight: float) -> object:
    """Replace a column of `[keys, PANEL]` scores by `[keys / 2, PANEL]` weights in pairs. Return the sum."""
    store(scores + n_keys * PANEL, spread(-1e20))  # the partner of an odd key gets no weight
    end = scores + n_keys * PANEL
    first = second = load(scores)
    for at in range(scores, end, 2 * PANEL):
        first = larger(first, load(at))
        second = larger(second, load(at + PANEL))
    shift = fma(larger(first, second), -to_exponent, math.log2(largest_weight))
    totals = spread(0)
    place = scores
    for at in range(scores, end, 2 * PANEL):
        first = power_of_two(fma(load(at), to_exponent, shift))
        second = power_of_two(fma(load(at + PANEL), to_exponent, shift))
        totals = plus(totals, plus(first, second))
        store(place, paired(plus(first, ROUNDER), plus(second, ROUNDER)))
        place += PANEL
    return totals


@inner
def add_attention_paid(
    query: int, keys: int, n_keys: int, stride: int, span: int, importance: int, work: int
) -> None:
    """Add the attention that one query pays to each key in one head to the `[n_keys]` importance."""
    highest = np.float32(-np.inf)
    for key in range(n_keys):
        products = spread(0)
        for at in range(0, span, LANES):
            products = fma(load(query + at), load(keys + key * stride + at), products)
        score = total_of(products)
        highest = max(highest, score)
        put(work + key, score)
    store(work + n_keys, spread(-1e20))
    totals = spread(0)
    for at in range(work, work + n_keys, LANES):
        store(at, power_of_two(times(plus(load(at), -highest), LOG2_E)))
        totals = plus(totals, load(at))
    share = 1 / total_of(totals)
    for at in range(0, n_keys, LANES):
        store(importance + at, fma(load(work + at), share, load(importance + at)))

"""Merging the tokens of one row, by the rule of `compress.encoders.layers.EncoderLayer`.

See `encoder_steps.py` for the terms. A token's *slot* is the place of its group among the kept tokens.
"""

import numpy as np

from neuroevo.kernels.encoder_attention import PANEL_WORDS, bounds
from neuroevo.kernels.encoder_vectors import (
    ATTENTION_ROWS,
    fma,
    if_less,
    larger,
    largest_of,
    load,
    minus,
    number_at,
    over,
    plus,
    put,
    score_tile,
    smaller,
    spread,
    store,
    store_bytes,
    times,
)
from neuroevo.kernels.encoder_weights import LANES, LEAST_IMPORTANCE, NEVER, PANEL, SMALLEST_RANGE
from neuroevo.nets.lanes import ROUNDER, inlined, inner

N_LEVELS = 127  # so that the same bytes serve as signed and as unsigned ones
N_VECTORS = 5  # of working memory, with one word for each token


def merging_words(n_tokens: int, span: int) -> int:
    """Return how much working memory `assign_slots` needs."""
    n_rows = n_tokens + PANEL
    return n_rows * (n_rows + N_VECTORS + span // 4) + span * (1 + PANEL_WORDS)


@inner
def _products(x: int, stride: int, n_tokens: int, span: int, target: int, zeros: int, work: int) -> None:
    """Round the tokens with one step for all features, and write their `[panels, rows, PANEL]` products."""
    n_rows = -(-n_tokens // PANEL) * PANEL
    lows = work
    levels = lows + span
    transposed = levels + n_rows * span // 4
    widest = spread(SMALLEST_RANGE)
    for feature in range(0, span, LANES):
        low, high = bounds(x + feature, stride, n_tokens)
        store(lows + feature, low)
        widest = larger(widest, minus(high, low))
    inverse = N_LEVELS / largest_of(widest)
    for feature in range(0, span, LANES):
        place = levels + feature // PANEL * n_rows * PANEL_WORDS + feature % PANEL // 4
        for token in range(n_tokens):
            above = minus(load(x + token * stride + feature), load(lows + feature))
            store_bytes(place + token * PANEL_WORDS, fma(above, inverse, ROUNDER))
    for first in range(0, n_tokens, PANEL):
        for panel in range(span // PANEL):
            for token in range(PANEL):
                source = levels + (panel * n_rows + first + token) * PANEL_WORDS
                for word in range(PANEL_WORDS):
                    put(transposed + (panel * PANEL_WORDS + word) * PANEL + token, number_at(source + word))
        for token in range(0, n_tokens, ATTENTION_ROWS):
            tile = levels + token * PANEL_WORDS
            place = target + first * n_rows + token * PANEL
            score_tile(tile, span // PANEL, n_rows * PANEL_WORDS, transposed, 1, zeros, place)


@inlined
def _column(matrix: int, n_rows: int, token: int) -> int:
    """Return where a token's column begins, in a matrix that is `[panels, n_rows, PANEL]`."""
    return matrix + token // PANEL * PANEL * n_rows + token % PANEL


@inner
def _n_above(values: int, length: int, threshold: float) -> int:
    count = 0
    for at in range(values, values + length):
        count += number_at(at) > threshold
    return count


@inner
def _choose(ranks: int, n_tokens: int, n_kept: int, kept: int) -> None:
    """Write the positions of exactly `n_kept` tokens of the highest ranks, in order, even if some are NaN."""
    too_low = np.float32(-np.inf)
    threshold = np.float32(np.inf)
    for at in range(ranks, ranks + n_tokens):
        rank = number_at(at)
        if too_low < rank < threshold:
            if _n_above(ranks, n_tokens, rank) < n_kept:
                threshold = rank
            else:
                too_low = rank
    n_ties = n_kept - _n_above(ranks, n_tokens, threshold)
    count = 0
    for token in range(n_tokens):
        rank = number_at(ranks + token)
        is_tied = rank == threshold and n_ties > 0
        if count < n_kept and (rank > threshold or is_tied or n_tokens - token == n_kept - count):
            put(kept + count, token)
            n_ties -= is_tied
            count += 1


@inner
def assign_slots(
    inputs: int,
    stride: int,
    n_tokens: int,
    span: int,
    n_leading: int,
    n_kept: int,
    importance: int,
    sizes: int,
    work: int,
) -> int:
    """Return the address of each token's slot, as floats. The distances between the `inputs` decide."""
    n_rows = -(-n_tokens // PANEL) * PANEL
    slots = work
    ranks = slots + n_rows
    kept = ranks + n_rows
    squares = kept + n_rows
    lightness = squares + n_rows  # 1 divided by a token's weight
    costs = lightness + n_rows

    for at in range(0, n_rows, LANES):
        store(slots + at, spread(0))
        store(squares + at, spread(0))
        store(lightness + at, spread(1))
    _products(inputs, stride, n_tokens, span, costs, slots, costs + n_rows * n_rows)
    for token in range(n_tokens):
        put(squares + token, number_at(_column(costs, n_rows, token) + token * PANEL))
        put(lightness + token, 1 / np.sqrt(number_at(importance + token) * number_at(sizes + token)))

    for first in range(0, n_tokens, LANES):
        least = spread(NEVER)
        for other in range(n_leading, n_tokens):
            at = _column(costs, n_rows, first) + other * PANEL
            distances = fma(load(at), -2, plus(load(squares + first), number_at(squares + other)))
            cost = over(distances, plus(load(lightness + first), number_at(lightness + other)))
            store(at, cost)
            least = smaller(
                least, if_less(number_at(lightness + other), load(lightness + first), cost, NEVER)
            )
        store(ranks + first, least)
    for token in range(n_leading):
        put(ranks + token, np.inf)
    _choose(ranks, n_tokens, n_kept, kept)

    for first in range(0, n_tokens, LANES):
        least = spread(NEVER)
        best = spread(n_kept - 1)
        for slot in range(n_leading, n_kept):
            cost = load(_column(costs, n_rows, first) + int(number_at(kept + slot)) * PANEL)
            best = if_less(cost, least, slot, best)
            least = smaller(cost, least)
        store(slots + first, best)
    for slot in range(n_kept):
        put(slots + int(number_at(kept + slot)), slot)
    return slots


@inner
def merge(
    x: int,
    stride: int,
    n_tokens: int,
    span: int,
    slots: int,
    n_kept: int,
    importance: int,
    sums: int,
    target: int,
) -> None:
    """Write each group's mean, weighted by importance, to `target`. Only `target` may overlap `x`."""
    for row in range(sums, sums + n_kept * stride, stride):
        for at in range(row, row + span + LANES, LANES):  # the vector after a row holds its total weight
            store(at, spread(0))
    for token in range(n_tokens):
        row = sums + int(number_at(slots + token)) * stride
        weight = spread(number_at(importance + token))
        store(row + span, plus(load(row + span), weight))
        for at in range(0, span, LANES):
            store(row + at, fma(load(x + token * stride + at), weight, load(row + at)))
    for row in range(0, n_kept * stride, stride):
        share = over(1, larger(load(sums + row + span), LEAST_IMPORTANCE))
        for at in range(row, row + span, LANES):
            store(target + at, times(load(sums + at), share))

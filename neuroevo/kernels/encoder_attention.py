"""Attention for one head of one row, with both of its products in int8. See `encoder_steps.py` for terms.

Keys and values are rounded on a grid for each feature's own range in the row. The steps of the keys' grids
move into the queries, and their offsets cancel in the softmax.
"""

import math
from typing import Any

import numpy as np

from neuroevo.kernels.encoder_vectors import (
    ATTENTION_ROWS,
    BYTE_WORDS,
    fma,
    in_fours,
    integer_minus,
    larger,
    largest_of,
    load,
    minus,
    mixing_tile,
    number_at,
    over,
    plus,
    power_of_two,
    put,
    score_tile,
    smaller,
    spread,
    store,
    store_bytes,
    times,
    total_of,
)
from neuroevo.kernels.encoder_weights import LANES, N_STEPS, PANEL, SMALLEST_RANGE
from neuroevo.nets.lanes import ROUNDER, inlined, inner

LOG2_E = math.log2(math.e)
LOG2_STEPS = math.log2(N_STEPS)  # the key with the highest score gets the weight N_STEPS
NO_KEY = -1e30  # the score of padding
PANEL_WORDS = PANEL // 4  # the words that a panel of features takes in int8


def working_words(n_keys: int, span: int) -> int:
    """Return how much working memory `attend` and `add_attention_paid` need."""
    return (n_keys + PANEL) * (span // 2 + PANEL) + span * PANEL


@inlined
def bounds(x: int, stride: int, n_tokens: int) -> tuple[Any, Any]:
    """Return the lowest and the highest value in each lane of a column of vectors."""
    low = high = load(x + (n_tokens - 1) * stride)
    for at in range(x, x + (n_tokens - 1) * stride, 2 * stride):
        low = smaller(low, smaller(load(at), load(at + stride)))
        high = larger(high, larger(load(at), load(at + stride)))
    return low, high


@inner
def _round_keys(keys: int, stride: int, n_keys: int, span: int, target: int, n_rows: int, steps: int) -> None:
    """Write the keys as `[span / PANEL, n_rows, PANEL]` unsigned bytes, and their `[span]` steps."""
    for feature in range(0, span, LANES):
        low, high = bounds(keys + feature, stride, n_keys)
        step = fma(minus(high, low), 1 / N_STEPS, SMALLEST_RANGE)
        store(steps + feature, step)
        inverse = over(1, step)
        place = target + feature // PANEL * n_rows * PANEL_WORDS + feature % PANEL // 4
        for key in range(n_keys):
            above = minus(load(keys + feature + key * stride), low)
            store_bytes(place + key * PANEL_WORDS, fma(above, inverse, ROUNDER))


@inner
def _round_values(values: int, stride: int, n_keys: int, span: int, target: int, grids: int) -> None:
    """Write the values as `[span / PANEL, n_keys / 4, PANEL, 4]` bytes, and a grid for each panel."""
    n_fours = (n_keys + 3) // 4
    for feature in range(0, span, LANES):
        first = values + feature
        last = first + (n_keys - 1) * stride
        low, high = bounds(first, stride, n_keys)
        step = fma(minus(high, low), 1 / N_STEPS, SMALLEST_RANGE)
        grid = grids + feature // PANEL * 2 * PANEL + feature % PANEL
        store(grid, step)
        store(grid + PANEL, fma(step, N_STEPS // 2, low))
        inverse = over(1, step)
        offset = spread(ROUNDER - N_STEPS // 2)
        place = target + feature // PANEL * n_fours * PANEL + feature % PANEL
        for four in range(n_fours):
            at = first + 4 * four * stride
            a = fma(minus(load(at), low), inverse, offset)
            b = fma(minus(load(min(at + stride, last)), low), inverse, offset)
            c = fma(minus(load(min(at + 2 * stride, last)), low), inverse, offset)
            d = fma(minus(load(min(at + 3 * stride, last)), low), inverse, offset)
            store(place + four * PANEL, in_fours(a, b, c, d))


@inner
def _round_queries(
    queries: int, stride: int, count: int, span: int, steps: int, target: int, work: int
) -> float:
    """Write up to `PANEL` queries, times the keys' steps, as `[span / 4, PANEL, 4]`. Return their step."""
    largest = spread(SMALLEST_RANGE)
    for feature in range(0, span, LANES):
        low, high = bounds(queries + feature, stride, count)
        largest = larger(largest, times(larger(high, minus(0, low)), load(steps + feature)))
    step = largest_of(largest) / (N_STEPS // 2)
    for feature in range(0, span, LANES):
        factors = times(load(steps + feature), 1 / step)
        for query in range(count):
            store_bytes(
                work + query * BYTE_WORDS, fma(load(queries + query * stride + feature), factors, ROUNDER)
            )
        for query in range(count):
            for word in range(BYTE_WORDS):
                put(
                    target + (feature // 4 + word) * PANEL + query,
                    number_at(work + query * BYTE_WORDS + word),
                )
    return step


@inlined
def _softmax(scores: int, n_keys: int) -> Any:
    """Replace a column of `[keys, PANEL]` scores by `[keys / 4, PANEL, 4]` weights. Return their sum.

    Many small weights would all round to zero. So their running total is rounded instead, and a key gets the
    amount by which that grows.
    """
    end = scores + n_keys * PANEL
    for at in range(end, end + 3 * PANEL, PANEL):
        store(at, spread(NO_KEY))
    highest = load(scores)
    for at in range(scores, end, 4 * PANEL):
        pair = larger(load(at), load(at + PANEL))
        highest = larger(highest, larger(pair, larger(load(at + 2 * PANEL), load(at + 3 * PANEL))))
    shift = minus(LOG2_STEPS, highest)
    total = spread(0)
    before = spread(ROUNDER)
    place = scores
    for at in range(scores, end, 4 * PANEL):
        first = plus(total, power_of_two(plus(load(at), shift)))
        second = plus(first, power_of_two(plus(load(at + PANEL), shift)))
        third = plus(second, power_of_two(plus(load(at + 2 * PANEL), shift)))
        total = plus(third, power_of_two(plus(load(at + 3 * PANEL), shift)))
        a = plus(first, ROUNDER)
        b = plus(second, ROUNDER)
        c = plus(third, ROUNDER)
        d = plus(total, ROUNDER)
        store(
            place,
            in_fours(integer_minus(a, before), integer_minus(b, a), integer_minus(c, b), integer_minus(d, c)),
        )
        before = d
        place += PANEL
    return minus(before, ROUNDER)


@inner
def attend(
    queries: int,
    n_queries: int,
    keys: int,
    values: int,
    log_sizes: int,
    n_keys: int,
    stride: int,
    span: int,
    target: int,
    work: int,
) -> None:
    """Compute one head of one row. It may overwrite `ATTENTION_ROWS` further rows of `target`.

    The scores are computed with a query in each lane, so that the softmax never combines lanes. They are
    logarithms to base 2, like the `log_sizes` of the keys that are added to them.
    """
    n_panels = span // PANEL
    n_fours = (n_keys + 3) // 4
    key_rows = -(-n_keys // ATTENTION_ROWS) * ATTENTION_ROWS
    key_steps = work
    value_grids = key_steps + span
    key_bytes = value_grids + 2 * span
    value_bytes = key_bytes + key_rows * span // 4
    query_bytes = value_bytes + n_fours * span
    shares = query_bytes + span * PANEL_WORDS
    scores = shares + PANEL

    _round_keys(keys, stride, n_keys, span, key_bytes, key_rows, key_steps)
    _round_values(values, stride, n_keys, span, value_bytes, value_grids)
    for first in range(0, n_queries, PANEL):
        count = min(PANEL, n_queries - first)
        step = _round_queries(queries + first * stride, stride, count, span, key_steps, query_bytes, scores)
        for key in range(0, n_keys, ATTENTION_ROWS):
            tile = key_bytes + key * PANEL_WORDS
            score_tile(
                tile,
                n_panels,
                key_rows * PANEL_WORDS,
                query_bytes,
                step * LOG2_E,
                log_sizes + key,
                scores + key * PANEL,
            )
        for lane in range(0, count, LANES):
            store(shares + lane, over(1, _softmax(scores + lane, n_keys)))
        for panel in range(n_panels):
            levels = value_bytes + panel * n_fours * PANEL
            grid = value_grids + 2 * panel * PANEL
            for query in range(0, count, ATTENTION_ROWS):
                place = target + (first + query) * stride + panel * PANEL
                mixing_tile(scores + query, shares + query, n_fours, levels, grid, place, stride)


@inner
def add_attention_paid(
    query: int, keys: int, log_sizes: int, n_keys: int, stride: int, span: int, importance: int, work: int
) -> None:
    """Add the attention that one query pays to each key in one head to the `[n_keys]` importance."""
    highest = np.float32(-np.inf)
    for key in range(n_keys):
        products = spread(0)
        for at in range(0, span, LANES):
            products = fma(load(query + at), load(keys + key * stride + at), products)
        score = total_of(products) * np.float32(LOG2_E) + number_at(log_sizes + key)
        highest = max(highest, score)
        put(work + key, score)
    store(work + n_keys, spread(NO_KEY))
    totals = spread(0)
    for at in range(work, work + n_keys, LANES):
        store(at, power_of_two(minus(load(at), highest)))
        totals = plus(totals, load(at))
    share = 1 / total_of(totals)
    for at in range(0, n_keys, LANES):
        store(importance + at, fma(load(work + at), share, load(importance + at)))

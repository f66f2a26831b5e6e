"""Running a stack of transformer encoder layers in int8, on processors with AVX-512 VNNI.

The real tokens of a few rows lie one after another with no padding, and go through all the layers together.
`encoder_weights.py` prepares the layers, and `encoder_steps.py` has their steps.
"""

from typing import Any

import numpy as np

from neuroevo.kernels import encoder_weights
from neuroevo.kernels.encoder_attention import add_attention_paid, attend
from neuroevo.kernels.encoder_merging import assign_slots, merge
from neuroevo.kernels.encoder_steps import (
    ADDS,
    REPLACES,
    activate,
    copy,
    multiply,
    normalise,
    quantise,
)
from neuroevo.kernels.encoder_vectors import (
    fma,
    load,
    number_at,
    put,
    spread,
    store,
    total_of,
)
from neuroevo.kernels.encoder_weights import KEEP_STEPS, LANES, LEAST_IMPORTANCE, PANEL, TILE_TOKENS
from neuroevo.nets.caching import cached
from neuroevo.nets.lanes import inlined, inner

GROUP_TOKENS = 96  # rows join a group until it has so many tokens
BLOCK_TOKENS = 4 * TILE_TOKENS  # in one pass through a feed-forward network, so that it stays in the cache

# The addresses of the working matrices, and their strides.
BUFFERS = (
    "x",
    "normed",
    "heads",
    "mixed",
    "neurons",
    "levels",
    "grids",
    "sizes",
    "log_sizes",
    "new_sizes",
    "importance",
    "work",
)
PLACES = np.dtype([(name, np.int64) for name in (*BUFFERS, "stride", "head_stride", "neuron_stride")])


_n_kept = inlined(encoder_weights.n_kept)


@inlined
def n_kept(layer: Any, n_tokens: int) -> int:
    """Return how many of a row's tokens leave the layer."""
    return _n_kept(n_tokens, layer.n_leading, layer.keep_steps)


@inner
def _round_input(layer: Any, at: Any, x: int, n_tokens: int, norm: int, dense: int) -> None:
    """Quantise the input of a sublayer, a tile at a time so that it stays in the cache."""
    for first in range(0, n_tokens, TILE_TOKENS):
        count = min(TILE_TOKENS, n_tokens - first)
        tile = x + first * at.stride
        if layer.pre_norm:
            normalise(tile, at.normed, at.stride, count, norm, layer.width, layer.span)
            tile = at.normed
        levels = at.levels + first * layer.span // 4
        quantise(tile, at.stride, count, layer.span, dense, levels, at.grids + 2 * first)


@inner
def _keep_leading(layer: Any, at: Any, lengths: np.ndarray) -> None:
    """Move the leading tokens of each row to the front of `at.x`, and write their `new_sizes`."""
    start = 0
    for row in range(len(lengths)):
        for token in range(layer.n_leading):
            place = row * layer.n_leading + token
            copy(at.x + (start + token) * at.stride, at.x + place * at.stride, layer.span)
            put(at.new_sizes + place, 1)
        start += lengths[row]


@inner
def _merge_tokens(layer: Any, at: Any, lengths: np.ndarray) -> None:
    """Merge the tokens of each row at the front of `at.x`, and write their `new_sizes`. It needs the keys."""
    inner_span = layer.n_heads * layer.head_span
    firsts = at.normed + TILE_TOKENS * at.stride
    start = np.int64(0)
    for row in range(len(lengths)):
        copy(at.x + start * at.stride, firsts + row * at.stride, layer.span)
        start += lengths[row]
    _round_input(layer, at, firsts, len(lengths), layer.attention_norm, layer.query)
    multiply(
        at.levels,
        at.grids,
        len(lengths),
        layer.query,
        layer.span,
        inner_span,
        at.heads,
        at.head_stride,
        REPLACES,
    )

    start = new_start = np.int64(0)
    for row, length in enumerate(lengths):
        _fill(at.importance, length + LANES, LEAST_IMPORTANCE)
        for head in range(0, inner_span, layer.head_span):
            query = at.heads + row * at.head_stride + head
            keys = at.heads + start * at.head_stride + inner_span + head
            log_sizes = at.log_sizes + start
            add_attention_paid(
                query, keys, log_sizes, length, at.head_stride, layer.head_span, at.importance, at.work
            )
        x = inputs = at.x + start * at.stride
        if layer.pre_norm:
            inputs = at.normed
            normalise(x, inputs, at.stride, length, layer.attention_norm, layer.width, layer.span)
        count = n_kept(layer, length)
        sizes = at.sizes + start
        slots = assign_slots(
            inputs, at.stride, length, layer.span, layer.n_leading, count, at.importance, sizes, at.work
        )
        merge(
            x,
            at.stride,
            length,
            layer.span,
            slots,
            count,
            at.importance,
            at.normed,
            at.x + new_start * at.stride,
        )
        _fill(at.new_sizes + new_start, count, 0.0)
        for token in range(length):
            place = at.new_sizes + new_start + int(number_at(slots + token))
            put(place, number_at(place) + number_at(sizes + token))
        start += length
        new_start += count


@inner
def _attention(layer: Any, at: Any, lengths: np.ndarray, n_tokens: int) -> int:
    """Add the result of attention to the kept tokens. Update `lengths`, and return their new sum."""
    inner_span = layer.n_heads * layer.head_span
    keys = at.heads + inner_span
    if layer.n_heads:
        _round_input(layer, at, at.x, n_tokens, layer.attention_norm, layer.key_value)
        multiply(
            at.levels,
            at.grids,
            n_tokens,
            layer.key_value,
            layer.span,
            2 * inner_span,
            keys,
            at.head_stride,
            REPLACES,
        )
    if layer.keep_steps < KEEP_STEPS:
        if layer.keep_steps:
            _merge_tokens(layer, at, lengths)
        else:
            _keep_leading(layer, at, lengths)
        n_tokens = np.int64(0)  # type: ignore[assignment]
        for length in lengths:
            n_tokens += n_kept(layer, length)
        _round_input(layer, at, at.x, n_tokens, layer.attention_norm, layer.query)
    multiply(
        at.levels, at.grids, n_tokens, layer.query, layer.span, inner_span, at.heads, at.head_stride, REPLACES
    )
    first_key = first_query = 0
    for row, n_keys in enumerate(lengths):
        n_queries = lengths[row] = n_kept(layer, n_keys)
        for head in range(0, inner_span, layer.head_span):
            query = first_query * at.head_stride + head
            key = keys + first_key * at.head_stride + head
            attend(
                at.heads + query,
                n_queries,
                key,
                key + inner_span,
                at.log_sizes + first_key,
                n_keys,
                at.head_stride,
                layer.head_span,
                at.mixed + query,
                at.work,
            )
        first_key += n_keys
        first_query += n_queries
    for token in range(n_tokens if layer.keep_steps < KEEP_STEPS else 0):
        put(at.sizes + token, number_at(at.new_sizes + token))
        put(at.log_sizes + token, np.log2(number_at(at.new_sizes + token)))
    quantise(at.mixed, at.head_stride, n_tokens, inner_span, layer.output, at.levels, at.grids)
    multiply(at.levels, at.grids, n_tokens, layer.output, inner_span, layer.span, at.x, at.stride, ADDS)
    return n_tokens


@inner
def _feed_forward(layer: Any, at: Any, x: int, n_tokens: int) -> None:
    """Run all that follows attention, on up to `BLOCK_TOKENS` tokens."""
    span = layer.span
    n_neurons = layer.n_neurons
    if not layer.pre_norm:
        normalise(x, x, at.stride, n_tokens, layer.attention_norm, layer.width, span)
    if n_neurons:
        _round_input(layer, at, x, n_tokens, layer.feed_forward_norm, layer.up)
        multiply(
            at.levels, at.grids, n_tokens, layer.up, span, n_neurons, at.neurons, at.neuron_stride, REPLACES
        )
    activate(at.neurons, at.neuron_stride, n_tokens, n_neurons, layer.activation)
    quantise(at.neurons, at.neuron_stride, n_tokens, n_neurons, layer.down, at.levels, at.grids)
    multiply(at.levels, at.grids, n_tokens, layer.down, n_neurons, span, x, at.stride, ADDS)
    if not layer.pre_norm:
        normalise(x, x, at.stride, n_tokens, layer.feed_forward_norm, layer.width, span)


@inner
def _move(source: int, target: int, width: int) -> bool:
    """Copy the features of a token, and return whether all are finite."""
    zeros = spread(0)
    whole = width - width % LANES
    for at in range(0, whole, LANES):
        zeros = fma(load(source + at), 0, zeros)
        store(target + at, load(source + at))
    zero = total_of(zeros)
    for at in range(whole, width):
        zero += np.float32(0) * number_at(source + at)
        put(target + at, number_at(source + at))
    return zero == 0


@inner
def _take_row(layer: Any, at: Any, source: int, mask: np.ndarray, target: int) -> int:
    """Copy a row's real tokens to `target`, and return their number. That is 0 if the row is refused."""
    length = 0
    for token in range(len(mask)):
        if mask[token, 0]:
            place = target + length * at.stride
            store(place + layer.span - PANEL, spread(0))
            store(place + layer.span - LANES, spread(0))
            if not _move(source + token * layer.width, place, layer.width):
                return 0
            length += 1
        elif token < layer.n_leading:
            return 0
    return length if length >= layer.n_leading else 0


@inner
def _fill(target: int, count: int, value: float) -> None:
    for at in range(target, target + count):
        put(at, value)


@cached
def run(
    layers: np.ndarray,
    places: np.ndarray,
    x: np.ndarray,
    mask: np.ndarray,
    y: np.ndarray,
    kept: np.ndarray,
    lengths: np.ndarray,
) -> int:
    """Run the layers, and return how many rows were refused. `encoder_stack.Stack` checks the arguments.

    Args:
        layers: the `records` of `PackedLayers`.
        places: those of a `Workspace` for these layers, and for `T` tokens.
        x, mask: the `[N, T, W]` states, and the `[N, T, 1]` mask of the real tokens.
        y: receives the `[N, K, W]` kept tokens. Its padding becomes 0, and a refused row becomes NaN.
        kept: `[N, K, 1]` times False. It receives their mask.
        lengths: `[N]` integers of working memory.
    """
    at = places[0]
    n_rows, n_columns, width = x.shape
    source = np.int64(x.ctypes.data) // 4
    target = np.int64(y.ctypes.data) // 4
    row_words = y.shape[1] * width
    n_refused = 0
    row = 0
    while row < n_rows:
        first = row
        n_tokens = np.int64(0)
        while row < n_rows and n_tokens < GROUP_TOKENS:
            place = at.x + n_tokens * at.stride
            lengths[row] = _take_row(layers[0], at, source + row * n_columns * width, mask[row], place)
            if not lengths[row]:
                break
            n_tokens += lengths[row]
            row += 1
        if row == first:
            _fill(target + row * row_words, row_words, np.nan)
            n_refused += 1
            row += 1
            continue
        _fill(at.sizes, n_tokens, 1.0)
        _fill(at.log_sizes, n_tokens, 0.0)
        for layer in layers:
            n_tokens = _attention(layer, at, lengths[first:row], n_tokens)
            for start in range(0, n_tokens, BLOCK_TOKENS):
                _feed_forward(layer, at, at.x + start * at.stride, min(BLOCK_TOKENS, n_tokens - start))
        place = at.x
        for member in range(first, row):
            length = lengths[member]
            for token in range(length):
                _move(place + token * at.stride, target + member * row_words + token * width, width)
                kept[member, token, 0] = True
            _fill(target + member * row_words + length * width, row_words - length * width, 0.0)
            place += length * at.stride
    return n_refused

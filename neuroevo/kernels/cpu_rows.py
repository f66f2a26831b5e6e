"""The CPU's work on one row around a stage: the range check, pooling, and the decision to answer."""

from typing import Any

import numpy as np

from neuroevo.kernels import results as fields
from neuroevo.kernels.program import Rule
from neuroevo.kernels.results import Columns
from neuroevo.nets.lanes import TILE, count_outside, inlined, inner, load, pointer, spread, total_of, zeros


@inlined
def columns_of(routing: Any, results: np.ndarray) -> Columns:
    """Return a pointer to each field of the results buffer."""
    address = np.int64(results.ctypes.data)
    scores = 4 * max(routing.n_classes, 1)
    n = len(results) // -(-(fields.FATE + 1 + scores) // 8)  # see `row_words`
    return Columns(
        pointer(address + n * fields.LABEL, np.int64),
        pointer(address + n * fields.STAGE, np.int64),
        pointer(address + n * fields.MACS, np.int64),
        pointer(address + n * fields.MARGIN, np.float32),
        pointer(address + n * fields.VALUE, np.float32),
        pointer(address + n * fields.SCORES, np.float32),
        pointer(address + n * (fields.ANSWERED + scores), np.uint8),
        pointer(address + n * (fields.FATE + scores), np.uint8),
    )


@inlined
def admit(routing: Any, out: Columns, row: int, x: Any) -> int:
    """Initialise a row's results, check the range of its values `x`, and return its fate.

    A row with a value that is not finite is settled at once, without an answer.
    """
    out.label[row] = -1
    out.stage[row] = routing.last
    out.answered[row] = out.macs[row] = 0
    out.margin[row] = out.value[row] = np.nan
    fate = fields.DEFERRED if _inside(routing, x) else fields.OUTSIDE
    if fate == fields.OUTSIDE or not routing.n_stages:
        for column in range(max(routing.n_classes, 1)):
            out.scores[row * max(routing.n_classes, 1) + column] = np.nan
    if fate == fields.OUTSIDE:
        for place in range(routing.n_values):
            fate = fate if np.isfinite(x[place]) else fields.SETTLED
    out.fate[row] = fate
    return fate


@inlined
def _inside(routing: Any, x: Any) -> bool:
    """Return whether every value of the row is within the bounds."""
    size = routing.n_values
    like = zeros(TILE)
    per_value = routing.n_bounds > 1
    low = spread(routing.low[0], like)
    high = spread(routing.high[0], like)
    n_outside = like
    whole = size - size % TILE
    for tile in range(whole // TILE):
        if per_value:
            low, high = load(routing.low, TILE * tile, like), load(routing.high, TILE * tile, like)
        n_outside = count_outside(n_outside, load(x, TILE * tile, like), low, high)
    inside = total_of(n_outside) == 0
    for place in range(whole, size):
        inside &= (routing.low[place * per_value] <= x[place]) & (x[place] <= routing.high[place * per_value])
    return inside


@inner
def pool(routing: Any, x: Any, pooled: Any, line: Any) -> None:
    """Write the adaptive pooling of the image `x` to `pooled`.

    The rows of a window are first combined into the scratch array `line`, because that loop vectorises.
    """
    height, width, rows, columns = routing.height, routing.width, routing.pooled_height, routing.pooled_width
    for cells in range(routing.n_values // (height * width) * rows):
        above = cells // rows * height
        row = cells % rows
        top = above + row * height // rows
        bottom = above - (-(row + 1) * height // rows)
        for place in range(width):
            line[place] = x[top * width + place]
        for start in range((top + 1) * width, bottom * width, width):
            for place in range(width):
                line[place] = _joined(routing, line[place], x[start + place])
        for column in range(columns):
            first = column * width // columns
            end = -(-(column + 1) * width // columns)
            total = line[first]
            for place in range(first + 1, end):
                total = _joined(routing, total, line[place])
            area = 1 if routing.pools_by_max else (bottom - top) * (end - first)
            pooled[cells * columns + column] = total / np.float32(area)


@inlined
def _joined(routing: Any, a: float, b: float) -> float:
    return (a if a > b else b) if routing.pools_by_max else a + b


@inner
def _other_margin(routing: Any, out: Columns, row: int, extra: Any) -> Any:
    """Return a row's margin under any rule but `TOP_TWO`. `extra` is the output after the scores."""
    if routing.rule == Rule.GIVEN:
        return np.float32(extra)
    if routing.rule == Rule.PREDICTED_ERROR:
        return np.float32(1 if extra == -np.inf else np.exp(-extra))
    nearest = np.float32(np.inf)
    for column in range(routing.n_classes):
        nearest = min(nearest, abs(out.scores[row * routing.n_classes + column]))
    return nearest


@inlined
def settle(routing: Any, out: Columns, number: int, row: int, dont_know: Any) -> bool:
    """Decide whether model `number` answers a row, from the scores that it has written, and record that.

    `dont_know` is the model's "don't know" output, or minus infinity if it has none.
    """
    width = max(routing.n_classes, 1)
    label = 0
    total = np.float32(0)
    best = runner_up = np.float32(-np.inf)
    for column in range(width):
        score = out.scores[row * width + column]
        total += score - score  # stays 0 while all scores are finite, and is NaN otherwise
        lesser = score if score < best else best
        label = column if score > best else label
        runner_up = lesser if lesser > runner_up else runner_up
        best = score if score > best else best
    runner_up = runner_up if dont_know <= runner_up else dont_know
    margin = best - runner_up if routing.n_classes else np.float32(np.nan)
    if routing.rule != Rule.TOP_TWO:
        margin = _other_margin(routing, out, row, dont_know) + total
    if total:
        for column in range(width):
            margin = np.float32(np.nan) if np.isnan(out.scores[row * width + column]) else margin
    out.margin[row] = margin
    out.macs[row] += routing.macs[number]
    sure: Any
    if number == routing.last or not routing.n_classes:
        sure = not total
    else:
        sure = routing.threshold[number] <= margin < np.inf
        if routing.min_margin[number]:
            sure &= 1 / (1 + np.exp(-best)) - 1 / (1 + np.exp(-runner_up)) >= routing.min_margin[number]
    if sure:
        out.stage[row] = number
        out.answered[row] = 1
        out.fate[row] = fields.SETTLED
        if routing.n_classes:
            out.label[row] = label
        else:
            out.value[row] = best
    return sure

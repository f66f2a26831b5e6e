"""What the CPU does with one row, before and after a stage: the guard, pooling, and the stage's verdict."""

from typing import Any

import numpy as np

from neuroevo.kernels import results as fields
from neuroevo.kernels.results import Columns
from neuroevo.nets.lanes import TILE, count_outside, inlined, inner, load, pointer, spread, total_of, zeros


@inlined
def columns_of(routing: Any, results: np.ndarray) -> Columns:
    address, scores = np.int64(results.ctypes.data), 4 * max(routing.n_classes, 1)
    n = len(results) // (fields.FATE + 1 + scores)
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
def admit(routing: Any, found: Columns, row: int, x: Any) -> int:
    """Begin a row's results, and give its fate. One that is not finite is settled, without an answer."""
    found.label[row], found.stage[row], found.answered[row], found.macs[row] = -1, routing.last, 0, 0
    found.margin[row] = found.value[row] = np.nan
    fate = fields.DEFERRED if _inside(routing, x) else fields.OUTSIDE
    if fate == fields.OUTSIDE or not routing.n_stages:
        for column in range(max(routing.n_classes, 1)):
            found.scores[row * max(routing.n_classes, 1) + column] = np.nan
    if fate == fields.OUTSIDE:
        for place in range(routing.n_values):
            fate = fate if np.isfinite(x[place]) else fields.SETTLED
    found.fate[row] = fate
    return fate


@inlined
def _inside(routing: Any, x: Any) -> bool:
    size, like, each = routing.n_values, zeros(TILE), routing.n_bounds > 1
    low, high, strays = spread(routing.low[0], like), spread(routing.high[0], like), like
    whole = size - size % TILE
    for tile in range(whole // TILE):
        if each:
            low, high = load(routing.low, TILE * tile, like), load(routing.high, TILE * tile, like)
        strays = count_outside(strays, load(x, TILE * tile, like), low, high)
    inside = total_of(strays) == 0
    for place in range(whole, size):
        inside &= (routing.low[place * each] <= x[place]) & (x[place] <= routing.high[place * each])
    return inside


@inner
def pool(routing: Any, x: Any, pooled: Any, line: Any) -> None:
    """The windows of adaptive pooling. A window's rows are joined first, into `line`, which vectorises."""
    height, width, rows, columns = routing.height, routing.width, routing.pooled_height, routing.pooled_width
    for cells in range(routing.n_values // (height * width) * rows):
        above, row = cells // rows * height, cells % rows
        top, bottom = above + row * height // rows, above - (-(row + 1) * height // rows)
        for place in range(width):
            line[place] = x[top * width + place]
        for start in range((top + 1) * width, bottom * width, width):
            for place in range(width):
                line[place] = _joined(routing, line[place], x[start + place])
        for column in range(columns):
            first, end = column * width // columns, -(-(column + 1) * width // columns)
            total = line[first]
            for place in range(first + 1, end):
                total = _joined(routing, total, line[place])
            area = 1 if routing.pools_by_max else (bottom - top) * (end - first)
            pooled[cells * columns + column] = total / np.float32(area)


@inlined
def _joined(routing: Any, a: float, b: float) -> float:
    return (a if a > b else b) if routing.pools_by_max else a + b


@inlined
def settle(routing: Any, found: Columns, number: int, row: int, unknown: Any) -> bool:
    """Whether the model that has just written a row's scores answers it. `unknown` is its "don't know"."""
    width, label, total = max(routing.n_classes, 1), 0, np.float32(0)
    best = rival = np.float32(-np.inf)
    for column in range(width):
        score = found.scores[row * width + column]
        total += score - score  # NaN, unless all are finite
        lesser, label = score if score < best else best, column if score > best else label
        rival, best = lesser if lesser > rival else rival, score if score > best else best
    rival = rival if unknown <= rival else unknown
    lead = best - rival if routing.n_classes else np.float32(np.nan)
    if total:
        for column in range(width):
            lead = np.float32(np.nan) if np.isnan(found.scores[row * width + column]) else lead
    found.margin[row] = lead
    found.macs[row] += routing.macs[number]
    sure: Any
    if number == routing.last or not routing.n_classes:
        sure = not total
    else:
        sure = routing.threshold[number] <= lead < np.inf
        if routing.min_margin[number]:
            sure &= 1 / (1 + np.exp(-best)) - 1 / (1 + np.exp(-rival)) >= routing.min_margin[number]
    if sure:
        found.stage[row], found.answered[row], found.fate[row] = number, 1, fields.SETTLED
        if routing.n_classes:
            found.label[row] = label
        else:
            found.value[row] = best
    return sure

"""What a card does with one row, before and after a stage: the guard, pooling, and the stage's verdict."""

import triton  # type: ignore
import triton.language as tl  # type: ignore
from triton.language.extra import libdevice  # type: ignore

from neuroevo.kernels import results
from neuroevo.kernels.program import Routing
from neuroevo.kernels.results import Columns

SETTLED, DEFERRED, OUTSIDE = map(tl.constexpr, (results.SETTLED, results.DEFERRED, results.OUTSIDE))
INF = tl.constexpr(float("inf"))  # NaN cannot be such a constant: Triton checks that each still equals itself


@triton.jit
def finite(values: tl.tensor) -> tl.tensor:
    """By the exponent's bits. On Hopper cards, `abs(values) < INF` has come out true for NaN."""
    return (values.to(tl.int32, bitcast=True) & 0x7F800000) != 0x7F800000


@triton.jit
def admit(routing: Routing, x: tl.tensor, span: tl.constexpr, bounds_each: tl.constexpr) -> tl.tensor:
    """A row's fate. One that is not finite is settled, without an answer."""
    worst, start = tl.zeros((span,), tl.int32), 0
    while start < routing.n_values:
        places = start + tl.arange(0, span)
        real = places < routing.n_values
        values = tl.load(x + places, real, 0)
        if bounds_each:
            low, high = tl.load(routing.low + places, real, 0), tl.load(routing.high + places, real, 0)
        else:
            low, high = tl.load(routing.low), tl.load(routing.high)
        inside = ((low <= values) & (values <= high)) | ~real
        worst = tl.maximum(worst, tl.where(inside, 0, tl.where(finite(values), 1, 2)))
        start += span
    fault = tl.max(worst)
    return tl.where(fault == 0, DEFERRED, tl.where(fault == 1, OUTSIDE, SETTLED))


@triton.jit
def pooled(routing: Routing, x: tl.tensor, cells: tl.tensor) -> tl.tensor:
    """These cells of adaptive pooling. A cell that no net reads is never computed."""
    height, width, rows, columns = routing.height, routing.width, routing.pooled_height, routing.pooled_width
    channel, row, column = cells // (rows * columns), cells // columns % rows, cells % columns
    top, left = row * height // rows, column * width // columns
    tall, wide = tl.cdiv((row + 1) * height, rows) - top, tl.cdiv((column + 1) * width, columns) - left
    corner, tallest, widest = (channel * height + top) * width + left, tl.max(tall), tl.max(wide)
    by_max = routing.pools_by_max != 0
    nothing = tl.where(by_max, -INF, 0.0)
    total, down = tl.zeros(cells.shape, tl.float32) + nothing, 0
    while down < tallest:
        across = 0
        while across < widest:
            value = tl.load(x + (corner + down * width + across), (down < tall) & (across < wide), nothing)
            total = tl.where(by_max, tl.maximum(total, value), total + value)
            across += 1
        down += 1
    return tl.where(by_max, total, total / (tall * wide))


@triton.jit
def verdict(routing: Routing, number: tl.tensor, outputs: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """Whether a model answers a row, its label, and its margin.

    `outputs` holds the scores, then any "don't know", and then minus infinity.
    """
    is_score = columns < tl.maximum(routing.n_classes, 1)
    best = tl.max(tl.where(is_score, outputs, -INF))
    label = tl.min(tl.where(outputs == best, columns, columns.shape[0]))
    rival = tl.max(tl.where(columns == label, -INF, outputs))
    has_nan = tl.max((outputs != outputs).to(tl.int32)) != 0  # a maximum passes over NaN
    margin = tl.where(has_nan | (routing.n_classes == 0), float("nan"), best - rival)
    if (number == routing.last) | (routing.n_classes == 0):
        sure = tl.min(finite(tl.where(is_score, outputs, 0.0)).to(tl.int32)) != 0
    else:
        sure = (tl.load(routing.threshold + number) <= margin.to(tl.float64)) & finite(margin)
        least = tl.load(routing.min_margin + number)
        if least != 0:
            sure &= 1 / (1 + libdevice.exp(-best)) - 1 / (1 + libdevice.exp(-rival)) >= least
    return sure, label, margin


@triton.jit
def write(
    routing: Routing,
    found: Columns,
    row: tl.tensor,
    number: tl.tensor,
    judged: tl.tuple,
    outputs: tl.tensor,
    columns: tl.tensor,
    macs: tl.tensor,
) -> None:
    """A row's results but for its fate, from the last model to see it and that model's `verdict`."""
    sure, label, margin = judged
    n_scores, regresses = tl.maximum(routing.n_classes, 1), routing.n_classes == 0
    tl.store(found.label + row, tl.where(sure & ~regresses, label, -1))
    tl.store(found.stage + row, tl.where(sure, number, routing.last))
    tl.store(found.macs + row, macs)
    tl.store(found.margin + row, margin)
    tl.store(found.value + row + columns, tl.where(sure & regresses, outputs, float("nan")), columns == 0)
    tl.store(found.scores + row * n_scores + columns, outputs, columns < n_scores)
    tl.store(found.answered + row, sure.to(tl.uint8))

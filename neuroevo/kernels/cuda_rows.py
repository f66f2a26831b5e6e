"""A GPU's work on one row before and after a stage: the range check, pooling, and the decision to answer."""

import triton  # type: ignore
import triton.language as tl  # type: ignore
from triton.language.extra import libdevice  # type: ignore

from neuroevo.kernels import results
from neuroevo.kernels.program import Routing
from neuroevo.kernels.results import Columns

SETTLED, DEFERRED, OUTSIDE = map(tl.constexpr, (results.SETTLED, results.DEFERRED, results.OUTSIDE))
INF = tl.constexpr(float("inf"))  # NaN cannot be a constant, because Triton compares each with itself


@triton.jit
def finite(values: tl.tensor) -> tl.tensor:
    """Test the exponent's bits, because on Hopper GPUs `abs(values) < INF` can be true for NaN."""
    return (values.to(tl.int32, bitcast=True) & 0x7F800000) != 0x7F800000


@triton.jit
def admit(routing: Routing, x: tl.tensor, span: tl.constexpr, bounds_each: tl.constexpr) -> tl.tensor:
    """Check the range of a row's values, and return its fate. A row that is not finite gets no answer."""
    worst = tl.zeros((span,), tl.int32)
    start = 0
    while start < routing.n_values:
        places = start + tl.arange(0, span)
        mask = places < routing.n_values
        values = tl.load(x + places, mask, 0)
        if bounds_each:
            low, high = tl.load(routing.low + places, mask, 0), tl.load(routing.high + places, mask, 0)
        else:
            low, high = tl.load(routing.low), tl.load(routing.high)
        inside = ((low <= values) & (values <= high)) | ~mask
        worst = tl.maximum(worst, tl.where(inside, 0, tl.where(finite(values), 1, 2)))
        start += span
    fault = tl.max(worst)
    return tl.where(fault == 0, DEFERRED, tl.where(fault == 1, OUTSIDE, SETTLED))


@triton.jit
def pooled(routing: Routing, x: tl.tensor, cells: tl.tensor) -> tl.tensor:
    """Compute only these cells of the adaptive pooling of `x`, since the nets read few of them."""
    height, width, rows, columns = routing.height, routing.width, routing.pooled_height, routing.pooled_width
    channel = cells // (rows * columns)
    row = cells // columns % rows
    column = cells % columns
    top, left = row * height // rows, column * width // columns
    tall, wide = tl.cdiv((row + 1) * height, rows) - top, tl.cdiv((column + 1) * width, columns) - left
    corner = (channel * height + top) * width + left
    tallest = tl.max(tall)
    widest = tl.max(wide)
    by_max = routing.pools_by_max != 0
    neutral = tl.where(by_max, -INF, 0.0)
    total = tl.zeros(cells.shape, tl.float32) + neutral
    down = 0
    while down < tallest:
        across = 0
        while across < widest:
            value = tl.load(x + (corner + down * width + across), (down < tall) & (across < wide), neutral)
            total = tl.where(by_max, tl.maximum(total, value), total + value)
            across += 1
        down += 1
    return tl.where(by_max, total, total / (tall * wide))


@triton.jit
def verdict(routing: Routing, number: tl.tensor, outputs: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """Return whether model `number` answers a row, and its label and margin.

    `outputs` holds the scores, then the "don't know" output if there is one, and then minus infinity.
    """
    is_score = columns < tl.maximum(routing.n_classes, 1)
    best = tl.max(tl.where(is_score, outputs, -INF))
    label = tl.min(tl.where(outputs == best, columns, columns.shape[0]))
    runner_up = tl.max(tl.where(columns == label, -INF, outputs))
    has_nan = tl.max((outputs != outputs).to(tl.int32)) != 0  # a maximum ignores NaN
    margin = tl.where(has_nan | (routing.n_classes == 0), float("nan"), best - runner_up)
    if (number == routing.last) | (routing.n_classes == 0):
        sure = tl.min(finite(tl.where(is_score, outputs, 0.0)).to(tl.int32)) != 0
    else:
        sure = (tl.load(routing.threshold + number) <= margin.to(tl.float64)) & finite(margin)
        min_margin = tl.load(routing.min_margin + number)
        if min_margin != 0:
            sure &= 1 / (1 + libdevice.exp(-best)) - 1 / (1 + libdevice.exp(-runner_up)) >= min_margin
    return sure, label, margin


@triton.jit
def write(
    routing: Routing,
    out: Columns,
    row: tl.tensor,
    number: tl.tensor,
    judged: tl.tuple,
    outputs: tl.tensor,
    columns: tl.tensor,
    macs: tl.tensor,
) -> None:
    """Store a row's results, except its fate. `judged` is the `verdict` of the last model that saw it."""
    sure, label, margin = judged
    n_scores = tl.maximum(routing.n_classes, 1)
    regresses = routing.n_classes == 0
    tl.store(out.label + row, tl.where(sure & ~regresses, label, -1))
    tl.store(out.stage + row, tl.where(sure, number, routing.last))
    tl.store(out.macs + row, macs)
    tl.store(out.margin + row, margin)
    tl.store(out.value + row + columns, tl.where(sure & regresses, outputs, float("nan")), columns == 0)
    tl.store(out.scores + row * n_scores + columns, outputs, columns < n_scores)
    tl.store(out.answered + row, sure.to(tl.uint8))

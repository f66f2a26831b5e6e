"""One step of a population on a card, in one launch. A warp takes one net through some of its rows."""

import triton  # type: ignore
import triton.language as tl  # type: ignore
from torch import Tensor

from neuroevo.nets import recurrence
from neuroevo.nets.triton_operations import operate

BLOCK = 32
LIMIT, ZERO, ONE, FIRST_INPUT = (
    tl.constexpr(getattr(recurrence, name)) for name in ("STATE_LIMIT", "ZERO", "ONE", "FIRST_INPUT")
)


@triton.jit
def _read(values: tl.tensor, n: tl.tensor, given: tl.tensor, count: tl.tensor, real: tl.tensor) -> None:
    one = 0
    while one < count:
        tl.store(values + one * n, tl.load(given + one, real, 0), real)
        one += 1


@triton.jit(do_not_specialize=["n_slots", "n_rows", "n_inputs", "n_outputs", "n_state"])
def _step(
    parts: tl.tensor,
    runs: tl.tensor,
    first_edge: tl.tensor,
    edges: tl.tensor,
    results: tl.tensor,
    n_slots: tl.tensor,
    numbers: tl.tensor,
    x: tl.tensor,
    state: tl.tensor,
    y: tl.tensor,
    after: tl.tensor,
    scratch: tl.tensor,
    n_rows: tl.tensor,
    n_inputs: tl.tensor,
    n_outputs: tl.tensor,
    n_state: tl.tensor,
    block: tl.constexpr,
) -> None:
    n = n_rows.to(tl.int64)
    member, first = tl.program_id(0) // tl.cdiv(n, block), tl.program_id(0) % tl.cdiv(n, block) * block
    rows = first + tl.arange(0, block)
    real, own, values = rows < n, member * n + rows, scratch + member * n_slots * n + rows
    tl.store(values + ZERO * n, 0.0, real)
    tl.store(values + ONE * n, 1.0, real)
    _read(values + FIRST_INPUT * n, n, x + own * n_inputs, n_inputs, real)
    _read(values + (FIRST_INPUT + n_inputs) * n, n, state + own * n_state, n_state, real)
    tl.debug_barrier()

    run, last_run = tl.load(parts + 2 * member + 1), tl.load(parts + 2 * member + 3)
    node = tl.load(runs + 2 * run)
    shift = FIRST_INPUT + n_inputs + n_state - node
    while run < last_run:
        code, last_node = tl.load(runs + 2 * run + 1), tl.load(runs + 2 * run + 2)
        while node < last_node:
            edge, end = tl.load(first_edge + node), tl.load(first_edge + node + 1)
            total = tl.zeros((block,), tl.float32)
            while edge < end:
                source = tl.load(values + tl.load(edges + 2 * edge + 1) * n, real, 0)
                total += tl.load(numbers + tl.load(edges + 2 * edge)) * source
                edge += 1
            tl.store(values + (shift + node) * n, operate(code, total, total), real)
            node += 1
        tl.debug_barrier()
        run += 1

    one = 0
    while one < n_outputs + n_state:
        value = tl.load(values + tl.load(results + member * (n_outputs + n_state) + one) * n, real, 0)
        if one < n_outputs:
            tl.store(y + own * n_outputs + one, value, real)
        else:
            held = tl.where(value < -LIMIT, -LIMIT, tl.where(value > LIMIT, LIMIT, value))
            tl.store(after + own * n_state + one - n_outputs, held, real)
        one += 1


def step(
    tables: list[Tensor], n_slots: int, numbers: Tensor, x: Tensor, state: Tensor, y: Tensor, after: Tensor
) -> None:
    """It writes `y` and the state `after`. Each net is a part; all are contiguous and have a row."""
    size, n_rows, n_inputs = x.shape
    arrays = numbers, x, state, y, after, x.new_empty(size * n_slots * n_rows)
    sizes = n_rows, n_inputs, y.shape[2], state.shape[2]
    _step[(size * -(-n_rows // BLOCK),)](*tables, n_slots, *arrays, *sizes, BLOCK, num_warps=1)

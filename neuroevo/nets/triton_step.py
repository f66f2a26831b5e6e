"""One step of a population on a GPU, in one kernel launch. Each warp runs one net on `BLOCK` rows."""

import triton  # type: ignore
import triton.language as tl  # type: ignore
from torch import Tensor

from neuroevo.nets import recurrence
from neuroevo.nets.triton_operations import operate

BLOCK = 32
LIMIT = tl.constexpr(recurrence.STATE_LIMIT)
ZERO = tl.constexpr(recurrence.ZERO)
ONE = tl.constexpr(recurrence.ONE)
FIRST_INPUT = tl.constexpr(recurrence.FIRST_INPUT)


@triton.jit
def _read(values: tl.tensor, n: tl.tensor, given: tl.tensor, count: tl.tensor, mask: tl.tensor) -> None:
    """Copy `count` values of each row from `given` into consecutive slots."""
    i = 0
    while i < count:
        tl.store(values + i * n, tl.load(given + i, mask, 0), mask)
        i += 1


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
    member = tl.program_id(0) // tl.cdiv(n, block)
    first = tl.program_id(0) % tl.cdiv(n, block) * block
    rows = first + tl.arange(0, block)
    mask = rows < n
    flat_rows = member * n + rows
    values = scratch + member * n_slots * n + rows
    tl.store(values + ZERO * n, 0.0, mask)
    tl.store(values + ONE * n, 1.0, mask)
    _read(values + FIRST_INPUT * n, n, x + flat_rows * n_inputs, n_inputs, mask)
    _read(values + (FIRST_INPUT + n_inputs) * n, n, state + flat_rows * n_state, n_state, mask)
    tl.debug_barrier()

    run, last_run = tl.load(parts + 2 * member + 1), tl.load(parts + 2 * member + 3)
    node = tl.load(runs + 2 * run)
    shift = FIRST_INPUT + n_inputs + n_state - node
    while run < last_run:
        code = tl.load(runs + 2 * run + 1)
        last_node = tl.load(runs + 2 * run + 2)
        while node < last_node:
            edge = tl.load(first_edge + node)
            end = tl.load(first_edge + node + 1)
            total = tl.zeros((block,), tl.float32)
            while edge < end:
                source = tl.load(values + tl.load(edges + 2 * edge + 1) * n, mask, 0)
                total += tl.load(numbers + tl.load(edges + 2 * edge)) * source
                edge += 1
            tl.store(values + (shift + node) * n, operate(code, total, total), mask)
            node += 1
        tl.debug_barrier()
        run += 1

    i = 0
    while i < n_outputs + n_state:
        value = tl.load(values + tl.load(results + member * (n_outputs + n_state) + i) * n, mask, 0)
        if i < n_outputs:
            tl.store(y + flat_rows * n_outputs + i, value, mask)
        else:
            clamped = tl.where(value < -LIMIT, -LIMIT, tl.where(value > LIMIT, LIMIT, value))
            tl.store(after + flat_rows * n_state + i - n_outputs, clamped, mask)
        i += 1


def step(
    tables: list[Tensor], n_slots: int, numbers: Tensor, x: Tensor, state: Tensor, y: Tensor, after: Tensor
) -> None:
    """Step every net on its own rows, and write the outputs to `y` and the next state to `after`.

    `tables` are `StepTables` in which each net is a part of its own. The last four tensors are contiguous and
    `[P, N, values]`, with N at least 1.
    """
    size, n_rows, n_inputs = x.shape
    arrays = numbers, x, state, y, after, x.new_empty(size * n_slots * n_rows)
    sizes = n_rows, n_inputs, y.shape[2], state.shape[2]
    _step[(size * -(-n_rows // BLOCK),)](*tables, n_slots, *arrays, *sizes, BLOCK, num_warps=1)

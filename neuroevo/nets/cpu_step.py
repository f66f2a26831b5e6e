"""One step of a population on the CPU, compiled by numba.

A net's results do not depend on the other nets or on its other rows, to the last bit. `recurrence.StepTables`
describes the tables, and `lanes` explains lanes and the argument `like`.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from neuroevo.nets.activation_codes import IDENTITY
from neuroevo.nets.caching import cached
from neuroevo.nets.lanes import (
    TILE,
    inlined,
    inner,
    load,
    multiply_add,
    operate,
    pointer,
    spread,
    store,
    width_of,
    zeros,
)
from neuroevo.nets.recurrence import FIRST_INPUT, ONE, STATE_LIMIT, ZERO

PART_SLOTS = 2048  # so that a part's values stay in the cache
LIMIT = np.float32(STATE_LIMIT)


@inner
def _activate(code: int, values: Any, start: int, stop: int) -> None:
    """Apply an activation in place. It may overwrite later slots, which have not been computed yet."""
    if stop - start == 1:
        store(values, start, operate(code, load(values, start, zeros(1)), zeros(1)))
        return
    for at in range(start, stop, TILE):
        store(values, at, operate(code, load(values, at, zeros(TILE)), zeros(TILE)))


@inlined
def run_nodes(tables: Any, part: int, numbers: Any, values: Any, width: int, like: Any) -> None:
    """Compute all nodes of one part.

    `values` is `[slots, lanes]`. It must already hold each member's `width` inputs and state values.
    """
    parts, runs, first_edge, edges, _ = tables
    lanes = width_of(like)
    store(values, lanes * ZERO, like)
    store(values, lanes * ONE, spread(np.float32(1), like))
    shift = FIRST_INPUT + (parts[part + 1, 0] - parts[part, 0]) * width - runs[parts[part, 1], 0]
    weights = pointer(numbers.ctypes.data, np.float32)
    table = pointer(edges.ctypes.data, np.uint32)
    starts = pointer(first_edge.ctypes.data, np.int32)
    for run in range(parts[part, 1], parts[part + 1, 1]):
        low = runs[run, 0]
        high = runs[run + 1, 0]
        edge = 2 * starts[low]
        for node in range(low, high):
            total = like
            end = 2 * starts[node + 1]
            while edge < end:
                weight = spread(weights[table[edge]], like)
                total = multiply_add(weight, load(values, lanes * table[edge + 1], like), total)
                edge += 2
            store(values, lanes * (shift + node), total)
        if runs[run, 1] != IDENTITY:
            _activate(runs[run, 1], values, lanes * (shift + low), lanes * (shift + high))


@inlined
def saturated(value: np.float32) -> np.float32:
    """Clamp a state value to the limit. NaN stays NaN."""
    return -LIMIT if value < -LIMIT else LIMIT if value > LIMIT else value


@inlined
def _run_rows(tables: Any, numbers: Any, arrays: Any, values: Any, row: int, count: int, like: Any) -> None:
    """Step every net on `count` rows, beginning at `row`."""
    x, state, y, after = arrays
    parts, _, _, _, results = tables
    lanes = width_of(like)
    n_inputs, n_outputs, n_state = x.shape[2], y.shape[2], state.shape[2]
    for part in range(len(parts) - 1):
        members = range(np.uint64(parts[part, 0]), np.uint64(parts[part + 1, 0]))
        slot = FIRST_INPUT
        for member in members:
            for lane in range(count):
                for i in range(n_inputs):
                    values[lanes * (slot + i) + lane] = x[member, row + lane, i]
                for i in range(n_state):
                    values[lanes * (slot + n_inputs + i) + lane] = state[member, row + lane, i]
            slot += n_inputs + n_state
        run_nodes(tables, part, numbers, values, n_inputs + n_state, like)
        for member in members:
            for lane in range(count):
                for i in range(n_outputs):
                    y[member, row + lane, i] = values[lanes * results[member, i] + lane]
                for i in range(n_state):
                    value = values[lanes * results[member, n_outputs + i] + lane]
                    after[member, row + lane, i] = saturated(value)


@cached
def step(
    parts: np.ndarray,
    runs: np.ndarray,
    first_edge: np.ndarray,
    edges: np.ndarray,
    results: np.ndarray,
    n_slots: int,
    numbers: np.ndarray,
    x: np.ndarray,
    state: np.ndarray,
    y: np.ndarray,
    after: np.ndarray,
) -> None:
    """Step every net on its own rows, and write the outputs to `y` and the next state to `after`.

    The last four arrays are `[P, N, values]`. Rows run in tiles of `TILE` lanes, and a single last row runs
    alone.
    """
    tables = (parts, runs, first_edge, edges, results)
    arrays = (x, state, y, after)
    n_rows = x.shape[1]
    memory = np.zeros((TILE if n_rows > 1 else 1) * n_slots + 2 * TILE, np.float32)
    values = pointer(-(-np.int64(memory.ctypes.data) // 64) * 64, np.float32)
    for row in range(0, n_rows, TILE):
        if n_rows - row == 1:
            _run_rows(tables, numbers, arrays, values, row, 1, zeros(1))
        else:
            _run_rows(tables, numbers, arrays, values, row, min(n_rows - row, TILE), zeros(TILE))
    memory[0] = 0  # keeps the array alive, because numba frees it after its last use


class CompiledNets(NamedTuple):
    """A population in a form that a user's numba function can take and pass to `step_one`."""

    parts: np.ndarray  # The fields of `StepTables` are repeated, because `prange` refuses nested tuples.
    runs: np.ndarray
    first_edge: np.ndarray
    edges: np.ndarray
    results: np.ndarray
    numbers: np.ndarray
    values: np.ndarray  # [P, slots], so that different nets can run in different threads
    n_inputs: int
    n_outputs: int
    n_state: int


@numba.njit(forceinline=True)
def step_one(nets: CompiledNets, member: int, x: np.ndarray, state: np.ndarray, y: np.ndarray) -> None:
    """Take one step of one net, from inside a function that numba compiles.

    Args:
        nets: the result of `PopulationNet.compiled()`.
        member: the net's position in the population.
        x: `[nets.n_inputs]`, the inputs.
        state: `[nets.n_state]`, zeros at first. It is updated in place.
        y: `[nets.n_outputs]`, which receives the outputs.
    """
    results = nets.results
    values = pointer(np.int64(nets.values.ctypes.data) + member * nets.values.strides[0], np.float32)
    fits = len(x) == nets.n_inputs and len(state) == nets.n_state and len(y) == nets.n_outputs
    if not (fits and 0 <= member < len(results)):
        raise ValueError(
            "step_one needs a net's position, and arrays of nets.n_inputs, n_state and n_outputs."
        )
    for i in range(nets.n_inputs):
        values[FIRST_INPUT + i] = x[i]
    for i in range(nets.n_state):
        values[FIRST_INPUT + nets.n_inputs + i] = state[i]
    run_nodes(nets[:5], member, nets.numbers, values, nets.n_inputs + nets.n_state, zeros(1))
    for i in range(nets.n_outputs):
        y[i] = values[results[member, i]]
    for i in range(nets.n_state):
        state[i] = saturated(values[results[member, nets.n_outputs + i]])

"""The CPU's one call: the guard, pooling, the stages, the margins and the routing.

Rows go through a stage sixteen at a time, one in each lane, and a last one that is left over goes alone.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from neuroevo.kernels.cpu_nodes import WIDTH, run_stage
from neuroevo.kernels.cpu_rows import admit, columns_of, pool, settle
from neuroevo.kernels.program import TYPES, Program, Routing
from neuroevo.kernels.results import DEFERRED, OUTSIDE
from neuroevo.nets.caching import cached
from neuroevo.nets.lanes import TILE, inlined, pointer, zeros


def table_of(program: Program, routing: Routing) -> np.ndarray:
    """Their numbers, and the addresses of their arrays. One array is far quicker to pass than thirty."""
    return np.array([one.ctypes.data if isinstance(one, np.ndarray) else one for one in (*program, *routing)])


def _record_of(kind: Any) -> Any:
    members = [
        types.int64 if annotation is int else types.CPointer(getattr(types, TYPES.get(name, "int32")))
        for name, annotation in kind.__annotations__.items()
    ]
    return types.NamedTuple(members, kind)


def _unpacking(_: Any, table: Any) -> Any:
    both = types.Tuple([_record_of(Program), _record_of(Routing)])

    def write(context: Any, builder: Any, _: Any, given: Any) -> Any:
        data = context.make_array(table)(context, builder, given[0]).data
        return builder.load(builder.bitcast(data, context.get_value_type(both).as_pointer()))

    return both(table), write


_unpacked: Any = intrinsic(_unpacking)


@cached
def run(table: np.ndarray, address: int, results: np.ndarray, start: int, stop: int) -> bool:
    """For the rows from `start` to `stop` of the float32 batch at `address`. True if some need more."""
    program, routing = _unpacked(table)
    found, n_rows, n_stages = columns_of(routing, results), stop - start, routing.n_stages
    n_pooled, n_carried = program.n_inputs if routing.height else 0, program.first_carried[n_stages]
    n_values = (TILE if n_rows > 1 else 1) * (program.first_node + WIDTH * program.first_group[n_stages])
    memory = np.empty(4 * TILE + n_values + n_rows * (2 + n_carried + n_pooled) + routing.width, np.float32)
    base = -(-np.int64(memory.ctypes.data) // 64) * 64  # a slot then fills one cache line
    rows, values = pointer(base, np.int64), pointer(base + 8 * TILE, np.float32)
    queue = pointer(base + 4 * (2 * TILE + n_values + n_values % 2), np.int64)
    free = base + 4 * (2 * TILE + n_values + n_values % 2 + 2 * n_rows)
    carried, pooled = (
        pointer(free - 4 * start * n_carried, np.float32),
        free + 4 * (n_rows * n_carried - start * n_pooled),
    )
    features, stride = (pooled, 4 * n_pooled) if n_pooled else (address, 4 * routing.n_values)

    left, outside, row = 0, False, start
    for number in range(max(n_stages, 1)):
        waiting, left, done = left, 0, 0
        while True:
            # The first stage follows the guard closely, while the rows are in the cache.
            while row < stop and waiting < done + TILE:
                x = pointer(address + 4 * row * routing.n_values, np.float32)
                fate = admit(routing, found, row, x)
                outside |= fate == OUTSIDE
                if fate == DEFERRED:
                    queue[waiting], waiting = row, waiting + 1
                    if n_pooled:
                        pool(
                            routing,
                            x,
                            pointer(pooled + row * stride, np.float32),
                            pointer(pooled + stop * stride, np.float32),
                        )
                row += 1
            count = min(waiting - done, TILE)
            if not count:
                break
            if not n_stages:
                left, done = left + count, done + count
                continue
            lanes = 1 if count == 1 else TILE
            for lane in range(lanes):
                one = queue[done + min(lane, count - 1)]  # a spare lane repeats a row: stale bits can be slow
                rows[lane] = features + one * stride
                for column in range(program.first_carried[number]):
                    values[program.carried[column] * lanes + lane] = carried[one * n_carried + column]
            if lanes == 1:
                run_stage(program, number, rows, values, zeros(1))
            else:
                run_stage(program, number, rows, values, zeros(TILE))
            for lane in range(count):
                one = queue[done + lane]
                if not _answers(program, routing, found, number, one, values, lanes, lane):
                    for column in range(program.first_carried[number], program.first_carried[number + 1]):
                        carried[one * n_carried + column] = values[program.carried[column] * lanes + lane]
                    queue[left], left = one, left + 1
            done += count
    memory[0] = 0  # it must live until here
    return outside or left > 0


@inlined
def _answers(
    program: Any, routing: Any, found: Any, number: int, row: int, values: Any, lanes: int, lane: int
) -> bool:
    width, first = max(routing.n_classes, 1), number * routing.n_outputs
    for column in range(width):
        found.scores[row * width + column] = values[program.output[first + column] * lanes + lane]
    unknown = np.float32(-np.inf)
    if routing.n_outputs > width:
        unknown = values[program.output[first + width] * lanes + lane]
    return settle(routing, found, number, row, unknown)


@cached
def record(
    table: np.ndarray, number: int, outputs: np.ndarray, rows: np.ndarray, results: np.ndarray
) -> None:
    """Take the `outputs` for `rows` of a model that torch ran."""
    _, routing = _unpacked(table)
    found, width = columns_of(routing, results), max(routing.n_classes, 1)
    if outputs.shape[0] != len(rows) or outputs.shape[1] < width:
        raise ValueError("A model gave too few scores.")
    for place, row in enumerate(rows):
        for column in range(width):
            found.scores[row * width + column] = outputs[place, column]
        unknown = outputs[place, width] if outputs.shape[1] > width else np.float32(-np.inf)
        settle(routing, found, number, row, unknown)

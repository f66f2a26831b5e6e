"""Serving a batch on the CPU in one compiled call: the range check, pooling, the stages and the routing.

Rows go through a stage sixteen at a time, each in its own SIMD lane. The last few rows take fewer lanes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from neuroevo.kernels.cpu_nodes import WIDTH, run_stage
from neuroevo.kernels.cpu_rows import admit, columns_of, pool, settle
from neuroevo.kernels.program import TYPES, Program, Routing
from neuroevo.kernels.results import DEFERRED, OUTSIDE
from neuroevo.nets.caching import cached
from neuroevo.nets.lanes import LINE_BYTES, TILE, inlined, instruction, pointer, prefetch, zeros

# Reading a batch from memory takes about as long as a small first stage. So the two overlap: rows are
# prefetched up to this many bytes ahead of the range check.
PREFETCHED_BYTES = 2**17


def table_of(program: Program, routing: Routing) -> np.ndarray:
    """Pack both tuples into one int64 array, which is far quicker to pass than thirty arguments.

    An array is represented by its address, so the caller must keep both tuples alive.
    """
    fields = (*program, *routing)
    return np.array([field.ctypes.data if isinstance(field, np.ndarray) else field for field in fields])


def _struct_of(kind: Any) -> Any:
    """Return the numba type of a `Program` or a `Routing` whose arrays are pointers."""
    members = [
        types.int64 if annotation is int else types.CPointer(getattr(types, TYPES.get(name, "int32")))
        for name, annotation in kind.__annotations__.items()
    ]
    return types.NamedTuple(members, kind)


@instruction
def _unpacked(_: Any, table: Any) -> Any:
    """Read the program and the routing back from the result of `table_of`, in compiled code."""
    both = types.Tuple([_struct_of(Program), _struct_of(Routing)])

    def write(context: Any, builder: Any, _: Any, given: Any) -> Any:
        data = context.make_array(table)(context, builder, given[0]).data
        return builder.load(builder.bitcast(data, context.get_value_type(both).as_pointer()))

    return both(table), write


@cached
def run(table: np.ndarray, address: int, results: np.ndarray, start: int, stop: int) -> bool:
    """Run the program's stages on rows `start` to `stop` of a batch.

    Args:
        table: the result of `table_of`.
        address: where the contiguous float32 batch begins.
        results: the int64 buffer for the whole batch, laid out as the module `results` describes.
        start: the first row.
        stop: the row after the last.

    Returns:
        Whether any row is left for a later stage or for the fallback.
    """
    program, routing = _unpacked(table)
    out = columns_of(routing, results)
    n_rows = stop - start
    n_stages = routing.n_stages
    row_bytes = 4 * routing.n_values
    n_pooled = program.n_inputs if routing.height else 0
    n_carried = program.first_carried[n_stages]
    n_values = (TILE if n_rows > 1 else 1) * (program.first_node + WIDTH * program.first_group[n_stages])
    # One allocation holds, in this order: the addresses of a tile's rows, the slots, the queue of rows, each
    # row's carried values, each row's pooled image, and one line of an image for `pool`.
    memory = np.empty(4 * TILE + n_values + n_rows * (2 + n_carried + n_pooled) + routing.width, np.float32)
    base = -(-np.int64(memory.ctypes.data) // 64) * 64  # a slot then fills one cache line
    rows = pointer(base, np.int64)
    values = pointer(base + 8 * TILE, np.float32)
    queue = pointer(base + 4 * (2 * TILE + n_values + n_values % 2), np.int64)
    free = base + 4 * (2 * TILE + n_values + n_values % 2 + 2 * n_rows)
    # These two are offset by `start`, so that a row's number in the batch can index them.
    carried = pointer(free - 4 * start * n_carried, np.float32)
    pooled = free + 4 * (n_rows * n_carried - start * n_pooled)
    features, stride = (pooled, 4 * n_pooled) if n_pooled else (address, row_bytes)

    left = 0  # the rows that this stage has deferred so far, which move to the front of the queue
    outside = False
    row = start
    ahead = end = 0  # the next address to prefetch, and the one at which to stop
    for number in range(max(n_stages, 1)):
        waiting = left
        left = done = 0
        while True:
            # The first stage follows the range check tile by tile, while the rows are in the cache.
            while row < stop and waiting < done + TILE:
                x = pointer(address + row * row_bytes, np.float32)
                ahead = max(ahead, address + (row + 1) * row_bytes)
                end = address + min(row * row_bytes + PREFETCHED_BYTES, stop * row_bytes)
                ahead = _prefetched(ahead, min(ahead + row_bytes // 2, end))  # the stage does the rest
                fate = admit(routing, out, row, x)
                outside |= fate == OUTSIDE
                if fate == DEFERRED:
                    queue[waiting] = row
                    waiting += 1
                    if n_pooled:
                        line = pointer(pooled + stop * stride, np.float32)
                        pool(routing, x, pointer(pooled + row * stride, np.float32), line)
                row += 1
            count = min(waiting - done, TILE)
            if not count:
                break
            if not n_stages:
                left += count
                done += count
                continue
            lanes = 1 if count == 1 else 4 if count <= 4 else 8 if count <= 8 else TILE
            for lane in range(lanes):
                # A spare lane repeats a row, as leftover bits could be subnormal numbers, which are slow.
                queued = queue[done + min(lane, count - 1)]
                rows[lane] = features + queued * stride
                for column in range(program.first_carried[number]):
                    values[program.carried[column] * lanes + lane] = carried[queued * n_carried + column]
            if lanes == 1:  # each number of lanes has its own compiled code
                run_stage(program, number, rows, values, ahead, end, zeros(1))
            elif lanes == 4:
                run_stage(program, number, rows, values, ahead, end, zeros(4))
            elif lanes == 8:
                run_stage(program, number, rows, values, ahead, end, zeros(8))
            else:
                ahead = run_stage(program, number, rows, values, ahead, end, zeros(TILE))
            for lane in range(count):
                queued = queue[done + lane]
                if not _answers(program, routing, out, number, queued, values, lanes, lane):
                    for column in range(program.first_carried[number], program.first_carried[number + 1]):
                        carried[queued * n_carried + column] = values[program.carried[column] * lanes + lane]
                    queue[left] = queued
                    left += 1
            done += count
    memory[0] = 0  # keeps the array alive, because numba frees it after its last use
    return outside or left > 0


def entry_of_run() -> Callable[..., bool]:
    """Return `run` without numba's dispatch on the arguments' types, which takes as long as a tiny net."""
    return run.compile((types.int64[::1], types.int64, types.int64[::1], types.int64, types.int64))


@inlined
def _prefetched(start: int, stop: int) -> int:
    """Prefetch the memory between two addresses, and return the address after it."""
    while start < stop:
        prefetch(start)
        start += LINE_BYTES
    return start


@inlined
def _answers(
    program: Any, routing: Any, out: Any, number: int, row: int, values: Any, lanes: int, lane: int
) -> bool:
    """Copy one lane's scores into the results, and return whether stage `number` answers that row."""
    width = max(routing.n_classes, 1)
    first = number * routing.n_outputs
    for column in range(width):
        out.scores[row * width + column] = values[program.output[first + column] * lanes + lane]
    dont_know = np.float32(-np.inf)
    if routing.n_outputs > width:
        dont_know = values[program.output[first + width] * lanes + lane]
    return settle(routing, out, number, row, dont_know)


@cached
def record(
    table: np.ndarray, number: int, outputs: np.ndarray, rows: np.ndarray, results: np.ndarray
) -> None:
    """Write into `results` the `outputs`, `[len(rows), outputs]`, of a model outside the program.

    `number` is the model's position in the cascade, and `rows` are the rows of the batch that it ran on.
    """
    _, routing = _unpacked(table)
    out = columns_of(routing, results)
    width = max(routing.n_classes, 1)
    if outputs.shape[0] != len(rows) or outputs.shape[1] < width:
        raise ValueError("A model gave too few scores.")
    for place, row in enumerate(rows):
        for column in range(width):
            out.scores[row * width + column] = outputs[place, column]
        dont_know = outputs[place, width] if outputs.shape[1] > width else np.float32(-np.inf)
        settle(routing, out, number, row, dont_know)

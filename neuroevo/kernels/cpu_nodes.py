"""Computing the nodes of one stage on the CPU, with one row in each SIMD lane. See `neuroevo.nets.lanes`.

The sums of a group's nodes lie side by side in one long vector, which the compiler splits among registers.
So the fewer rows there are, the more nodes share a register.
"""

from typing import Any

import numpy as np

from neuroevo.kernels.program import BLOCK
from neuroevo.nets.activation_codes import IDENTITY, code_of
from neuroevo.nets.lanes import (
    LINE_BYTES,
    TILE,
    gathered,
    inlined,
    inner,
    load,
    multiply_add,
    operate,
    pointer,
    prefetch,
    repeated,
    store,
    transpose,
    width_of,
)

WIDTH = 8  # the nodes in a group. Eight independent sums hide the latency of each addition.
RELU = code_of("relu")


@inner
def run_stage(program: Any, number: int, rows: Any, values: Any, ahead: int, end: int, like: Any) -> int:
    """Compute stage `number` into `values`, `[slots, lanes]`. `rows` points to each lane's inputs.

    Meanwhile a full tile prefetches the memory from the address `ahead` towards `end`. The result is the
    address that it reached.
    """
    _read_inputs(program, number, rows, values, like)
    store(values, 0, like)
    source = program.source
    weight = program.weight
    lanes = width_of(like)
    for group in range(program.first_group[number], program.first_group[number + 1]):
        node = WIDTH * group
        sums = repeated(program.bias, node, WIDTH, like)
        edge = np.int64(program.first_edge[group])
        last = program.first_edge[group + 1]
        while edge < last:
            sources = gathered(values, source, edge, WIDTH, like)
            sums = multiply_add(repeated(weight, edge, WIDTH, like), sources, sums)
            edge += WIDTH
            if lanes == TILE and ahead < end:
                prefetch(ahead)
                ahead += LINE_BYTES
        code = program.group_operation[group]
        store(
            values, lanes * (program.first_node + node), operate(RELU, sums, sums) if code == RELU else sums
        )
        if code != RELU and code != IDENTITY:
            _apply_operations(program, values, node, like)
    return ahead


@inlined
def _read_inputs(program: Any, number: int, rows: Any, values: Any, like: Any) -> None:
    """Copy the inputs that this stage reads into their slots."""
    lanes = width_of(like)
    if lanes > 1 and program.n_inputs >= BLOCK:
        for block in range(program.first_block[number], program.first_block[number + 1]):
            for offset in range(0, BLOCK, lanes):
                start = program.block_start[block] + offset
                transpose(rows, start, values, program.block_slot, BLOCK * block + offset, like)
        return
    read = program.read
    slot = program.slot
    for lane in range(lanes):
        x = pointer(rows[lane], np.float32)
        for entry in range(program.first_read[number], program.first_read[number + 1]):
            values[slot[read[entry]] * lanes + lane] = x[read[entry]]


@inner
def _apply_operations(program: Any, values: Any, first: int, like: Any) -> None:
    """Replace the sums of the group that begins at node `first` by the results of the nodes' operations."""
    lanes = width_of(like)
    for node in range(first, first + WIDTH):
        code = program.operation[node]
        if code != IDENTITY:
            place = lanes * (program.first_node + node)
            second = load(values, lanes * program.second[node], like)
            store(values, place, operate(code, load(values, place, like), second))

"""Computing the nodes of one stage on the CPU, with one row in each SIMD lane. See `neuroevo.nets.lanes`."""

from typing import Any

import numpy as np

from neuroevo.nets.activations import IDENTITY, code_of
from neuroevo.nets.lanes import (
    inlined,
    inner,
    load,
    multiply_add,
    operate,
    pointer,
    spread,
    store,
    transpose,
    width_of,
)

WIDTH = 4  # the nodes in a group. Four independent sums hide the latency of each addition.
RELU = code_of("relu")


@inner
def run_stage(program: Any, number: int, rows: Any, values: Any, like: Any) -> None:
    """Compute stage `number` into `values`, `[slots, lanes]`. `rows` points to each lane's inputs."""
    _read_inputs(program, number, rows, values, like)
    store(values, 0, like)
    source = program.source
    weight = program.weight
    bias = program.bias
    lanes = width_of(like)
    for group in range(program.first_group[number], program.first_group[number + 1]):
        node = WIDTH * group
        a = spread(bias[node], like)
        b = spread(bias[node + 1], like)
        c, d = spread(bias[node + 2], like), spread(bias[node + 3], like)
        edge = np.int64(program.first_edge[group])
        end = program.first_edge[group + 1]
        while edge < end:
            a = multiply_add(spread(weight[edge], like), load(values, lanes * source[edge], like), a)
            b = multiply_add(spread(weight[edge + 1], like), load(values, lanes * source[edge + 1], like), b)
            c = multiply_add(spread(weight[edge + 2], like), load(values, lanes * source[edge + 2], like), c)
            d = multiply_add(spread(weight[edge + 3], like), load(values, lanes * source[edge + 3], like), d)
            edge += WIDTH
        _finish(program, values, node, a)
        _finish(program, values, node + 1, b)
        _finish(program, values, node + 2, c)
        _finish(program, values, node + 3, d)


@inlined
def _read_inputs(program: Any, number: int, rows: Any, values: Any, like: Any) -> None:
    """Copy the inputs that this stage reads into their slots."""
    entry = np.int64(program.first_read[number])
    end = program.first_read[number + 1]
    lanes = width_of(like)
    if 1 < lanes <= program.n_inputs:
        while entry < end:  # square blocks are transposed, and unread columns land in slot 0
            start = min(program.read[entry], program.n_inputs - lanes)
            transpose(rows, start, values, program.slot, like)
            while entry < end and program.read[entry] < start + lanes:
                entry += 1
        return
    for lane in range(lanes):
        x = pointer(rows[lane], np.float32)
        for i in range(entry, end):
            values[program.slot[program.read[i]] * lanes + lane] = x[program.read[i]]


@inlined
def _finish(program: Any, values: Any, node: int, total: Any) -> None:
    """Apply a node's operation to its sum, and store the result in its slot."""
    code = program.operation[node]
    lanes = width_of(total)
    if code == RELU:
        total = operate(RELU, total, total)
    elif code != IDENTITY:
        total = _operate_not_inlined(code, total, load(values, lanes * program.second[node], total))
    store(values, lanes * (program.first_node + node), total)


@inner
def _operate_not_inlined(code: int, a: Any, b: Any) -> Any:
    """Apply any operation. Its code is long, so the four callers share this one function."""
    return operate(code, a, b)

"""One stage of a program on the CPU, for the rows that stand in the lanes of `like`."""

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

WIDTH = 4  # nodes in a group: so many sums hide the time that each addition takes
RELU = code_of("relu")


@inner
def run_stage(program: Any, number: int, rows: Any, values: Any, like: Any) -> None:
    """`rows` holds the address of each lane's features, and `values` is `[slots, lanes]`."""
    _read(program, number, rows, values, like)
    store(values, 0, like)
    source, weight, bias, lanes = program.source, program.weight, program.bias, width_of(like)
    for group in range(program.first_group[number], program.first_group[number + 1]):
        node = WIDTH * group
        a, b = spread(bias[node], like), spread(bias[node + 1], like)
        c, d = spread(bias[node + 2], like), spread(bias[node + 3], like)
        edge, end = np.int64(program.first_edge[group]), program.first_edge[group + 1]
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
def _read(program: Any, number: int, rows: Any, values: Any, like: Any) -> None:
    entry, end, lanes = np.int64(program.first_read[number]), program.first_read[number + 1], width_of(like)
    if 1 < lanes <= program.n_inputs:
        while entry < end:  # in squares, whose unread columns go to slot 0
            start = min(program.read[entry], program.n_inputs - lanes)
            transpose(rows, start, values, program.slot, like)
            while entry < end and program.read[entry] < start + lanes:
                entry += 1
        return
    for lane in range(lanes):
        x = pointer(rows[lane], np.float32)
        for one in range(entry, end):
            values[program.slot[program.read[one]] * lanes + lane] = x[program.read[one]]


@inlined
def _finish(program: Any, values: Any, node: int, total: Any) -> None:
    code, lanes = program.operation[node], width_of(total)
    if code == RELU:
        total = operate(RELU, total, total)
    elif code != IDENTITY:
        total = _operated(code, total, load(values, lanes * program.second[node], total))
    store(values, lanes * (program.first_node + node), total)


@inner
def _operated(code: int, a: Any, b: Any) -> Any:
    return operate(code, a, b)

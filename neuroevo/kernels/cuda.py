"""A card's one launch: the guard, pooling, the stages, the margins and the routing.

Each block of threads takes one row at a time, and keeps that row's slots in its own part of a scratch buffer.
A barrier follows every store to it. Every branch depends only on values that the whole block shares, so all
its threads reach each barrier. One binary serves every batch, so a row's bits never depend on its batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import triton  # type: ignore
import triton.language as tl  # type: ignore
from torch import Tensor

from neuroevo.kernels.cuda_generated import columns_of, unpacked
from neuroevo.kernels.cuda_rows import DEFERRED, INF, SETTLED, admit, pooled, verdict, write
from neuroevo.kernels.program import Program, Routing
from neuroevo.nets.triton_operations import operate

WIDTH = 128  # nodes in a group
CHUNK = 64  # edges of each of them that are gathered at once
WARPS = 16
BLOCKS_PER_PROCESSOR = 8
READS = 512  # inputs that are fetched, or pooled, at once
SHORT_SPAN, LONG_SPAN = 1024, 8192  # values that the guard checks at once
MAX_SCRATCH = 2**26  # slots, of all blocks together


@triton.jit
def _read(
    program: Program,
    routing: Routing,
    number: tl.tensor,
    x: tl.tensor,
    values: tl.tensor,
    reads: tl.constexpr,
    pools: tl.constexpr,
) -> None:
    entry, end = tl.load(program.first_read + number), tl.load(program.first_read + number + 1)
    while entry < end:
        entries = entry + tl.arange(0, reads)
        inputs = tl.load(program.read + entries, entries < end, 0)
        features = pooled(routing, x, inputs) if pools else tl.load(x + inputs)
        tl.store(values + tl.load(program.slot + inputs), features, entries < end)
        entry += reads
    tl.debug_barrier()


@triton.jit
def _run_stage(
    program: Program, number: tl.tensor, values: tl.tensor, width: tl.constexpr, chunk: tl.constexpr
) -> None:
    group, last_group = tl.load(program.first_group + number), tl.load(program.first_group + number + 1)
    edge = tl.load(program.first_edge + group)
    while group < last_group:
        end, nodes = tl.load(program.first_edge + group + 1), group * width + tl.arange(0, width)
        bias, codes = tl.load(program.bias + nodes), tl.load(program.operation + nodes)
        second = tl.load(program.second + nodes)
        sums = tl.zeros((chunk * width,), tl.float32)
        while edge < end:
            edges = edge + tl.arange(0, chunk * width)
            real = edges < end
            sources = tl.load(program.source + edges, real, 0)
            sums += tl.load(program.weight + edges, real, 0) * tl.load(values + sources, real, 0)
            edge += chunk * width
        b = tl.load(values + second)
        a = bias + tl.sum(tl.reshape(sums, (chunk, width)), 0)
        code = tl.max(codes)
        while code > 0:  # through the operations that this group has; 0 is the identity
            a = tl.where(codes == code, operate(code, a, b), a)
            code = tl.max(tl.where(codes < code, codes, 0))
        tl.store(values + program.first_node + nodes, a)
        tl.debug_barrier()
        group, edge = group + 1, end


@triton.jit(do_not_specialize=["table", "x", "results", "scratch", "n", "n_slots"])
def _run(
    table: tl.tensor,
    x: tl.tensor,
    results: tl.tensor,
    scratch: tl.tensor,
    n: tl.tensor,
    n_slots: tl.tensor,
    width: tl.constexpr,
    chunk: tl.constexpr,
    reads: tl.constexpr,
    n_columns: tl.constexpr,
    span: tl.constexpr,
    bounds_each: tl.constexpr,
    pools: tl.constexpr,
) -> None:
    program, routing = unpacked(table)
    found, columns = columns_of(results, n, tl.maximum(routing.n_classes, 1)), tl.arange(0, n_columns)
    row = tl.program_id(0).to(tl.int64)
    values, is_output = scratch + row * n_slots, columns < routing.n_outputs
    tl.store(values, 0.0)
    while row < n:
        own = x + row * routing.n_values
        fate = admit(routing, own, span, bounds_each)
        outputs = tl.full((n_columns,), float("nan"), tl.float32)
        sure, label, margin = tl.full((), 0, tl.int1), -1, tl.full((), float("nan"), tl.float32)
        number, macs = 0, tl.full((), 0, tl.int64)
        while (fate == DEFERRED) & (number < routing.n_stages):
            slots = tl.load(program.output + number * routing.n_outputs + columns, is_output, 0)
            macs += tl.load(routing.macs + number)
            _read(program, routing, number, own, values, reads, pools)
            _run_stage(program, number, values, width, chunk)
            # These are nodes, so nothing writes to them before the barrier of the next `_read`.
            outputs = tl.load(values + slots, is_output, -INF)
            sure, label, margin = verdict(routing, number, outputs, columns)
            fate, number = tl.where(sure, SETTLED, fate), number + 1
        write(routing, found, row, number - 1, (sure, label, margin), outputs, columns, macs)
        tl.store(found.fate + row, fate)
        row += tl.num_programs(0)


@triton.jit(do_not_specialize=["table", "outputs", "results", "rows", "n", "n_outputs", "number"])
def _record(
    table: tl.tensor,
    outputs: tl.tensor,
    results: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    n_outputs: tl.tensor,
    number: tl.tensor,
    n_columns: tl.constexpr,
) -> None:
    _, routing = unpacked(table)
    n_scores, columns = tl.maximum(routing.n_classes, 1), tl.arange(0, n_columns)
    found, place = columns_of(results, n, n_scores), tl.program_id(0).to(tl.int64)
    row = tl.load(rows + place)
    own = tl.load(outputs + place * n_outputs + columns, (columns < n_outputs) & (columns <= n_scores), -INF)
    macs = tl.load(found.macs + row) + tl.load(routing.macs + number)
    sure, label, margin = verdict(routing, number, own, columns)
    write(routing, found, row, number, (sure, label, margin), own, columns, macs)
    tl.store(found.fate + row, SETTLED, sure)


class Variant(NamedTuple):
    """What a binary is compiled for. All else is read from the table, so most cascades share a few."""

    n_columns: int
    span: int
    bounds_each: bool
    pools: bool

    @classmethod
    def of(cls, n_classes: int, n_values: int, n_bounds: int, pools: bool) -> "Variant":
        span = LONG_SPAN if n_values >= LONG_SPAN and n_bounds == 1 else SHORT_SPAN
        return cls(max(32, triton.next_power_of_2(n_classes + 1)), span, n_bounds > 1, pools)


def _launcher(kernel: Any, examples: tuple[Any, ...], constants: tuple[Any, ...], warps: int) -> Any:
    """It starts the binary itself, without Triton's search for one that suits the arguments."""
    binary = kernel.warmup(*examples, *constants, grid=(1,), num_warps=warps, enable_reflect_ftz=False)
    binary = binary or kernel  # the interpreter makes none
    binary[1, 1, 1]  # this loads it, which may fail too
    return lambda blocks, *arguments: binary[blocks, 1, 1](*arguments, *constants)


class Kernels:
    """Making them compiles them, and raises whatever Triton raises. `device` must be current in each call."""

    def __init__(self, device: torch.device, variant: Variant) -> None:
        self.device, self.width = device, WIDTH
        whole, floats, raw = torch.int64, torch.float32, torch.uint8
        constants = (WIDTH, CHUNK, READS, *variant)
        self._run: Callable[..., None] = _launcher(_run, (whole, floats, raw, floats, 0, 0), constants, WARPS)
        self._record = _launcher(_record, (whole, floats, raw, whole, 0, 0, 0), (variant.n_columns,), 1)
        on_card = device.type == "cuda"
        processors = torch.cuda.get_device_properties(device).multi_processor_count if on_card else 1
        self._blocks = BLOCKS_PER_PROCESSOR * processors

    def table_of(self, program: Program, routing: Routing) -> tuple[Tensor, list[Any]]:
        """Their numbers and the addresses of their arrays, and the arrays, which the caller keeps alive."""
        parts = [
            torch.from_numpy(one).contiguous().to(self.device) if isinstance(one, np.ndarray) else one
            for one in (*program, *routing)
        ]
        entries = [one.data_ptr() if isinstance(one, Tensor) else int(one) for one in parts]
        return torch.tensor(entries, device=self.device), parts

    def run(self, table: Tensor, n_slots: int, x: Tensor, results: Tensor) -> None:
        """For a float32 batch that is not empty."""
        blocks = min(n := x.shape[0], self._blocks, MAX_SCRATCH // n_slots or 1)
        self._run(blocks, table, x, results, x.new_empty(blocks * n_slots), n, n_slots)

    def record(
        self, table: Tensor, number: int, outputs: Tensor, rows: Tensor, results: Tensor, n: int
    ) -> None:
        """Take the `outputs` for `rows`, of a batch of `n`, of a model that torch ran."""
        self._record(rows.shape[0], table, outputs, results, rows, n, outputs.shape[1], number)

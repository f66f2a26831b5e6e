"""Serving a batch on a GPU in one kernel launch: the range check, pooling, the stages and the routing.

Each block of threads takes one row at a time, and keeps that row's slots in its own part of a scratch buffer.
A barrier follows every store to that buffer. Every branch depends only on values that the whole block shares,
so all its threads reach each barrier. One binary serves every batch size, so a row's results never depend on
its batch.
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
CHUNK = 64  # the edges of each node that are gathered at once
WARPS = 16
BLOCKS_PER_PROCESSOR = 8
READS = 512  # inputs that are fetched, or pooled, at once
SHORT_SPAN = 1024  # the values whose range is checked at once
LONG_SPAN = 8192  # the same, for large inputs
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
    """Copy the inputs that stage `number` reads into their slots, and pool them if necessary."""
    entry = tl.load(program.first_read + number)
    end = tl.load(program.first_read + number + 1)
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
    """Compute the nodes of stage `number`, one group at a time."""
    group = tl.load(program.first_group + number)
    last_group = tl.load(program.first_group + number + 1)
    edge = tl.load(program.first_edge + group)
    while group < last_group:
        end = tl.load(program.first_edge + group + 1)
        nodes = group * width + tl.arange(0, width)
        bias = tl.load(program.bias + nodes)
        codes = tl.load(program.operation + nodes)
        second = tl.load(program.second + nodes)
        sums = tl.zeros((chunk * width,), tl.float32)
        while edge < end:
            edges = edge + tl.arange(0, chunk * width)
            mask = edges < end
            sources = tl.load(program.source + edges, mask, 0)
            sums += tl.load(program.weight + edges, mask, 0) * tl.load(values + sources, mask, 0)
            edge += chunk * width
        b = tl.load(values + second)
        a = bias + tl.sum(tl.reshape(sums, (chunk, width)), 0)
        code = tl.max(codes)
        while code > 0:  # loops over the operations that occur in this group; 0 is the identity
            a = tl.where(codes == code, operate(code, a, b), a)
            code = tl.max(tl.where(codes < code, codes, 0))
        tl.store(values + program.first_node + nodes, a)
        tl.debug_barrier()
        group = group + 1
        edge = end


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
    out = columns_of(results, n, tl.maximum(routing.n_classes, 1))
    columns = tl.arange(0, n_columns)
    row = tl.program_id(0).to(tl.int64)
    values = scratch + row * n_slots
    is_output = columns < routing.n_outputs
    tl.store(values, 0.0)
    while row < n:
        inputs = x + row * routing.n_values
        fate = admit(routing, inputs, span, bounds_each)
        outputs = tl.full((n_columns,), float("nan"), tl.float32)
        sure = tl.full((), 0, tl.int1)
        label = -1
        margin = tl.full((), float("nan"), tl.float32)
        number = 0
        macs = tl.full((), 0, tl.int64)
        while (fate == DEFERRED) & (number < routing.n_stages):
            slots = tl.load(program.output + number * routing.n_outputs + columns, is_output, 0)
            macs += tl.load(routing.macs + number)
            _read(program, routing, number, inputs, values, reads, pools)
            _run_stage(program, number, values, width, chunk)
            # These are nodes, so nothing writes to them before the barrier of the next `_read`.
            outputs = tl.load(values + slots, is_output, -INF)
            sure, label, margin = verdict(routing, number, outputs, columns)
            fate = tl.where(sure, SETTLED, fate)
            number = number + 1
        write(routing, out, row, number - 1, (sure, label, margin), outputs, columns, macs)
        tl.store(out.fate + row, fate)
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
    n_scores = tl.maximum(routing.n_classes, 1)
    columns = tl.arange(0, n_columns)
    out = columns_of(results, n, n_scores)
    place = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + place)
    mask = (columns < n_outputs) & (columns <= n_scores)
    scores = tl.load(outputs + place * n_outputs + columns, mask, -INF)
    macs = tl.load(out.macs + row) + tl.load(routing.macs + number)
    sure, label, margin = verdict(routing, number, scores, columns)
    write(routing, out, row, number, (sure, label, margin), scores, columns, macs)
    tl.store(out.fate + row, SETTLED, sure)


class Variant(NamedTuple):
    """The constants of a binary. Everything else is read from the table, so many cascades share one."""

    n_columns: int
    span: int
    bounds_each: bool
    pools: bool

    @classmethod
    def of(cls, n_classes: int, n_values: int, n_bounds: int, pools: bool) -> "Variant":
        """Choose the variant for a cascade, from the fields of its `Routing`."""
        span = LONG_SPAN if n_values >= LONG_SPAN and n_bounds == 1 else SHORT_SPAN
        return cls(max(32, triton.next_power_of_2(n_classes + 1)), span, n_bounds > 1, pools)


def _launcher(kernel: Any, examples: tuple[Any, ...], constants: tuple[Any, ...], warps: int) -> Any:
    """Compile a kernel, and return a function that launches it without Triton's slow dispatch."""
    binary = kernel.warmup(*examples, *constants, grid=(1,), num_warps=warps, enable_reflect_ftz=False)
    binary = binary or kernel  # Triton's interpreter makes no binary
    binary[1, 1, 1]  # loads the binary, so that a failure to load shows here
    return lambda blocks, *arguments: binary[blocks, 1, 1](*arguments, *constants)


class Kernels:
    """The compiled kernels for one device, which must be the current device in each call.

    The constructor compiles them, and lets any error from Triton through.
    """

    def __init__(self, device: torch.device, variant: Variant) -> None:
        self.device = device
        self.width = WIDTH
        whole, floats, raw = torch.int64, torch.float32, torch.uint8
        constants = (WIDTH, CHUNK, READS, *variant)
        self._run: Callable[..., None] = _launcher(_run, (whole, floats, raw, floats, 0, 0), constants, WARPS)
        self._record = _launcher(_record, (whole, floats, raw, whole, 0, 0, 0), (variant.n_columns,), 1)
        on_gpu = device.type == "cuda"
        processors = torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 1
        self._blocks = BLOCKS_PER_PROCESSOR * processors

    def table_of(self, program: Program, routing: Routing) -> tuple[Tensor, list[Any]]:
        """Pack both tuples into one int64 tensor, in which an array is represented by its address.

        The second result holds the arrays on the device. The caller must keep it alive.
        """
        parts = [
            torch.from_numpy(part).contiguous().to(self.device) if isinstance(part, np.ndarray) else part
            for part in (*program, *routing)
        ]
        entries = [part.data_ptr() if isinstance(part, Tensor) else int(part) for part in parts]
        return torch.tensor(entries, device=self.device), parts

    def run(self, table: Tensor, n_slots: int, x: Tensor, results: Tensor) -> None:
        """Run the program on `x`, a float32 batch that is not empty, and write to `results`."""
        n = x.shape[0]
        blocks = min(n, self._blocks, MAX_SCRATCH // n_slots or 1)
        self._run(blocks, table, x, results, x.new_empty(blocks * n_slots), n, n_slots)

    def record(
        self, table: Tensor, number: int, outputs: Tensor, rows: Tensor, results: Tensor, n: int
    ) -> None:
        """Write into `results` the `outputs`, `[len(rows), outputs]`, of a model outside the program.

        `number` is the model's position in the cascade. It ran on these `rows` of a batch of `n`.
        """
        self._record(rows.shape[0], table, outputs, results, rows, n, outputs.shape[1], number)

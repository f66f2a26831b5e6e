"""The fast path: all nodes of all graphs sorted by depth, each depth one sparse-times-dense product.

Values are `[rows, samples]`: the inputs, stored once, then a row of ones, then the nodes. A bias is an edge
from the row of ones, so one vector of `numbers` holds every weight and bias.
"""

import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuroevo.nets.activations import ACTIVATIONS, IDENTITY, KERNELS, LONE_SIGMOID, SIGMOID
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.cuda_product import cuda_product
from neuroevo.nets.topology import depths, stable_order, starts_of

warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)", module=__name__)

# On a CPU the population runs in parts of about this many nodes, one after another in the same memory, and a
# depth in slabs. So values and sums stay in the cache and need no fresh pages.
CPU_PART, CPU_SLAB = 4096, 4096
HUGE_BYTES = 2**22  # NumPy asks for huge pages from this size on


def tile_size(n_rows: int, device: torch.device) -> int:
    """Samples to run at once: few enough for a CPU's cache, or for a modest share of a card's memory."""
    values, largest = (2**20, 2**10) if device.type == "cpu" else (2**26, 2**14)
    return min(max(values // n_rows // 128 * 128, 128), largest)


class Bags(NamedTuple):
    """A block of a sparse matrix: its columns, where each row starts, and its part of the numbers."""

    columns: Tensor
    offsets: Tensor
    span: slice

    def times(self, numbers: Tensor, dense: Tensor) -> Tensor:
        weights = numbers[self.span]
        if dense.is_cuda and (total := cuda_product(self.columns, self.offsets, weights, dense)) is not None:
            return total
        # F.embedding_bag(mode="sum", include_last_offset=True), whose checks take as long as a small net.
        return torch.embedding_bag(dense, self.columns, self.offsets, False, 0, False, weights, True)[0]


class Level(NamedTuple):
    """Nodes that do not read each other, in runs of one activation."""

    rows: slice
    bags: Bags
    sizes: list[int]
    codes: list[int]  # positions in KERNELS

    def runs(self, block: Tensor) -> Sequence[Tensor]:
        return block.split_with_sizes(self.sizes) if len(self.sizes) > 1 else (block,)

    def activate(self, total: Tensor, blocks: Iterator[Tensor]) -> None:
        for code, run in zip(self.codes, self.runs(total), strict=True):
            KERNELS[code].apply(run, next(blocks))


class Part(NamedTuple):
    """Some whole members. Its `levels` and `outputs` number its nodes as if they were the only ones."""

    levels: list[Level]
    sizes: list[int]  # of the inputs, the ones, each run, and the rows that only a larger part needs
    outputs: Tensor | None  # None: they are the last level's sums
    span: slice  # its share of the population's outputs

    def run(self, numbers: Tensor, values: Tensor, blocks: Iterator[Tensor]) -> Tensor:
        *earlier, last = self.levels
        for level in earlier:
            level.activate(level.bags.times(numbers, values), blocks)
        total = last.bags.times(numbers, values)
        if self.outputs is None:
            return total
        last.activate(total, blocks)
        return values.index_select(0, self.outputs)


class Schedule:
    """The structure of a batch of graphs, on one device. It holds no weights.

    `tile` is the number of samples that one `trace` should be given. A net that always runs `alone` need
    not round as it would in company.
    """

    def __init__(
        self, graphs: GraphBatch, device: torch.device, alone: bool = False, in_parts: bool | None = None
    ) -> None:
        self.device, self.n_inputs = device, graphs.n_inputs
        self.first_node = first = graphs.n_inputs + 1
        n_nodes = len(graphs.bias)
        self.n_rows = first + n_nodes
        self.in_parts = device.type == "cpu" if in_parts is None else in_parts
        part_nodes, slab = (CPU_PART, CPU_SLAB) if self.in_parts else (n_nodes, n_nodes)
        part_of = graphs.node_starts[:-1] // part_nodes
        part = part_of[graphs.node_owner]

        source, target = graphs.joint_edges
        depth = depths(source, target, graphs.n_inputs + n_nodes)[graphs.n_inputs :]
        stage = part * (depth.max() + 2) + depth
        by_stage = stable_order(stage * len(ACTIVATIONS) + graphs.activation)
        self.row_of = np.arange(graphs.n_inputs + n_nodes)
        self.row_of[graphs.n_inputs + by_stage] = first + np.arange(n_nodes)

        columns = np.concatenate([self.row_of[source], np.full(n_nodes, graphs.n_inputs)])
        rows = np.concatenate([self.row_of[target], self.row_of[graphs.n_inputs :]])
        # numbers = concatenate([graphs.weight, graphs.bias])[order]
        self.order = stable_order(rows * self.n_rows + columns)
        self._columns = columns[self.order]
        self._starts = starts_of(np.bincount(rows, minlength=self.n_rows))
        self._outputs = self.row_of[graphs.joint_outputs]

        # Nodes that pruning left without sources can run with the first depth, unless it reads them.
        if not depth.all() and not (depth[target[source >= graphs.n_inputs] - graphs.n_inputs] == 1).any():
            stage += depth == 0
        stage, codes = stage[by_stage], graphs.activation[by_stage]
        if alone:
            codes[codes == SIGMOID] = LONE_SIGMOID
        members = _runs(part_of)
        self._part_rows = first + int(max(graphs.node_starts[b] - graphs.node_starts[a] for a, b in members))
        self._parts = []
        for low, high in members:
            nodes = slice(*graphs.node_starts[[low, high]].tolist())
            outputs = slice(low * graphs.n_outputs, high * graphs.n_outputs)
            self._parts.append(self._part(nodes, outputs, stage[nodes], codes[nodes], slab))
        self.tile, self._part_tile = tile_size(self.n_rows, device), tile_size(self._part_rows, device)

    def _part(self, nodes: slice, outputs: slice, stage: np.ndarray, codes: np.ndarray, slab: int) -> Part:
        first, shift = self.first_node, nodes.start
        levels = []
        for begin, end in _runs(stage):
            for low in range(begin, end, slab):
                high = min(low + slab, end)
                rows, runs = slice(first + shift + low, first + shift + high), _runs(codes[low:high])
                levels.append(
                    Level(
                        rows,
                        self._bags(self._columns, self._starts, rows, shift),
                        [stop - start for start, stop in runs],
                        [int(codes[low + start]) for start, _ in runs],
                    )
                )
        last, places = levels[-1], self._outputs[outputs]
        linear = last.codes == [IDENTITY]
        direct = linear and np.array_equal(places, np.arange(last.rows.start, last.rows.stop))
        sizes = [size for level in levels for size in level.sizes]
        spare = self._part_rows - first - len(codes)
        return Part(
            levels,
            [self.n_inputs, 1, *sizes, spare],
            None if direct else self._indices(places - shift),
            outputs,
        )

    def _bags(self, columns: np.ndarray, starts: np.ndarray, rows: slice, shift: int = 0) -> Bags:
        """These rows of a CSR matrix, with the columns of nodes moved `shift` to the left."""
        span = slice(int(starts[rows.start]), int(starts[rows.stop]))
        columns, offsets = columns[span].astype(np.int32), starts[rows.start : rows.stop + 1] - span.start
        if shift:
            columns -= (columns >= self.first_node) * np.int32(shift)
        return Bags(self._indices(columns), self._indices(offsets), span)

    def _indices(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array.astype(np.int32, copy=False), device=self.device)

    def forward(self, numbers: Tensor, x: Tensor) -> Tensor:
        """The outputs, `[P * outputs, samples]`, for `x`, `[samples, inputs]`."""
        n, tile, height = x.shape[0], self._part_tile, self._part_rows
        if len(self._parts) == 1 and 0 < n <= tile:
            part, values = self._parts[0], numbers.new_empty(height, n)
            return part.run(numbers, values, _loaded(values, part.sizes, x))
        outputs, memory = _result(numbers, len(self._outputs), n), numbers.new_empty(height * min(tile, n))
        for start in range(0, n, tile):
            rows = x[start : start + tile]
            values = memory[: height * len(rows)].view(height, len(rows))
            _loaded(values, self._parts[0].sizes, rows)
            for part in self._parts:
                blocks = iter(values.split_with_sizes(part.sizes)[2:])
                outputs[part.span, start : start + tile] = part.run(numbers, values, blocks)
        return outputs

    @cached_property
    def outputs(self) -> Tensor:
        """`[P * outputs]`: their rows in a trace."""
        return torch.as_tensor(self._outputs, device=self.device)

    @cached_property
    def _all(self) -> Bags:
        return self._bags(self._columns, self._starts, slice(self.first_node, self.n_rows))

    @cached_property
    def _levels(self) -> list[Level]:
        """Those of all parts, for values in which every node has a row of its own."""
        return [
            level._replace(bags=level.bags._replace(columns=self._all.columns[level.bags.span]))
            for part in self._parts
            for level in part.levels
        ]

    @cached_property
    def _run_sizes(self) -> list[int]:
        return [size for level in self._levels for size in level.sizes]

    def trace(self, numbers: Tensor, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The values, and each level's sums before activation."""
        values, sums = numbers.new_empty(self.n_rows, x.shape[0]), []
        blocks = _loaded(values, [self.n_inputs, 1, *self._run_sizes], x)
        for level in self._levels:
            sums.append(level.bags.times(numbers, values))
            level.activate(sums[-1], blocks)
        return values, sums

    @cached_property
    def _readers(self) -> np.ndarray:
        """For each of the numbers, the node whose sum it enters."""
        return np.repeat(np.arange(self.n_rows) - self.first_node, np.diff(self._starts))

    @cached_property
    def _transposed(self) -> tuple[Tensor, Tensor, list[Bags]]:
        """The edges that leave each level, the places of their numbers, and which are no real edges.

        Each output has one more, of weight 1, to a row past the nodes that holds its upstream gradient.
        """
        inner = np.flatnonzero(self._columns >= self.first_node)
        columns = np.concatenate([self._columns[inner], self._outputs])
        beyond = self.n_rows - self.first_node + np.arange(len(self._outputs))
        order, starts = stable_order(columns), starts_of(np.bincount(columns, minlength=self.n_rows))
        readers = np.concatenate([self._readers[inner], beyond])[order]
        return (
            self._indices(np.concatenate([inner, np.zeros_like(beyond)])[order]),
            torch.as_tensor(np.flatnonzero(order >= len(inner)), device=self.device),
            [self._bags(readers, starts, level.rows) for level in self._levels],
        )

    def deltas(self, numbers: Tensor, values: Tensor, sums: list[Tensor], upstream: Tensor) -> Tensor:
        """`[nodes, samples]`: the gradient at each node's sum, from that at the outputs."""
        places, added, leaving = self._transposed
        transposed = numbers.index_select(0, places).index_fill_(0, added, 1)
        n_nodes = self.n_rows - self.first_node
        delta = values.new_empty(n_nodes + len(upstream), values.shape[1])
        *blocks, beyond = delta.split_with_sizes([*self._run_sizes, len(upstream)])
        beyond.copy_(upstream)
        activated = list(values.split_with_sizes([self.first_node, *self._run_sizes]))
        for level, bags, total in zip(self._levels[::-1], leaving[::-1], sums[::-1], strict=True):
            runs = zip(level.codes, level.runs(bags.times(transposed, delta)), level.runs(total), strict=True)
            for code, arriving, argument in reversed(list(runs)):
                KERNELS[code].chain(arriving, argument, activated.pop(), blocks.pop())
        return delta[:n_nodes]

    def number_gradient(self, values: Tensor, delta: Tensor) -> Tensor:
        return sampled_products(self._all.offsets, self._all.columns, delta, values)

    @cached_property
    def _from_inputs(self) -> tuple[Tensor, Bags]:
        reading = np.flatnonzero(self._columns < self.n_inputs)
        order = reading[stable_order(self._columns[reading])]
        starts = starts_of(np.bincount(self._columns[reading], minlength=self.n_inputs))
        return self._indices(order), self._bags(self._readers[order], starts, slice(0, self.n_inputs))

    def input_gradient(self, numbers: Tensor, delta: Tensor) -> Tensor:
        """`[samples, inputs]`."""
        order, bags = self._from_inputs
        return bags.times(numbers.index_select(0, order), delta).T


def sampled_products(offsets: Tensor, columns: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The entries of `left @ right.T` at the places of a CSR pattern, without computing the others."""
    zeros, shape = left.new_zeros(len(columns)), (len(left), len(right))
    pattern = torch.sparse_csr_tensor(
        offsets, columns, zeros, shape, device=left.device, check_invariants=False
    )
    return torch.sparse.sampled_addmm(pattern, left, right.T, beta=0).values()


def _result(like: Tensor, height: int, width: int) -> Tensor:
    """An empty matrix. A large one is quicker to fill in huge pages, which torch does not ask for."""
    if not like.is_cpu or height * width * like.itemsize < HUGE_BYTES:
        return like.new_empty(height, width)
    return torch.from_numpy(np.empty((height, width * like.itemsize), dtype=np.uint8)).view(like.dtype)


def _loaded(values: Tensor, sizes: list[int], x: Tensor) -> Iterator[Tensor]:
    """Write `x` and the ones into `values`, and give the blocks that follow them."""
    inputs, ones, *blocks = values.split_with_sizes(sizes)
    inputs.unsqueeze(0).copy_(x.t())  # torch transposes a plain matrix on one thread only
    ones.fill_(1)
    return iter(blocks)


def _runs(ordered: np.ndarray) -> list[tuple[int, int]]:
    """The (begin, end) of each run of equal values."""
    return list(pairwise([0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(ordered)]))

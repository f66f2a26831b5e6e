"""The fast path: all nodes of all graphs sorted by depth, each depth one sparse-times-dense product.

Values are `[rows, samples]`: the inputs, stored once, then a row of ones, then the nodes. A bias is an edge
from the row of ones, so one vector of `numbers` holds every weight and bias.
"""

import warnings
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuroevo.nets.activations import ACTIVATIONS, IDENTITY
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.topology import depths, starts_of

warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)", module=__name__)

CPU_SLAB = 1024


def tile_size(n_rows: int, device: torch.device) -> int:
    """Samples to run at once: few enough for a CPU's cache, or for a modest share of a card's memory."""
    values, largest = (2**20, 2**10) if device.type == "cpu" else (2**26, 2**14)
    return int(np.clip(values // n_rows // 128 * 128, 128, largest))


class Bags(NamedTuple):
    """A block of a sparse matrix: its columns, where each row starts, and its part of the numbers."""

    columns: Tensor
    offsets: Tensor
    span: slice

    def times(self, numbers: Tensor, dense: Tensor) -> Tensor:
        # F.embedding_bag(mode="sum", include_last_offset=True), whose checks take as long as a small net.
        weights = numbers[self.span]
        return torch.embedding_bag(dense, self.columns, self.offsets, False, 0, False, weights, True)[0]


class Level(NamedTuple):
    rows: slice
    bags: Bags
    runs: list[tuple[slice, int]]  # the level's nodes, grouped by activation


class Schedule:
    """The structure of a batch of graphs, on one device. It holds no weights."""

    def __init__(self, graphs: GraphBatch, device: torch.device) -> None:
        self.device, self.n_inputs = device, graphs.n_inputs
        self.first_node = first = graphs.n_inputs + 1
        n_nodes = len(graphs.bias)
        self.n_rows = first + n_nodes

        source, target = graphs.joint_edges
        depth = depths(source, target, graphs.n_inputs + n_nodes)[graphs.n_inputs :]
        group = depth * len(ACTIVATIONS) + graphs.activation
        by_group = np.argsort(group, kind="stable")
        self.row_of = np.arange(graphs.n_inputs + n_nodes)
        self.row_of[graphs.n_inputs + by_group] = first + np.arange(n_nodes)

        columns = np.concatenate([self.row_of[source], np.full(n_nodes, graphs.n_inputs)])
        rows = np.concatenate([self.row_of[target], self.row_of[graphs.n_inputs :]])
        # numbers = concatenate([graphs.weight, graphs.bias])[order]
        self.order = np.argsort(rows * self.n_rows + columns, kind="stable")
        self._columns, self._rows = columns[self.order], rows[self.order]
        starts = starts_of(np.bincount(rows, minlength=self.n_rows))
        self.outputs = torch.as_tensor(self.row_of[graphs.joint_outputs], device=device)
        self._all = self._bags(self._columns, starts, slice(first, self.n_rows))

        self.levels = []
        # Nodes that pruning left without sources can run with the first depth, unless it reads them.
        if not ((source >= graphs.n_inputs) & (depth[target - graphs.n_inputs] == 1)).any():
            depth = np.maximum(depth, 1)
        codes = graphs.activation[by_group].astype(np.int64)
        # On a CPU a depth is cut into slabs, whose sums stay in the cache and need no fresh pages.
        slab = np.arange(n_nodes) // (CPU_SLAB if device.type == "cpu" else n_nodes)
        for begin, end in _runs(depth[by_group] + slab):
            runs = [(slice(low, high), int(codes[begin + low])) for low, high in _runs(codes[begin:end])]
            span = slice(first + begin, first + end)
            self.levels.append(Level(span, self._bags(self._columns, starts, span), runs))
        sizes = (run.stop - run.start for level in self.levels for run, _ in level.runs)
        self._run_sizes = [self.n_inputs, 1, *sizes]
        self.tile = tile_size(self.n_rows, device)
        last, outputs = self.levels[-1], self.row_of[graphs.joint_outputs]
        self._ends_in_outputs = np.array_equal(outputs, np.arange(last.rows.start, last.rows.stop)) and all(
            code == IDENTITY for _, code in last.runs
        )

    def _bags(self, columns: np.ndarray, starts: np.ndarray, rows: slice) -> Bags:
        span = slice(int(starts[rows.start]), int(starts[rows.stop]))
        offsets = starts[rows.start : rows.stop + 1] - span.start
        return Bags(self._indices(columns[span]), self._indices(offsets), span)

    def _indices(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array.astype(np.int32), device=self.device)

    def forward(self, numbers: Tensor, x: Tensor, values: Tensor, sums: list[Tensor] | None = None) -> Tensor:
        """The outputs, `[P * outputs, samples]`, for `x`, `[samples, inputs]`; it works in `values`.

        With `sums`, which collects what `deltas` needs, all of `values` is filled.
        """
        inputs, ones, *blocks = values.split_with_sizes(self._run_sizes)
        inputs.unsqueeze(0).copy_(x.t())  # torch transposes a plain matrix on one thread only
        ones.fill_(1)
        block = iter(blocks)
        for level in self.levels:
            total = level.bags.times(numbers, values)
            if sums is not None:
                sums.append(total)
            elif self._ends_in_outputs and level is self.levels[-1]:
                return total
            for run, code in level.runs:
                ACTIVATIONS[code].apply(total[run] if len(level.runs) > 1 else total, next(block))
        return values.index_select(0, self.outputs)

    def trace(self, numbers: Tensor, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The values, and each level's sums before activation."""
        values = numbers.new_empty(self.n_rows, x.shape[0])
        sums: list[Tensor] = []
        self.forward(numbers, x, values, sums)
        return values, sums

    @cached_property
    def _transposed(self) -> tuple[Tensor, list[Bags]]:
        """The edges that leave each level."""
        inner = np.flatnonzero(self._columns >= self.first_node)
        order = inner[np.argsort(self._columns[inner], kind="stable")]
        starts = starts_of(np.bincount(self._columns[inner], minlength=self.n_rows))
        readers = self._rows[order] - self.first_node
        return self._indices(order), [self._bags(readers, starts, level.rows) for level in self.levels]

    def deltas(self, numbers: Tensor, values: Tensor, sums: list[Tensor], upstream: Tensor) -> Tensor:
        """`[nodes, samples]`: the gradient at each node's sum, from that at the outputs."""
        order, leaving = self._transposed
        transposed = numbers.index_select(0, order)
        delta = values.new_zeros(self.n_rows - self.first_node, values.shape[1])
        delta.index_copy_(0, self.outputs - self.first_node, upstream)
        for level, bags, total in zip(self.levels[::-1], leaving[::-1], sums[::-1], strict=True):
            block = delta[level.rows.start - self.first_node : level.rows.stop - self.first_node]
            if len(bags.columns):
                block += bags.times(transposed, delta)
            for run, code in level.runs:
                block[run].mul_(ACTIVATIONS[code].slope(total[run], values[level.rows][run]))
        return delta

    def number_gradient(self, values: Tensor, delta: Tensor) -> Tensor:
        return sampled_products(self._all.offsets, self._all.columns, delta, values)

    @cached_property
    def _from_inputs(self) -> tuple[Tensor, Bags]:
        reading = np.flatnonzero(self._columns < self.n_inputs)
        order = reading[np.argsort(self._columns[reading], kind="stable")]
        starts = starts_of(np.bincount(self._columns[reading], minlength=self.n_inputs))
        readers = self._rows[order] - self.first_node
        return self._indices(order), self._bags(readers, starts, slice(0, self.n_inputs))

    def input_gradient(self, numbers: Tensor, delta: Tensor) -> Tensor:
        """`[samples, inputs]`."""
        order, bags = self._from_inputs
        return bags.times(numbers.index_select(0, order), delta).T


def sampled_products(offsets: Tensor, columns: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The entries of `left @ right.T` at the places of a CSR pattern, without computing the others."""
    pattern = torch.sparse_csr_tensor(
        offsets, columns, left.new_zeros(len(columns)), (len(left), len(right)), check_invariants=False
    )
    return torch.sparse.sampled_addmm(pattern, left, right.T, beta=0).values()


def _runs(ordered: np.ndarray) -> list[tuple[int, int]]:
    """The (begin, end) of each run of equal values."""
    return list(pairwise([0, *(np.flatnonzero(np.diff(ordered)) + 1).tolist(), len(ordered)]))

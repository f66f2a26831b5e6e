"""The plan by which a population's forward and backward passes run as a few sparse products.

The nodes of all graphs are sorted by depth, and each depth is one product of a sparse and a dense matrix. The
dense matrix is `values`, `[rows, samples]`. Its rows are the shared inputs, a row of ones, and then the
nodes. A bias is an edge from the row of ones, so the one vector `numbers` holds every weight and bias.
"""

import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuroevo.nets.activation_codes import IDENTITY, N_CODES, SIGMOID
from neuroevo.nets.activations import KERNELS, LONE_SIGMOID
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.cuda_product import cuda_product
from neuroevo.nets.topology import depths, stable_order, starts_of

warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)", module=__name__)

# On a CPU the population runs in parts of about CPU_PART nodes, which reuse the same memory, and one depth is
# split into levels of at most CPU_SLAB nodes. Values and sums then stay in the cache and need no new pages.
CPU_PART = 4096
CPU_SLAB = 4096
HUGE_BYTES = 2**22  # NumPy asks for huge pages from this size on


def tile_size(n_rows: int, device: torch.device) -> int:
    """Return how many samples to run at once, to fit a CPU's cache or a small share of a GPU's memory."""
    values, largest = (2**20, 2**10) if device.type == "cpu" else (2**26, 2**14)
    return min(max(values // n_rows // 128 * 128, 128), largest)


class Bags(NamedTuple):
    """Some rows of a sparse matrix, in the CSR form that `embedding_bag` takes.

    `offsets` says where each row's `columns` begin, and `span` selects their weights from `numbers`.
    """

    columns: Tensor
    offsets: Tensor
    span: slice

    def times(self, numbers: Tensor, dense: Tensor) -> Tensor:
        """Multiply these rows by `dense`, `[columns, samples]`."""
        weights = numbers[self.span]
        if dense.is_cuda and (total := cuda_product(self.columns, self.offsets, weights, dense)) is not None:
            return total
        # This is F.embedding_bag(mode="sum", include_last_offset=True) without its slow argument checks.
        return torch.embedding_bag(dense, self.columns, self.offsets, False, 0, False, weights, True)[0]


class Level(NamedTuple):
    """Nodes that do not read each other, so one product computes all their sums.

    They are sorted into runs of one activation. Each run has an entry in `sizes` and in `codes`.
    """

    rows: slice
    bags: Bags
    sizes: list[int]
    codes: list[int]  # keys of KERNELS

    def runs(self, block: Tensor) -> Sequence[Tensor]:
        """Split this level's rows into its runs."""
        return block.split_with_sizes(self.sizes) if len(self.sizes) > 1 else (block,)

    def activate(self, total: Tensor, blocks: Iterator[Tensor]) -> None:
        """Apply each run's activation to the sums `total`, and write it into the next of `blocks`."""
        for code, run in zip(self.codes, self.runs(total), strict=True):
            KERNELS[code].apply(run, next(blocks))


class Part(NamedTuple):
    """Some members that run together. `levels` and `outputs` number the rows as if no others existed."""

    levels: list[Level]
    sizes: list[int]  # the rows of the inputs, the ones, each run, and the padding to the largest part
    outputs: Tensor | None  # their rows, or None if they are the last level's sums
    span: slice  # its share of the population's outputs

    def run(self, numbers: Tensor, values: Tensor, blocks: Iterator[Tensor]) -> Tensor:
        """Compute the nodes into `blocks`, which are views of `values`, and return the outputs."""
        *earlier, last = self.levels
        for level in earlier:
            level.activate(level.bags.times(numbers, values), blocks)
        total = last.bags.times(numbers, values)
        if self.outputs is None:
            return total
        last.activate(total, blocks)
        return values.index_select(0, self.outputs)


class Schedule:
    """The order of execution of a batch of graphs, on one device. It holds no weights.

    Args:
        graphs: the population, without delayed edges.
        device: where the index tensors are kept.
        alone: the net is never part of a population, so it need not round as it would in one.
        in_parts: whether to run the population in parts that fit the cache. By default a CPU does.

    Attributes:
        order: for each entry of `numbers`, its position in the graphs' weights and then biases.
        tile: the most samples that one call of `trace` should get.
    """

    def __init__(
        self, graphs: GraphBatch, device: torch.device, alone: bool = False, in_parts: bool | None = None
    ) -> None:
        self.device = device
        self.n_inputs = graphs.n_inputs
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
        by_stage = stable_order(stage * N_CODES + graphs.activation)
        self.row_of = np.arange(graphs.n_inputs + n_nodes)
        self.row_of[graphs.n_inputs + by_stage] = first + np.arange(n_nodes)

        columns = np.concatenate([self.row_of[source], np.full(n_nodes, graphs.n_inputs)])
        rows = np.concatenate([self.row_of[target], self.row_of[graphs.n_inputs :]])
        # numbers = concatenate([graphs.weight, graphs.bias])[order]
        self.order = stable_order(rows * self.n_rows + columns)
        self._columns = columns[self.order]
        self._starts = starts_of(np.bincount(rows, minlength=self.n_rows))
        self._outputs = self.row_of[graphs.joint_outputs]

        # Nodes without sources can run together with depth 1, unless a node of that depth reads them.
        if not depth.all() and not (depth[target[source >= graphs.n_inputs] - graphs.n_inputs] == 1).any():
            stage += depth == 0
        stage = stage[by_stage]
        codes = graphs.activation[by_stage]
        if alone:
            codes[codes == SIGMOID] = LONE_SIGMOID
        members = _runs(part_of)
        self._part_rows = first + int(max(graphs.node_starts[b] - graphs.node_starts[a] for a, b in members))
        self._parts = []
        for low, high in members:
            nodes = slice(*graphs.node_starts[[low, high]].tolist())
            outputs = slice(low * graphs.n_outputs, high * graphs.n_outputs)
            self._parts.append(self._part(nodes, outputs, stage[nodes], codes[nodes], slab))
        self.tile = tile_size(self.n_rows, device)
        self._part_tile = tile_size(self._part_rows, device)

    def _part(self, nodes: slice, outputs: slice, stage: np.ndarray, codes: np.ndarray, slab: int) -> Part:
        first = self.first_node
        shift = nodes.start
        levels = []
        for begin, end in _runs(stage):
            for low in range(begin, end, slab):
                high = min(low + slab, end)
                rows = slice(first + shift + low, first + shift + high)
                runs = _runs(codes[low:high])
                bags = self._bags(self._columns, self._starts, rows, shift)
                run_codes = [int(codes[low + start]) for start, _ in runs]
                levels.append(Level(rows, bags, [stop - start for start, stop in runs], run_codes))
        last = levels[-1]
        places = self._outputs[outputs]
        linear = last.codes == [IDENTITY]
        direct = linear and np.array_equal(places, np.arange(last.rows.start, last.rows.stop))
        sizes = [size for level in levels for size in level.sizes]
        spare = self._part_rows - first - len(codes)
        output_rows = None if direct else self._indices(places - shift)
        return Part(levels, [self.n_inputs, 1, *sizes, spare], output_rows, outputs)

    def _bags(self, columns: np.ndarray, starts: np.ndarray, rows: slice, shift: int = 0) -> Bags:
        """Cut `rows` out of a CSR matrix, and subtract `shift` from the columns that are nodes."""
        span = slice(int(starts[rows.start]), int(starts[rows.stop]))
        columns = columns[span].astype(np.int32)
        offsets = starts[rows.start : rows.stop + 1] - span.start
        if shift:
            columns -= (columns >= self.first_node) * np.int32(shift)
        return Bags(self._indices(columns), self._indices(offsets), span)

    def _indices(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array.astype(np.int32, copy=False), device=self.device)

    def forward(self, numbers: Tensor, x: Tensor) -> Tensor:
        """Run all nets without gradients, from `x`, `[samples, inputs]`, to `[P * outputs, samples]`."""
        n = x.shape[0]
        tile = self._part_tile
        height = self._part_rows
        if len(self._parts) == 1 and 0 < n <= tile:
            part = self._parts[0]
            values = numbers.new_empty(height, n)
            return part.run(numbers, values, _load_inputs(values, part.sizes, x))
        outputs = _empty_result(numbers, len(self._outputs), n)
        memory = numbers.new_empty(height * min(tile, n))
        for start in range(0, n, tile):
            rows = x[start : start + tile]
            values = memory[: height * len(rows)].view(height, len(rows))
            _load_inputs(values, self._parts[0].sizes, rows)
            for part in self._parts:
                blocks = iter(values.split_with_sizes(part.sizes)[2:])
                outputs[part.span, start : start + tile] = part.run(numbers, values, blocks)
        return outputs

    @cached_property
    def outputs(self) -> Tensor:
        """`[P * outputs]`: the rows of the outputs in the values that `trace` returns."""
        return torch.as_tensor(self._outputs, device=self.device)

    @cached_property
    def _all(self) -> Bags:
        return self._bags(self._columns, self._starts, slice(self.first_node, self.n_rows))

    @cached_property
    def _levels(self) -> list[Level]:
        """The levels of all parts, for values in which every node has a row of its own."""
        return [
            level._replace(bags=level.bags._replace(columns=self._all.columns[level.bags.span]))
            for part in self._parts
            for level in part.levels
        ]

    @cached_property
    def _run_sizes(self) -> list[int]:
        return [size for level in self._levels for size in level.sizes]

    def trace(self, numbers: Tensor, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Run all nets and keep what the backward pass needs.

        Returns:
            The values, `[rows, samples]`, and each level's sums before the activation.
        """
        values = numbers.new_empty(self.n_rows, x.shape[0])
        sums = []
        blocks = _load_inputs(values, [self.n_inputs, 1, *self._run_sizes], x)
        for level in self._levels:
            sums.append(level.bags.times(numbers, values))
            level.activate(sums[-1], blocks)
        return values, sums

    @cached_property
    def _readers(self) -> np.ndarray:
        """For each entry of `numbers`, the node whose sum it is part of."""
        return np.repeat(np.arange(self.n_rows) - self.first_node, np.diff(self._starts))

    @cached_property
    def _transposed(self) -> tuple[Tensor, Tensor, list[Bags]]:
        """The transposed weight matrix, which carries gradients backwards.

        Each output gets an extra edge of weight 1, to a row after the nodes that holds its upstream gradient.

        Returns:
            The position of each edge's weight in `numbers`, the positions of the extra edges, and the edges
                that leave each level.
        """
        inner = np.flatnonzero(self._columns >= self.first_node)
        columns = np.concatenate([self._columns[inner], self._outputs])
        beyond = self.n_rows - self.first_node + np.arange(len(self._outputs))
        order = stable_order(columns)
        starts = starts_of(np.bincount(columns, minlength=self.n_rows))
        readers = np.concatenate([self._readers[inner], beyond])[order]
        return (
            self._indices(np.concatenate([inner, np.zeros_like(beyond)])[order]),
            torch.as_tensor(np.flatnonzero(order >= len(inner)), device=self.device),
            [self._bags(readers, starts, level.rows) for level in self._levels],
        )

    def deltas(self, numbers: Tensor, values: Tensor, sums: list[Tensor], upstream: Tensor) -> Tensor:
        """Return the gradient at each node's sum, `[nodes, samples]`.

        `values` and `sums` come from `trace`. `upstream` is the outputs' gradient, `[P * outputs, samples]`.
        """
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
        """Return the gradient of `numbers`, from the results of `trace` and `deltas`."""
        return sampled_products(self._all.offsets, self._all.columns, delta, values)

    @cached_property
    def _from_inputs(self) -> tuple[Tensor, Bags]:
        """The edges that leave the inputs: their positions in `numbers`, and the transposed matrix."""
        reading = np.flatnonzero(self._columns < self.n_inputs)
        order = reading[stable_order(self._columns[reading])]
        starts = starts_of(np.bincount(self._columns[reading], minlength=self.n_inputs))
        return self._indices(order), self._bags(self._readers[order], starts, slice(0, self.n_inputs))

    def input_gradient(self, numbers: Tensor, delta: Tensor) -> Tensor:
        """Return the gradient of the inputs, `[samples, inputs]`, from the result of `deltas`."""
        order, bags = self._from_inputs
        return bags.times(numbers.index_select(0, order), delta).T


def sampled_products(offsets: Tensor, columns: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right.T` only at the entries of the CSR pattern `offsets` and `columns`."""
    zeros = left.new_zeros(len(columns))
    shape = (len(left), len(right))
    device = left.device
    pattern = torch.sparse_csr_tensor(offsets, columns, zeros, shape, device=device, check_invariants=False)
    return torch.sparse.sampled_addmm(pattern, left, right.T, beta=0).values()


def _empty_result(like: Tensor, height: int, width: int) -> Tensor:
    """Allocate a matrix. A large one comes from NumPy, whose huge pages are quicker to fill."""
    if not like.is_cpu or height * width * like.itemsize < HUGE_BYTES:
        return like.new_empty(height, width)
    return torch.from_numpy(np.empty((height, width * like.itemsize), dtype=np.uint8)).view(like.dtype)


def _load_inputs(values: Tensor, sizes: list[int], x: Tensor) -> Iterator[Tensor]:
    """Write `x` and the row of ones into `values`, and return the blocks of rows that follow them."""
    inputs, ones, *blocks = values.split_with_sizes(sizes)
    inputs.unsqueeze(0).copy_(x.t())  # torch transposes a plain matrix on one thread only
    ones.fill_(1)
    return iter(blocks)


def _runs(ordered: np.ndarray) -> list[tuple[int, int]]:
    """Return the (begin, end) of each run of equal values."""
    return list(pairwise([0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(ordered)]))

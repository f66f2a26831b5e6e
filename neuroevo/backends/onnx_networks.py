"""The evolved networks, and the pooling of their inputs, as ONNX operators."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neuroevo.backends.onnx_builder import Builder
from neuroevo.backends.onnx_operations import operated
from neuroevo.data.pooling import Pooling
from neuroevo.gp.formula import variable
from neuroevo.kernels.program import lower
from neuroevo.nets.graph import Graph
from neuroevo.nets.topology import depths

SIZES = (8, 12, 24, 48)  # the limits on a group's nodes that are tried
WIDENINGS = (1, 1.5, 2.25, 3.5, 5)  # the limits on its sources, as multiples of the most that one node has
FETCH_COST = 20  # the cost of gathering one source for a group, in MACs of a dense product
GROUP_COST = 100  # the cost of starting one group's product, in the same unit
SPARE_ROWS = 32  # keeping this many unused rows of a matrix is as fast as removing them
WORTHWHILE = 10_000  # a dense product with fewer MACs is as fast as starting the operators for groups


class Groups(NamedTuple):
    """A sparse layer as a stack of small dense matrices. Nodes with similar sources share a matrix."""

    sources: np.ndarray  # [groups, width]; padded with source 0
    weights: np.ndarray  # [groups, size, width]
    places: np.ndarray  # [nodes]: each node's position among the groups x size results

    @property
    def cost(self) -> int:
        """The estimated time of the layer, in MACs of a dense product."""
        return self.weights.size + FETCH_COST * self.sources.size + GROUP_COST * len(self.sources)


def grouped(matrix: np.ndarray) -> Groups | None:
    """Return the cheapest grouping of `[sources, nodes]` weights, or None if a dense product is as fast."""
    if matrix.size < WORTHWHILE:
        return None
    reads = matrix != 0
    most, read = max(int(reads.sum(0).max()), 1), max(int(reads.any(1).sum()), 1)
    widths = sorted({int(most * more) for more in WIDENINGS if most * more < read})
    shapes = [(matrix.shape[1], read), *((size, width) for size in SIZES for width in widths)]
    best = min((_grouped(matrix, reads, *shape) for shape in shapes), key=lambda groups: groups.cost)
    return best if best.cost < matrix.size else None


def _grouped(matrix: np.ndarray, reads: np.ndarray, size: int, width: int) -> Groups:
    """Put the nodes into groups of at most `size` nodes and `width` sources.

    Each group starts with the remaining node that has the most sources. It then takes in the nodes that add
    the fewest new sources.
    """
    degree, read_by = reads.sum(0), reads.T.copy()
    places = np.full(matrix.shape[1], -1)
    sources, weights = list[np.ndarray](), list[np.ndarray]()
    while (free := places < 0).any():
        members, held = list[int](), np.zeros(len(matrix), dtype=bool)
        node = int(np.where(free, degree, -1).argmax())
        missing = degree.copy()  # for each node, the number of its sources that the group lacks
        while len(members) < size and free[node] and np.count_nonzero(held) + missing[node] <= width:
            members.append(node)
            free[node] = False
            missing -= reads[read_by[node] & ~held].sum(0)
            held |= read_by[node]
            # In a tie, take the node with more sources, as those with few fit into any group.
            node = int(np.where(free, missing - degree / (width + 1), np.inf).argmin())
        places[members] = size * len(sources) + np.arange(len(members))
        spare = width - held.sum()
        sources.append(np.pad(np.flatnonzero(held), (0, spare)))
        weights.append(np.pad(matrix[held][:, members].T, ((0, size - len(members)), (0, spare))))
    return Groups(np.stack(sources), np.stack(weights), places)


def pooled(op: Builder, x: str, pooling: Pooling, sizes: Sequence[int]) -> str:
    """Pool `[N, channels, *sizes]` images, and flatten them to the `[N, inputs]` that the networks read."""
    cells = pooling.height, pooling.width
    kernel, rest = np.divmod(sizes, cells)
    if not rest.any():
        operator = "AveragePool" if pooling.kind == "mean" else "MaxPool"
        x = op(operator, x, kernel_shape=kernel.tolist(), strides=kernel.tolist())
    else:
        for axis, size, n_cells in zip((2, 3), sizes, cells, strict=True):
            x = _pooled_unevenly(op, x, pooling.kind, axis, size, n_cells)
    return op("Flatten", x, axis=1)


def _pooled_unevenly(op: Builder, x: str, kind: str, axis: int, size: int, n_cells: int) -> str:
    """Pool one axis with windows that differ in length and may overlap, which ONNX cannot do itself."""
    cell = np.arange(n_cells)[:, None]
    first, stop = cell * size // n_cells, -(-(cell + 1) * size // n_cells)
    if kind == "mean":
        shares = ((first <= np.arange(size)) & (np.arange(size) < stop)) / (stop - first)
        return op("MatMul", shares, x) if axis == 2 else op("MatMul", x, shares.T)
    # A short window repeats its last pixel, which leaves its maximum alone.
    windows = np.minimum(first + np.arange((stop - first).max()), stop - 1)
    return op("Max", *(op("Gather", x, pixels, axis=axis) for pixels in windows.T))


class _Values:
    """Records which ONNX matrix holds each slot of a program, and in which row.

    The batch is the last axis of each matrix, so that gathering a node's sources reads contiguous memory.
    """

    def __init__(self, op: Builder, n_slots: int) -> None:
        self._op = op
        self._matrices: list[tuple[str, int]] = []  # the name and the height of each
        self._matrix, self._row = np.zeros((2, n_slots), np.int64)

    def add(self, matrix: str, height: int, slots: np.ndarray, rows: np.ndarray | None = None) -> None:
        """Record that `matrix` holds these `slots`: in these `rows`, or else in order."""
        self._matrix[slots] = len(self._matrices)
        self._row[slots] = np.arange(height) if rows is None else rows
        self._matrices.append((matrix, height))

    def holding(self, slots: np.ndarray, trimmed: bool) -> tuple[str, int, np.ndarray]:
        """Return one matrix that holds all the `slots`, its height, and the row of each slot.

        With `trimmed`, the matrix holds few other rows.
        """
        numbers, rows = np.unique(self._matrix[slots]), self._row[slots]
        parts, start = [], 0
        for number in numbers.tolist() or [0]:
            matrix, height = self._matrices[number]
            own = self._matrix[slots] == number
            used, places = np.unique(rows[own], return_inverse=True)
            if (trimmed or len(numbers) > 1) and height > 2 * len(used) + SPARE_ROWS and len(used):
                matrix, height, rows[own] = self._op("Gather", matrix, used, axis=0), len(used), places
            parts.append(matrix)
            rows[own] += start
            start += height
        return self._op("Concat", *parts, axis=0) if len(parts) > 1 else parts[0], start, rows


def run_graphs(op: Builder, graphs: Sequence[Graph], features: str) -> str:
    """Run all `graphs` on `[N, inputs]` features, and return their `[N, graphs * outputs]` outputs.

    ONNX has no sparse product. So each layer is a dense product or, if that is cheaper, a stack of small
    ones.
    """
    program = lower(graphs, [((number,), variable(0)) for number in range(len(graphs))], width=1)
    first = program.first_node
    values = _Values(op, program.n_slots)
    target = np.repeat(np.arange(len(program.bias)), np.diff(program.first_edge))
    # A node runs as late as it can, so the outputs of all graphs come together in the last layer.
    lateness = depths(first + target, program.source.astype(np.int64), program.n_slots)[first:]
    values.add(op("Transpose", features), program.n_inputs, program.slot[program.read], program.read)
    for layer in np.unique(lateness)[::-1]:
        nodes = np.flatnonzero(lateness == layer)
        nodes = nodes[np.argsort(program.operation[nodes], kind="stable")]
        edges = lateness[target] == layer
        column = np.zeros(len(lateness), np.int64)
        column[nodes] = np.arange(len(nodes))
        codes, counts = np.unique(program.operation[nodes], return_counts=True)
        sources, height, rows = values.holding(program.source[edges], trimmed=len(codes) > 1)
        matrix, bias = np.zeros((height, len(nodes)), np.float32), program.bias[nodes]
        np.add.at(matrix, (rows, column[target[edges]]), program.weight[edges])
        if len(codes) == 1 and (groups := grouped(matrix)):
            total = op("Squeeze", operated(op, codes[0], _in_groups(op, sources, groups, bias)), [0])
            values.add(total, groups.weights[:, :, 0].size, first + nodes, groups.places)
            continue
        sums = op.split(op("Gemm", matrix.T, sources, bias[:, None]), counts, axis=0)
        for code, total in zip(codes, sums, strict=True):
            own = nodes[program.operation[nodes] == code]
            values.add(operated(op, code, total), len(own), first + own)
    outputs, height, rows = values.holding(program.output.ravel(), trimmed=False)
    in_order = np.array_equal(rows, np.arange(height))
    return op("Transpose", outputs if in_order else op("Gather", outputs, rows, axis=0))


def _in_groups(op: Builder, sources: str, groups: Groups, bias: np.ndarray) -> str:
    """Return the `[1, groups x size, N]` sums of a grouped layer.

    It is a grouped convolution, which a runtime can fuse with the bias and the activation.
    """
    n_groups, size, width = groups.weights.shape
    biases = np.zeros(n_groups * size, np.float32)
    biases[groups.places] = bias
    read = op("Gather", sources, groups.sources.reshape(1, -1), axis=0)
    return op("Conv", read, groups.weights.reshape(-1, width, 1), biases, group=n_groups)

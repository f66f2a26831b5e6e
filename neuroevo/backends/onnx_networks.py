"""The evolved networks and their pooling in ONNX operators."""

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

SIZES = (8, 12, 24, 48)  # a group's nodes, at most
WIDENINGS = (1, 1.5, 2.25, 3.5, 5)  # a group's sources, over those of the node that has most
FETCH_COST = 20  # of bringing a source to a group, in MACs of a dense product
GROUP_COST = 100  # of starting a group's product, likewise
SPARE_ROWS = 32  # carrying this many needless rows along takes no longer than leaving them out
WORTHWHILE = 10_000  # a dense product of fewer MACs takes no longer than starting the further operators


class Groups(NamedTuple):
    """A sparse layer as a stack of small dense matrices. Nodes that read much the same sources share one."""

    sources: np.ndarray  # [groups, width]; padded with source 0
    weights: np.ndarray  # [groups, size, width]
    places: np.ndarray  # [nodes]: where each stands among the groups x size results

    @property
    def cost(self) -> int:
        return self.weights.size + FETCH_COST * self.sources.size + GROUP_COST * len(self.sources)


def grouped(matrix: np.ndarray) -> Groups | None:
    """`matrix` is `[sources, nodes]`. None where the plain product should be as fast."""
    if matrix.size < WORTHWHILE:
        return None
    reads = matrix != 0
    most, read = max(int(reads.sum(0).max()), 1), max(int(reads.any(1).sum()), 1)
    widths = sorted({int(most * more) for more in WIDENINGS if most * more < read})
    shapes = [(matrix.shape[1], read), *((size, width) for size in SIZES for width in widths)]
    best = min((_grouped(matrix, reads, *shape) for shape in shapes), key=lambda one: one.cost)
    return best if best.cost < matrix.size else None


def _grouped(matrix: np.ndarray, reads: np.ndarray, size: int, width: int) -> Groups:
    """Each group starts from the widest node left, and takes in those that add the fewest sources."""
    degree, places, read_by = reads.sum(0), np.full(matrix.shape[1], -1), reads.T.copy()
    sources, weights = list[np.ndarray](), list[np.ndarray]()
    while (free := places < 0).any():
        members, held = list[int](), np.zeros(len(matrix), dtype=bool)
        node, missing = int(np.where(free, degree, -1).argmax()), degree.copy()
        while len(members) < size and free[node] and np.count_nonzero(held) + missing[node] <= width:
            members.append(node)
            free[node] = False
            missing -= reads[read_by[node] & ~held].sum(0)
            held |= read_by[node]
            # Of equals, the widest goes first, as narrow nodes fit anywhere.
            node = int(np.where(free, missing - degree / (width + 1), np.inf).argmin())
        places[members] = size * len(sources) + np.arange(len(members))
        spare, block = width - held.sum(), matrix[held][:, members].T
        sources.append(np.pad(np.flatnonzero(held), (0, spare)))
        weights.append(np.pad(block, ((0, size - len(members)), (0, spare))))
    return Groups(np.stack(sources), np.stack(weights), places)


def pooled(op: Builder, x: str, pooling: Pooling, sizes: Sequence[int]) -> str:
    """`[N, channels, *sizes]` to the `[N, inputs]` that the networks read."""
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
    """ONNX has no adaptive pooling, whose windows differ in length and may overlap."""
    cell = np.arange(n_cells)[:, None]
    first, stop = cell * size // n_cells, -(-(cell + 1) * size // n_cells)
    if kind == "mean":
        shares = ((first <= np.arange(size)) & (np.arange(size) < stop)) / (stop - first)
        return op("MatMul", shares, x) if axis == 2 else op("MatMul", x, shares.T)
    # A short window repeats its last pixel, which leaves its maximum alone.
    windows = np.minimum(first + np.arange((stop - first).max()), stop - 1)
    return op("Max", *(op("Gather", x, pixels, axis=axis) for pixels in windows.T))


class _Values:
    """Where each slot of a program stands: in which matrix, and at which of its rows.

    The batch is a matrix's last axis, so that picking out a node's sources copies runs of memory.
    """

    def __init__(self, op: Builder, n_slots: int) -> None:
        self._op, self._matrices = op, list[tuple[str, int]]()
        self._matrix, self._row = np.zeros((2, n_slots), np.int64)

    def add(self, matrix: str, height: int, slots: np.ndarray, rows: np.ndarray | None = None) -> None:
        self._matrix[slots] = len(self._matrices)
        self._row[slots] = np.arange(height) if rows is None else rows
        self._matrices.append((matrix, height))

    def holding(self, slots: np.ndarray, trimmed: bool) -> tuple[str, int, np.ndarray]:
        """One matrix with all of `slots`, its height, and their rows. If `trimmed`, it holds little else."""
        numbers, rows, parts, start = np.unique(self._matrix[slots]), self._row[slots], [], 0
        for number in numbers.tolist() or [0]:
            (matrix, height), own = self._matrices[number], self._matrix[slots] == number
            used, places = np.unique(rows[own], return_inverse=True)
            if (trimmed or len(numbers) > 1) and height > 2 * len(used) + SPARE_ROWS and len(used):
                matrix, height, rows[own] = self._op("Gather", matrix, used, axis=0), len(used), places
            parts.append(matrix)
            rows[own] += start
            start += height
        return self._op("Concat", *parts, axis=0) if len(parts) > 1 else parts[0], start, rows


def run_graphs(op: Builder, graphs: Sequence[Graph], features: str) -> str:
    """`[N, inputs]` to `[N, graphs * outputs]`.

    ONNX has no sparse product. A layer is a dense one or, where that is cheaper, a stack of small ones.
    """
    program = lower(graphs, [((number,), variable(0)) for number in range(len(graphs))], width=1)
    first, values = program.first_node, _Values(op, program.n_slots)
    target = np.repeat(np.arange(len(program.bias)), np.diff(program.first_edge))
    # A node runs as late as it can, so the outputs of all graphs come together in the last layer.
    lateness = depths(first + target, program.source.astype(np.int64), program.n_slots)[first:]
    values.add(op("Transpose", features), program.n_inputs, program.slot[program.read], program.read)
    for layer in np.unique(lateness)[::-1]:
        nodes = np.flatnonzero(lateness == layer)
        nodes = nodes[np.argsort(program.operation[nodes], kind="stable")]
        edges, column = lateness[target] == layer, np.zeros(len(lateness), np.int64)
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
    """`[1, groups x size, N]`. As a convolution, the products, the bias and the activation take one pass."""
    n_groups, size, width = groups.weights.shape
    biases = np.zeros(n_groups * size, np.float32)
    biases[groups.places] = bias
    read = op("Gather", sources, groups.sources.reshape(1, -1), axis=0)
    return op("Conv", read, groups.weights.reshape(-1, width, 1), biases, group=n_groups)

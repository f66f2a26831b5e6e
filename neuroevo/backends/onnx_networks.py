"""The evolved networks, their pooling and their formulas in ONNX operators."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from neuroevo.backends.lowering import Layers
from neuroevo.backends.onnx_builder import Builder
from neuroevo.data.pooling import Pooling
from neuroevo.gp.formula import CONSTANT, VARIABLE, variables_of
from neuroevo.gp.tree import Node, Tree, fold
from neuroevo.nets.activations import NAMES

GROUP_NODES = 16  # of a group, at most
WIDENINGS = (1, 1.5, 2.25)  # a group's sources, over those of the node that has most
FETCH_COST = 12  # of bringing a source to a group, in MACs of a dense product
SMALL_COST = 2  # of a MAC in a small product, likewise
WORTHWHILE = 50_000  # a dense product of fewer MACs takes no longer than starting the further operators
LARGEST = float(np.finfo(np.float32).max)
GATHER_COST = 60  # what onnxruntime takes to pick out one column's value, in MACs of a dense product
GATHERING_NODES = 200  # a larger net's groups pick their own inputs


class Groups(NamedTuple):
    """A sparse layer as a stack of small dense matrices. Nodes that read much the same sources share one."""

    sources: np.ndarray  # [groups, width]; padded with source 0
    weights: np.ndarray  # [groups, GROUP_NODES, width]
    places: np.ndarray  # [nodes]: where each stands among the groups x GROUP_NODES results

    @property
    def cost(self) -> int:
        return self.sources.size * (FETCH_COST + SMALL_COST * GROUP_NODES)


def grouped(matrix: np.ndarray) -> Groups | None:
    """`matrix` is `[sources, nodes]`. None where the plain product should be as fast."""
    reads = matrix != 0
    most = max(int(reads.sum(0).max()), 1)
    if matrix.size < WORTHWHILE or most * SMALL_COST >= len(matrix):
        return None
    best = min((_grouped(matrix, reads, int(most * more)) for more in WIDENINGS), key=lambda one: one.cost)
    return best if best.cost < matrix.size else None


def _grouped(matrix: np.ndarray, reads: np.ndarray, width: int) -> Groups:
    """Each group starts from the widest node left, and takes in those that add the fewest sources."""
    degree, places = reads.sum(0), np.full(matrix.shape[1], -1)
    sources, weights = list[np.ndarray](), list[np.ndarray]()
    while (free := places < 0).any():
        members, held = list[int](), np.zeros(len(matrix), dtype=bool)
        node, missing = int(np.where(free, degree, -1).argmax()), degree.copy()
        while len(members) < GROUP_NODES and free[node] and held.sum() + missing[node] <= width:
            members.append(node)
            free[node] = False
            missing -= reads[reads[:, node] & ~held].sum(0)
            held |= reads[:, node]
            # Of equals, the widest goes first, as narrow nodes fit anywhere.
            node = int(np.where(free, missing - degree / (width + 1), np.inf).argmin())
        places[members] = GROUP_NODES * len(sources) + np.arange(len(members))
        spare, block = width - held.sum(), matrix[:, members][held].T
        sources.append(np.pad(np.flatnonzero(held), (0, spare)))
        weights.append(np.pad(block, ((0, GROUP_NODES - len(members)), (0, spare))))
    return Groups(np.stack(sources), np.stack(weights), places)


def _bell(op: Builder, z: str) -> str:
    return op("Exp", op("Mul", op("Mul", z, z), -0.5))


def _nonzero(op: Builder, a: str) -> str:
    return op("Where", op("Equal", a, 0.0), 1.0, a)


ACTIVATIONS: dict[str, Callable[[Builder, str], str]] = {
    "identity": lambda op, z: z,
    "relu": lambda op, z: op("Relu", z),
    "sigmoid": lambda op, z: op("Sigmoid", z),
    "bipolar_sigmoid": lambda op, z: op("Tanh", op("Mul", z, 0.5)),
    "tanh": lambda op, z: op("Tanh", z),
    "gaussian": _bell,
    "gaussian_complement": lambda op, z: op("Sub", 1.0, _bell(op, z)),
    "step": lambda op, z: op("Ceil", op("Clip", z, 0.0, 1.0)),
    "sine": lambda op, z: op("Sin", z),
    "abs": lambda op, z: op("Abs", z),
    "ramp": lambda op, z: op("Clip", z, 0.0, 1.0),
    "bipolar_ramp": lambda op, z: op("Clip", z, -1.0, 1.0),
    "square": lambda op, z: op("Pow", op("Clip", z, -1.0, 1.0), 2.0),
    "cube": lambda op, z: op("Pow", op("Clip", z, -1.0, 1.0), 3.0),
    "exp": lambda op, z: op("Exp", op("Min", z, 1.0)),
}
FUNCTIONS: dict[str, Callable[..., str]] = {
    "add": lambda op, a, b: op("Add", a, b),
    "sub": lambda op, a, b: op("Sub", a, b),
    "mul": lambda op, a, b: op("Mul", a, b),
    "div": lambda op, a, b: op("Div", a, _nonzero(op, b)),
    "sin": lambda op, a: op("Sin", a),
    "cos": lambda op, a: op("Cos", a),
    "log": lambda op, a: op("Log", _nonzero(op, op("Abs", a))),
    "exp": lambda op, a: op("Exp", a),
    "tanh": lambda op, a: op("Tanh", a),
    "abs": lambda op, a: op("Abs", a),
    "min": lambda op, a, b: op("Min", a, b),
    "max": lambda op, a, b: op("Max", a, b),
}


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


class _Block(NamedTuple):
    """The inputs, or one layer's values."""

    value: str  # [N, width]; [width, N] if `turned`
    width: int
    column: np.ndarray  # where each of its numbers stands
    turned: bool = False


def run_layers(op: Builder, layers: Layers, features: str) -> str:
    """`[N, inputs]` to `[N, members * outputs]`.

    ONNX has no sparse product. A layer is a dense one or, where that is cheaper, a stack of small ones.
    """
    n_read, n_nodes = len(layers.reads), len(layers.bias)
    if n_read and n_read * (GATHER_COST + n_nodes) < layers.n_inputs * n_nodes and n_nodes < GATHERING_NODES:
        # GatherElements is about three times as fast as Gather along the last axis.
        read = op("GatherElements", features, op.filled(layers.reads, features), axis=1)
        blocks = [_Block(read, n_read, np.arange(n_read))]
    else:
        blocks = [_Block(features, layers.n_inputs, layers.reads)]
    block_of = np.searchsorted(layers.starts, layers.source, side="right")
    within = layers.source - np.concatenate([[0], layers.starts])[block_of]

    for start, stop in pairwise(layers.starts):
        nodes = slice(start - n_read, stop - n_read)
        arriving = (start <= layers.target) & (layers.target < stop)
        bias, codes, products = layers.bias[nodes], layers.activation[nodes], []
        for number in np.unique(block_of[arriving]):
            block, edges = blocks[number], arriving & (block_of == number)
            matrix = np.zeros((block.width, stop - start), np.float32)
            places = block.column[within[edges]], layers.target[edges] - start
            np.add.at(matrix, places, layers.weight[edges])
            products.append((block, matrix))
        uniform = len(products) == 1 and stop < layers.starts[-1] and (codes == codes[0]).all()
        if uniform and (groups := grouped(products[0][1])):
            blocks.append(_in_groups(op, products[0][0], groups, bias, NAMES[codes[0]]))
            continue
        total = op.constant(bias) if products else op.filled(bias, features)
        for block, matrix in products:
            total = op("Gemm", block.value, matrix, total, transA=int(block.turned))
        blocks.append(_Block(_activated(op, total, codes), len(bias), np.arange(len(bias))))
    return blocks[-1].value


def _in_groups(op: Builder, block: _Block, groups: Groups, bias: np.ndarray, activation: str) -> _Block:
    rows = block.value if block.turned else op("Transpose", block.value)
    biases = np.zeros((*groups.weights.shape[:2], 1), np.float32)
    biases.flat[groups.places] = bias
    total = op("Add", op("MatMul", groups.weights, op("Gather", rows, groups.sources, axis=0)), biases)
    value = op("Flatten", ACTIVATIONS[activation](op, total), axis=2)
    return _Block(value, biases.size, groups.places, turned=True)


def _activated(op: Builder, total: str, activation: np.ndarray) -> str:
    codes, counts = np.unique(activation, return_counts=True)
    parts = [ACTIVATIONS[NAMES[code]](op, z) for code, z in zip(codes, op.split(total, counts), strict=True)]
    return op("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]


def run_formula(op: Builder, formula: Tree, variables: Sequence[str]) -> str:
    """Overflow saturates, as in `formula.evaluate`."""

    def visit(node: Node, arguments: list[str]) -> str:
        if node.symbol == VARIABLE:
            return variables[node.value]
        if node.symbol == CONSTANT:
            return op.constant(min(max(float(node.value), -LARGEST), LARGEST))
        return op("Clip", FUNCTIONS[node.symbol](op, *arguments), -LARGEST, LARGEST)

    result = fold(formula, visit)
    return result if variables_of(formula) else op("Expand", result, op("Shape", variables[0]))

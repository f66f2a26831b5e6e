"""Quantised encoder layers as plain arrays, and the form in which the encoder kernel reads them.

`W` is the number of features of a token.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

LANES = 16  # the 4-byte words in a vector, and in a cache line
PANEL = 2 * LANES  # the outputs that are computed together. Every size is padded to a multiple of it
TILE_TOKENS = 12  # the tokens that are computed together
N_STEPS = 254  # between a token's smallest and largest level. The rounded zero point may take one more
SMALLEST_RANGE = 1e-20
KEEP_STEPS = 64  # a share of tokens is a multiple of 1 / 64, so that every runtime rounds the count alike
LEAST_IMPORTANCE = 1e-12  # is added to that of each token, so that every group has a mean
NEVER = 1e30  # the cost of a merge that is not allowed
N_PIECES = 2 * LANES  # an activation is computed as a parabola on each of so many intervals
FAR = 128.0  # from zero, where every activation is exactly straight


class Curve(NamedTuple):
    """A function that is a straight line further than `reach` from zero."""

    function: Callable[[float], float]
    reach: float


ACTIVATIONS = {
    "identity": Curve(lambda x: x, 4.0),
    "relu": Curve(lambda x: max(x, 0.0), 4.0),
    "gelu": Curve(lambda x: x / 2 * (1 + math.erf(x / math.sqrt(2))), 4.5),
    "gelu_tanh": Curve(
        lambda x: x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))), 4.5
    ),
    "silu": Curve(lambda x: x / 2 * (1 + math.tanh(x / 2)), 10.0),
    "tanh": Curve(math.tanh, 4.5),
}


class Dense(NamedTuple):
    """A dense layer in int8. It rounds `x * factors + shifts`, with a grid for each token's own range."""

    factors: np.ndarray  # [inputs]
    shifts: np.ndarray  # [inputs]
    levels: np.ndarray  # [inputs, outputs], int8
    scales: np.ndarray  # [outputs]
    biases: np.ndarray  # [outputs]


class Norm(NamedTuple):
    """A layer norm."""

    weights: np.ndarray  # [W]
    biases: np.ndarray  # [W]
    epsilon: float


class Int8Layer(NamedTuple):
    """One encoder layer. `compress.encoders.layers.EncoderLayer` explains what it computes."""

    query: Dense  # its results are already divided by the square root of `head_size`
    key_value: Dense  # all the keys, and then all the values. Its factors and shifts are those of `query`
    output: Dense
    attention_norm: Norm
    up: Dense
    down: Dense
    feed_forward_norm: Norm
    activation: str  # a key of `ACTIVATIONS`
    head_size: int
    pre_norm: bool
    n_leading: int
    keep_steps: int  # the share of the other tokens that are kept, times `KEEP_STEPS`

    @property
    def width(self) -> int:
        return len(self.attention_norm.weights)

    @property
    def n_heads(self) -> int:
        return len(self.query.scales) // self.head_size

    @property
    def n_neurons(self) -> int:
        return len(self.up.scales)

    def macs(self, n_tokens: int, n_kept: int) -> int:
        """Return the multiply-accumulate operations for a row of `n_tokens`, of which `n_kept` go on."""
        inner = self.n_heads * self.head_size
        merging = self.width * n_tokens**2 if 0 < self.keep_steps < KEEP_STEPS else 0
        return merging + (
            2 * self.width * (inner * (n_tokens + n_kept) + self.n_neurons * n_kept)
            + 2 * inner * n_tokens * n_kept
        )


def n_kept(n_tokens: int, n_leading: int, keep_steps: int) -> int:
    """Return how many of a row's real tokens a layer keeps. The share is rounded up."""
    return n_leading + ((n_tokens - n_leading) * keep_steps + KEEP_STEPS - 1) // KEEP_STEPS


PARTS = (  # in the order in which they are read, so that fetching ahead runs on into the next one
    "attention_norm",
    "feed_forward_norm",
    "activation",
    "key_value",
    "query",
    "output",
    "up",
    "down",
)
SIZES = ("width", "span", "n_heads", "head_span", "n_neurons", "pre_norm", "n_leading", "keep_steps")
# What the kernel knows of a layer: the address of each part, and its sizes. A *span* is a padded size.
RECORD = np.dtype([(name, np.int64) for name in (*PARTS, *SIZES)])


class PackedLayers:
    """A stack of layers in one block of memory.

    Attributes:
        records: one `RECORD` for each layer.

    Raises:
        ValueError: if the arrays do not fit together. The kernel itself checks no bounds.
    """

    def __init__(self, layers: Sequence[Int8Layer]) -> None:
        width = layers[0].width
        if any(layer.n_leading != layers[0].n_leading for layer in layers):
            raise ValueError("the encoder layers keep different leading tokens")
        parts = [_packed_layer(layer, width) for layer in layers]
        flat = [packed[name] for packed in parts for name in PARTS]
        self._words = aligned_words(sum(map(len, flat)))
        np.concatenate(flat, out=self._words)
        addresses = address_of(self._words) + np.cumsum([0, *map(len, flat[:-1])]).reshape(len(layers), -1)
        self.records = np.zeros(len(layers), RECORD)
        for number, layer in enumerate(layers):
            sizes = width, padded(width), layer.n_heads, padded(layer.head_size), padded(layer.n_neurons)
            self.records[number] = (
                *addresses[number],
                *sizes,
                layer.pre_norm,
                layer.n_leading,
                layer.keep_steps,
            )


def padded(size: int) -> int:
    """Round a size up to whole panels."""
    return -(-size // PANEL) * PANEL


def aligned_words(count: int) -> np.ndarray:
    """Return `count` words of zeros that begin at a cache line."""
    words = np.zeros(count + LANES, np.int32)
    return words[-address_of(words) % LANES :][:count]


def address_of(array: np.ndarray) -> int:
    """Return the number of the array's first word."""
    return array.ctypes.data // 4


def _packed_layer(layer: Int8Layer, width: int) -> dict[str, np.ndarray]:
    """Return the words of each of the `PARTS`."""
    can_rank = layer.n_heads > 0 or layer.keep_steps in (0, KEEP_STEPS)
    keeps_a_token = layer.n_leading > 0 or (layer.n_leading == 0 and layer.keep_steps == KEEP_STEPS)
    if not (
        can_rank and keeps_a_token and 0 <= layer.keep_steps <= KEEP_STEPS and width and layer.head_size > 0
    ):
        raise ValueError("an encoder layer has impossible sizes")
    features = 1, width
    heads = layer.n_heads, layer.head_size
    neurons = 1, layer.n_neurons
    return {
        "attention_norm": _packed_norm(layer.attention_norm, width),
        "feed_forward_norm": _packed_norm(layer.feed_forward_norm, width),
        "activation": _parabolas(ACTIVATIONS[layer.activation]),
        "key_value": packed_dense(layer.key_value, features, (2 * layer.n_heads, layer.head_size)),
        "query": packed_dense(layer.query, features, heads),
        "output": packed_dense(layer.output, heads, features),
        "up": packed_dense(layer.up, features, neurons),
        "down": packed_dense(layer.down, neurons, features),
    }


def _in_spans(array: np.ndarray, *axes: tuple[int, int]) -> np.ndarray:
    """Pad an array with zeros. Each axis is given as its number of groups, and the size of a group.

    An empty array stands for zeros.
    """
    shape = [count * padded(size) for count, size in axes]
    if not array.size:
        return np.zeros(shape, array.dtype)
    grouped = array.reshape([size for axis in axes for size in axis])
    padding = [amount for _, size in axes for amount in ((0, 0), (0, padded(size) - size))]
    return np.pad(grouped, padding).reshape(shape)


def _words(values: np.ndarray | Sequence[float]) -> np.ndarray:
    return np.asarray(values, np.float32).view(np.int32)


def _packed_norm(norm: Norm, width: int) -> np.ndarray:
    """Return the weights, the biases, and a vector that is filled with epsilon."""
    arrays = [_in_spans(array, (1, width)) for array in (norm.weights, norm.biases)]
    return _words(np.concatenate([*arrays, np.full(LANES, norm.epsilon)]))


def packed_dense(dense: Dense, inputs: tuple[int, int], outputs: tuple[int, int]) -> np.ndarray:
    """Return the factors and the shifts, and then the panels.

    A panel has the sums of the levels, the scales and the biases of `PANEL` outputs, and then their levels
    as `[inputs / 4, PANEL, 4]`.
    """
    levels = _in_spans(dense.levels.astype(np.int8, copy=False), inputs, outputs)
    n_inputs, n_outputs = levels.shape
    n_panels = n_outputs // PANEL
    columns = [_words(_in_spans(array, outputs)) for array in (dense.scales, dense.biases)]
    columns = [array.reshape(n_panels, PANEL) for array in (levels.sum(0, np.int32), *columns)]
    fours = np.stack([levels[byte::4] for byte in range(4)], 2).view(np.int32)
    by_panel = fours.reshape(n_inputs // 4, n_panels, PANEL).transpose(1, 0, 2)
    panels = np.concatenate([np.stack(columns, 1), by_panel], 1)
    rounding = [_words(_in_spans(array, inputs)) for array in (dense.factors, dense.shifts)]
    return np.concatenate([*rounding, panels.ravel()])


def _parabolas(activation: Curve) -> np.ndarray:
    """Return the `[3, N_PIECES]` coefficients, highest power first, and a vector of the pieces per unit.

    Zero is an end of two pieces. The first and the last piece go on for ever, and are straight.
    """
    length = activation.reach / (N_PIECES // 2 - 1)
    starts = (np.arange(N_PIECES) - N_PIECES // 2) * length
    x = starts[:, None] + length * (1 - np.cos(np.pi * np.array([1, 3, 5]) / 6)) / 2  # Chebyshev's nodes
    function = np.vectorize(activation.function)
    coefficients = np.linalg.solve(x[:, :, None] ** [2, 1, 0], function(x)[:, :, None])[:, :, 0]
    for piece, far in ((0, -FAR), (-1, FAR)):
        slope = (function(2 * far) - function(far)) / far
        coefficients[piece] = 0, slope, function(far) - slope * far
    return _words(np.concatenate([coefficients.T.ravel(), np.full(LANES, 1 / length)]))

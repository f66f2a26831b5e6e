"""Writing quantised encoder layers into an ONNX graph, and finding them there again.

Any runtime can run the graph. The last node of each layer also describes that layer in its `doc_string`, so
the kernel can take over the layer and its weights, which are stored only once.

Shapes: `N` rows, `T` tokens, and `W` features of a token.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from neuroevo.kernels.encoder_weights import KEEP_STEPS, N_STEPS, SMALLEST_RANGE, Dense, Int8Layer, Norm
from neuroevo.runtimes.onnx.graph import OnnxGraph

MARK = "neuroevo encoder: "  # begins each description
MASKED = -1e30  # the attention score of padding
LAST = np.array([-1])


class Tokens(NamedTuple):
    """The names of the `[N, T, W]` states, and of their `[N, T, 1]` boolean mask if rows may be padded."""

    x: str
    mask: str | None

    def declared(self, width: int) -> dict[str, ValueInfoProto]:
        """Return them by name, as inputs of a graph."""
        kinds = {self.x: (TensorProto.FLOAT, width), self.mask: (TensorProto.BOOL, 1)}
        return {
            name: helper.make_tensor_value_info(name, kind, [None, None, size])
            for name, (kind, size) in kinds.items()
            if name
        }


class StoredLayer(NamedTuple):
    """A layer that was found in a graph."""

    layer: Int8Layer
    inputs: Tokens
    outputs: Tokens


def _gelu_tanh(op: OnnxGraph, x: str) -> str:
    inner = op("Mul", op("Add", op("Mul", op("Mul", x, x), 0.044715), 1.0), op("Mul", x, np.sqrt(2 / np.pi)))
    return op("Mul", op("Mul", x, op("Add", op("Tanh", inner), 1.0)), 0.5)


ACTIVATIONS: dict[str, Callable[[OnnxGraph, str], str]] = {
    "identity": lambda op, x: x,
    "relu": lambda op, x: op("Relu", x),
    "gelu": lambda op, x: op("Mul", op("Mul", x, op("Add", op("Erf", op("Div", x, np.sqrt(2))), 1.0)), 0.5),
    "gelu_tanh": _gelu_tanh,
    "silu": lambda op, x: op("Mul", x, op("Sigmoid", x)),
    "tanh": lambda op, x: op("Tanh", x),
}


def with_names(op: OnnxGraph, part: Any) -> Any:
    """Add the arrays of a `Int8Layer` or of a part of one to the graph, and return it with their names."""
    if isinstance(part, np.ndarray):
        return op.constant(part)
    return part._make(with_names(op, field) for field in part) if isinstance(part, tuple) else part


def write_norm(op: OnnxGraph, norm: Norm, x: str) -> str:
    return op("LayerNormalization", x, norm.weights, norm.biases, axis=-1, epsilon=norm.epsilon)


def write_dense(op: OnnxGraph, x: str, *layers: Dense) -> list[str]:
    """Apply dense layers that round their input alike. They must be the result of `with_names`."""
    x = op("Add", op("Mul", x, layers[0].factors), layers[0].shifts)
    low = op("Min", op("ReduceMin", x, LAST), 0.0)
    high = op("Max", op("ReduceMax", x, LAST), 0.0)
    scale = op("Mul", op("Add", op("Sub", high, low), SMALLEST_RANGE), 1 / N_STEPS)
    first_level = op("Round", op("Div", low, scale))
    levels = op("QuantizeLinear", op("Sub", op("Div", x, scale), first_level), 1.0, np.uint8(0))
    results = []
    for layer in layers:
        weights: Any = layer.levels
        sums = op("Cast", op("MatMulInteger", levels, weights, np.uint8(0), np.int8(0)), to=TensorProto.FLOAT)
        offsets = op("MatMul", first_level, op.constants[weights].sum(0, np.float32, keepdims=True))
        scaled = op("Mul", op("Mul", op("Add", sums, offsets), scale), layer.scales)
        results.append(op("Add", scaled, layer.biases))
    return results


def described(op: OnnxGraph, x: str, description: dict[str, Any], output: str | None = None) -> str:
    """Add a node that passes `x` on and holds a description, which `descriptions` finds."""
    output = op("Identity", x, output=output)
    op.nodes[-1].doc_string = MARK + json.dumps(description)
    return output


def descriptions(graph: OnnxGraph, key: str) -> list[tuple[str, dict[str, Any]]]:
    """Return the output and the description of each node whose description has this key."""
    marked = (node for node in graph.nodes if node.doc_string.startswith(MARK))
    found = ((node.output[0], json.loads(node.doc_string.removeprefix(MARK))) for node in marked)
    return [(output, description) for output, description in found if key in description]


def with_arrays(graph: OnnxGraph, kind: Any, fields: list[Any]) -> Any:
    """Undo `with_names` for a `Dense` or a `Norm`. An array that no node reads comes back empty."""
    return kind(
        *(graph.constants.get(name, np.zeros(0)) if isinstance(name, str) else name for name in fields)
    )


def stored_layers(graph: OnnxGraph) -> list[StoredLayer]:
    """Return the layers that `LayerWriter` has written to the graph, in order."""
    found = []
    for output, description in descriptions(graph, "layer"):
        fields = zip(Int8Layer.__annotations__.values(), description["layer"], strict=True)
        layer = Int8Layer(
            *(with_arrays(graph, kind, x) if kind in (Dense, Norm) else x for kind, x in fields)
        )
        found.append(StoredLayer(layer, Tokens(*description["inputs"]), Tokens(output, description["mask"])))
    return found


class LayerWriter:
    """Writes the nodes of one layer."""

    def __init__(self, op: OnnxGraph, layer: Int8Layer) -> None:
        self._op = op
        self._sizes = layer
        layer = with_names(op, layer)
        shared = {"factors": layer.key_value.factors, "shifts": layer.key_value.shifts}
        self._layer: Int8Layer = layer._replace(query=layer.query._replace(**shared))

    def write(self, inputs: Tokens, name: str) -> Tokens:
        """Return the layer's outputs, whose names begin with `name`."""
        op = self._op
        layer = self._layer
        if self._sizes.n_heads:
            x, mask = self._attention(inputs)
        else:
            x, mask = inputs if layer.keep_steps else Tokens(self._leading(inputs.x), None)
            x = op("Add", x, layer.output.biases)
        if layer.pre_norm:
            x = op("Add", x, self._feed_forward(write_norm(op, layer.feed_forward_norm, x)))
        else:
            x = write_norm(op, layer.attention_norm, x)
            x = write_norm(op, layer.feed_forward_norm, op("Add", x, self._feed_forward(x)))
        mask = mask and op("Identity", mask, output=f"{name} mask")
        return Tokens(described(op, x, {"layer": layer, "inputs": inputs, "mask": mask}, name), mask)

    def _feed_forward(self, x: str) -> Any:
        layer = self._layer
        if not self._sizes.n_neurons:
            return layer.down.biases
        neurons = ACTIVATIONS[layer.activation](self._op, *write_dense(self._op, x, layer.up))
        return write_dense(self._op, neurons, layer.down)[0]

    def _attention(self, inputs: Tokens) -> Tokens:
        op = self._op
        layer = self._layer
        x, mask = inputs
        normed = self._normed(x)
        projections = [layer.key_value, layer.query] if layer.keep_steps == KEEP_STEPS else [layer.key_value]
        both, *queries = write_dense(op, normed, *projections)
        inner = self._sizes.n_heads * layer.head_size
        keys = self._by_head(between(op, both, 0, inner, axis=2), [0, 2, 3, 1])
        values = self._by_head(between(op, both, inner, 2 * inner, axis=2))
        if not queries:
            if layer.keep_steps:
                (first,) = write_dense(op, between(op, normed, 0, 1), layer.query)
                x, mask = self._most_important(inputs, self._weights(first, keys, inputs.mask))
            else:
                x, mask = self._leading(x), None
            queries = write_dense(op, self._normed(x), layer.query)
        mixed = op("MatMul", self._weights(queries[0], keys, inputs.mask), values)
        mixed = op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), np.array([0, 0, inner]))
        return Tokens(op("Add", x, *write_dense(op, mixed, layer.output)), mask)

    def _normed(self, x: str) -> str:
        return write_norm(self._op, self._layer.attention_norm, x) if self._layer.pre_norm else x

    def _leading(self, x: str) -> str:
        return between(self._op, x, 0, self._layer.n_leading)

    def _by_head(self, x: str, order: list[int] | None = None) -> str:
        """Turn `[N, T, heads * size]` into `[N, heads, T, size]`, or into another order of those axes."""
        shape = np.array([0, 0, self._sizes.n_heads, self._layer.head_size])
        return self._op("Transpose", self._op("Reshape", x, shape), perm=order or [0, 2, 1, 3])

    def _weights(self, queries: str, keys: str, mask: str | None) -> str:
        """Return the `[N, heads, queries, T]` weights of attention."""
        op = self._op
        scores = op("MatMul", self._by_head(queries), keys)
        if mask:
            scores = op("Add", scores, op("Reshape", op("Where", mask, 0.0, MASKED), np.array([0, 1, 1, -1])))
        return op("Softmax", scores, axis=-1)

    def _most_important(self, tokens: Tokens, weights: str) -> Tokens:
        """Return the tokens that get most of the first token's `[N, heads, 1, T]` attention."""
        op = self._op
        x, mask = tokens
        importance = op("Unsqueeze", op("ReduceSum", weights, np.array([1, 2]), keepdims=0), LAST)
        importance = op("Where", mask, importance, -1.0) if mask else importance
        n_tokens = op("Shape", x, start=1, end=2)
        places = op("Unsqueeze", op("Range", 0, op("Squeeze", n_tokens), 1), LAST)
        above_all = op("Sub", self._sizes.n_heads + 1 + self._layer.n_leading, places)
        is_leading = op("Less", places, self._layer.n_leading)
        importance = op("Where", is_leading, op("Cast", above_all, to=TensorProto.FLOAT), importance)
        count = self._n_kept(n_tokens)
        positions = op("TopK", importance, count, axis=1) + " positions"
        op.nodes[-1].output.append(positions)
        if mask:
            lengths = op("ReduceSum", op("Cast", mask, to=TensorProto.INT64), np.array([1]))
            mask = op("Less", op("Slice", places, np.array([0]), count), self._n_kept(lengths))
        return Tokens(op("GatherND", x, positions, batch_dims=1), mask)

    def _n_kept(self, n_tokens: str) -> str:
        op = self._op
        layer = self._layer
        steps = op("Mul", op("Sub", n_tokens, layer.n_leading), layer.keep_steps)
        return op("Add", op("Div", op("Add", steps, KEEP_STEPS - 1), KEEP_STEPS), layer.n_leading)


def between(op: OnnxGraph, x: str, start: int, stop: int, axis: int = 1) -> str:
    """Add a node that slices one axis, by default that of the tokens."""
    return op("Slice", x, np.array([start]), np.array([stop]), np.array([axis]))

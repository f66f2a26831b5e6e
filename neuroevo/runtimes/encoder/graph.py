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

from neuroevo.kernels.encoder_weights import (
    KEEP_STEPS,
    LEAST_IMPORTANCE,
    N_STEPS,
    NEVER,
    SMALLEST_RANGE,
    Dense,
    Int8Layer,
    Norm,
)
from neuroevo.runtimes.onnx.graph import OnnxGraph

MARK = "neuroevo encoder: "  # begins each description
MASKED = -1e30  # the attention score of padding
LAST = np.array([-1])


class Tokens(NamedTuple):
    """The names of the values that describe the tokens between two layers."""

    x: str  # the [N, T, W] states
    mask: str | None = None  # [N, T, 1], True at the real tokens, if rows may be padded
    sizes: str | None = None  # [N, T, 1], in place of the mask once tokens were merged. Padding has size 0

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
    """Add the arrays of an `Int8Layer` or of a part of one to the graph, and return it with their names."""
    if isinstance(part, np.ndarray):
        return op.constant(part)
    return part._make(with_names(op, field) for field in part) if hasattr(part, "_make") else part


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
        found.append(
            StoredLayer(layer, Tokens(*description["inputs"]), Tokens(output, *description["others"]))
        )
    return found


class LayerWriter:
    """Writes the nodes of one layer."""

    def __init__(self, op: OnnxGraph, layer: Int8Layer) -> None:
        self._op = op
        self._shape = layer
        layer = with_names(op, layer)
        shared = {"factors": layer.key_value.factors, "shifts": layer.key_value.shifts}
        self._layer: Int8Layer = layer._replace(query=layer.query._replace(**shared))

    def write(self, inputs: Tokens, name: str) -> Tokens:
        """Return the layer's outputs, whose names begin with `name`."""
        op = self._op
        layer = self._layer
        if self._shape.n_heads:
            x, mask, sizes = self._attention(inputs)
        else:
            x, mask, sizes = inputs if layer.keep_steps else Tokens(self._leading(inputs.x))
            x = op("Add", x, layer.output.biases)
        if layer.pre_norm:
            x = op("Add", x, self._feed_forward(write_norm(op, layer.feed_forward_norm, x)))
        else:
            x = write_norm(op, layer.attention_norm, x)
            x = write_norm(op, layer.feed_forward_norm, op("Add", x, self._feed_forward(x)))
        mask = mask and op("Identity", mask, output=f"{name} mask")
        return Tokens(
            described(op, x, {"layer": layer, "inputs": inputs, "others": [mask, sizes]}, name), mask, sizes
        )

    def _feed_forward(self, x: str) -> Any:
        layer = self._layer
        if not self._shape.n_neurons:
            return layer.down.biases
        neurons = ACTIVATIONS[layer.activation](self._op, *write_dense(self._op, x, layer.up))
        return write_dense(self._op, neurons, layer.down)[0]

    def _attention(self, inputs: Tokens) -> Tokens:
        op = self._op
        layer = self._layer
        kept = inputs
        normed = self._normed(inputs.x)
        projections = [layer.key_value, layer.query] if layer.keep_steps == KEEP_STEPS else [layer.key_value]
        both, *queries = write_dense(op, normed, *projections)
        inner = self._shape.n_heads * layer.head_size
        keys = self._by_head(between(op, both, 0, inner, axis=2), [0, 2, 3, 1])
        values = self._by_head(between(op, both, inner, 2 * inner, axis=2))
        if not queries:
            if layer.keep_steps:
                (first,) = write_dense(op, between(op, normed, 0, 1), layer.query)
                attention = op("ReduceSum", self._weights(first, keys, inputs), np.array([1, 2]), keepdims=0)
                kept = self._merged(inputs, normed, op("Unsqueeze", attention, LAST))
            else:
                kept = Tokens(self._leading(inputs.x))
            queries = write_dense(op, self._normed(kept.x), layer.query)
        mixed = op("MatMul", self._weights(queries[0], keys, inputs), values)
        mixed = op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), np.array([0, 0, inner]))
        return kept._replace(x=op("Add", kept.x, *write_dense(op, mixed, layer.output)))

    def _normed(self, x: str) -> str:
        return write_norm(self._op, self._layer.attention_norm, x) if self._layer.pre_norm else x

    def _leading(self, x: str) -> str:
        return between(self._op, x, 0, self._layer.n_leading)

    def _by_head(self, x: str, order: list[int] | None = None) -> str:
        """Turn `[N, T, heads * size]` into `[N, heads, T, size]`, or into another order of those axes."""
        shape = np.array([0, 0, self._shape.n_heads, self._layer.head_size])
        return self._op("Transpose", self._op("Reshape", x, shape), perm=order or [0, 2, 1, 3])

    def _weights(self, queries: str, keys: str, tokens: Tokens) -> str:
        """Return the `[N, heads, queries, T]` weights of attention."""
        op = self._op
        scores = op("MatMul", self._by_head(queries), keys)
        if tokens.sizes or tokens.mask:
            biases = op("Log", tokens.sizes) if tokens.sizes else op("Where", tokens.mask, 0.0, MASKED)
            scores = op("Add", scores, op("Reshape", biases, np.array([0, 1, 1, -1])))
        return op("Softmax", scores, axis=-1)

    def _merged(self, tokens: Tokens, inputs: str, attention: str) -> Tokens:
        """Merge tokens as `EncoderLayer` does. `attention` is the first token's, as `[N, T, 1]`."""
        op = self._op
        n_leading = self._layer.n_leading
        importance = op("Add", attention, LEAST_IMPORTANCE)
        sizes = tokens.sizes or self._floats(tokens.mask or op("Greater", importance, 0.0))
        is_real = op("Greater", sizes, 0.0)
        n_tokens = op("Shape", inputs, start=1, end=2)
        places = op("Unsqueeze", op("Range", 0, op("Squeeze", n_tokens), 1), np.array([0, 2]))
        is_leading = op("Less", places, n_leading)
        can_merge = op("And", is_real, op("Not", is_leading))
        weights = op("Sqrt", op("Mul", importance, op("Max", sizes, 1.0)))
        costs = op("Where", can_merge, self._merging_costs(inputs, weights), NEVER)  # [N, into, from]

        into_heavier = op("Where", op("Greater", weights, self._flipped(weights)), costs, NEVER)
        ranks = op("Where", can_merge, self._flipped(op("ReduceMin", into_heavier, np.array([1]))), -1.0)
        above_all = op("Mul", self._floats(op("Sub", 2 + n_leading, places)), NEVER)
        count = self._n_kept(n_tokens)
        positions = op("TopK", op("Where", is_leading, above_all, ranks), count, axis=1) + " positions"
        op.nodes[-1].output.append(positions)
        slots = op("Slice", places, np.array([0]), count, np.array([1]))
        lengths = op("ReduceSum", op("Cast", is_real, to=TensorProto.INT64), np.array([1]))

        to_kept = op("GatherND", costs, positions, batch_dims=1)
        to_kept = op("Where", op("Equal", positions, self._flipped(places)), -1.0, to_kept)
        to_kept = op("Where", op("Less", slots, self._n_kept(lengths)), to_kept, 2 * NEVER)
        joins = self._floats(
            op("And", op("Equal", op("ArgMin", to_kept, axis=1), slots), self._flipped(is_real))
        )
        totals = op("Max", op("MatMul", joins, importance), LEAST_IMPORTANCE)
        merged = op("Div", op("MatMul", joins, op("Mul", tokens.x, importance)), totals)
        return Tokens(merged, sizes=op("MatMul", joins, sizes))

    def _merging_costs(self, inputs: str, weights: str) -> str:
        """Return the `[N, T, T]` squared distances, divided by the sums of the inverse weights."""
        op = self._op
        squares = op("ReduceSumSquare", inputs, LAST)
        products = op("MatMul", inputs, self._flipped(inputs))
        distances = op("Sub", op("Add", squares, self._flipped(squares)), op("Add", products, products))
        lightness = op("Reciprocal", weights)
        return op("Div", op("Relu", distances), op("Add", lightness, self._flipped(lightness)))

    def _flipped(self, x: str) -> str:
        return self._op("Transpose", x, perm=[0, 2, 1])

    def _floats(self, x: str) -> str:
        return self._op("Cast", x, to=TensorProto.FLOAT)

    def _n_kept(self, n_tokens: str) -> str:
        op = self._op
        layer = self._layer
        steps = op("Mul", op("Sub", n_tokens, layer.n_leading), layer.keep_steps)
        return op("Add", op("Div", op("Add", steps, KEEP_STEPS - 1), KEEP_STEPS), layer.n_leading)


def between(op: OnnxGraph, x: str, start: int, stop: int, axis: int = 1) -> str:
    """Add a node that slices one axis, by default that of the tokens."""
    return op("Slice", x, np.array([start]), np.array([stop]), np.array([axis]))

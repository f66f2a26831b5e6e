"""The evolved networks in C: their edges as tables, and the loop that runs them."""

import numpy as np

from neuroevo.backends import c_text
from neuroevo.backends.lowering import Layers
from neuroevo.cascade.signature import Signature
from neuroevo.nets.activations import NAMES

# Comparisons stand in for fminf and fmaxf, which would turn NaN into a number.
ACTIVATIONS = {
    "identity": "z",
    "relu": "z < 0 ? 0 : z",
    "sigmoid": "1 / (1 + expf(-z))",
    "bipolar_sigmoid": "tanhf(z / 2)",
    "tanh": "tanhf(z)",
    "gaussian": "expf(-z * z / 2)",
    "gaussian_complement": "1 - expf(-z * z / 2)",
    "step": "z > 0 ? 1 : z <= 0 ? 0 : z",
    "sine": "sinf(z)",
    "abs": "fabsf(z)",
    "ramp": "z < 0 ? 0 : z > 1 ? 1 : z",
    "bipolar_ramp": "z < -1 ? -1 : z > 1 ? 1 : z",
    "square": "fabsf(z) > 1 ? 1 : z * z",
    "cube": "z < -1 ? -1 : z > 1 ? 1 : z * z * z",
    "exp": "expf(z > 1 ? 1 : z)",
}

RUN = """\
/* Reads inputs first_read to end_read, then computes nodes first_node to end_node. */
static void run(const float *x, float *value, long first_read, long end_read, long first_node, long end_node)
{
    long i;
    for (i = first_read; i < end_read; i++)
        value[i] = feature(x, reads[i]);
    for (i = first_node; i < end_node; i++) {
        /* Four sums, so that an addition need not wait for the one before. */
        float a = bias[i], b = 0, c = 0, d = 0;
        long edge = first_edge[i], end = first_edge[i + 1];
        for (; edge + 4 <= end; edge += 4) {
            a += weight[edge] * value[source[edge]];
            b += weight[edge + 1] * value[source[edge + 1]];
            c += weight[edge + 2] * value[source[edge + 2]];
            d += weight[edge + 3] * value[source[edge + 3]];
        }
        for (; edge < end; edge++)
            a += weight[edge] * value[source[edge]];
        value[N_READ + i] = activate(activation[i], (a + b) + (c + d));
    }
}
"""

PLAIN = """\
static float feature(const float *x, long index)
{
    return x[index];
}
"""

POOLED = """\
/* One cell of the image, pooled from {height} x {width} to {rows} x {columns} by its {kind}. */
static float feature(const float *x, long index)
{{
    const long column = index % {columns}, row = index / {columns} % {rows};
    const long top = row * {height} / {rows}, bottom = ((row + 1) * {height} + {rows} - 1) / {rows};
    const long left = column * {width} / {columns};
    const long right = ((column + 1) * {width} + {columns} - 1) / {columns};
    const float *channel = x + index / {columns} / {rows} * {height} * {width};
    float result = {start};
    long i, j;
    for (i = top; i < bottom; i++)
        for (j = left; j < right; j++) {{
            const float pixel = channel[i * {width} + j];
            {step};
        }}
    return {end};
}}
"""
POOLINGS = {
    "mean": {
        "start": "0",
        "step": "result += pixel",
        "end": "result / (float)((bottom - top) * (right - left))",
    },
    "max": {"start": "-INFINITY", "step": "result = pixel > result ? pixel : result", "end": "result"},
}


class Tables:
    """All the stages' networks over one array, `value`: the inputs in order of first use, then the nodes."""

    def __init__(self, groups: list[Layers], n_outputs: int) -> None:
        self._groups = groups
        self._reads = list(dict.fromkeys(int(read) for layers in groups for read in layers.reads))
        place = {read: slot for slot, read in enumerate(self._reads)}
        self.calls: list[str] = []  # for each group, the statement that runs it
        self.outputs: list[int] = []  # for each member, where its outputs start
        self._source, self._degree = [], []
        read = node = 0
        for layers in groups:
            slots = [place[index] for index in layers.reads]
            end_read, end_node = max(read, max(slots, default=-1) + 1), node + len(layers.bias)
            self.calls.append(f"run(x, value, {read}, {end_read}, {node}, {end_node});")
            slot = np.array([*slots, *range(len(place) + node, len(place) + end_node)])
            self.outputs += slot[layers.starts[-2] :: n_outputs].tolist()
            self._source.append(slot[layers.source])
            self._degree.append(np.bincount(layers.target - len(slots), minlength=len(layers.bias)))
            read, node = end_read, end_node
        self.n_values = read + node

    def source_code(self, signature: Signature) -> str:
        activation = np.concatenate([layers.activation for layers in self._groups])
        parts = [
            f"enum {{ N_READ = {len(self._reads)} }};\n",
            c_text.indices("reads", np.array(self._reads, dtype=np.int64)),
            c_text.indices("first_edge", np.concatenate([[0], *self._degree]).cumsum()),
            c_text.indices("source", np.concatenate(self._source)),
            c_text.floats("weight", np.concatenate([layers.weight for layers in self._groups])),
            c_text.floats("bias", np.concatenate([layers.bias for layers in self._groups])),
            c_text.indices("activation", activation),
        ]
        return "\n".join([*parts, _feature(signature), _activate(activation), RUN])


def _feature(signature: Signature) -> str:
    if (pooling := signature.pooling) is None:
        return PLAIN
    _, height, width = signature.shape
    sizes = {"height": height, "width": width, "rows": pooling.height, "columns": pooling.width}
    return POOLED.format(kind=pooling.kind, **sizes, **POOLINGS[pooling.kind])


def _activate(activation: np.ndarray) -> str:
    cases = "".join(
        f"    case {code}: return {ACTIVATIONS[NAMES[code]]}; /* {NAMES[code]} */\n"
        for code in np.unique(activation)
    )
    switch = f"    switch (code) {{\n{cases}    default: return NAN;\n    }}\n"
    return f"static float activate(int code, float z)\n{{\n{switch}}}\n"

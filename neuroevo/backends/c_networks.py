"""The evolved networks in C: tables of their edges, and the loop that runs them."""

import re

import numpy as np

from neuroevo.backends import c_text
from neuroevo.cascade.signature import Signature
from neuroevo.kernels.program import Program
from neuroevo.nets.operations import NAMES, OPERATIONS

WIDTH = 4  # the nodes that are computed together, as one vector

RUN = """\
/* The array value keeps the results of earlier stages for later ones. Slot 0 holds zero. */
static void run_stage(int number, const float *x, float *value, float *score)
{
    long i;
    value[0] = 0;
    for (i = first_read[number]; i < first_read[number + 1]; i++)
        value[read_slot[i]] = feature(x, reads[i]);
    for (i = first_group[number]; i < first_group[number + 1]; i++) {
        /* Several nodes at once, in loops that a compiler turns into vector instructions. */
        float sum[WIDTH], *result = value + FIRST_NODE + WIDTH * i;
        long edge, lane, end = first_edge[i + 1];
        for (lane = 0; lane < WIDTH; lane++)
            sum[lane] = bias[WIDTH * i + lane];
        for (edge = first_edge[i]; edge < end; edge += WIDTH)
            for (lane = 0; lane < WIDTH; lane++)
                sum[lane] += weight[edge + lane] * value[source[edge + lane]];
        if (all_relu[i]) /* avoids a branch for each node, which a processor cannot predict */
            for (lane = 0; lane < WIDTH; lane++)
                result[lane] = where(sum[lane] < 0, 0, sum[lane]);
        else
            for (lane = 0; lane < WIDTH; lane++)
                result[lane] = operate(WIDTH * i + lane, sum[lane], value);
    }
    for (i = 0; i < N_OUTPUTS; i++)
        score[i] = value[output[number * N_OUTPUTS + i]];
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


def run_stage(program: Program, signature: Signature | None) -> str:
    """Return the C source of the function `run_stage`, with the tables and helpers that it needs.

    If the `signature` has pooling, the function pools the image as it reads it.
    """
    indices = ("first_read", "first_group", "first_edge", "source", "operation", "second", "output")
    parts = [
        f"enum {{ FIRST_NODE = {program.first_node}, WIDTH = {WIDTH} }};\n",
        c_text.indices("all_relu", (program.operation == NAMES.index("relu")).reshape(-1, WIDTH).all(1) * 1),
        c_text.indices("reads", program.read),
        c_text.indices("read_slot", program.slot[program.read]),
        *(c_text.indices(name, getattr(program, name).ravel()) for name in indices),
        *(c_text.floats(name, getattr(program, name)) for name in ("weight", "bias")),
    ]
    return "\n".join([*parts, _feature(signature), _operate(program.operation), RUN])


def _feature(signature: Signature | None) -> str:
    if signature is None or (pooling := signature.pooling) is None:
        return PLAIN
    _, height, width = signature.shape
    sizes = {"height": height, "width": width, "rows": pooling.height, "columns": pooling.width}
    return POOLED.format(kind=pooling.kind, **sizes, **POOLINGS[pooling.kind])


def _operate(codes: np.ndarray) -> str:
    """Return the C function that applies a node's operation, with a case for each of `codes`."""

    def in_c(step: str) -> str:
        step = re.sub(r"\b(exp|tanh|sin|cos|log)\(", r"\1f(", step).replace("abs(", "fabsf(")
        step = re.sub(r"\bb\b", "value[second[node]]", step).replace("a != a", "isnan(a) != 0")
        return f"        a = {step.replace('3.4028234e38', 'FLT_MAX')};"

    lines = [
        "static float operate(long node, float a, const float *value)",
        "{",
        "    switch (operation[node]) {",
    ]
    for code in np.unique(codes):
        lines += [f"    case {code}:", *map(in_c, OPERATIONS[code]), "        break;"]
    return "\n".join([*lines, "    }", "    (void)value, (void)second;", "    return a;", "}", ""])

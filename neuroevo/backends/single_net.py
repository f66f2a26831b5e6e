"""Exporting a single network, which may be recurrent, as an ONNX model or a C99 file."""

from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

from neuroevo.backends import c_text
from neuroevo.backends.c_networks import WIDTH, run_stage
from neuroevo.backends.onnx_builder import Builder, model_of
from neuroevo.backends.onnx_networks import run_graphs
from neuroevo.core.errors import InputError
from neuroevo.core.files import with_folder, write_whole
from neuroevo.gp.formula import variable
from neuroevo.kernels.program import lower
from neuroevo.nets.activations import require_built_in
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import SparseNet
from neuroevo.nets.recurrence import STATE_LIMIT, unrolled

HEAD = """\
/* Written by neuroevo export: one evolved network, in C99. Link with -lm.
 *
 * x holds {n_inputs} inputs, and y receives {n_outputs} outputs.
{about_state} * A call allocates nothing; its arrays take {stack} bytes of stack.
 */
#include <math.h>
#include <stdint.h>

{prototype};

#define where(test, yes, no) ((test) ? (yes) : (no))
enum {{ N_OUTPUTS = {n_results} }};
"""
ABOUT_STATE = " * state holds {n_state} values, which each call updates. Set them to 0 to start an episode.\n"
PREDICT = """\
{prototype}
{{
    float value[{n_slots}];
    run_stage(0, x, value, y);
}}
"""
STEP = """\
{prototype}
{{
    float value[{n_slots}], given[{n_inputs} + {n_state}], result[N_OUTPUTS];
    const float *next = result + {n_outputs};
    long i;
    for (i = 0; i < {n_inputs} + {n_state}; i++)
        given[i] = i < {n_inputs} ? x[i] : state[i - {n_inputs}];
    run_stage(0, given, value, result);
    for (i = 0; i < {n_outputs}; i++)
        y[i] = result[i];
    for (i = 0; i < {n_state}; i++)
        state[i] = where(next[i] < -{limit}, -{limit}, where(next[i] > {limit}, {limit}, next[i]));
}}
"""


def export(net: SparseNet, path: str | Path) -> None:
    """Write a network to a file whose name ends in `.onnx` or `.c`.

    The exported function maps inputs `x` to outputs `y`. That of a recurrent network makes one step: it also
    takes the state, which is zero at the start, and gives the next one.
    """
    if not isinstance(net, SparseNet):
        raise InputError(
            f"export takes a SparseNet, such as search.best, not {type(net).__name__}. "
            "For a run's model, use the command `neuroevo export`."
        )
    path = Path(path)
    if path.suffix.lower() not in (".onnx", ".c"):
        raise InputError(f"The file's name must end in .onnx or .c, unlike {path}.")
    if not np.isfinite(net.graph.vector).all():
        raise InputError("The net has weights that are not finite.")
    require_built_in(net.graph.activation, "export")
    content = in_c(net.graph, path.stem).encode() if path.suffix.lower() == ".c" else in_onnx(net.graph)
    write_whole(with_folder(path), content)


def _one_step(graph: Graph) -> tuple[Graph, int]:
    """Return a graph whose state is extra inputs and outputs instead of delayed edges, and its size."""
    flat = unrolled(GraphBatch.of([graph])) if graph.recurrent else graph
    return flat, flat.n_inputs - graph.n_inputs


def in_onnx(graph: Graph) -> bytes:
    """Return an ONNX file from `x` to `y` and, for a recurrent graph, from `state` to `next_state`."""
    op = Builder()
    flat, n_state = _one_step(graph)
    inputs, outputs = {"x": graph.n_inputs}, {"y": graph.n_outputs}
    if n_state:
        inputs["state"] = outputs["next_state"] = n_state
    found = op.split(run_graphs(op, [flat], op("Concat", *inputs, axis=1)), list(outputs.values()))
    found[1:] = [op("Clip", state, -STATE_LIMIT, STATE_LIMIT) for state in found[1:]]
    taken = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", inputs[name]]) for name in inputs]
    given = [op.output(name, value, [outputs[name]]) for name, value in zip(outputs, found, strict=True)]
    return model_of(op.graph("net", taken, given), producer_name="neuroevo").SerializeToString()


def in_c(graph: Graph, name: str) -> str:
    """Return C source that defines `NAME_predict` or, for a recurrent graph, `NAME_step`."""
    flat, n_state = _one_step(graph)
    program = lower([flat], [((0,), variable(0))], WIDTH)
    function = (
        "step(const float *x, float *state, float *y)" if n_state else "predict(const float *x, float *y)"
    )
    values = {
        "prototype": f"void {c_text.identifier(name)}_{function}",
        "about_state": ABOUT_STATE.format(n_state=n_state) if n_state else "",
        "stack": 4 * (program.n_slots + (flat.n_inputs + flat.n_outputs) * graph.recurrent),
        "n_inputs": graph.n_inputs,
        "n_outputs": graph.n_outputs,
        "n_state": n_state,
        "n_results": flat.n_outputs,
        "n_slots": program.n_slots,
        "limit": c_text.number(STATE_LIMIT),
    }
    body = STEP if n_state else PREDICT
    return "\n".join([HEAD.format(**values), run_stage(program, None), body.format(**values)])

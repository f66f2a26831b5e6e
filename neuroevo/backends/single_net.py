"""One net, recurrent or not, as an ONNX model or a C99 file."""

from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

from neuroevo.backends import c_text
from neuroevo.backends.c_networks import WIDTH, run_stage
from neuroevo.backends.onnx_builder import IR_VERSION, OPSET, Builder
from neuroevo.backends.onnx_networks import run_graphs
from neuroevo.core.errors import InputError
from neuroevo.core.files import with_folder, write_whole
from neuroevo.gp.formula import variable
from neuroevo.kernels.program import lower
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
    """Write a net to a file that ends in `.onnx` or `.c`. A recurrent one also takes and gives its state."""
    if not isinstance(net, SparseNet):
        raise InputError(
            f"export takes a SparseNet, such as search.best, not {type(net).__name__}. "
            "For a run's model, use the command `neuroevo export`."
        )
    path, graph = Path(path), net.graph
    if path.suffix.lower() not in (".onnx", ".c"):
        raise InputError(f"The file's name must end in .onnx or .c, unlike {path}.")
    if not np.isfinite(graph.vector).all():
        raise InputError("The net has weights that are not finite.")
    write_whole(
        with_folder(path), in_c(graph, path.stem).encode() if path.suffix.lower() == ".c" else in_onnx(graph)
    )


def _one_step(graph: Graph) -> tuple[Graph, int]:
    """Without delayed edges, and the size of the state."""
    flat = unrolled(GraphBatch.of([graph])) if graph.recurrent else graph
    return flat, flat.n_inputs - graph.n_inputs


def in_onnx(graph: Graph) -> bytes:
    op, (flat, n_state) = Builder(), _one_step(graph)
    inputs, outputs = {"x": graph.n_inputs}, {"y": graph.n_outputs}
    if n_state:
        inputs["state"] = outputs["next_state"] = n_state
    found = op.split(run_graphs(op, [flat], op("Concat", *inputs, axis=1)), list(outputs.values()))
    found[1:] = [op("Clip", state, -STATE_LIMIT, STATE_LIMIT) for state in found[1:]]
    op.nodes += [
        helper.make_node("Identity", [one], [name]) for one, name in zip(found, outputs, strict=True)
    ]
    ends = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", width]) for name, width in end.items()]
        for end in (inputs, outputs)
    )
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(
        op.graph("net", *ends), ir_version=IR_VERSION, opset_imports=opsets, producer_name="neuroevo"
    )
    return model.SerializeToString()


def in_c(graph: Graph, name: str) -> str:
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

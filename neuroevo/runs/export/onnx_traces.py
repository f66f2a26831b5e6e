"""Checking that the ONNX trace of a user's model is also right at other input lengths.

A run need not keep any rows, so the inputs are synthetic. Their lengths lie on both sides of each bound that
the exporter found in the model's code.
"""

from collections.abc import Callable

import torch
from onnx import ModelProto
from torch import Tensor, nn

from neuroevo.backends.onnx_modules import SEPARATOR
from neuroevo.core.batches import Batch, tensors_of
from neuroevo.core.errors import InputError
from neuroevo.core.failures import tolerating_errors
from neuroevo.data.layout import Field, Layout
from neuroevo.runs.export.onnx_inputs import synthetic
from neuroevo.runtimes.onnx.fidelity import differing_shape, longest_axis
from neuroevo.runtimes.onnx.graph import OnnxGraph
from neuroevo.runtimes.onnx.tracing import size_bounds

LONGEST = 4096  # larger bounds are not tried
LEEWAY = 3  # other lengths may have this many times the error that the traced length may have


@torch.no_grad()
def check_trace(trace: ModelProto, model: nn.Module, example: Batch, layout: Layout) -> None:
    """Raise an InputError if `trace`, an `exported_module`, lacks a branch that `model` takes."""
    traced = longest_axis(example, layout)
    varied = list[Field]()
    scores = None
    for field in layout.fields:  # the model may refuse anything but ones in some of its tensors
        with tolerating_errors():
            scores = model(synthetic(layout, traced, [*varied, field]))
            varied.append(field)
    if scores is None:
        return
    run = _runner(trace, scores)
    spread = scores.std().item()
    if differing_shape(run, model, [synthetic(layout, traced, varied)], spread):
        return  # the trace is inexact even at its own length, so other lengths would prove nothing
    bounds = [bound for bound in size_bounds(trace) if bound <= LONGEST]
    lengths = {traced + 1, *(length for bound in bounds for length in (bound - 1, bound + 1, 2 * bound))}
    batches = (synthetic(layout, length, varied) for length in sorted(lengths))
    if shape := differing_shape(run, model, batches, LEEWAY * spread):
        raise InputError(
            "The model's code branches on the length of its input. An ONNX file holds only one branch, so it "
            f"would be wrong on inputs of shape {shape}. Write the model without the branch, as in x[:, :64] "
            "with no `if`, or use neuroevo predict."
        )


def _runner(trace: ModelProto, like: Tensor) -> Callable[[Batch], Tensor]:
    """Return a function that runs `trace` on a batch. If that fails, it gives NaN in the shape of `like`."""
    graph = OnnxGraph(trace)
    prefix = graph.output.partition(SEPARATOR)[0]
    values_of = graph.evaluator([graph.output])

    def run(batch: Batch) -> Tensor:
        with tolerating_errors():
            (scores,) = values_of({f"{prefix}{SEPARATOR}{name}": x for name, x in tensors_of(batch).items()})
            return torch.from_numpy(scores)
        return torch.full_like(like, torch.nan)

    return run

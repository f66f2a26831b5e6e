"""A module that was traced to ONNX, in the form that graph transforms work on."""

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from typing import Any, Self

import numpy as np
import torch
from onnx import ValueInfoProto
from torch import nn

from neuroevo.core.batches import Batch, take, tensors_of
from neuroevo.core.failures import tolerating_errors
from neuroevo.data.inputs import subsample
from neuroevo.data.log import (
    Inputs,
    as_log,
    collated,
    layout_of,
    shortest_and_longest,
    typical,
    without_long_rows,
)
from neuroevo.runtimes.model import exported, spread_of
from neuroevo.runtimes.onnx.cost import CALL, NodeWork, work_of
from neuroevo.runtimes.onnx.fidelity import batches_to_check, differing_shape
from neuroevo.runtimes.onnx.graph import OnnxGraph
from neuroevo.runtimes.onnx.model import OnnxModel
from neuroevo.runtimes.onnx.unpadding import Padding, padding_in
from neuroevo.runtimes.runtime import Compilation, Samples

SAMPLED_ROWS = 4096  # the longest and the shortest of so many rows are traced
TYPICAL_ROWS = 3  # in the batch on which costs are estimated


class Trace(Compilation):
    """An ONNX graph, the models that run it, and what is known about its inputs.

    Attributes:
        graph: the whole graph. A transform builds a new graph and never changes this one.
        example: the batch of two rows that was traced. They differ in length if any rows do.
        typical: a batch of rows of the mean size.
        ragged: whether the rows differ in length.
        runtime: the runtime whose int8 patterns the graph has, if it has any.
        float_seconds: the seconds per row of the graph before it was quantised.
    """

    runtime: str | None = None
    float_seconds: float | None = None

    def __init__(self, module: nn.Module, samples: Samples) -> None:
        self._samples = samples
        self._layout = layout_of(samples.x)
        self._score_spread = spread_of(samples.scores)
        self.ragged = as_log(samples.x).layout.is_ragged
        self.example = _example_to_trace(samples.x, self.ragged)
        self.typical = take(typical(samples.x), [0] * TYPICAL_ROWS)
        self.graph = OnnxGraph.simplified(exported(module, self.example, self._layout))
        self._padding: Padding | None = None
        super().__init__([self.part(self.graph, self.work(self.graph), [self.graph.output])])
        self._padding = self._removable_padding()
        self._set_padding(self.model)

    @property
    def model(self) -> Any:
        """The `OnnxModel` that gives the final scores."""
        return self.models[-1]

    def check(self, module: nn.Module) -> None:
        """Raise a ValueError unless the trace gives the scores of `module` at every length and batch size."""

        def failing_shape() -> list[int] | None:
            batches = batches_to_check(self._samples.x, self.model.seconds)
            return differing_shape(self.model, module, batches, self._score_spread)

        shape = failing_shape()
        if shape and self._padding:  # the module may depend on the padded length
            self._padding = self.model.padding = None
            shape = failing_shape()
        if shape:
            raise ValueError(f"its traced form gives other scores on inputs of shape {shape}")

    def with_graph(self, graph: OnnxGraph) -> Self:
        """Return a trace with the same inputs that runs `graph` as one model."""
        changed = self.with_models([self.part(graph, self.work(graph), [graph.output])])
        changed.graph = graph
        return changed

    def with_models(self, models: Sequence[OnnxModel]) -> Self:
        """Return a trace of the same graph that runs as this chain of parts."""
        changed = copy(self)
        changed.models = list(models)
        return changed

    def work(self, graph: OnnxGraph, more_outputs: Collection[str] = ()) -> NodeWork:
        """Return the cost of each node that the output of `graph`, or any of `more_outputs`, needs."""
        return work_of(graph, graph.shapes([self.typical], more_outputs)[0], TYPICAL_ROWS)

    def part(
        self,
        graph: OnnxGraph,
        work: NodeWork,
        outputs: Sequence[str],
        given: Mapping[str, ValueInfoProto] | None = None,
    ) -> OnnxModel:
        """Return the model that computes `outputs` from the inputs and the `given` inner values."""
        nodes = graph.needed_for(outputs, given or ())
        macs, row_seconds, call_seconds = sum((work[node.output[0]] for node in nodes), np.zeros(3)).tolist()
        seconds = (row_seconds, CALL + call_seconds)
        model = OnnxModel(graph.model(outputs, given), max(round(macs), 1), self._samples.external, seconds)
        self._set_padding(model)
        return model

    def _set_padding(self, model: Any) -> None:
        """Let the model skip padding, and tell it how many tokens take as long as one more call."""
        model.padding = self._padding
        if self._padding:
            row_seconds, call_seconds = model.seconds
            n_tokens = tensors_of(self.typical)[self._padding.name].shape[1]
            model.padding = self._padding._replace(call_tokens=call_seconds / row_seconds * n_tokens)

    def _removable_padding(self) -> Padding | None:
        """Describe the padding, if only the token axis is ragged and cutting the padding changes no score."""
        if not (padding := padding_in(self.example, self._layout, self._samples.tokens)):
            return None
        expected = self.model(self.example)
        self.model.padding = padding
        with tolerating_errors():  # onnxruntime's errors share no base class but Exception
            if torch.allclose(self.model(self.example), expected, atol=1e-3 * self._score_spread):
                return self.model.padding
        return None


def _example_to_trace(x: Inputs, ragged: bool) -> Batch:
    """Return two rows, of different lengths if possible, so that the exporter traces the code for padding."""
    usual = without_long_rows(x[subsample(len(x), SAMPLED_ROWS)] if ragged else x)
    if not ragged:
        return collated(usual[[0, -1]])
    varied = usual if np.ptp(as_log(usual).sizes) else x
    return collated(varied[shortest_and_longest(varied)[::-1]])

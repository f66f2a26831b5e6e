"""Choosing the *form* of a traced model: its runtime, and the precision of its float layers."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from neuroevo.cascade.harm import flip_chance
from neuroevo.compress.job import CompressionJob, SampleBudget
from neuroevo.compress.trials import BUDGET_SHARE, margin_error
from neuroevo.core.batches import take
from neuroevo.core.failures import tolerating_errors
from neuroevo.data.log import collated, without_long_rows
from neuroevo.runtimes.chains import link
from neuroevo.runtimes.onnx.fidelity import TOLERANCE
from neuroevo.runtimes.onnx.model import OnnxModel
from neuroevo.runtimes.onnx.options import ONNXRUNTIME, OPENVINO, RunOptions
from neuroevo.runtimes.onnx.trace import Trace
from neuroevo.runtimes.registry import RUNTIMES
from neuroevo.runtimes.runtime import NotApplicable

CHECK = SampleBudget(seconds=0.15, min_rows=12, max_rows=64)  # for the scores of each form
ROUNDING_TOLERANCE = 0.15  # the mean error that bfloat16 or int8 explains, as a share of the scores' spread
CLEAR_GAIN = 0.95  # a less portable form must take at most this share of the time


def fastest_form(trace: Trace, job: CompressionJob, runtime: str, precisions: Collection[str]) -> Trace:
    """Return the trace in the form with the lowest expected time, of those that give the right scores.

    The expected time includes that of the rows which the form's rounding would make it defer.

    Args:
        trace: a model or a chain.
        job: its samples, and the latency table.
        runtime: "auto", or the runtime to use. If that cannot run the model, onnxruntime does.
        precisions: the formats that the float layers may have.

    Raises:
        NotApplicable: if no form has one of the `precisions`.
    """
    best = RunOptions() if "float32" in precisions else None
    candidates = list(_options(runtime, precisions))
    if candidates != [best]:
        judge = _Judge(trace, job)
        seconds_to_beat = np.inf
        for options in candidates:
            with tolerating_errors():  # OpenVINO may lack an operator
                seconds = judge.seconds(options)
                seconds += judge.deferred_seconds(options) if seconds < seconds_to_beat else 0
                if seconds < seconds_to_beat:
                    best = options
                    seconds_to_beat = CLEAR_GAIN * seconds
    if best is None:
        raise NotApplicable(f"no runtime on this machine runs it in {' or '.join(precisions)}")
    return trace.with_models(in_form(trace.models, best))


def in_form(parts: Sequence[OnnxModel], options: RunOptions) -> list[OnnxModel]:
    """Return the parts of a chain, or the one part of a plain model, with these options."""
    parts = [part.with_options(options) for part in parts]
    link(parts)
    return parts


def _options(runtime: str, precisions: Collection[str]) -> Iterator[RunOptions]:
    """Yield the options to try, from the most portable to the least."""
    for name in (ONNXRUNTIME, OPENVINO):
        if runtime in ("auto", name) and RUNTIMES[name].is_available():
            available = RUNTIMES[name].precisions()
            yield from (RunOptions(name, precision) for precision in available if precision in precisions)


def expected_deferral(job: CompressionJob, error: float) -> float:
    margins = job.output.confidence(job.scores).sort(descending=True).values.numpy()
    return float(np.mean(flip_chance(margins, error).cumsum() > BUDGET_SHARE * job.budget * len(margins)))


class _Judge:
    """Times the forms of one trace, and compares their scores with those of its portable form."""

    def __init__(self, trace: Trace, job: CompressionJob) -> None:
        self._job = job
        self._parts = in_form(trace.models, RunOptions())
        self._whole = self._parts[0] if len(self._parts) == 1 else trace.with_graph(trace.graph).model
        self._has_int8 = any(array.dtype == np.int8 for array in trace.graph.constants.values())
        rows = without_long_rows(job.x[job.affordable_rows(self._whole, CHECK)])
        self._batch = collated(rows)
        # A runtime may compile other code for a single row, and for another length.
        self._batches = [self._batch, take(self._batch, [0]), trace.example]

    def seconds(self, options: RunOptions) -> float:
        """Return the measured seconds per row of a form."""
        return self._job.row_seconds(self._whole.with_options(options))

    def deferred_seconds(self, options: RunOptions) -> float:
        """Return the seconds per row that a form loses by deferring, or infinity if its scores are wrong."""
        found = self._expected if options == RunOptions() else self._scores(in_form(self._parts, options))
        rounds = self._has_int8 or options.precision != "float32"
        tolerance = (ROUNDING_TOLERANCE if rounds else TOLERANCE) * self._job.scores.std()
        # Two runtimes round a few int8 values differently, and that grows to as much as int8's own error.
        tolerance += self._has_int8 * (self._expected[-1][0] - self._teacher).abs().nanmean()
        for scores, expected in zip(chain(*found), chain(*self._expected), strict=True):
            errors = (scores - expected)[expected.isfinite()].abs()
            if len(errors) and not errors.mean() <= tolerance:
                return np.inf
        final = (self._expected if options.precision == "float32" else found)[-1][0]
        share = expected_deferral(self._job, margin_error(final, self._teacher))
        return share * self._whole_seconds

    def _scores(self, parts: Sequence[OnnxModel]) -> list[list[Tensor]]:
        return [[part(batch) for batch in self._batches] for part in parts]

    @cached_property
    def _expected(self) -> list[list[Tensor]]:
        return self._scores(self._parts)

    @cached_property
    def _teacher(self) -> Tensor:
        with torch.no_grad():
            return self._job.model(self._batch)

    @cached_property
    def _whole_seconds(self) -> float:
        return self._job.row_seconds(self._whole)

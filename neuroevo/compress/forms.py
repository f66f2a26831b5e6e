"""Choosing the *form* of a traced model: its runtime, and the precision of its float layers."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuroevo.compress.job import CompressionJob, SampleBudget
from neuroevo.compress.trials import deferred_shares, margin_error
from neuroevo.core.batches import Batch, take
from neuroevo.core.failures import tolerating_errors
from neuroevo.data.log import collated, without_long_rows
from neuroevo.runtimes.chains import link
from neuroevo.runtimes.onnx.fidelity import TOLERANCE
from neuroevo.runtimes.onnx.model import OnnxModel
from neuroevo.runtimes.onnx.options import ONNXRUNTIME, OPENVINO, PRECISIONS, RunOptions
from neuroevo.runtimes.onnx.trace import Trace
from neuroevo.runtimes.registry import RUNTIMES
from neuroevo.runtimes.runtime import NotApplicable

CHECK = SampleBudget(seconds=0.15, min_rows=16, max_rows=64)  # for the scores of each form
ROUNDING_TOLERANCE = 0.15  # the mean error that bfloat16 or int8 explains, as a share of the scores' spread
CLEAR_GAIN = 0.96  # a less portable form must take at most this share of the time
FEW_ROWS = 4  # in one call, they share the reading of the weights, and their feature maps stay in the cache
FEW_ROWS_SECONDS = 200e-6  # for a row; a faster model would lose more in the extra calls


class TraceForm(NamedTuple):
    """One way to run a trace, with its seconds per row: alone, and with the rows that it must defer."""

    options: RunOptions
    seconds: float
    expected_seconds: float


def in_best_form(trace: Trace, job: CompressionJob, precisions: Collection[str]) -> list[OnnxModel]:
    """Return the trace's models in their `best_form`. If its runtime cannot run them, onnxruntime does.

    Raises:
        NotApplicable: if no form has one of the `precisions`.
    """
    has_choice = list(_options(trace, job, precisions)) != [RunOptions()]
    form = best_form(trace, job, precisions) if has_choice else None
    if form is None and "float32" not in precisions:
        raise NotApplicable(f"no runtime on this machine runs it in {' or '.join(precisions)}")
    return _with_options(trace.models, form.options if form else RunOptions())


def best_form(
    trace: Trace, job: CompressionJob, precisions: Collection[str] = PRECISIONS
) -> TraceForm | None:
    """Return the form with the lowest expected time, of those that give the right scores.

    Args:
        trace: a model or a chain.
        job: its samples, the latency table, and the runtime if the user has chosen one.
        precisions: the formats that the float layers may have.
    """
    judge = _Judge(trace, job)
    best = None
    for options in _options(trace, job, precisions):
        best = judge.better(options, best)
    can_split = job.batch_size >= FEW_ROWS and not trace.ragged
    if can_split and best and best.options.runtime == OPENVINO and best.seconds > FEW_ROWS_SECONDS:
        best = judge.better(best.options._replace(call_rows=FEW_ROWS), best)
    return best


def runtimes_for(job: CompressionJob) -> list[str]:
    """Return the runtimes that may run the job's traces, the most portable first."""
    allowed = (name for name in (ONNXRUNTIME, OPENVINO) if job.runtime in ("auto", name))
    return [name for name in allowed if RUNTIMES[name].is_available()] or [ONNXRUNTIME]


def _options(trace: Trace, job: CompressionJob, precisions: Collection[str]) -> Iterator[RunOptions]:
    for name in [trace.runtime] if trace.runtime else runtimes_for(job):
        available = RUNTIMES[name].precisions()
        yield from (RunOptions(name, precision) for precision in available if precision in precisions)


def _with_options(parts: Sequence[OnnxModel], options: RunOptions) -> list[OnnxModel]:
    parts = [part.with_options(options) for part in parts]
    link(parts)
    return parts


class _Judge:
    """Times the forms of one trace, and compares their scores with those of its portable form."""

    def __init__(self, trace: Trace, job: CompressionJob) -> None:
        self._trace = trace
        self._job = job
        self._whole = trace.model if len(trace.models) == 1 else trace.with_graph(trace.graph).model
        self._has_int8 = any(array.dtype == np.int8 for array in trace.graph.constants.values())
        self._first: OnnxModel | None = None  # the first form that ran

    def better(self, options: RunOptions, best: TraceForm | None) -> TraceForm | None:
        """Return the form with these options if it is right and clearly beats `best`, and else `best`."""
        seconds_to_beat = CLEAR_GAIN * best.expected_seconds if best else np.inf
        with tolerating_errors():  # OpenVINO may lack an operator
            whole = self._whole.with_options(options)
            seconds = self._job.row_seconds(whole)
            self._first = self._first or whole
            if seconds < seconds_to_beat:
                parts = _with_options(self._trace.models, options) if self._trace.model.before else [whole]
                expected = seconds + self._deferred_seconds(parts)
                return TraceForm(options, seconds, expected) if expected < seconds_to_beat else best
        return best

    def _deferred_seconds(self, parts: list[OnnxModel]) -> float:
        """Return the seconds per row that a form loses by deferring, or infinity if its scores are wrong."""
        options = parts[-1].options
        found = self._portable if options == RunOptions() else self._scores(parts)
        rounds = self._has_int8 or options.precision != "float32"
        tolerance = (ROUNDING_TOLERANCE if rounds else TOLERANCE) * self._job.spread
        # Two runtimes round a few int8 values differently, and that grows to as much as int8's own error.
        tolerance += self._has_int8 * (self._portable[-1][0] - self._teacher).abs().nanmean().item()
        for scores, expected in zip(chain(*found), chain(*self._portable), strict=True):
            errors = (scores - expected)[expected.isfinite()].abs()
            if len(errors) and not errors.mean() <= tolerance:
                return np.inf
        final = (self._portable if options.precision == "float32" else found)[-1][0]
        share = deferred_shares(self._job)(margin_error(final, self._teacher, self._job.spec))
        assert self._first is not None
        return share * (self._trace.float_seconds or self._job.row_seconds(self._first))

    def _scores(self, parts: Sequence[OnnxModel]) -> list[list[Tensor]]:
        return [[part(batch) for batch in self._batches] for part in parts]

    @cached_property
    def _batches(self) -> list[Batch]:
        """A runtime may compile other code for a single row, and for another length."""
        assert self._first is not None
        batch = collated(without_long_rows(self._job.x[self._job.affordable_rows(self._first, CHECK)]))
        return [batch, take(batch, [0]), self._trace.example]

    @cached_property
    def _portable(self) -> list[list[Tensor]]:
        return self._scores(self._trace.models)

    @cached_property
    def _teacher(self) -> Tensor:
        with torch.no_grad():
            return self._job.model(self._batches[0])

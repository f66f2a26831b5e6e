"""Running layers in int8, and choosing the layers that are better left in floating point."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from neuroevo.compress.forms import CLEAR_GAIN, TraceForm, best_form, runtimes_for
from neuroevo.compress.job import CompressionJob, SampleBudget
from neuroevo.compress.plan import GraphTransform
from neuroevo.compress.precisions import PrecisionSpace
from neuroevo.compress.quantiser import Quantiser
from neuroevo.compress.search import PlanEffort, search_plans
from neuroevo.core.batches import Batch
from neuroevo.data.log import as_log, without_long_rows
from neuroevo.data.ranges import without_extremes
from neuroevo.runtimes.onnx.options import ONNXRUNTIME
from neuroevo.runtimes.onnx.trace import Trace
from neuroevo.runtimes.runtime import NotApplicable

CALIBRATION = SampleBudget(seconds=2, min_rows=32, max_rows=256)  # for the ranges of the activations
MAX_CALIBRATION_VALUES = 2**18  # in the input of one batch, because all its inner values are kept
MAX_CALIBRATION_BATCH = 16
MIN_DEFERRAL_TO_SEARCH = 0.1  # the time that int8's rounding loses to deferred rows, as a share of its own
SEARCH = PlanEffort(seconds=1.5)


@dataclass(frozen=True)
class Quantise(GraphTransform):
    """Runs the convolutions and the large dense layers in int8. The last layer is left out unless it is huge.

    The graph is written for the runtime in which it is fastest.

    Attributes:
        float_layers: the numbers of the layers that stay in floating point too, counted from 0 among those
            that could be in int8. With None, a layer stays if its rounding costs more time than it saves.
        required: whether the plan is skipped if no layer can be in int8. Without this, the whole model may
            stay in floating point if that is faster.
    """

    float_layers: tuple[int, ...] | None = ()
    required: bool = True
    only_rounds = True
    precision = "int8"

    def apply(self, model: Trace, job: CompressionJob, rng: np.random.Generator) -> Trace:
        with job.progress.phase("Quantising", 1) as advance:
            quantiser = _calibrated(model, job)
            advance(f"{len(quantiser.layers)} layers can run in int8")
        if not quantiser.layers:
            if self.required:
                raise NotApplicable
            return model

        with job.progress.waiting("Choosing a runtime"):
            in_float = best_form(model, job)
            versions = _Versions(model, job, quantiser, in_float)
            best = versions.fastest(runtimes_for(job), self.float_layers or ())
        if not (in_float and best.form):
            return best.trace
        if (
            self.float_layers is None and job.scores.ndim == 2
        ):  # its trials need one row of scores for each input
            best = _with_searched_precisions(best, versions)
        stays_float = not self.required and in_float.expected_seconds < best.expected_seconds
        return model if stays_float else best.trace


def _calibrated(trace: Trace, job: CompressionJob) -> Quantiser:
    x = without_long_rows(job.x[job.affordable_rows(trace.model, CALIBRATION)])
    batch_size = int(np.clip(MAX_CALIBRATION_VALUES // x.shape[1:].numel(), 1, MAX_CALIBRATION_BATCH))
    batches: Iterable[Batch] = x.split(batch_size)
    if any(field.is_float for field in as_log(x).layout.fields):
        # The ranges are saved with the run, so they must not reveal values that only a few rows have.
        batches = map(without_extremes(job.x, job.cluster), batches)
    return Quantiser(trace.graph, trace.graph.shapes([trace.typical])[0], batches, not trace.ragged)


class _Version(NamedTuple):
    """An int8 version of a trace, and its best form. That is None if its runtime cannot run it."""

    trace: Trace
    form: TraceForm | None

    @property
    def expected_seconds(self) -> float:
        return self.form.expected_seconds if self.form else np.inf


class _Versions(NamedTuple):
    """Writes and measures the int8 versions of a float trace."""

    trace: Trace
    job: CompressionJob
    quantiser: Quantiser
    in_float: TraceForm | None

    def fastest(self, runtimes: list[str], float_layers: tuple[int, ...]) -> _Version:
        """Return the best version for any of the runtimes, or the one for onnxruntime if they all fail."""
        best = None
        for runtime in runtimes:
            trace = self._written(runtime, float_layers)
            version = _Version(trace, best_form(trace, self.job))
            if version.expected_seconds < (CLEAR_GAIN * best.expected_seconds if best else np.inf):
                best = version
        return best or _Version(self._written(ONNXRUNTIME, float_layers), None)

    def _written(self, runtime: str, float_layers: tuple[int, ...]) -> Trace:
        names = [layer.output[0] for layer in self.quantiser.layers]
        chosen = set(np.delete(names, float_layers)) if float_layers else None
        trace = self.trace.with_graph(self.quantiser.graph(runtime, chosen))
        trace.runtime = runtime
        trace.float_seconds = self.in_float.seconds if self.in_float else None
        return trace


def _with_searched_precisions(all_int8: _Version, versions: _Versions) -> _Version:
    """Return the version that a search of the layers' precisions finds, if it measures better."""
    trace, job, quantiser, in_float = versions
    in_int8 = all_int8.form
    assert in_float and in_int8
    lost = (in_int8.expected_seconds - in_int8.seconds) - (in_float.expected_seconds - in_float.seconds)
    if lost < MIN_DEFERRAL_TO_SEARCH * in_int8.seconds or in_int8.seconds > in_float.seconds:
        return all_int8
    space = PrecisionSpace(job, trace, quantiser, in_float, in_int8, Quantise)
    (found,) = search_plans(space, SEARCH)
    if found.genome.all() or not found.genome.any():
        return all_int8
    mixed = versions.fastest([in_int8.options.runtime], space.float_layers(found.genome))
    return min(all_int8, mixed, key=lambda version: version.expected_seconds)

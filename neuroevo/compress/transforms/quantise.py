"""Running layers in int8, and choosing the layers that are better left in float32."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from neuroevo.cascade.harm import flip_chance
from neuroevo.compress.job import CompressionJob, SampleBudget
from neuroevo.compress.plan import GraphTransform
from neuroevo.compress.quantiser import Quantiser
from neuroevo.core.batches import Batch
from neuroevo.data.log import as_log, without_long_rows
from neuroevo.data.ranges import without_extremes
from neuroevo.runtimes.model import run_batched
from neuroevo.runtimes.onnx.trace import Trace
from neuroevo.runtimes.runtime import NotApplicable

CALIBRATION = SampleBudget(seconds=2, min_rows=32, max_rows=256)  # for the ranges of the activations
TRIAL = SampleBudget(seconds=0.4, min_rows=8, max_rows=128)  # for the error of one choice of layers
MAX_CALIBRATION_VALUES = 2**18  # in the input of one batch, because all its inner values are kept
MAX_CALIBRATION_BATCH = 16
MIN_DEFERRAL_TO_SEARCH = 0.3  # the time for deferred rows, as a share of the int8 model's own time
MAX_LAYER_GROUPS = 24
CLEAR_GAIN = 0.9  # the layers are judged on few rows, so a smaller gain than this may be luck


@dataclass(frozen=True)
class Quantise(GraphTransform):
    """Runs the convolutions and the large dense layers in int8. The last layer always stays in float32.

    Attributes:
        float_layers: the numbers of the layers that stay in float32 too, counted from 0 among those that
            could be in int8. With None, a layer stays if its rounding error costs more time than it saves.
        required: whether the plan is skipped if no layer can be in int8.
    """

    float_layers: tuple[int, ...] | None = ()
    required: bool = True
    only_rounds = True
    precision = "int8"

    def apply(self, model: Trace, job: CompressionJob, rng: np.random.Generator) -> Trace:
        with job.progress.phase("Quantising", 1) as advance:
            quantiser = _calibrated(model, job)
            layers = [node.output[0] for node in quantiser.layers]
            if not layers and self.required:
                raise NotApplicable
            if self.float_layers:
                model = model.with_graph(quantiser.graph(set(np.delete(layers, self.float_layers))))
            elif layers and self.float_layers is None:
                model = _LayerSearch(model, job).fastest(quantiser, layers)
            elif layers:
                model = model.with_graph(quantiser.graph())
            advance(f"{len(layers)} layers can run in int8")
        return model


def _calibrated(trace: Trace, job: CompressionJob) -> Quantiser:
    x = without_long_rows(job.x[job.affordable_rows(trace.model, CALIBRATION)])
    batch_size = int(np.clip(MAX_CALIBRATION_VALUES // x.shape[1:].numel(), 1, MAX_CALIBRATION_BATCH))
    batches: Iterable[Batch] = x.split(batch_size)
    if any(field.is_float for field in as_log(x).layout.fields):
        # The ranges are saved with the run, so they must not reveal values that only a few rows have.
        batches = map(without_extremes(job.x, job.cluster), batches)
    return Quantiser(trace.graph, trace.graph.shapes([trace.typical])[0], batches, not trace.ragged)


class _LayerSearch:
    """Trades the time that int8 layers save against the rows that their rounding error forces to defer."""

    def __init__(self, float_trace: Trace, job: CompressionJob) -> None:
        self._float = float_trace
        self._job = job
        self._rows = job.affordable_rows(float_trace.model, TRIAL)
        self._margins = job.output.confidence(job.scores).sort(descending=True).values.numpy()

    def fastest(self, quantiser: Quantiser, layers: list[str]) -> Trace:
        """Start with all layers in int8, and return groups to float32, the noisiest per second first."""
        best = self._float.with_graph(quantiser.graph())
        seconds = self._job.row_seconds(best.model)
        deferral_seconds = self._deferral_seconds(best)
        if deferral_seconds < MIN_DEFERRAL_TO_SEARCH * seconds:
            return best

        groups = [set(group) for group in np.array_split(layers, min(len(layers), MAX_LAYER_GROUPS))]
        work = self._float.work(self._float.graph)
        each_alone = (self._float.with_graph(quantiser.graph(group)) for group in groups)
        variances = np.array([self._noise(trace) ** 2 for trace in each_alone])
        float_seconds = [sum(work[layer][1] for layer in group) for group in groups]
        seconds_to_beat = CLEAR_GAIN * (seconds + deferral_seconds)
        in_int8 = set(layers)
        for number in np.argsort(-variances / float_seconds)[:-1]:
            in_int8 -= groups[number]
            trial = self._float.with_graph(quantiser.graph(in_int8))
            seconds = self._job.row_seconds(trial.model)
            if seconds >= seconds_to_beat:
                break
            seconds += self._deferral_seconds(trial)
            if seconds < seconds_to_beat:
                best = trial
                seconds_to_beat = seconds
        return best

    def _noise(self, trace: Trace) -> float:
        """Return the mean error of the model's margin."""
        scores = run_batched(trace.model, self._job.x[self._rows])
        return self._job.output.confidence_error(scores, self._job.scores[self._rows]).abs().mean().item()

    def _deferral_seconds(self, trace: Trace) -> float:
        """Return the expected time per row in the float model, if this one may use half of the budget."""
        expected_flips = flip_chance(self._margins, self._noise(trace)).cumsum()
        deferred_share = np.mean(expected_flips > self._job.budget / 2 * len(self._margins))
        return float(deferred_share) * self._job.row_seconds(self._float.model)

"""The space of plans that keep every layer, and choose which of them run in int8."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from neuroevo.compress.forms import TraceForm
from neuroevo.compress.job import CompressionJob, SampleBudget
from neuroevo.compress.plan import Plan, Transform
from neuroevo.compress.quantiser import Quantiser
from neuroevo.compress.space import Gene, PlanSpace
from neuroevo.compress.trials import CLOSE_CLASSES
from neuroevo.runtimes.model import run_batched
from neuroevo.runtimes.onnx.options import RunOptions
from neuroevo.runtimes.onnx.trace import Trace

MAX_GROUPS = 16
GROUP_TRIAL = SampleBudget(seconds=0.25, min_rows=16, max_rows=128)  # for the error of one group in int8
TRIAL_SECONDS = 20e-6  # for a row, as a trial only adds up errors


class PrecisionSpace(PlanSpace):
    """A gene for each group of layers: int8, or the faster of bfloat16 and float32.

    The error that each group causes alone is measured once. Rounding errors are small, so they add up, and a
    trial needs no model.

    Args:
        job: the samples.
        trace: the model in float32.
        quantiser: has calibrated that model.
        in_float: its best form.
        in_int8: its best form with all layers in int8.
        transform: makes the transform that keeps the layers with these numbers out of int8.
    """

    name = "precision"
    sizes = (None,)

    def __init__(
        self,
        job: CompressionJob,
        trace: Trace,
        quantiser: Quantiser,
        in_float: TraceForm,
        in_int8: TraceForm,
        transform: Callable[[tuple[int, ...]], Transform],
    ) -> None:
        super().__init__(job)
        self._trace = trace
        self._transform = transform
        self._quantiser = quantiser
        self._in_float = in_float
        self._in_int8 = in_int8
        work = trace.work(trace.graph)
        shares = np.array([work[layer.output[0]][1] for layer in quantiser.layers])
        shares /= shares.sum()
        # A group has few layers, or little work.
        places = (shares.cumsum() - shares / 2 + np.linspace(0, 1, len(shares), endpoint=False)) / 2
        numbers = np.arange(len(shares)) if len(shares) <= MAX_GROUPS else (places * MAX_GROUPS).astype(int)
        self._groups = [np.flatnonzero(numbers == number) for number in np.unique(numbers)]
        saving = max(in_float.seconds - in_int8.seconds, 0)
        self._savings = saving * np.array([shares[group].sum() for group in self._groups])
        levels = ("int8", in_float.options.precision)
        self.genes = [
            Gene(f"layers {group[0]} to {group[-1]}", "precision", levels) for group in self._groups
        ]

    def float_layers(self, genome: np.ndarray) -> tuple[int, ...]:
        """Return the numbers of the layers that a genome keeps out of int8."""
        kept = (group for group, level in zip(self._groups, genome, strict=True) if level)
        return tuple(int(layer) for group in kept for layer in group)

    def seconds(self, genomes: np.ndarray) -> np.ndarray:
        return self._in_int8.seconds + genomes @ self._savings

    def trial_seconds(self, genome: np.ndarray) -> float:
        return TRIAL_SECONDS

    def scores(self, genome: np.ndarray, rows: np.ndarray) -> Tensor:
        """Return the fallback's scores, each with the error that another row has at the same rank."""
        own, by_group = self._errors
        errors = own + by_group[genome == 0].sum(0)
        scores = self.job.scores[rows]
        ranked = scores.topk(errors.shape[1]).indices
        return scores.scatter_add(1, ranked, errors[np.arange(len(rows)) % len(errors)])

    @cached_property
    def _errors(self) -> tuple[Tensor, Tensor]:
        """The float model's `[rows, ranks]` errors, and the `[groups, rows, ranks]` that int8 adds."""
        job = self.job
        rows = job.affordable_rows(self._trace.model, GROUP_TRIAL)
        ranked = (
            job.scores[rows]
            .topk(job.spec.n_scores if job.spec else min(job.scores.shape[1], CLOSE_CLASSES))
            .indices
        )
        runtime = self._in_int8.options.runtime
        names = np.array([layer.output[0] for layer in self._quantiser.layers])

        def scores(trace: Trace, options: RunOptions) -> Tensor:
            return run_batched(trace.model.with_options(options), job.x[rows]).gather(1, ranked)

        graphs = (self._quantiser.graph(runtime, set(names[group])) for group in self._groups)
        alone = torch.stack([scores(self._trace.with_graph(graph), RunOptions(runtime)) for graph in graphs])
        own = scores(self._trace, self._in_float.options) - job.scores[rows].gather(1, ranked)
        return own, alone - scores(self._trace, RunOptions(runtime))

    def plans(self, genomes: Sequence[np.ndarray]) -> list[Plan]:
        return [Plan(self.name, (self._transform(self.float_layers(genome)),)) for genome in genomes]

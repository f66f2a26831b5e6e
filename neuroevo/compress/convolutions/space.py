"""Slim models: a convolutional network or a perceptron with fewer channels, blocks and pixels."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from scipy.linalg import qr
from scipy.optimize import nnls
from torch import Tensor, nn

from neuroevo.compress.build import PlanBuilder
from neuroevo.compress.convolutions.genes import SlimGenes
from neuroevo.compress.convolutions.network import Network, channels_last
from neuroevo.compress.convolutions.pruning import Pruner
from neuroevo.compress.convolutions.recognise import recognised
from neuroevo.compress.convolutions.recovery import SlimTeacher
from neuroevo.compress.convolutions.structure import Structure
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.plan import Plan, Transform
from neuroevo.compress.space import PlanSpace, Replace
from neuroevo.compress.transforms.quantise import Quantise
from neuroevo.compress.trials import Trials
from neuroevo.core.failures import raise_if_transient
from neuroevo.core.progress import Progress
from neuroevo.core.seeds import generator
from neuroevo.data.inputs import subsample
from neuroevo.data.log import collated
from neuroevo.data.ranges import without_rare_features
from neuroevo.runtimes.model import run_batched
from neuroevo.runtimes.runtime import NotApplicable, TorchRuntime
from neuroevo.runtimes.timing import Work

MAX_TRAINING_SECONDS = 700.0  # of one core
TRAINING_IN_ROWS = 7e6  # a fast model trains for less: as long as it would take to serve so many rows
# The rows to which the layers are refitted.
FIT_ROWS = (16, 4096)
FIT_VALUES = 2**25  # in the results of all the layers
MAX_DENSE_VALUES = 2**27  # in the rows from which a perceptron learns
TIMED_SHARES = (0.1, 0.3, 1)  # of the whole network's MACs, in some of the variants that are timed
TIMED_ROWS = 32
SIZES = (0.05, 0.1, 0.15, 0.22, 0.32, 0.45, 0.65)  # shares of the whole time, between which uniform plans lie
UNIFORM_SECONDS = 8.0  # for the trials of the uniform plans
UNIFORM_PER_SIZE = (1, 6)
# The times of some work for one row, as multiples of the time that it takes to serve it.
REFIT_FACTOR = 50
TRIAL_FACTOR = 8
TRAINING_FACTOR = 5  # relative to the whole network, and with the teacher's share
TYPICAL_TRIAL_ROWS = 64
KEPT_TRIALS = 8  # networks, because the best plans of a generation run again on more rows
# After training on n samples, about (n / FIRST_USEFUL_SAMPLES) ** -RECOVERY_POWER of a trial's error is left.
FIRST_USEFUL_SAMPLES = 20_000
RECOVERY_POWER = 0.2
CLEAR_GAIN = 0.9  # a plan is trained only if its cascade is expected to take at most this share of the time
QUANTISE = Quantise(required=False)


@dataclass(frozen=True)
class RecoverSlim(Transform):
    """Trains a pruned network for at most so many `seconds` of one core."""

    teacher: SlimTeacher
    seconds: float
    edits_model = False

    def apply(self, model: Network, job: CompressionJob, rng: np.random.Generator) -> Network:
        return self.teacher.train(model, self.seconds, rng)


class ConvolutionSpace(PlanSpace):
    """The slim models of a network that is made of convolutions and dense layers."""

    name = "slim copy"
    sizes = (None,)  # a second size would save less than its share of the training time loses
    gains_from_search = False

    def __init__(self, job: CompressionJob) -> None:
        network = recognised(job.editable_model(), job.sample)
        structure = Structure(network, job.sample[:2])
        if isinstance(network.steps[structure.stem], nn.Linear):
            job = _without_rare_features(job)
        super().__init__(job)
        self._genes = SlimGenes(structure)
        self.genes = self._genes.genes
        self._uniform = self._genes.uniform()
        if len(self._uniform) == 1:
            raise NotApplicable
        row_values = sum(structure.shapes[number].numel() for number in network.layers())
        rows = generator(job.seed, "refit rows").permutation(len(job.x))
        self._fit_rows = np.sort(rows[: np.clip(FIT_VALUES // row_values, *FIT_ROWS)])
        self._pruner = Pruner(structure, collated(job.x[self._fit_rows]), job.seed, job.spec is None)
        self._teacher = SlimTeacher(network, job)
        self._trial_network = lru_cache(KEPT_TRIALS)(self._built)
        self._rates = self._fitted_rates()

        self._whole_seconds = float(self.seconds(self._genes.highest[None])[0])
        self._training_seconds = min(TRAINING_IN_ROWS * self._whole_seconds, MAX_TRAINING_SECONDS)
        samples = self._training_seconds / (TRAINING_FACTOR * self._whole_seconds)
        self.error_after_recovery = min((samples / FIRST_USEFUL_SAMPLES) ** -RECOVERY_POWER, 1)

    def seconds(self, genomes: np.ndarray) -> np.ndarray:
        return self._genes.work(genomes)[0] @ self._rates

    def scores(self, genome: np.ndarray, rows: np.ndarray) -> Tensor:
        try:
            network = self._trial_network(tuple(genome))
        except RuntimeError as error:  # too few pixels are left for some step
            raise_if_transient(error)
            return torch.full_like(self.job.scores[rows], torch.nan)
        return run_batched(network, self.job.x[rows])

    def trial_seconds(self, genome: np.ndarray) -> float:
        factor = TRIAL_FACTOR + REFIT_FACTOR * len(self._fit_rows) / TYPICAL_TRIAL_ROWS
        return factor * float(self.seconds(genome[None])[0])

    def uniform(self, size: float | None) -> np.ndarray:
        """Return a few uniform plans for each size. Those that keep most weights learn best."""
        seconds = self.seconds(self._uniform)
        _, weights = self._genes.work(self._uniform)
        order = np.lexsort((-seconds, -weights.round()))
        trial = SIZES[3] * self.trial_seconds(self._genes.highest) * TYPICAL_TRIAL_ROWS
        count = int(np.clip(UNIFORM_SECONDS / (len(SIZES) * trial), *UNIFORM_PER_SIZE))
        bands = np.searchsorted(SIZES, seconds[order] / self._whole_seconds)
        chosen = [number for band in range(len(SIZES)) for number in order[bands == band][:count]]
        return self._uniform[chosen or [seconds.argmin()]]

    def plans(self, genomes: Sequence[np.ndarray]) -> list[Plan]:
        """Return the plan of the genome, unless it is not expected to be worth its training."""
        (genome,) = genomes
        trials = Trials(self, TYPICAL_TRIAL_ROWS, generator(self.job.seed, "worth training"))
        if trials.losses(genome[None], 0, None)[0] > CLEAR_GAIN * self._whole_seconds:
            return []
        prune = Replace(self._trial_network(tuple(genome)))
        return [Plan(self.name, (prune, RecoverSlim(self._teacher, self._training_seconds), QUANTISE))]

    def _built(self, genome: tuple[int, ...], fitted: bool = True) -> Network:
        return self._pruner.built(self._genes.architecture(np.array(genome)), fitted)

    def _fitted_rates(self) -> np.ndarray:
        """Time a few variants, and return the seconds for each kind of work that explain their times best."""
        work, _ = self._genes.work(self._uniform)
        work = work / (units := work.max(0).clip(min=1))
        macs = work[:, :2] @ units[:2]
        by_size = [np.abs(np.log(macs / macs.max() / share)).argmin() for share in TIMED_SHARES]
        # The pivots are the variants whose kinds of work differ most, which lets the fit tell those apart.
        pivots = qr((work / np.linalg.norm(work, axis=1, keepdims=True)).T, pivoting=True, mode="r")[1]
        relative = []
        for number in np.unique([*by_size, *pivots[: np.linalg.matrix_rank(work)]]):
            with suppress(RuntimeError):  # too few pixels are left for some step
                relative.append(work[number] / self._measured_seconds(self._uniform[number]))
        return nnls(np.array(relative), np.ones(len(relative)))[0] / units

    def _measured_seconds(self, genome: np.ndarray) -> float:
        """Return the seconds per row of a genome's network, in the form in which it would serve."""
        job = self.job
        network = self._built(tuple(genome), fitted=False)
        rows = subsample(len(job.x), TIMED_ROWS if job.x.is_cpu else job.batch_size)
        batch = collated(job.x[rows[: job.batch_size]])

        def prepare() -> Work:
            if job.runtime == TorchRuntime.name:
                dtype = torch.float32 if job.x.is_cpu else torch.float16
                return partial(network.requires_grad_(False).to(dtype), channels_last(batch).to(dtype))
            few = replace(
                job,
                model=network,
                x=job.x[rows],
                known_scores=None,
                cluster=None,
                present=None,
                progress=Progress(),
            )
            plan = Plan(self.name, (QUANTISE,))
            served: Any = PlanBuilder(few, [plan]).build(plan)[-1]
            return partial(served, batch)

        key = f"serving {network.signature(batch)} on {len(batch)} rows, runtime={job.runtime}"
        return job.latency.seconds(key, prepare, device=job.x.device) / len(batch)


def _without_rare_features(job: CompressionJob) -> CompressionJob:
    """Return the job without the features that only a few rows set.

    A dense first layer has weights for each feature. Those that training changed would show which occurred.
    """
    rows = subsample(len(job.x), MAX_DENSE_VALUES // job.x.shape[1:].numel())
    x = collated(job.x[rows])
    cluster = None if job.cluster is None else job.cluster[rows]
    return replace(
        job, x=without_rare_features(x, x, cluster), known_scores=job.scores[rows], cluster=cluster
    )

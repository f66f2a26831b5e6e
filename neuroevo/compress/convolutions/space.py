"""Slim models: a convolutional network or a perceptron with fewer channels, blocks and pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor, nn

from neuroevo.compress.build import PlanBuilder
from neuroevo.compress.convolutions.genes import Genes
from neuroevo.compress.convolutions.pruning import Architecture, Pruner
from neuroevo.compress.convolutions.recognise import recognised
from neuroevo.compress.convolutions.recovery import Teacher
from neuroevo.compress.convolutions.structure import Structure
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.plan import Plan, Transform
from neuroevo.compress.space import PlanSpace
from neuroevo.compress.transforms.quantise import Quantise
from neuroevo.core.seeds import generator
from neuroevo.data.inputs import subsample
from neuroevo.data.log import collated
from neuroevo.runtimes.model import run_batched
from neuroevo.runtimes.runtime import NotApplicable
from neuroevo.runtimes.timing import Work

SIZE = 0.2  # as a share of the whole network's time
TRAINING_SECONDS = 700.0  # of one core
# The rows to which the layers are refitted.
FIT_ROWS = (16, 4096)
FIT_VALUES = 2**25  # in the results of all the layers
TIMED_SHARES = (0.05, 0.12, 0.25, 0.5, 1)  # of the whole network's MACs, in the variants that are timed
TIMED_ROWS = 32
QUANTISE = Quantise(required=False)


@dataclass(frozen=True)
class Prune(Transform):
    """Replaces the model with a smaller network that inherits its weights."""

    pruner: Pruner
    architecture: Architecture
    fitted: bool = True
    edits_model = False

    def apply(self, model: nn.Module, job: CompressionJob, rng: np.random.Generator) -> nn.Module:
        return self.pruner.built(self.architecture, self.fitted)


@dataclass(frozen=True)
class Recover(Transform):
    """Trains a pruned network for at most so many `seconds` of one core."""

    teacher: Teacher
    seconds: float
    edits_model = False

    def apply(self, model: nn.Module, job: CompressionJob, rng: np.random.Generator) -> nn.Module:
        return self.teacher.train(model, self.seconds, rng)


class ConvolutionSpace(PlanSpace):
    """The slim models of a network that is made of convolutions and dense layers."""

    name = "slim copy"
    error_after_recovery = 0.5
    gains_from_search = False

    def __init__(self, job: CompressionJob) -> None:
        super().__init__(job)
        network = recognised(job.editable_model(), job.sample)
        structure = Structure(network, job.sample[:2])
        self._genes = Genes(structure)
        self.genes = self._genes.genes
        if not self._genes.highest.any():
            raise NotApplicable
        row_values = sum(structure.shapes[number].numel() for number in network.layers())
        rows = generator(job.seed, "refit rows").permutation(len(job.x))[
            : np.clip(FIT_VALUES // row_values, *FIT_ROWS)
        ]
        self._pruner = Pruner(structure, collated(job.x[np.sort(rows)]), job.seed)
        self._teacher = Teacher(network, job)
        self.sizes = [SIZE * float(self.seconds(self._genes.highest[None])[0])]

    def seconds(self, genomes: np.ndarray) -> np.ndarray:
        return self._genes.work(genomes) @ self._rates

    @cached_property
    def _rates(self) -> np.ndarray:
        """The seconds for each kind of work, fitted to the times of a few variants."""
        variants = self._uniform_genomes
        work = self._genes.work(variants)
        macs = work[:, :2].sum(1)
        chosen = np.unique([np.abs(np.log(macs / macs.max() / share)).argmin() for share in TIMED_SHARES])
        seconds = np.array([self._measured_seconds(variants[number]) for number in chosen])
        relative = work[chosen] / seconds[:, None]
        units = relative.max(0).clip(min=1e-30)
        return nnls(relative / units, np.ones(len(chosen)))[0] / units

    @cached_property
    def _uniform_genomes(self) -> np.ndarray:
        return np.unique(self._genes.uniform().reshape(-1, len(self.genes)), axis=0)

    def _measured_seconds(self, genome: np.ndarray) -> float:
        job = self.job
        prune = Prune(self._pruner, self._genes.architecture(genome), fitted=False)
        network = self._pruner.built(prune.architecture, fitted=False)
        rows = subsample(len(job.x), TIMED_ROWS)
        batch = collated(job.x[rows[: job.batch_size]])

        def prepare() -> Work:
            few = replace(job, x=job.x[rows], known_scores=job.scores[rows], cluster=None)
            plan = Plan(self.name, (prune, QUANTISE))
            return partial(PlanBuilder(few, [plan]).build(plan)[-1], batch)

        key = f"serving {network.signature(batch)} on {len(batch)} rows"
        return job.latency.seconds(key, prepare, device=job.x.device) / len(batch)

    def scores(self, genome: np.ndarray, rows: np.ndarray) -> Tensor:
        try:
            network = self._pruner.built(self._genes.architecture(genome))
        except RuntimeError:  # too few pixels are left for some step
            return torch.full_like(self.job.scores[rows], torch.nan)
        return run_batched(network, self.job.x[rows])

    def uniform(self, size: float | None) -> np.ndarray:
        genomes = self._uniform_genomes
        if size is None:
            return genomes
        return genomes[np.abs(np.log(self.seconds(genomes) / size)).argsort(kind="stable")[:8]]

    def plans(self, genomes: Sequence[np.ndarray]) -> list[Plan]:
        (genome,) = genomes
        prune = Prune(self._pruner, self._genes.architecture(genome))
        return [Plan(self.name, (prune, Recover(self._teacher, TRAINING_SECONDS), QUANTISE))]

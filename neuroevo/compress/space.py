"""Plan spaces: the choices that each layer of a model offers, which `search.py` searches."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from neuroevo.compress.job import CompressionJob
from neuroevo.compress.plan import Plan, Transform


class Gene(NamedTuple):
    """One choice of a plan.

    Attributes:
        layer: the name of the layer, as the report shows it.
        kind: what is chosen, such as "heads", "neurons", "channels", "tokens", "resolution" or "precision".
        levels: the options, from the cheapest to the most faithful. A number is the share that is kept, where
            0 removes the layer. A text names an option, such as "int8".
    """

    layer: str
    kind: str
    levels: tuple[float, ...] | tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Replace(Transform):
    """Replaces the model with the module of a genome, which has inherited its weights."""

    module: nn.Module
    only_rounds: bool = False
    edits_model = False

    def apply(self, model: nn.Module, job: CompressionJob, rng: np.random.Generator) -> nn.Module:
        return self.module


class PlanSpace(ABC):
    """All the plans of one kind for one model. A *genome* is `[genes]` integers, each a position in `levels`.

    The constructor collects statistics and prepares the weights of every level. A trial then inherits those
    weights, and trains nothing. The constructor raises `NotApplicable` if the model is of another kind.

    Attributes:
        name: the name of the space in reports, and the beginning of the names of its plans.
        genes: the choices.
        sizes: the seconds per row at which plans are wanted, largest first. Each size may become a stage.
            With None in place of a number, the search also chooses the size.
        error_after_recovery: the share of a trial's error that is expected to remain after training.
        gains_from_search: whether evolution beats the best uniform plan in this space. If it does not, it
            runs only on request.
    """

    name: str
    genes: Sequence[Gene]
    sizes: Sequence[float | None]
    error_after_recovery = 1.0
    gains_from_search = True

    def __init__(self, job: CompressionJob) -> None:
        self.job = job

    @property
    def highest(self) -> np.ndarray:
        """The genome of the whole model."""
        return np.array([len(gene.levels) - 1 for gene in self.genes])

    @abstractmethod
    def seconds(self, genomes: np.ndarray) -> np.ndarray:
        """Return the `[P]` expected seconds per row of `[P, genes]` genomes, from the latency table.

        This is called for many thousands of genomes, so it must not build or time a model.
        """

    @abstractmethod
    def scores(self, genome: np.ndarray, rows: np.ndarray) -> Tensor:
        """Return the `[len(rows), classes]` scores of a trial, for these positions in `job.x`.

        A search passes the same few lists of rows again and again, so what depends only on them may be kept.
        """

    @abstractmethod
    def plans(self, genomes: Sequence[np.ndarray]) -> list[Plan]:
        """Return the plans that build and train these genomes, of which there is one for each of `sizes`."""

    def deferral_seconds(self, genomes: np.ndarray) -> np.ndarray:
        """Return the `[P]` seconds of a row that each genome defers. By default the whole model runs it."""
        return self.seconds(self.highest[None]).repeat(len(genomes))

    def trial_seconds(self, genome: np.ndarray) -> float:
        """Return the expected seconds that `scores` takes per row. The search divides its time by this."""
        return 3 * float(self.seconds(genome[None])[0])

    def uniform(self, size: float | None) -> np.ndarray:
        """Return `[K, genes]` plans of about this size that treat all layers alike, the most promising first.

        By default, every gene keeps the same share of its levels.
        """
        genomes = np.unique(np.round(np.linspace(0, 1, 65)[:, None] * self.highest).astype(np.int64), axis=0)
        if size is None:
            return genomes
        return genomes[[np.abs(np.log(self.seconds(genomes) / size)).argmin()]]

    def predicted(self, size: float | None) -> np.ndarray:
        """Return `[K, genes]` plans within this size that the layers' statistics favour, if any."""
        return np.empty((0, len(self.genes)), np.int64)

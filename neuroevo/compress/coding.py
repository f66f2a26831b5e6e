"""How the genetic algorithm crosses and mutates plans.

A trial takes a large part of a second, so offspring are prepared with care. Each is brought back to the size
that is searched, and is the most promising of several variants, as predicted from the trials so far.
"""

import numpy as np

from neuroevo.compress.trials import Trials
from neuroevo.optim.coding import MIXING_CROSSOVERS, segments

STRENGTHS = {"weak": 1.0, "average": 2.0, "strong": 4.0}  # factors on the mutation rate
VARIANTS = 12  # of each offspring, from which the prediction chooses
# The variances of the prediction's prior, for the logarithm of the error.
KIND_VARIANCE = 1.0  # of the effect that all the genes of one kind share
GENE_VARIANCE = 0.3  # of the effect of one gene
CURVATURE_VARIANCE = 0.1  # of the part of that effect which is not linear in its level
NOISE_VARIANCE = 1e-3
DARING = 0.5  # so many standard deviations of a prediction count in a variant's favour


class PlanCoding:
    """A `Coding` whose genomes are those of a plan space.

    Args:
        trials: the trials of the space, from which variants are judged.
        start: the first of `starts`.
        size: the most seconds per row of a genome, or None for no limit.

    Attributes:
        starts: the genomes from which the first population is made.
    """

    crossovers: tuple[str, ...] = MIXING_CROSSOVERS
    mutations: tuple[str, ...] = tuple(STRENGTHS)

    def __init__(self, trials: Trials, start: np.ndarray, size: float | None) -> None:
        self.length = len(start)
        self._trials = trials
        self.starts = [start]
        self._size = size
        self._highest = trials.highest
        kinds = np.array([gene.kind for gene in trials.space.genes])
        in_kind = kinds[:, None] == np.unique(kinds)
        self._kind_means = in_kind / in_kind.sum(0)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return the starting genomes, followed by mutants of each in turn."""
        genomes = np.resize(self.starts, (count, self.length))
        mutants = self.mutate("strong", genomes, 1 / self.length, rng)
        return np.concatenate([genomes[: len(self.starts)], mutants[len(self.starts) :]])

    def random(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return genomes of the right size whose genes are drawn independently."""
        return self.resized(rng.integers(self._highest + 1, size=(count, self.length)), rng)

    def decode(self, genomes: np.ndarray) -> np.ndarray:
        return genomes.copy()

    def distance(self, genomes: np.ndarray, others: np.ndarray) -> np.ndarray:
        return np.abs(genomes - others).sum(-1)

    def cross(
        self, method: str, population: np.ndarray, parents: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        first, second = population[parents.T]
        if method == "none":
            return first
        if method == "uniform":
            return np.where(rng.random(first.shape) < 0.5, second, first)
        start, stop = segments(method, len(parents), self.length, rng)
        places = np.arange(self.length)
        return np.where((start[:, None] <= places) & (places < stop[:, None]), second, first)

    def mutate(self, method: str, genomes: np.ndarray, rate: float, rng: np.random.Generator) -> np.ndarray:
        variants = np.repeat(genomes, VARIANTS, axis=0)
        changes = rng.random(variants.shape) < STRENGTHS[method] * rate
        changes[np.arange(len(variants)), rng.integers(self.length, size=len(variants))] = True
        steps = rng.choice([-2, -1, -1, 1, 1, 2], size=variants.shape)
        variants = self.resized((variants + changes * steps).clip(0, self._highest), rng)
        best = self._predicted_losses(variants).reshape(-1, VARIANTS).argmin(1)
        return variants[np.arange(len(genomes)) * VARIANTS + best]

    def change_one(self, genomes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.mutate("weak", genomes, 0, rng) if len(genomes) else genomes

    def resized(self, genomes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Lower random genes of the genomes that are too slow, and then raise those that have room."""
        if self._size is None:
            return genomes
        seconds = self._trials.space.seconds
        genomes = genomes.copy()
        while len(slow := np.flatnonzero((seconds(genomes) > self._size) & genomes.any(1))):
            genomes[slow, (rng.random((len(slow), self.length)) * (genomes[slow] > 0)).argmax(1)] -= 1
        rows = np.arange(len(genomes))
        for genes in rng.integers(self.length, size=(3 * self.length, len(genomes))):
            raised = genomes.copy()
            raised[rows, genes] += genomes[rows, genes] < self._highest[genes]
            genomes = np.where(seconds(raised)[:, None] <= self._size, raised, genomes)
        return genomes

    def _predicted_losses(self, genomes: np.ndarray) -> np.ndarray:
        """Return `[P]` hopeful losses, by Bayesian linear regression on the first round's trials so far."""
        known = {genes: trial for genes, trial in self._trials.results[0].items() if 0 < trial.error < np.inf}
        if not known:
            return np.zeros(len(genomes))
        seen = self._features(np.array(list(known)))
        log_errors = np.log([trial.error for trial in known.values()])
        centre = seen.mean(0)
        seen = seen - centre
        covariance = np.linalg.inv(seen.T @ seen / NOISE_VARIANCE + np.eye(seen.shape[1]))
        weights = covariance @ seen.T @ log_errors / NOISE_VARIANCE
        new = self._features(genomes) - centre
        deviations = np.sqrt(((new @ covariance) * new).sum(1).clip(min=0))
        losses = log_errors.mean() + new @ weights - DARING * deviations
        if self._size is None:  # at a fixed size, the lowest error is the lowest loss
            deferred = self._trials.deferred_seconds(genomes, np.exp(losses))
            losses = self._trials.space.seconds(genomes) + deferred
        return np.where([tuple(genome) in known for genome in genomes.tolist()], np.inf, losses)

    def _features(self, genomes: np.ndarray) -> np.ndarray:
        """Return `[P, features]`, each scaled by the standard deviation of its weight in the prior."""
        levels = genomes / np.maximum(self._highest, 1)
        by_kind = KIND_VARIANCE**0.5 * levels @ self._kind_means
        return np.hstack([by_kind, GENE_VARIANCE**0.5 * levels, CURVATURE_VARIANCE**0.5 * (1 - levels) ** 2])

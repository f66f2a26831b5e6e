"""A light CMA-ES for the weights of a NEAT species, behind the `Optimizer` interface.

It uses matrix adaptation (Beyer and Sendhoff, 2017), which multiplies a square root of the covariance by a
small correction and so needs no eigendecomposition. The `cma` package would take longer for a generation than
all the rest of a small search, and it cannot inherit a covariance when the number of weights changes.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from neuroevo.optim.cmaes import MAX_FULL_DIMENSION, default_population_size
from neuroevo.optim.optimizer import Asked, Optimizer

MAX_STEP = 1e6  # keeps float32 weights from overflowing if the losses fall without end
# Once a net's outputs saturate, only the direction of its weights matters. Steps would then grow without end,
# and give controllers that are all or nothing. So only on a slope may they exceed this multiple of
# their first size.
WIDENING = 3.0
SLOPE_CORRELATION = 0.9  # how closely the ranks of mirrored samples must mirror each other to show a slope
SPEEDUP = 1.5  # a species lives briefly, so its covariance learns this much faster than usual
VARIABLES_PER_SPEEDUP = 40  # without noise, a larger covariance can learn faster still, in proportion
PLATEAU_GROWTH = 1.3  # steps grow by this factor while all losses are equal
DISTRIBUTION = ("mean", "shape", "path", "limit")  # the attributes that hold what a strategy has learnt


class _Rates(NamedTuple):
    """Learning rates from Hansen's tutorial (2016), or from Ros and Hansen (2008) for a diagonal."""

    positive: np.ndarray  # [samples]: the weights of the better half, by rank
    negative: np.ndarray  # [samples]: the weights of the worse half
    path: float
    path_gain: float
    damping: float
    rank_one: float
    rank_mu: float


@lru_cache(maxsize=64)
def _rates(n: int, samples: int, full: bool, speedup: float) -> _Rates:
    weights = np.log((samples + 1) / 2) - np.log(np.arange(1, samples + 1))
    positive = np.maximum(weights, 0)
    positive /= positive.sum()
    mu = 1 / (positive**2).sum()
    speedup = speedup if full else (n + 2) / 3
    rank_one = speedup * 2 / ((n + 1.3) ** 2 + mu)
    rank_mu = min(1 - rank_one, speedup * 2 * (mu - 1.75 + 1 / mu) / ((n + 2) ** 2 + mu))
    negative = np.minimum(weights, 0)
    negative *= min(1, 0.2 + 2 * (1 - rank_one - rank_mu) / (n * rank_mu)) / -negative.sum()
    path = (mu + 2) / (n + mu + 5)
    # Mirrored samples partly cancel, so under random selection the path is shorter than mu suggests.
    random_variance = 1 / mu - (1 - 1 / mu) / (samples - 1)
    path_gain = math.sqrt(path * (2 - path) / random_variance)
    damping = 1 + path + 2 * max(0, math.sqrt((mu - 1) / (n + 1)) - 1)
    return _Rates(positive, negative, path, path_gain, damping, rank_one, rank_mu)


def _is_slope(order: np.ndarray) -> bool:
    """Return whether mirrored samples have mirrored ranks, as they do where the loss is linear."""
    rank = order.argsort() - (len(order) - 1) / 2
    half = math.ceil(len(order) / 2)
    return bool(-2 * rank[: len(order) - half] @ rank[half:] > SLOPE_CORRELATION * (rank @ rank))


class Strategy(Optimizer):
    """CMA-ES whose candidates are `mean + shape @ z`, for standard normal vectors z in mirrored pairs.

    Args:
        mean: The `[D]` starting point.
        steps: The `[D]` first standard deviations.
        rng: The source of all random numbers.

    Attributes:
        shape: A `[D, D]` square root of the covariance, or its diagonal above `MAX_FULL_DIMENSION` variables.
        path: The `[D]` evolution path.
        limit: The largest norm that `shape` may reach.
        population_size: The number of candidates in the next `ask`. It may be changed between generations.
        hurried: Whether a large covariance learns faster, which suits losses without noise. It may be changed
            likewise.
    """

    saved = (*Optimizer.saved, *DISTRIBUTION, "population_size")

    def __init__(self, mean: np.ndarray, steps: np.ndarray, rng: np.random.Generator) -> None:
        self.mean = mean.astype(np.float64)
        self.shape = np.diag(steps) if len(mean) <= MAX_FULL_DIMENSION else steps
        self.path = np.zeros(len(mean))
        self.limit = WIDENING * float(np.linalg.norm(steps))
        self.population_size = default_population_size(len(mean))
        self.hurried = False
        super().__init__(self.mean, rng)

    def oppose(self, first: np.ndarray, second: np.ndarray, gain: float) -> None:
        """Let each pair of variables take steps in opposite directions that are `gain` times as long.

        `first` and `second` hold the indices of the pairs. A diagonal covariance is left unchanged.
        """
        if self.shape.ndim == 2:
            self.shape[second, second] *= gain
            self.shape[first, second] = -self.shape[second, second]
            self.limit = WIDENING * float(np.linalg.norm(self.shape))

    @property
    def steps(self) -> np.ndarray:
        """The `[D]` standard deviations of the variables."""
        return np.linalg.norm(self.shape, axis=1) if self.shape.ndim == 2 else self.shape

    def inherit(self, parent: "Strategy", theirs: np.ndarray, own: np.ndarray, share: float) -> None:
        """Take over the covariance that `parent` has learnt, for the variables that both have.

        Args:
            parent: A strategy that may have another number of variables.
            theirs: The indices of the shared variables in the parent.
            own: Their indices here.
            share: The share of this strategy's own steps that those variables keep as well.
        """
        self.limit = max(self.limit, float(np.linalg.norm(parent.shape)))
        if self.shape.ndim == 1:
            self.shape[own] = np.hypot(share * self.shape[own], parent.steps[theirs])
            return
        learnt = np.zeros((len(self.mean), len(theirs) if parent.shape.ndim == 1 else len(parent.mean)))
        learnt[own] = np.diag(parent.shape[theirs]) if parent.shape.ndim == 1 else parent.shape[theirs]
        self.shape[own] *= share
        root: Any = np.linalg.qr(np.hstack([self.shape, learnt]).T, mode="r")  # adds the two covariances
        self.shape = root.T.copy()

    def _sample(self) -> Asked:
        half = self._rng.standard_normal((math.ceil(self.population_size / 2), len(self.mean)))
        z = np.concatenate([half, -half])[: self.population_size]
        steps = z @ self.shape.T if self.shape.ndim == 2 else z * self.shape
        return {"genomes": self.mean + steps, "z": z}

    def _update(self, asked: Asked, losses: np.ndarray) -> None:
        n = len(self.mean)
        full = self.shape.ndim == 2
        rates = _rates(n, len(losses), full, max(SPEEDUP, self.hurried * n / VARIABLES_PER_SPEEDUP))
        order = losses.argsort(kind="stable")
        z = asked["z"][order]
        ordered = losses[order]
        changes = (ordered[1:] != ordered[:-1]).nonzero()[0] + 1
        if not len(changes):
            self._scale(PLATEAU_GROWTH)
            return
        positive, negative = rates[:2]
        if len(changes) < len(z) - 1:  # samples with equal losses share their weights
            starts = np.append(0, changes)
            counts = np.diff(changes, prepend=0, append=len(z))
            positive, negative = (np.repeat(np.add.reduceat(w, starts) / counts, counts) for w in rates[:2])
        move = positive @ z
        self.path = path = (1 - rates.path) * self.path + rates.path_gain * move
        weights = rates.rank_mu * (positive + negative * n / np.einsum("ij,ij->i", z, z))
        decay = rates.rank_one + rates.rank_mu * (1 + negative.sum())
        if full:
            self.mean = self.mean + self.shape @ move
            change = (z.T * weights) @ z + rates.rank_one * path[:, None] * path
            change.flat[:: n + 1] -= decay
            self.shape = self.shape + self.shape @ (change / 2 + change @ change / 8)
        else:
            self.mean = self.mean + self.shape * move
            self.shape = self.shape * np.exp((weights @ (z * z) + rates.rank_one * path * path - decay) / 2)
        # Cumulative step-size adaptation: steps grow if the path is longer than a random one would be.
        length = math.sqrt(path @ path / n) / (1 - 1 / (4 * n) + 1 / (21 * n * n))
        factor = math.exp(min(1, rates.path / rates.damping * (length - 1)))
        if factor > 1 and _is_slope(order):
            self.limit = min(max(self.limit, factor * float(np.linalg.norm(self.shape))), MAX_STEP)
        self._scale(factor)

    def _scale(self, factor: float) -> None:
        self.shape = self.shape * min(factor, self.limit / math.sqrt(np.vdot(self.shape, self.shape)))

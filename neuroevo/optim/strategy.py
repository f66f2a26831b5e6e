"""An evolution strategy for a species' weights: CMA-ES with mirrored samples, in matrix adaptation's form.

The `cma` package would take longer for a generation than all else in a small search, cannot start from a
given covariance in a changed dimension, and is saved only by pickle. Matrix adaptation (Beyer and Sendhoff,
2017) multiplies a square root of the covariance by a small correction, so it decomposes nothing.
"""

import math
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from neuroevo.optim.cmaes import MAX_FULL_DIMENSION

MAX_STEP = 1e6  # where the losses fall without end, float32 weights would otherwise overflow
# Once outputs saturate, only the direction of the weights counts, and steps would grow without end into
# controllers that are all or nothing. So they pass this multiple of their first size only on a slope.
WIDENING = 3.0
LINEAR = 0.9  # the correlation of mirrored samples' ranks that counts as a slope
HASTE = 1.5  # a species lives briefly, so its covariance learns this much faster than usual
ON_A_PLATEAU = 1.3  # steps grow by this factor while nearly all losses are equal


class _Rates(NamedTuple):
    """The defaults of Hansen's tutorial (2016), and for a diagonal those of Ros and Hansen (2008)."""

    recombination: np.ndarray  # [samples], by rank
    negative: np.ndarray
    path: float
    path_gain: float
    damping: float
    rank_one: float
    rank_mu: float


@lru_cache(maxsize=64)
def _rates(n: int, samples: int, full: bool) -> _Rates:
    weights = np.log((samples + 1) / 2) - np.log(np.arange(1, samples + 1))
    positive, negative = np.maximum(weights, 0), np.minimum(weights, 0)
    positive /= positive.sum()
    mu, faster = 1 / (positive**2).sum(), HASTE if full else (n + 2) / 3
    one = faster * 2 / ((n + 1.3) ** 2 + mu)
    many = min(1 - one, faster * 2 * (mu - 1.75 + 1 / mu) / ((n + 2) ** 2 + mu))
    negative *= min(1, 0.2 + 2 * (1 - one - many) / (n * many)) / -negative.sum()
    path = (mu + 2) / (n + mu + 5)
    # Mirrored samples partly cancel, so that a path under blind selection is shorter than mu would say.
    blind = 1 / mu - (1 - 1 / mu) / (samples - 1)
    damping = 1 + path + 2 * max(0, math.sqrt((mu - 1) / (n + 1)) - 1)
    return _Rates(positive, negative, path, math.sqrt(path * (2 - path) / blind), damping, one, many)


def _is_slope(order: np.ndarray) -> bool:
    """Whether each sample's rank mirrors its mirror image's, as it does where the loss is linear."""
    rank, half = order.argsort() - (len(order) - 1) / 2, -(-len(order) // 2)
    return bool(-2 * rank[: len(order) - half] @ rank[half:] > LINEAR * (rank @ rank))


@dataclass
class Strategy:
    """Samples are `mean + shape @ z`. Above `MAX_FULL_DIMENSION` numbers, `shape` is only its diagonal."""

    mean: np.ndarray
    shape: np.ndarray
    path: np.ndarray
    limit: float  # on the norm of `shape`

    @classmethod
    def around(cls, mean: np.ndarray, steps: np.ndarray) -> "Strategy":
        shape = np.diag(steps) if len(mean) <= MAX_FULL_DIMENSION else steps
        return cls(
            mean.astype(np.float64), shape, np.zeros(len(mean)), WIDENING * float(np.linalg.norm(steps))
        )

    def oppose(self, first: np.ndarray, second: np.ndarray, gain: float) -> None:
        """Let each pair of numbers also take long steps in opposite directions. A diagonal cannot."""
        if self.shape.ndim == 2:
            self.shape[second, second] *= gain
            self.shape[first, second] = -self.shape[second, second]
            self.limit = WIDENING * float(np.linalg.norm(self.shape))

    @property
    def steps(self) -> np.ndarray:
        """`[D]`: each number's standard deviation."""
        return np.linalg.norm(self.shape, axis=1) if self.shape.ndim == 2 else self.shape

    def inherit(self, parent: "Strategy", theirs: np.ndarray, own: np.ndarray, share: float) -> None:
        """For the numbers that both have, take the parent's steps and this `share` of our own."""
        self.limit = max(self.limit, float(np.linalg.norm(parent.shape)))
        if self.shape.ndim == 1:
            self.shape[own] = np.hypot(share * self.shape[own], parent.steps[theirs])
            return
        learnt = np.zeros((len(self.mean), len(theirs) if parent.shape.ndim == 1 else len(parent.mean)))
        learnt[own] = np.diag(parent.shape[theirs]) if parent.shape.ndim == 1 else parent.shape[theirs]
        self.shape[own] *= share
        root: Any = np.linalg.qr(np.hstack([self.shape, learnt]).T, mode="r")  # of the summed covariances
        self.shape = root.T.copy()

    def ask(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """`[count, D]`."""
        half = rng.standard_normal((-(-count // 2), len(self.mean)))
        self._z = np.concatenate([half, -half])[:count]
        return self.mean + (self._z @ self.shape.T if self.shape.ndim == 2 else self._z * self.shape)

    def tell(self, losses: np.ndarray) -> None:
        n, full = len(self.mean), self.shape.ndim == 2
        order, rates = losses.argsort(kind="stable"), _rates(n, len(losses), full)
        z, ordered = self._z[order], losses[order]
        positive, negative = rates.recombination, rates.negative
        if len(ties := np.flatnonzero(ordered[1:] != ordered[:-1]) + 1) < len(z) - 1:
            starts, counts = np.append(0, ties), np.diff(ties, prepend=0, append=len(z))
            positive, negative = (np.repeat(np.add.reduceat(w, starts) / counts, counts) for w in rates[:2])
            if not len(ties):
                self._scale(ON_A_PLATEAU)
                return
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
        length = math.sqrt(path @ path / n) / (1 - 1 / (4 * n) + 1 / (21 * n * n))
        factor = math.exp(min(1, rates.path / rates.damping * (length - 1)))
        if factor > 1 and _is_slope(order):
            self.limit = min(max(self.limit, factor * float(np.linalg.norm(self.shape))), MAX_STEP)
        self._scale(factor)

    def state_dict(self) -> dict[str, Any]:
        """The constructor's arguments. It is whole between a `tell` and the next `ask`."""
        return {one.name: getattr(self, one.name) for one in fields(self)}

    def _scale(self, factor: float) -> None:
        self.shape = self.shape * min(factor, self.limit / np.linalg.norm(self.shape))

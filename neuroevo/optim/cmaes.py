"""CMA-ES from the `cma` package, in the toolkit's ask/tell shape."""

import math
import warnings
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from neuroevo.core.errors import InputError, check_range
from neuroevo.optim.bounds import as_bounds, reflect
from neuroevo.optim.losses import as_losses, is_better

# A full covariance costs D^2 memory, and needs about D^2 evaluations to be learnt at all.
MAX_FULL_DIMENSION = 200
# cma warns of missing plotting packages and of conditions that `done` already reports.
_quiet = partial(warnings.catch_warnings, action="ignore")


class CMAES:
    """One CMA-ES run from `mean` [D], with step size `sigma`.

    `bounds` is one (low, high) pair for each variable. `diagonal=None` learns a diagonal covariance above
    `MAX_FULL_DIMENSION` variables and a full one otherwise. `best` is the best candidate told so far:
    until a loss that is a number arrives it is the start, and `best_loss` is NaN.
    """

    def __init__(
        self,
        mean: ArrayLike,
        sigma: float,
        rng: np.random.Generator,
        population_size: int | None = None,
        bounds: ArrayLike | None = None,
        diagonal: bool | None = None,
    ) -> None:
        start = np.array(mean, dtype=np.float64)
        if start.ndim != 1 or start.size == 0:
            raise InputError(f"mean must be a vector of at least one number, not shape {start.shape}.")
        if not np.isfinite(start).all():
            raise InputError("mean must hold finite numbers only.")
        if not 0 < sigma < math.inf:
            raise InputError(f"sigma must be a positive number, not {sigma}.")
        check_range("population_size", population_size, 3)
        self._bounds = None if bounds is None else as_bounds(bounds)
        if self._bounds is not None:
            low, high = self._bounds
            if low.shape != start.shape or (start < low).any() or (start > high).any():
                raise InputError(f"bounds must hold {start.size} pairs, each around its entry of mean.")

        self.population_size = population_size or default_population_size(start.size)
        self.diagonal = start.size > MAX_FULL_DIMENSION if diagonal is None else diagonal
        self.best = start
        self.best_loss = math.nan
        self._asked: tuple[list[np.ndarray], np.ndarray] | None = None
        options = {
            "popsize": self.population_size,
            "CMA_diagonal": self.diagonal and start.size > 1,
            # A NaN seed leaves numpy's global generator alone.
            "seed": np.nan,
            "randn": lambda *shape: rng.standard_normal(shape),
            "verbose": -9,
            "signals_filename": "",
            # The caller owns the budget, and losses that count errors stay flat for a while.
            "maxiter": math.inf,
            "tolflatfitness": 10,
        }
        if self._bounds is not None and start.size > 1:
            # Steps wider than the box would only fold back into it at random. cma fails on this at D = 1.
            options["maxstd"] = (high - low) / 3
        with _quiet():
            import cma

            self._strategy = cma.CMAEvolutionStrategy(start.copy(), sigma, options)
        # At high dimension this self-check, which only warns, draws from numpy's global generator.
        self._strategy.adapt_sigma.check_consistency = lambda strategy: None

    @property
    def mean(self) -> np.ndarray:
        """[D] centre of the search distribution; under a noisy loss, a better answer than `best`."""
        return self._inside(np.array(self._strategy.to_phenotype(self._strategy.mean)))

    @property
    def done(self) -> bool:
        """Whether the run has converged or stalled. Asking on is allowed, but rarely gains."""
        with _quiet():
            return bool(self._strategy.stop())

    def ask(self) -> np.ndarray:
        """[P, D] candidates. Asking again before `tell` gives the same ones."""
        if self._asked is None:
            with _quiet():
                samples = self._strategy.ask()
            self._asked = samples, self._inside(np.array(samples))
        return self._asked[1].copy()

    def tell(self, losses: ArrayLike) -> None:
        """Take the [P] losses of the candidates last asked for."""
        if self._asked is None:
            raise RuntimeError("Call ask() before tell().")
        samples, candidates = self._asked
        values = as_losses(losses, len(candidates))
        self._asked = None
        winner = values.argsort(kind="stable")[0]
        if is_better(values[winner], self.best_loss):
            self.best, self.best_loss = candidates[winner].copy(), float(values[winner])
        with _quiet():
            self._strategy.tell(samples, _made_finite(values).tolist())

    def _inside(self, points: np.ndarray) -> np.ndarray:
        # cma's own bound handling works one candidate at a time, and costs more than the rest of it.
        return points if self._bounds is None else reflect(points, *self._bounds)


def default_population_size(dimension: int) -> int:
    return 4 + int(3 * math.log(dimension))


def _made_finite(losses: np.ndarray) -> np.ndarray:
    """Finite losses in the same order, NaN last: cma would give NaN a middle rank."""
    finite = losses[np.isfinite(losses)]
    if len(finite) == len(losses):
        return losses
    low, high = finite.min(initial=0.0), finite.max(initial=0.0)
    with np.errstate(over="ignore"):
        gap = 1 + high - low
        return np.nan_to_num(losses, nan=high + 2 * gap, posinf=high + gap, neginf=low - gap)

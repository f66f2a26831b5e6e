"""Minimise a black-box function within bounds."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike

from neuroevo.core.errors import InputError, check_choice
from neuroevo.optim.bounds import as_bounds
from neuroevo.optim.cmaes import CMAES, default_population_size
from neuroevo.optim.coding import BinaryCoding
from neuroevo.optim.ga import GA, GAConfig
from neuroevo.optim.losses import as_losses, is_better

Objective = Callable[[np.ndarray], ArrayLike]

_EVALUATIONS_PER_VARIABLE = 10_000
_PATIENCE = 15  # generations over which the GA's progress is judged


@dataclass(frozen=True)
class Minimum:
    x: np.ndarray  # [D], the best point evaluated
    fun: float  # its value; NaN only if every value was
    nfev: int  # points evaluated
    # A row for each generation, with "evaluations" and "best_loss"; too long to print with the rest.
    history: list[dict[str, float]] = field(repr=False)


def minimize(
    f: Objective,
    bounds: ArrayLike,
    method: str = "ga",
    max_evaluations: int | None = None,
    seed: int | None = 0,
    *,
    target: float | None = None,
    config: GAConfig | None = None,
) -> Minimum:
    """Minimise `f`, which maps [P, D] points to [P] values, within one (low, high) pair for each variable.

    `method` is "ga", the adaptive GA on Gray code (`config` replaces its settings), or "cma", CMA-ES. Both
    restart when they stall. The search ends after exactly `max_evaluations` points, 10,000 for each variable
    by default, or with the first generation that reaches a value of `target` or less. An invalid
    value (NaN, masked, None, NA or not real) ranks last.
    """
    if not callable(f):
        raise InputError(f"f must be a function, not a {type(f).__name__}: call minimize(f, bounds).")
    check_choice("method", method, ("ga", "cma"))
    if seed is not None and not (isinstance(seed, Integral) and int(seed) >= 0):
        raise InputError(f"seed must be a whole number of at least 0, or None, not {seed!r}.")
    if target is not None and (not isinstance(target, Real) or math.isnan(target)):
        raise InputError(f"target must be a number, or None, not {target!r}.")
    if config is not None and not isinstance(config, GAConfig):
        raise InputError(f"config must be a neuroevo.optim.ga.GAConfig, not a {type(config).__name__}.")
    if config is not None and method != "ga":
        raise InputError(f"config holds settings of the GA, which method={method!r} does not use.")
    low, high = as_bounds(bounds)
    budget = _EVALUATIONS_PER_VARIABLE * len(low) if max_evaluations is None else max_evaluations
    if not (isinstance(budget, Real) and budget >= 1 and budget % 1 == 0):
        raise InputError(f"max_evaluations must be a whole number of at least 1, not {budget!r}.")

    budgeted = _Budgeted(f, int(budget), low)
    rng = np.random.default_rng(seed)
    history: list[dict[str, float]] = []
    for row in _ga(budgeted, bounds, config, rng) if method == "ga" else _cma(budgeted, low, high, rng):
        totals = {
            "generation": len(history) + 1,
            "evaluations": budgeted.spent,
            "best_loss": budgeted.best_loss,
        }
        history.append(row | totals)
        if budgeted.spent == budgeted.budget or (target is not None and budgeted.best_loss <= target):
            break
    return Minimum(budgeted.best, budgeted.best_loss, budgeted.spent, history)


def default_config(max_evaluations: int) -> GAConfig:
    """The GA's settings for a budget."""
    # 400 generations where the budget allows, but never so few individuals that crossover starves.
    size = min(max(max_evaluations // 400, 30), 250)
    return GAConfig(population_size=size)


@dataclass
class _Budgeted:
    """Calls the objective within the budget, and remembers the best point."""

    objective: Objective
    budget: int
    best: np.ndarray
    best_loss: float = np.nan
    spent: int = 0

    def evaluate(self, points: np.ndarray) -> np.ndarray:
        """[P] losses; NaN for the points beyond the budget."""
        count = min(len(points), self.budget - self.spent)
        losses = np.full(len(points), np.nan)
        # On a square batch, a function that reads rows as variables would give the right shape by accident.
        if self.spent == 0 and count == points.shape[1] > 1:
            losses[: count - 1] = self._call(points[: count - 1])
            losses[count - 1 : count] = self._call(points[count - 1 : count])
        else:
            losses[:count] = self._call(points[:count])
        self.spent += count
        winner = losses.argsort(kind="stable")[0]
        if not is_better(self.best_loss, losses[winner]):
            self.best, self.best_loss = points[winner].copy(), float(losses[winner])
        return losses

    def _call(self, points: np.ndarray) -> np.ndarray:
        values = self.objective(points.copy())  # a copy, because an objective may work in place
        try:
            return as_losses(values, len(points))
        except InputError as error:
            raise InputError(
                f"{error} f gets a point in each row of an array of shape {points.shape}. "
                "If it takes a single point, pass lambda points: [f(x) for x in points]."
            ) from None


def _ga(
    budgeted: _Budgeted, bounds: ArrayLike, config: GAConfig | None, rng: np.random.Generator
) -> Iterator[dict[str, float]]:
    config = config or default_config(budgeted.budget)
    coding = BinaryCoding(bounds)
    for restart in itertools.count():
        ga = GA(coding, config, max(1, budgeted.budget // config.population_size), rng)
        medians: list[float] = []
        while not _stalled(medians, ga.best_loss - budgeted.best_loss):
            ga.tell(budgeted.evaluate(ga.ask()))
            row = ga.record()
            # The lowest so far, since without elitism the median goes up and down.
            medians.append(float(np.fmin(row["median_loss"], medians[-1] if medians else np.nan)))
            yield row | {"restart": restart}


def _stalled(medians: list[float], lag: float) -> bool:
    """Whether a population has stopped, or gains too slowly to make up its `lag` behind the best."""
    if len(medians) <= _PATIENCE:
        return False
    before, now = medians[-1 - _PATIENCE], medians[-1]
    return not is_better(now, before) or before - now <= max(0.01 * lag, 1e-12 * abs(now))


def _cma(
    budgeted: _Budgeted, low: np.ndarray, high: np.ndarray, rng: np.random.Generator
) -> Iterator[dict[str, float]]:
    """Each restart doubles the population (IPOP). Searching the unit cube lets one sigma fit every range."""
    cube = [(0.0, 1.0)] * len(low)
    for restart in itertools.count():
        size = default_population_size(len(low)) * 2**restart
        search = CMAES(rng.random(len(low)), 0.3, rng, size, cube)
        while not search.done:
            search.tell(budgeted.evaluate(np.minimum(low + search.ask() * (high - low), high)))
            yield {"restart": restart, "population_size": size}

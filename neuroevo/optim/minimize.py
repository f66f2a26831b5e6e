"""Minimise a black-box function within bounds."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike

from neuroevo.core.errors import InputError, check_choice
from neuroevo.optim.bounds import as_bounds
from neuroevo.optim.budgeted import BudgetedObjective, Objective
from neuroevo.optim.cmaes import CMAES, default_population_size
from neuroevo.optim.coding import BinaryCoding
from neuroevo.optim.ga import GA, GAConfig
from neuroevo.optim.losses import is_better

_EVALUATIONS_PER_VARIABLE = 10_000
_PATIENCE = 15  # generations over which the GA's progress is judged


@dataclass(frozen=True)
class Minimum:
    x: np.ndarray  # [D], the best point evaluated
    fun: float  # its value, or under noise the mean of fresh values; NaN only if every value was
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

    The first generation's two best points are evaluated twice. If that shows noise, a tenth of the budget
    goes to choosing the result by repeated evaluations, and a mean of fresh values must confirm the `target`.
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

    budgeted = BudgetedObjective(f, int(budget), low)
    rng = np.random.default_rng(seed)
    history: list[dict[str, float]] = []
    for row in _ga(budgeted, bounds, config, rng) if method == "ga" else _cma(budgeted, low, high, rng):
        finished = budgeted.end_generation(target)
        totals = {
            "generation": len(history) + 1,
            "evaluations": budgeted.spent,
            "best_loss": budgeted.best_loss,
        }
        history.append(row | totals)
        if finished:
            break
    return Minimum(budgeted.best, budgeted.best_loss, budgeted.spent, history)


def default_config(max_evaluations: int) -> GAConfig:
    """The GA's settings for a budget."""
    # 400 generations where the budget allows, but never so few individuals that crossover starves.
    size = min(max(max_evaluations // 400, 30), 250)
    return GAConfig(population_size=size)


def _ga(
    budgeted: BudgetedObjective, bounds: ArrayLike, config: GAConfig | None, rng: np.random.Generator
) -> Iterator[dict[str, float]]:
    config = config or default_config(budgeted.budget)
    coding = BinaryCoding(bounds)
    for restart in itertools.count():
        ga = GA(coding, config, max(1, budgeted.budget // config.population_size), rng)
        medians: list[float] = []
        while not _stalled(medians, ga.best_loss - budgeted.lowest):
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
    budgeted: BudgetedObjective, low: np.ndarray, high: np.ndarray, rng: np.random.Generator
) -> Iterator[dict[str, float]]:
    """Each restart doubles the population (IPOP). Searching the unit cube lets one sigma fit every range."""
    cube = [(0.0, 1.0)] * len(low)
    for restart in itertools.count():
        size = default_population_size(len(low)) * 2**restart
        search = CMAES(rng.random(len(low)), 0.3, rng, size, cube)
        while not search.done:
            search.tell(budgeted.evaluate(np.minimum(low + search.ask() * (high - low), high)))
            yield {"restart": restart, "population_size": size}

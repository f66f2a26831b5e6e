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
    """The result of `minimize`."""

    x: np.ndarray  # [D], the best point evaluated
    fun: float  # its value, or under noise a mean of new values; NaN only if every value was NaN
    nfev: int  # the number of points that were evaluated
    # A row for each generation, with "evaluations" and "best_loss". It is too long to print.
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
    """Minimise a function of bounded variables. The search restarts whenever it stalls.

    The two best points of the first generation are evaluated twice. If their values change, the function is
    noisy: a tenth of the budget then goes to choosing the result by repeated evaluations, and a mean of new
    values must confirm the `target`.

    Args:
        f: Maps `[P, D]` points to `[P]` values. An invalid value (NaN, masked, None, NA or not real) ranks
            last.
        bounds: A (low, high) pair for each variable.
        method: "ga" for the adaptive GA on Gray code, or "cma" for CMA-ES.
        max_evaluations: The number of points after which the search ends. The default is 10,000 per variable.
        seed: The random seed. None gives a different run each time.
        target: The search ends with the first generation that reaches this value or a lower one.
        config: Settings for the GA, in place of those that are chosen from the budget.

    Returns:
        The best point, its value, the number of evaluations and the history.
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
    """Return the settings of the GA for a budget of evaluations."""
    # Aim at 400 generations, but keep enough individuals for crossover to work.
    size = min(max(max_evaluations // 400, 30), 250)
    return GAConfig(population_size=size)


def _ga(
    budgeted: BudgetedObjective, bounds: ArrayLike, config: GAConfig | None, rng: np.random.Generator
) -> Iterator[dict[str, float]]:
    """Run the GA with restarts, and yield a row of the history after each generation."""
    config = config or default_config(budgeted.budget)
    coding = BinaryCoding(bounds)
    for restart in itertools.count():
        ga = GA(coding, config, max(1, budgeted.budget // config.population_size), rng)
        medians: list[float] = []
        while not _stalled(medians, ga.best_loss - budgeted.lowest):
            ga.tell(budgeted.evaluate(ga.ask()))
            row = ga.record()
            # Keep the lowest median so far, because without elitism the median goes up and down.
            medians.append(float(np.fmin(row["median_loss"], medians[-1] if medians else np.nan)))
            yield row | {"restart": restart}


def _stalled(medians: list[float], lag: float) -> bool:
    """Return whether a population has stopped, or improves too slowly to close its `lag` to the best loss."""
    if len(medians) <= _PATIENCE:
        return False
    before = medians[-1 - _PATIENCE]
    now = medians[-1]
    return not is_better(now, before) or before - now <= max(0.01 * lag, 1e-12 * abs(now))


def _cma(
    budgeted: BudgetedObjective, low: np.ndarray, high: np.ndarray, rng: np.random.Generator
) -> Iterator[dict[str, float]]:
    """Run CMA-ES, doubling the population at each restart (IPOP), and yield a row after each generation.

    It searches the unit cube, so that one step size suits variables of any range.
    """
    cube = [(0.0, 1.0)] * len(low)
    for restart in itertools.count():
        size = default_population_size(len(low)) * 2**restart
        search = CMAES(rng.random(len(low)), 0.3, rng, size, cube)
        while not search.done:
            search.tell(budgeted.evaluate(np.minimum(low + search.ask() * (high - low), high)))
            yield {"restart": restart, "population_size": size}

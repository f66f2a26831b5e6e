"""SymbolicRegressor against gplearn at equal time, and what each part of its search contributes.

    python benchmarks/symbolic_regression.py rival

Both libraries run on one thread, and time is the process's CPU time, which equals wall time on an idle
core and stays fair on a shared one. Error is the test RMSE over the test targets' standard deviation.
Settings, gplearn's too, were tuned on six other formulas, with other seeds.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from common import Seeds, main, show
from gplearn.fitness import make_fitness
from gplearn.genetic import SymbolicRegressor as GplearnRegressor
from minionpy import CEC2017Functions
from numpy import cos, exp, log, pi, sin, sqrt
from scipy.stats import wilcoxon
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import KFold, cross_val_score
from threadpoolctl import threadpool_limits

from neuroevo import SymbolicRegressor
from neuroevo.gp.formula import DEFAULT_FUNCTIONS

EXACT = 1e-6  # smaller errors count as this one, so that rounding decides nothing
TRAIN_ROWS = 300
LARGE_ROWS = 20_000
TEST_ROWS = 2000
MIN_GPLEARN_SECONDS = 1.0  # even where our search stops early on an exact fit


class Problem(NamedTuple):
    formula: Callable[..., np.ndarray]
    n_variables: int
    low: float
    high: float
    noise: float = 0.0  # on the training targets, as a share of their standard deviation


class Data(NamedTuple):
    train_x: np.ndarray
    train_y: np.ndarray
    test_x: np.ndarray
    test_y: np.ndarray


def cec(number: int) -> Problem:
    """A CEC 2017 function in two dimensions, with its official shift, rotation and range."""
    return Problem(lambda *x: np.array(CEC2017Functions(number, 2)(np.column_stack(x))), 2, -100, 100)


PROBLEMS = {
    "CEC Zakharov": cec(3),
    "CEC Rosenbrock": cec(4),
    "CEC Rastrigin": cec(5),
    "Nguyen 5": Problem(lambda x: sin(x**2) * cos(x) - 1, 1, -1, 1),
    "Nguyen 7": Problem(lambda x: log(x + 1) + log(x**2 + 1), 1, 0, 2),
    "Keijzer 11": Problem(lambda x, y: x * y + sin((x - 1) * (y - 1)), 2, -3, 3),
    "Pagie 1": Problem(lambda x, y: 1 / (1 + x**-4) + 1 / (1 + y**-4), 2, -5, 5),
    "Kotanchek": Problem(lambda x, y: exp(-((x - 1) ** 2)) / (1.2 + (y - 2.5) ** 2), 2, 0.3, 4),
    "Gravitation": Problem(lambda m, n, r: 6.674 * m * n / r**2, 3, 1, 5),
    "Friedman 1, noisy": Problem(
        lambda a, b, c, d, e: 10 * sin(pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e, 5, 0, 1, 0.1
    ),
}


def draw(problem: Problem, seed: int, train_rows: int = TRAIN_ROWS) -> Data:
    generator = np.random.default_rng(seed)
    x = generator.uniform(problem.low, problem.high, (train_rows + TEST_ROWS, problem.n_variables))
    y = problem.formula(*x.T)
    noise = generator.normal(0, problem.noise * y[:train_rows].std(), train_rows)
    return Data(x[:train_rows], y[:train_rows] + noise, x[train_rows:], y[train_rows:])


def error_of(predictions: np.ndarray, data: Data) -> float:
    return max(EXACT, float(sqrt(np.mean((predictions - data.test_y) ** 2)) / data.test_y.std()))


class Result(NamedTuple):
    error: float
    seconds: float
    nodes: int


def run_ours(data: Data, seed: int, **settings: Any) -> Result:
    start = time.process_time()
    model = SymbolicRegressor(random_state=seed, **settings).fit(data.train_x, data.train_y)
    seconds = time.process_time() - start
    return Result(error_of(model.predict(data.test_x), data), seconds, len(model.tree_))


def error_after_scaling(y: np.ndarray, output: np.ndarray, _: np.ndarray) -> float:
    """Return the relative RMSE that is left once the best slope and intercept are applied to the output."""
    with np.errstate(all="ignore"):
        y, output = y - y.mean(), output - output.mean()
        explained = (y @ output) ** 2 / ((y @ y) * (output @ output))
    return float(sqrt(max(0.0, 1 - explained))) if np.isfinite(explained) else 1.0


GPLEARN = {  # the best of four settings on other formulas, with populations of 100 to 1,000
    "population_size": 300,
    "tournament_size": 20,
    "const_range": (-5.0, 5.0),
    "p_crossover": 0.7,
    "p_subtree_mutation": 0.1,
    "p_hoist_mutation": 0.05,
    "p_point_mutation": 0.1,
}


def run_gplearn(data: Data, seed: int, seconds: float, scaled: bool) -> Result:
    """Run whole generations until `seconds` have passed. `scaled` lends gplearn our linear scaling."""
    scaled_rmse = make_fitness(function=error_after_scaling, greater_is_better=False, wrap=False)
    model = GplearnRegressor(
        function_set=DEFAULT_FUNCTIONS,
        metric=scaled_rmse if scaled else "rmse",
        warm_start=True,
        random_state=seed,
        **GPLEARN,
    )
    # Its constants are small and its size penalty is absolute, so it gets targets of unit variance.
    mean, spread = data.train_y.mean(), data.train_y.std()
    generations, best = 0, None
    start = time.process_time()
    with np.errstate(all="ignore"):
        while best is None or (time.process_time() - start < seconds and best.raw_fitness_ > EXACT / 10):
            generations += 1
            model.set_params(generations=generations).fit(data.train_x, (data.train_y - mean) / spread)
            # gplearn has no elitism, so its last generation may have lost the best program.
            if best is None or model._program.raw_fitness_ < best.raw_fitness_:
                best = model._program
        spent = time.process_time() - start
        slope, intercept = spread, mean
        if scaled:
            line = LinearRegression().fit(best.execute(data.train_x)[:, None], data.train_y)
            slope, intercept = line.coef_[0], line.intercept_
        return Result(error_of(slope * best.execute(data.test_x) + intercept, data), spent, best.length_)


def datasets(seeds: Seeds, train_rows: int = TRAIN_ROWS) -> dict[str, list[tuple[Data, int]]]:
    """Draw each formula's data for each seed."""
    return {
        name: [(draw(problem, seed, train_rows), seed) for seed in seeds]
        for name, problem in PROBLEMS.items()
    }


def rival(*, seeds: Seeds = range(5)) -> None:
    """Compare with gplearn. Each of its runs gets the time of our slowest run on that formula."""
    table = {}
    for name, runs in datasets(seeds).items():
        ours = pd.DataFrame([run_ours(*run) for run in runs])
        table[name, "ours"], table[name, "our worst"] = ours.median(), ours.max()
        allowance = max(MIN_GPLEARN_SECONDS, ours["seconds"].max())
        for arm, scaled in {"gplearn": False, "scaled gplearn": True}.items():
            table[name, arm] = pd.DataFrame([run_gplearn(*run, allowance, scaled) for run in runs]).median()
    show("Medians over the seeds", table, decimals=7)
    errors = pd.DataFrame(table).loc["error"].unstack()
    for arm in ("gplearn", "scaled gplearn"):
        print(f"Ours is lower than {arm} on {sum(errors['ours'] < errors[arm])} of {len(errors)} formulas.")


# The settings from which `ablation` and `rows` vary.
REFERENCE = {"self_configuration": True, "adaptive_mutation": True, "adaptive_size": False}


def compare(data: dict[str, list[tuple[Data, int]]], variants: dict[str, dict[str, Any]]) -> None:
    """Compare each variant with the first, paired by formula and seed, on the same budget of evaluations."""
    reference, table = None, {}
    for name, settings in variants.items():
        results = [run_ours(*run, **REFERENCE | settings) for runs in data.values() for run in runs]
        errors, seconds, _ = np.transpose(results)
        reference = errors if reference is None else reference
        change = log(errors / reference)
        table[name] = {
            "error ratio (geometric mean)": exp(change.mean()),
            "better / worse runs": f"{(change < 0).sum()} / {(change > 0).sum()}",
            "Wilcoxon p": f"{wilcoxon(change).pvalue:.2g}" if change.any() else "",
            "mean seconds": seconds.mean(),
        }
    show("Each variant against the first", table)


def ablation(*, seeds: Seeds = range(5)) -> None:
    """Switch each part of the search on or off."""
    reference = SymbolicRegressor(**REFERENCE).get_params()

    def without(variant: str, *groups: str) -> dict[str, list[str]]:
        return {group: [name for name in reference[group] if name != variant] for group in groups}

    variants: dict[str, dict[str, Any]] = {"reference": {}}
    for switch in (*REFERENCE, "tune_constants"):
        variants[f"{switch}={not reference[switch]}"] = {switch: not reference[switch]}
    variants["no adaptation"] = dict.fromkeys(REFERENCE, False)
    variants["no uniform crossover"] = without("uniform", "crossovers")
    variants["no append operators"] = without("append", "crossovers", "mutations")
    compare(datasets(seeds), variants)


def rows(*, seeds: Seeds = range(5)) -> None:
    """Try instance selection, on a table that is large enough for it to act."""
    variants = {f"instance_selection={on}": {"instance_selection": on} for on in (False, True)}
    compare(datasets(seeds, LARGE_ROWS), variants)


def table(*, seed: int = 0) -> None:
    """Cross-validate on real data that follows no formula: scikit-learn's diabetes table."""
    features, targets = load_diabetes(return_X_y=True)
    folds = KFold(5, shuffle=True, random_state=seed)
    for model in (SymbolicRegressor(random_state=seed), LinearRegression()):
        print(f"{type(model).__name__}: R² {cross_val_score(model, features, targets, cv=folds).mean():.3f}")


if __name__ == "__main__":
    with threadpool_limits(1):
        main(rival, ablation, rows, table)

"""SymbolicRegressor against gplearn at equal time, and what each part of its search contributes.

    OMP_NUM_THREADS=1 python benchmarks/symbolic_regression.py rival|ablation|rows|table

Both libraries run on one thread, and time is the process's CPU time, which equals wall time on an idle
core and stays fair on a shared one. Error is the test RMSE over the test targets' standard deviation.
Settings, gplearn's too, were tuned on `--problems tuning`, which has other formulas and other seeds.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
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
TRAIN_ROWS, LARGE_ROWS, TEST_ROWS = 300, 20_000, 2000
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
    "reported": {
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
    },
    "tuning": {
        "Camel": Problem(lambda x, y: 2 * x**2 - 1.05 * x**4 + x**6 / 6 + x * y + y**2, 2, -2, 2),
        "Damped wave": Problem(lambda t: exp(-0.4 * t) * cos(3.3 * t), 1, 0, 6),
        "Cosine rule": Problem(lambda a, b, c: sqrt(a**2 + b**2 - 2 * a * b * cos(c)), 3, 1, 3),
        "Rational": Problem(lambda x, y, z: 30 * (x - 1) * (z - 1) / (y**2 * (x - 10)), 3, 0.5, 2),
        "Wide bowl": Problem(lambda x, y: (0.6 * x - 0.8 * y - 17) ** 2 + 900 * sin(y / 9), 2, -60, 60),
        "Ishigami, noisy": Problem(
            lambda x, y, z: sin(x) * (1 + z**4 / 10) + 7 * sin(y) ** 2, 3, -pi, pi, 0.2
        ),
    },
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
    """The relative RMSE that is left once the best slope and intercept are applied to the output."""
    with np.errstate(all="ignore"):
        y, output = y - y.mean(), output - output.mean()
        explained = (y @ output) ** 2 / ((y @ y) * (output @ output))
    return float(sqrt(max(0.0, 1 - explained))) if np.isfinite(explained) else 1.0


GPLEARN = {  # the best of four settings on the tuning formulas, with populations of 100 to 1,000
    "population_size": 300,
    "tournament_size": 20,
    "const_range": (-5.0, 5.0),
    "p_crossover": 0.7,
    "p_subtree_mutation": 0.1,
    "p_hoist_mutation": 0.05,
    "p_point_mutation": 0.1,
}


def run_gplearn(data: Data, seed: int, seconds: float, scaled: bool) -> Result:
    """Whole generations until `seconds` have passed. `scaled` lends it linear scaling, which it lacks."""
    metric = (
        make_fitness(function=error_after_scaling, greater_is_better=False, wrap=False) if scaled else "rmse"
    )
    model = GplearnRegressor(
        function_set=DEFAULT_FUNCTIONS,
        metric=metric,
        warm_start=True,
        random_state=seed,
        **GPLEARN,
    )
    # Its constants are small and its size penalty is absolute, so it gets targets of unit variance.
    mean, spread = data.train_y.mean(), data.train_y.std()
    start, generations, best = time.process_time(), 0, None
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


def medians(results: list[Result]) -> Result:
    return Result(*np.median(results, axis=0))


def print_row(*cells: object) -> None:
    print(
        "|",
        " | ".join(f"{cell:.2g}" if isinstance(cell, float) else str(cell) for cell in cells),
        "|",
        flush=True,
    )


def rival(problems: dict[str, Problem], seeds: range) -> None:
    """Medians over the seeds. Each gplearn run gets the time of our slowest run on that formula."""
    print_row("formula", "ours", "our worst", "gplearn", "gplearn scaled", "seconds of each", "nodes of each")
    wins = np.zeros(2, dtype=int)
    for name, problem in problems.items():
        datasets = {seed: draw(problem, seed) for seed in seeds}
        ours = [run_ours(data, seed) for seed, data in datasets.items()]
        allowance = max(MIN_GPLEARN_SECONDS, *(result.seconds for result in ours))
        arms = [medians(ours)] + [
            medians([run_gplearn(data, seed, allowance, scaled) for seed, data in datasets.items()])
            for scaled in (False, True)
        ]
        wins += [arms[0].error < other.error for other in arms[1:]]
        print_row(
            name,
            arms[0].error,
            max(result.error for result in ours),
            arms[1].error,
            arms[2].error,
            " / ".join(f"{arm.seconds:.1f}" for arm in arms),
            " / ".join(f"{arm.nodes:.0f}" for arm in arms),
        )
    print(
        f"Of {len(problems)}, ours is lower than gplearn on {wins[0]} and than scaled gplearn on {wins[1]}."
    )


# What `ablation` and `rows` vary from.
REFERENCE = {"self_configuration": True, "adaptive_mutation": True, "adaptive_size": False}


def compare(runs: list[tuple[Data, int]], variants: dict[str, dict[str, Any]]) -> None:
    """Each variant against the first, paired by formula and seed, on one budget of evaluations."""
    print_row("variant", "error ratio (geometric mean)", "better / worse runs", "Wilcoxon p", "mean seconds")
    reference = None
    for name, settings in variants.items():
        errors, seconds, _ = np.array([run_ours(data, seed, **REFERENCE | settings) for data, seed in runs]).T
        reference = errors if reference is None else reference
        change = log(errors / reference)
        p_value = wilcoxon(change).pvalue if change.any() else "-"
        counts = f"{(change < 0).sum()} / {(change > 0).sum()}"
        print_row(name, f"{exp(change.mean()):.2f}", counts, p_value, f"{seconds.mean():.2f}")


def ablation(problems: dict[str, Problem], seeds: range) -> None:
    reference = SymbolicRegressor(**REFERENCE).get_params()

    def without(variant: str, *groups: str) -> dict[str, list[str]]:
        return {group: [name for name in reference[group] if name != variant] for group in groups}

    variants: dict[str, dict[str, Any]] = {"reference": {}}
    for switch in (*REFERENCE, "tune_constants"):
        variants[f"{switch}={not reference[switch]}"] = {switch: not reference[switch]}
    variants["no adaptation"] = dict.fromkeys(REFERENCE, False)
    variants["no uniform crossover"] = without("uniform", "crossovers")
    variants["no append operators"] = without("append", "crossovers", "mutations")
    compare([(draw(problem, seed), seed) for problem in problems.values() for seed in seeds], variants)


def rows(problems: dict[str, Problem], seeds: range) -> None:
    """Instance selection, on a table that is large enough for it to act."""
    runs = [(draw(problem, seed, LARGE_ROWS), seed) for problem in problems.values() for seed in seeds]
    compare(runs, {f"instance_selection={on}": {"instance_selection": on} for on in (False, True)})


def table(seeds: range) -> None:
    """Real data that follows no formula: scikit-learn's diabetes table, five folds."""
    features, targets = load_diabetes(return_X_y=True)
    folds = KFold(5, shuffle=True, random_state=seeds[0])
    print_row("model", "mean R^2")
    for model in (SymbolicRegressor(random_state=seeds[0]), LinearRegression()):
        print_row(type(model).__name__, f"{cross_val_score(model, features, targets, cv=folds).mean():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=["rival", "ablation", "rows", "table"])
    parser.add_argument("--problems", choices=list(PROBLEMS), default="reported")
    parser.add_argument("--seeds", type=int, default=5, help="how many")
    arguments = parser.parse_args()
    first = 100 if arguments.problems == "tuning" else 0
    seeds = range(first, first + arguments.seeds)
    with threadpool_limits(1):
        if arguments.study == "table":
            table(seeds)
        else:
            {"rival": rival, "ablation": ablation, "rows": rows}[arguments.study](
                PROBLEMS[arguments.problems], seeds
            )


if __name__ == "__main__":
    main()

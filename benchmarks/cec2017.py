"""CEC 2017 at D = 10: what each of the GA's adaptations is worth, against fixed settings and the entrants.

--cma-seeds   the seeds for CMA-ES
--entrants    a CSV file with the columns algorithm, function, dimension, mean
--reference   a CSV file with the columns function, dimension, x0..., value
--cache       finished runs are kept here and never repeated. Delete the folder after changing an optimiser
"""

from pathlib import Path
from typing import NamedTuple

import joblib
import minionpy
import numpy as np
import pandas as pd
from common import Seeds, main, show
from scipy.stats import wilcoxon

from neuroevo.optim.adaptation import Adaptations
from neuroevo.optim.ga import GAConfig
from neuroevo.optim.minimize import default_config, minimize

FUNCTIONS = (1, *range(3, 31))
DIMENSION = 10
POPULATION = 250
GENERATIONS = 400
BUDGET = POPULATION * GENERATIONS
SOLVED = 1e-8
# Selection, crossover and mutation. Every selection and crossover appears, and each mutation strength four
# times. They share the full GA's coding, elitism, local descent and restarts. The last is the best fixed
# setting that was seen while tuning.
FIXED = [
    "tournament_5, none, strong",
    "proportional, one_point, average",
    "tournament_7, one_point, strong",
    "stochastic_universal, two_point, weak",
    "tournament_2, two_point, strong",
    "rank, uniform, weak",
    "tournament_3, uniform, average",
    "proportional, arithmetic, strong",
    "tournament_2, extending, weak",
    "tournament_5, extending, average",
    "rank, differential, weak",
    "tournament_3, differential, average",
]
PLAIN = "tournament_3, uniform, average"  # the textbook GA
CONFIGURED = "+ self-configuration"
MUTATING = "+ adaptive mutation"
FULL = "+ adaptive size (full GA)"


class Results(NamedTuple):
    """Arrays of shape [functions, seeds]."""

    error: np.ndarray
    early_error: np.ndarray  # after GENERATIONS generations, however many evaluations they took
    early_evaluations: np.ndarray


def ga(rules: int, population_size: int = POPULATION, **operators: list[str]) -> GAConfig:
    """Configure the GA with the first `rules` of self-configuration, adaptive mutation and adaptive size."""
    on = Adaptations(self_configuration=rules > 0, adaptive_mutation=rules > 1, adaptive_size=rules > 2)
    return GAConfig(population_size=population_size, adaptations=on, **operators)


def one_run(config: GAConfig | None, budget: int, number: int, seed: int) -> list[float]:
    """Minimise one function with the GA, or with CMA-ES if `config` is None. Return its `Results`."""
    function = minionpy.CEC2017Functions(number, DIMENSION)
    result = minimize(
        lambda points: (
            np.array(function(points.tolist())) - 100 * number
        ),  # it reads lists faster than arrays
        [(-100, 100)] * DIMENSION,
        method="cma" if config is None else "ga",
        max_evaluations=budget,
        seed=100 * seed + number,
        target=SOLVED,
        config=config,
    )
    early = result.history[:GENERATIONS][-1]
    errors = [value if value >= SOLVED else 0.0 for value in (result.fun, early["best_loss"])]
    return [*errors, early["evaluations"]]


def check_functions(path: Path) -> None:
    """Stop unless minionpy gives the values of the official code."""
    for row in pd.read_csv(path, float_precision="round_trip").to_dict("records"):
        point = [row[f"x{index}"] for index in range(row["dimension"])]
        (value,) = minionpy.CEC2017Functions(row["function"], row["dimension"])([point])
        np.testing.assert_allclose(value, row["value"], rtol=1e-9, err_msg=f"Function {row['function']}")
    print("minionpy agrees with all reference values to 1e-9.")


# Errors are compared to six digits, so that runs which end in the same local optimum tie.
six_digits = np.vectorize(lambda error: float(f"{error:.6g}"))


def ranks(means: pd.DataFrame) -> pd.DataFrame:
    """Rank the arms, which are the columns, on each function."""
    return means.apply(six_digits).rank(axis=1)


def tally(errors: np.ndarray, rivals: np.ndarray) -> str:
    """Count the better / equal / worse errors."""
    errors, rivals = six_digits(errors), six_digits(rivals)
    return f"{(errors < rivals).sum()}/{(errors == rivals).sum()}/{(errors > rivals).sum()}"


def compare(title: str, errors: np.ndarray, rivals: np.ndarray) -> None:
    """Print two-sided Wilcoxon signed-rank tests, on log(1 + error) since errors span many powers of ten.

    Runs are paired by function and seed, which fixes the first population.
    """
    units = {"functions": (errors.mean(axis=1), rivals.mean(axis=1)), "runs": (errors, rivals)}
    for unit, (ours, theirs) in units.items():
        differences = (np.log1p(six_digits(ours)) - np.log1p(six_digits(theirs))).ravel()
        p = wilcoxon(differences).pvalue if differences.any() else 1.0
        print(f"{title}, by {unit}: {tally(ours, theirs)}, p = {p:.2g}", flush=True)


def show_scores(path: Path, ours: pd.DataFrame) -> None:
    entrants = pd.read_csv(path).query(f"dimension == {DIMENSION}")
    means = entrants.pivot(index="function", columns="algorithm", values="mean").loc[ours.index].join(ours)
    table = pd.DataFrame({"summed error": means.apply(six_digits).sum(), "summed rank": ranks(means).sum()})
    table["score"] = (50 * table.min() / table).sum(axis=1)
    title = "Score among the entrants, at D = 10 only (the official Score weights D = 10, 30, 50 and 100)"
    show(title, table.sort_values("score", ascending=False), decimals=1)


def cec2017(
    *,
    seeds: Seeds = range(7),
    cma_seeds: Seeds = range(3),
    entrants: Path | None = None,
    reference: Path | None = None,
    cache: Path = Path("outputs/cec2017"),
) -> None:
    if reference:
        check_functions(reference)
    cached_run = joblib.Memory(cache, verbose=0).cache(one_run)

    def run(config: GAConfig | None, seeds: Seeds = seeds, budget: int = BUDGET) -> Results:
        runs = [[cached_run(config, budget, number, seed) for seed in seeds] for number in FUNCTIONS]
        return Results(*np.moveaxis(runs, 2, 0))

    errors = {name: run(ga(rules)).error for rules, name in enumerate([CONFIGURED, MUTATING, FULL], start=1)}
    for name in FIXED:
        selection, crossover, mutation = name.split(", ")
        errors[name] = run(ga(0, selection=[selection], crossover=[crossover], mutation=[mutation])).error
    means = pd.DataFrame({name: error.mean(axis=1) for name, error in errors.items()}, index=FUNCTIONS)
    median_fixed = means[FIXED].median(axis=1)
    table = pd.DataFrame({"mean rank": ranks(means).mean(), "summed error": means.sum()})
    table["rank among the fixed settings"] = ranks(means[[FULL, *FIXED]]).mean()
    table["better/equal/worse than their median"] = means.apply(tally, rivals=median_fixed)
    show("Ablation and fixed settings", table)

    print("\n## Paired tests at 100,000 evaluations")
    best_fixed = table["mean rank"][FIXED].idxmin()
    errors["default GA"] = run(default_config(BUDGET)).error
    pairs = [(CONFIGURED, PLAIN), (MUTATING, CONFIGURED), (FULL, MUTATING), (FULL, PLAIN), (FULL, best_fixed)]
    for name, rival in [*pairs, ("default GA", FULL), ("default GA", best_fixed)]:
        compare(f"{name} against {rival}", errors[name], errors[rival])

    print(f"\n## Adaptive size over {GENERATIONS} generations")
    large = run(ga(2))
    shrinking = run(ga(3))
    size = round(POPULATION * shrinking.early_evaluations.sum() / large.early_evaluations.sum())
    small = run(ga(2, size), budget=size * GENERATIONS)
    for name, result in [("adaptive size", shrinking), (f"fixed size {size}", small)]:
        saved = 1 - result.early_evaluations.sum() / large.early_evaluations.sum()
        compare(f"{name} ({saved:.1%} saved) against full size", result.early_error, large.early_error)
    compare(f"adaptive against fixed size {size}", shrinking.early_error, small.early_error)

    ours = pd.DataFrame({"full GA": means[FULL], "default GA": errors["default GA"].mean(axis=1)})
    ours["CMA-ES"] = run(None, cma_seeds).error.mean(axis=1)
    show("Mean error of each function", ours, decimals=4)
    if entrants:
        show_scores(entrants, ours)


if __name__ == "__main__":
    main(cec2017)

"""CEC 2017 at D = 10: what each of the GA's adaptations is worth, against fixed settings and the entrants.

    python benchmarks/cec2017.py [--entrants FILE.csv] [--reference FILE.csv]

Finished runs are kept under --cache and never repeated. Delete that folder after changing an optimiser.
"""

import argparse
import csv
from pathlib import Path

import minionpy
import numpy as np
from cec2017_runs import (
    DEFAULT,
    DIMENSION,
    FIXED,
    FUNCTIONS,
    GENERATIONS,
    SHORT_BUDGET,
    Arm,
    Results,
    ga,
    results,
    short_run,
)
from scipy.stats import rankdata, wilcoxon

PLAIN = "tournament_3, uniform, average"  # the textbook GA, and one of the fixed settings
FULL = "+ adaptive size (full GA)"
CONFIGURED, MUTATING = "+ self-configuration", "+ adaptive mutation"
ABLATION = {name: Arm(ga(rules)) for rules, name in enumerate([CONFIGURED, MUTATING, FULL], start=1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=7, help="runs of each function, from seed 0")
    parser.add_argument("--side-seeds", type=int, default=3, help="the same, for CMA-ES and the controls")
    parser.add_argument("--entrants", type=Path, help="CSV with columns algorithm, function, dimension, mean")
    parser.add_argument("--reference", type=Path, help="CSV with columns function, dimension, x0..., value")
    parser.add_argument("--cache", type=Path, default=Path("outputs/cec2017"))
    args = parser.parse_args()
    entrants = read_entrants(args.entrants) if args.entrants else None
    if args.reference:
        check_functions(args.reference)

    def run(arm: Arm, seeds: int = args.seeds) -> Results:
        return results(arm, list(range(seeds)), args.cache)

    found = {name: run(arm) for name, arm in ({PLAIN: FIXED[PLAIN]} | ABLATION | FIXED).items()}
    errors = {name: result.error for name, result in found.items()}
    report_ranks(errors)

    heading("Paired tests at 100,000 evaluations")
    best_fixed = min(FIXED, key=mean_ranks(errors).__getitem__)
    pairs = [(CONFIGURED, PLAIN), (MUTATING, CONFIGURED), (FULL, MUTATING), (FULL, PLAIN), (FULL, best_fixed)]
    for name, rival in pairs:
        compare(f"{name} against {rival}", errors[name], errors[rival])
    controls = [
        (CONFIGURED, "operators drawn evenly", Arm(ga(0))),
        (MUTATING, "a mutation schedule", Arm(ga(2), scheduled_mutation=True)),
    ]
    for name, rival, arm in controls:
        ours, theirs = run(ABLATION[name], args.side_seeds), run(arm, args.side_seeds)
        compare(f"{name} against {rival} ({args.side_seeds} seeds)", ours.error, theirs.error)
    on, off = (run(short_run(adaptive), args.side_seeds).error for adaptive in (True, False))
    compare(
        f"adaptive mutation on against off, {SHORT_BUDGET:,} evaluations ({args.side_seeds} seeds)", on, off
    )

    heading(f"Adaptive size over {GENERATIONS} generations")
    large, adaptive = found[MUTATING], found[FULL]
    share = adaptive.evaluations_at_generations.sum() / large.evaluations_at_generations.sum()
    size = round(share * ga(2).population_size)
    small = run(Arm(ga(2, size), budget=size * GENERATIONS))
    for name, result in [("adaptive size", adaptive), (f"fixed size {size}", small)]:
        saved = 1 - result.evaluations_at_generations.sum() / large.evaluations_at_generations.sum()
        print(f"{name}: {saved:.1%} fewer evaluations than the full size")
        compare("  against the full size", result.error_at_generations, large.error_at_generations)
    compare(f"adaptive against fixed size {size}", adaptive.error_at_generations, small.error_at_generations)

    heading("The GA as minimize sets it for this budget")
    default = run(DEFAULT)
    for rival in (FULL, best_fixed):
        compare(f"against {rival}", default.error, errors[rival])

    finalists = {"full GA": found[FULL], "default GA": default, "CMA-ES": run(Arm(None), args.side_seeds)}
    means = {name: result.error.mean(axis=1) for name, result in finalists.items()}
    fixed = {"median fixed": median_fixed(errors), "best fixed": errors[best_fixed].mean(axis=1)}
    report_functions(means | fixed)
    if entrants:
        report_scores(entrants | means)


def check_functions(path: Path) -> None:
    """Stop unless minionpy gives the values of the official code."""
    rows = read_rows(path)
    for row in rows:
        number, dimension = int(row["function"]), int(row["dimension"])
        point = [float(row[f"x{i}"]) for i in range(dimension)]
        (value,) = minionpy.CEC2017Functions(number, dimension)([point])
        if not np.isclose(value, float(row["value"]), rtol=1e-9, atol=0):
            raise SystemExit(f"Function {number}: minionpy gives {value}, {path} has {row['value']}.")
    print(f"minionpy agrees with all {len(rows)} reference values to 1e-9.")


def read_entrants(path: Path) -> dict[str, np.ndarray]:
    means: dict[str, dict[int, float]] = {}
    for row in read_rows(path):
        if int(row["dimension"]) == DIMENSION:
            means.setdefault(row["algorithm"], {})[int(row["function"])] = float(row["mean"])
    return {name: np.array([errors[number] for number in FUNCTIONS]) for name, errors in means.items()}


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def mean_ranks(errors: dict[str, np.ndarray]) -> dict[str, float]:
    """Each arm's place by mean error, averaged over the functions."""
    places = rankdata([settled(error.mean(axis=1)) for error in errors.values()], axis=0)
    return dict(zip(errors, places.mean(axis=1), strict=True))


def settled(errors: np.ndarray) -> np.ndarray:
    """Errors to six digits, so that runs which end in one local optimum tie."""
    return np.vectorize(lambda error: float(f"{error:.6g}"))(errors)


def median_fixed(errors: dict[str, np.ndarray]) -> np.ndarray:
    return np.median([errors[name].mean(axis=1) for name in FIXED], axis=0)


def report_ranks(errors: dict[str, np.ndarray]) -> None:
    heading("Ablation and fixed settings")
    median = settled(median_fixed(errors))
    print(f"{'':42} mean rank  summed error  against the median fixed setting: better/equal/worse")
    for name, rank in mean_ranks(errors).items():
        means = errors[name].mean(axis=1)
        print(f"{name:42} {rank:9.2f} {means.sum():13,.0f}  {tally(settled(means), median)}")
    ranks = mean_ranks({name: errors[name] for name in [FULL, *FIXED]})
    rival = min(FIXED, key=ranks.__getitem__)
    print(f"Among the fixed settings alone, the full GA ranks {ranks[FULL]:.2f}; {rival} {ranks[rival]:.2f}.")


def tally(errors: np.ndarray, rivals: np.ndarray) -> str:
    return f"{(errors < rivals).sum()}/{(errors == rivals).sum()}/{(errors > rivals).sum()}"


def compare(title: str, errors: np.ndarray, rivals: np.ndarray) -> None:
    """Two-sided Wilcoxon signed-rank tests, on log(1 + error) since errors span many powers of ten.

    Runs are paired by function and seed, which fixes the first population.
    """
    parts = []
    for unit, ours, theirs in [
        ("functions", errors.mean(axis=1), rivals.mean(axis=1)),
        ("runs", errors, rivals),
    ]:
        ours, theirs = settled(ours).ravel(), settled(theirs).ravel()
        differences = np.log1p(ours) - np.log1p(theirs)
        p = wilcoxon(differences).pvalue if differences.any() else 1.0
        parts.append(f"{unit} {tally(ours, theirs)}, p = {p:.2g}")
    print(f"{title}: {'; '.join(parts)}")


def report_functions(means: dict[str, np.ndarray]) -> None:
    heading("Mean error of each function")
    print("   " + "".join(f"{name:>14}" for name in means))
    for row, number in enumerate(FUNCTIONS):
        print(f"{number:3}" + "".join(f"{errors[row]:14.4g}" for errors in means.values()))


def report_scores(means: dict[str, np.ndarray]) -> None:
    heading("Score among the entrants, at D = 10 only (the official Score weights D = 10, 30, 50 and 100)")
    table = settled(np.array(list(means.values())))
    summed_errors, summed_ranks = table.sum(axis=1), rankdata(table, axis=0).sum(axis=1)
    scores = 50 * summed_errors.min() / summed_errors + 50 * summed_ranks.min() / summed_ranks
    print(f"{'':20} Score  summed error  summed rank")
    for place, index in enumerate(np.argsort(-scores), start=1):
        name, score = list(means)[index], scores[index]
        print(f"{place:2} {name:17} {score:5.1f} {summed_errors[index]:13,.0f} {summed_ranks[index]:12.1f}")


def heading(title: str) -> None:
    print(f"\n## {title}", flush=True)


if __name__ == "__main__":
    main()

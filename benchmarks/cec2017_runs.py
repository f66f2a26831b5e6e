"""The optimisers that cec2017.py compares, and their cached runs."""

import json
import zlib
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import minionpy
import numpy as np

from neuroevo.optim.adaptation import Adaptations, AdaptiveMutation
from neuroevo.optim.ga import GAConfig
from neuroevo.optim.minimize import default_config, minimize

FUNCTIONS = (1, *range(3, 31))
DIMENSION = 10
POPULATION = 250
GENERATIONS = 400
BUDGET = POPULATION * GENERATIONS
SHORT_BUDGET = 5000
SOLVED = 1e-8


@dataclass(frozen=True)
class Arm:
    """A GA's settings, or None for CMA-ES."""

    config: GAConfig | None
    budget: int = BUDGET
    scheduled_mutation: bool = False


@dataclass(frozen=True)
class Results:
    """[functions, seeds] arrays."""

    error: np.ndarray
    error_at_generations: np.ndarray  # after GENERATIONS generations, whatever they cost
    evaluations_at_generations: np.ndarray


def ga(rules: int, population_size: int = POPULATION, **operators: list[str]) -> GAConfig:
    """The GA with the first `rules` of self-configuration, adaptive mutation and adaptive size."""
    on = Adaptations(self_configuration=rules > 0, adaptive_mutation=rules > 1, adaptive_size=rules > 2)
    return GAConfig(population_size=population_size, adaptations=on, **operators)


def short_run(adaptive_mutation: bool) -> Arm:
    """What `minimize` chooses for a small budget, with or without adaptive mutation."""
    config = default_config(SHORT_BUDGET)
    config.adaptations.adaptive_mutation = adaptive_mutation
    return Arm(config, budget=SHORT_BUDGET)


DEFAULT = Arm(default_config(BUDGET))

# Every selection and crossover appears, and each mutation strength four times. These share the full GA's
# coding, elitism, local descent and restarts. The last is the best fixed setting seen while tuning.
FIXED = {
    f"{selection}, {crossover}, {mutation}": Arm(
        ga(0, selection=[selection], crossover=[crossover], mutation=[mutation])
    )
    for selection, crossover, mutation in [
        ("tournament_5", "none", "strong"),
        ("proportional", "one_point", "average"),
        ("tournament_7", "one_point", "strong"),
        ("stochastic_universal", "two_point", "weak"),
        ("tournament_2", "two_point", "strong"),
        ("rank", "uniform", "weak"),
        ("tournament_3", "uniform", "average"),
        ("proportional", "arithmetic", "strong"),
        ("tournament_2", "extending", "weak"),
        ("tournament_5", "extending", "average"),
        ("rank", "differential", "weak"),
        ("tournament_3", "differential", "average"),
    ]
}


def results(arm: Arm, seeds: list[int], cache: Path) -> Results:
    """Run what the cache lacks. Each run is a file named by its settings, so an interruption loses one."""
    folder = cache / f"{zlib.crc32(repr(arm).encode()):08x}"
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for number in FUNCTIONS:
        for seed in seeds:
            path = folder / f"function{number}_seed{seed}.json"
            if not path.exists():
                partial = path.with_suffix(".partial")
                partial.write_text(json.dumps(_run(arm, number, seed)))
                partial.replace(path)
            rows.append(json.loads(path.read_text()))
    return Results(*np.array(rows).reshape(len(FUNCTIONS), len(seeds), -1).transpose(2, 0, 1))


def _run(arm: Arm, number: int, seed: int) -> list[float]:
    function = minionpy.CEC2017Functions(number, DIMENSION)
    spent = 0

    def error(points: np.ndarray) -> np.ndarray:
        nonlocal spent
        spent += len(points)
        return np.array(function(points.tolist())) - 100 * number  # minionpy reads lists faster than arrays

    class Schedule(AdaptiveMutation):
        """The rival of the feedback rule: from 8/L down to 1/(8L) as the budget is spent."""

        def rate(self, length: int) -> float:
            return min(0.5, 8 ** (1 - 2 * spent / arm.budget) / length)

    with patch("neuroevo.optim.ga.AdaptiveMutation", Schedule) if arm.scheduled_mutation else nullcontext():
        found = minimize(
            error,
            [(-100, 100)] * DIMENSION,
            method="cma" if arm.config is None else "ga",
            max_evaluations=arm.budget,
            seed=100 * seed + number,
            target=SOLVED,
            config=arm.config,
        )
    early = found.history[:GENERATIONS][-1]
    return [
        *(value if value >= SOLVED else 0.0 for value in (found.fun, early["best_loss"])),
        early["evaluations"],
    ]

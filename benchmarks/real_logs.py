"""How often a certificate is false on logs whose rows are not independent, by simulation.

    python benchmarks/real_logs.py [--trials 300] [--logs NAME...]

Each trial draws a log of 32 features, splits it and certifies it with the product's own code, at a budget of
1%. The fallback is a linear score plus a smooth residual. The stage knows the linear part, and it has
memorised the residual near its training rows. Its true disagreement is then computed on new traffic of the
same kind. The control only keeps exact duplicates together and tests the calibration rows.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from common import main, show
from numpy.random import Generator
from scipy.signal import lfilter
from torch.utils.data import TensorDataset

from neuroevo.cascade.certify import Budget, certify, rare_classes, with_coverage
from neuroevo.cascade.risk import rows_needed
from neuroevo.cascade.routing import Answers
from neuroevo.data.rows import Rows
from neuroevo.data.splits import SplitSettings
from neuroevo.data.splitter import Splitter
from neuroevo.data.task import Task

FEATURES = 32
BUDGET = 0.01
CLASS_LOSS = 0.05
DELTA = 0.05
MEMORY = 3.0  # the stage remembers the residual within this distance; unrelated rows lie about 5 apart
THRESHOLDS = np.linspace(2, 0, 201)
NEW_ROWS = 400_000
POPULATION = 100_000
WAVES = np.random.default_rng(0).normal(size=(FEATURES, 16)) / FEATURES**0.5
Draw = Callable[[Generator], np.ndarray]


def unrelated(rng: Generator, n: int) -> np.ndarray:
    return rng.standard_normal((n, FEATURES), np.float32)


def versions(rng: Generator, inputs: np.ndarray, counts: np.ndarray | int, noise: float) -> np.ndarray:
    """Repeat each input `counts` times in a row, add noise, and restore the spread of unrelated rows."""
    rows = np.repeat(inputs, counts, axis=0)
    return (rows + noise * unrelated(rng, len(rows))) / np.hypot(1, noise)


def burst_lengths(rng: Generator, inputs: np.ndarray) -> np.ndarray:
    return np.minimum(rng.pareto(1.2, len(inputs)) + 1, 300).astype(int)


def hard_bursts(rng: Generator, n: int, noise: float = 0.05) -> np.ndarray:
    """The inputs nearest to the decision boundary come in bursts four times as long."""
    inputs = unrelated(rng, n)
    is_hard = np.abs(inputs[:, 0]) < 0.5
    return versions(rng, inputs, rng.geometric(np.where(is_hard, 1 / 8, 1 / 2)), noise)


def drifting(rng: Generator, n: int, memory: float) -> np.ndarray:
    return lfilter([(1 - memory**2) ** 0.5], [1, -memory], unrelated(rng, n + 500), axis=0)[500:]


class Log(NamedTuple):
    draw: Draw | None  # None: 20,000 draws from a fixed population, with frequencies 1 / (rank + 10)
    traffic: Draw = lambda rng: unrelated(rng, NEW_ROWS)
    boundary: float = 0.0  # the fallback raises an alarm above this score
    learns: bool = True


LOGS = {
    "independent rows": Log(lambda rng: unrelated(rng, 10_000)),
    "frequent inputs, fixed stage": Log(None, learns=False),
    "frequent inputs": Log(None),
    "clips in order": Log(lambda rng: versions(rng, unrelated(rng, 2500), 8, 0.01)),
    "clips shuffled": Log(lambda rng: rng.permutation(versions(rng, unrelated(rng, 2500), 8, 0.01))),
    "noisy clips shuffled": Log(lambda rng: rng.permutation(versions(rng, unrelated(rng, 2500), 8, 0.3))),
    "100 clips of 40": Log(lambda rng: versions(rng, unrelated(rng, 100), 40, 0.01)),
    "a drifting stream": Log(lambda rng: drifting(rng, 40_000, 0.8)),
    "bursts of any length": Log(
        lambda rng: versions(rng, x := unrelated(rng, 4000), burst_lengths(rng, x), 0.1)
    ),
    "long bursts are harder": Log(lambda rng: hard_bursts(rng, 4000), lambda rng: hard_bursts(rng, 100_000)),
    "long retries are harder": Log(
        lambda rng: hard_bursts(rng, 4000, noise=0), lambda rng: hard_bursts(rng, 100_000, noise=0)
    ),
    "1% alarms": Log(lambda rng: unrelated(rng, 10_000), boundary=2.42),
    "4% alarms": Log(lambda rng: unrelated(rng, 20_000), boundary=1.82),
}


def scores(x: np.ndarray, boundary: float, forgotten: np.ndarray | float = 1.0) -> tuple[np.ndarray, ...]:
    """Return the fallback's score and the stage's, which lacks the `forgotten` share of the residual."""
    residual = 0.1 * np.sin(2 * x @ WAVES).sum(1)
    fallback = x[:, 0] + residual - boundary
    return fallback, fallback - forgotten * residual


def true_losses(fallback: np.ndarray, stage: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return, for each threshold, the disagreement, the share of alarms lost and the share deferred."""

    def answered(rows: np.ndarray) -> np.ndarray:
        order = np.argsort(-np.abs(stage[rows]))
        above = np.searchsorted(-np.abs(stage[rows])[order], -THRESHOLDS, "right")
        return np.append(0, weights[rows][order].cumsum())[above]

    alarms = fallback > 0
    differs = alarms != (stage > 0)
    return answered(differs), answered(differs & alarms) / weights[alarms].sum(), 1 - answered(weights > 0)


def trial(log: Log, rng: Generator, full: bool, new_traffic: tuple) -> dict[str, float]:
    """Certify on one log, with all of the product's rules if `full`, and otherwise as the control does."""
    if log.draw is None:
        population = unrelated(rng, POPULATION)
        weights = 1 / (np.arange(POPULATION) + 11.0)
        weights /= weights.sum()
        drawn = rng.choice(POPULATION, 20_000, p=weights)
    x = torch.tensor(population[drawn] if log.draw is None else log.draw(rng)).float()
    task = Task(name="log", train=TensorDataset(x, torch.zeros(len(x))), classes=("fine", "alarm"))
    splits = Splitter(task, SplitSettings(near_duplicates=full), log=True).whole(calibrate=True)

    def answers(rows: Rows) -> Answers:
        forgotten = np.ones(len(rows))
        if log.learns:
            distances = torch.cat([torch.cdist(part, splits.train.x).amin(1) for part in rows.x.split(512)])
            forgotten = (distances / MEMORY).clamp(max=1).numpy()
        fallback, stage = scores(rows.x.numpy(), log.boundary, forgotten)
        agrees = (fallback > 0) == (stage > 0)
        labels = (fallback > 0).astype(int)
        evidence = rows.evidence if full else 1.0
        return Answers(np.abs(stage)[None], agrees[None], labels >= 0, labels, rows.independent, (), evidence)

    calibration = answers(splits.calibration)
    trained = (scores(splits.train.x.numpy(), log.boundary)[0] > 0).astype(int)
    budget = Budget(max_added_error=BUDGET, disagreement=True, rare_classes=rare_classes(trained, 2))
    counts = (np.bincount(labels, minlength=2) for labels in (trained, calibration.once().label))
    budget = with_coverage(budget, *counts)
    if len(calibration.once().label) < rows_needed(BUDGET, DELTA) or (full and budget.thin_classes):
        return {"false": 0, "refused": 1}
    if not full:
        budget = Budget(max_added_error=BUDGET, disagreement=True, rare_classes=budget.rare_classes)
    repeats = answers(splits.repeats) if full and splits.repeats else None
    setting = certify(calibration, THRESHOLDS[:, None], "harm", budget, repeats).setting
    if setting is None:
        return {"false": 0, "refused": 0, "deferred": 1}
    if log.draw is None:
        forgotten = ~(np.isin(np.arange(POPULATION), drawn[splits.train.ids]) & log.learns)
        new_traffic = true_losses(*scores(population, log.boundary, forgotten), weights)
    disagreement, class_loss, deferred = (losses[setting] for losses in new_traffic)
    is_false = disagreement > BUDGET or (log.boundary > 0 and class_loss > CLASS_LOSS)
    return {"false": is_false, "refused": 0, "deferred": deferred}


def real_logs(*, trials: int = 300, logs: Sequence[Literal[*LOGS]] = tuple(LOGS)) -> None:
    for name in logs:
        log = LOGS[name]
        traffic = log.traffic(np.random.default_rng(1))
        losses = true_losses(*scores(traffic, log.boundary), np.full(len(traffic), 1 / len(traffic)))
        table = {}
        for arm, full in {"neuroevo": True, "control": False}.items():
            results = [trial(log, np.random.default_rng([2, seed]), full, losses) for seed in range(trials)]
            table[arm] = 100 * pd.DataFrame(results, dtype=float).mean()
        show(f"{name}, in percent", table, decimals=1)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(real_logs)

"""Check the statistical guarantees by simulation, where the true risk is known."""

import math
from collections import defaultdict
from itertools import product

import numpy as np
from common import main, show

from neuroevo.cascade.audit import Evidence
from neuroevo.cascade.certify import Budget, certify
from neuroevo.cascade.risk import net_test_size
from neuroevo.cascade.routing import Answers

THRESHOLDS = np.linspace(1, 0, 101)
# Calibration rows, budget, and the `harm` and `rescue` of `calibration`'s docstring.
WORLDS = [(10_000, 0.0017, 0.08, 0.03), (10_000, 0.005, 0.08, 0.0), (1_000, 0.02, 0.4, 0.1)]
AUDITED_SHARE = 0.02
AUDIT_BUDGET = 0.01
BATCH = 32
DELTA = 0.05


def naive_threshold(answers: Answers, budget: float) -> float:
    """Return the loosest threshold at which the observed added error is within the budget."""
    change = answers.fallback_right.astype(int) - answers.right[0]
    rows = np.flatnonzero(change)
    observed = (answers.margin[0, rows] >= THRESHOLDS[:, None]) @ change[rows] / len(change)
    return THRESHOLDS[observed <= budget].min()


def calibration(*, trials: int = 2000) -> None:
    """Count how often a calibration breaks its budget.

    A row's margin is uniform on 0..1. If the stage answers it, it is a harm with probability
    `harm (1 - margin)^3` and a rescue with probability `rescue (1 - margin)^3`. So the threshold t adds the
    error `(harm - rescue) (1 - t)^4 / 4`, and defers the share t of the rows.
    """
    rng = np.random.default_rng(0)
    for n, budget, harm, rescue in WORLDS:
        chosen = defaultdict(list)
        for _ in range(trials):
            margin, luck = rng.random((2, n))
            doubt = (1 - margin) ** 3
            stage_right, fallback_right = luck >= harm * doubt, 1 - luck >= rescue * doubt
            answers = Answers(margin[None], stage_right[None], fallback_right, np.zeros(n))
            for test in ("harm", "net"):
                setting = certify(answers, THRESHOLDS[:, None], test, Budget(max_added_error=budget)).setting
                chosen[test].append(1.0 if setting is None else THRESHOLDS[setting])
            chosen["naive"].append(naive_threshold(answers, budget))
        loosest = 1 - (4 * budget / (harm - rescue)) ** 0.25
        table = {
            rule: {"broken, %": 100 * np.mean(np.less(values, loosest)), "deferred, %": 100 * np.mean(values)}
            for rule, values in chosen.items()
        }
        show(f"{n:,} rows, budget {budget}. At least {loosest:.1%} must be deferred", table, decimals=1)
        size = net_test_size(n, budget, DELTA, 0.2)
        print(f"The net test's worst error rate, by enumeration of rescue rates up to 0.2: {size:.2%}")


def rows_to_alarm(phases: list[tuple[float, int]], seed: int, duplicates: int = 1) -> float:
    """Simulate one service, and return the rows that it serves before an alarm, or infinity.

    A phase is a disagreement rate, as a multiple of the budget, and its number of rows.
    Each input occurs `duplicates` times in its batch.
    """
    rng = np.random.default_rng(seed)
    evidence = Evidence()
    rows = 0
    allowed = BATCH * AUDITED_SHARE * AUDIT_BUDGET  # expected audited disagreements in a call, at the budget
    for multiple, length in phases:
        differing = rng.binomial(BATCH // duplicates, multiple * AUDIT_BUDGET, length // BATCH)
        audited = rng.binomial(differing * duplicates, AUDITED_SHARE)
        done = 0
        for call in np.flatnonzero(audited):
            evidence.add((call - done) * allowed, 0, 0)
            done = call + 1
            if evidence.add(allowed, audited[call], min(audited[call], differing[call])) >= -math.log(DELTA):
                return rows + done * BATCH
        evidence.add((len(audited) - done) * allowed, 0, 0)
        rows += length
    return math.inf


def audit(*, services: int = 400) -> None:
    """Count the audit's false alarms, and the rows that it needs to notice a broken budget."""
    print(f"share={AUDITED_SHARE}, max_disagreement={AUDIT_BUDGET}, batches of {BATCH}, {services} services")
    for duplicates in (1, BATCH):
        alarms = np.isfinite([rows_to_alarm([(1, 2_000_000)], seed, duplicates) for seed in range(services)])
        print(f"2,000,000 rows at the budget, {duplicates} of each input: {alarms.mean():.1%} false alarms")
    for before, multiple in product((0, 1_000_000), (2, 3, 8)):
        rows = [rows_to_alarm([(0.7, before), (multiple, 1_000_000)], seed) for seed in range(services)]
        median, most = np.quantile(rows, [0.5, 0.9]) - before
        print(f"{multiple}x after {before:,} rows at 0.7x: median {median:,.0f} rows, 90% by {most:,.0f}")


if __name__ == "__main__":
    main(calibration, audit)

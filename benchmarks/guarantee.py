"""How often a calibration breaks its budget, by simulation against a known true risk.

    python benchmarks/guarantee.py

A row's margin is even on 0..1. If answered, it is a harm with chance `harm (1 - margin)^3` and a rescue with
chance `rescue (1 - margin)^3`, so threshold t adds the error `(harm - rescue) (1 - t)^4 / 4` and defers t.
"""

import numpy as np

from neuroevo.cascade.certify import Budget, certify
from neuroevo.cascade.risk import net_test_size
from neuroevo.cascade.routing import Answers

TRIALS = 2000
THRESHOLDS = np.linspace(1, 0, 101)
WORLDS = [(10_000, 0.0017, 0.08, 0.03), (10_000, 0.005, 0.08, 0.0), (1_000, 0.02, 0.4, 0.1)]


def naive(answers: Answers, budget: float) -> float:
    """The loosest threshold at which the observed added error is within the budget."""
    change = answers.fallback_right.astype(int) - answers.right[0]
    rows = np.flatnonzero(change)
    observed = (answers.margin[0, rows] >= THRESHOLDS[:, None]) @ change[rows] / len(change)
    return THRESHOLDS[observed <= budget].min()


def main() -> None:
    rng = np.random.default_rng(0)
    print("  rows  budget  rule    broken  deferred  (least possible)")
    for n, budget, harm, rescue in WORLDS:
        kept: dict[str, list[float]] = {"harm": [], "net": [], "naive": []}
        for _ in range(TRIALS):
            margin, luck = rng.random((2, n))
            doubt = (1 - margin) ** 3
            answers = Answers(
                margin[None], (luck >= harm * doubt)[None], 1 - luck >= rescue * doubt, np.zeros(n)
            )
            for test in ("harm", "net"):
                setting = certify(answers, THRESHOLDS[:, None], test, Budget(max_added_error=budget)).setting
                kept[test].append(1.0 if setting is None else THRESHOLDS[setting])
            kept["naive"].append(naive(answers, budget))
        boundary = 1 - (4 * budget / (harm - rescue)) ** 0.25
        for rule, thresholds in kept.items():
            broken, deferred = np.mean(np.array(thresholds) < boundary), np.mean(thresholds)
            print(f"{n:6}  {budget:6}  {rule:6}  {broken:6.1%}  {deferred:8.1%}  ({boundary:.1%})")
        size = net_test_size(n, budget, 0.05, 0.2)
        print(f"        the net test's worst error rate by enumeration, rescue rates to 0.2: {size:.2%}")


if __name__ == "__main__":
    main()

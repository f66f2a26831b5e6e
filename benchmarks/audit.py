"""The audit's false alarms, and the rows that it needs to notice a broken budget, by simulation."""

import math

import numpy as np

from neuroevo.cascade.audit import Evidence

SHARE, BUDGET, BATCH, DELTA, SERVICES = 0.02, 0.01, 32, 0.05, 400


def rows_to_alarm(phases: list[tuple[float, int]], seed: int, copies: int = 1) -> float:
    """`phases` are multiples of the budget, each for some rows. A call has `copies` of each input."""
    rng, evidence, rows = np.random.default_rng(seed), Evidence(), 0
    for multiple, length in phases:
        inputs = rng.binomial(BATCH // copies, multiple * BUDGET, length // BATCH)
        done = 0
        for call in np.flatnonzero(counts := rng.binomial(inputs * copies, SHARE)):
            evidence.add((call - done) * BATCH * SHARE * BUDGET, 0, 0)
            done, count = call + 1, counts[call]
            if evidence.add(BATCH * SHARE * BUDGET, count, min(count, inputs[call])) >= -math.log(DELTA):
                return rows + done * BATCH
        evidence.add((len(counts) - done) * BATCH * SHARE * BUDGET, 0, 0)
        rows += length
    return math.inf


if __name__ == "__main__":
    print(f"share={SHARE}, max_disagreement={BUDGET}, batches of {BATCH}, {SERVICES} services for each line")
    for copies in (1, BATCH):
        alarms = np.isfinite([rows_to_alarm([(1, 2_000_000)], seed, copies) for seed in range(SERVICES)])
        print(f"At the budget for 2,000,000 rows, {copies} of each input: {alarms.mean():.1%} false alarms")
    for before in (0, 1_000_000):
        for multiple in (2, 3, 8):
            phases = [(0.7, before), (multiple, 1_000_000)]
            median, most = np.quantile(
                [rows_to_alarm(phases, one) - before for one in range(SERVICES)], [0.5, 0.9]
            )
            print(f"{multiple}x after {before:,} rows at 0.7x: median {median:,.0f} rows, 90% by {most:,.0f}")

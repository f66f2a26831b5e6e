"""Fit a cascade for each seed, and show its saving, added error, wall time and peak memory.

python benchmarks/cascade.py --set task=mnist data_dir=DATA_DIR max_added_error=0.0017
"""

from statistics import median

from common import Overrides, Seeds, main, run_command, show


def fit(*, seeds: Seeds = range(3), overrides: Overrides = ()) -> None:
    table = {}
    for seed in seeds:
        report, seconds, memory = run_command([*overrides, f"seed={seed}"])
        table[seed] = {
            "certified": report["guarantee"]["certified"],
            "MAC ratio": report["test"]["mac_ratio"],
            "fallback accuracy, %": 100 * (1 - report["test"]["fallback"]["error"]),
            "added error, points": 100 * report["test"]["added_error"],
            "seconds": seconds,
            "peak GB": memory,
        }
    show(f"By seed. The median MAC ratio is {median(row['MAC ratio'] for row in table.values()):.2f}", table)


if __name__ == "__main__":
    main(fit)

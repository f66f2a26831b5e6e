"""The GA and GP designers on wdbc, clean and with 30 columns of noise: what they drop, and what it costs.

    python benchmarks/feature_selection.py

One net is kept from each of five folds. Each noise column is a real one with its rows shuffled.
"""

from dataclasses import replace

import numpy as np
from common import configured, parser_for

from neuroevo.data.splitter import Splitter
from neuroevo.data.tables.dataset import TableDataset
from neuroevo.pipeline import flow
from neuroevo.pipeline.context import Context

SHARED = [
    "task=wdbc",
    "objective.dont_know=false",
    "ensemble.members=1",
    "search.restarts=1",
    "split.folds=5",
]


def main() -> None:
    arguments, rng = parser_for(__doc__, seeds=2, data=False).parse_args(), np.random.default_rng(0)
    for designer in ("ga", "gp"):
        clean, settings = configured([*SHARED, f"designer={designer}", *arguments.set])
        frame = clean.train.frame
        noise = {f"noise {index}": rng.permutation(frame[name]) for index, name in enumerate(frame)}
        noisy = replace(clean, train=TableDataset(frame.assign(**noise), clean.train.y))
        for name, task in {"clean": clean, "noisy": noisy}.items():
            splitter, runs = Splitter(task, settings.split), []
            for splits in map(splitter.splits, splitter.folds()):
                for seed in arguments.seeds:
                    cascade = flow.fit(Context(splits, replace(settings, seed=seed))).cascade
                    read = cascade.members[0].model.inputs_read
                    right = cascade.predict(splits.test.x).label == splits.test.y
                    runs.append([right.double().mean().item(), (read < 30).sum(), (read >= 30).sum()])
            accuracy, real, kept = np.mean(runs, axis=0)
            dropped = f", {1 - kept / 30:.0%} of the noise dropped" if task is noisy else ""
            print(
                f"{designer} {name}: accuracy {accuracy:.2%}, {real:.1f} real columns read{dropped}",
                flush=True,
            )


if __name__ == "__main__":
    main()

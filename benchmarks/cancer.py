"""One small net for each cancer set: cross-validated, then trained and scored on all rows as published.

python benchmarks/cancer.py DATA_DIR
"""

from dataclasses import replace

import numpy as np
from common import configured, parser_for

from neuroevo.data.splits import Parts
from neuroevo.data.splitter import Splitter
from neuroevo.pipeline import flow
from neuroevo.pipeline.context import Context

# The limits keep each net within the published one's size.
SETS = {
    "wbc": ["designer.initial_hidden=4", "designer.max_hidden=7", "designer.max_edges=87"],
    "wdbc": ["designer.initial_hidden=5", "designer.max_hidden=5", "objective.dont_know=false"],
}
SHARED = ["ensemble.members=1", "search.restarts=1", "tuner.weight_decay=0.1", "tuner.learning_rate=0.03"]


def main() -> None:
    arguments = parser_for(__doc__, seeds=5).parse_args()
    for name, own in SETS.items():
        task, settings = configured(
            [f"task={name}", f"data_dir={arguments.data_dir}", *own, *SHARED, *arguments.set]
        )
        held_out = flow.run(task, replace(settings, split=replace(settings.split, folds=5))).report["test"][
            "cascade"
        ]
        print(f"{name}, 5 folds: C/W/D {held_out['correct']}/{held_out['wrong']}/{held_out['deferred']}")

        splitter, rows, runs = Splitter(task, settings.split), np.arange(len(task.train)), []
        splits = splitter.splits(Parts(train=rows, validation=rows, calibration=rows[:0], test=rows))
        for seed in arguments.seeds:
            cascade = flow.fit(Context(splits, replace(settings, seed=seed))).cascade
            label, graph = cascade.predict(splits.test.x).label, cascade.members[0].model
            deferred = int((label < 0).sum())
            runs.append(
                [
                    int((label != splits.test.y).sum()) - deferred,
                    deferred,
                    graph.macs + len(graph.bias),
                    graph.n_hidden,
                ]
            )
        print(
            f"{name}, all rows: wrong, deferred, edges and biases, hidden: {runs}"
            f"; medians {np.median(runs, axis=0)}"
        )


if __name__ == "__main__":
    main()

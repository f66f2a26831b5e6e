"""NEAT on phoneme with and without instance selection: row evaluations and cross-validated accuracy.

    python benchmarks/instance_selection.py DATA_DIR

A row evaluation is one net run on one row, the validation rows and the checks on all rows included.
"""

from dataclasses import replace

import numpy as np
from common import configured, parser_for

from neuroevo.data.splitter import Splitter
from neuroevo.pipeline import flow
from neuroevo.pipeline.context import Context


def main() -> None:
    arguments = parser_for(__doc__, seeds=6).parse_args()
    table = [
        "task=table",
        f"task.path={arguments.data_dir}/phoneme.csv",
        "task.target=-1",
        "task.kind=classification",
    ]
    results = {}
    for enabled in (False, True):
        switch = f"search.instance_selection.enabled={enabled}"
        task, settings = configured(
            [*table, "tuner=mutation", "ensemble.members=1", "split.folds=5", switch, *arguments.set]
        )
        splitter, runs = Splitter(task, settings.split), []
        for splits in map(splitter.splits, splitter.folds()):
            for seed in arguments.seeds:
                fitted = flow.fit(Context(splits, replace(settings, seed=seed)))
                right = fitted.cascade.predict(splits.test.x).label == splits.test.y
                runs.append([100 * right.double().mean().item(), fitted.cost.row_evaluations])
        results[enabled] = np.array(runs)
        accuracy, evaluations = results[enabled].mean(axis=0)
        print(f"selection {enabled!s:5}: accuracy {accuracy:.2f}%, {evaluations:,.0f} row evaluations")
    change = results[True][:, 0] - results[False][:, 0]
    print(
        f"{results[False][:, 1].sum() / results[True][:, 1].sum():.1f}x fewer; "
        f"accuracy {change.mean():+.2f} points "
        f"(standard error {change.std(ddof=1) / np.sqrt(len(change)):.2f}, {len(change)} pairs)"
    )


if __name__ == "__main__":
    main()

"""Five-fold cross-validation on five tables, with one setting for all.

    python benchmarks/tables.py DATA_DIR

Each fold is evolved once, and its pool is then combined twice: without and with the other families.
scikit-learn's defaults run beside it on the same folds. Scores are means over the folds.
"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from common import configured, parser_for
from sklearn import ensemble, linear_model, neural_network, svm
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from neuroevo.core.checkpoints import Checkpoints
from neuroevo.data.splits import Splits, Splitter
from neuroevo.pipeline import flow
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.settings import Settings

TABLES = {
    "wbc": ["task=wbc", "objective.dont_know=false"],
    "wdbc": ["task=wdbc", "objective.dont_know=false"],
    "german": ["task=table", "task.path={}/german.csv", "task.target=-1", "task.kind=classification"],
    "phoneme": ["task=table", "task.path={}/phoneme.csv", "task.target=-1", "task.kind=classification"],
    "wine": ["task=table", "task.path={}/winequality-red.csv", "task.target=-1", "task.kind=regression"],
}
PEERS = {
    "linear": (linear_model.LogisticRegression(max_iter=1000), linear_model.LinearRegression()),
    "SVM": (svm.SVC(), svm.SVR()),
    "MLP": tuple(
        family(max_iter=500, random_state=0)
        for family in (neural_network.MLPClassifier, neural_network.MLPRegressor)
    ),
    "boosting": (ensemble.HistGradientBoostingClassifier(), ensemble.HistGradientBoostingRegressor()),
}


def one_fold(splits: Splits, settings: Settings) -> dict[str, float]:
    """Accuracy in percent, or RMSE."""
    target, is_regression, start = splits.test.y.numpy(), not splits.task.classes, time.perf_counter()

    def score(predicted: np.ndarray) -> float:
        return (
            np.sqrt(np.mean((predicted - target) ** 2))
            if is_regression
            else 100 * np.mean(predicted == target)
        )

    arms = {
        "evolved": replace(settings, ensemble=replace(settings.ensemble, families=[])),
        "families": settings,
    }
    scores, searched = {}, tempfile.TemporaryDirectory()
    for arm, own in arms.items():
        context = Context(splits, own, checkpoints=Checkpoints(Path(searched.name)))
        fitted = flow.fit(context)
        outcomes, ensembles = fitted.tested(), fitted.ensembles
        scores[arm] = score(outcomes["prediction"].to_numpy())
        scores[f"{arm}: share of folds with a formula"] = float(
            ensembles.combinations["gp"] != ensembles.combinations["mean"]
        )
        for name in ("best", "mean", "vote", "gp"):
            scores[f"{arm}: {name}"] = score(outcomes[f"combiner_{name}"].to_numpy())
    searched.cleanup()
    scores["seconds, both arms"] = time.perf_counter() - start
    x, y = (tensor.numpy() for tensor in splits.fitting_rows())
    for name, peers in PEERS.items():
        scores[name] = score(
            make_pipeline(StandardScaler(), peers[is_regression]).fit(x, y).predict(splits.test.x.numpy())
        )
    return scores


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--tables", nargs="+", default=list(TABLES), choices=TABLES)
    arguments, columns = parser.parse_args(), {}
    shared = [
        f"data_dir={arguments.data_dir}",
        "split.folds=5",
        "ensemble.families=[linear,neighbours,boosting,forest]",
    ]
    for name in arguments.tables:
        own = [override.format(arguments.data_dir) for override in TABLES[name]]
        task, settings = configured([*own, *shared, *arguments.set])
        splitter = Splitter(task, settings.split)
        folds = pd.DataFrame([one_fold(splitter.splits(parts), settings) for parts in splitter.folds()])
        columns[name] = folds.mean(skipna=False)
        columns[name]["seconds, both arms"] = folds["seconds, both arms"].max()
        print(
            f"{name}: {columns[name]['evolved']:.3f}, with families {columns[name]['families']:.3f}",
            flush=True,
        )
    table = pd.DataFrame(columns)
    print(
        table.assign(mean_accuracy=table.drop(columns="wine", errors="ignore").mean(axis=1))
        .round(3)
        .to_string()
    )


if __name__ == "__main__":
    main()

"""Five-fold cross-validation on five tables, with one setting for all.

    python benchmarks/tables.py DATA_DIR

NEAT evolves each fold once, and its pool is then combined twice: without and with the other families.
The other designers, without those families, and scikit-learn's defaults run beside it on the same folds.
Scores are means over the folds.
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
from neuroevo.data.splits import Splits
from neuroevo.data.splitter import Splitter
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
SECONDS = "seconds, both arms"
DESIGNERS = ["neat", "hyperneat", "cgp", "sane", "esp"]
PEERS = {
    "linear": (linear_model.LogisticRegression(max_iter=1000), linear_model.LinearRegression()),
    "SVM": (svm.SVC(), svm.SVR()),
    "MLP": tuple(
        family(max_iter=500, random_state=0)
        for family in (neural_network.MLPClassifier, neural_network.MLPRegressor)
    ),
    "boosting": (ensemble.HistGradientBoostingClassifier(), ensemble.HistGradientBoostingRegressor()),
}


def one_fold(splits: Splits, settings: Settings, designers: list[str]) -> dict[str, float]:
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
    scores = {}
    if "neat" in designers:
        with tempfile.TemporaryDirectory() as searched:
            for arm, own in arms.items():
                fitted = flow.fit(Context(splits, own, checkpoints=Checkpoints(Path(searched))))
                outcomes, ensembles = fitted.tested(), fitted.ensembles
                scores[arm] = score(outcomes["prediction"].to_numpy())
                scores[f"{arm}: share of folds with a formula"] = float(
                    ensembles.combinations["gp"] != ensembles.combinations["mean"]
                )
                for name in ("best", "mean", "vote", "gp"):
                    scores[f"{arm}: {name}"] = score(outcomes[f"combiner_{name}"].to_numpy())
        scores[SECONDS] = time.perf_counter() - start
    for name in [one for one in designers if one != "neat"]:
        outcomes = flow.fit(Context(splits, replace(arms["evolved"], designer=name))).tested()
        scores[name] = score(outcomes["prediction"].to_numpy())
        scores[f"{name}: best"] = score(outcomes["combiner_best"].to_numpy())
    x, y = (tensor.numpy() for tensor in splits.fitting_rows())
    for name, peers in PEERS.items():
        scores[name] = score(
            make_pipeline(StandardScaler(), peers[is_regression]).fit(x, y).predict(splits.test.x.numpy())
        )
    return scores


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--tables", nargs="+", default=list(TABLES), choices=TABLES)
    parser.add_argument("--designers", nargs="+", default=DESIGNERS, choices=DESIGNERS)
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
        folds = pd.DataFrame(
            [one_fold(splitter.splits(parts), settings, arguments.designers) for parts in splitter.folds()]
        )
        columns[name] = folds.mean(skipna=False)
        columns[name].update(folds.filter([SECONDS]).max())
        print(f"{name}: {columns[name].round(3).to_dict()}", flush=True)
    table = pd.DataFrame(columns)
    print(
        table.assign(mean_accuracy=table.drop(columns="wine", errors="ignore").mean(axis=1))
        .round(3)
        .to_string()
    )


if __name__ == "__main__":
    main()

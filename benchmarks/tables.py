"""Models that are evolved for tables, with no fallback. All scores are cross-validated or held out."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from common import Overrides, Seeds, configured, main, show
from sklearn import ensemble, linear_model, neural_network, svm
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from neuroevo.core.checkpoints import Checkpoints
from neuroevo.data.splits import Parts, Splits
from neuroevo.data.splitter import Splitter
from neuroevo.data.tables.dataset import TableDataset
from neuroevo.data.task import Task
from neuroevo.pipeline import flow
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.settings import Settings

TABLES = {
    "wbc": "task=wbc objective.dont_know=false",
    "wdbc": "task=wdbc objective.dont_know=false",
    "german": "task=table task.path={}/german.csv task.target=-1 task.kind=classification",
    "phoneme": "task=table task.path={}/phoneme.csv task.target=-1 task.kind=classification",
    "wine": "task=table task.path={}/winequality-red.csv task.target=-1 task.kind=regression",
}
# The test rows are the observed targets in the last 20% of each file's lines. Of pollution's 8,666, the 150
# that follow a gap get no forecast and are left out.
SERIES = {
    "sunspots": "task.path={}/monthly-sunspots.csv task.target=1 task.ignore=[0] split.test=564",
    "pollution": "task.path={}/pollution.csv task.target=pm2.5 task.ignore=[year] split.test=8516",
}
# These limits keep each net within the size of the published one.
CANCER_SETS = {
    "wbc": "task=wbc designer.initial_hidden=4 designer.max_hidden=7 designer.max_edges=87",
    "wdbc": "task=wdbc designer.initial_hidden=5 designer.max_hidden=5 objective.dont_know=false",
}
ONE_NET = "ensemble.members=1 search.restarts=1"
DESIGNERS = ("neat", "hyperneat", "cgp", "sane", "esp")
MLP = {"max_iter": 500, "random_state": 0}
PEERS = {  # a classifier and a regressor of each kind
    "linear": (linear_model.LogisticRegression(max_iter=1000), linear_model.LinearRegression()),
    "SVM": (svm.SVC(), svm.SVR()),
    "MLP": (neural_network.MLPClassifier(**MLP), neural_network.MLPRegressor(**MLP)),
    "boosting": (ensemble.HistGradientBoostingClassifier(), ensemble.HistGradientBoostingRegressor()),
}


def load(template: str, data_dir: Path, overrides: Overrides) -> tuple[Task, Settings]:
    """Configure a run from overrides in one string, in which `{}` stands for the data folder."""
    return configured([*(word.format(data_dir) for word in f"data_dir={{}} {template}".split()), *overrides])


def folds(task: Task, settings: Settings) -> Iterator[Splits]:
    splitter = Splitter(task, settings.split)
    return map(splitter.splits, splitter.folds())


def cross_validated(task: Task, settings: Settings, seeds: Seeds) -> Iterator[tuple[Any, float]]:
    """Fit each fold with each seed. Yield the result and its test accuracy in percent."""
    for splits in folds(task, settings):
        for seed in seeds:
            fitted = flow.fit(Context(splits, replace(settings, seed=seed)))
            right = fitted.cascade.predict(splits.test.x).label == splits.test.y
            yield fitted, 100 * right.double().mean().item()


def fold_scores(splits: Splits, settings: Settings, designers: Sequence[str]) -> dict[str, float]:
    """Return each arm's accuracy in percent, or its RMSE."""
    target = splits.test.y.numpy()
    is_regression = not splits.task.classes

    def score(predicted: Any) -> float:
        if is_regression:
            return np.sqrt(np.mean((predicted - target) ** 2))
        return 100 * np.mean(predicted == target)

    evolved_only = replace(settings, ensemble=replace(settings.ensemble, families=[]))
    scores = {}
    if "neat" in designers:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as searched:
            for arm, arm_settings in {"evolved": evolved_only, "families": settings}.items():
                fitted = flow.fit(Context(splits, arm_settings, checkpoints=Checkpoints(Path(searched))))
                outcomes, combinations = fitted.tested(), fitted.ensembles.combinations
                scores[arm] = score(outcomes["prediction"])
                scores[f"{arm}: has a formula"] = float(combinations["gp"] != combinations["mean"])
                for name in ("best", "mean", "vote", "gp"):
                    scores[f"{arm}: {name}"] = score(outcomes[f"combiner_{name}"])
        scores["most seconds, both arms"] = time.perf_counter() - start
    for name in (name for name in designers if name != "neat"):
        outcomes = flow.fit(Context(splits, replace(evolved_only, designer=name))).tested()
        scores[name] = score(outcomes["prediction"])
        scores[f"{name}: best"] = score(outcomes["combiner_best"])
    x, y = (tensor.numpy() for tensor in splits.fitting_rows())
    for name, peers in PEERS.items():
        peer = make_pipeline(StandardScaler(), peers[is_regression]).fit(x, y)
        scores[name] = score(peer.predict(splits.test.x.numpy()))
    return scores


def accuracy(
    data_dir: Path,
    *,
    tables: Sequence[Literal[*TABLES]] = tuple(TABLES),
    designers: Sequence[Literal[*DESIGNERS]] = DESIGNERS,
    overrides: Overrides = (),
) -> None:
    """Cross-validate on five tables, with one setting for all.

    NEAT evolves each fold once. Its nets are then combined twice: without and with the other model families.
    The other designers run without those families. The peers are scikit-learn's defaults on the same folds.
    """
    shared = "split.folds=5 ensemble.families=[linear,neighbours,boosting,forest]"
    table = pd.DataFrame()
    for name in tables:
        task, settings = load(f"{TABLES[name]} {shared}", data_dir, overrides)
        scores = pd.DataFrame([fold_scores(splits, settings, designers) for splits in folds(task, settings)])
        table[name] = scores.filter(like="seconds").max().combine_first(scores.mean(skipna=False))
        print(f"{name}: {table[name].round(3).to_dict()}", flush=True)
    table["mean accuracy"] = table.drop(columns="wine", errors="ignore").mean(axis=1)
    show("Means over the folds: accuracy in percent, or RMSE for wine", table, decimals=3)


def forecasts(data_dir: Path, *, overrides: Overrides = ()) -> None:
    """Forecast two series one step ahead, and test on the last fifth of each."""
    for name, series in SERIES.items():
        report = flow.run(*load(f"task=table task.kind=forecast {series}", data_dir, overrides)).report
        test = report["test"]
        arms = {"evolved": test["cascade"]} | test["compared"]
        table = pd.DataFrame(arms).T.filter(["error", "error_interval", "deferred"])
        show(f"{name}: RMSE on {test['samples']} rows, after {report['search']['seconds']:.0f} s", table)


def cancer(data_dir: Path, *, seeds: Seeds = range(5), overrides: Overrides = ()) -> None:
    """Evolve one small net for each cancer set: cross-validated, and then on all rows as published."""
    shared = f"{ONE_NET} tuner.weight_decay=0.1 tuner.learning_rate=0.03"
    for name, limits in CANCER_SETS.items():
        task, settings = load(f"{limits} {shared}", data_dir, overrides)
        report = flow.run(task, replace(settings, split=replace(settings.split, folds=5))).report
        print("{}, 5 folds: C/W/D {correct}/{wrong}/{deferred}".format(name, **report["test"]["cascade"]))

        rows = np.arange(len(task.train))
        parts = Parts(train=rows, validation=rows, calibration=rows[:0], test=rows)
        splits = Splitter(task, settings.split).splits(parts)
        table = pd.DataFrame(columns=["wrong", "deferred", "edges and biases", "hidden"])
        for seed in seeds:
            cascade = flow.fit(Context(splits, replace(settings, seed=seed))).cascade
            label, graph = cascade.predict(splits.test.x).label, cascade.members[0].model
            deferred = int((label < 0).sum())
            wrong = int((label != splits.test.y).sum()) - deferred
            table.loc[seed] = wrong, deferred, graph.macs + len(graph.bias), graph.n_hidden
        table.loc["median"] = table.median()
        show(f"{name}, trained and scored on all rows, by seed", table)


def feature_selection(*, seeds: Seeds = range(2), overrides: Overrides = ()) -> None:
    """Run the GA and GP designers on wdbc, without and with 30 columns of noise.

    One net is kept from each of five folds. Each noise column is a real column with its rows shuffled.
    """
    rng, table = np.random.default_rng(0), {}
    for designer in ("ga", "gp"):
        shared = f"{TABLES['wdbc']} {ONE_NET} split.folds=5 designer={designer}"
        clean, settings = configured([*shared.split(), *overrides])
        frame = clean.train.frame
        noise = {f"noise {index}": rng.permutation(frame[name]) for index, name in enumerate(frame)}
        noisy = replace(clean, train=TableDataset(frame.assign(**noise), clean.train.y))
        for name, task in {"clean": clean, "noisy": noisy}.items():
            runs = []
            for fitted, percent in cross_validated(task, settings, seeds):
                is_real = fitted.cascade.members[0].model.inputs_read < 30
                runs.append(
                    {"accuracy": percent, "real columns": sum(is_real), "noise columns": sum(~is_real)}
                )
            table[designer, name] = pd.DataFrame(runs).mean()
    show("Mean accuracy in percent, and the columns that a net reads, of 30 of each kind", table)


def instance_selection(data_dir: Path, *, seeds: Seeds = range(6), overrides: Overrides = ()) -> None:
    """Run NEAT on phoneme without and with instance selection.

    A row evaluation is one net run on one row. The validation rows and the checks on all rows count too.
    """
    shared = f"{TABLES['phoneme']} tuner=mutation ensemble.members=1 split.folds=5"
    arms = []
    for enabled in (False, True):
        task, settings = load(f"{shared} search.instance_selection.enabled={enabled}", data_dir, overrides)
        runs = [(score, run.cost.row_evaluations) for run, score in cross_validated(task, settings, seeds)]
        arms.append(pd.DataFrame(runs, columns=["accuracy", "row evaluations"]))
    off, on = arms
    table = {"off": off.mean(), "on": on.mean(), "off / on": off.mean() / on.mean()}
    show(f"Means of {len(on)} pairs", table | {"standard error of the change": (on - off).sem()})


if __name__ == "__main__":
    main(accuracy, forecasts, cancer, feature_selection, instance_selection)

"""Fallbacks that are no PyTorch modules: estimators, and plain functions."""

import joblib
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from sklearn.ensemble import (
    GradientBoostingRegressor,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.svm import SVC

import neuroevo
from neuroevo import InputError
from neuroevo.cascade.audit import BudgetWarning
from neuroevo.cascade.models.custom import prepare
from neuroevo.cascade.models.settings import FallbackSettings
from neuroevo.cascade.outputs import Regression
from neuroevo.cli.main import main
from neuroevo.compress.build import PlanBuilder
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.plan import Plan
from neuroevo.compress.transforms.trees import FirstTrees
from neuroevo.evolve.search import SearchSettings
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.runs.export.onnx_model import to_onnx
from neuroevo.runtimes.functions import Estimator
from neuroevo.runtimes.onnx import estimators
from neuroevo.runtimes.onnx.options import ONNXRUNTIME

RNG = np.random.default_rng(0)
TRAIN, LOG, NEW = (pd.DataFrame(RNG.normal(size=(1000, 3)), columns=list("abc")) for _ in range(3))
VALUES = TRAIN.a + 0.3 * TRAIN.b * TRAIN.c
CLASSES = np.where(VALUES > 0, "yes", "no")


def fit(model, log=LOG, macs=100_000, polish=8, **arguments):
    search = SearchSettings(generations=2, population=3, restarts=1, halvings=0)
    fallback = FallbackSettings(kind="custom", model=model, macs=macs)
    cost = "macs" if macs else "time"
    tuner = HybridTuner(polish=polish, cma_evaluations=0)
    settings = neuroevo.Settings(
        device="cpu", cost=cost, fallback=fallback, search=search, tuner=tuner, copies=not macs
    )
    return neuroevo.fit_cascade(log, max_disagreement=0.1, settings=settings, verbose=False, **arguments)


def exported(cascade, rows, field, dtype=np.float32):
    session = onnxruntime.InferenceSession(to_onnx(cascade).SerializeToString())
    return session.run([field], {"x": rows.to_numpy(dtype)})[0]


def test_a_forest_keeps_its_classes_and_columns_and_is_watched(tmp_path):
    forest = RandomForestClassifier(100, max_depth=3, random_state=0).fit(TRAIN, CLASSES)
    cascade = fit(forest, LOG[["c", "a", "b"]], macs=None, run_dir=tmp_path)
    assert cascade.classes == ("no", "yes") and cascade.report["test"]["mac_ratio"] is None
    found = cascade.predict(NEW[["b", "c", "a"]])
    assert (found.stage < len(cascade.stages)).double().mean() > 0.8
    assert np.mean(np.array(cascade.classes)[found.label] != forest.predict(NEW)) < 0.1
    np.testing.assert_array_equal(exported(cascade, NEW, "label"), found.label)
    assert torch.equal(neuroevo.load(tmp_path, fallback=forest).predict(NEW).label, found.label)

    forest.fit(TRAIN, np.where(VALUES < 0, "yes", "no"))
    with pytest.warns(BudgetWarning):
        assert (np.array(cascade.classes)[cascade.predict(NEW).label] == forest.predict(NEW)).all()
    with pytest.raises(InputError, match="does not give the scores"):
        neuroevo.load(tmp_path, fallback=forest)


def test_a_regressor_shows_its_kind_and_needs_a_tolerance():
    model = GradientBoostingRegressor(n_estimators=30).fit(TRAIN, VALUES)
    with pytest.raises(InputError, match="tolerance"):
        fit(model)
    cascade = fit(model, tolerance=0.3)
    values = cascade.predict(NEW).value.numpy()
    assert cascade.stages and np.mean(np.abs(values - model.predict(NEW)) > 0.3) < 0.1
    np.testing.assert_allclose(exported(cascade, NEW, "value"), values, atol=1e-4)


def test_an_estimator_with_several_labels_shows_its_kind():
    model = RandomForestClassifier(20, max_depth=4, random_state=0).fit(TRAIN, TRAIN[["a", "b"]] > 0)
    cascade = fit(model)
    labels = cascade.predict(NEW).label.numpy()
    assert cascade.stages and (labels != model.predict(NEW)).any(1).mean() < 0.1
    np.testing.assert_array_equal(exported(cascade, NEW, "label"), labels)


def test_a_boosted_model_runs_in_onnxruntime_too():
    model = pytest.importorskip("lightgbm").LGBMClassifier(n_estimators=20, verbose=-1, n_jobs=1)
    cascade = fit(model.fit(TRAIN, CLASSES))
    np.testing.assert_array_equal(exported(cascade, 5 * NEW, "label", float), cascade.predict(5 * NEW).label)


@pytest.mark.parametrize("first_day", [0, 20240100])
def test_an_estimator_that_needs_float64_is_not_exported(first_day, tmp_path):
    model = pytest.importorskip("lightgbm").LGBMClassifier(n_estimators=20, verbose=-1, n_jobs=1)
    train, log = (rows.assign(a=first_day + np.arange(1000.0) % 20) for rows in (TRAIN, LOG))
    cascade = fit(model.fit(train, train.a % 2 + train.b > 0.5), log)
    if first_day:
        for export in (to_onnx, lambda cascade: neuroevo.export_bundle(cascade, tmp_path)):
            with pytest.raises(InputError, match="other answers in float32"):
                export(cascade)
    else:
        served = neuroevo.Predictor(neuroevo.export_bundle(cascade, tmp_path))
        np.testing.assert_array_equal(served.predict(log).label, cascade.predict(log).label)


def test_rows_on_a_split_that_float32_keeps_there_do_not_prevent_an_export():
    model = HistGradientBoostingClassifier(max_iter=30, random_state=0).fit(TRAIN.round(2), NEW.a > 0)
    settings = FallbackSettings(kind="custom", model=model)
    assert not prepare(settings, (), torch.tensor(LOG.round(2).to_numpy())).reading.needs_float64


def test_a_function_of_arrays_gets_arrays():
    def scores(rows):
        return np.stack([rows[:, 0].astype(float), np.zeros(len(rows))], 1)

    cascade = fit(scores, LOG.to_numpy())
    assert np.mean(cascade.predict(NEW.to_numpy()).label.numpy() != (NEW.a < 0)) < 0.1


def test_what_would_give_other_answers_than_the_model_is_refused():
    with pytest.raises(InputError, match="look like labels"):
        fit(lambda rows: np.asarray(rows).argmax(1))
    model = FixedThresholdClassifier(LogisticRegression(), threshold=0.9).fit(TRAIN, CLASSES)
    with pytest.raises(InputError, match="predict differs"):
        fit(model)
    with pytest.raises(InputError, match="predict differs"):
        fit(MultiOutputClassifier(model).fit(TRAIN, TRAIN + NEW > 0))
    with pytest.raises(InputError, match="column 'b'"):
        fit(LogisticRegression().fit(TRAIN, CLASSES), LOG[["a", "c"]])


def test_columns_are_matched_by_name_for_a_booster_and_for_a_function(tmp_path):
    lightgbm = pytest.importorskip("lightgbm")
    train, log, new = (frame.add_prefix("my ") for frame in (TRAIN, LOG, NEW))
    booster = lightgbm.train({"objective": "binary", "verbose": -1}, lightgbm.Dataset(train, VALUES > 0), 10)
    for number, model in enumerate([booster, lambda rows: booster.predict(np.asarray(rows))]):
        fit(model, log, kind="binary", run_dir=tmp_path / str(number))
        labels = neuroevo.load(tmp_path / str(number), fallback=model).predict(new.iloc[:, ::-1]).label
        assert np.mean(labels.numpy() != (booster.predict(new) > 0.5)) < 0.1
    with pytest.raises(InputError, match="categories"):
        fit(booster, log.assign(**{"my c": pd.Categorical([1, 2] * 500)}), kind="binary")


def test_a_table_in_another_order_than_the_estimator_is_refused(tmp_path, capsys):
    joblib.dump(LogisticRegression().fit(TRAIN, CLASSES), tmp_path / "model.pkl")
    LOG[["b", "a", "c"]].to_csv(tmp_path / "log.csv", index=False)
    model = ["fallback.model._target_=joblib.load", f"fallback.model.filename={tmp_path}/model.pkl"]
    task = ["task=table", f"task.path={tmp_path}/log.csv", "max_disagreement=0.1", f"run_dir={tmp_path}/run"]
    assert main(["run", *task, "fallback=custom", *model]) == 2
    assert "was fitted on the columns" in capsys.readouterr().err


def test_values_that_move_by_more_than_the_tolerance_are_another_model():
    model = LinearRegression().fit(TRAIN, 100 * TRAIN.a)
    cascade = fit(model, polish=60, tolerance=0.5)
    model.fit(TRAIN, 100 * TRAIN.a + 0.9)
    with pytest.warns(BudgetWarning):
        np.testing.assert_allclose(cascade.predict(NEW).value, model.predict(NEW), atol=1e-3)


def test_support_vectors_stay_out_of_the_run_folder():
    cascade = fit(SVC().fit(LOG[:30], LOG.a[:30] > 0), LOG[:300], macs=None)
    assert "may include training rows" in str(cascade.report["task"]["notes"])
    assert all(member.is_graph for member in cascade.members)


@pytest.mark.parametrize("kind", [RandomForestRegressor, GradientBoostingRegressor])
def test_the_first_trees_give_what_a_model_with_only_those_gives(kind):
    whole, first = (kind(n_estimators=n, max_depth=2, random_state=0).fit(TRAIN, VALUES) for n in (16, 8))
    x = torch.tensor(NEW[:200].to_numpy(np.float32))
    fallback = prepare(FallbackSettings(kind="custom", model=whole), (), x, spec=Regression(0.1))
    job = CompressionJob(fallback, x, n_outputs=1, spec=fallback.spec, runtime=ONNXRUNTIME)
    (built,) = PlanBuilder(job, [plan := Plan("half", (FirstTrees(0.5),))]).build(plan)
    np.testing.assert_allclose(built(x)[:, 0], first.predict(NEW[:200]), atol=1e-5)


def test_a_faulty_conversion_is_not_exported(monkeypatch):
    model, other = (LinearRegression().fit(TRAIN, sign * VALUES) for sign in (1, -1))
    cascade, convert = fit(model, tolerance=0.5), estimators._converted
    monkeypatch.setattr(estimators, "_converted", lambda _, opset: convert(Estimator(other), opset))
    with pytest.raises(InputError, match="other scores once it is converted"):
        to_onnx(cascade)

"""The command line, as a user runs it."""

import json
import logging
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits

import neuroevo
from neuroevo.cli.config import composed, settings_of
from neuroevo.cli.main import main
from neuroevo.runs.folder import claimed, new_folder

BRIEF = ["tuner.polish=3", "tuner.cma_evaluations=32"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def digits_run(tmp_path_factory, quick):
    folder = tmp_path_factory.mktemp("runs") / "données (1), epoch=3 it's ${x}"
    assert main(["run", *quick, *BRIEF, "fallback.epochs=20", f"run_dir={folder}"]) == 0
    return folder


def report_in(folder):
    return json.loads((folder / "report.json").read_text())


def test_the_loaded_model_the_csv_and_the_report_agree(digits_run):
    report, rows = report_in(digits_run), pd.read_csv(digits_run / "test_results.csv")
    cascade, digits, test = neuroevo.load(digits_run), load_digits(), report["test"]
    x = torch.tensor(digits.images[rows["id"], None] / 16, dtype=torch.float32)
    out, truth = cascade.predict(x), digits.target[rows["id"]]

    assert not cascade.training and report["guarantee"]["certified"]
    assert (out.label.tolist(), out.stage.tolist()) == (rows["prediction"].tolist(), rows["stage"].tolist())
    assert torch.equal(cascade(x).argmax(1), out.label)
    error, alone = (
        np.mean(out.label.numpy() != truth),
        np.mean(cascade.fallback(x).argmax(1).numpy() != truth),
    )
    assert (test["cascade"]["error"], test["added_error"]) == pytest.approx((error, error - alone))
    reaching = [test["samples"], *(stage["deferred"] for stage in test["stages"])]
    spent = np.dot(reaching, [*(stage["macs"] for stage in test["stages"]), 23_584])
    assert test["mac_ratio"] == pytest.approx(23_584 * test["samples"] / spent)
    assert {"fallback", "neat 1", "neat 2"} <= set(pd.read_csv(digits_run / "history.csv")["part"])


def test_a_finished_run_and_a_strangers_files_are_never_overwritten(digits_run, tmp_path, capsys):
    (tmp_path / "config.yaml").write_text("mine")
    before = {path: path.read_bytes() for path in digits_run.iterdir()}
    assert main(["run", f"run_dir={digits_run}"]) == main(["run", f"run_dir={tmp_path}"]) == 2
    assert "finished run" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in digits_run.iterdir()} == before
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_two_runs_never_share_a_folder():
    first, second = new_folder("digits"), new_folder("digits")
    assert first != second
    with claimed(first, {}), pytest.raises(neuroevo.InputError, match="Another run"), claimed(first, {}):
        pass


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.json", b'{"format": 99}', "Upgrade"),
        ("model.json", b"{", "damaged"),
        ("model.safetensors", b"x", "damaged"),
    ],
)
def test_a_newer_or_damaged_model_is_named(digits_run, tmp_path, name, content, message):
    copy = shutil.copytree(digits_run, tmp_path / "copy")
    (copy / name).write_bytes(content)
    with pytest.raises(neuroevo.InputError, match=message):
        neuroevo.load(copy)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("max_added_eror=0.1", "Did you mean max_added_error?"),
        ("+typo=1", "no setting typo"),
        ("+search.typo=1", "no setting search.typo"),
        ("+task.typo=1", "no setting task.typo"),
        ("generations=3", "or search.generations?"),
        ("tuner.sigma=1", "belongs to tuner=cma"),
        ("task=minst", "Choose from: cifar10"),
        ("seed=one", "Bad value for seed"),
        ("seed=0,1", "Add -m"),
        ("max_added_error=5", "fraction"),
        ("max_added_error=0.001", "max_added_error=0.0086"),
        ("search.population=1", "search.population must be"),
        ("designer.activations=[unheard_of]", "Choose from identity"),
        ("device=cuda:99", "Use device=cpu"),
        ("task=mnist data_dir=nowhere task.download=false", "set data_dir"),
        ("task=wbc", "archive.ics.uci.edu"),
        ("task=table", "task.path has no value"),
        ("task=wdbc fallback=cnn", "Use fallback=mlp"),
        ("split.folds=5", "fallback=none"),
    ],
)
def test_bad_input_gets_one_line_before_any_training_and_leaves_nothing(arguments, message, capsys, tmp_path):
    assert main(["run", *arguments.split()]) == 2
    printed = capsys.readouterr().err
    assert message in printed and printed.count("\n") == 1
    assert not list(tmp_path.glob("outputs/*"))


def test_the_classifier_alone_with_dont_know(quick, tmp_path, capsys):
    assert main(["run", *quick, *BRIEF, "task=wdbc", "objective.min_margin=0.3", "run_dir=run"]) == 0
    assert "completeness" in capsys.readouterr().out
    report = report_in(tmp_path / "run")
    rows, own = pd.read_csv(tmp_path / "run" / "test_results.csv"), report["test"]["cascade"]
    assert report["guarantee"] is report["test"]["fallback"] is neuroevo.load("run").fallback is None
    assert own["deferred"] == rows["prediction"].isna().sum() > 0
    said = rows[rows["prediction"] == "malignant"]
    assert own["rates"]["ppv"] == pytest.approx((said["target"] == "malignant").mean())
    assert own["accuracy"] > 0.9


def test_wbc_on_the_real_data(quick, real_data, tmp_path):
    assert main(["run", *quick, *BRIEF, "task=wbc", f"data_dir={real_data / 'tables'}", "run_dir=run"]) == 0
    test = report_in(tmp_path / "run")["test"]
    assert test["cascade"]["correct"] > 0.85 * test["samples"] > 0.85 * 100


def test_classic_neat_is_labelled_uncertified(quick, tmp_path, capsys):
    assert main(["run", *quick, "experiment=classic_neat", "run_dir=run"]) == 0
    assert "Uncertified" in capsys.readouterr().out
    assert report_in(tmp_path / "run")["guarantee"]["certified"] is False
    assert settings_of(composed(["experiment=classic_neat"])).search.population == 1000


@pytest.mark.parametrize("experiment", ["gradient_free", "adaptive_ensemble"])
def test_the_gradient_free_presets_take_no_gradient(experiment, quick, tmp_path, monkeypatch):
    monkeypatch.delattr("neuroevo.nets.schedule.Schedule.deltas")
    arguments = [f"experiment={experiment}", "task=wdbc", "tuner.evaluations=64", "run_dir=run"]
    assert main(["run", *quick, *arguments]) == 0
    assert report_in(tmp_path / "run")["test"]["cascade"]["correct"] > 0.75 * 114
    if experiment == "adaptive_ensemble":
        history = pd.read_csv(tmp_path / "run" / "history.csv")
        assert {"ga 1", "gp 2"} <= set(history["part"])
        assert any("crossover" in column for column in history) and "population_size" in history


def test_a_cross_validated_table_with_other_families_and_hostile_text(quick, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.uniform(-1, 1, (300, 2)), columns=["u", "v"])
    frame.assign(y=np.where(frame.u * frame.v > 0, "=1+1", "ok")).to_csv("données.csv", index=False)
    arguments = ["task=table", "task.path=données.csv", "task.target=y", "split.folds=2", "search.restarts=1"]
    assert (
        main(["run", *quick, *BRIEF, *arguments, "ensemble.families=[linear,neighbours,forest]", "run_dir=r"])
        == 0
    )
    test, cascade = report_in(tmp_path / "r")["test"], neuroevo.load("r")
    assert test["samples"] == 300
    assert test["cascade"]["error_interval"][1] < 0.2 < test["compared"]["linear"]["error"]
    assert set(pd.read_csv("r/test_results.csv")["prediction"]) == {"'=1+1", "ok"}
    labels = cascade.predict(cascade.encode(pd.DataFrame({"v": [0.5, -0.5], "u": [0.5, 0.5]}))).label
    assert [cascade.classes[label] for label in labels] == ["=1+1", "ok"]


def test_a_forecast_beats_the_last_value_and_continues_a_raw_series(quick, tmp_path):
    series = pd.DataFrame({"level": 500 + 100 * np.sin(np.arange(600) / 3)})
    series.to_csv("series.csv", index=False)
    arguments = [
        "task=table",
        "task.path=series.csv",
        "task.target=level",
        "task.kind=forecast",
        "task.horizon=2",
    ]
    assert main(["run", *quick, *BRIEF, *arguments, "task.lags=6", "run_dir=r"]) == 0
    test, cascade = report_in(tmp_path / "r")["test"], neuroevo.load("r")
    assert test["cascade"]["error"] < test["compared"]["last_value"]["error"] / 4
    assert cascade.predict(cascade.encode(series)).value[-1] == pytest.approx(
        500 + 100 * np.sin(601 / 3), abs=10
    )


@pytest.mark.parametrize("given", ["={3: 5}", ".3=5"])
def test_class_weights_are_taken_as_typed(given):
    settings = settings_of(composed(["fallback=none", "experiment=none", f"objective.class_weights{given}"]))
    assert settings.objective.class_weights == {"3": 5}


def test_with_class_weights_both_arms_are_compared_by_them(quick, tmp_path):
    assert (
        main(["run", *quick, *BRIEF, "task=wdbc", "objective.class_weights.malignant=30", "run_dir=r"]) == 0
    )
    rows, test = pd.read_csv(tmp_path / "r" / "test_results.csv"), report_in(tmp_path / "r")["test"]
    weight = 1 + 29 * (rows["target"] == "malignant")
    expected = (weight * (rows["linear"] != rows["target"])).sum() / weight.sum()
    assert test["compared"]["linear"]["weighted_error"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fallback=null", "fallback=none"),
        ("experiment=gradient_free tuner=hybrid", "its own designer and tuner"),
        ("objective.class_weights.8=2", "max_class_loss"),
    ],
)
def test_clashing_groups_are_refused_before_anything_is_written(arguments, message, tmp_path, capsys):
    (tmp_path / "mine.txt").touch()
    assert main(["run", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("--cfg job seed=7", "seed: 7"),
        ("seed=7 --cfg=job", "seed: 7"),
        ("--info searchpath", "neuroevo.conf"),
    ],
)
def test_hydras_flags_print_and_write_nothing(arguments, shown, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])  # --info adds one for good, and lowers the level
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    assert main(["run", *arguments.split()]) == 0
    assert shown in capsys.readouterr().out
    assert not list(tmp_path.iterdir())

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import neuroevo
from neuroevo.cascade.signature import Signature
from neuroevo.cli.main import main
from neuroevo.measure import new_rows
from neuroevo.serve.inputs import InputBatch, batches_of


def table(rows, seed):
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=rows)
    return pd.DataFrame(
        {"u": 3 * y + rng.normal(size=rows), "v": rng.normal(size=rows), "y": np.array(["no", "yes"])[y]}
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory, quick):
    folder = tmp_path_factory.mktemp("measure")
    table(1500, 0).to_csv(folder / "train.csv", index=False)
    task = ["task=table", f"task.path={folder / 'train.csv'}", "task.target=y", "fallback=mlp"]
    brief = ["tuner.polish=2", "tuner.cma_evaluations=0", "max_added_error=0.02", "copies=false"]
    assert main(["run", *quick, *task, *brief, f"run_dir={folder / 'run'}"]) == 0
    return folder / "run"


@pytest.fixture
def measure(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        status = main(
            ["measure", f"run_dir={run}", "effort=0.001", "batch_sizes=[64]", "output=m.json", *arguments]
        )
        return status or json.loads((tmp_path / "m.json").read_text())

    return call


def test_made_up_rows_defer_the_tested_share_and_the_run_is_left_alone(run, measure, capsys):
    before = {path: path.read_bytes() for path in run.iterdir()}
    figures, test = (
        measure("batch_sizes=[16,2]", "device=cpu", "threads=1"),
        json.loads(before[run / "report.json"])["test"],
    )
    assert [row["batch_size"] for row in figures["latency"]] == [2, 16]
    assert figures["macs_per_sample"] == pytest.approx(test["cascade"]["macs_per_sample"], rel=0.02)
    assert figures["made_up_rows"] and 0 < figures["deferred_share"] < 1
    assert "Energy:" in capsys.readouterr().out
    assert measure(f"output={run / 'report.json'}") == measure(f"output={run / 'model.json'}") == 2
    assert {path: path.read_bytes() for path in run.iterdir()} == before


def test_a_labelled_table_shows_that_the_budget_holds_or_is_broken(run, measure, capsys):
    frame, cascade = table(4000, 1), neuroevo.load(run)
    x = cascade.encode(frame)
    own, alone = (np.array(cascade.classes)[model(x).argmax(1)] for model in (cascade, cascade.fallback))
    frame.assign(y=frame.y.str.upper().mask(frame.index < 10)).to_csv("new.csv", index=False)
    scores = measure("input=new.csv")["scores"]
    assert (scores["samples"], scores["cascade"]["wrong"]) == (3990, (own != frame.y)[10:].sum())
    assert scores["budget"]["harms"] == ((own != frame.y) & (alone == frame.y))[10:].sum()
    assert scores["budget"]["verdict"] == "holds"

    # Rows on which the two disagree, labelled as the fallback says.
    harmful = frame.assign(y=alone)[own != alone]
    harmful.sample(50, replace=True, random_state=0).to_csv("hard.csv", index=False)
    assert measure("input=hard.csv")["scores"]["budget"]["verdict"] == "broken"
    assert "is broken on these rows" in capsys.readouterr().out


def test_neither_fitted_rows_nor_near_duplicates_can_show_that_a_budget_holds(run, measure, capsys):
    def disagreement(x):
        np.save("x.npy", x)
        return measure("input=x.npy", "max_disagreement=0.04")["disagreement"]

    new = disagreement(table(1500, 1)[["u", "v"]].to_numpy())
    assert (new["verdict"], new["fitted_samples"]) == ("holds", 0)
    fitted = disagreement(pd.read_csv(run.parent / "train.csv")[["u", "v"]].to_numpy())
    assert fitted["verdict"] == "undecided" and fitted["fitted_samples"] > 1490
    assert "may have been fitted on 1," in capsys.readouterr().out
    clips = table(40, 2)[["u", "v"]].to_numpy().repeat(40, 0)
    noisy = disagreement(clips + np.random.default_rng(0).normal(0, 1e-5, clips.shape))
    assert noisy["verdict"] == "undecided" and noisy["disagreement_bounds"][1] > 0.07  # as of 40 rows


def test_recalibrating_on_a_table_counts_each_patient_once(run, tmp_path):
    frame = table(1200, 3).assign(patient_id=[f"P{row // 2}" for row in range(1200)])
    for name, rows in (("labelled", frame), ("bare", frame.drop(columns="y"))):
        rows.to_csv(file := tmp_path / f"{name}.csv", index=False)
        assert main(["recalibrate", f"run_dir={run}", f"input={file}", f"output={tmp_path / name}"]) == 0
        report = neuroevo.load(tmp_path / name).report
        assert (
            590 < report["rows"]["calibration"] <= 600 and report["guarantee"]["calibration_samples"] == 300
        )
        assert (report["guarantee"]["max_disagreement"] is None) == (name == "labelled")


def test_rows_without_labels_are_timed_and_labels_may_come_apart(measure, capsys):
    frame = table(100, 2)
    frame[["u", "v"]].to_csv("bare.csv", index=False)
    assert measure("input=bare.csv")["scores"] is None and "not scored" in capsys.readouterr().out
    np.save("x.npy", frame[["u", "v"]].to_numpy())
    np.save("names.npy", frame.y.to_numpy(dtype=str))
    np.save("positions.npy", (frame.y == "yes").to_numpy(dtype=int))
    named, placed = (
        measure("input=x.npy", f"labels={name}.npy")["scores"] for name in ("names", "positions")
    )
    assert named == placed and named["cascade"]["error"] < 0.2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("batch_sizes=[0]", "from 1"),
        ("batch_sizes=[]", "from 1"),
        ("effort=nan", "a number from"),
        ("device=cuda:99", "Use device=cpu"),
        ("labels=y.npy", "input=PATH"),
        ("output=m.csv", "end in .json"),
        ("input=x.npy labels=y.npy", "2 labels for 3 rows"),
        ("input=x.npy labels=x.npy", "one class for each row"),
        ("input=other.csv", "'maybe' is not one of"),
        ("input=nan.npy", "No model can read"),
        ("run_dir=copy", "is damaged"),
    ],
)
def test_bad_input_gets_one_line(run, measure, arguments, message, capsys):
    np.save("x.npy", np.zeros((3, 2)))
    np.save("nan.npy", np.full((3, 2), np.nan))
    np.save("y.npy", [0, 1])
    table(5, 0).assign(y="maybe").to_csv("other.csv", index=False)
    (shutil.copytree(run, Path("copy")) / "sample.safetensors").write_bytes(b"half")
    assert measure(*arguments.split()) == 2
    assert message in (printed := capsys.readouterr().err) and printed.count("\n") == 1


def test_images_take_their_labels_from_their_folders(tmp_path):
    for name in ("Dog/1.png", "cat/deep/2.png", "loose.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4)).save(tmp_path / name)
    signature = Signature(shape=(1, 4, 4), classes=("cat", "dog"), n_outputs=2, plain_images=True)
    (batch,) = batches_of(tmp_path, signature, {})
    assert new_rows.labels_of(tmp_path, batch.ids, signature, {}).tolist() == [1, 0, -1]


def test_of_many_rows_all_are_answered_and_a_fair_sample_is_kept(run, monkeypatch):
    monkeypatch.setattr(new_rows, "KEPT_ROWS", 100)
    x = torch.linspace(0, 1, 1000)[:, None].repeat(1, 2)
    seen = new_rows.run_on(neuroevo.load(run), (InputBatch(range(50), part) for part in x.split(50)))
    assert (len(seen.label), len(seen.rows.x.unique())) == (1000, 100) and 0.4 < seen.rows.x.mean() < 0.6
    assert seen.rows.stage.tolist() == neuroevo.load(run).predict(seen.rows.x).stage.tolist()

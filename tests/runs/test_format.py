"""Models saved in a released format must open, and give the answers they gave. Never regenerate the files."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits

import neuroevo
from neuroevo.cli.main import main

FOLDER = Path(__file__).parent / "format_1"
ANSWERS = json.loads((FOLDER / "answers.json").read_text())


def test_a_cascade_with_its_cnn():
    cascade = neuroevo.load(FOLDER / "cascade")
    out = cascade.predict(torch.tensor(load_digits().images[:60, None] / 16))
    assert (out.label.tolist(), out.stage.tolist()) == (ANSWERS["label"], ANSWERS["stage"])
    assert out.margin.tolist() == pytest.approx(ANSWERS["margin"], abs=2e-3)
    assert len(cascade.stages) in ANSWERS["stage"] and cascade.report["guarantee"]["certified"]


def test_a_tables_ensemble_with_a_member_of_every_kind():
    model = neuroevo.load(FOLDER / "table")
    values = model.predict(model.encode(pd.DataFrame(ANSWERS["rows"]))).value
    assert len(model.members) == 5
    assert values.tolist() == pytest.approx(ANSWERS["value"], abs=1e-3)


def test_an_unfinished_run_begins_its_search_again(tmp_path, capsys):
    folder = shutil.copytree(FOLDER / "unfinished_wdbc", tmp_path / "run")
    search = ["search.population=2", "search.generations=3", "search.restarts=1", "tuner.polish=1"]
    assert main(["run", "task=wdbc", "device=cpu", *search, f"run_dir={folder}"]) == 0
    assert "so its search begins again" in capsys.readouterr().err
    assert pd.read_csv(folder / "history.csv")["fitness"].count() == 3


def test_an_unfinished_search_of_blueprints_begins_again_behind_its_fallback(tmp_path, capsys, monkeypatch):
    folder = shutil.copytree(FOLDER / "unfinished_conv", tmp_path / "run")
    monkeypatch.setattr("neuroevo.train.fallback._train", None)
    search = (
        "designer=conv designer.max_edges=1000 search.population=2 search.generations=2 search.halvings=1"
    )
    brief = "device=cpu tuner.steps=2 tuner.polish=1 fallback.epochs=1"
    assert main(["run", *search.split(), *brief.split(), f"run_dir={folder}"]) == 0
    assert "so its search begins again" in capsys.readouterr().err
    assert pd.read_csv(folder / "history.csv")["phase"].dropna().tolist() == ["train", "prune"]

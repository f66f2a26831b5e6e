"""Runs that release 0.3.0 stored must open, and give the answers they gave. Never regenerate the files."""

import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import neuroevo
from neuroevo import InputError
from neuroevo.cli.main import main

FOLDER = Path(__file__).parent / "format_2"
ANSWERS = json.loads((FOLDER / "answers.json").read_text())
stored = SimpleNamespace(**runpy.run_path(str(FOLDER / "stored_models.py")))
TABLE_RUN = (
    "run task=table task.path=t.csv task.target=y fallback=mlp fallback.epochs=3 max_added_error=0.03 "
    "copies=false device=cpu search.population=2 search.generations=2 search.restarts=1 tuner.polish=5 "
    "tuner.cma_evaluations=0"
)


def assert_as_stored(name, cascade, x, margin_error=2e-3):
    found = cascade.predict(x)
    assert (found.label.tolist(), found.stage.tolist()) == (ANSWERS[name]["label"], ANSWERS[name]["stage"])
    assert found.margin.tolist() == pytest.approx(ANSWERS[name]["margin"], abs=margin_error)
    assert cascade.report["guarantee"]["certified"]


def test_a_cascade_with_its_cnn():
    assert_as_stored("digits", neuroevo.load(FOLDER / "digits"), stored.digits())


def test_a_table_with_its_encoding():
    cascade = neuroevo.load(FOLDER / "table")
    assert_as_stored("table", cascade, cascade.encode(stored.table(40, 1)))


def test_an_int8_stage_in_front_of_the_users_model():
    cascade = neuroevo.load(FOLDER / "compressed", fallback=stored.small_cnn())
    assert_as_stored("compressed", cascade, stored.images(40, 1), 0.02)  # processors round differently


def test_a_token_table_opens_and_is_recalibrated_on_new_rows_only(tmp_path):
    shutil.unpack_archive(FOLDER / "tokens.zip", tmp_path)
    cascade = neuroevo.load(tmp_path, fallback=stored.Words())
    assert_as_stored("tokens", cascade, stored.padded(stored.token_rows(40, 1)))
    with pytest.raises(InputError, match="fitted on"):
        neuroevo.recalibrate(cascade, stored.token_rows(1500, 0), collate_fn=stored.padded, verbose=False)
    again = neuroevo.recalibrate(cascade, stored.token_rows(600, 2), collate_fn=stored.padded, verbose=False)
    assert again.report["guarantee"]["certified"]


@pytest.mark.parametrize("earlier", ["unfinished_table", "table"])
def test_a_fallback_that_was_trained_then_is_kept(earlier, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("neuroevo.train.fallback._train", None)
    stored.table(1500, 0).to_csv("t.csv", index=False)
    shutil.copytree(FOLDER / earlier, earlier)
    is_finished = earlier == "table"
    where = ["fallback.reuse=table", "run_dir=new"] if is_finished else [f"run_dir={earlier}"]
    assert main([*TABLE_RUN.split(), *where]) == 0
    assert is_finished or "begins again" in capsys.readouterr().err
    old, new = neuroevo.load(FOLDER / "table"), neuroevo.load("new" if is_finished else earlier)
    rows = stored.table(40, 1)
    torch.testing.assert_close(new.fallback(new.encode(rows)), old.fallback(old.encode(rows)))

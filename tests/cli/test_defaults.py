"""What a run with default settings keeps, gives away and loses."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file
from torch import nn
from torch.utils.data import TensorDataset

import neuroevo
from neuroevo.cli.config import composed, settings_of, task_of
from neuroevo.cli.main import main
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.data.datasets import task_from_datasets

BRIEF = ["tuner.polish=2", "tuner.cma_evaluations=0", "search.restarts=1"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def holds_a_row(folder, x):
    content = b"".join(path.read_bytes() for path in folder.iterdir())
    return any(row.tobytes() in content for row in x.numpy())


class Levels(nn.Module):
    """It takes nothing but whole numbers from 0 to 9."""

    def __init__(self):
        super().__init__()
        self.score = nn.Embedding.from_pretrained(torch.arange(10.0)[:, None] - 4.5)
        self.spare = nn.Linear(6, 500)

    def forward(self, x):
        assert (x == x.round()).all()
        return self.score(x.long()).sum(1) + 0 * self.spare(x).sum(1, keepdim=True)


@pytest.mark.parametrize("keep_rows", [None, True])
def test_private_rows_are_kept_only_on_request_and_the_run_is_timed_either_way(
    tmp_path, quick, monkeypatch, keep_rows
):
    x = torch.randint(10, (2400, 6), generator=torch.Generator().manual_seed(0)).float()
    train, held_out = (TensorDataset(rows, (rows.sum(1) > 27).long()) for rows in x.chunk(2))
    monkeypatch.setitem(sys.modules, "levels", sys.modules[__name__])
    overrides = [*quick[:3], *BRIEF, "fallback=custom", "fallback.model._target_=levels.Levels"]
    settings = settings_of(composed([*overrides, "augment={shift:0,rotate:0,stretch:0}"]))
    settings.keep_rows = keep_rows
    neuroevo.fit_cascade(train, held_out, settings=settings, run_dir="run", verbose=False)
    assert holds_a_row(tmp_path / "run", x) == bool(keep_rows)
    assert ('id="examples"' in (tmp_path / "run/report.html").read_text("utf-8")) == bool(keep_rows)
    measure = [
        "measure",
        "run_dir=run",
        "effort=0.001",
        "batch_sizes=[8]",
        "trust_code=true",
        "output=m.json",
    ]
    assert main(measure) == 0
    figures, report = (json.loads((tmp_path / name).read_bytes()) for name in ("m.json", "run/report.json"))
    assert figures["made_up_rows"] != bool(keep_rows)
    assert figures["macs_per_sample"] == pytest.approx(report["test"]["cascade"]["macs_per_sample"], rel=0.2)


def test_only_built_in_tasks_are_public(tmp_path):
    pd.DataFrame({"a": np.arange(40) / 7, "y": np.arange(40) % 2}).to_csv("t.csv", index=False)
    assert task_of(composed(["task=digits"])).public and task_of(composed(["task=wdbc"])).public
    assert not task_of(composed(["task=table", "task.path=t.csv", "task.target=y"])).public


@pytest.mark.parametrize("kind", ["regression", "forecast"])
def test_a_target_far_from_zero_is_as_good_as_without_its_offset(tmp_path, quick, kind):
    a = np.sin(np.arange(400) / 5) + 0.05 * np.random.default_rng(0).normal(size=400)
    errors, task = [], ["task=table", "task.path=t.csv", "task.target=y", f"task.kind={kind}"]
    for name, offset in {"near": 0, "far": 1.7e9}.items():
        (frame := pd.DataFrame({"a": a, "y": offset + 40 * a})).to_csv("t.csv", index=False)
        assert main(["run", *quick[:3], *BRIEF, *task, "ensemble.members=1", f"run_dir={name}"]) == 0
        errors.append(neuroevo.load(name).report["test"]["cascade"]["error"])
    assert errors[1] < 1.3 * errors[0] < 8

    model = neuroevo.load("far")
    value = model.predict(x := model.encode(frame)).value.numpy()
    assert np.abs(value - frame.y.to_numpy()[-len(x) :]).mean() < 10
    assert main(["predict", "run_dir=far", "input=t.csv", "output=answers.csv"]) == 0
    assert pd.read_csv("answers.csv").prediction.dropna().to_numpy() == pytest.approx(value, abs=0.01)
    assert main(["export", "run_dir=far", "output=far.onnx"]) == main(
        ["export", "run_dir=far", "output=far.c"]
    )
    session = pytest.importorskip("onnxruntime").InferenceSession("far.onnx")
    assert session.run(None, {"x": x.numpy()})[0] == pytest.approx(value, abs=0.01)
    if compiler := shutil.which("cc"):
        row = ", ".join(map(repr, x[0].tolist()))
        program = f'#include "far.c"\n#include <stdio.h>\nfloat x[] = {{{row}}};\n'
        (tmp_path / "main.c").write_text(program + 'int main(void) { printf("%f", far_predict(x, NULL)); }')
        subprocess.run([compiler, "main.c", "-lm"], check=True)
        assert float(subprocess.check_output(["./a.out"])) == pytest.approx(value[0], abs=0.01)


def test_a_datasets_far_targets_keep_their_digits_and_its_far_inputs_are_refused():
    a = np.random.default_rng(0).normal(size=(100, 2))
    task = task_from_datasets(list(zip(a, 1.7e9 + 40 * a[:, 0], strict=True)))
    assert task.train.tensors[1].numpy() == pytest.approx(1.7e9 + 40 * a[:, 0], abs=1e-3)
    with pytest.raises(neuroevo.InputError, match=r"Input 1 of the training data varies by .* Subtract"):
        task_from_datasets(list(zip(40 * a + [0, 1.7e9], a[:, 0], strict=True)))


@pytest.mark.parametrize(
    "typed",
    [
        ["task.target=${t}", "task.ignore=[${oc.env:HOME}]"],
        ["task.target='${t}'", "task.ignore=['${oc.env:HOME}']"],
        ["task.target=${t}", "split.group=${oc.env:HOME}"],
    ],
)
def test_paths_and_names_are_taken_as_typed(typed):
    row = np.arange(60)
    pd.DataFrame({"${t}": row % 2, "a": row / 7, "${oc.env:HOME}": row // 2 / 3}).to_csv(
        "a${x}.csv", index=False
    )
    task = task_of(composed(["task=table", "task.path=a${x}.csv", *typed]))
    assert (task.features, task.classes) == (("a",), ("0", "1"))


def test_any_name_prints_in_an_ascii_locale():
    pd.DataFrame({"a": np.arange(40) / 7, "y": ["Zoë", "猫"] * 20}).to_csv("t.csv", index=False)
    command = [sys.executable, "-m", "neuroevo", "inspect", "task=table", "task.path=t.csv", "task.target=y"]
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert rb"Zo\xeb" in subprocess.check_output(command, env=ascii_only)


def test_an_unfinished_run_of_format_1_with_copies_keeps_its_fallback(tmp_path, quick, capsys):
    """The folder's run was stopped in its search, on these same images."""
    for row, pixels in enumerate(np.random.RandomState(0).randint(128, size=(600, 6, 6))):
        (folder := tmp_path / "images" / "ab"[row % 2]).mkdir(parents=True, exist_ok=True)
        for copy in range(1 + (row < 60)):
            Image.fromarray((pixels + 40 * (row % 2)).astype(np.uint8)).save(folder / f"{row}-{copy}.png")
    saved = Path(__file__).parents[1] / "runs/format_1/unfinished_copies"
    folder = shutil.copytree(saved, tmp_path / "run")
    trained = Checkpoints(folder / "unfinished").load("fallback")["network"]
    task = ["task=image_folder", "task.path=images", "max_added_error=0.1", "fallback.epochs=3"]
    assert main(["run", *task, *quick[:3], *BRIEF, "run_dir=run"]) == 0
    assert "so its search begins again" in capsys.readouterr().err
    kept = load_file(folder / "model.safetensors")
    assert all(np.array_equal(kept[f"fallback.{name}"], weights) for name, weights in trained.items())
    names = pd.Series([path.name for path in sorted(Path("images").glob("*/*"))])
    originals = names[pd.read_csv(folder / "test_results.csv").row].str.extract(r"(\d+)-")[0].astype(int)
    assert (originals < 60).mean() < 0.1  # of 18% by row: most had a copy in an earlier part


def test_a_guessed_order_of_the_classes_that_is_clearly_wrong_stops_the_run(blobs):
    (swapped := nn.Linear(8, 3, bias=False)).weight.data = torch.eye(8)[[1, 0, 2]]
    with pytest.raises(neuroevo.InputError, match=r"'0' as '1', '1' as '0'.*fallback\.classes"):
        neuroevo.fit_cascade(blobs().train, blobs(seed=1).train, swapped, 0.05, verbose=False)

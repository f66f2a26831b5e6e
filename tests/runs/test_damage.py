"""An edited model is refused, in the present format and, as far as its files allow, in the first."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import neuroevo
from neuroevo import InputError
from neuroevo.runs.storage import model_files

FOLDER = Path(__file__).parent / "format_1"
EDITS = {
    "classes": lambda model: model["classes"].reverse(),
    "outputs": lambda model: model.update(n_outputs=10**12),
    "outputs as a float": lambda model: model.update(n_outputs=1e12),
    "one more output": lambda model: model.update(n_outputs=11),
    "shape": lambda model: model.update(input_shape=[1, 10**6, 10**6]),
    "pooling": lambda model: model.update(pooling={"kind": "mean", "height": 10**6, "width": 10**6}),
    "threshold": lambda model: model["stages"][0].update(threshold=0.0),
    "stage": lambda model: model["stages"].pop(),
    "reads": lambda model: model["stages"][0].update(reads=[1]),
    "activations": lambda model: model["activations"].reverse(),
    "cost": lambda model: model["fallback"].update(macs=1),
    "no fallback": lambda model: model.update(fallback=None),
    "format": lambda model: model.update(format=3 - model["format"]),
}


def edit(path, change):
    change(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))


def copied(name, folder, written):
    shutil.copytree(FOLDER / name, folder, dirs_exist_ok=True)
    if written == 2:
        for file, content in model_files(cascade := neuroevo.load(folder)).items():
            (folder / file).write_bytes(content)
        (folder / "report.json").write_text(json.dumps(cascade.report))
    return folder


@pytest.mark.parametrize("written", [1, 2])
@pytest.mark.parametrize("name", EDITS)
def test_an_edited_structure_is_damaged(name, written, tmp_path):
    edit(copied("cascade", tmp_path, written) / "model.json", EDITS[name])
    with pytest.raises(InputError, match="damaged"):
        neuroevo.load(tmp_path)


@pytest.mark.parametrize("written", [1, 2])
def test_another_runs_report_is_refused_and_other_white_space_is_not(written, tmp_path):
    edit(copied("cascade", tmp_path, written) / "model.json", lambda model: None)
    assert len(neuroevo.load(tmp_path).stages) == 3
    shutil.copy(FOLDER / "custom/report.json", tmp_path)
    with pytest.raises(InputError, match=r"damaged.*report\.json"):
        neuroevo.load(tmp_path)


def test_an_edited_guarantee_is_refused(tmp_path):
    edit(copied("cascade", tmp_path, 2) / "report.json", lambda one: one["guarantee"].update(confidence=1))
    with pytest.raises(InputError, match=r"damaged.*report\.json"):
        neuroevo.load(tmp_path)


def test_a_custom_fallback_of_format_1_is_known_by_its_saved_rows():
    model = nn.Sequential(nn.Linear(2, 500, False), nn.Linear(500, 2, False))
    model[0].weight.data, model[1].weight.data = torch.eye(500, 2), 5 * torch.eye(2, 500)
    out = neuroevo.load(FOLDER / "custom", model).predict(
        torch.tensor([[2, -1], [-1, 2], [0.5, 0.5001], [90, 0]])
    )
    assert (out.label.tolist(), out.stage.tolist()) == ([0, 1, 1, 0], [0, 0, 1, 1])
    model[1].weight.data *= 1.2
    with pytest.raises(InputError, match="one that was certified"):
        neuroevo.load(FOLDER / "custom", model)

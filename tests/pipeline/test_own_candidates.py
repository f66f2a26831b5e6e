"""A user's small models compete with the evolved nets as stages."""

import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import neuroevo
from neuroevo import InputError, Settings
from neuroevo.cli.config import composed, settings_of
from neuroevo.cli.main import main
from neuroevo.runs.export.onnx_model import to_onnx

# The evolved nets read pooled images, in which the class cannot be seen.
BRIEF = ["pooling.size=1", "max_added_error=0.03", "device=cpu", "augment={shift:0,rotate:0,stretch:0}"]
BRIEF += ["tuner.polish=1", "tuner.steps=2", "tuner.cma_evaluations=0"]
BRIEF += ["search.generations=1", "search.population=3", "search.restarts=1"]


def images(rows, seed):
    x = torch.rand(rows, 1, 2, 2, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x.flatten(1)[:, :3].argmax(1))


def network(width=3, order=(0, 1, 2)):
    """It comes in train mode."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, width, False), nn.Dropout(), nn.Linear(width, 3, False))
    model[1].weight.data, model[3].weight.data = torch.eye(width, 4), 9 * torch.eye(3, width)[list(order)]
    return model


X, Y = images(50, 2).tensors


def fit(candidates, *overrides, held_out=images(900, 1), fallback=network(300), **options):  # noqa: B008
    settings = settings_of(composed([*BRIEF, *overrides]))
    return neuroevo.fit_cascade(
        images(200, 0), held_out, fallback, candidates=candidates, settings=settings, verbose=False, **options
    )


@pytest.mark.parametrize("dont_know", ["false", "true"])
def test_the_one_that_pays_is_certified_saved_loaded_and_exported(dont_know, tmp_path):
    mine = network()
    cascade = fit(
        {"network": mine, "dear": network(400)},
        f"objective.dont_know={dont_know}",
        "cost=macs",
        run_dir=tmp_path,
    )
    assert cascade.report["models"] == [
        {"name": "network", "kind": "custom", "origin": "independent", "macs": 21}
    ]
    assert cascade.report["guarantee"]["certified"] and "dear" in cascade.report["guarantee"]["dropped"]
    assert (out := cascade.predict(X)).macs.min() == 21 and torch.equal(out.label, Y)
    assert "network" in (tmp_path / "report.html").read_text()

    with pytest.raises(InputError, match="custom candidate 'network'"):
        neuroevo.load(tmp_path, network(300))
    with pytest.raises(InputError, match="candidate 'network' does not give the scores"):
        neuroevo.load(tmp_path, network(300), candidates={"network": network(order=(1, 0, 2))})
    loaded = neuroevo.load(tmp_path, network(300), candidates={"network": mine})
    assert torch.equal(loaded(X), out.scores)
    session = onnxruntime.InferenceSession(to_onnx(loaded).SerializeToString())
    assert session.run(["stage"], {"x": X.numpy()})[0].tolist() == out.stage.tolist()
    assert mine[2].training and mine[1].weight.requires_grad


def test_from_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "own", sys.modules[__name__])
    torch.save(network(order=(2, 0, 1)).state_dict(), "epoch=3.pt")
    arguments = """task=torch task.dataset._target_=own.images task.dataset.rows=200 task.dataset.seed=0
        task.held_out.rows=900 task.held_out.seed=1 fallback=custom fallback.model._target_=own.network
        fallback.model.width=300 candidates.mine.model._target_=own.network candidates.mine.weights=epoch=3.pt
        candidates.mine.classes=[2,0,1] candidates.mine.transform._target_=torch.nn.Tanh
        candidates.mine.macs=25 cost=macs run_dir=run"""
    assert main(["run", *BRIEF, *arguments.split()]) == 0
    assert "mine" in capsys.readouterr().out
    assert neuroevo.load("run", trust_code=True).macs_by_stage == [25, 2100]
    np.save("x.npy", X.numpy())
    assert main(["predict", "run_dir=run", "input=x.npy", "output=y.csv", "trust_code=true"]) == 0
    assert pd.read_csv("y.csv").iloc[:, 1].tolist() == Y.tolist()
    assert main(["measure", "run_dir=run", "trust_code=true", "effort=0.001", "batch_sizes=4"]) == 0
    assert main(["export", "run_dir=run", "output=a.c"]) == 2
    assert "your candidate 'mine'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("candidates", "message"),
    [
        *(({name: network()}, "cannot be named") for name in ("net1", "ensemble", "a+", "a.b", "", 3)),
        ([network()], "must name"),
        ({"mine": nn.Linear}, r"candidates\.mine\.model must be a torch"),
        ({"mine": {"model": network(), "epochs": 3}}, r"no setting candidates\.mine\.epochs"),
        ({"mine": {"model": network(), "macs": "few"}}, "whole number"),
        ({"mine": nn.Linear(5, 3)}, "candidate 'mine' fails on inputs"),
        ({"mine": network(order=(1, 0, 2))}, r"another order.*candidates\.mine\.classes"),
    ],
)
def test_a_bad_candidate_is_refused_before_any_search(candidates, message, monkeypatch):
    monkeypatch.setattr("neuroevo.pipeline.flow.get_fallback", None)
    with pytest.raises(InputError, match=message):
        fit(candidates)


def test_candidates_need_unseen_rows_and_a_certified_cascade():
    with pytest.raises(InputError, match="held_out"):
        fit({"mine": network()}, "fallback=mlp", held_out=None, fallback=None)
    with pytest.raises(InputError, match="certify=true"):
        Settings(certify=False, candidates={"mine": network()})

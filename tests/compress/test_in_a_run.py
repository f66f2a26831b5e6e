"""Compressed versions of the user's model in a whole run, which has no labels."""

import pickle
from functools import partial

import counted_clock
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import neuroevo
from neuroevo.cascade.cost import ServeSettings
from neuroevo.compress.convolutions import space
from neuroevo.evolve.search import SearchSettings
from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.measure import latency
from neuroevo.pipeline import api, flow, plan_runner, samples

BUDGET = 0.1


def fit(x, model, run_dir=None, **changes):
    search = SearchSettings(generations=1, population=2, restarts=1, halvings=0)
    tuner = HybridTuner(steps=1, polish=0, cma_evaluations=0)
    settings = neuroevo.Settings(device="cpu", search=search, tuner=tuner, designer="neat", **changes)
    return neuroevo.fit_cascade(
        x, fallback=model, max_disagreement=BUDGET, settings=settings, run_dir=run_dir, verbose=False
    )


def offered(cascade):
    return {*cascade.report["guarantee"]["dropped"], *(stage.name for stage in cascade.stages)}


def test_a_run_builds_each_plan_once_and_serves_what_it_certified(pictures, tmp_path, monkeypatch):
    model, x, _ = pictures
    monkeypatch.setattr(space, "CLEAR_GAIN", 2)
    monkeypatch.setattr(space, "UNIFORM_PER_SIZE", (1, 1))
    monkeypatch.setattr(space, "FIT_ROWS", (16, 64))
    monkeypatch.setattr(space, "MAX_TRAINING_SECONDS", 0.2)
    monkeypatch.setattr(samples, "MAX_SAMPLES_PER_ROW", 2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(flow, "assemble", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        fit(x, model, tmp_path / "run")
    monkeypatch.setattr(plan_runner, "PlanBuilder", None)
    cascade = fit(x, model, tmp_path / "run")

    assert {"slim copy", "exit 1", "int8 copy", "float copy", "net1"} <= offered(cascade)
    assert cascade.report["guarantee"]["certified"] and any(stage.model for stage in cascade.stages)
    assert cascade.report["copies"]["int8"]["disagreement"] < BUDGET
    assert set(cascade.report["latency"][0]["copy_seconds"]) == {"float", "int8"}
    (slim,) = cascade.report["plans"]
    assert slim["name"] == "slim copy" and slim["seconds"] < slim["whole_seconds"]
    page = (tmp_path / "run" / "report.html").read_text()
    assert all(f">{gene['layer']}<" in page for gene in slim["layers"])
    new = x.flip(3)
    found = neuroevo.load(tmp_path / "run", model).predict(new)
    assert torch.equal(found.scores, cascade.predict(new).scores)
    assert [stage.plan for stage in neuroevo.load(tmp_path / "run", model).stages] == [
        stage.plan for stage in cascade.stages
    ]
    assert (found.stage < len(cascade.stages)).float().mean() > 0.9
    assert (found.label != model(new).argmax(1)).float().mean() < BUDGET

    sent = pickle.loads(pickle.dumps(api._for_other_ranks(cascade)))
    answered = found.stage < len(cascade.stages)
    assert sent.fallback is None and torch.equal(sent.predict(new).label[answered], found.label[answered])

    assert (cascade.predict(100 * new[:5]).stage == len(cascade.stages)).all()  # outside the guard
    first = next(number for number, stage in enumerate(cascade.stages) if not stage.differentiable)
    reached = new[found.stage >= first][:5]
    torch.testing.assert_close(cascade(reached.clone().requires_grad_()), cascade.fallback(reached))


class Untraceable(nn.Module):
    def forward(self, x):
        return torch.from_numpy(np.cbrt(x.numpy()[:, :2]))


def test_a_model_that_cannot_be_traced_gets_the_other_stages_and_a_note():
    x = torch.randn(500, 3, generator=torch.Generator().manual_seed(0))
    cascade = fit(x, nn.Sequential(nn.GELU(), Untraceable()))
    assert offered(cascade) == {"net1"}
    assert any("cannot be traced" in note for note in cascade.report["task"]["notes"])


def test_a_small_perceptron_is_compiled_unless_that_is_turned_off():
    torch.manual_seed(0)
    x, model = torch.randn(600, 16), nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 26))
    cascade = fit(x, model)
    found = cascade.predict(x)
    assert [stage.name for stage in cascade.stages] == ["compiled copy"] and found.stage.float().mean() < 0.02
    assert torch.equal(found.label, model(x).argmax(1))
    assert offered(fit(x, model, copies=False, max_class_loss=1)) == {"net1"}
    assert offered(fit(x, model, cost="macs", max_class_loss=1)) == {"net1"}


def test_a_saved_latency_table_repeats_the_run_on_a_machine_with_other_speeds(tmp_path, monkeypatch):
    torch.manual_seed(0)
    x, model = torch.randn(600, 16), nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 26))
    first = fit(x, model, tmp_path / "first")
    counted_clock.scale_rates(monkeypatch, 1000)
    assert fit(x, model).report["cost"] != first.report["cost"]
    again = fit(x, model, serve=ServeSettings(latency_table=str(tmp_path / "first")))
    assert again.report["cost"] == first.report["cost"]
    assert first.stages and [stage.plan for stage in again.stages] == [stage.plan for stage in first.stages]


class ByLength(nn.Module):
    def forward(self, x):
        return x[:, 0] + (x[:, 1] if x.shape[1] > 1 else 0)


def test_a_traced_form_that_fails_on_the_shortest_row_is_left_out(monkeypatch):
    monkeypatch.setattr(latency, "MAX_VALUES", 100)
    rng = torch.Generator().manual_seed(0)
    rows = [torch.randn(2 + row % 3 if row % 40 else 1, 2, generator=rng) for row in range(300)]
    cascade = fit(DataLoader(rows, collate_fn=partial(pad_sequence, batch_first=True)), ByLength())
    assert any("cannot be traced" in note for note in cascade.report["task"]["notes"])
    assert cascade.predict(rows[0][None]).answered.all()

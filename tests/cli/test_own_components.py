"""The designer, tuner and objective in examples/, as a user runs them."""

import json

import numpy as np
import pandas as pd
import pytest
from own_objective import Pinball
from own_tuner import HillClimber
from scipy import stats

from neuroevo import EvolvedRegressor
from neuroevo.cli.main import main
from neuroevo.evolve.tuners.hybrid import HybridTuner


def noisy_rows(count, seed=0):
    """Inputs, targets, and the true 0.9 quantile. The noise grows with the second input."""
    rng = np.random.default_rng(seed)
    x = rng.random((count, 3))
    mean, spread = 2 * x[:, 0], 0.2 + x[:, 1]
    return x, rng.normal(mean, spread), stats.norm.ppf(0.9, mean, spread)


def test_all_three_run_by_target_and_resume_as_an_unbroken_run(quick, tmp_path, monkeypatch):
    x, y, _ = noisy_rows(1000)
    pd.DataFrame(x, columns=list("uvw")).assign(y=y).to_csv(tmp_path / "rows.csv", index=False)
    own = """designer._target_=own_designer.OneLayer designer.neurons=3 tuner._target_=own_tuner.HillClimber
        tuner.tries=40 objective._target_=own_objective.Pinball objective.quantile=0.9"""
    tiny = [setting for setting in quick if not setting.startswith("fallback")]
    command = [
        "run",
        "task=table",
        f"task.path={tmp_path / 'rows.csv'}",
        "task.target=y",
        *tiny,
        *own.split(),
    ]
    tune, tries = HillClimber.tune, []

    def interrupted(self, *arguments):
        tries.append(self.tries)
        if len(tries) == 5:
            raise KeyboardInterrupt
        return tune(self, *arguments)

    surrogate, quantiles = Pinball.surrogate, set()
    monkeypatch.setattr(Pinball, "surrogate", lambda *a: quantiles.add(a[0].quantile) or surrogate(*a))
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    assert main([*command, f"run_dir={whole}"]) == 0
    monkeypatch.setattr(HillClimber, "tune", interrupted)
    assert [main([*command, f"run_dir={resumed}"]) for _ in range(2)] == [130, 0]
    assert tries == [40] * 7  # two searches of three generations, and the one that was lost
    for name in ("model.safetensors", "history.csv", "test_results.csv"):
        assert (resumed / name).read_bytes() == (whole / name).read_bytes()

    assert json.loads((whole / "report.json").read_text())["search"]["designers"] == ["one layer"]
    history = pd.read_csv(whole / "history.csv")
    assert history["best_macs"].max() <= 3 * (3 + 1)
    assert history["validation_loss"].min() < 0.4  # the noise alone has a squared error of 0.6
    assert quantiles == {0.9}


def test_the_pinball_loss_gives_the_asked_quantile_through_the_default_ensemble():
    tuner = HybridTuner(polish=10, cma_evaluations=64)
    model = EvolvedRegressor(
        objective=Pinball(0.9), tuner=tuner, population=4, generations=2, restarts=2, random_state=0
    )
    x, y, quantile = noisy_rows(10_000, seed=1)
    predicted = model.fit(*noisy_rows(3000)[:2]).predict(x)
    assert len(model.model_.members) > 1
    assert (y < predicted).mean() == pytest.approx(0.9, abs=0.02)
    assert np.abs(predicted - quantile).mean() < 0.15  # the mean plus the best constant is 0.32 away


def test_a_regressions_objective_always_sees_the_tasks_units():
    x, means = np.random.default_rng(0).normal(size=(200, 2)), []

    def relative_error(outputs, targets):
        means.append(targets.mean().item())
        return (outputs[..., 0] / targets - 1).abs().mean(1)

    model = EvolvedRegressor(objective=relative_error, generations=2, population=3, restarts=2)
    assert model.fit(x, y := 500 + 40 * x[:, 0]).score(x, y) > 0.9
    assert 450 < min(means) <= max(means) < 550

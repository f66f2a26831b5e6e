"""Models of tables, on rows from long after their training."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import neuroevo
from neuroevo.cli.main import main

RELEASED = Path(__file__).parent / "format_1" / "forecaster"
HOURS = np.arange(24 * 400)
TIMES = pd.date_range("2021-01-01", periods=len(HOURS), freq="h")
NOISE = np.random.default_rng(0).normal(size=len(HOURS))


@pytest.fixture
def fit(quick, tmp_path):
    def fit(frame, *settings):
        frame.to_csv(path := tmp_path / "table.csv", index=False)
        task = ["task=table", f"task.path={path}", "task.target=y", *settings]
        brief = ["tuner.polish=10", "tuner.cma_evaluations=0"]
        assert main(["run", *quick, *brief, *task, f"run_dir={tmp_path / 'run'}"]) == 0
        return neuroevo.load(tmp_path / "run")

    return fit


@pytest.mark.parametrize("slope", [0, 0.1])
def test_a_forecaster_of_the_winter_is_as_good_in_july(fit, slope):
    y = 50 + slope * HOURS + 10 * np.sin(HOURS * np.pi / 12) + NOISE
    series = pd.DataFrame({"at": TIMES, "month": TIMES.month, "y": y})
    model = fit(series[:1200], "task.kind=forecast", "task.lags=6")
    july = series[4400:4900]
    errors = model.predict(model.encode(july)).value.numpy()[:-1] - july.y[6:]
    assert np.sqrt(np.mean(errors.to_numpy() ** 2)) < 1.6  # the last value has 2.3, and the noise is 1


def test_a_classifier_answers_years_later(fit):
    rows = pd.DataFrame({"at": TIMES, "year": TIMES.year, "month": TIMES.month, "a": NOISE, "y": NOISE > 0})
    model = fit(rows[:1500:3])
    later = rows[5000:5500].assign(at=rows["at"] + pd.Timedelta(days=3000), year=2029, month=11)
    assert (model.predict(model.encode(later)).label.numpy() == later.y).mean() > 0.9


@pytest.mark.parametrize("slope", [0, 0.1])
@pytest.mark.parametrize("column", ["at", "year"])
def test_a_regression_carries_on_a_trend_and_makes_none_up(fit, column, slope):
    days = pd.Series(pd.date_range("2001-01-01", periods=4000, freq="3D"))
    time = 3 * days.index if column == "at" else 10 * (days.dt.year - 2000)
    rows = pd.DataFrame({"at": days, "year": days.dt.year, "a": NOISE[:4000]})[[column, "a"]]
    rows["y"] = slope * time + 5 * rows.a + NOISE[-4000:] / 2
    model, later = fit(rows[:600]), rows[3500:]  # beyond the guard's reach
    errors = model.predict(model.encode(later)).value.numpy() - later.y.to_numpy()
    assert np.sqrt(np.mean(errors**2)) < 2  # a trend that stopped would miss by 25 or more


def test_a_released_forecaster_gives_the_answers_that_it_gave():
    model = neuroevo.load(RELEASED)
    values = model.predict(model.encode(pd.read_csv(RELEASED / "series.csv"))).value
    assert values.tolist() == pytest.approx(json.loads((RELEASED / "answers.json").read_text()), abs=1e-3)

import numpy as np
import pandas as pd
import pytest
from neuroevo.tasks.table import load
from sklearn.linear_model import LinearRegression

from neuroevo.data.tables.encoding import TableEncoding
from neuroevo.errors import InputError

VALUES = ["NA", 10, 20, "NA", 40, "NA", 60, 70]
ROWS = [f"2024-01-0{day},{day / 2},{value}\n" for day, value in enumerate(VALUES, start=1)]


def forecast(write, rows=ROWS, **settings):
    return load(write("day,wind,y\n" + "".join(rows)), "y", "forecast", **{"lags": 2, **settings})


@pytest.mark.parametrize("rows", [ROWS, ROWS[::-1]])
def test_lags_are_filled_forward_and_only_observed_targets_are_scored(write, rows):
    task = forecast(write, rows)
    assert task.ids.tolist() == ["2024-01-04", "2024-01-06", "2024-01-07"]
    assert task.train.frame[["y[t]", "y[t-1]", "wind[t]"]].to_numpy().tolist() == [
        [20, 20, 2],
        [40, 40, 3],
        [60, 40, 3.5],
    ]
    assert (task.train.y.tolist(), task.last_value.tolist(), task.gap) == ([40, 60, 70], [20, 40, 60], 0)
    assert any("Sorted" in note for note in task.notes) == (rows != ROWS)


def test_a_longer_horizon_sees_nothing_after_its_origin(write):
    task = forecast(write, horizon=2, outside_lags=2)
    assert task.train.frame.drop(columns="day[t]").to_dict("list") == {
        "y[t]": [20, 40, 40],
        "y[t-1]": [10, 20, 40],
        "wind[t]": [1.5, 2.5, 3],
        "wind[t-1]": [1, 2, 2.5],
    }
    assert (task.train.y.tolist(), task.gap) == ([40, 60, 70], 1)


def test_a_saved_forecaster_takes_the_raw_series(write):
    frame = forecast(write).train.frame
    encoding = TableEncoding.from_json(TableEncoding.fit(frame).to_json())
    path = write("day,wind,y\n" + "".join(ROWS))
    rows = encoding.read(path)
    x = encoding.encode(rows)
    assert list(rows.index) == [f"2024-01-0{day}" for day in range(3, 9)]
    assert x[[1, 3, 4]].equal(encoding.encode(frame))
    assert x[-1, :2].tolist() == [70, 60]
    assert encoding.encode(pd.read_csv(path)).equal(x)
    assert encoding.encode(pd.read_csv(path, index_col="day", parse_dates=True)).equal(x)
    with pytest.raises(InputError, match="needs 2 rows"):
        encoding.encode(pd.read_csv(path).tail(1))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rows": ROWS + ROWS[:1]}, "line 10: the date occurs twice"),
        ({"lags": 8}, "too few"),
        ({"horizon": 0}, "task.horizon must be"),
        ({"group": "wind"}, "split.group"),
    ],
)
def test_early_messages(write, settings, message):
    with pytest.raises(InputError, match=message):
        forecast(write, **settings)


@pytest.mark.parametrize(
    ("name", "target", "ignore", "test_rows", "last_value", "linear"),
    [
        ("monthly-sunspots.csv", "Sunspots", ["Month"], 564, 20.09, 18.21),
        ("pollution.csv", "pm2.5", [], 8666, 22.13, 21.48),
    ],
)
def test_reference_errors(real_tables, name, target, ignore, test_rows, last_value, linear):
    task = load(real_tables / name, target, "forecast", ignore=ignore)
    frame, y = task.train.frame, task.train.y
    x = TableEncoding.fit(frame[:-test_rows]).to_array(frame).astype(float)
    model = LinearRegression().fit(x[:-test_rows], y[:-test_rows])
    for predicted, expected in ((task.last_value, last_value), (model.predict(x), linear)):
        error = np.sqrt(np.mean((predicted - y)[-test_rows:] ** 2))
        assert error == pytest.approx(expected, abs=0.005)

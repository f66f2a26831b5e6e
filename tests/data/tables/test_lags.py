import numpy as np
import pandas as pd
import pytest
from neuroevo.tasks.table import load
from sklearn.linear_model import LinearRegression

from neuroevo.core.errors import InputError
from neuroevo.data.tables.encoding import TableEncoding
from neuroevo.data.tables.lags import NO_FORECAST

VALUES = ["NA", 10, 20, 30, 40, "NA", 60, 70, 80]
ROWS = [f"2024-01-0{day},{day / 2},{value}\n" for day, value in enumerate(VALUES, start=1)]


def forecast(write, rows=ROWS, **settings):
    return load(write("day,wind,y\n" + "".join(rows)), "y", "forecast", **{"lags": 4, **settings})


def series(times):
    """Its target counts the rows, within a cycle so that it has no trend."""
    count = np.arange(len(times))
    return pd.DataFrame({"at": times, "wind": count * 7 % 11, "y": count % 50}).astype(
        {"wind": float, "y": float}
    )


def fitted(write, frame, **settings):
    task = load(write(frame.to_csv(index=False)), "y", "forecast", **settings)
    return task, TableEncoding.from_json(TableEncoding.fit(task.train.frame).to_json())


def refused(write, encoding, frame):
    """The causes by the row's label in `frame`, once both ways to encode have agreed on the rows."""
    rows = encoding.read(write(frame.to_csv(index=False), "new.csv"))
    causes = rows[NO_FORECAST].set_axis(frame.index[-len(rows) :])
    for x in (encoding.encode(rows), encoding.encode(frame)):
        assert x.isnan().any(1).tolist() == (causes != "").tolist()
    return causes[causes != ""]


HOURLY = series(pd.date_range("2024-01-01", periods=300, freq="h"))


@pytest.mark.parametrize("rows", [ROWS, ROWS[::-1], ROWS[:5] + ROWS[6:]])
def test_a_short_gap_is_filled_forward_whether_its_row_is_empty_or_absent(write, rows):
    task = forecast(write, rows)
    assert task.ids.tolist() == ["2024-01-07", "2024-01-08"]
    assert task.train.frame[["y[t]", "y[t-1]", "y[t-2]", "wind[t]"]].to_numpy().tolist() == [
        [60, 40, 40, 3.5],
        [70, 60, 40, 4],
    ]
    assert (task.train.y.tolist(), task.last_value.tolist(), task.gap) == ([70, 80], [60, 70], 0)
    assert any("Sorted" in note for note in task.notes) == (rows[0] != ROWS[0])


def test_a_longer_horizon_sees_nothing_after_its_origin(write):
    task = forecast(write, horizon=2, outside_lags=2)
    assert task.train.frame[["y[t]", "y[t-1]", "wind[t]", "wind[t-1]"]].to_numpy().tolist() == [
        [40, 30, 2.5, 2],
        [60, 40, 3.5, 3],
    ]
    assert (task.train.y.tolist(), task.gap) == ([60, 80], 1)


def test_a_saved_forecaster_takes_the_raw_series(write):
    frame = forecast(write).train.frame
    encoding = TableEncoding.from_json(TableEncoding.fit(frame).to_json())
    path = write("day,wind,y\n" + "".join(ROWS))
    rows = encoding.read(path)
    x = encoding.encode(rows)
    assert list(rows.index) == [f"2024-01-0{day}" for day in range(5, 10)]
    assert x[[2, 3]].equal(encoding.encode(frame))
    assert x[-1, :2].tolist() == [80, 70]
    np.testing.assert_array_equal(encoding.encode(pd.read_csv(path)), x)
    np.testing.assert_array_equal(encoding.encode(pd.read_csv(path, index_col="day", parse_dates=True)), x)
    with pytest.raises(InputError, match="needs 4 rows"):
        encoding.encode(pd.read_csv(path).tail(3))


@pytest.mark.parametrize(
    ("new", "rows", "cause"),
    [
        (HOURLY.assign(y=HOURLY.y[:270]), range(270, 300), "'y' has no value"),
        (HOURLY.assign(y=HOURLY.y.drop([100, 101])), [100, 101], "'y' has no value"),
        (HOURLY.drop(range(100, 170)), range(170, 193), "hole"),
        (HOURLY.drop([100, 101]), [], ""),
        (HOURLY[::24], range(24, 300, 24), "not 1 hour apart"),
        (HOURLY[::2], range(24, 300, 2), "not 1 hour apart"),
        (series(pd.date_range("2024-01-01", periods=40, freq="30min")), range(1, 40), "not 1 hour apart"),
        (HOURLY.assign(wind=HOURLY.wind.drop(range(100, 110))), range(103, 110), "'wind' has had no value"),
        (series(pd.date_range("2031-07-01", periods=99, freq="h")), [], ""),
    ],
)
def test_only_rows_without_a_recent_history_get_no_forecast(write, new, rows, cause):
    causes = refused(write, fitted(write, HOURLY)[1], new)
    assert list(causes.index) == list(rows) and causes.str.contains(cause).all()


def test_training_leaves_out_the_same_rows_and_no_target_lies_across_a_hole(write):
    task, _ = fitted(write, HOURLY.drop(range(100, 170)), horizon=3)
    origins = [*range(23, 97), *range(193, 297)]
    assert task.ids.tolist() == HOURLY["at"].astype(str)[origins].tolist()
    assert task.train.y.tolist() == [(origin + 3) % 50 for origin in origins]
    assert any(note.startswith("Left out 23 rows") for note in task.notes)


def test_a_column_that_is_seldom_reported_is_filled_forward(write):
    seldom = HOURLY.assign(wind=HOURLY.wind[::24])
    task, encoding = fitted(write, seldom)
    assert len(task.ids) == 276 and refused(write, encoding, seldom).empty


OFFICE = pd.date_range("2024-01-01 09:00", periods=300, freq="bh")
BERLIN = pd.date_range("2024-10-24", periods=600, freq="15min", tz="Europe/Berlin")


@pytest.mark.parametrize(
    "times",
    [
        pd.bdate_range("2024-01-01", periods=90),
        OFFICE,
        OFFICE[:40],
        pd.date_range("1990-01-01", periods=90, freq="ME"),
        pd.date_range("1990-01-01", periods=90, freq="QS"),
        pd.date_range("1900-01-01", periods=90, freq="YS"),
        pd.date_range("2024-01-01", periods=400, tz="Europe/Berlin"),
        BERLIN,
        BERLIN.tz_localize(None),
        HOURLY["at"] + pd.to_timedelta(HOURLY.wind * 20, unit="s"),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_weekends_months_clock_changes_and_jitter_are_no_gaps(write, times, order):
    frame = series(times)
    task, _ = fitted(write, frame[::order], lags=6)
    assert task.train.y.tolist() == frame.y[6:].tolist()
    assert task.train.frame["y[t-5]"].tolist() == frame.y[:-6].tolist()


def test_business_days_pass_over_a_holiday_but_not_a_fortnight_or_a_saturday(write):
    days = series(pd.bdate_range("2024-01-01", periods=90))
    _, encoding = fitted(write, days, lags=5)
    assert refused(write, encoding, days.drop(40)).empty
    assert list(refused(write, encoding, days.drop(range(40, 50))).index) == [50, 51, 52, 53]
    week = series(pd.date_range("2025-01-06", periods=14))
    assert list(refused(write, encoding, week).index) == [5, 6, 12, 13]


@pytest.mark.parametrize(
    "parts",
    [
        {part: getattr(HOURLY["at"].dt, part) for part in ("year", "month", "day", "hour")},
        {"timestamp": 1.7e9 + 3600 * HOURLY.index},
    ],
)
def test_times_given_as_numbers_show_holes_too(write, parts):
    frame = HOURLY.drop(columns="at").assign(**parts)
    causes = refused(write, fitted(write, frame)[1], frame.drop(range(100, 170)))
    assert list(causes.index) == list(range(170, 193))


DAYS, CLOCK = pd.date_range("2024-01-01", periods=700), pd.date_range("2024-01-01", periods=1600, freq="h")


@pytest.mark.parametrize(
    "times",
    [
        DAYS[DAYS.day_of_week.isin([0, 2, 4])],
        DAYS[DAYS.day_of_week.isin([1, 3])],
        CLOCK[CLOCK.hour.isin([7, 14, 21])],
        CLOCK[CLOCK.hour.isin([6, 9, 12, 15, 18, 22])],
        pd.to_datetime(np.random.default_rng(0).integers(60, 9000, 200).cumsum(), unit="s"),
    ],
)
def test_each_row_of_an_uneven_series_is_a_step_but_a_hole_is_noticed(write, times):
    frame = series(times)
    task, encoding = fitted(write, frame, lags=6)
    assert task.train.y.tolist() == frame.y[6:].tolist()
    assert any("each row is one step" in note for note in task.notes)
    assert list(refused(write, encoding, frame.drop(range(100, 170))).index) == list(range(170, 175))


@pytest.mark.parametrize("follows", [False, True])
def test_a_trend_is_given_as_changes_unless_it_follows_another_columns_level(write, follows):
    wind, y = np.random.default_rng(0).normal(0.5, 1, (2, len(HOURLY))).cumsum(axis=1)
    frame = HOURLY.assign(wind=wind, y=np.append(0, 2 * wind[:-1]) if follows else y)
    _, encoding = fitted(write, frame, lags=3)
    assert ("y[t-1] - y[t]" in encoding.features) != follows
    later = encoding.encode(frame.assign(wind=1000.0)).numpy()[:, encoding.features.index("wind[t]")]
    assert (later.max() == 1000) == follows


def test_lags_far_from_zero_keep_their_digits(write):
    task, encoding = fitted(write, HOURLY.assign(y=HOURLY.y + 1.7e9))
    assert np.diff(encoding.encode(task.train.frame).numpy()[:9, 0]).tolist() == [1] * 8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rows": ROWS + ROWS[:1]}, "line 11: the date occurs twice"),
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
        ("pollution.csv", "pm2.5", [], 8516, 22.00, 21.36),
    ],
)
def test_reference_errors(real_tables, name, target, ignore, test_rows, last_value, linear):
    task = load(real_tables / name, target, "forecast", ignore=ignore)
    frame, y = task.train.frame, task.train.y
    x = TableEncoding.fit(frame[:-test_rows]).encode(frame).numpy().astype(float)
    model = LinearRegression().fit(x[:-test_rows], y[:-test_rows])
    for predicted, expected in ((task.last_value, last_value), (model.predict(x), linear)):
        error = np.sqrt(np.mean((predicted - y)[-test_rows:] ** 2))
        assert error == pytest.approx(expected, abs=0.005)

"""A column of dates and a column of times are read as one, whatever they are called."""

import numpy as np
import pandas as pd
import pytest
from neuroevo.tasks import table

from neuroevo import InputError
from neuroevo.data.tables.encoding import TableEncoding
from neuroevo.data.task import Purpose

TIMES = pd.date_range("2024-03-01", periods=120, freq="h")
LOAD = np.sin(np.arange(120)).round(3)
DAYS = TIMES.strftime("%Y-%m-%d")
SERIAL_DAYS = 45352 + np.arange(120) // 24  # as Excel numbers the days from 1 March 2024


def series(tmp_path, **columns):
    pd.DataFrame(columns).to_csv(tmp_path / "series.csv", index=False)
    return table.load(tmp_path / "series.csv", "load", "forecast", lags=3)


@pytest.mark.parametrize(
    "columns",
    [
        {"day": DAYS, "clock": TIMES.strftime("%H:%M"), "load": LOAD},
        {"when": TIMES.strftime("%I:%M:%S %p"), "load": LOAD, "on": TIMES.strftime("%d %b %Y")},
        {"day": TIMES.strftime("%Y%m%d"), "clock": TIMES.strftime("%H.%M.%S"), "load": LOAD},
        {"day": SERIAL_DAYS[::-1], "clock": TIMES.strftime("%H:%M")[::-1], "load": LOAD[::-1]},
        {"day": DAYS, "hour": TIMES.hour, "load": LOAD},
        {"day": DAYS[::-1], "clock": TIMES.strftime("%Hh%M")[::-1], "load": LOAD[::-1]},
    ],
)
def test_the_series_is_the_same_as_with_one_column(tmp_path, columns):
    expected, task = series(tmp_path, at=TIMES, load=LOAD), series(tmp_path, **columns)
    assert task.ids.tolist() == expected.ids.tolist() and task.train.y.tolist() == expected.train.y.tolist()
    encoding = TableEncoding.fit(task.train.frame)
    later = encoding.encode(pd.read_csv(tmp_path / "series.csv"))
    assert later[:-1].tolist() == encoding.encode(task.train.frame).tolist()


def test_a_spreadsheets_day_numbers_put_the_series_in_order(tmp_path):
    moments = (45352 + np.arange(120) / 24).round(6)
    task = series(tmp_path, date=moments[::-1], load=LOAD[::-1])
    assert task.train.y.tolist() == LOAD[3:].tolist()


def test_day_numbers_under_another_name_get_a_note(tmp_path):
    task = series(tmp_path, when=45352 + np.arange(120) / 24, load=LOAD)
    assert any("name it date" in note for note in task.notes)


def test_a_daily_sunrise_is_not_the_time_of_the_rows(tmp_path):
    days = pd.date_range("2024-03-01", periods=120)
    task = series(tmp_path, day=days, sunrise=[f"6:{10 + row % 7}" for row in range(120)], load=LOAD)
    assert task.ids[0] == "2024-03-03" and "sunrise[t]" in task.features


def test_the_numbers_of_stores_are_not_hours(tmp_path):
    with pytest.raises(InputError, match="occurs twice"):
        series(tmp_path, day=DAYS, branch=TIMES.hour, load=LOAD)


def test_a_binary_table_is_a_classification_of_two_classes(tmp_path):
    pd.DataFrame({"load": LOAD, "two": LOAD > 0, "many": TIMES.day}).to_csv(tmp_path / "t.csv", index=False)
    task = table.load(tmp_path / "t.csv", "two", "binary")
    assert (task.kind, task.stated_kind, len(task.classes)) == ("classification", "binary", 2)
    with pytest.raises(InputError, match="needs two classes"):
        table.load(tmp_path / "t.csv", "many", "binary")


@pytest.mark.parametrize("is_log", [False, True])
def test_the_one_output_of_a_binary_model_is_for_the_positive_class(tmp_path, is_log):
    verdicts = np.where(LOAD > 0, "fraud", "ok")
    pd.DataFrame({"load": LOAD, "verdict": verdicts}).to_csv(tmp_path / "t.csv", index=False)
    task = table.load(tmp_path / "t.csv", "verdict", "binary", "fraud", purpose=Purpose(True, is_log))
    assert task.classes == ("ok", "fraud") and task.train.y.tolist() == (LOAD > 0).tolist()

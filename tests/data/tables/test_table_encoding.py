import json

import numpy as np
import pandas as pd
import pytest
import torch
from neuroevo.tasks.table import load

from neuroevo.core.errors import InputError
from neuroevo.data.tables.encoding import TableEncoding

TRAIN = pd.DataFrame({"size": [1, np.nan, 2, 9], "colour": ["red", "blue", "red", "blue"], "same": 7})
# Encodings saved in this form must open for ever.
STORED = """{"format": 1,
  "columns": [
    {"name": "y[t]", "type": "number", "missing": 0, "encoder": {"fill": 2.0}},
    {"name": "y[t-1]", "type": "number", "missing": 0, "encoder": {"fill": 2.0}},
    {"name": "day[t]", "type": "date", "missing": 0,
     "encoder": {"origin": "2024-01-01T00:00:00", "trend": true, "cycles": ["month"]}},
    {"name": "wind[t]", "type": "category", "missing": 1, "encoder": {"categories": ["E", "W"]}}],
  "source": {"names": ["day", "wind", "y"], "header": true, "target": "y", "identifier": null,
    "decimal": "point", "day_first": null, "missing": null,
    "lags": {"target": "y", "counts": {"day": 1, "wind": 1, "y": 2}, "horizon": 1, "time": "day"}}}"""


def fit_on(path, **settings):
    fitted = TableEncoding.fit(load(path, **settings).train.frame.iloc[::-1])
    return TableEncoding.from_json(json.loads(json.dumps(fitted.to_json(), sort_keys=True)))


def test_imputes_flags_and_one_hot_encodes_without_scaling():
    encoding = TableEncoding.fit(TRAIN)
    assert encoding.features == ("size", "size missing", "colour=blue", "colour=red")
    assert encoding.encode(TRAIN).dtype == torch.float32
    assert encoding.encode(TRAIN).tolist() == [[1, 0, 0, 1], [2, 1, 1, 0], [2, 0, 0, 1], [9, 0, 1, 0]]
    assert encoding.encode(TRAIN[:0]).shape == (0, 4)
    assert [(one.name, one.type, one.missing) for one in encoding.columns] == [
        ("size", "number", 1),
        ("colour", "category", 0),
        ("same", "number", 0),
    ]


def test_a_plain_frame_is_matched_by_name():
    frame = pd.DataFrame({"other": 0, "Colour ": ["RED", "green", None], "size": ["4.5", "?", 1.234]})
    expected = [[4.5, 0, 0, 1], [2, 1, 0, 0], [1.234, 0, 0, 0]]
    np.testing.assert_allclose(TableEncoding.fit(TRAIN).encode(frame), expected)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        ({"size": [1]}, "lacks these columns: colour"),
        ({"size": [1, np.inf], "colour": "red"}, "'size', row 1: inf"),
        ({"size": [1e300], "colour": "red"}, "too large"),
        ({"size": ["big"], "colour": "red"}, "'big' is not a number"),
    ],
)
def test_rows_that_cannot_be_encoded_are_named(frame, message):
    with pytest.raises(InputError, match=message):
        TableEncoding.fit(TRAIN).encode(pd.DataFrame(frame))


def test_only_the_most_frequent_categories_get_a_column():
    encoding = TableEncoding.fit(pd.DataFrame({"c": [f"{n:02}" for n in range(50)] * 5 + ["49"]}))
    assert encoding.features == (*(f"c={n:02}" for n in range(31)), "c=49")


def test_numbered_categories_match_however_they_are_typed():
    encoding = TableEncoding.fit(pd.DataFrame({"c": pd.Categorical([1, 2] * 2)}))
    assert encoding.encode(pd.DataFrame({"c": [2.0, np.nan]})).tolist() == [[0, 1], [0, 0]]


def test_a_category_of_one_row_is_not_saved():
    encoding = TableEncoding.fit(pd.DataFrame({"note": ["ok", "ok", "Ann Lee has gout", "late", "late"]}))
    assert encoding.features == ("note=late", "note=ok") and "Ann" not in json.dumps(encoding.to_json())


def test_a_columns_only_value_is_not_saved_as_its_median():
    frame = pd.DataFrame({"a": [1, 2, 3], "pay": [None, 81234.0, None]})
    assert "81234" not in json.dumps(TableEncoding.fit(frame).to_json())


def test_dates_become_a_trend_and_the_cycles_that_training_saw_whole():
    encoding = TableEncoding.fit(pd.DataFrame({"d": pd.date_range("2024-01-31", periods=9, freq="6h")}))
    assert encoding.features == ("d days", "d hour sin", "d hour cos")
    x = encoding.encode(pd.DataFrame({"d": ["2024-02-01 18:00", None, "2031-07-01 06:00"]}))
    np.testing.assert_allclose(x, [[0.75, -1, 0], [0, 0, 1], [1, 1, 0]], atol=1e-6)
    np.testing.assert_allclose(encoding.encode(pd.DataFrame({"d": [np.nan]})), [[0, 0, 1]], atol=1e-6)


def test_numbers_that_tell_the_time_are_held_within_training():
    names = ["year", "OrderMonth", "timestamp", "visits_per_month", "reaction_time"]
    encoding = TableEncoding.fit(pd.DataFrame([[2020, 1, 1e9, 1, 1], [2021, 3, 2e9, 3, 3]], columns=names))
    later = pd.DataFrame([[2035, 11, 4e9, 11, 11], [2020, -999, 1e9, 2, 2]], columns=names)
    assert encoding.encode(later).tolist() == [[2021, 3, 2e9, 11, 11], [2020, -999, 1e9, 2, 2]]


def test_only_a_column_that_float32_would_blur_is_centred():
    a = np.arange(-2.0, 3.0)
    frame = pd.DataFrame({"far": 1.7e9 + 40 * a, "pressure": 1013 + a})
    encoding = TableEncoding.from_json(TableEncoding.fit(frame).to_json())
    assert encoding.features == ("far - 1700000000.0", "pressure")
    assert encoding.encode(frame).T.tolist() == [list(40 * a), list(1013 + a)]


def test_the_stored_format_opens():
    encoding = TableEncoding.from_json(json.loads(STORED))
    series = pd.DataFrame({"day": ["2023-12-31", "2024-01-03"], "wind": ["E", "W"], "y": [5, 6]})
    assert encoding.encode(series).tolist() == [[6, 5, 2, 0, 1, 0, 1, 0]]
    assert TableEncoding.from_json(encoding.to_json()) == encoding


@pytest.mark.parametrize(("data", "message"), [({"format": 3}, "newer"), ({"format": 1}, "damaged")])
def test_an_unreadable_encoding_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        TableEncoding.from_json(data)


def test_a_one_row_file_gets_the_types_and_spellings_of_training(write):
    text = "id;code;price;day;y\na;7;0,5;13/01/2024;p\nb;x;2;20/01/2024;q\nc;x;3;27/01/2024;q\n"
    text += "d;7;1;10/02/2024;p\n"
    encoding = fit_on(write(text), target="y")
    frame = encoding.read(write("DAY;price;code;id\n03/02/2024;1,250;7;z\n", "new.csv"))
    assert list(frame.index) == ["z"]
    assert encoding.encode(frame).tolist() == [[1, 0, 1.25, 7]]
    other_country = write("day,price,code\n2024-02-03,1.250,7\n", "new.csv")
    assert encoding.encode(encoding.read(other_country)).tolist() == [[1, 0, 1.25, 7]]


@pytest.mark.parametrize("row", ["5,q,b,", "5,b,", "5,,b,?"])
def test_a_headerless_file_may_lack_the_target(write, row):
    encoding = fit_on(write("1,p,a,10\n4,q,b,20\n2,p,a,60\n3,q,b,20\n"), target=1)
    assert encoding.encode(encoding.read(write(row, "new.csv"))).tolist() == [[5, 0, 1, 20]]


def test_columns_are_matched_by_position_only_when_that_is_safe(write):
    encoding = fit_on(write("a,b,y\n1,5,p\n3,6,q\n"), target="y")
    with pytest.raises(InputError, match=r"task\.header=false"):
        encoding.read(write("2,7\n"))
    assert encoding.encode(encoding.read(write("2,7\n"), header=False)).tolist() == [[2, 7]]
    with pytest.raises(InputError, match="has 4 columns"):
        encoding.read(write("2,7,1,1\n"), header=False)


DAY = np.arange(400)
DELAY = DAY * 7 % 30


@pytest.mark.parametrize(
    ("y", "slopes"),
    [
        (DAY / 10, {"ordered": 0.1}),
        (DELAY, {"ordered": -1, "shipped": 1}),
        (10 * (DAY > 120), {}),
        (np.abs(DAY - 200) / 10, {}),
        (0 * DAY, {}),
        (np.sin(DAY / 15), {}),
    ],
)
def test_only_a_steady_rise_or_fall_is_a_trend(y, slopes):
    ordered, shipped = (pd.to_datetime(days, unit="D") for days in (DAY, DAY + DELAY))
    frame = pd.DataFrame(
        {"ordered": ordered, "shipped": shipped, "year": ordered.year, "month": ordered.month}
    )
    encoding = TableEncoding.fit(frame, y + np.random.default_rng(0).normal(0, 0.1, 400))
    assert TableEncoding.from_json(encoding.to_json()).trend == pytest.approx(slopes, abs=0.005)

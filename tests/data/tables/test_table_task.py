import numpy as np
import pandas as pd
import pytest
from neuroevo.tasks import table, wbc, wdbc

from neuroevo.core.errors import InputError
from neuroevo.data.tables.encoding import TableEncoding

SHOP = "id,size,shop,sold\n007,1.5,a,Yes\n008,2,b,no\n009,3,a,\n010,4,b,yes\n011,8,b,Yes\n"


def noted(task, text):
    return any(text in note for note in task.notes)


@pytest.mark.parametrize("target", ["sold", "SOLD", 3, -1, "-1"])
def test_a_classification_table(write, target):
    task = table.load(write(SHOP), target)
    assert (task.kind, task.classes, task.positive) == ("classification", ("Yes", "no"), "Yes")
    assert task.train.y.tolist() == [0, 1, 0, 0]
    assert task.train.y.dtype == np.int64
    assert task.train.frame.to_dict("list") == {"size": [1.5, 2, 4, 8], "shop": ["a", "b", "b", "b"]}
    assert task.ids.tolist() == ["007", "008", "010", "011"]
    assert noted(task, "Left out column 'id'")
    assert noted(task, "1 of 5 rows")
    assert noted(task, "'yes' is read as 'Yes'")


def test_columns_take_the_roles_that_they_are_given(write):
    path = write(SHOP)
    task = table.load(path, "sold", positive="NO", group="shop", keep=["id"], ignore="size")
    assert (task.features, task.positive, task.groups.tolist()) == (("id",), "no", ["a", "b", "b", "b"])
    assert table.load(path, "sold", categorical=[1]).train.frame["size"].tolist() == ["1.5", "2", "4", "8"]
    assert table.load(path, "sold", match_case=True).classes == ("Yes", "no", "yes")


def test_an_ignored_column_cannot_get_the_file_refused(write):
    assert table.load(write("a,b,y\n1,01/02/2024,p\n2,02/02/2024,q\n"), "y", ignore=["b"]).features == ("a",)


@pytest.mark.parametrize(
    ("name", "values", "is_feature"),
    [
        ("PassengerId", np.arange(30) % 7, False),
        ("n", np.arange(30) * 7 % 30, False),
        ("Sample code", np.arange(30) ** 2, False),
        ("who", [f"person {n}" for n in range(30)], False),
        ("heat index", np.arange(30) / 7, True),
        ("paid", np.arange(30) % 7, True),
        ("amount", np.arange(30) ** 2, True),
        ("userid", np.arange(30) ** 2, False),
        ("order number", np.arange(30) ** 2, False),
        ("year", np.arange(1990, 2020), True),
        ("subject", ["maths", "art", "music", "law", "Greek", "Latin"] * 5, True),
        ("user", np.arange(30) / 8, True),
        *(
            (name, np.arange(30) * 7 % 30 * 13, True)
            for name in ("amount_paid", "valid", "humid", "grid", "num", "price index", "sales_per_customer")
        ),
    ],
)
def test_identifiers_are_told_from_measurements(write, name, values, is_feature):
    frame = pd.DataFrame({name: values, "x": 0.5, "y": ["p", "q"] * 15})
    task = table.load(write(frame.to_csv(index=False)), "y")
    assert (name in task.features) == is_feature
    assert noted(task, "task.keep") != is_feature


def column_of(write, values, **settings):
    frame = pd.DataFrame({"v": values, "y": np.resize(["p", "q"], len(values))})
    return table.load(write(frame.to_csv(index=False)), "y", **settings).train.frame["v"]


@pytest.mark.parametrize(
    ("ordinary", "code"),
    [
        *((np.arange(1, 10), code) for code in (-999, -99, -9, 99, 9999, -9999, 999999, -999.25, -200, 1e20)),
        (np.arange(1, 10) * 10_000, -999),
        (np.arange(-20, 35), -99),
        (np.arange(1950, 2020), 9999),
        (np.arange(90) / 3, -32768),
    ],
)
def test_a_code_for_a_missing_value_stops_the_run(write, ordinary, code):
    values = np.append(np.resize(ordinary, 90), [code] * 10)
    with pytest.raises(InputError, match=r"'v', line 92: .*task\.missing"):
        column_of(write, values)
    assert column_of(write, values, missing=[code]).isna().sum() == 10
    assert column_of(write, values, keep=["v"]).tolist() == values.tolist()


@pytest.mark.parametrize(
    "values",
    [
        [-1, -1, -1, *range(0, 900, 30)],
        [4.99, 9.99, 14.99, 19.99, 99.99] * 20,
        [9, 19, 29, 49, 99, 999] * 20,
        [-9, -9, *range(30), *range(30)],
        [98, *list(range(9)) * 9],
        [0] * 20 + list(range(1000, 1010)),
        [999, 999, *range(0, 700, 30)],
        [-99, -99, *range(-90, 90, 7)],
        [-100, -100, -100, *range(0, 300, 20)],
        np.random.default_rng(0).pareto(0.5, 500).round(),
    ],
)
def test_skewed_numbers_are_no_codes(write, values):
    assert column_of(write, values).tolist() == list(values)


def test_every_skipped_line_is_said_and_keeps_its_number(write):
    task = table.load(write("Shops\nx,y\nkg,\n1.5,p\n,\n\nx,y\n2.5,q\n0.5,q\n\nSource: us\n"), "y")
    assert task.ids.tolist() == [1, 4, 5]
    assert set(task.notes) >= {
        "Skipped above the table: line 1.",
        "Skipped a row of units: line 3.",
        "Skipped as empty: line 5, 6.",
        "Skipped a repeated header: line 7.",
        "Skipped below the table: line 11.",
    }


def test_a_date_and_the_time_beside_it_are_one_timestamp(write):
    times = pd.date_range("2021-03-13", periods=40, freq="h")
    path = write("Date,Time,y\n" + "".join(f"{t:%d/%m/%Y,%H.%M.%S},{t.hour**2}\n" for t in times))
    task = table.load(path, "y", "forecast", lags=2)
    assert task.ids.tolist() == times[1:-1].astype(str).tolist()
    encoding = TableEncoding.fit(task.train.frame)
    for rows in (encoding.read(path), pd.read_csv(path), pd.read_csv(path, parse_dates=[0], dayfirst=True)):
        assert encoding.encode(rows)[:-1].equal(encoding.encode(task.train.frame))


def test_a_target_that_could_be_either_needs_its_kind(write):
    path = write("x,y\n1.5,10\n2.5,2\n0.5,3\n1.5,2.0\n")
    with pytest.raises(InputError, match=r"task\.kind"):
        table.load(path, "y")
    assert table.load(path, "y", "regression").train.y.tolist() == [10, 2, 3, 2]
    task = table.load(path, "y", "classification")
    assert (task.classes, task.train.y.tolist()) == (("2", "3", "10"), [2, 0, 1, 0])
    assert table.load(path, "x", "regression").classes == ()
    assert table.load(write("x,y\n1,0.1\n2,0.7\n5,0.3\n"), "y").kind == "regression"


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("x,y\n1,p\n2,p\n", {}, "is always 'p'"),
        ("x,y\n1,\n2,?\n", {}, "is empty"),
        ("x,y\n", {}, "no rows"),
        ("x,y\n1,p\ninf,q\n", {}, "'x', line 3: inf"),
        ("x,y\n1,p\n2,q\n", {"target": "z"}, "one of: x, y"),
        ("x,y\n1,p\n2,q\n", {"target": 2}, "not a column"),
        ("x,y\n1,p\n2,q\n", {"kind": "regression"}, "needs numbers"),
        ("x,y\n1,p\n2,q\n", {"positive": "r"}, "classes: p, q"),
        ("x,y\n1,p\n2,q\n", {"ignore": ["x"]}, "no feature column"),
        ("x,y\n1,p\n2,q\n", {"ignore": ["y"]}, "cannot also"),
        ("x,y\n1,p\n2,q\n", {"horizon": 2}, "only with task.kind=forecast"),
        ("x,y\n1,p\n2,q\n", {"sheet": "a"}, "task.sheet does not apply"),
        ("x,g,y\n1,a,p\n2,,q\n", {"group": "g"}, "line 3 is empty"),
        ("x,0\n1,p\n2,q\n", {"target": 0}, "name of one column and the position of another"),
    ],
)
def test_early_messages(write, text, settings, message):
    with pytest.raises(InputError, match=message):
        table.load(write(text), **{"target": "y", **settings})


def test_wbc_says_where_to_get_it(tmp_path):
    with pytest.raises(InputError, match=r"archive\.ics\.uci\.edu"):
        wbc.load(tmp_path)


def test_wbc(real_tables):
    task = wbc.load(real_tables)
    assert (task.classes, np.bincount(task.train.y).tolist()) == (("benign", "malignant"), [458, 241])
    assert task.train.frame["bare_nuclei"].isna().sum() == 16
    encoding = TableEncoding.fit(task.train.frame)
    assert encoding.encode(encoding.read(real_tables / wbc.FILE_NAME)).equal(
        encoding.encode(task.train.frame)
    )


def test_wdbc():
    task = wdbc.load()
    assert (task.classes, np.bincount(task.train.y).tolist()) == (("benign", "malignant"), [357, 212])
    assert task.train.frame.shape == (569, 30)


@pytest.mark.parametrize(
    ("name", "target", "shape"),
    [
        ("breast-cancer-wisconsin.data", -1, (699, 9)),
        ("wdbc.data", 1, (569, 30)),
        ("german.csv", -1, (1000, 20)),
    ],
)
def test_headerless_tables_lose_their_identifier_and_nothing_else(real_tables, name, target, shape):
    assert table.load(real_tables / name, target).train.frame.shape == shape


def test_an_unknown_time_zone_gets_a_note_and_is_refused_beside_a_zone_in_a_later_chunk(write, monkeypatch):
    text = "when,y\n" + "".join(f"2024-03-01 {row % 24}:00 IST,{'ab'[row % 2]}\n" for row in range(600))
    task = table.load(write(text), "y")
    assert any("unknown time zone IST" in note for note in task.notes)
    monkeypatch.setattr("neuroevo.data.tables.files.CHUNK_SIZE", 1000)
    later = write(text + "2024-03-02 10:00 UTC,a\n" * 600, "later.csv")
    with pytest.raises(InputError, match=r"line 2: .* IST, and the column also has times in UTC"):
        TableEncoding.fit(task.train.frame).read(later)

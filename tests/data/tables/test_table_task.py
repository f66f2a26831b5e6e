import numpy as np
import pandas as pd
import pytest
from neuroevo.tasks import table, wbc, wdbc

from neuroevo.data.tables.encoding import TableEncoding
from neuroevo.errors import InputError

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
    ],
)
def test_identifiers_are_told_from_measurements(write, name, values, is_feature):
    frame = pd.DataFrame({name: values, "x": 0.5, "y": ["p", "q"] * 15})
    task = table.load(write(frame.to_csv(index=False)), "y")
    assert (name in task.features) == is_feature
    assert noted(task, "task.keep") != is_feature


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

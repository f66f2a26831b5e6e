"""A table is encoded alike as CSV, xlsx or Parquet, and whatever pandas made of its cells."""

import pandas as pd
import pytest
from neuroevo.tasks.table import load

from neuroevo.core.errors import InputError
from neuroevo.data.tables.encoding import TableEncoding

TEXT = """code,version,flag,size,day,moment,colour,y
007,1.0,true,1.234,2024-01-31,2024-01-31T01:00:00+02:00,red,p
012,2.50,false,,2024-02-01,2024-02-01T13:00:00+02:00,,q
007,2.50,,3,2024-02-02,,NA,p
,1.0,true,-999,2024-02-02,2024-02-03T17:30:00+02:00,blue,q
"""
READERS = {
    "plain": {},
    "text": {"dtype": str, "keep_default_na": False},
    "nullable": {"dtype_backend": "numpy_nullable"},
    "arrow": {"dtype_backend": "pyarrow", "engine": "pyarrow"},
    "categorical": {"dtype": "category"},
    "dates": {"parse_dates": ["day", "moment"]},
    "index": {"index_col": "code"},
    "two indexes": {"index_col": ["day", "colour"], "parse_dates": ["day"]},
    "float32": {"dtype": {"size": "float32", "version": "float32"}},
}


def fit_on(path, **settings):
    frame = load(path, "y", **settings).train.frame
    return TableEncoding.fit(frame.loc[frame.index.repeat(2)])  # a category needs two rows


@pytest.mark.parametrize("categorical", [["code", "version"], ["code", "day"]])
@pytest.mark.parametrize("reader", READERS)
def test_a_frame_is_encoded_as_its_file(write, tmp_path, reader, categorical):
    path = write(TEXT)
    encoding = fit_on(path, categorical=categorical, missing=[-999, "NA"])
    expected = encoding.encode(encoding.read(path))
    assert expected[:, encoding.features.index("code=007")].tolist() == [1, 0, 1, 0]
    frame = pd.read_csv(path, **READERS[reader])
    frame.to_parquet(parquet := tmp_path / "table.parquet")
    for rows in (frame, encoding.read(parquet), pd.read_parquet(parquet)):
        assert encoding.encode(rows).equal(expected)


def test_a_workbook_is_encoded_as_its_text(write, tmp_path):
    encoding = fit_on(path := write(TEXT), categorical=["code", "version"], missing=[-999, "NA"])
    pd.read_csv(path, parse_dates=["day"]).to_excel(book := tmp_path / "table.xlsx", index=False)
    for rows in (encoding.read(book), pd.read_excel(book)):
        assert encoding.encode(rows).equal(encoding.encode(encoding.read(path)))


@pytest.mark.parametrize(
    ("values", "settings"),
    [
        (["None", "some"], {}),
        (["NA", "EU"], {"missing": ["?"]}),
        (["1.1", "1.10"], {"categorical": ["c"]}),
        (["true", "TRUE"], {"match_case": True}),
    ],
)
def test_categories_that_pandas_lost_are_refused_by_name(write, values, settings):
    encoding = fit_on(path := write(f"c,y\n{values[0]},p\n{values[1]},q\n"), **settings)
    with pytest.raises(InputError, match=r"Column 'c'.*keep_default_na=False"):
        encoding.encode(pd.read_csv(path))
    x = encoding.encode(pd.read_csv(path, dtype=str, keep_default_na=False))
    assert x.equal(encoding.encode(encoding.read(path))) and sorted(x.tolist()) == [[0, 1], [1, 0]]


def test_a_gap_beside_the_category_none_stays_a_gap(write):
    encoding = fit_on(write("c,y\nNone,p\nsome,q\n,q\n"))
    assert encoding.encode(pd.DataFrame({"c": ["None", None]})).tolist() == [[1, 0, 0], [0, 0, 1]]
    assert encoding.encode(encoding.read(write("c,y\n,p\n", "new.csv"))).tolist() == [[0, 0, 1]]


def test_none_is_a_gap_where_training_had_no_such_category(write):
    encoding = fit_on(write("c,y\nred,p\nblue,q\n,q\n"))
    path = write("c,y\nNone,p\n", "new.csv")
    for rows in (encoding.read(path), pd.read_csv(path)):
        assert encoding.encode(rows).tolist() == [[0, 0, 1]]


@pytest.mark.parametrize(
    ("text", "reader"),
    [
        ("a;b;y\n0,3;69.268;p\n1,33;44.567;q\n", {}),
        ("a;b;y\n0,3;69.268;p\n1,33;44.567;q\n", {"usecols": ["a", "b"], "converters": {"a": len}}),
        ("a;b;y\n0,3;69.000;p\n1,33;44.000;q\n", {}),
    ],
)
def test_thousands_that_pandas_took_for_decimals_are_refused_by_name(write, text, reader):
    encoding = fit_on(path := write(text))
    with pytest.raises(InputError, match=r"Column 'b'.*thousands"):
        encoding.encode(pd.read_csv(path, sep=";", **reader))
    for right in ({"dtype": str}, {"decimal": ",", "thousands": "."}):
        x = encoding.encode(pd.read_csv(path, sep=";", **right))
        assert x.equal(encoding.encode(encoding.read(path))) and x[0, 1] >= 69_000


def test_a_category_that_pyarrow_made_a_time_is_recognised_or_refused(write):
    encoding = fit_on(path := write("c,y\n14:00,p\n06:30,q\n"))
    assert encoding.encode(pd.read_csv(path, engine="pyarrow")).tolist() == [[0, 1], [1, 0]]
    encoding = fit_on(path := write("c,y\n2024-01-01T14:00,p\n2024-01-01T15:00,q\n"), categorical=["c"])
    with pytest.raises(InputError, match="Column 'c'"):
        encoding.encode(pd.read_csv(path, engine="pyarrow"))

"""Small files that would be huge in memory are read cheaply, or refused before they are."""

import csv
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from neuroevo.core.errors import InputError
from neuroevo.data.tables import files
from neuroevo.data.tables.options import ReadOptions
from neuroevo.data.tables.reading import read_chunks, read_table
from neuroevo.data.tables.structure import Notes


def chunks_of(path):
    return [cells.frame for cells in read_chunks(path, ReadOptions(), (), Notes())]


@pytest.fixture
def book():
    book = openpyxl.Workbook()
    for row in (["a", "b"], [1, 2], [3, 4]):
        book.active.append(row)
    return book


def test_formatted_empty_cells_are_not_columns_or_rows(book, tmp_path, monkeypatch):
    for cell in ("XFD1", "XFD2", "XFD3", "A50000"):
        book.active[cell].number_format = "0.00"
    book.save(path := tmp_path / "book.xlsx")
    monkeypatch.setattr(files, "MAX_CELLS", 6)
    assert read_table(path).to_dict("list") == {"a": [1, 3], "b": [2, 4]}


def test_a_value_in_a_far_corner_is_refused(book, tmp_path):
    book.active["XFD40000"] = 1
    book.save(path := tmp_path / "book.xlsx")
    with pytest.raises(InputError, match="25,000,000 cells"):
        read_table(path)


def test_a_workbook_that_unpacks_to_too_much_is_refused(book, tmp_path):
    book.save(path := tmp_path / "book.xlsx")
    with ZipFile(path, "a", ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings2.xml", b" " * 21_000_000)
    with pytest.raises(InputError, match="bytes when unpacked"):
        read_table(path)


@pytest.mark.parametrize("read", [read_table, chunks_of])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (("1," * 30_000 + "\n") * 3, "20,000 columns"),
        ("a,b\n" + "1" * 3_000_000, "2,000,000 characters in a line"),
        ("a,b\n1,2\n3," + "x" * 200_000, "line 3, or a cell of over"),
    ],
    ids=["columns", "line", "cell"],
)
def test_text_past_a_limit_is_refused(write, read, text, message):
    with pytest.raises(InputError, match=message):
        read(write(text))


def test_the_limit_on_a_cell_holds_after_another_reader_raised_that_of_csv(write, request):
    previous = csv.field_size_limit(10**9)
    request.addfinalizer(lambda: csv.field_size_limit(previous))
    with pytest.raises(InputError, match="line 3, or a cell of over 131,072"):
        read_table(write("a,b\n1,2\n3," + "x" * 200_000))


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(files.MAX_TEXT_BYTES + 1)
    with pytest.raises(InputError, match="over 100,000,000 bytes"):
        read_table(tmp_path / "big.csv")


def test_the_items_of_parquet_lists_count_as_cells(tmp_path, monkeypatch):
    pq.write_table(pa.table({"a": [[0] * 100] * 3}), path := tmp_path / "lists.parquet")
    monkeypatch.setattr(files, "MAX_CELLS", 299)
    with pytest.raises(InputError, match="299 cells"):
        read_table(path)


def test_a_text_that_parquet_stores_once_is_held_once_but_counts_in_each_row(tmp_path, monkeypatch):
    column = pa.DictionaryArray.from_arrays(np.zeros(1000, np.int32), ["x" * 10_000])
    pq.write_table(pa.table({"a": column}), path := tmp_path / "long.parquet", store_schema=False)
    (frame,) = chunks_of(path)
    assert len(frame) == 1000 and len(set(map(id, frame["a"]))) == 1
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 1_000_000)
    with pytest.raises(InputError, match="bytes when unpacked"):
        read_table(path)


def test_long_rows_make_short_chunks(tmp_path, monkeypatch):
    texts = [f"{row:01000}" for row in range(100)]
    pq.write_table(pa.table({"a": texts}), path := tmp_path / "wide.parquet", use_dictionary=False)
    monkeypatch.setattr(files, "CHUNK_SIZE", 10_000)
    chunks = chunks_of(path)
    assert max(map(len, chunks)) <= 10 and [text for chunk in chunks for text in chunk["a"]] == texts

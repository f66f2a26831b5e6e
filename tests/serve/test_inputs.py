"""Inputs from images and from tables, which are streamed in chunks."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from neuroevo.data.tables import files
from neuroevo.data.tables.encoding import TableEncoding
from neuroevo.serve import inputs as batches


def test_images_are_named_by_their_paths_and_a_broken_one_costs_no_earlier_result(
    save_run, predict, written, capsys
):
    save_run(shape=(1, 2, 2), plain_images=True)
    for name, grey in {"=b.png": 255, "a/é.PNG": 51, ".hidden/c.png": 0}.items():
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (5, 4), (grey,) * 3).save(Path("in", name))
    assert predict("in/=b.png") == 0
    assert written() == ["'=b.png,up,0,1.0"]
    assert predict("in") == 0
    Path("in/z.png").write_bytes(Path("in/=b.png").read_bytes()[:45])
    assert predict("in") == 2
    assert "z.png" in capsys.readouterr().err
    assert written() == ["'=b.png,up,0,1.0", "a/é.PNG,,1,0.2"]
    assert {path.name for path in Path().iterdir()} == {"run", "in", "out.csv"}


def test_images_are_refused_if_training_transformed_them(save_run, predict, capsys):
    save_run(shape=(1, 2, 2))
    Image.new("L", (2, 2)).save("a.png")
    assert predict("a.png") == 2
    assert "Pass a .npy file of shape [N, 1, 2, 2]" in capsys.readouterr().err


def test_columns_are_matched_by_name_and_formulas_stay_text(save_table_run, predict, written):
    save_table_run(classes=("=1+1", "-2"))
    Path("données (1), a=3.csv").write_text("note;B;a;id\nx;1;1,5;007\ny;1;-2;@SUM(A1)\nz;1;?;\n")
    assert predict("données (1), a=3.csv", output="new/é=1.csv") == 0
    assert written("new/é=1.csv") == ["007,'=1+1,0,1.5", "'@SUM(A1),-2,0,2.0", ",'=1+1,0,1.0"]


@pytest.fixture
def small_chunks(save_table_run, monkeypatch):
    """A chunk has a few hundred rows at most, and no longer file can be read whole."""
    monkeypatch.setattr(files, "CHUNK_SIZE", 2000)
    monkeypatch.setattr(files, "MAX_CELLS", 1500)
    monkeypatch.setattr(batches, "ENCODED_VALUES", 512)
    save_table_run(classes=())


def test_long_parquet_is_streamed_in_order(predict, small_chunks):
    pd.DataFrame({"a": np.arange(1100) / 128, "b": 1.0}).to_parquet("in.parquet")
    assert predict("in.parquet") == 0
    assert pd.read_csv("out.csv").iloc[:, :2].to_numpy().tolist() == [[row, row / 128] for row in range(1100)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_long_text_is_streamed_with_its_titles_footers_and_quoted_lines(predict, small_chunks, encoding):
    rows = [f'r{row};"one\r\ntwo\r\nthree";1;{row / 128:.7f}'.replace(".", ",") for row in range(1100)]
    lines = ["Export of May", "", "ID;note;b;a", *rows[:500], "ID;note;b;a", *rows[500:], "Total;;1100;7"]
    Path("in.csv").write_bytes("\r\n".join(lines).encode(encoding))
    assert predict("in.csv") == 0
    assert pd.read_csv("out.csv").iloc[:, :2].to_numpy().tolist() == [[f"r{k}", k / 128] for k in range(1100)]


def test_long_text_without_a_header_is_matched_by_position(predict, written, small_chunks, capsys):
    Path("in.csv").write_text("".join(f"{row},{row % 7},1\n" for row in range(1100)))
    assert predict("in.csv") == 2
    assert "task.header=false" in capsys.readouterr().err
    assert predict("in.csv", "task.header=false") == 0
    assert written() == [f"{row},{row % 7}.0,0," for row in range(1100)]


@pytest.mark.parametrize(
    ("header", "last", "cause"),
    [
        ("a\tb", "much\t1", "line 1102: 'much'"),
        ("a\tb", "1\t1\t1", "Line 1102 has 3 cells"),
        ("a\tb", '"1\t1', "unmatched quote"),
        ("a\tc", "1\t1", "lacks these columns: b"),
    ],
)
def test_a_fault_late_in_a_long_table_is_named_and_nothing_is_written(
    predict, small_chunks, header, last, cause, capsys
):
    Path("in.tsv").write_text("\n".join([header, *["1.250\t1"] * 1100, last]))
    assert predict("in.tsv") == 2
    assert cause in capsys.readouterr().err
    assert {path.name for path in Path().iterdir()} == {"run", "in.tsv"}


@pytest.mark.parametrize("rows", [3, 1100])
def test_the_last_row_settles_the_decimal_mark_of_a_table_of_any_length(predict, small_chunks, rows):
    Path("in.tsv").write_text("\n".join(["a\tb", *["1,250\t1"] * rows, "1,5\t1"]))
    assert predict("in.tsv") == 0
    assert pd.read_csv("out.csv")["prediction"].tolist() == [1.25] * rows + [1.5]


def test_long_parquet_keeps_an_evenly_spaced_index(predict, small_chunks):
    pd.DataFrame({"a": 1.0, "b": 1.0}, pd.RangeIndex(5, 2205, 2, name="id")).to_parquet("in.parquet")
    assert predict("in.parquet") == 0
    assert pd.read_csv("out.csv")["id"].tolist() == list(range(5, 2205, 2))


@pytest.mark.parametrize(
    ("body", "answers", "said"),
    [
        ("2,2\n,\n-2,-2\n,\n", {0: 2, 1: 1, 2: -2}, "Skipped below the table: line 5."),
        ("2,2\n\n-2,-2\n", {0: 2, 1: -2}, "Skipped as empty: line 3."),
        ("unknown,-\n2,2\n-2,-2\n", {0: 1, 1: 2, 2: -2}, "1 in a, 1 in b"),
        ("kg,-\n2,2\n-2,-2\n", {1: 2, 2: -2}, "Skipped a row of units: line 2."),
        ("2,2\na,b\n-2,-2\nTotal,0\n", {0: 2, 2: -2}, "Skipped a repeated header: line 3."),
    ],
)
def test_an_id_means_that_row_of_the_file_and_a_skipped_line_is_said(
    save_run, predict, body, answers, said, capsys
):
    save_run(classes=(), encoding=TableEncoding.fit(pd.DataFrame({"a": [0, 2.0], "b": [1, 3.0]})))
    Path("in.csv").write_text("a,b\n" + body)
    assert predict("in.csv") == 0
    assert pd.read_csv("out.csv", index_col="id")["prediction"].to_dict() == answers
    assert said in capsys.readouterr().err


def test_a_last_firm_named_total_gets_its_answer(save_table_run, predict, written):
    save_table_run(classes=())
    Path("in.csv").write_text("id,a,b\nShell,2,2\nBP,-2,-2\nTotal,1,1\n")
    assert predict("in.csv") == 0
    assert written() == ["Shell,2.0,0,", "BP,-2.0,0,", "Total,1.0,0,"]


def test_files_that_are_not_read_as_images_get_a_note(save_run, predict, capsys):
    save_run(shape=(1, 2, 2), plain_images=True)
    Path("in").mkdir()
    Path("in/b.heic").write_bytes(b"photo")
    assert predict("in") == 2
    Image.new("L", (2, 2)).save("in/a.png")
    assert predict("in") == 0
    assert capsys.readouterr().err.count("files, such as b.heic, whose format is not read") == 2


def test_a_table_model_refuses_images(save_table_run, predict, capsys):
    save_table_run()
    Image.new("L", (2, 2)).save("a.png")
    assert predict("a.png") == predict("run") == 2
    assert capsys.readouterr().err.count("This model reads tables") == 2

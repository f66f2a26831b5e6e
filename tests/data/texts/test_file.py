"""Texts in the columns of files and in Python objects. The expected texts are those that were written."""

import json

import numpy as np
import pandas as pd
import pytest

from neuroevo import InputError
from neuroevo.data.texts.file import TextFile
from neuroevo.data.texts.items import form_of, texts_of

TEXTS = [
    "#1 film of the year",
    " a space before, and one after ",
    'She said "no"; he left,\r\nand came back',
    '"Quoted" at the start',
    "NA",
    "Total: not worth it",
]
FRAME = pd.DataFrame(
    {"id": [f"r{n}" for n in range(6)], "review": TEXTS, "stars": range(6), "mood": ["good", "bad"] * 3}
)
WRITERS = {
    "a.csv": lambda path: FRAME.to_csv(path, index=False),
    "index.CSV": lambda path: FRAME.to_csv(path, sep=";", encoding="utf-8-sig"),
    "a.tsv": lambda path: FRAME.to_csv(path, sep="\t", index=False),
    "csv.txt": lambda path: FRAME.to_csv(path, index=False),
    "excel.txt": lambda path: FRAME.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "title.csv": lambda path: path.write_bytes(
        f"Reviews,,,\n\n{FRAME.to_csv(index=False)}\nSource: me".encode()
    ),
    "a.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "jsonl.txt": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "lines.json": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "records.json": lambda path: FRAME.to_json(path, orient="records", indent=1),
    "columns.json": lambda path: FRAME.to_json(path),
    "index.json": lambda path: FRAME.to_json(path, orient="index"),
    "split.json": lambda path: FRAME.to_json(path, orient="split"),
    "table.json": lambda path: FRAME.to_json(path, orient="table"),
    "lists.json": lambda path: path.write_text(json.dumps(FRAME.to_dict("list"))),
    "a.parquet": lambda path: FRAME.to_parquet(path),
}


def read(folder, name, content, *column, **settings):
    (folder / name).write_bytes(content.encode())
    return [row.text for row in TextFile(folder / name, *column, **settings)]


@pytest.mark.parametrize("name", WRITERS)
def test_the_column_of_texts_is_found_and_read_exactly(name, tmp_path):
    WRITERS[name](tmp_path / name)
    for column in (None, "Review"):
        assert [row[:2] for row in TextFile(tmp_path / name, column)] == list(
            zip(FRAME.id, TEXTS, strict=True)
        )
    rows = list(TextFile(tmp_path / name, ["mood", "review"], group="stars"))
    assert rows[2][1:] == (["good", TEXTS[2]], "2")


def test_a_workbook_is_read_and_rows_without_a_text_keep_the_numbering(tmp_path):
    pd.DataFrame({"n": [1, 2, 3], "body": ["one text", None, "a third"]}).to_excel(
        path := tmp_path / "a.xlsx"
    )
    file = TextFile(path)
    assert [row[:2] for row in file] == [(0, "one text"), (2, "a third")] and file.left_out == 1


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "Well, fine\nNo, bad\nYes, good\n", ["Well, fine", "No, bad", "Yes, good"]),
        ("a.txt", '"Open quote\nnext\n', ['"Open quote', "next"]),
        ("a.txt", 'text\n"One, two"\nthree\n', ["One, two", "three"]),
        ("a.csv", "It is good.\nIt is bad, sadly.\n", ["It is good.", "It is bad, sadly."]),
        ("a.csv", 'body\n"One, two.\nMore."\nIt is bad.\n', ["One, two.\nMore.", "It is bad."]),
        ("a.csv", "text\nOne, two\nthree\nfour, five, six\n", ["One, two", "three", "four, five, six"]),
        ("a.csv", '1,"Good, very.",pos\n2,Bad one.,neg\n', ["Good, very.", "Bad one."]),
        ("a.txt", "ham\tSee you\nspam\tWin now\nham\tOk then\n", ["See you", "Win now", "Ok then"]),
        ("a.tsv", 'sentence\tlabel\n"Open it\t1\n"So" good\t0\n', ['"Open it', '"So" good']),
        ("a.csv", 'id, text\n1, "One, two"\n2, a b\n3, c d\n', ["One, two", "a b", "c d"]),
        ("a.csv", ",text\n0,Good film.\n1,Bad one.\n", ["Good film.", "Bad one."]),
        ("a.csv", "How did you like it?,stars\nVery good.,5\nNot much.,2\n", ["Very good.", "Not much."]),
        ("a.csv", "body,n\nVery good.,5\nbody,n\nNot much.,2\n", ["Very good.", "Not much."]),
        (
            "a.csv",
            "#1 so far.,1\n#2 at best.,0\nTotal: a mess.,0\n",
            ["#1 so far.", "#2 at best.", "Total: a mess."],
        ),
        ("a.csv", 'id, text\n1,"One, two"\n2, a b\n3, c d\n', ["One, two", "a b", "c d"]),
        ("a.json", '["one", "two"]', ["one", "two"]),
        ("a.jsonl", '{"id": 1, "a": {"b": "in here"}}\n{"id": 2}\n', ["in here"]),
        ("a.jsonl", '{"text": "a b", "text_pair": "c d"}', [["a b", "c d"]]),
    ],
)
def test_lines_are_told_from_tables(name, content, expected, tmp_path):
    assert read(tmp_path, name, content) == expected


def test_doubt_is_refused_with_the_setting_that_settles_it(tmp_path):
    two = "premise,hypothesis\nA man sleeps,He is awake\n"
    with pytest.raises(InputError, match=r"task\.column to one of premise, hypothesis"):
        read(tmp_path, "a.csv", two)
    assert read(tmp_path, "a.csv", two, usual=["hypothesis"]) == ["He is awake"]
    assert read(tmp_path, "a.csv", two, separator="none") == two.splitlines()
    for name, content, settings, message in [
        ("a.csv", two, {"column": "body"}, "body is not a column"),
        ("a.csv", "Great movie\nBad one\n", {}, r"task\.header"),
        ("a.csv", "id,text\n1,One, two\n2,a b\n3,c d\n", {}, "Line 2 .* 3 cell"),
        ("a.csv", 'id,text\n1,"One two\n2,a b\n', {}, "unmatched quote near line 2"),
        ("a.csv", "id,text\n1,One, two\n2,a, b\n", {}, "Line 2 .* 3 cell"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', {}, "Line 2 .* not valid JSON"),
        ("a.csv", two, {"sheet": "one"}, "sheet does not apply"),
        ("a.txt", "A line.\n", {"column": "text"}, "read as lines"),
        ("a.txt", "A line.\n", {"usual": ["premise", "hypothesis"]}, "fitted on pairs"),
    ]:
        with pytest.raises(InputError, match=message):
            read(tmp_path, name, content, **settings)


FIRST, SECOND = ([f"the {word} text {n}" for n in range(30)] for word in ("first", "second"))
PAIRS, LABELS = [list(pair) for pair in zip(FIRST, SECOND, strict=True)], ["bad", "Good"] * 15
ZERO_SHOT = [[text, "This is about sport."] for text in FIRST]


@pytest.mark.parametrize(
    ("items", "texts", "labels"),
    [
        (list(map(tuple, PAIRS)), PAIRS, None),
        (np.array(PAIRS), PAIRS, None),
        (ZERO_SHOT, ZERO_SHOT, None),
        (list(zip(FIRST, LABELS, strict=True)), FIRST, LABELS),
        (list(zip(FIRST, range(30), strict=True)), FIRST, list(range(30))),
        (list(zip(PAIRS, LABELS, strict=True)), PAIRS, LABELS),
        (list(zip(FIRST, SECOND, LABELS, strict=True)), PAIRS, LABELS),
        ([{"text": a, "text_pair": b, "label": 1} for a, b in PAIRS], PAIRS, [1] * 30),
        ([{"premise": a, "hypothesis": b} for a, b in PAIRS], PAIRS, None),
        ([{"idx": 3, "sentence": a, "label": "very good"} for a in FIRST], FIRST, ["very good"] * 30),
    ],
)
def test_a_pair_is_told_from_a_text_with_a_label(items, texts, labels):
    parts = form_of(items, ["bad", "good"]).parts
    assert [parts(item) for item in items] == list(zip(texts, labels or [None] * 30, strict=True))


def test_second_parts_that_could_be_either_are_noted_or_refused():
    items = list(zip(FIRST, ["neg", "pos"] * 15, strict=True))
    form = form_of(items, ["LABEL_0", "LABEL_1"])
    assert form.parts(items[0]) == items[0] and "read as a label" in form.notes[0]
    with pytest.raises(InputError, match="the text must come first"):
        form_of(list(zip(LABELS, FIRST, strict=True)), ["bad", "good"])
    with pytest.raises(InputError, match="labels or the second texts"):
        form_of(list(zip(FIRST, ["food", "staff", "price"] * 10, strict=True)), ["bad", "good"])


def test_encode_takes_frames_series_and_dicts():
    frame = pd.DataFrame({"b": SECOND, "a": FIRST, "n": range(30)}, index=range(30, 0, -1))
    assert texts_of(frame, ["a", "b"]) == texts_of(frame[["a", "b"]]) == PAIRS
    assert texts_of({"text": FIRST, "text_pair": SECOND}) == PAIRS
    assert texts_of(frame.a) == texts_of(np.array(FIRST)) == texts_of(frame[["n", "a"]]) == FIRST
    assert texts_of({"text": "a", "text_pair": "b"}) == [["a", "b"]] and texts_of(("a", "b")) == ["a", "b"]
    with pytest.raises(InputError, match="Which of b, a holds the texts"):
        texts_of(frame)

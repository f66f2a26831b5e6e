"""Stray quotes in tables and in files of texts. The expected cells are those that were written."""

import pandas as pd
import pytest

from neuroevo import InputError
from neuroevo.data.tables.reading import read_table
from neuroevo.data.texts.file import TextFile

TEXTS = [f"a {'very ' * (row % 5)}plain text with the number {row}" for row in range(500)]
LAYOUTS = {"last": ("id", "review"), "first": ("review", "id"), "inner": ("id", "review", "stars", "note")}
READERS = {
    "texts": lambda path: [row.text for row in TextFile(path, "review")],
    "table": lambda path: read_table(path)["review"].tolist(),
}


def with_stray_quotes(first, last):
    texts = TEXTS.copy()
    texts[first] = '"' + texts[first]
    texts[last] += '"'
    return texts


def frame_of(texts, columns):
    return pd.DataFrame({"id": range(len(texts)), "review": texts, "stars": 3, "note": ""})[list(columns)]


def unquoted(texts, columns, separator):
    rows = [columns, *frame_of(texts, columns).astype(str).to_numpy()]
    return "\n".join(map(separator.join, rows))


@pytest.mark.parametrize("span", [(103, 309), (450, 451), (0, 499)])
@pytest.mark.parametrize("columns", LAYOUTS.values(), ids=LAYOUTS)
def test_the_quotes_of_an_unquoted_tsv_belong_to_its_texts(write, columns, span):
    texts = with_stray_quotes(*span)
    assert READERS["texts"](write(unquoted(texts, columns, "\t"), "a.tsv")) == texts


@pytest.mark.parametrize(("first", "last"), [(103, 309), (450, 451), (0, 499)])
@pytest.mark.parametrize("columns", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(("reader", "separator"), [("texts", ","), ("table", ";"), ("table", "\t")])
def test_quotes_that_swallow_rows_are_named(write, reader, separator, columns, first, last):
    path = write(unquoted(with_stray_quotes(first, last), columns, separator))
    with pytest.raises(InputError, match=f"quote on line {first + 2} .* ends on line {last + 2}"):
        READERS[reader](path)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(("columns", "separator"), [(["review"], ","), (["id", "review"], ", ")])
def test_many_swallowed_rows_are_named_in_one_column_or_after_spaces(write, reader, columns, separator):
    path = write(unquoted(with_stray_quotes(103, 309), columns, separator).replace("\n", "\r\n"))
    with pytest.raises(InputError, match="quote on line 105"):
        READERS[reader](path)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("columns", [*LAYOUTS.values(), ["review"]], ids=[*LAYOUTS, "alone"])
@pytest.mark.parametrize(
    "real",
    [
        ["Hello,\nthanks"],
        ["Hello\nThanks, Bob"],
        ["if late:\n\treturn"],
        ["I paid\n1,000 dollars", "two\nlines"],
        ["\n\n".join(TEXTS[:30])],
        ["\n".join(TEXTS[:30])] * 20,
    ],
    ids=["greeting", "signature", "code", "like rows", "paragraphs", "documents"],
)
def test_real_texts_of_several_lines_are_read(write, reader, separator, columns, real):
    texts = [*TEXTS[:20], *real, *TEXTS[20:40]]
    path = write(frame_of(texts, columns).to_csv(sep=separator, index=False))
    if reader == "table":  # it joins the words of a category with single spaces
        texts = [" ".join(text.split()) for text in texts]
    assert READERS[reader](path) == texts

"""A file in which each line is one text."""

import pytest

from neuroevo import InputError
from neuroevo.data.texts.lines import lines_of


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_line_is_an_input_however_the_file_was_saved(tmp_path, encoding):
    path = tmp_path / "a.txt"
    path.write_bytes("NA\r\n\r\n \n=é\u2028 x \nlast".encode(encoding))
    assert list(lines_of(path)) == [(1, "NA"), (4, "=é\u2028 x "), (5, "last")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("é".encode("cp1252"), "task.encoding"),
        (b"some\0text", "NUL characters"),
        (b"\n", "no text"),
        (b"a" * 1_000_001, "1,000,000 characters"),
    ],
    ids=["encoding", "binary", "blank", "long"],
)
def test_a_file_that_is_not_lines_of_text_is_refused(tmp_path, content, message):
    path = tmp_path / "a.txt"
    path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        list(lines_of(path))

import os

import pytest

from neuroevo.core.files import replacing, write_whole


def test_of_two_writers_the_later_wins_whole(tmp_path):
    with replacing(path := tmp_path / "answers.csv") as slow, slow.open("w") as file:
        file.write("slow " * 10_000)
        write_whole(path, b"quick")
        assert path.read_text() == "quick"
        file.write("end")
    assert path.read_text() == "slow " * 10_000 + "end" and list(tmp_path.iterdir()) == [path]


def test_a_failure_leaves_the_file_as_it_was(tmp_path):
    write_whole(path := tmp_path / ("n" * 250), b"old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as partial:
        partial.write_bytes(b"half")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_a_new_file_has_the_usual_permissions(tmp_path):
    write_whole(tmp_path / "ours", b"")
    (tmp_path / "plain").touch()
    assert (tmp_path / "ours").stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and links")
@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_replacing_changes_nothing_but_the_content(tmp_path, link):
    (path := tmp_path / "private.csv").write_bytes(b"old")
    path.chmod(0o640)
    os.utime(path, (0, 0))
    if os.geteuid() == 0:
        os.chown(path, 12, 34)
    other = tmp_path / "other.csv" if link else path
    if link:
        link(path, other)
    before = path.stat()
    with replacing(other) as partial:
        assert not partial.stat().st_mode & 0o007  # private while it is written, too
        partial.write_bytes(b"new")
    after = path.stat()
    assert path.read_bytes() == other.read_bytes() == b"new" and after.st_mtime > 0
    for field in ("st_mode", "st_uid", "st_gid", "st_nlink"):
        assert getattr(after, field) == getattr(before, field)

from pathlib import Path

import pytest


@pytest.fixture
def write(tmp_path):
    """Saves text as a table file, and gives its path."""

    def write(text, name="table.csv", encoding="utf-8"):
        path = tmp_path / name
        path.write_bytes(text.encode(encoding))
        return path

    return write


@pytest.fixture
def real_tables():
    folder = Path(__file__).parents[4] / "shared/data/tables"
    if not folder.is_dir():
        pytest.skip("the real tables are not beside the checkout")
    return folder

import runpy
from dataclasses import dataclass
from pathlib import Path

import pytest

GENERATOR = runpy.run_path(str(Path(__file__).parents[2] / "docs/generate_settings.py"))


@dataclass
class Example:
    beside: int = 1  # a comment beside it
    # A comment
    # above it.
    above: int = 2
    bare: int = 3


def test_the_page_is_current():
    assert GENERATOR["PAGE"].read_text(encoding="utf-8") == GENERATOR["page"](), "Run `make docs`."


def test_a_field_is_described_by_its_own_comment_and_must_have_one():
    description = GENERATOR["description"]
    assert description(Example, "beside") == "A comment beside it."
    assert description(Example, "above") == "A comment above it."
    with pytest.raises(ValueError, match=r"Example\.bare needs a comment"):
        description(Example, "bare")

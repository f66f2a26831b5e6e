"""Users' text stays text in a CSV file."""

import re

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def as_text(cell: object) -> object:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    runs = (
        isinstance(cell, str)
        and cell.lstrip(" ").startswith(tuple("=+-@\t\r"))
        and not _NUMBER.fullmatch(cell)
    )
    return f"'{cell}" if runs else cell

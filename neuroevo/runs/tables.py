"""The CSV files of a run."""

import re

import numpy as np
import pandas as pd

NOT_ANSWERS = ("id", "weight", "stage", "margin", "macs", "fold")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def as_text(cell: object) -> object:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    runs = (
        isinstance(cell, str)
        and cell.lstrip(" ").startswith(tuple("=+-@\t\r"))
        and not _NUMBER.fullmatch(cell)
    )
    return f"'{cell}" if runs else cell


def outcomes_csv(outcomes: pd.DataFrame, classes: tuple[str, ...]) -> bytes:
    """Classes by name, and an empty cell for no answer."""
    table = outcomes.drop(columns="cluster").assign(id=outcomes["id"].map(as_text))
    if classes:
        names = np.array([*map(as_text, classes), ""], dtype=object)
        table = table.assign(**{name: names[table[name]] for name in table if name not in NOT_ANSWERS})
    return table.to_csv(index=False).encode()

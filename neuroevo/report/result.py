"""Everything that a finished run has to show."""

from typing import Any, NamedTuple

import pandas as pd

from neuroevo.cascade.module import Cascade
from neuroevo.data.splits import Splits


class Result(NamedTuple):
    cascade: Cascade
    report: dict[str, Any]
    history: list[dict[str, Any]]
    outcomes: pd.DataFrame  # a row for each test sample
    splits: Splits
    keeps_rows: bool  # whether its files may hold inputs
    rivals: dict[str, Cascade] | None = None  # those that were certified, by name

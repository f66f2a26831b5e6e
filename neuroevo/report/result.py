"""Everything that a finished run has to show."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from neuroevo.cascade.module import Cascade
from neuroevo.control.policy import Policy
from neuroevo.data.splits import Splits


class Result(NamedTuple):
    cascade: Cascade
    report: dict[str, Any]
    history: list[dict[str, Any]]
    outcomes: pd.DataFrame  # a row for each test sample
    splits: Splits
    keeps_rows: bool  # whether its files may hold inputs
    rivals: dict[str, Cascade] | None = None  # those that were certified, by name


class ControlResult(NamedTuple):
    policy: Policy
    report: dict[str, Any]
    history: list[dict[str, Any]]
    episodes: dict[str, list[float]]  # the test episodes' seeds, returns and steps
    sample: np.ndarray  # of scaled inputs

"""The result of a finished run, from which all its files are written."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from neuroevo.cascade.module import Cascade
from neuroevo.control.policy import Policy
from neuroevo.data.splits import Splits
from neuroevo.runtimes.latency import LatencyTable


class Result(NamedTuple):
    """A finished run on rows: the cascade, its report, and the data that the page draws."""

    cascade: Cascade
    report: dict[str, Any]
    history: list[dict[str, Any]]
    outcomes: pd.DataFrame  # what happened to each test row; see `outcomes_on_test`
    splits: Splits
    keeps_rows: bool  # whether the run's files may contain the user's inputs
    rivals: dict[str, Cascade] | None = None  # the certified rivals, by name
    latency: LatencyTable | None = None  # the times from which the stages were chosen


class ControlResult(NamedTuple):
    """A finished run of `task=gym`: the policy, its report, and the data that the page draws."""

    policy: Policy
    report: dict[str, Any]
    history: list[dict[str, Any]]
    episodes: dict[str, list[float]]  # the test episodes' seeds, returns and steps
    sample: np.ndarray  # [N, inputs]: scaled observations, for drawing the network

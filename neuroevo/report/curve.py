"""Saving against added error on the test rows, over the thresholds that calibration walked.

It is for display. A point picked from it has no guarantee.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from neuroevo.cascade.assemble import ScoredRows, answers_of
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.routing import Answers, mean_macs, route

POINTS = 60


def curve(cascade: Cascade, settings: np.ndarray, test: ScoredRows) -> list[dict[str, Any]]:
    """From strict to loose, with the certified setting among the points."""
    answers, inside = answers_of(cascade, test), cascade.guard(test.rows.x).cpu().numpy()
    chosen = int((settings == [stage.threshold for stage in cascade.stages]).all(axis=1).argmax())
    shown = np.union1d(np.linspace(0, len(settings) - 1, POINTS).round().astype(int), [chosen]).tolist()
    return [point(cascade, answers, inside, settings[index]) | {"chosen": index == chosen} for index in shown]


def point(cascade: Cascade, answers: Answers, inside: np.ndarray, thresholds: ArrayLike) -> dict[str, float]:
    """What `cascade` would do with these thresholds, on rows of which some are `inside` its guard."""
    harmed, rescued = answers.changes(thresholds)
    macs = mean_macs(route(answers.margin, thresholds), cascade.macs_by_stage, inside)
    return {
        "added_error": int(harmed.sum() - rescued.sum()) / len(inside),
        "mac_ratio": cascade.fallback_macs / macs,
        "deferred_share": answers.deferred_share(thresholds),
    }

"""Saving against added error on the test rows, over the thresholds that calibration walked.

It is for display. A point picked from it has no guarantee.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from neuroevo.cascade.assemble import Assembly, Components, ScoredRows, answers_of
from neuroevo.cascade.certify import Answers
from neuroevo.cascade.module import Cascade

POINTS = 60


def curve(assembly: Assembly, parts: Components, test: ScoredRows) -> list[dict[str, Any]]:
    """From strict to loose, with the certified setting among the points."""
    cascade, settings = assembly.cascade, assembly.settings
    assert settings is not None
    answers, trusted = answers_of(parts, assembly.plans, test), cascade.guard(test.rows.x).cpu().numpy()
    chosen = int((settings == [stage.threshold for stage in cascade.evolved]).all(axis=1).argmax())
    shown = np.union1d(np.linspace(0, len(settings) - 1, POINTS).round().astype(int), [chosen]).tolist()
    return [
        point(cascade, answers, trusted, settings[index]) | {"chosen": index == chosen} for index in shown
    ]


def point(cascade: Cascade, answers: Answers, trusted: np.ndarray, thresholds: ArrayLike) -> dict[str, float]:
    """What `cascade` would do with these thresholds. Rows that are not `trusted` skip its stages."""
    thresholds = np.asarray(thresholds)
    harmed, rescued = answers.changes(thresholds)
    deferred = np.logical_and.accumulate(answers.margin < thresholds[:, None])
    reach = (np.vstack([trusted, deferred[:-1]]) & trusted).mean(axis=1)
    macs = reach @ [stage.macs for stage in cascade.evolved] + deferred[-1].mean() * cascade.fallback_macs
    return {
        "added_error": int(harmed.sum() - rescued.sum()) / len(trusted),
        "mac_ratio": float(cascade.fallback_macs / macs),
        "deferred_share": float(deferred[-1].mean()),
    }

"""Saving against added error on the test rows, over the thresholds that calibration walked.

It is for display. A point picked from it has no guarantee.
"""

from typing import Any

import numpy as np

from neuroevo.cascade.assemble import Assembly, Marked, Parts, answers_of

POINTS = 60


def curve(assembly: Assembly, parts: Parts, test: Marked) -> list[dict[str, Any]]:
    """From strict to loose, with the certified setting among the points."""
    cascade, settings = assembly.cascade, assembly.settings
    assert settings is not None
    answers, trusted = answers_of(parts, assembly.plans, test), cascade.guard(test.rows.x).cpu().numpy()
    stage_macs, thresholds = [s.macs for s in cascade.evolved], [s.threshold for s in cascade.evolved]
    chosen = int((settings == thresholds).all(axis=1).argmax())

    points = []
    for index in np.union1d(np.linspace(0, len(settings) - 1, POINTS).round().astype(int), [chosen]):
        harmed, rescued = answers.changes(settings[index])
        deferred = np.logical_and.accumulate(answers.margin < settings[index][:, None])
        # Rows that the guard refuses go straight to the fallback.
        reach = (np.vstack([trusted, deferred[:-1]]) & trusted).mean(axis=1)
        macs = reach @ stage_macs + deferred[-1].mean() * cascade.fallback_macs
        points.append(
            {
                "added_error": int(harmed.sum() - rescued.sum()) / len(trusted),
                "mac_ratio": float(cascade.fallback_macs / macs),
                "deferred_share": float(deferred[-1].mean()),
                "chosen": bool(index == chosen),
            }
        )
    return points

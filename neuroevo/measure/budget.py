"""Whether the certified budget still holds on new labelled rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from neuroevo.cascade.risk import net_test


def added_error_bounds(harms: int, rescues: int, n: int, delta: float) -> list[float]:
    """A lower and an upper bound, each one-sided at level `delta`, by inverting the net test."""

    def upper(gains: int, losses: int) -> float:
        low, high = (gains - losses) / n, 1.0
        for _ in range(40):
            middle = (low + high) / 2
            with np.errstate(invalid="ignore", divide="ignore"):
                low, high = (low, middle) if net_test(gains, losses, n, middle, delta) else (middle, high)
        return high

    return [-upper(rescues, harms), upper(harms, rescues)]


def check_budget(
    right: np.ndarray,
    fallback_right: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
    guarantee: Mapping[str, Any],
    cluster: np.ndarray | None = None,
) -> dict[str, Any]:
    """The verdict is "holds" or "broken" only where these rows show it, and otherwise "undecided".

    Copies, which share a `cluster`, are one piece of evidence: the bounds cover both ways of counting them.
    """
    harmed, rescued, delta = fallback_right & ~right, right & ~fallback_right, 1 - guarantee["confidence"]
    harms, rescues, n, budget = (
        int(harmed.sum()),
        int(rescued.sum()),
        len(right),
        guarantee["max_added_error"],
    )
    once = np.arange(n) if cluster is None else np.unique(cluster, return_index=True)[1]
    bounds = [
        *added_error_bounds(harms, rescues, n, delta),
        *added_error_bounds(int(harmed[once].sum()), int(rescued[once].sum()), len(once), delta),
    ]
    low, high = min(bounds), max(bounds)

    rare, losing = guarantee["rare_classes"], []
    for name in rare:
        lost = harmed[once][labels[once] == classes.index(name)]
        if lost.any() and special.bdtrc(
            lost.sum() - 1, len(lost), guarantee["max_class_loss"]
        ) <= delta / len(rare):
            losing.append(name)
    return {
        "verdict": "broken" if low > budget or losing else "holds" if high <= budget else "undecided",
        "max_added_error": budget,
        "confidence": guarantee["confidence"],
        "added_error": (harms - rescues) / n,
        "added_error_bounds": [low, high],
        "harms": harms,
        "rescues": rescues,
        "rare_classes_over_budget": losing,
    }

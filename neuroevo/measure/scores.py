"""Scoring predictions, with confidence intervals, and checking a budget on new labelled rows.

Rows with the same number in `cluster` are related, as duplicates are, and so give less evidence.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from neuroevo.cascade.risk import net_test

Z = 1.959964  # the normal quantile for a two-sided 95% interval
RESAMPLES = 1000  # for the bootstrap


def wilson(hits: float, n: float) -> list[float]:
    """Return the 95% Wilson score interval for the share `hits / n`."""
    centre, reach = hits + Z * Z / 2, Z * math.sqrt(hits * (n - hits) / n + Z * Z / 4)
    return [max(0.0, (centre - reach) / (n + Z * Z)), min(1.0, (centre + reach) / (n + Z * Z))]


def share_interval(hit: np.ndarray, cluster: np.ndarray | None) -> list[float]:
    """Return a 95% interval for the share of true values in the `[N]` mask `hit`.

    It is that of as many independent rows as would estimate the share equally well.
    """
    share = float(hit.mean())
    n_effective = float(len(hit))
    if cluster is not None:
        cluster = np.unique(cluster, return_inverse=True)[1]
        fewest = len(hit) ** 2 / np.square(np.bincount(cluster)).sum()  # if a cluster's rows are all alike
        variance = np.square(np.bincount(cluster, hit - share)).sum() / len(hit) ** 2
        n_effective = float(np.clip(share * (1 - share) / variance if variance else 0, fewest, len(hit)))
    return wilson(share * n_effective, n_effective)


def class_scores(
    predicted: np.ndarray,
    target: np.ndarray,
    classes: tuple[str, ...],
    positive: str | None = None,
    cluster: np.ndarray | None = None,
) -> dict[str, Any]:
    """Score `[N]` predicted class indices. A prediction of -1 is deferred: not correct, nor wrong.

    With two classes, the result also has `rates` for the `positive` class, which is the second by default.
    """
    n = len(target)
    right, answered = predicted == target, predicted >= 0
    correct, deferred = int(right.sum()), int((~answered).sum())
    wrong = n - correct - deferred
    scores = {
        "error": wrong / n,
        "error_interval": share_interval(answered & ~right, cluster),
        "correct": correct,
        "wrong": wrong,
        "deferred": deferred,
        "accuracy": 1 - wrong / n,
        "completeness": 1 - deferred / n,
        "recall": {name: _share(predicted == label, target == label) for label, name in enumerate(classes)},
    }
    if len(classes) != 2:
        return scores
    label = classes.index(positive) if positive else 1
    rates = {
        "positive": classes[label],
        "tpr": _share(right, answered & (target == label)),
        "tnr": _share(right, answered & (target != label)),
        "ppv": _share(right, predicted == label),
        "npv": _share(right, predicted == 1 - label),
    }
    return {**scores, "rates": rates}


def value_scores(
    predicted: np.ndarray, target: np.ndarray, ordered: bool, cluster: np.ndarray | None = None
) -> dict[str, Any]:
    """Return the RMSE and the MAE of a regression, over the rows whose prediction is finite.

    The interval comes from a bootstrap over clusters or, if the rows are `ordered` in time, over blocks of
    neighbouring rows.
    """
    errors = (predicted.astype(np.float64) - target)[np.isfinite(predicted)]
    scores = {"deferred": len(target) - len(errors), "error": None, "error_interval": None, "mae": None}
    if not len(errors):
        return scores
    block = np.arange(len(errors))
    if cluster is not None:
        block = np.unique(cluster[np.isfinite(predicted)], return_inverse=True)[1]
    n_clusters = block.max() + 1
    n_blocks = min(math.ceil(n_clusters ** (2 / 3 if ordered else 1)), 2000)
    block = block * n_blocks // n_clusters
    draws = np.random.default_rng(0).integers(n_blocks, size=(RESAMPLES, n_blocks))
    resampled = np.sqrt(np.bincount(block, errors**2)[draws].sum(1) / np.bincount(block)[draws].sum(1))
    return scores | {
        "error": float(np.sqrt(np.mean(errors**2))),
        "error_interval": np.quantile(resampled, [0.025, 0.975]).tolist(),
        "mae": float(np.abs(errors).mean()),
    }


def _share(hit: np.ndarray, among: np.ndarray) -> float | None:
    return float(hit[among].mean()) if among.any() else None


def added_error_bounds(harms: int, rescues: int, n: int, delta: float) -> list[float]:
    """Return a lower and an upper bound on the added error, each one-sided at level `delta`.

    Of `n` rows, `harms` are those that only the fallback gets right, and `rescues` those that only the
    cascade gets right. Each bound is found by bisection on `net_test`.
    """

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
    """Return confidence bounds on the added error, and a verdict on whether the guarantee holds.

    `right` and `fallback_right` are `[N]` masks of correct answers. The bounds must hold both when all rows
    count and when each cluster counts once.
    """
    harmed, rescued = fallback_right & ~right, right & ~fallback_right
    delta = 1 - guarantee["confidence"]
    harms, rescues, n = int(harmed.sum()), int(rescued.sum()), len(right)
    budget = guarantee["max_added_error"]
    once = np.arange(n) if cluster is None else np.unique(cluster, return_index=True)[1]
    bounds = added_error_bounds(harms, rescues, n, delta)
    bounds += added_error_bounds(int(harmed[once].sum()), int(rescued[once].sum()), len(once), delta)
    low, high = min(bounds), max(bounds)

    losing = []
    # Under a budget of disagreement, the rare classes are among the fallback's answers, not the labels.
    if not guarantee.get("max_disagreement"):
        losing = classes_over_budget(harmed[once], labels[once], classes, guarantee)
    return {
        "verdict": judged(low, high, budget, losing),
        "max_added_error": budget,
        "confidence": guarantee["confidence"],
        "added_error": (harms - rescues) / n,
        "added_error_bounds": [low, high],
        "harms": harms,
        "rescues": rescues,
        "rare_classes_over_budget": losing,
    }


def judged(low: float, high: float, budget: float, losing: Sequence[str]) -> str:
    """Return "holds", "broken" or "undecided", from a figure's bounds and the rare classes over budget."""
    return "broken" if low > budget or losing else "holds" if high <= budget else "undecided"


def verdict_lines(found: Mapping[str, Any], key: str, subject: str, fix: str, class_harm: str) -> list[str]:
    """Put the verdict of `check_budget` or `check_disagreement` into sentences.

    Args:
        found: The result of the check.
        key: The figure that it bounds: "added_error" or "disagreement".
        subject: The words that name the budget.
        fix: What the user can do if the budget is broken.
        class_harm: What has happened to a rare class that is over its budget.
    """
    endings = {
        "holds": "holds on these rows.",
        "broken": f"is broken on these rows. {fix}",
        "undecided": "lies between those bounds: more rows are needed to tell.",
    }
    losing = found["rare_classes_over_budget"]
    lines = [f"The guarantee is broken for the rare class {name!r}: {class_harm}." for name in losing]
    if losing and found[f"{key}_bounds"][0] <= found[f"max_{key}"]:
        return lines  # only the rare classes broke the guarantee
    return [f"{subject} {endings[found['verdict']]}", *lines]


def classes_over_budget(
    harmed: np.ndarray, labels: np.ndarray, classes: Sequence[str], guarantee: Mapping[str, Any]
) -> list[str]:
    """Return the rare classes that are `harmed` significantly more often than is allowed."""
    rare = guarantee["rare_classes"]
    losing = []
    for name in rare:
        lost = harmed[labels == classes.index(name)]
        chance = special.bdtrc(lost.sum() - 1, len(lost), guarantee["max_class_loss"])
        if lost.any() and chance <= (1 - guarantee["confidence"]) / len(rare):
            losing.append(name)
    return losing

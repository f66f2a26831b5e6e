"""Scores of predictions, with intervals, and whether the certified budget holds on new labelled rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from neuroevo.cascade.risk import net_test

Z = 1.959964
RESAMPLES = 1000


def wilson(hits: float, n: float) -> list[float]:
    centre, reach = hits + Z * Z / 2, Z * math.sqrt(hits * (n - hits) / n + Z * Z / 4)
    return [max(0.0, (centre - reach) / (n + Z * Z)), min(1.0, (centre + reach) / (n + Z * Z))]


def effective_rows(hit: np.ndarray, cluster: np.ndarray | None) -> float:
    """How many independent rows would estimate the share of hits as well as these clusters of rows do."""
    if cluster is None:
        return len(hit)
    cluster, share = np.unique(cluster, return_inverse=True)[1], hit.mean()
    fewest = len(hit) ** 2 / np.square(np.bincount(cluster)).sum()  # if a cluster's rows are all alike
    variance = np.square(np.bincount(cluster, hit - share)).sum() / len(hit) ** 2
    return float(np.clip(share * (1 - share) / variance if variance else 0, fewest, len(hit)))


def class_scores(
    predicted: np.ndarray,
    target: np.ndarray,
    classes: tuple[str, ...],
    positive: str | None = None,
    cluster: np.ndarray | None = None,
) -> dict[str, Any]:
    """A row with label -1 is deferred: neither correct nor wrong."""
    n, correct, deferred = len(target), int((predicted == target).sum()), int((predicted < 0).sum())
    wrong = n - correct - deferred
    evidence = effective_rows((predicted != target) & (predicted >= 0), cluster)
    scores = {
        "error": wrong / n,
        "error_interval": wilson(wrong / n * evidence, evidence),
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
    right, answered = predicted == target, predicted >= 0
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
    """Over the rows answered. The interval resamples clusters or, in a series, runs of neighbouring rows."""
    errors = (predicted.astype(np.float64) - target)[np.isfinite(predicted)]
    scores = {"deferred": len(target) - len(errors), "error": None, "error_interval": None, "mae": None}
    if not len(errors):
        return scores
    block = np.arange(len(errors))
    if cluster is not None:
        block = np.unique(cluster[np.isfinite(predicted)], return_inverse=True)[1]
    n_blocks = min(math.ceil((n_clusters := block.max() + 1) ** (2 / 3 if ordered else 1)), 2000)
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
    """The bounds cover both ways to count copies, which share a `cluster`: as they come, and once."""
    harmed, rescued, delta = fallback_right & ~right, right & ~fallback_right, 1 - guarantee["confidence"]
    harms, rescues, n = int(harmed.sum()), int(rescued.sum()), len(right)
    budget = guarantee["max_added_error"]
    once = np.arange(n) if cluster is None else np.unique(cluster, return_index=True)[1]
    bounds = [
        *added_error_bounds(harms, rescues, n, delta),
        *added_error_bounds(int(harmed[once].sum()), int(rescued[once].sum()), len(once), delta),
    ]
    low, high = min(bounds), max(bounds)

    losing = []
    if not guarantee.get(
        "max_disagreement"
    ):  # otherwise its rare classes are those of the fallback's answers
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
    """It is "holds" or "broken" only where the bounds, or the classes that are `losing`, show it."""
    return "broken" if low > budget or losing else "holds" if high <= budget else "undecided"


def classes_over_budget(
    harmed: np.ndarray, labels: np.ndarray, classes: Sequence[str], guarantee: Mapping[str, Any]
) -> list[str]:
    """The rare ones that are harmed significantly more often than `max_class_loss` allows."""
    rare, losing = guarantee["rare_classes"], []
    for name in rare:
        lost = harmed[labels == classes.index(name)]
        chance = special.bdtrc(lost.sum() - 1, len(lost), guarantee["max_class_loss"])
        if lost.any() and chance <= (1 - guarantee["confidence"]) / len(rare):
            losing.append(name)
    return losing

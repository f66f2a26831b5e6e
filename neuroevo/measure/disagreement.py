"""Whether a cascade still agrees with its fallback on new rows, which needs no labels; and that in words."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from neuroevo.cascade.audit import DisagreementBudget, disagree, rate_bounds
from neuroevo.measure.scores import classes_over_budget, judged

BUDGETS = {
    "certified": "The budget of {}",
    "stated": "The stated budget of {}",
    "tested": "This run bounds added error, not disagreement. The most that its test rows suggest, {},",
}
ENDINGS = {
    "holds": "holds on these rows.",
    "broken": "is broken on these rows. Certify the stages on such rows with `neuroevo recalibrate`.",
    "undecided": "lies between those bounds: more rows are needed to tell.",
}


def check_disagreement(
    ours: np.ndarray,
    theirs: np.ndarray,
    cluster: np.ndarray,
    classes: Sequence[str],
    report: Mapping[str, Any] | None,
    stated: float | None = None,
) -> dict[str, Any]:
    """Over the rows that have an answer. The bounds cover both ways of counting copies."""
    budget, guarantee = DisagreementBudget.of(report, stated), (report or {}).get("guarantee") or {}
    answered, confidence = ours >= 0, guarantee.get("confidence", 0.95)
    differs, theirs = disagree(ours, theirs)[answered], theirs[answered]
    once = np.unique(cluster[answered], return_index=True)[1]
    ways = (differs, differs[once])
    bounds = [bound for way in ways for bound in rate_bounds(int(way.sum()), len(way), 1 - confidence)]
    low, high, losing = min(bounds), max(bounds), list[str]()
    if guarantee.get("max_disagreement"):  # otherwise its rare classes are those of the true labels
        losing = classes_over_budget(differs[once], theirs[once], classes, guarantee)
    return {
        "verdict": budget and judged(low, high, budget.rate, losing),
        "max_disagreement": budget and budget.rate,
        "basis": budget and budget.basis,
        "confidence": confidence,
        "samples": len(differs),
        "disagreements": int(differs.sum()),
        "disagreement": float(differs.mean()),
        "disagreement_bounds": [low, high],
        "rare_classes_over_budget": losing,
    }


def disagreement_lines(found: Mapping[str, Any], with_verdict: bool) -> list[str]:
    (low, high), losing = found["disagreement_bounds"], found["rare_classes_over_budget"]
    lines = [
        f"Disagreement with the fallback: {found['disagreement']:.2%} ({found['disagreements']:,} of "
        f"{found['samples']:,} rows); at least {low:.2%} and at most {high:.2%}, each with "
        f"{100 * found['confidence']:.8g}% confidence."
    ]
    if not with_verdict:
        return lines
    if not found["verdict"]:
        return [*lines, "This run has no budget of disagreement. For a verdict, state a max_disagreement."]
    if not losing or low > found["max_disagreement"]:
        budget = BUDGETS[found["basis"]].format(f"{100 * found['max_disagreement']:.3g}%")
        lines.append(f"{budget} {ENDINGS[found['verdict']]}")
    return lines + [
        f"The guarantee is broken for the rare class {name!r}: the stages miss too many of its rows."
        for name in losing
    ]

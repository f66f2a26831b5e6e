"""Checking that a cascade still agrees with its fallback on new rows. This needs no labels.

The bounds on the disagreement are exact (Clopper-Pearson), and one-sided at the run's confidence. With
labels, the bounds on the added error come from Tango's paired score test, and are asymptotic. The verdict is
about the disagreement if the run or the command has a `max_disagreement`. Otherwise it is about the added
error or, without labels, about the budget that an audit would use.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from neuroevo.cascade.audit import DisagreementBudget, rate_bounds
from neuroevo.measure.new_rows import Seen
from neuroevo.measure.scores import classes_over_budget, judged, verdict_lines

# The subject of the verdict, for each `DisagreementBudget.basis`.
BUDGETS = {
    "certified": "The budget of {}",
    "stated": "The stated budget of {}",
    "tested": "This run bounds added error, not disagreement. The most that its test rows suggest, {},",
}


def check_disagreement(
    seen: Seen, classes: Sequence[str], report: Mapping[str, Any] | None, stated: float | None = None
) -> dict[str, Any]:
    """Return confidence bounds on the disagreement, and a verdict on whether the budget holds.

    Only rows with an answer count. The bounds must hold both for all rows and for the independent rows alone.
    The stages do better on rows that they were fitted on, so the upper bound must also hold without those.
    `stated` is a budget that the user gave, which replaces the one in the run's `report`.
    """
    assert seen.fallback_label is not None
    budget = DisagreementBudget.of(report, stated)
    guarantee = (report or {}).get("guarantee") or {}
    confidence = guarantee.get("confidence", 0.95)
    differs = seen.differs
    answered = np.flatnonzero(seen.label >= 0)
    independent = np.intersect1d(answered, seen.independent)

    def bounds(rows: np.ndarray) -> Sequence[float]:
        return rate_bounds(int(differs[rows].sum()), len(rows), 1 - confidence) if len(rows) else (0, 1)

    low = min(bounds(rows)[0] for rows in (answered, independent))
    high = max(bounds(rows)[1] for rows in (answered, independent, independent[~seen.fitted[independent]]))
    losing = list[str]()
    if seen.holds.size:
        rows, labels = seen.holds[independent].nonzero()
        losing = classes_over_budget(seen.lost[independent][rows, labels], labels, classes, guarantee)
    elif guarantee.get("max_disagreement"):  # otherwise its rare classes are those of the true labels
        losing = classes_over_budget(
            differs[independent], seen.fallback_label[independent], classes, guarantee
        )
    return {
        "verdict": budget and judged(low, high, budget.rate, losing),
        "max_disagreement": budget and budget.rate,
        "basis": budget and budget.basis,
        "differs_when": guarantee.get("differs_when"),
        "confidence": confidence,
        "samples": len(answered),
        "fitted_samples": int(seen.fitted.sum()),
        "disagreements": int(differs[answered].sum()),
        "disagreement": float(differs[answered].mean()),
        "disagreement_bounds": [low, high],
        "rare_classes_over_budget": losing,
    }


def disagreement_lines(found: Mapping[str, Any], with_verdict: bool) -> list[str]:
    """Describe the result of `check_disagreement` in sentences."""
    low, high = found["disagreement_bounds"]
    lines = [
        f"Disagreement with the fallback: {found['disagreement']:.2%} ({found['disagreements']:,} of "
        f"{found['samples']:,} rows); at least {low:.2%} and at most {high:.2%}, each with "
        f"{100 * found['confidence']:.8g}% confidence."
    ]
    if found["differs_when"]:
        lines.append(f"An answer differs if {found['differs_when']}.")
    if found["fitted_samples"]:
        lines.append(
            f"The run may have been fitted on {found['fitted_samples']:,} of these rows. The upper bound "
            "also holds without them, as the stages do better on rows that they were trained on."
        )
    if not with_verdict:
        return lines
    if not found["verdict"]:
        return [*lines, "This run has no budget of disagreement. For a verdict, state a max_disagreement."]
    subject = BUDGETS[found["basis"]].format(f"{100 * found['max_disagreement']:.3g}%")
    fix = "Certify the stages on such rows with `neuroevo recalibrate`."
    return lines + verdict_lines(found, "disagreement", subject, fix, "the stages miss too many of its rows")

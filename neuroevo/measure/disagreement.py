"""Whether a cascade still agrees with its fallback on new rows, which needs no labels; and that in words."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from neuroevo.cascade.audit import DisagreementBudget, rate_bounds
from neuroevo.cascade.outputs import Classification
from neuroevo.measure.new_rows import Seen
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
    seen: Seen, classes: Sequence[str], report: Mapping[str, Any] | None, stated: float | None = None
) -> dict[str, Any]:
    """Bound the disagreement on the rows that have an answer, and judge it by the budget.

    The bounds cover all rows as they come, and the independent rows alone. The stages have learnt the rows
    that they were fitted on, so the upper bound must also hold without those.
    """
    assert seen.fallback_label is not None
    budget, guarantee = DisagreementBudget.of(report, stated), (report or {}).get("guarantee") or {}
    confidence = guarantee.get("confidence", 0.95)
    theirs = seen.fallback_label
    differs = Classification(len(classes)).differ(seen.label, theirs)
    answered = np.flatnonzero(seen.label >= 0)
    once = np.intersect1d(answered, seen.independent)

    def bounds(rows: np.ndarray) -> Sequence[float]:
        return rate_bounds(int(differs[rows].sum()), len(rows), 1 - confidence) if len(rows) else (0, 1)

    low = min(bounds(rows)[0] for rows in (answered, once))
    high = max(bounds(rows)[1] for rows in (answered, once, once[~seen.fitted[once]]))
    losing = list[str]()
    if guarantee.get("max_disagreement"):  # otherwise its rare classes are those of the true labels
        losing = classes_over_budget(differs[once], theirs[once], classes, guarantee)
    return {
        "verdict": budget and judged(low, high, budget.rate, losing),
        "max_disagreement": budget and budget.rate,
        "basis": budget and budget.basis,
        "confidence": confidence,
        "samples": len(answered),
        "fitted_samples": int(seen.fitted.sum()),
        "disagreements": int(differs[answered].sum()),
        "disagreement": float(differs[answered].mean()),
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
    if found["fitted_samples"]:
        lines.append(
            f"The run may have been fitted on {found['fitted_samples']:,} of these rows. The upper bound "
            "does not rest on them, as the stages do better on rows that they have learnt."
        )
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

"""The test rows class by class: deferral, error, and which classes are taken for which."""

from typing import Any

import numpy as np
import pandas as pd

from neuroevo.report.result import Result

MAX_LISTED, MAX_CONFUSED = 30, 12


def by_class(result: Result) -> dict[str, Any] | None:
    """Beyond `MAX_LISTED` classes, those that the model gets wrong most often."""
    outcomes, cascade = result.outcomes, result.cascade
    if not cascade.classes:
        return None
    target, other = outcomes["target"], "fallback" if "fallback" in outcomes else "linear"
    flags = {
        "deferred": outcomes["stage"] == len(cascade.stages),
        "error": (outcomes["prediction"] != target) & (outcomes["prediction"] >= 0),
        "other": outcomes[other] != target,
    }
    table = pd.DataFrame(flags).groupby(target).mean().assign(rows=target.value_counts())
    listed = table.nlargest(MAX_LISTED, "error") if len(table) > MAX_LISTED else table
    return {
        "rows": [{"name": cascade.classes[label], **row} for label, row in listed.to_dict("index").items()],
        "left_out": len(table) - len(listed),
        "has_fallback": other == "fallback",
        "most_deferred": listed["deferred"].max(),
        "worst": max(listed["error"].max(), listed["other"].max()),
        "rare": (result.report["guarantee"] or {}).get("rare_classes", ()),
    }


def confusion(result: Result) -> dict[str, Any] | None:
    """Predicted against actual: a matrix or, for many classes, its largest mistakes."""
    outcomes, names = result.outcomes, result.cascade.classes
    if not names or "fallback" in outcomes:
        return None
    target, prediction = outcomes["target"].to_numpy(), outcomes["prediction"].to_numpy()
    if len(names) > MAX_CONFUSED:
        wrong = outcomes[(prediction != target) & (prediction >= 0)]
        pairs = wrong.value_counts(["target", "prediction"]).head(MAX_CONFUSED)
        return {"matrix": None, "pairs": [(names[a], names[b], rows) for (a, b), rows in pairs.items()]}
    matrix = np.zeros((len(names), len(names) + int((prediction < 0).any())), dtype=int)
    np.add.at(matrix, (target, prediction), 1)  # no answer is -1, the last column
    return {"matrix": matrix.tolist(), "names": names}

"""The test rows class by class: deferral, disagreement, error, and which classes are taken for which."""

from typing import Any

import numpy as np
import pandas as pd

from neuroevo.report.outcomes import differing
from neuroevo.report.reading import budget_of
from neuroevo.report.result import Result

MAX_LISTED, MAX_CONFUSED = 30, 12


def by_class(result: Result) -> dict[str, Any] | None:
    """Beyond `MAX_LISTED` classes, those that the model gets wrong most often."""
    outcomes, cascade = result.outcomes, result.cascade
    if not cascade.classes or "target" not in outcomes:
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
        "rare": ()
        if _bounds_disagreement(result)
        else (result.report["guarantee"] or {}).get("rare_classes", ()),
    }


def disagreement(result: Result) -> dict[str, Any] | None:
    """By the fallback's answer. Beyond `MAX_LISTED` classes, those with the most rows that differ."""
    if not _bounds_disagreement(result):
        return None
    outcomes, classes, n_stages = result.outcomes, result.cascade.classes, len(result.cascade.stages)
    flags = pd.DataFrame(
        {"deferred": outcomes["stage"] == n_stages, "differing": differing(outcomes, n_stages)}
    )
    groups = flags.groupby(outcomes["fallback"])
    table = groups.mean().assign(rows=groups.size(), differed=groups["differing"].sum())
    listed = table.nlargest(MAX_LISTED, ["differed", "rows"]) if len(table) > MAX_LISTED else table
    return {
        "rows": [{"name": classes[label], **row} for label, row in listed.to_dict("index").items()],
        "left_out": len(table) - len(listed),
        "unseen": len(classes) - len(table),
        "most_deferred": listed["deferred"].max(),
        "worst": listed["differing"].max(),
        "rare": result.report["guarantee"]["rare_classes"],
    }


def _bounds_disagreement(result: Result) -> bool:
    return bool(result.report["guarantee"]) and budget_of(result.report).is_disagreement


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

"""The page's tables of the test rows by class: deferral, error, disagreement and confusion."""

from typing import Any

import numpy as np
import pandas as pd

from neuroevo.report.kinds import by_held_class
from neuroevo.report.outcomes import differing
from neuroevo.report.reading import bounds_disagreement
from neuroevo.report.result import Result

MAX_LISTED = 30  # the most classes in a table
MAX_CONFUSED = 12  # the most classes in a confusion matrix


def by_class(result: Result) -> dict[str, Any] | None:
    """Return the deferral and the error of each true class, with the fallback's or a linear model's error."""
    outcomes = result.outcomes
    if not result.cascade.classes or "target" not in outcomes:
        return None
    target = outcomes["target"]
    other = "fallback" if "fallback" in outcomes else "linear"
    flags = {
        "deferred": outcomes["stage"] == len(result.cascade.stages),
        "error": (outcomes["prediction"] != target) & (outcomes["prediction"] >= 0),
        "other": outcomes[other] != target,
    }
    table = pd.DataFrame(flags).groupby(target).mean().assign(rows=target.value_counts())
    # Under a budget of disagreement, the rare classes are among the fallback's answers, not the labels.
    guarantee = None if bounds_disagreement(result.report) else result.report["guarantee"]
    values = _listed(table, result.cascade.classes, worst_by=["error"], bars=["error", "other"])
    return values | {"has_fallback": other == "fallback", "rare": (guarantee or {}).get("rare_classes", ())}


def disagreement(result: Result) -> dict[str, Any] | None:
    """Return the deferral and the disagreement for each class that the fallback answered."""
    if not bounds_disagreement(result.report):
        return None
    outcomes = result.outcomes
    classes = result.cascade.classes
    n_stages = len(result.cascade.stages)
    if several := bool(result.cascade.signature.spec):
        table = by_held_class(result.cascade, result.splits.test, outcomes)
    else:
        flags = {"deferred": outcomes["stage"] == n_stages, "differing": differing(outcomes, n_stages)}
        groups = pd.DataFrame(flags).groupby(outcomes["fallback"])
        table = groups.mean().assign(rows=groups.size(), differed=groups["differing"].sum())
    if table.empty:
        return None
    values = _listed(table, classes, worst_by=["differed", "rows"], bars=["differing"])
    rare = result.report["guarantee"]["rare_classes"]
    return values | {"unseen": len(classes) - len(table), "rare": rare, "several": several}


def _listed(table: Any, classes: tuple[str, ...], worst_by: list[str], bars: list[str]) -> dict[str, Any]:
    """Return the lines to show from a table with a line for each class, and the scales of their bars.

    If there are too many classes, those with the largest `worst_by` columns are shown.
    """
    listed = table.nlargest(MAX_LISTED, worst_by) if len(table) > MAX_LISTED else table
    return {
        "rows": [{"name": classes[label], **row} for label, row in listed.to_dict("index").items()],
        "left_out": len(table) - len(listed),
        "most_deferred": listed["deferred"].max(),
        "worst": listed[bars].max(axis=None),
    }


def confusion(result: Result) -> dict[str, Any] | None:
    """Return the confusion matrix of a model with no fallback, or its most frequent mistakes."""
    outcomes, names = result.outcomes, result.cascade.classes
    if not names or result.cascade.fallback is not None:
        return None
    target, prediction = outcomes["target"].to_numpy(), outcomes["prediction"].to_numpy()
    if len(names) > MAX_CONFUSED:
        wrong = outcomes[(prediction != target) & (prediction >= 0)]
        pairs = wrong.value_counts(["target", "prediction"]).head(MAX_CONFUSED)
        return {"matrix": None, "pairs": [(names[a], names[b], rows) for (a, b), rows in pairs.items()]}
    matrix = np.zeros((len(names), len(names) + int((prediction < 0).any())), dtype=int)
    np.add.at(matrix, (target, prediction), 1)  # no answer is -1, the last column
    return {"matrix": matrix.tolist(), "names": names}

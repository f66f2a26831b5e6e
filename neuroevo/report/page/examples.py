"""Example test rows for the page: some that each stage answered, some mistakes, and some deferred ones."""

from typing import Any

import numpy as np
import pandas as pd

from neuroevo.data.log import collated
from neuroevo.report.formats import NOTHING, number
from neuroevo.report.page.charts import thumbnail
from neuroevo.report.page.networks import input_names, most_read
from neuroevo.report.reading import bounds_disagreement
from neuroevo.report.result import Result

IMAGES = 12  # the most images in a group
ROWS = 4  # the most rows in a group of a table
COLUMNS = 4  # the most inputs that are shown for a row


def examples(result: Result) -> dict[str, Any] | None:
    """Return the groups of example rows, or None if the run may not keep its inputs or answers."""
    if not result.keeps_rows or result.cascade.signature.spec:
        return None
    outcomes = result.outcomes.reset_index(drop=True)
    classes = result.cascade.classes
    x = result.splits.test.x
    stages = [stage["name"] for stage in result.report["test"]["stages"]]
    has_inputs = "fold" not in outcomes  # the rows of the folds are not kept
    pictured = has_inputs and x.ndim == 4
    # A featuriser's numbers would mean nothing to a reader.
    listed = has_inputs and not pictured and not result.cascade.signature.featurizer
    columns = most_read(result)[:COLUMNS] if listed else np.arange(0)
    if against_fallback := bounds_disagreement(result.report):
        outcomes = outcomes.assign(target=outcomes["fallback"])

    def described(row: Any) -> dict[str, Any]:
        if classes:
            actual, answer = classes[row.target], classes[row.prediction] if row.prediction >= 0 else NOTHING
        else:
            actual, answer = number(row.target), number(row.prediction)
        values = collated(x[[row.Index]])[0].cpu().numpy() if pictured or listed else np.empty(0)
        if pictured and not result.cascade.signature.plain_images:
            values = (values - values.min()) / (np.ptp(values) or 1)
        return {
            "id": row.id,
            "actual": actual,
            "answer": answer,
            "wrong": bool(classes) and 0 <= row.prediction != row.target,
            "margin": row.margin,
            "picture": thumbnail(values) if pictured else None,
            "inputs": values.flatten()[columns].tolist(),
        }

    limit = IMAGES if pictured else ROWS
    shown = [
        {"title": title, "size": len(rows), "rows": list(map(described, rows.head(limit).itertuples()))}
        for title, rows in groups(outcomes, stages, bool(classes), against_fallback).items()
        if len(rows)
    ]
    names = input_names(result) if listed else []
    return {
        "groups": shown,
        "pictured": pictured,
        "columns": [names[column] for column in columns],
        "against_fallback": against_fallback,
    }


def groups(
    outcomes: pd.DataFrame, stages: list[str], has_classes: bool, against_fallback: bool = False
) -> dict[str, pd.DataFrame]:
    """Split the outcomes into titled groups, each in the order in which its rows should be shown."""
    deferred = outcomes["stage"] == len(stages)
    if not has_classes:
        miss = (outcomes["prediction"] - outcomes["target"]).abs()[~deferred].sort_values()
        return {
            "The better half, from the median error down": outcomes.loc[miss.index[: len(miss) // 2][::-1]],
            "The worse half, from the largest error down": outcomes.loc[miss.index[len(miss) // 2 :][::-1]],
            "Left unanswered": outcomes[deferred],
        }
    right = outcomes["prediction"] == outcomes["target"]
    if "fold" in outcomes:
        stages = ["the fold's model"]
    well, badly = ("like the fallback", "differently") if against_fallback else ("correctly", "wrongly")
    masks = {
        f"Answered {well} by {name}": right & (outcomes["stage"] == number)
        for number, name in enumerate(stages)
    }
    masks[f"Answered {badly} by a stage"] = ~right & ~deferred
    masks["Deferred to the fallback" if "fallback" in outcomes else "Left unanswered"] = deferred
    return {title: _in_turns(outcomes[mask]) for title, mask in masks.items()}


def _in_turns(rows: pd.DataFrame) -> pd.DataFrame:
    """Order the rows so that the classes take turns, and the first few rows show many classes."""
    return rows.iloc[np.lexsort((rows["target"], rows.groupby("target").cumcount()))]

"""A model on its own: its score beside simpler models', and predicted against actual values."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from neuroevo.report.page.charts import MUTED, chart, colour
from neuroevo.report.reading import compared_models
from neuroevo.report.result import Result

MAX_POINTS, MAX_TIMES = 1500, 600
GROUP_ROWS, MAX_GROUPS = 10, 40  # of the plot for a run that keeps no rows


def comparison(result: Result) -> dict[str, Any] | None:
    test = result.report["test"]
    if test["fallback"]:
        return None
    arms = compared_models(test)
    ends = [end for arm in arms.values() for end in arm["error_interval"]]
    return {"arms": arms, "low": min(ends), "span": max(ends) - min(ends) or 1}


def predicted(result: Result) -> dict[str, Any] | None:
    outcomes = result.outcomes
    answered = outcomes[np.isfinite(outcomes["prediction"])]
    if result.cascade.classes or answered.empty:
        return None
    if not result.keeps_rows:
        return _grouped(answered)
    shown, recent = answered.iloc[:: -(-len(answered) // MAX_POINTS)], outcomes.tail(MAX_TIMES)

    def scatter(axes: Axes) -> None:
        ends = np.quantile(shown[["target", "prediction"]], [0, 1])
        axes.plot(ends, ends, color=MUTED, linewidth=1, linestyle="--")
        opacity = float(np.clip(150 / len(shown), 0.25, 0.8))
        axes.plot(shown["target"], shown["prediction"], "o", color=colour(0), ms=5, mew=0, alpha=opacity)
        axes.set(xlabel="Actual", ylabel="Predicted")

    def series(axes: Axes) -> None:
        steps = np.arange(len(outcomes) - len(recent), len(outcomes)) + 1
        axes.plot(steps, recent["target"], color=colour(7), linewidth=1.2)
        axes.plot(steps, recent["prediction"], color=colour(0), linewidth=1.6)
        axes.xaxis.set_major_locator(MaxNLocator(10, integer=True, steps=[1, 2, 5, 10]))
        axes.set(xlabel="Test row, in time order", xmargin=0)

    in_time = result.splits.task.ordered
    return {
        "scatter": chart("Predicted against actual", scatter),
        "series": chart("Forecast over time", series, 1064, 280) if in_time else None,
        "grouped": False,
        "shown": len(shown),
        "answered": len(answered),
        "times": list(recent["id"]),
    }


def _grouped(answered: pd.DataFrame) -> dict[str, Any] | None:
    """Plot groups of rows with like predictions, since a point for each row would show its target."""
    n_groups = min(len(answered) // GROUP_ROWS, MAX_GROUPS)
    if not n_groups:
        return None
    ordered = answered.sort_values("prediction")[["prediction", "target"]].to_numpy()
    quartiles = np.array(
        [np.quantile(group, [0.25, 0.5, 0.75], axis=0) for group in np.array_split(ordered, n_groups)]
    )
    prediction = quartiles[:, 1, 0]
    lower, median, upper = quartiles[:, :, 1].T

    def bars(axes: Axes) -> None:
        ends = [quartiles.min(), quartiles.max()]
        axes.plot(ends, ends, color=MUTED, linewidth=1, linestyle="--")
        axes.errorbar(
            median, prediction, xerr=[median - lower, upper - median], fmt="o", color=colour(0), ms=5
        )
        axes.set(xlabel="Actual", ylabel="Predicted")

    return {"scatter": chart("Predicted against actual", bars), "series": None, "grouped": True}

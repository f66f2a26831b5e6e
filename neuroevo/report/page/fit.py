"""The page's parts for a model with no fallback: simpler models' scores, and predicted against actual."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from neuroevo.report.page.charts import MUTED, chart, colour, thinned
from neuroevo.report.reading import compared_models
from neuroevo.report.result import Result

MAX_POINTS = 1500  # the most rows in the scatter plot
MAX_TIMES = 600  # the most rows in the chart of a forecast
# A run that keeps no rows plots groups of rows instead.
GROUP_ROWS = 10
MAX_GROUPS = 40


def comparison(result: Result) -> dict[str, Any] | None:
    """Return the scores of the model and of simpler ones, with one scale for all their intervals."""
    test = result.report["test"]
    if test["fallback"]:
        return None
    models = compared_models(test)
    ends = [end for scores in models.values() for end in scores["error_interval"]]
    return {"compared": models, "low": min(ends), "span": max(ends) - min(ends) or 1}


def predicted(result: Result) -> dict[str, Any] | None:
    """Return a regression's chart of predicted against actual values, and a forecast's over time."""
    outcomes = result.outcomes
    if result.cascade.signature.spec:
        return None
    answered = outcomes[np.isfinite(outcomes["prediction"])]
    if result.cascade.classes or answered.empty:
        return None
    if not result.keeps_rows:
        return _grouped(answered)
    shown = thinned(answered, MAX_POINTS)
    recent = outcomes.tail(MAX_TIMES)

    def scatter(axes: Axes) -> None:
        _diagonal(axes, shown[["target", "prediction"]].to_numpy())
        opacity = float(np.clip(150 / len(shown), 0.25, 0.8))
        axes.plot(shown["target"], shown["prediction"], "o", color=colour(0), ms=5, mew=0, alpha=opacity)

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
    """Plot groups of rows with similar predictions, since a point for each row would reveal its target."""
    n_groups = min(len(answered) // GROUP_ROWS, MAX_GROUPS)
    if not n_groups:
        return None
    ordered = answered.sort_values("prediction")[["prediction", "target"]].to_numpy()
    groups = np.array_split(ordered, n_groups)
    quartiles = np.array([np.quantile(group, [0.25, 0.5, 0.75], axis=0) for group in groups])
    prediction = quartiles[:, 1, 0]
    lower, median, upper = quartiles[:, :, 1].T

    def bars(axes: Axes) -> None:
        _diagonal(axes, quartiles)
        spans = [median - lower, upper - median]
        axes.errorbar(median, prediction, xerr=spans, fmt="o", color=colour(0), ms=5)

    return {"scatter": chart("Predicted against actual", bars), "series": None, "grouped": True}


def _diagonal(axes: Axes, values: np.ndarray) -> None:
    """Label the axes, and draw the line of a perfect model across the range of `values`."""
    ends = [values.min(), values.max()]
    axes.plot(ends, ends, color=MUTED, linewidth=1, linestyle="--")
    axes.set(xlabel="Actual", ylabel="Predicted")

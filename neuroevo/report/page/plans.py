"""The page's part on the searched plans: the front of time against error, and what each layer kept."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from neuroevo.report.page.charts import INK, chart, colour
from neuroevo.report.result import Result


def plans(result: Result) -> dict[str, Any] | None:
    """Return a table of the layers for each plan, and the chart of all trials if there were any."""
    records = result.report.get("plans")
    if not records:
        return None
    searched = {index: record for index, record in enumerate(records) if record["tried"]}

    def draw(axes: Axes) -> None:
        tried = []
        for index, record in searched.items():
            scale = np.array([100 / record["whole_seconds"], 1])
            tried.append(scale * record["tried"])
            axes.plot(*tried[-1].T, "o", color=colour(index), ms=4, mew=0, alpha=0.45)
            axes.plot(*scale * record["uniform"], "s", color=colour(index), mec=INK, ms=8)
            axes.plot(*scale * record["winner"], "D", color=colour(index), mec=INK, ms=8)
        axes.step(*front_of(np.concatenate(tried)).T, where="post", color=INK, lw=1, zorder=1)
        axes.set(xlabel="Time, in percent of the whole model's", ylabel="Error of the margin")
        axes.set_ylim(bottom=0)

    return {
        "front": chart("Time against error of the plans", draw) if searched else None,
        "shown": [
            record | _table(record) | {"colour": colour(index)} for index, record in enumerate(records)
        ],
    }


def front_of(points: np.ndarray) -> np.ndarray:
    """Return those of the `[N, 2]` points that no other beats in both values, sorted by the first."""
    points = np.unique(points, axis=0)
    lowest_before = np.minimum.accumulate(np.append(np.inf, points[:-1, 1]))
    return points[points[:, 1] < lowest_before]


def _table(record: dict[str, Any]) -> dict[str, Any]:
    """Return the kinds of choice, and for each layer what it kept of each kind."""
    by_layer: dict[str, dict[str, Any]] = {}
    for gene in record["layers"]:
        by_layer.setdefault(gene["layer"], {})[gene["kind"]] = gene["kept"]
    return {"kinds": list(dict.fromkeys(gene["kind"] for gene in record["layers"])), "by_layer": by_layer}

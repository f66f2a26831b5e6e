"""The saving: against the added error, beside the rivals, and stage by stage."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from neuroevo.report.page.charts import INK, MUTED, chart, colour
from neuroevo.report.result import Result
from neuroevo.report.verdict import stages_and_fallback

REACH = 4  # the chart ends at this many budgets, or loose thresholds would squeeze the rest into a corner


def trade_off(result: Result) -> dict[str, Any] | None:
    report = result.report
    test, curve = report["test"], report["curve"] or []
    rivals = [rival for rival in report["rivals"] or [] if rival["certified"] or rival["alone"]]
    if not test["fallback"] or not (test["stages"] or rivals):
        return None
    budget = report["guarantee"]["max_added_error"]
    limit = 1.05 * max(REACH * budget, test["added_error"])
    beyond = [rival for rival in rivals if rival["added_error"] > limit]
    rivals = [rival for rival in rivals if rival not in beyond]
    families = {
        name: colour(index) for index, name in enumerate(dict.fromkeys(r["family"] for r in rivals), 1)
    }
    visible = [test, *rivals, *(point for point in curve if point["added_error"] <= limit)]

    def draw(axes: Axes) -> None:
        errors = [100 * point["added_error"] for point in visible] + [0, 100 * budget]
        pad = 0.08 * (max(errors) - min(errors))
        axes.set_xlim(min(errors) - pad, max(errors) + pad)
        _ratio_axis(axes, [1, *(point["mac_ratio"] for point in visible)])
        axes.axvspan(100 * budget, max(errors) + pad, color=MUTED, alpha=0.07, linewidth=0)
        axes.axvline(100 * budget, color=MUTED, linewidth=1, linestyle="--")
        axes.plot(*_coordinates(curve), color=colour(0))
        axes.plot(0, 1, "s", color=INK, markersize=8)
        for rival in rivals:
            face = families[rival["family"]]
            marker = "^" if rival["alone"] else "D"
            axes.plot(*_coordinates([rival]), marker, color=face, ms=9, mec="white", zorder=3)
        if test["stages"]:
            axes.plot(*_coordinates([test]), "o", color=colour(0), ms=16, mec="white", mew=2)
        axes.set(xlabel="Added error on the test rows, in points", ylabel="Times fewer MACs")

    return {
        "chart": chart("Saving against added error", draw, height=320),
        "families": families,
        "has_alone": any(rival["alone"] for rival in rivals),
        "beyond": beyond,
    }


def _coordinates(points: list[dict[str, Any]]) -> tuple[list[float], list[float]]:
    return [100 * point["added_error"] for point in points], [point["mac_ratio"] for point in points]


def _ratio_axis(axes: Axes, ratios: list[float]) -> None:
    axes.set_yscale("log")
    axes.set_ylim(min(ratios) / 1.25, max(2, 1.4 * max(ratios)))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(ratios) < 500 else (1,)))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.6g}x"))


def stages(result: Result) -> dict[str, Any] | None:
    """A step's `spent` is its share of all the cascade's MACs."""
    test, outcomes = result.report["test"], result.outcomes
    if not test["fallback"]:
        return None
    steps, fell_back = stages_and_fallback(test), outcomes["stage"] == len(test["stages"])
    # A row far outside the training range goes straight to the fallback.
    entered = outcomes["stage"][outcomes["macs"] > steps[-1]["macs"] * fell_back]
    reached = [*((entered >= number).sum() for number in range(len(steps) - 1)), fell_back.sum()]
    total = outcomes["macs"].sum()
    return {
        "steps": [{**step, "spent": step["macs"] * n / total} for step, n in zip(steps, reached, strict=True)]
    }

"""The saving: against what the budget bounds, beside the rivals, and stage by stage."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from neuroevo.report.page.charts import INK, MUTED, chart, colour
from neuroevo.report.reading import Figures, budget_of, has_copies, served, stages_and_fallback
from neuroevo.report.result import Result

REACH = 4  # the chart ends at this many budgets, or loose thresholds would squeeze the rest into a corner


def trade_off(result: Result) -> dict[str, Any] | None:
    report = result.report
    test, curve = report["test"], report["curve"] or []
    rivals = [rival for rival in report["rivals"] or [] if rival["certified"] or rival["alone"]]
    if not test["fallback"] or not (test["stages"] or rivals):
        return None
    budget, by_macs = budget_of(report), not has_copies(report)
    limit = 1.05 * max(REACH * budget.limit, test[budget.key])
    beyond = [rival for rival in rivals if rival[budget.key] > limit]
    rivals = [rival for rival in rivals if rival not in beyond]
    families = {
        name: colour(index) for index, name in enumerate(dict.fromkeys(r["family"] for r in rivals), 1)
    }
    visible = [test, *rivals, *(point for point in curve if point[budget.key] <= limit)]

    def coordinates(*points: Figures) -> tuple[list[float], list[float]]:
        ratios = [point["mac_ratio"] if by_macs else _speedup(report, point) for point in points]
        return [100 * point[budget.key] for point in points], ratios

    def draw(axes: Axes) -> None:
        errors = [100 * point[budget.key] for point in visible] + [0, 100 * budget.limit]
        pad = 0.08 * (max(errors) - min(errors))
        axes.set_xlim(min(errors) - pad, max(errors) + pad)
        _ratio_axis(axes, [1, *coordinates(*visible)[1]])
        axes.axvspan(100 * budget.limit, max(errors) + pad, color=MUTED, alpha=0.07, linewidth=0)
        axes.axvline(100 * budget.limit, color=MUTED, linewidth=1, linestyle="--")
        axes.plot(*coordinates(*curve), color=colour(0))
        axes.plot(0, 1, "s", color=INK, markersize=8)
        for rival in rivals:
            face = families[rival["family"]]
            marker = "^" if rival["alone"] else "D"
            axes.plot(*coordinates(rival), marker, color=face, ms=9, mec="white", zorder=3)
        if test["stages"]:
            axes.plot(*coordinates(test), "o", color=colour(0), ms=16, mec="white", mew=2)
        unit = "percent" if budget.is_disagreement else "points"
        axes.set_xlabel(f"{budget.name.capitalize()} on the test rows, in {unit}")
        axes.set_ylabel(
            "Times fewer MACs" if by_macs else f"Times faster at batch {served(report)['batch_size']}"
        )

    return {
        "chart": chart(f"Saving against {budget.name}", draw, height=320),
        "families": families,
        "has_alone": any(rival["alone"] for rival in rivals),
        "beyond": beyond,
    }


def _speedup(report: Figures, point: Figures) -> float:
    """The cascade and the rivals were timed. The curve is modelled, and scaled to meet the cascade."""
    timing = served(report)
    seconds = timing["rival_seconds"][point["name"]] if "name" in point else timing["cascade_seconds"]
    if "chosen" in point:
        chosen = next(one for one in report["curve"] if one["chosen"])
        seconds *= point["modelled_seconds"] / chosen["modelled_seconds"]
    return timing["fallback_seconds"] / seconds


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
    steps, fell_back = stages_and_fallback(result.report), outcomes["stage"] == len(test["stages"])
    # A row far outside the training range goes straight to the fallback.
    entered = outcomes["stage"][outcomes["macs"] > steps[-1]["macs"] * fell_back]
    reached = [*((entered >= number).sum() for number in range(len(steps) - 1)), fell_back.sum()]
    total = outcomes["macs"].sum()
    return {
        "steps": [{**step, "spent": step["macs"] * n / total} for step, n in zip(steps, reached, strict=True)]
    }

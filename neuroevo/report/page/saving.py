"""The page's parts on the saving: its trade-off against error, and the flow of rows through the stages."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from neuroevo.report.outcomes import workload_of
from neuroevo.report.page.charts import INK, MUTED, chart, colour
from neuroevo.report.reading import Figures, budget_of, is_judged_by_time, served, stages_and_fallback
from neuroevo.report.result import Result

REACH = 4  # the chart ends at this many budgets, or loose thresholds would squeeze the rest into a corner


def trade_off(result: Result) -> dict[str, Any] | None:
    """Return the chart of saving against error for the cascade, its other thresholds and the rivals."""
    report = result.report
    test, curve = report["test"], report["curve"] or []
    rivals = [rival for rival in report["rivals"] or [] if rival["certified"] or rival["alone"]]
    if not test["fallback"] or not (test["stages"] or rivals):
        return None
    budget = budget_of(report)
    by_macs = not is_judged_by_time(report)
    limit = 1.05 * max(REACH * budget.limit, test[budget.key])
    beyond = [rival for rival in rivals if rival[budget.key] > limit]
    rivals = [rival for rival in rivals if rival not in beyond]
    names = dict.fromkeys(rival["family"] for rival in rivals)
    families = {name: colour(index) for index, name in enumerate(names, 1)}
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
        batch_size = served(report)["batch_size"]
        axes.set_ylabel("Times fewer MACs" if by_macs else f"Times faster at batch {batch_size}")

    return {
        "chart": chart(f"Saving against {budget.name}", draw, height=320),
        "families": families,
        "has_alone": any(rival["alone"] for rival in rivals),
        "beyond": beyond,
    }


def _speedup(report: Figures, point: Figures) -> float:
    """Return the speed-up over the fallback of the cascade, of a rival, or of a point of the curve.

    The curve was not timed. Its modelled times are scaled so that its chosen point matches the cascade.
    """
    timing = served(report)
    seconds = timing["rival_seconds"][point["name"]] if "name" in point else timing["cascade_seconds"]
    if "chosen" in point:
        chosen = next(other for other in report["curve"] if other["chosen"])
        seconds *= point["modelled_seconds"] / chosen["modelled_seconds"]
    return timing["fallback_seconds"] / seconds


def _ratio_axis(axes: Axes, ratios: list[float]) -> None:
    axes.set_yscale("log")
    axes.set_ylim(min(ratios) / 1.25, max(2, 1.4 * max(ratios)))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(ratios) < 500 else (1,)))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.6g}x"))


def stages(result: Result) -> dict[str, Any] | None:
    """Return the figures of each stage and the fallback, with `spent`: its share of the cascade's MACs."""
    if not result.report["test"]["fallback"]:
        return None
    steps = stages_and_fallback(result.report)
    rows = workload_of(result.cascade, result.splits, result.outcomes)
    spent = rows.reaching(result.cascade) * [step["macs"] for step in steps] / rows.macs.mean()
    shows_macs = result.report["test"]["mac_ratio"] is not None and not result.splits.test.queries
    return {
        "shows_macs": shows_macs,
        "steps": [{**step, "spent": share} for step, share in zip(steps, spent, strict=True)],
    }

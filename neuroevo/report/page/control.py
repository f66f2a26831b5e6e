"""The parts of the page for a policy: its figures, its learning curve, its test episodes and its net."""

from typing import Any

import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from neuroevo.control.evolving import EvolvingLineage
from neuroevo.control.module_policy import ModulePolicy
from neuroevo.report import control
from neuroevo.report.formats import count, counted, duration, number
from neuroevo.report.page import history, networks
from neuroevo.report.page.charts import MUTED, chart, colour, thinned
from neuroevo.report.page.headline import Tile
from neuroevo.report.result import ControlResult

MAX_POINTS = 600  # the most generations in a chart


def tiles(result: ControlResult) -> dict[str, Any]:
    """Return the large figures at the top of the page."""
    report = result.report
    test, net, search = report["test"], report["net"], report["search"]
    steps = f"environment steps in {counted(search['generations'], 'generation')}"
    return {
        "tiles": [
            Tile("Mean return", "measured", number(test["mean_return"]), control.interval(report)),
            Tile("Size", "counted", *control.size(net)),
            Tile("Search", "counted", count(search["environment_steps"]), steps),
            Tile("Time", "measured", duration(search["seconds"]), "for the search"),
        ]
    }


def returns(result: ControlResult) -> dict[str, Any]:
    """Return the charts of the returns during the search, and in the test episodes."""
    run = _generations(result)
    target = result.report["test"]["target_return"]

    def learning(axes: Axes) -> None:
        marker = "o" if len(run) == 1 else ""
        steps = run["environment_steps"]
        for column, shade, width in (("median", -1, 1), ("best", 1, 1), ("champion", 0, 2)):
            style = "steps-post" if column == "champion" else "default"
            axes.plot(steps, run[f"{column}_return"], color=colour(shade), lw=width, marker=marker, ds=style)
        if target is not None:
            axes.axhline(target, color=MUTED, lw=1, ls="--")
        axes.set(xlabel="Environment steps", ylabel="Mean return", xlim=(0, None))

    def tested(axes: Axes) -> None:
        axes.hist(result.episodes["return"], bins=25, color=colour(0))
        if target is not None:
            axes.axvline(target, color=MUTED, lw=1, ls="--")
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.set(xlabel="Return", ylabel="Episodes")

    return {"learning": chart("Learning curve", learning), "tested": chart("Test episodes", tested)}


def front(result: ControlResult) -> dict[str, Any] | None:
    """Return the chart of return against size, or None if the net could not be pruned."""
    nets = pd.DataFrame((result.report["front"] or {}).get("nets", []))
    if len(nets) < 2:
        return None

    def draw(axes: Axes) -> None:
        axes.plot(nets["edges"], nets["mean_return"], color=colour(0), marker="o")
        axes.set(xlabel="Edges", ylabel="Mean return", xlim=(0, None))

    return {"drawn": chart("Return against size", draw)}


def net(result: ControlResult) -> dict[str, Any] | None:
    """Return the drawing of the policy's network, or None if it is a user's module."""
    policy = result.policy
    if isinstance(policy, ModulePolicy):
        return None
    names = [*policy.observations.names("observation"), *policy.actions.names("action")]
    drawings = networks.drawings({"policy": policy.net.graph}, torch.tensor(result.sample), names, None)
    return drawings | {"varies_over": "episodes of random actions"}


def generations(result: ControlResult) -> dict[str, Any]:
    """Return the charts of the population over the generations."""
    run = _generations(result, EvolvingLineage.name)
    name = result.report["search"]["designers"][0]
    episodes = history.panel("Episodes", "Played by each net of a generation.", [run], ["episodes"], True)
    return history.drawn({name: run}, [*history.population_panels([run]), episodes])


def _generations(result: ControlResult, lineage: str | None = None) -> pd.DataFrame:
    """Return the history of evenly spaced generations, ending with the last, of one lineage or of all."""
    rows = [row for row in result.history if lineage in (None, row["lineage"])] or result.history
    return pd.DataFrame(thinned(rows[::-1], MAX_POINTS)[::-1])

"""The page's charts of the searches over time: fitness, size, species, phases and operator probabilities.

A `run` is the history of one search, as a table with a line for each step.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from neuroevo.report.page.charts import chart, colour, thinned
from neuroevo.report.result import Result

MAX_STEPS = 200  # the most steps in a chart of operator probabilities
NEAT_PHASES = {"grow": "growing", "prune": "pruning"}
CONV_PHASES = {"train": "training one network", "prune": "pruning"}


class Panel(NamedTuple):
    """A small chart with its title, and a note that explains it."""

    title: str
    note: str
    chart: Markup


class Area(NamedTuple):
    """One band of a stacked chart: the probability of one operator over time."""

    name: str
    colour: str
    outline: str  # the points of an SVG polygon, with time along x and probability along y, both from 0 to 1


def history(result: Result) -> dict[str, Any] | None:
    """Return the charts of all searches, or None if the run had no search."""
    parts: dict[str, list[dict[str, Any]]] = {}
    for row in result.history:
        parts.setdefault(row["part"], []).append(row)
    tables = {name: pd.DataFrame(rows) for name, rows in parts.items()}
    searches = {name: table for name, table in tables.items() if "best_macs" in table}
    if not searches:
        return None
    runs = list(searches.values())
    designs = {name: run["architecture"].iloc[0] for name, run in searches.items() if "architecture" in run}
    note = "The loss of the best net." if designs else "The lowest loss so far."
    loss = panel("Validation loss", note, runs, ["validation_loss"])
    panels = [*_fitness(runs), loss, *population_panels(runs)]
    if "fallback" in tables:
        errors = tables["fallback"].assign(error=100 * tables["fallback"]["validation_error"])
        panels.append(panel("Fallback", "Validation error in percent.", [errors], ["error"], step="Epoch"))
    has_ensemble = any(stage["kind"] == "ensemble" for stage in result.report["test"]["stages"])
    if not has_ensemble or (combiner := tables.get("combiner")) is None:
        return drawn(searches, panels, designs)
    note = "The validation loss of the best formula."
    panels.append(panel("Ensemble formula", note, [combiner], ["best_loss"], step="GP generation"))
    return drawn(searches, panels, designs, {"combiner": combiner})


def population_panels(runs: Sequence[pd.DataFrame]) -> list[Panel]:
    """Return the chart of the nets' sizes, and those of species and population that apply."""
    note = "Solid: the best net. Dashed: the mean."
    panels = []
    if any("best_macs" in run for run in runs):
        panels.append(panel("Size in MACs", note, runs, ["best_macs", "mean_macs"], True))
    if any("species" in run for run in runs):
        panels.append(panel("Species", "Groups of similar networks.", runs, ["species"], True))
    if any(run["population_size"].nunique() > 1 for run in runs):
        panels.append(panel("Population", "Networks in each generation.", runs, ["population_size"], True))
    return panels


def drawn(
    searches: dict[str, pd.DataFrame],
    panels: list[Panel],
    designs: dict[str, str] | None = None,
    others: dict[str, pd.DataFrame] | None = None,
) -> dict[str, Any]:
    """Return the values for the template.

    Args:
        searches: The history of each search, by name.
        panels: The charts to show.
        designs: The architecture that each convolutional search pruned, by the search's name.
        others: Histories of which only the operator probabilities are added.
    """
    adapting = searches | (others or {})
    return {
        "searches": {name: colour(index) for index, name in enumerate(searches)},
        "panels": panels,
        "phases": {name: phases(run["phase"]) for name, run in searches.items() if "phase" in run},
        "phase_names": CONV_PHASES if designs else NEAT_PHASES,
        "designs": designs or {},
        "operators": {name: groups for name, run in adapting.items() if (groups := operators(run))},
    }


def _fitness(runs: Sequence[pd.DataFrame]) -> list[Panel]:
    """Return the chart of fitness, unless no search has any."""
    runs = [run.dropna(subset="fitness") for run in runs if "fitness" in run]
    return (
        [panel("Fitness", "The best of each generation; lower is better.", runs, ["fitness"])] if runs else []
    )


def phases(column: pd.Series) -> list[tuple[str, int]]:
    """Return the name and the length of each unbroken stretch of one phase."""
    return [(run.iloc[0], len(run)) for _, run in column.groupby((column != column.shift()).cumsum())]


def operators(run: pd.DataFrame) -> dict[str, list[Area]]:
    """Return the stacked probabilities of the operators in each group, such as crossover.

    They come from the columns that are named "group/operator".
    """
    groups: dict[str, list[str]] = {}
    for key in run:
        if "/" in key:
            groups.setdefault(key.partition("/")[0], []).append(key)
    if not groups:
        return {}
    run = run.dropna(subset=next(iter(groups.values())))  # training and pruning have no operators
    sampled = thinned(run, MAX_STEPS)
    x = np.linspace(0, 1, len(sampled) + 1).repeat(2)[1:-1]
    stacks = {}
    for group, keys in groups.items():
        bounds = np.pad(sampled[keys].to_numpy(float).cumsum(1), ((0, 0), (1, 0))).repeat(2, axis=0).T
        stacks[group] = [
            Area(key.partition("/")[2], colour(index), _outline(x, bounds[index], bounds[index + 1]))
            for index, key in enumerate(keys)
        ]
    return stacks


def _outline(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> str:
    return " ".join(f"{a:.3f},{b:.3f}" for a, b in zip([*x, *x[::-1]], [*low, *high[::-1]], strict=True))


def panel(
    title: str,
    note: str,
    runs: Sequence[pd.DataFrame],
    columns: Sequence[str],
    counts: bool = False,
    step: str = "Generation",
) -> Panel:
    """Return a line chart over the steps, with one colour for each run.

    Args:
        title: The heading.
        note: A sentence below the heading.
        runs: The histories to draw.
        columns: One or two columns. The second is dashed.
        counts: Whether the values are counts, whose axis starts at 0 and has whole numbers.
        step: The label of the x axis.
    """

    def draw(axes: Axes) -> None:
        for index, run in enumerate(runs):
            shade = colour(index if step == "Generation" else -1)
            for column, dashes, width in zip(columns, ("-", "--"), (1.8, 1), strict=False):
                if column in run:
                    known = run.dropna(subset=column)
                    marker = "o" if len(known) == 1 else ""
                    axes.plot(known["step"], known[column], color=shade, ls=dashes, lw=width, marker=marker)
        for axis in (axes.xaxis, axes.yaxis)[: 1 + counts]:
            axis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        if counts:
            axes.set_ylim(0, 1.1 * axes.dataLim.ymax + 0.5)
        axes.set_xlabel(step)

    return Panel(title, note, chart(title, draw, 340, 190))

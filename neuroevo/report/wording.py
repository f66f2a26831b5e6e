"""Time, energy, payback and rivals in words and tables, for the commands that print them."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table

Figures = Mapping[str, Any]


def table_of(title: str | None, *columns: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, title=title, pad_edge=False)
    for number, column in enumerate(columns):
        table.add_column(column, justify="right" if number else "left")
    return table


def against(ratio: float, better: str, worse: str) -> str:
    return f"{ratio:.1f}x {better}" if ratio >= 1 else f"{1 / ratio:.1f}x {worse}"


def speed(timing: Figures) -> str:
    return against(timing["fallback_seconds"] / timing["cascade_seconds"], "faster", "slower")


def time_line(latency: Sequence[Figures]) -> str:
    figures = (
        f"{speed(row) if row['fallback_seconds'] else _scaled(row['cascade_seconds'], 's')} "
        f"at batch {row['batch_size']}"
        for row in latency
    )
    return f"Time: {', '.join(figures)} (measured)."


def latency_table(latency: Sequence[Figures]) -> Table:
    table = table_of(None, "", "Batch", "Median", "10% to 90%", "Rows/s", "")
    for row in latency:
        both = row["fallback_seconds"] is not None
        arms = {"cascade": speed(row), "fallback": row["fallback_form"]} if both else {"cascade": ""}
        for arm, remark in arms.items():
            low, high = (_scaled(seconds, "s") for seconds in row[f"{arm}_spread"])
            median, rate = _scaled(row[f"{arm}_seconds"], "s"), f"{row[f'{arm}_rows_per_second']:,.0f}"
            table.add_row(
                arm if both else "model", str(row["batch_size"]), median, f"{low} to {high}", rate, remark
            )
    return table


def energy_line(energy: Figures) -> str:
    own, alone = energy["cascade_joules"], energy["fallback_joules"]
    figure = f"{_scaled(own, 'J')} per sample"
    if alone:
        figure = f"{against(alone / own, 'less', 'more')}, {figure} against {_scaled(alone, 'J')}"
    if energy["source"] == "model":
        return (
            f"Energy: {figure} (modelled: the time at batch {energy['batch_size']}, at an assumed "
            f"{energy['assumed_watts']:g} W, as {energy['reason']})."
        )
    return (
        f"Energy: {figure} (measured by {energy['source'].upper()} at batch {energy['batch_size']}, "
        f"for {energy['covers']}, whose idle {energy['idle_watts']:.0f} W are included)."
    )


def search_line(search: Figures) -> str:
    repaid = search["payback"]
    by_macs, by_time = (
        "never" if count is None else f"after {count:,} predictions"
        for count in (repaid["by_macs"], repaid["by_time"])
    )
    shared = f" in {count} processes" if (count := search.get("processes", 1)) > 1 else ""
    return (
        f"The search took {search['seconds']:,.0f} s{shared}. "
        f"Repaid in time at batch {repaid['batch_size']}: "
        f"{by_time} (measured); in MACs: {by_macs} (modelled)."
    )


def rivals_table(rivals: Sequence[Figures], test: Figures) -> Table:
    table = table_of(
        "Simpler models, on the test set", "", "MACs", "Accuracy", "Certified", "Added", "MAC ratio"
    )
    for row in rivals:
        table.add_row(
            row["name"], f"{row['macs']:,}", f"{row['accuracy']:.2%}", *_outcome(row, row["certified"])
        )
    table.add_section()
    macs = sum(stage["macs"] for stage in test["stages"])
    table.add_row("evolved cascade", f"{macs:,}", "", *_outcome(test, bool(test["stages"])))
    table.caption = "Added: error over the fallback's, in points."
    return table


def rivals_line(rivals: Sequence[Figures], test: Figures) -> str:
    if not (certified := [row for row in rivals if row["certified"]]):
        return "No rival could be certified."
    best, own = max(certified, key=lambda row: row["mac_ratio"]), test["mac_ratio"]
    name, ratios = ", then ".join(best["stages"]), f"{best['mac_ratio']:.1f}, against the evolved {own:.1f}"
    if best["mac_ratio"] > own:
        return f"A rival wins: {name}{' alone' * best['alone']} has a MAC ratio of {ratios}."
    return f"No certified rival saves more: the best has a MAC ratio of {ratios}."


def score_lines(scores: Figures) -> list[str]:
    own, alone, budget = scores["cascade"], scores["fallback"], scores["budget"]
    line = f"On {scores['samples']:,} labelled rows: error {own['error']:.2%}"
    line += f", against the fallback's {alone['error']:.2%}" if alone else ""
    lines = [line + (f"; {own['deferred']:,} rows got no answer." if own["deferred"] else ".")]
    if not budget:
        return lines
    low, high = (100 * bound for bound in budget["added_error_bounds"])
    limit = f"The budget of {100 * budget['max_added_error']:g} points"
    verdicts = {
        "holds": f"{limit} holds on these rows.",
        "broken": f"{limit} is broken on these rows. Run again on data like them.",
        "undecided": f"{limit} lies between those bounds: more rows are needed to tell.",
    }
    lines.append(
        f"Added error: {100 * budget['added_error']:+.2f} points; at least {low:+.2f} and at most "
        f"{high:+.2f}, each with {100 * budget['confidence']:g}% confidence."
    )
    losing = budget["rare_classes_over_budget"]
    if not losing or budget["added_error_bounds"][0] > budget["max_added_error"]:
        lines.append(verdicts[budget["verdict"]])
    return lines + [
        f"The guarantee is broken for the rare class {name!r}: it loses too much recall." for name in losing
    ]


def _outcome(arm: Figures, certified: bool) -> list[str]:
    return ["yes" if certified else "no", f"{100 * arm['added_error']:+.2f}", f"{arm['mac_ratio']:.1f}"]


def _scaled(value: float, unit: str) -> str:
    for power, prefix in enumerate(("", "m", "u", "n")):
        if value * 1000**power >= 0.9995:
            return f"{value * 1000**power:.3g} {prefix}{unit}"
    return f"{value * 1e12:.3g} p{unit}"

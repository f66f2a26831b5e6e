"""Comparing the cascade with what a user could run in its place.

There are two kinds of alternative. A *rival* is a conventional small model, used as a first stage or alone. A
*conversion* is the whole fallback in its fastest runtime, in float32 or int8, with no cascade. The report
stores the conversions under `copies` and `copy_seconds`.

A `timing` is one row of the report's `latency`.
"""

import math
from collections.abc import Iterator

from neuroevo.report.formats import NOTHING, against, percent, times
from neuroevo.report.reading import Figures, budget_of, is_judged_by_time, served

CONVERSIONS = {"float": "the fallback converted in float32", "int8": "the fallback in int8"}


def drawbacks(report: Figures) -> Iterator[str]:
    """Yield a clause of the verdict for each kind of alternative that beats the cascade."""
    timing = served(report)
    for name, seconds in conversion_seconds(timing).items():
        if (lead := timing["cascade_seconds"] / seconds) > 1:
            yield f"{CONVERSIONS[name]} is {times(lead)} faster than this model{_caveat(report, name)}"
    for rival in faster_rivals(report)[:1]:
        lead = times(timing["cascade_seconds"] / timing["rival_seconds"][rival["name"]])
        yield f"a rival is faster ({_named(rival, f'{lead} faster than this model')})"
    for rival in smaller_rivals(report)[:1]:
        saving = f"{times(rival['mac_ratio'])} fewer than the fallback"
        yield f"a rival needs fewer MACs ({_named(rival, saving)})"


def _named(rival: Figures, figure: str) -> str:
    return f"{rival['name']}: {figure}{'' if rival['certified'] else ', uncertified'}"


def conversion_seconds(timing: Figures) -> dict[str, float]:
    """Return the seconds per batch of each conversion that was timed at this batch size."""
    seconds = timing.get("copy_seconds") or {}
    return {name: seconds[name] for name in CONVERSIONS if seconds.get(name)}


def conversion_speed(timing: Figures, name: str) -> str:
    """Return how much faster or slower than the fallback a conversion ran, as in "1.5x faster"."""
    seconds = conversion_seconds(timing).get(name)
    return against(timing["fallback_seconds"] / seconds, "faster", "slower") if seconds else NOTHING


def conversions_line(report: Figures) -> str | None:
    """Say what converting the fallback gains by itself, so that the cascade gets no credit for it."""
    timing = served(report)
    clauses = "; ".join(
        f"{CONVERSIONS[name]} runs {conversion_speed(timing, name)}{_caveat(report, name)}"
        for name in conversion_seconds(timing)
    )
    return f"Without a cascade, at batch {timing['batch_size']} (measured): {clauses}." if clauses else None


def _caveat(report: Figures, name: str) -> str:
    """Return a warning in brackets if a conversion may change the fallback's answers."""
    share = (report.get("copies") or {}).get(name, {}).get("disagreement")
    differing = "" if share is None else f"it differs on {percent(share)} of the test rows, "
    return f" ({differing}with no guarantee)" if name == "int8" or share else ""


def faster_rivals(report: Figures) -> list[Figures]:
    """Return the rivals that beat the cascade at the served batch size: certified ones first, by speed."""
    timing = served(report)
    seconds = timing.get("rival_seconds", {})
    to_beat = timing["cascade_seconds"]
    faster = [rival for rival in _within_budget(report) if seconds.get(rival["name"], math.inf) < to_beat]
    return sorted(faster, key=lambda rival: (not rival["certified"], seconds[rival["name"]]))


def smaller_rivals(report: Figures) -> list[Figures]:
    """Return the rivals that need fewer MACs than the cascade: certified ones first, by MACs."""
    if is_judged_by_time(report):
        return []
    smaller = [rival for rival in _within_budget(report) if rival["mac_ratio"] > report["test"]["mac_ratio"]]
    return sorted(smaller, key=lambda rival: (not rival["certified"], -rival["mac_ratio"]))


def _within_budget(report: Figures) -> list[Figures]:
    """Return the rivals that are certified, or that meet the budget on the test rows without a fallback."""
    budget = budget_of(report)
    rivals = report["rivals"] or []
    return [row for row in rivals if row["certified"] or (row["alone"] and row[budget.key] <= budget.limit)]


def rival_lines(report: Figures) -> list[str]:
    """Say whether the cascade or the best certified rival wins: by time at each batch size, then by MACs."""
    if not (certified := [rival for rival in report["rivals"] if rival["certified"]]):
        return ["No rival could be certified."]
    lines = []
    own = "the cascade" if report["test"]["stages"] else "this model"
    for row in sorted(report["latency"], key=lambda row: row is not served(report)):
        if seconds := row.get("rival_seconds"):
            best = min((rival["name"] for rival in certified), key=seconds.__getitem__)
            (least, winner), (more, loser) = sorted([(row["cascade_seconds"], own), (seconds[best], best)])
            lines.append(
                f"By time at batch {row['batch_size']}, {winner} wins: "
                f"{times(more / least)} faster than {loser}{', the best certified rival' * (loser == best)}."
            )
    smallest = max(certified, key=lambda rival: rival["mac_ratio"])
    ratios = [(report["test"]["mac_ratio"], own), (smallest["mac_ratio"], smallest["name"])]
    (most, winner), (less, loser) = sorted(ratios, key=lambda pair: -pair[0])
    return [*lines, f"By MACs, {winner} wins: a ratio of {times(most)}, against {times(less)} for {loser}."]


def rival_speed(timing: Figures, name: str | None) -> str:
    """Return a rival's speed-up over the fallback. The name None stands for the run's own cascade."""
    seconds = timing["cascade_seconds"] if name is None else timing.get("rival_seconds", {}).get(name)
    return times(timing["fallback_seconds"] / seconds) if seconds else NOTHING

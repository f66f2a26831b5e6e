"""The cascade beside what a user could run in its place: the rivals, and plain copies of the fallback."""

import math
from collections.abc import Iterator

from neuroevo.report.formats import NOTHING, against, percent, times
from neuroevo.report.reading import Figures, budget_of, has_copies, served

COPIES = {"float": "the same model in onnxruntime alone", "int8": "its int8 copy alone"}


def drawbacks(report: Figures) -> Iterator[str]:
    """A clause for whatever beats the cascade."""
    timing = served(report)
    for name, seconds in copy_seconds(timing).items():
        if (lead := timing["cascade_seconds"] / seconds) > 1:
            subject = "the fallback in onnxruntime alone" if name == "float" else "a plain int8 copy"
            yield f"{subject} is faster ({times(lead)} faster than this model{_caveat(report, name)})"
    for rival in faster_rivals(report)[:1]:
        lead = times(timing["cascade_seconds"] / timing["rival_seconds"][rival["name"]])
        yield f"a rival is faster ({_named(rival, f'{lead} faster than this model')})"
    for rival in smaller_rivals(report)[:1]:
        saving = f"{times(rival['mac_ratio'])} fewer than the fallback"
        yield f"a rival needs fewer MACs ({_named(rival, saving)})"


def _named(rival: Figures, figure: str) -> str:
    return f"{rival['name']}: {figure}{'' if rival['certified'] else ', uncertified'}"


def copy_seconds(timing: Figures) -> dict[str, float]:
    """Of the plain copies that were timed at this batch size."""
    seconds = timing.get("copy_seconds") or {}
    return {name: seconds[name] for name in COPIES if seconds.get(name)}


def copy_speed(timing: Figures, name: str) -> str:
    seconds = copy_seconds(timing).get(name)
    return against(timing["fallback_seconds"] / seconds, "faster", "slower") if seconds else NOTHING


def copies_line(report: Figures) -> str | None:
    """What a change of runtime gains with no cascade, which is not the cascade's to claim."""
    timing = served(report)
    clauses = [
        f"{COPIES[name]}: {copy_speed(timing, name)}{_caveat(report, name)}" for name in copy_seconds(timing)
    ]
    if not clauses:
        return None
    return f"Against the fallback at batch {timing['batch_size']}, {'; '.join(clauses)} (measured)."


def _caveat(report: Figures, name: str) -> str:
    share = (report.get("copies") or {}).get(name, {}).get("disagreement")
    differing = "" if share is None else f", differing on {percent(share)} of the test rows"
    return f"{differing}, with no guarantee" if name == "int8" or share else ""


def faster_rivals(report: Figures) -> list[Figures]:
    """Than the cascade, at the batch size that leads; the best first."""
    timing = served(report)
    seconds = timing.get("rival_seconds", {})
    faster = [one for one in _fair(report) if seconds.get(one["name"], math.inf) < timing["cascade_seconds"]]
    return sorted(faster, key=lambda rival: (not rival["certified"], seconds[rival["name"]]))


def smaller_rivals(report: Figures) -> list[Figures]:
    """Those that need fewer MACs than the cascade, if it set out to save MACs; the best first."""
    if has_copies(report):
        return []
    smaller = [one for one in _fair(report) if one["mac_ratio"] > report["test"]["mac_ratio"]]
    return sorted(smaller, key=lambda rival: (not rival["certified"], -rival["mac_ratio"]))


def _fair(report: Figures) -> list[Figures]:
    """The rivals that are certified, or keep to the budget alone on the test rows."""
    budget, rivals = budget_of(report), report["rivals"] or []
    return [one for one in rivals if one["certified"] or (one["alone"] and one[budget.key] <= budget.limit)]


def rival_lines(report: Figures) -> list[str]:
    """Who wins by time, at each batch size, and then by MACs."""
    if not (certified := [rival for rival in report["rivals"] if rival["certified"]]):
        return ["No rival could be certified."]
    lines, own = [], "the cascade" if report["test"]["stages"] else "this model"
    for row in sorted(report["latency"], key=lambda row: row is not served(report)):
        if seconds := row.get("rival_seconds"):
            best = min((rival["name"] for rival in certified), key=seconds.__getitem__)
            ranked = sorted([(row["cascade_seconds"], own), (seconds[best], best)])
            (least, winner), (more, loser) = ranked
            lines.append(
                f"By time at batch {row['batch_size']}, {winner} wins: "
                f"{times(more / least)} faster than {loser}{', the best certified rival' * (loser == best)}."
            )
    smallest, ratio = max(certified, key=lambda rival: rival["mac_ratio"]), report["test"]["mac_ratio"]
    (most, winner), (less, loser) = sorted(
        [(ratio, own), (smallest["mac_ratio"], smallest["name"])], key=lambda pair: -pair[0]
    )
    return [*lines, f"By MACs, {winner} wins: a ratio of {times(most)}, against {times(less)} for {loser}."]


def rival_speed(timing: Figures, name: str | None) -> str:
    """How many times faster than the fallback a rival's cascade ran; the run's own, for None."""
    seconds = timing["cascade_seconds"] if name is None else timing.get("rival_seconds", {}).get(name)
    return times(timing["fallback_seconds"] / seconds) if seconds else NOTHING

"""The few large figures under the page's verdict."""

from typing import Any, NamedTuple

from neuroevo.report import verdict
from neuroevo.report.formats import against, count, metric, points
from neuroevo.report.result import Result


class Tile(NamedTuple):
    title: str
    basis: str  # counted, measured or modelled
    value: str
    detail: str


def tiles(result: Result) -> dict[str, Any]:
    report = result.report
    test, timing, energy = report["test"], verdict.served(report), report["energy"]
    own, guarantee = test["cascade"], report["guarantee"]
    seconds, joules = metric(timing["cascade_seconds"], "s"), metric(energy["cascade_joules"], "J")
    # The folds' models are not the one that is saved.
    macs = f"{count(test['stages'][0]['macs'] if test['folds'] else own['macs_per_sample'])} MACs"
    if test["fallback"] and test["stages"]:
        budget = (
            f"the budget is {100 * guarantee['max_added_error']:g}"
            if guarantee["certified"]
            else "with no bound"
        )
        error = Tile("Added error", "measured", f"{points(test['added_error'])} points", budget)
        compute = (
            against(test["mac_ratio"], "less", "more"),
            f"{macs} against {count(test['fallback']['macs_per_sample'])}",
        )
        time = verdict.speed(timing), f"{seconds} against {metric(timing['fallback_seconds'], 's')}"
        saved = against(energy["fallback_joules"] / energy["cascade_joules"], "less", "more")
        used = saved, f"{joules} against {metric(energy['fallback_joules'], 'J')}"
    else:
        low, high = (verdict.score(report, end) for end in own["error_interval"] or (None, None))
        detail = "of the fallback alone" if test["fallback"] else f"95% interval {low} to {high}"
        title = "Test error" if report["task"]["classes"] else "RMSE"
        error = Tile(title, "measured", verdict.score(report, own["error"]), detail)
        compute, used = (macs, "per sample"), (joules, "per sample")
        time = seconds, f"per batch, on {report['device']}"
    return {
        "tiles": [
            Tile(f"Time at batch {timing['batch_size']}", "measured", *time),
            error,
            Tile("Compute", "counted", *compute),
            Tile("Energy", "modelled" if energy["source"] == "model" else "measured", *used),
        ]
    }

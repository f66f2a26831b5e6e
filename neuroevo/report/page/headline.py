"""The few large figures under the page's verdict."""

from typing import Any, NamedTuple

from neuroevo.report import reading, verdict
from neuroevo.report.formats import against, count, metric
from neuroevo.report.result import Result


class Tile(NamedTuple):
    title: str
    basis: str  # counted, measured or modelled
    value: str
    detail: str


def tiles(result: Result) -> dict[str, Any]:
    report = result.report
    test, timing, energy = report["test"], reading.served(report), report["energy"]
    own, guarantee = test["cascade"], report["guarantee"]
    seconds, joules = metric(timing["cascade_seconds"], "s"), metric(energy["cascade_joules"], "J")
    # The folds' models are not the one that is saved.
    macs = f"{count(test['stages'][0]['macs'] if test['folds'] else own['macs_per_sample'])} MACs"
    if test["fallback"] and test["stages"]:
        budget = reading.budget_of(report)
        limit = f"the budget is {100 * budget.limit:g}{'%' * budget.is_disagreement}"
        bound = limit if guarantee["certified"] else "with no bound"
        error = Tile(budget.name.capitalize(), "measured", budget.written(test), bound)
        compute = (
            against(test["mac_ratio"], "less", "more"),
            f"{macs} against {count(test['fallback']['macs_per_sample'])}",
        )
        if reading.has_copies(report):
            compute = (
                f"{count(own['macs_per_sample'] / test['fallback']['macs_per_sample'] * 100)}% of the MACs",
                "with copies as stages, go by the time",
            )
        time = reading.speed(timing), f"{seconds} against {metric(timing['fallback_seconds'], 's')}"
        saved = against(energy["fallback_joules"] / energy["cascade_joules"], "less", "more")
        used = saved, f"{joules} against {metric(energy['fallback_joules'], 'J')}"
    else:
        low, high = (verdict.score(report, end) for end in own["error_interval"] or (None, None))
        detail = "of the fallback alone" if test["fallback"] else f"95% interval {low} to {high}"
        title = "Test error" if report["task"]["classes"] else "RMSE"
        error = Tile(title, "measured", verdict.score(report, own["error"]), detail)
        if test["fallback"] and own["error"] is None:
            error = Tile("Disagreement", "measured", "none", "the fallback answers every row")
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

"""The few large figures under the page's verdict."""

from typing import Any, NamedTuple

from neuroevo.report import reading, verdict
from neuroevo.report.formats import against, count, metric
from neuroevo.report.result import Result


class Tile(NamedTuple):
    """One large figure, with its title above it and a detail below."""

    title: str
    basis: str  # counted, measured or modelled
    value: str
    detail: str


def tiles(result: Result) -> dict[str, Any]:
    """Return the tiles for time, error, compute and energy. They compare with the fallback if they can."""
    report = result.report
    test, energy = report["test"], report["energy"]
    timing = reading.served(report)
    own = test["cascade"]
    seconds, joules = metric(timing["cascade_seconds"], "s"), metric(energy["cascade_joules"], "J")
    # After cross-validation, the test figures describe the folds' models and not the saved one.
    macs = f"{count(test['stages'][0]['macs'] if test['folds'] else own['macs_per_sample'])} MACs"
    if test["fallback"] and test["stages"]:
        budget = reading.budget_of(report)
        limit = f"the budget is {100 * budget.limit:g}{'%' * budget.is_disagreement}"
        bound = limit if report["guarantee"]["certified"] else "with no guarantee"
        error = Tile(budget.name.capitalize(), "measured", budget.written(test), bound)
        fallback_macs = test["fallback"]["macs_per_sample"]
        compute = against(test["mac_ratio"] or 1, "less", "more"), f"{macs} against {count(fallback_macs)}"
        if test["mac_ratio"] is None:
            compute = "unknown", "the fallback's operations cannot be counted"
        elif reading.has_compressed_stages(report) and test["mac_ratio"] < 10:  # or it would round to 0%
            share = count(own["macs_per_sample"] / fallback_macs * 100)
            compute = f"{share}% of the MACs", "judge compressed models by their time"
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
        compute = macs, "per sample"
        used = joules, "per sample"
        time = seconds, f"per batch, on {report['device']}"
    return {
        "tiles": [
            Tile(f"Time at batch {timing['batch_size']}", "measured", *time),
            error,
            Tile("Compute", "counted", *compute),
            Tile("Energy", "modelled" if energy["source"] == "model" else "measured", *used),
        ]
    }

"""What the run came to: one sentence, and the few figures that back it."""

from typing import Any, NamedTuple

from neuroevo.report.page.formats import against, count, metric, number, percent, points, times
from neuroevo.report.result import Result

SIMPLER = {"linear": "a linear model", "last_value": "repeating the last value"}


class Tile(NamedTuple):
    title: str
    basis: str  # counted, measured or modelled
    value: str
    detail: str


def headline(result: Result) -> dict[str, Any]:
    report = result.report
    if report["test"]["fallback"]:
        sentence, tiles = cascade_verdict(report), _cascade_tiles(report)
    else:
        sentence, tiles = model_verdict(report), _model_tiles(report)
    return {**report, "sentence": sentence, "tiles": tiles}


def better_rivals(report: dict[str, Any]) -> list[dict[str, Any]]:
    """Those that save more than the cascade: the certified, then any that keep to the budget alone."""
    budget, ratio = report["guarantee"]["max_added_error"], report["test"]["mac_ratio"]
    better = [
        rival
        for rival in report["rivals"] or []
        if (rival["certified"] or (rival["alone"] and rival["added_error"] <= budget))
        and rival["mac_ratio"] > ratio
    ]
    return sorted(better, key=lambda rival: (not rival["certified"], -rival["mac_ratio"]))


def cascade_verdict(report: dict[str, Any]) -> str:
    test, better = report["test"], better_rivals(report)
    slow = [row for row in report["latency"] if row["cascade_seconds"] > row["fallback_seconds"]]
    drawbacks = []
    if not test["stages"]:
        sentence = (
            "No evolved stage was certified, so the saved model is the fallback alone and saves nothing"
        )
    else:
        sentence = (
            f"The cascade needs {against(test['mac_ratio'], 'fewer', 'more')} MACs than the fallback, with "
            f"{percent(test['cascade']['error'])} test error against its {percent(test['fallback']['error'])}"
        )
        if not report["guarantee"]["certified"]:
            drawbacks.append("nothing bounds the added error")
        elif test["added_error"] > report["guarantee"]["max_added_error"]:
            drawbacks.append("on these rows the added error is over the budget")
        if slow:
            slower = times(slow[-1]["cascade_seconds"] / slow[-1]["fallback_seconds"])
            drawbacks.append(f"it runs {slower} slower at batch {slow[-1]['batch_size']}")
    if better:
        rival = better[0]
        how = "" if rival["certified"] else ", uncertified"
        drawbacks.append(
            f"a rival does better ({rival['name']}: {times(rival['mac_ratio'])} fewer MACs{how})"
        )
    elif report["rivals"] and test["stages"] and not drawbacks:
        sentence += ", and no rival saves more within the budget"
    return f"{sentence}; but {', and '.join(drawbacks)}." if drawbacks else f"{sentence}."


def model_verdict(report: dict[str, Any]) -> str:
    test, has_classes = report["test"], bool(report["task"]["classes"])
    own, written = test["cascade"], percent if has_classes else number
    if own["deferred"] == test["samples"]:
        return "The model answered none of the test rows."
    where = f"in {test['folds']}-fold cross-validation" if test["folds"] else "on the test rows"
    key = "weighted_error" if "weighted_error" in own else "error"
    score = (
        f"{percent(own[key])} {key.replace('_', ' ')}"
        if has_classes
        else f"an RMSE of {number(own['error'])}"
    )
    sentence = f"The model has {score} {where}"
    if own["deferred"]:
        sentence += f" and leaves {percent(own['deferred'] / test['samples'])} unanswered"

    errors = {
        label: test["compared"][name][key] for name, label in SIMPLER.items() if name in test["compared"]
    }
    label = min(errors, key=errors.__getitem__)
    if errors[label] < own[key]:
        return f"{sentence}; {label} does better, with {written(errors[label])}."
    if errors[label] == own[key]:
        return f"{sentence}; {label} does as well."
    if own["deferred"]:
        return f"{sentence}; {label}, which answers every row, has {written(errors[label])}."
    doubt = (
        ", a lead within the noise" if key == "error" and errors[label] <= own["error_interval"][1] else ""
    )
    return f"{sentence}, against {written(errors[label])} for {label}{doubt}."


def _cascade_tiles(report: dict[str, Any]) -> list[Tile]:
    test, timing, energy = report["test"], report["latency"][-1], report["energy"]
    macs = [count(test[arm]["macs_per_sample"]) for arm in ("cascade", "fallback")]
    seconds = timing["cascade_seconds"], timing["fallback_seconds"]
    joules = energy["cascade_joules"], energy["fallback_joules"]
    budget = f"the budget is {100 * report['guarantee']['max_added_error']:g}"
    if not test["stages"]:
        return [
            Tile("Test error", "measured", percent(test["fallback"]["error"]), "of the fallback alone"),
            *_cost_tiles(report),
        ]
    return [
        Tile(
            "Compute",
            "counted",
            against(test["mac_ratio"], "less", "more"),
            f"{macs[0]} MACs against {macs[1]}",
        ),
        Tile(
            "Added error",
            "measured",
            f"{points(test['added_error'])} points",
            budget if report["guarantee"]["certified"] else "with no bound",
        ),
        Tile(
            f"Time at batch {timing['batch_size']}",
            "measured",
            against(seconds[1] / seconds[0], "faster", "slower"),
            f"{metric(seconds[0], 's')} against {metric(seconds[1], 's')}",
        ),
        Tile(
            "Energy",
            _energy_basis(energy),
            against(joules[1] / joules[0], "less", "more"),
            f"{metric(joules[0], 'J')} against {metric(joules[1], 'J')}",
        ),
    ]


def _model_tiles(report: dict[str, Any]) -> list[Tile]:
    own = report["test"]["cascade"]
    title, written = ("Error", percent) if report["task"]["classes"] else ("RMSE", number)
    low, high = own["error_interval"] or (None, None)
    interval = f"95% interval {written(low)} to {written(high)}"
    return [Tile(title, "measured", written(own["error"]), interval), *_cost_tiles(report)]


def _cost_tiles(report: dict[str, Any]) -> list[Tile]:
    test, timing, energy = report["test"], report["latency"][-1], report["energy"]
    # The folds' models are not the one that is saved.
    macs = test["stages"][0]["macs"] if test["folds"] else test["cascade"]["macs_per_sample"]
    return [
        Tile("Compute", "counted", f"{count(macs)} MACs", "per sample"),
        Tile(
            f"Time at batch {timing['batch_size']}",
            "measured",
            metric(timing["cascade_seconds"], "s"),
            f"per batch, on {report['device']}",
        ),
        Tile("Energy", _energy_basis(energy), metric(energy["cascade_joules"], "J"), "per sample"),
    ]


def _energy_basis(energy: dict[str, Any]) -> str:
    return "modelled" if energy["source"] == "model" else "measured"

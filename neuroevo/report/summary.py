"""The closing summary of a run, drawn from its report."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from neuroevo.core.progress import escaping_output
from neuroevo.report import wording

LABELS = {
    "linear": "linear model",
    "last_value": "last value",
    "combiner_best": "best member",
    "combiner_mean": "mean of members",
    "combiner_vote": "weighted vote",
    "combiner_gp": "GP formula, or mean if unproven",
}


@escaping_output()
def show(report: dict[str, Any], console: Console) -> None:
    test = report["test"]
    where = f"{test['folds']}-fold cross-validation" if test["folds"] else "test set"
    table = Table(
        box=box.SIMPLE_HEAD, title=Text(f"{report['task']['name']}: {where}, {test['samples']:,} rows")
    )
    lines = _cascade(report, table) if test["fallback"] else _alone(report, table)
    for column in table.columns[1:]:
        column.justify = "right"
    console.print()
    console.print(table)
    if report["rivals"]:
        console.print(wording.rivals_table(report["rivals"], test))
        console.print()
    for stage in test["stages"]:
        if stage["name"] == "ensemble":
            lines.append(f"Ensemble: {stage['formula']}")
        elif stage["name"].endswith("+"):
            lines.append(f"Stage {stage['name']} joins nets: {stage['formula']}")
    if report["rivals"] is not None:
        lines.append(wording.rivals_line(report["rivals"], test))
    for line in lines:
        console.print(Text(line))


def _cascade(report: dict[str, Any], table: Table) -> list[str]:
    test = report["test"]
    own, fallback, stages = test["cascade"], test["fallback"], test["stages"]
    for title in ("", "Error", "Correct", "Wrong", "Deferred", "MACs/sample"):
        table.add_column(title)
    behind = {name: own[name] - sum(stage[name] for stage in stages) for name in ("correct", "wrong")}
    for stage in [
        *stages,
        {"name": "fallback", **behind, "deferred": own["deferred"], "macs": fallback["macs_per_sample"]},
    ]:
        table.add_row(f"  {stage['name']}", "", *_counts(stage), f"{stage['macs']:,}")
    table.add_section()
    for name, arm in (("cascade", own), ("fallback alone", fallback)):
        table.add_row(name, f"{arm['error']:.2%}", *_counts(arm), f"{arm['macs_per_sample']:,.0f}")

    if not stages:
        return _guarantee(report["guarantee"], False) + _rates(own)
    ratio, left = test["mac_ratio"], stages[-1]["deferred"]
    wrong, n = sum(stage["wrong"] for stage in stages), test["samples"]
    lines = [
        f"Compute: {wording.against(ratio, 'fewer', 'more')} MACs than the fallback, "
        f"{1 - 1 / ratio:.1%} saved (counted).",
        wording.time_line(report["latency"]),
        wording.energy_line(report["energy"]),
        wording.search_line(report["search"]),
        f"Evolved stages: accuracy {1 - wrong / n:.2%}, completeness {1 - left / n:.2%}.",
        f"Added error on the test set: {100 * test['added_error']:+.2f} points.",
        *_guarantee(report["guarantee"], True),
    ]
    if report["guarantee"]["certified"] and test["added_error"] > report["guarantee"]["max_added_error"]:
        lines.append(
            "The test set's added error is over the budget: by chance, or because its rows are not drawn "
            "like the calibration rows. `neuroevo measure` can test that on more labelled data."
        )
    for name in report["guarantee"]["rare_classes"]:
        recalls = _percent(own["recall"][name]), _percent(fallback["recall"][name])
        lines.append(f"Recall of the rare class {name!r}: {recalls[0]}, against the fallback's {recalls[1]}.")
    return lines + _rates(own)


def _guarantee(guarantee: dict[str, Any], has_stages: bool) -> list[str]:
    dropped = guarantee["dropped"]
    lines = (
        [f"Dropped before calibration, as they did not pay as stages of their own: {', '.join(dropped)}."]
        if dropped
        else []
    )
    if not guarantee["certified"]:
        saved = "Nothing bounds the added error." if has_stages else "The saved model is the fallback alone."
        return [*lines, f"Uncertified: {guarantee['reason']}. {saved}"]
    promise = (
        f"Certified: with {100 * guarantee['confidence']:g}% confidence, the cascade's error is at most "
        f"{100 * guarantee['max_added_error']:g} points above the fallback's, on data drawn like the "
        f"{guarantee['calibration_samples']:,} calibration rows."
    )
    if guarantee["rare_classes"]:
        promise += f" No rare class loses more than {100 * guarantee['max_class_loss']:g} points of recall."
    return [*lines, promise]


def _alone(report: dict[str, Any], table: Table) -> list[str]:
    test, classes = report["test"], report["task"]["classes"]
    own, compared = test["cascade"], test["compared"]
    columns = (
        ("Error", "95% interval", "Correct", "Wrong", "Deferred")
        if classes
        else ("RMSE", "95% interval", "MAE")
    )
    for title in ("", *columns):
        table.add_column(title)
    is_ensemble = test["stages"][0]["name"] == "ensemble" or test["folds"]
    shown = {
        LABELS[name]: arm for name, arm in compared.items() if is_ensemble or not name.startswith("combiner")
    }
    for name, arm in {"this model": own, **shown}.items():
        if classes:
            low, high = arm["error_interval"]
            table.add_row(name, f"{arm['error']:.2%}", f"{low:.2%} to {high:.2%}", *_counts(arm))
        elif arm["error"] is not None:
            low, high = arm["error_interval"]
            table.add_row(name, f"{arm['error']:.4g}", f"{low:.4g} to {high:.4g}", f"{arm['mae']:.4g}")

    lines = [f"Cost of the saved model: {test['stages'][0]['macs']:,} MACs per sample (counted)."]
    lines.append(wording.time_line(report["latency"]))
    if classes:
        lines.append(f"Accuracy {own['accuracy']:.2%}, completeness {own['completeness']:.2%}.")
    elif own["deferred"]:
        lines.append(
            f"{own['deferred']:,} rows lie far outside the training range; they got no answer, "
            "and every line of the table leaves them out."
        )
    if own["deferred"] and classes:
        lines.append("The other rows of the table answer every sample, so their errors are of a harder job.")
    key = "weighted_error" if "weighted_error" in own else "error"
    if key != "error":
        lines.append(f"Weighted error: {own[key]:.2%}; the linear model's is {compared['linear'][key]:.2%}.")
    for name in ("linear", "last_value"):
        if name in compared and own[key] is not None and compared[name][key] < own[key]:
            lines.append(f"The {LABELS[name]} does better on these rows.")
    if test["folds"]:
        lines.append("The saved model was fitted afresh on all the rows.")
    return lines + _rates(own)


def _rates(arm: dict[str, Any]) -> list[str]:
    if not (rates := arm.get("rates")):
        return []
    figures = ", ".join(f"{name.upper()} {_percent(rates[name])}" for name in ("tpr", "tnr", "ppv", "npv"))
    return [f"For {rates['positive']!r}, among the rows answered: {figures}."]


def _counts(arm: dict[str, Any]) -> list[str]:
    return [f"{arm[name]:,}" for name in ("correct", "wrong", "deferred")]


def _percent(share: float | None) -> str:
    return "undefined" if share is None else f"{share:.1%}"

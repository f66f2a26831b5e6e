"""What a run came to, in the sentences and figures that the summary, the page and `measure` all show."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from neuroevo.report.formats import (
    NOTHING,
    against,
    count,
    counted,
    formula,
    metric,
    number,
    percent,
    points,
    times,
)

Figures = Mapping[str, Any]  # report.json, or a part of it

SIMPLER = {"linear": "a linear model", "last_value": "repeating the last value"}
LABELS = {
    "linear": "linear model",
    "last_value": "last value",
    "combiner_best": "best member",
    "combiner_mean": "mean of members",
    "combiner_vote": "weighted vote",
    "combiner_gp": "GP formula, or mean if unproven",
}


def sentence(report: Figures) -> str:
    """The whole verdict in one sentence, with whatever speaks against the model."""
    return _cascade_sentence(report) if report["test"]["fallback"] else _model_sentence(report)


def served(report: Figures) -> Figures:
    """The timing that leads: at `serve.batch_size` or, in a report without one, at the largest batch."""
    size = (report.get("cost") or {}).get("batch_size")
    return next((row for row in report["latency"] if row["batch_size"] == size), report["latency"][-1])


def _cascade_sentence(report: Figures) -> str:
    test, timing, drawbacks = report["test"], served(report), []
    if not test["stages"]:
        cause = "was certified" if report["guarantee"].get("test") else "paid for itself"
        claim = f"No stage {cause}, so the saved model is the fallback alone and saves nothing"
        if timing["cascade_seconds"] > 1.1 * timing["fallback_seconds"]:
            drawbacks.append(f"its checks make it {speed(timing)} than calling the fallback yourself")
    else:
        claim = (
            f"At batch {timing['batch_size']} the cascade runs {speed(timing)} than the fallback and needs "
            f"{against(test['mac_ratio'], 'fewer', 'more')} MACs, with "
            f"{percent(test['cascade']['error'])} test error against its {percent(test['fallback']['error'])}"
        )
        if not report["guarantee"]["certified"]:
            drawbacks.append("nothing bounds the added error")
        if _over_budget(report):
            drawbacks.append("on these rows the added error is over the budget")
        others = [row for row in report["latency"] if row is not timing]
        if slow := [row for row in others if row["cascade_seconds"] > row["fallback_seconds"]]:
            drawbacks.append(f"it runs {speed(slow[-1])} at batch {slow[-1]['batch_size']}")
    for rival in faster_rivals(report)[:1]:
        lead = times(timing["cascade_seconds"] / timing["rival_seconds"][rival["name"]])
        drawbacks.append(f"a rival is faster ({_named(rival, f'{lead} faster than this model')})")
    for rival in smaller_rivals(report)[:1]:
        saving = f"{times(rival['mac_ratio'])} fewer than the fallback"
        drawbacks.append(f"a rival needs fewer MACs ({_named(rival, saving)})")
    if drawbacks:
        return f"{claim}; but {', and '.join(drawbacks)}."
    unbeaten = report["rivals"] and test["stages"]
    return f"{claim}, and no rival saves more within the budget." if unbeaten else f"{claim}."


def _named(rival: Figures, figure: str) -> str:
    return f"{rival['name']}: {figure}{'' if rival['certified'] else ', uncertified'}"


def _model_sentence(report: Figures) -> str:
    test, own = report["test"], report["test"]["cascade"]
    if own["deferred"] == test["samples"]:
        return "The model answered none of the test rows."
    key = "weighted_error" if "weighted_error" in own else "error"
    error = score(report, own[key])
    claim = f"{error} {key.replace('_', ' ')}" if report["task"]["classes"] else f"an RMSE of {error}"
    where = f"in {test['folds']}-fold cross-validation" if test["folds"] else "on the test rows"
    claim = f"The model has {claim} {where}"
    if own["deferred"]:
        claim += f" and leaves {percent(own['deferred'] / test['samples'])} unanswered"

    least, label = min((arm[key], SIMPLER[name]) for name, arm in test["compared"].items() if name in SIMPLER)
    if least < own[key]:
        return f"{claim}; {label} does better, with {score(report, least)}."
    if least == own[key]:
        return f"{claim}; {label} does as well."
    if own["deferred"]:
        return f"{claim}; {label}, which answers every row, has {score(report, least)}."
    doubt = ", a lead within the noise" if key == "error" and least <= own["error_interval"][1] else ""
    return f"{claim}, against {score(report, least)} for {label}{doubt}."


def score(report: Figures, error: float | None) -> str:
    """A share of wrong answers, or an RMSE."""
    return percent(error) if report["task"]["classes"] else number(error)


def promise(report: Figures) -> tuple[str, str]:
    """Of a run with a fallback: "Certified" and what that promises, or "Uncertified" and why."""
    guarantee = report["guarantee"]
    if not guarantee["certified"]:
        return "Uncertified", f"{guarantee['reason']}."
    rows, samples = report["rows"]["calibration"], guarantee["calibration_samples"]
    text = (
        f"with {100 * guarantee['confidence']:.8g}% confidence, the cascade's error is at most "
        f"{100 * guarantee['max_added_error']:g} points above the fallback's, on data drawn like the "
        f"{count(rows)} calibration rows."
    )
    if samples < rows:
        text += f" Copies, and rows of one group, counted once, which left {count(samples)}."
    if guarantee["rare_classes"]:
        text += f" No rare class loses more than {100 * guarantee['max_class_loss']:g} points of recall."
    return "Certified", text


def remarks(report: Figures) -> list[str]:
    """What else a reader must know to judge the figures."""
    test, guarantee, lines = report["test"], report["guarantee"], []
    own, classes = test["cascade"], report["task"]["classes"]
    if guarantee and guarantee["dropped"]:
        names = ", ".join(guarantee["dropped"])
        lines.append(f"Dropped before calibration, as they did not pay as stages of their own: {names}.")
    if guarantee and _over_budget(report):
        lines.append(
            "The test set's added error is over the budget: by chance, or because its rows are not drawn "
            "like the calibration rows. `neuroevo measure` can test that on more labelled data."
        )
    for name in guarantee["rare_classes"] if guarantee and test["stages"] else ():
        recall, alone = (percent(arm["recall"][name], 1) for arm in (own, test["fallback"]))
        lines.append(f"Recall of the rare class {name!r}: {recall}, against the fallback's {alone}.")
    if own["deferred"] and not test["fallback"]:
        lines.append(
            "The simpler models answer every row, so their errors are of a harder job."
            if classes
            else f"Far outside the training range, {counted(own['deferred'], 'row')} got no answer. "
            "Every model's score leaves them out."
        )
    if rates := own.get("rates"):
        shares = ", ".join(f"{key.upper()} {percent(rates[key], 1)}" for key in ("tpr", "tnr", "ppv", "npv"))
        lines.append(f"For {rates['positive']!r}, among the rows answered: {shares}.")
    if test["folds"]:
        lines.append("The folds' models gave the scores. The saved one was fitted afresh on all the rows.")
    return lines


def _over_budget(report: Figures) -> bool:
    guarantee = report["guarantee"]
    return guarantee["certified"] and report["test"]["added_error"] > guarantee["max_added_error"]


def stages_and_fallback(test: Figures) -> list[Figures]:
    """Each one's name, its MACs for a row, and the rows that it got right, got wrong and deferred."""
    stages, own = test["stages"], test["cascade"]
    rest = {key: own[key] - sum(stage[key] for stage in stages) for key in ("correct", "wrong")}
    macs = test["fallback"]["macs_per_sample"]
    return [*stages, {"name": "fallback", "macs": macs, **rest, "deferred": own["deferred"]}]


def formulas(test: Figures) -> dict[str, str]:
    """Of the stages that combine models, by name."""
    return {one["name"]: formula(one["formula"]) for one in test["stages"] if one["formula"] != one["name"]}


def compared_models(test: Figures) -> dict[str, Figures]:
    """The scores of a model with no fallback, and of the simpler ones, by their labels."""
    combined = test["stages"][0]["kind"] == "ensemble" or test["folds"]
    others = {LABELS[name]: arm for name, arm in test["compared"].items() if combined or name in SIMPLER}
    arms = {"this model": test["cascade"], **others}
    return {name: arm for name, arm in arms.items() if arm["error"] is not None}


def faster_rivals(report: Figures) -> list[Figures]:
    """Than the cascade, at the batch size that leads; the best first."""
    timing = served(report)
    seconds = timing.get("rival_seconds", {})
    faster = [one for one in _fair(report) if seconds.get(one["name"], math.inf) < timing["cascade_seconds"]]
    return sorted(faster, key=lambda rival: (not rival["certified"], seconds[rival["name"]]))


def smaller_rivals(report: Figures) -> list[Figures]:
    """Those that need fewer MACs than the cascade; the best first."""
    smaller = [one for one in _fair(report) if one["mac_ratio"] > report["test"]["mac_ratio"]]
    return sorted(smaller, key=lambda rival: (not rival["certified"], -rival["mac_ratio"]))


def _fair(report: Figures) -> list[Figures]:
    """The rivals that are certified, or keep to the budget alone on the test rows."""
    budget, rivals = report["guarantee"]["max_added_error"], report["rivals"] or []
    return [one for one in rivals if one["certified"] or (one["alone"] and one["added_error"] <= budget)]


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


def speed(timing: Figures) -> str:
    return against(timing["fallback_seconds"] / timing["cascade_seconds"], "faster", "slower")


def time_line(latency: Sequence[Figures]) -> str:
    figures = (
        f"{speed(row) if row['fallback_seconds'] else metric(row['cascade_seconds'], 's')} "
        f"at batch {row['batch_size']}"
        for row in latency
    )
    return f"Time: {', '.join(figures)} (measured)."


def modelled_line(report: Figures) -> str | None:
    """The cost model's time beside the clock's."""
    if not (cost := report.get("cost")) or not cost["modelled_seconds"]:
        return None
    own, alone, timing = cost["modelled_seconds"], cost["modelled_fallback_seconds"], served(report)
    return (
        f"A batch of {timing['batch_size']} takes {metric(timing['cascade_seconds'], 's')} against the "
        f"fallback's {metric(timing['fallback_seconds'], 's')} (measured); the cost model, of one CPU core, "
        f"gives {metric(own, 's')} against {metric(alone, 's')} (modelled)."
    )


def compute_line(report: Figures) -> str:
    line = f"Compute: {against(report['test']['mac_ratio'], 'fewer', 'more')} MACs"
    if operations := report.get("operations"):
        line += (
            f"; {against(operations['ratio'], 'fewer', 'more')} operations, which add biases, activations, "
            "margins and the guard's comparisons"
        )
    return f"{line} (counted)."


def energy_line(energy: Figures) -> str:
    own, alone = energy["cascade_joules"], energy["fallback_joules"]
    figure = f"{metric(own, 'J')} per sample"
    if alone:
        figure = f"{against(alone / own, 'less', 'more')}, {figure} against {metric(alone, 'J')}"
    if energy["source"] == "model":
        return (
            f"Energy: {figure} (modelled: the time at batch {energy['batch_size']}, at an assumed "
            f"{energy['assumed_watts']:g} W, as {energy['reason']})."
        )
    return (
        f"Energy: {figure} (measured by {energy['source'].upper()} at batch {energy['batch_size']}, "
        f"for {energy['covers']}, whose idle {energy['idle_watts']:.0f} W are included)."
    )


def repaid(predictions: int | None) -> str:
    return "never" if predictions is None else f"after {counted(predictions, 'prediction')}"


def score_lines(scores: Figures) -> list[str]:
    """The verdict of `neuroevo measure` on new labelled rows."""
    own, alone, budget = scores["cascade"], scores["fallback"], scores["budget"]
    line = f"On {count(scores['samples'])} labelled rows: error {percent(own['error'])}"
    line += f", against the fallback's {percent(alone['error'])}" if alone else ""
    lines = [line + (f"; {counted(own['deferred'], 'row')} got no answer." if own["deferred"] else ".")]
    if not budget:
        return lines
    low, high = budget["added_error_bounds"]
    lines.append(
        f"Added error: {points(budget['added_error'])} points; at least {points(low)} and at most "
        f"{points(high)}, each with {100 * budget['confidence']:.8g}% confidence."
    )
    endings = {
        "holds": "holds on these rows.",
        "broken": "is broken on these rows. Run again on data like them.",
        "undecided": "lies between those bounds: more rows are needed to tell.",
    }
    losing = budget["rare_classes_over_budget"]
    if not losing or low > budget["max_added_error"]:
        lines.append(f"The budget of {100 * budget['max_added_error']:g} points {endings[budget['verdict']]}")
    return lines + [
        f"The guarantee is broken for the rare class {name!r}: it loses too much recall." for name in losing
    ]

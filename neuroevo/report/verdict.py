"""The sentences that describe a run's result, for the summary, the page and `neuroevo measure`."""

from collections.abc import Sequence

from neuroevo.data.tables.names import listing
from neuroevo.measure.scores import verdict_lines
from neuroevo.report import comparisons
from neuroevo.report.formats import against, count, counted, metric, number, percent, points
from neuroevo.report.reading import (
    SIMPLER,
    Figures,
    budget_of,
    counted_operations,
    has_compressed_stages,
    is_compressed,
    is_judged_by_time,
    served,
    speed,
)

ONLY_ANSWERS = "This covers only the answers, not the fallback's scores."
NOT_COVERED = {
    "classification": "This covers only the predicted class, not the fallback's scores.",
    "regression": "It does not bound how far off the other answers are.",
    "embedding": "It bounds neither the vectors' lengths, nor how far off the other answers are.",
    "ranking": "It covers neither the order of those documents, nor their scores.",
}
MAX_RARE = 3  # the most rare classes that get a line of their own


def sentence(report: Figures) -> str:
    """Return the run's result in one sentence, including anything that speaks against the model."""
    return _cascade_sentence(report) if report["test"]["fallback"] else _model_sentence(report)


def _cascade_sentence(report: Figures) -> str:
    test = report["test"]
    timing = served(report)
    drawbacks = []
    if not test["stages"]:
        cause = "was certified" if report["guarantee"].get("test") else "saved more than it cost"
        claim = f"No stage {cause}, so the saved model is the fallback alone and saves nothing"
        if timing["cascade_seconds"] > 1.1 * timing["fallback_seconds"]:
            drawbacks.append(f"its checks make it {speed(timing)} than calling the fallback yourself")
    else:
        claim = f"At batch {timing['batch_size']} the cascade runs {speed(timing)} than the fallback"
        if not is_judged_by_time(report):
            claim += f" and needs {against(test['mac_ratio'], 'fewer', 'more')} MACs"
        if (budget := budget_of(report)).is_disagreement:
            claim += f", differing from it on {percent(test['disagreement'])} of the test rows"
        if (error := test["cascade"]["error"]) is not None:
            claim += f", with {percent(error)} test error against its {percent(test['fallback']['error'])}"
        if not report["guarantee"]["certified"]:
            drawbacks.append(f"there is no guarantee on the {budget.name}")
        if _over_budget(report):
            drawbacks.append(f"on these rows the {budget.name} is over the budget")
        others = [row for row in report["latency"] if row is not timing]
        if slow := [row for row in others if row["cascade_seconds"] > row["fallback_seconds"]]:
            drawbacks.append(f"it runs {speed(slow[-1])} at batch {slow[-1]['batch_size']}")
    drawbacks += comparisons.drawbacks(report)
    if drawbacks:
        return f"{claim}; but {', and '.join(drawbacks)}."
    unbeaten = report["rivals"] and test["stages"]
    return f"{claim}, and no rival saves more within the budget." if unbeaten else f"{claim}."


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
    doubt = (
        ", a difference that may be chance" if key == "error" and least <= own["error_interval"][1] else ""
    )
    return f"{claim}, against {score(report, least)} for {label}{doubt}."


def score(report: Figures, error: float | None) -> str:
    """Write an error: a share of wrong answers for classification, or an RMSE for regression."""
    return percent(error) if report["task"]["classes"] else number(error)


def promise(report: Figures) -> tuple[str, str]:
    """Return "Certified" and what is guaranteed, or "Uncertified" and the reason. It needs a fallback."""
    guarantee = report["guarantee"]
    if not guarantee["certified"]:
        return "Uncertified", f"{guarantee['reason']}."
    rows, samples = report["rows"]["calibration"], guarantee["calibration_samples"]
    budget = budget_of(report)
    rare = guarantee["rare_classes"]
    text = f"with {100 * guarantee['confidence']:.8g}% confidence, " + (
        f"the cascade differs from the fallback on at most {100 * budget.limit:g}% of inputs drawn like the "
        f"log, of which {count(rows)} rows were kept for calibration."
        if budget.is_disagreement
        else f"the cascade's error is at most {100 * budget.limit:g} points above the fallback's, on data "
        f"drawn like the {count(rows)} calibration rows."
    )
    if samples < rows:
        text += f" They count as {count(samples)}, as duplicates, near-duplicates and groups count once."
    if differs_when := guarantee.get("differs_when"):
        text += f" An answer differs if {differs_when}."
    if rare and differs_when:
        loss = 100 * guarantee["max_class_loss"]
        text += (
            f" Of the rows to which the fallback gives a rare class ({listing(rare, 4)}), at most "
            f"{loss:g}% lose it."
        )
    elif rare and budget.is_disagreement:
        where = f"each of the {count(len(rare))} rare classes" if len(rare) > 1 else "the rare class"
        loss = 100 * guarantee["max_class_loss"]
        text += f" In {where}, the cascade changes at most {loss:g}% of the fallback's answers."
    elif rare:
        text += f" No rare class loses more than {100 * guarantee['max_class_loss']:g} points of recall."
    if uncovered := guarantee.get("uncovered_classes"):
        text += (
            f" For {count(uncovered)} of the {count(len(report['task']['classes']))} classes, the log has "
            "too few rows for a guarantee on that class alone."
        )
    if thin := guarantee.get("thin_classes"):
        verb = "is" if len(thin) == 1 else "are"
        text += f" As {listing(thin, 3)} {verb} also rare, no learned stage was allowed."
    return "Certified", f"{text} {NOT_COVERED.get(report['task']['kind'], ONLY_ANSWERS)}"


def remarks(report: Figures) -> list[str]:
    """Return the other sentences that a reader needs in order to judge the figures."""
    test, guarantee = report["test"], report["guarantee"]
    own = test["cascade"]
    lines = []
    independent = [model["kind"] for model in report["models"] if not is_compressed(model)]
    if guarantee and test["stages"] and "graph" not in independent:
        instead = "" if independent else ": every stage is a compressed version of the fallback"
        lines.append(f"No evolved net became a stage{instead}.")
    if guarantee and guarantee["dropped"]:
        names = ", ".join(guarantee["dropped"])
        lines.append(
            f"Dropped before calibration, because they saved too little as separate stages: {names}."
        )
    if guarantee and _over_budget(report):
        budget = budget_of(report)
        lines.append(
            f"The test set's {budget.name} is over the budget: by chance, or because its rows are not drawn "
            "like the calibration rows. `neuroevo measure` can test that on more "
            f"{'inputs' if budget.is_disagreement else 'labelled data'}."
        )
    if guarantee and guarantee["rare_classes"] and test["stages"]:
        lines += _rare_lines(report)
    if own["deferred"] and not test["fallback"]:
        lines.append(
            "The simpler models answer every row, including the hard ones that this model leaves out."
            if report["task"]["classes"]
            else f"{counted(own['deferred'], 'row')} lay far outside the training range and got no answer. "
            "Every model's score leaves them out."
        )
    if rates := own.get("rates"):
        shares = ", ".join(f"{key.upper()} {percent(rates[key], 1)}" for key in ("tpr", "tnr", "ppv", "npv"))
        lines.append(f"For {rates['positive']!r}, among the rows answered: {shares}.")
    if test["folds"]:
        lines.append("The scores come from one model for each fold. The saved model was fitted on all rows.")
    return lines


def _rare_lines(report: Figures) -> list[str]:
    """Return a sentence for each of the rare classes that do worst on the test rows."""
    test, names = report["test"], report["guarantee"]["rare_classes"]
    loss, lines = {}, {}
    for name in names:
        if budget_of(report).is_disagreement:
            loss[name] = test["disagreement_by_class"].get(name)
            figure = "Rows that lose" if report["guarantee"].get("differs_when") else "Disagreement on"
            lines[name] = f"{figure} the rare class {name!r}: {percent(loss[name], 1)}."
        else:
            own, alone = test["cascade"]["recall"][name], test["fallback"]["recall"][name]
            loss[name] = (alone or 0) - (own or 0)
            figures = f"{percent(own, 1)}, against the fallback's {percent(alone, 1)}"
            lines[name] = f"Recall of the rare class {name!r}: {figures}."
    worst = [lines[name] for name in sorted(names, key=lambda name: -(loss[name] or 0))[:MAX_RARE]]
    return worst + ["The other rare classes do no worse."] * (len(names) > MAX_RARE)


def _over_budget(report: Figures) -> bool:
    budget = budget_of(report)
    return report["guarantee"]["certified"] and report["test"][budget.key] > budget.limit


def outcome_lines(report: Figures) -> list[str]:
    """Say how much of the test set the stages answer, and how far they differ from the fallback."""
    test = report["test"]
    answered = percent(1 - test["stages"][-1]["deferred"] / test["samples"])
    lines = [f"The stages answer {answered} of the test rows."]
    if budget_of(report).is_disagreement:
        share, low, high = map(percent, (test["disagreement"], *test["disagreement_interval"]))
        lines.append(f"Disagreement on the test set: {share} (95% interval {low} to {high}).")
    else:
        wrong = percent(sum(stage["wrong"] for stage in test["stages"]) / test["samples"])
        lines.append(f"They give a wrong answer for {wrong} of the test rows.")
    if distance := test.get("distance"):
        figures = ", ".join(f"{name} {value:.3g}" for name, value in distance.items())
        lines.append(f"Distance from the fallback's answer: {figures}.")
    if test["added_error"] is not None:
        lines.append(f"Added error on the test set: {points(test['added_error'])} points.")
    return lines


def time_line(latency: Sequence[Figures]) -> str:
    """Give the speed-up at each batch size or, for a model with no fallback, its time."""
    figures = []
    for row in latency:
        figure = speed(row) if row["fallback_seconds"] else metric(row["cascade_seconds"], "s")
        figures.append(f"{figure} at batch {row['batch_size']}")
    return f"Time: {', '.join(figures)} (measured)."


def modelled_line(report: Figures) -> str | None:
    """Compare the measured time with the cost model's estimate. Return None if there is none."""
    if not (cost := report.get("cost")) or not cost["modelled_seconds"]:
        return None
    own, alone = cost["modelled_seconds"], cost["modelled_fallback_seconds"]
    timing = served(report)
    return (
        f"A batch of {timing['batch_size']} takes {metric(timing['cascade_seconds'], 's')} against the "
        f"fallback's {metric(timing['fallback_seconds'], 's')} (measured). The estimate for one CPU core "
        f"is {metric(own, 's')} against {metric(alone, 's')} (modelled)."
    )


def compute_line(report: Figures) -> str:
    """Say how many times fewer MACs and operations the cascade needs than the fallback."""
    if report["test"]["mac_ratio"] is None:
        return "Compute: the fallback's operations cannot be counted, so it is judged by its measured time."
    line = f"Compute: {against(report['test']['mac_ratio'], 'fewer', 'more')} MACs"
    if operations := counted_operations(report):
        line += (
            f"; {against(operations['ratio'], 'fewer', 'more')} operations, which also include biases, "
            "activations, margins and the range check"
        )
    advice = " A compressed model can save time without saving MACs, so judge it by the time."
    return f"{line} (counted).{advice if has_compressed_stages(report) else ''}"


def energy_line(energy: Figures) -> str:
    """Give the energy per sample, and how it was found, from the result of `measure_energy`."""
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
        f"for {energy['covers']}, including {energy['idle_watts']:.0f} W of idle power)."
    )


def repaid(predictions: int | None) -> str:
    """Say when the saving equals the cost of the search, from a figure of `payback`."""
    return "never repaid" if predictions is None else f"repaid after {counted(predictions, 'prediction')}"


def score_lines(scores: Figures) -> list[str]:
    """Describe the result of `new_rows.scored`: the error, the added error, and then the verdict."""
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
    subject = f"The budget of {100 * budget['max_added_error']:g} points"
    fix = "Run again on data like them."
    return lines + verdict_lines(budget, "added_error", subject, fix, "it loses too much recall")

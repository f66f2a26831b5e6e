"""What a run came to, in the sentences and figures that the summary, the page and `measure` all show."""

from collections.abc import Sequence

from neuroevo.data.tables.names import listing
from neuroevo.report import comparisons
from neuroevo.report.formats import against, count, counted, metric, number, percent, points
from neuroevo.report.reading import (
    SIMPLER,
    Figures,
    budget_of,
    counted_operations,
    has_copies,
    is_copy,
    served,
    speed,
)

MAX_RARE = 3  # rare classes that get a line each


def sentence(report: Figures) -> str:
    """The whole verdict in one sentence, with whatever speaks against the model."""
    return _cascade_sentence(report) if report["test"]["fallback"] else _model_sentence(report)


def _cascade_sentence(report: Figures) -> str:
    test, timing, drawbacks = report["test"], served(report), []
    if not test["stages"]:
        cause = "was certified" if report["guarantee"].get("test") else "paid for itself"
        claim = f"No stage {cause}, so the saved model is the fallback alone and saves nothing"
        if timing["cascade_seconds"] > 1.1 * timing["fallback_seconds"]:
            drawbacks.append(f"its checks make it {speed(timing)} than calling the fallback yourself")
    else:
        claim = f"At batch {timing['batch_size']} the cascade runs {speed(timing)} than the fallback"
        if not has_copies(report):
            claim += f" and needs {against(test['mac_ratio'], 'fewer', 'more')} MACs"
        if (budget := budget_of(report)).is_disagreement:
            claim += f", differing from it on {percent(test['disagreement'])} of the test rows"
        if (error := test["cascade"]["error"]) is not None:
            claim += f", with {percent(error)} test error against its {percent(test['fallback']['error'])}"
        if not report["guarantee"]["certified"]:
            drawbacks.append(f"nothing bounds the {budget.name}")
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
    budget, rare = budget_of(report), guarantee["rare_classes"]
    text = f"with {100 * guarantee['confidence']:.8g}% confidence, " + (
        f"the cascade differs from the fallback on at most {100 * budget.limit:g}% of inputs drawn like the "
        f"log, of which {count(rows)} rows were kept for calibration."
        if budget.is_disagreement
        else f"the cascade's error is at most {100 * budget.limit:g} points above the fallback's, on data "
        f"drawn like the {count(rows)} calibration rows."
    )
    if samples < rows:
        text += (
            f" Duplicates, near-duplicates and rows of one group counted once, which left {count(samples)}."
        )
    if rare and budget.is_disagreement:
        text += (
            f" Of the fallback's answers in {'each of ' * (len(rare) > 1)}{count(len(rare))} rare "
            f"class{'es' * (len(rare) > 1)}, it changes at most {100 * guarantee['max_class_loss']:g}%."
        )
    elif rare:
        text += f" No rare class loses more than {100 * guarantee['max_class_loss']:g} points of recall."
    if uncovered := guarantee.get("uncovered_classes"):
        text += (
            f" Single classes are not covered where the log has too few rows of them: {count(uncovered)} of "
            f"the {count(len(report['task']['classes']))} classes."
        )
    if thin := guarantee.get("thin_classes"):
        verb = "is" if len(thin) == 1 else "are"
        text += f" As {listing(thin, 3)} {verb} also rare, no learned stage was allowed."
    return "Certified", f"{text} Only the top class is kept, not the fallback's scores."


def remarks(report: Figures) -> list[str]:
    """What else a reader must know to judge the figures."""
    test, guarantee, lines = report["test"], report["guarantee"], []
    own, classes = test["cascade"], report["task"]["classes"]
    evolved = [model for model in report["models"] if model["kind"] == "graph" and not is_copy(model)]
    if guarantee and test["stages"] and not evolved:
        whose = ": the stages are copies of the fallback" if all(map(is_copy, report["models"])) else ""
        lines.append(f"No evolved net became a stage{whose}.")
    if guarantee and guarantee["dropped"]:
        names = ", ".join(guarantee["dropped"])
        lines.append(f"Dropped before calibration, as they did not pay as stages of their own: {names}.")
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


def _rare_lines(report: Figures) -> list[str]:
    """For the rare classes that fare worst on the test rows."""
    test, names = report["test"], report["guarantee"]["rare_classes"]
    if budget_of(report).is_disagreement:
        loss = test["disagreement_by_class"]
        lines = {
            name: f"Disagreement on the rare class {name!r}: {percent(loss.get(name), 1)}." for name in names
        }
    else:
        own, alone = test["cascade"]["recall"], test["fallback"]["recall"]
        loss = {name: (alone[name] or 0) - (own[name] or 0) for name in names}
        lines = {
            name: f"Recall of the rare class {name!r}: {percent(own[name], 1)}, "
            f"against the fallback's {percent(alone[name], 1)}."
            for name in names
        }
    worst = [lines[name] for name in sorted(names, key=lambda name: -loss.get(name, 0))[:MAX_RARE]]
    return worst + ["The other rare classes fare no worse."] * (len(names) > MAX_RARE)


def _over_budget(report: Figures) -> bool:
    budget = budget_of(report)
    return report["guarantee"]["certified"] and report["test"][budget.key] > budget.limit


def outcome_lines(report: Figures) -> list[str]:
    """How far a cascade with stages strays from its fallback, and from the labels if there are any."""
    test = report["test"]
    stages, budget, lines = test["stages"], budget_of(report), []
    completeness = 1 - stages[-1]["deferred"] / test["samples"]
    if budget.is_disagreement:
        low, high = map(percent, test["disagreement_interval"])
        lines += [
            f"The stages answer {percent(completeness)} of the test rows.",
            f"Disagreement on the test set: {budget.written(test)} (95% interval {low} to {high}).",
        ]
    else:
        accuracy = percent(1 - sum(stage["wrong"] for stage in stages) / test["samples"])
        lines.append(
            f"Stages before the fallback: accuracy {accuracy}, completeness {percent(completeness)}."
        )
    if test["added_error"] is not None:
        lines.append(f"Added error on the test set: {points(test['added_error'])} points.")
    return lines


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
    if operations := counted_operations(report):
        line += (
            f"; {against(operations['ratio'], 'fewer', 'more')} operations, which add biases, activations, "
            "margins and the guard's comparisons"
        )
    copies = " A copy of the fallback can save time without saving MACs, so go by the time."
    return f"{line} (counted).{copies * has_copies(report)}"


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

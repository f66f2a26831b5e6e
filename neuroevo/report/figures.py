"""Computing report.json: the figures of a run, of its rivals, and of the thresholds that were tried."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from neuroevo.cascade.answers import ScoredRows, answers_of
from neuroevo.cascade.assemble import Assembly, Guarantee
from neuroevo.cascade.cost import TimeCost
from neuroevo.cascade.models.frozen import Frozen
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.query_answers import admitted, answers_for
from neuroevo.cascade.routing import Answers, mean_macs, route
from neuroevo.core.batches import Batch
from neuroevo.data.log import batches_of, in_order, spans_of
from neuroevo.data.rows import Rows
from neuroevo.data.splits import Splits
from neuroevo.measure.energy import measure_energy
from neuroevo.measure.latency import measure_latency
from neuroevo.measure.operations import count_operations
from neuroevo.measure.scores import class_scores, share_interval, value_scores
from neuroevo.measure.search_cost import SearchCost, payback
from neuroevo.measure.workload import SHORT
from neuroevo.report.kinds import by_held_class, distance_figures
from neuroevo.report.outcomes import differing, scored_test, workload_of
from neuroevo.report.reading import LABELS
from neuroevo.runs.formats import FORMAT
from neuroevo.runs.kinds import KINDS
from neuroevo.runtimes.model import run_batched

CURVE_POINTS = 60
NEED_LABELS = ("error", "error_interval", "correct", "wrong", "accuracy", "recall")


class RivalCascade(NamedTuple):
    """A conventional small model in front of the run's fallback, for comparison with the cascade."""

    name: str
    family: str  # the kind of model, or "sequence" for several models in a row
    cascade: Cascade  # if it is not certified, the stages that were tried
    guarantee: Guarantee
    alone: bool = False  # whether the model answers every row, with no fallback


def build_report(
    assembly: Assembly,
    splits: Splits,
    outcomes: pd.DataFrame,
    search: SearchCost,
    rivals: Sequence[RivalCascade] | None,
    cost: TimeCost,
    copies: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Time the cascade, and return the contents of report.json.

    Args:
        assembly: The cascade, with its guarantee and the thresholds that calibration tried.
        splits: The rows of the run.
        outcomes: The result of `outcomes_on_test`.
        search: What the search cost.
        rivals: The rivals to compare with, or None if the user asked for none.
        cost: The run's cost model, which has the batch size at which the cascade will be served.
        copies: The whole fallback in its fastest runtime, under the names "float" and "int8".
    """
    cascade = assembly.cascade
    task = splits.task
    inputs = splits.by_input()
    documents = len(splits.validation) / len(inputs.validation)  # in a ranking, those of a query; otherwise 1
    batch_size = round(cost.batch_size / documents)
    if task.spec and copies:
        copies = {name: partial(_whole_scores, cascade, model) for name, model in copies.items()}
    rows = workload_of(cascade, splits, outcomes)
    test = _test_figures(cascade, splits, outcomes)
    # Any other rival would be served as the fallback alone, so it is not worth timing.
    timed = {rival.name: rival.cascade for rival in rivals or () if rival.guarantee.certified or rival.alone}
    latency = measure_latency(cascade, rows, SHORT._replace(served=batch_size), timed, copies)
    served = next(row for row in latency if row["batch_size"] == batch_size)
    is_certified = assembly.threshold_sets is not None
    saved_macs = (test["fallback"] or {}).get("macs_per_sample", 0) - test["cascade"]["macs_per_sample"]
    counts_operations = test["mac_ratio"] and not splits.test.queries
    return {
        "format": FORMAT,
        "task": {
            "name": task.name,
            "kind": task.spec.kind if task.spec else task.kind,
            "classes": list(task.classes),
            "notes": list(task.notes),
        },
        "rows": {name: len(getattr(inputs, name)) for name in ("train", "validation", "calibration")},
        "device": str(rows.x.device),
        "threads": torch.get_num_threads(),
        "guarantee": asdict(assembly.guarantee) if assembly.guarantee else None,
        "test": test,
        "operations": count_operations(cascade, rows) if counts_operations else None,
        "curve": curve(assembly, scored_test(splits, outcomes), cost) if is_certified else None,
        "rivals": rivals and [rival_figures(rival, scored_test(splits, outcomes)) for rival in rivals],
        "copies": _conversion_figures(cascade, copies, splits, outcomes) if copies else None,
        "models": [
            {"name": name, "kind": model.kind, "origin": str(stage.plan.origin), "macs": model.macs}
            | KINDS[model.kind].figures(model)
            for stage in cascade.stages
            for name, model in (stage.group.members if stage.group else ())
        ],
        "search": {**search._asdict(), "payback": payback(search, saved_macs, served)},
        "latency": latency,
        "energy": measure_energy(cascade, rows, served, SHORT),
    }


def _whole_scores(cascade: Cascade, model: nn.Module, batch: Batch) -> Tensor:
    """Return the scores of a conversion of the whole fallback, in the shape of the fallback's."""
    signature = cascade.signature
    return signature.output.scores_of(
        lambda rows: signature.output.of_stage(model(signature.for_stages(rows)), rows), batch
    )


def _conversion_figures(
    cascade: Cascade, copies: Mapping[str, nn.Module], splits: Splits, outcomes: pd.DataFrame
) -> dict[str, Any]:
    """Return how often the int8 fallback changes an answer. The float one is not tested.

    It differs only by rounding, which is not worth a pass over the rows.
    """
    figures: dict[str, Any] = {name: {"disagreement": None} for name in copies}
    if "int8" in copies and (spec := cascade.signature.spec):
        test = splits.test.by_input()
        assert test.scores is not None
        answers = (spec.decode(copies["int8"](batch)).cpu() for _, batch in batches_of(test.x))
        differs = spec.differing(in_order(list(answers), spans_of(test.x), -1), test.scores.cpu())
        figures["int8"]["disagreement"] = differs.double().mean().item()
    elif "int8" in copies:
        scores = run_batched(lambda batch: copies["int8"](cascade.signature.for_stages(batch)), splits.test.x)
        labels = cascade.signature.output.decode(scores).cpu().numpy()
        figures["int8"]["disagreement"] = float((labels != outcomes["fallback"]).mean())
    return figures


def _test_figures(cascade: Cascade, splits: Splits, outcomes: pd.DataFrame) -> dict[str, Any]:
    """Return the `test` part of the report."""
    task = splits.task
    folds = int(outcomes["fold"].max()) if "fold" in outcomes else None

    def scores(column: str) -> dict[str, Any]:
        predicted = np.zeros(len(outcomes)) if task.spec else outcomes[column].to_numpy()
        if not task.labelled:
            deferred = int((predicted < 0).sum())
            completeness = 1 - deferred / len(predicted)
            return dict.fromkeys(NEED_LABELS) | {"deferred": deferred, "completeness": completeness}
        target, cluster = outcomes["target"].to_numpy(), outcomes["cluster"].to_numpy()
        if task.classes:
            scores = class_scores(predicted, target, task.classes, task.positive, cluster)
            if "weight" in outcomes:
                wrong = (predicted >= 0) & (predicted != target)
                scores["weighted_error"] = float(np.average(wrong, weights=outcomes["weight"]))
            return scores
        # All models are scored on the rows that this model answers, so that they can be compared.
        predicted = np.where(np.isfinite(outcomes["prediction"]), predicted, np.nan)
        return value_scores(predicted, target, task.ordered, cluster)

    macs = float(outcomes["macs"].mean())
    own = scores("prediction") | {"macs_per_sample": macs}
    fallback = added_error = None
    has_macs = not isinstance(cascade.fallback, Frozen) or cascade.fallback.reading.has_macs
    if cascade.fallback is not None:
        documents_per_input = len(splits.test) / len(outcomes)  # 1, except in a ranking
        fallback_macs = round(cascade.fallback_macs * documents_per_input)
        fallback = scores("fallback") | {"macs_per_sample": fallback_macs}
        added_error = (own["wrong"] - fallback["wrong"]) / len(outcomes) if task.labelled else None
    return {
        "samples": len(outcomes),
        "folds": folds,
        "added_error": added_error,
        **_disagreement(cascade, splits.test, outcomes),
        **({"distance": distance_figures(outcomes)} if task.spec else {}),
        "mac_ratio": fallback["macs_per_sample"] / max(macs, 1) if fallback and has_macs else None,
        "cascade": own,
        "fallback": fallback,
        "stages": _stages(cascade, outcomes),
        "compared": {column: scores(column) for column in LABELS if column in outcomes},
    }


def _disagreement(cascade: Cascade, test: Rows, outcomes: pd.DataFrame) -> dict[str, Any]:
    """Return how often the cascade differs from the fallback: overall, and by the fallback's answer."""
    if cascade.fallback is None:
        return dict.fromkeys(("disagreement", "disagreement_interval", "disagreement_by_class"))
    differs = differing(outcomes, len(cascade.stages))
    if cascade.signature.spec:
        by_class = by_held_class(cascade, test, outcomes)["differing"].to_dict()
    else:
        by_class = differs.groupby(outcomes["fallback"]).mean().to_dict()
    return {
        "disagreement": float(differs.mean()),
        "disagreement_interval": share_interval(differs.to_numpy(), outcomes["cluster"].to_numpy()),
        "disagreement_by_class": {cascade.classes[label]: share for label, share in by_class.items()},
    }


def _stages(cascade: Cascade, outcomes: pd.DataFrame) -> list[dict[str, Any]]:
    """Describe each stage, and count what it did with the test rows."""

    def tally(number: int, column: str, same: str, other: str) -> dict[str, int | None]:
        if column == "fallback" and "differs" in outcomes:
            alike = ~outcomes["differs"]
        elif cascade.classes and column in outcomes:
            alike = outcomes["prediction"] == outcomes[column]
        else:
            return {same: None, other: None}
        alike = alike[outcomes["stage"] == number]
        return {same: int(alike.sum()), other: int((~alike).sum())}

    return [
        {
            "name": stage.name,
            "kind": stage.kind,
            "models": stage.model_names,
            "formula": stage.formula,
            "threshold": stage.threshold if np.isfinite(stage.threshold) else None,
            "macs": stage.macs,
            **tally(number, "target", "correct", "wrong"),
            **tally(number, "fallback", "agreed", "differed"),
            "deferred": int((outcomes["stage"] > number).sum()),
        }
        for number, stage in enumerate(cascade.stages)
    ]


def curve(assembly: Assembly, test: ScoredRows, cost: TimeCost) -> list[dict[str, Any]]:
    """Return the saving and the error on the test rows for each set of thresholds, from strict to loose.

    Only the point that is marked `chosen` has a guarantee.
    """
    cascade, guarantee, threshold_sets = assembly
    assert guarantee is not None and threshold_sets is not None
    answers = answers_for(cascade, test, threshold_sets)
    inside = admitted(cascade, test.rows.x).numpy()
    chosen = int((threshold_sets == [stage.threshold for stage in cascade.stages]).all(axis=1).argmax())
    shown = np.union1d(
        np.linspace(0, len(threshold_sets) - 1, CURVE_POINTS).round().astype(int), [chosen]
    ).tolist()
    return [
        _in_budget_terms(point(cascade, answers, inside, threshold_sets[index]), guarantee)
        | {"modelled_seconds": cost.through(cascade, answers.routed(threshold_sets[index]))}
        | {"chosen": index == chosen}
        for index in shown
    ]


def _in_budget_terms(figures: dict[str, float], guarantee: Guarantee) -> dict[str, Any]:
    """Rename the added error to disagreement if the labels are the fallback's answers."""
    if guarantee.max_disagreement is None:
        return figures
    return {**figures, "added_error": None, "disagreement": figures["added_error"]}


def point(cascade: Cascade, answers: Answers, inside: np.ndarray, thresholds: ArrayLike) -> dict[str, float]:
    """Return the added error, the MAC ratio and the deferred share that these thresholds would give.

    `inside` is the `[N]` mask of the rows that pass the range check.
    """
    harmed, rescued = answers.changes(thresholds)
    macs = mean_macs(answers.routed(thresholds), cascade.macs_by_stage, inside)
    return {
        "added_error": int(harmed.sum() - rescued.sum()) / len(harmed),
        "mac_ratio": cascade.fallback_macs / max(macs, 1),
        "deferred_share": answers.deferred_share(thresholds),
    }


def rival_figures(rival: RivalCascade, test: ScoredRows) -> dict[str, Any]:
    """Return a rival's entry in the run's report, and give its cascade a short report for serving.

    `accuracy` and `agreement` are those of the rival's last model when it answers every row.
    """
    cascade, guarantee = rival.cascade, rival.guarantee
    stages = cascade.stages
    thresholds = [stage.threshold for stage in stages]
    inside = run_batched(cascade.admits, test.rows.x).cpu().numpy()

    def served(answers: Answers) -> dict[str, float]:
        if guarantee.certified or rival.alone:
            return point(cascade, answers, inside, thresholds)
        return {"added_error": 0.0, "mac_ratio": 1.0, "deferred_share": 1.0}  # the fallback alone

    answers = answers_of(cascade, test)
    figures = _in_budget_terms(served(answers), guarantee)
    measure = "accuracy" if guarantee.max_disagreement is None else "agreement"
    own = {"accuracy": None, measure: float(answers.right[-1].mean())}
    if (truth := test.rows.truth) is not None:
        fallback_right = (test.rows.y.cpu() == truth.cpu()).numpy()
        labelled = answers_of(cascade, ScoredRows(replace(test.rows, y=truth), fallback_right))
        figures["added_error"] = served(labelled)["added_error"]
        own["accuracy"] = float(labelled.right[-1].mean())
    reached = route(answers.margin, thresholds)
    by_stage = [{"name": stage.name, "deferred": int((reached > n).sum())} for n, stage in enumerate(stages)]
    cascade.report = {
        "task": {"classes": list(cascade.classes)},
        "guarantee": asdict(guarantee),
        "test": {"samples": len(reached), **figures, "stages": by_stage},
    }
    return {
        "name": rival.name,
        "family": rival.family,
        "macs": sum(stage.macs for stage in stages),
        **own,
        "certified": guarantee.certified,
        **figures,
        "alone": rival.alone,
        "stages": [stage.name for stage in stages],
        "validation_macs": None if rival.alone else guarantee.validation_macs,
    }

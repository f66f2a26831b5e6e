"""report.json: the figures of a run, of its rivals, and of the thresholds that calibration walked."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import nn

from neuroevo.cascade.answers import ScoredRows, answers_of
from neuroevo.cascade.assemble import Assembly, Guarantee
from neuroevo.cascade.cost import TimeCost
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.routing import Answers, mean_macs, route
from neuroevo.data.log import typical
from neuroevo.data.splits import Splits
from neuroevo.data.task import Task
from neuroevo.measure.energy import measure_energy
from neuroevo.measure.latency import measure_latency
from neuroevo.measure.operations import count_operations
from neuroevo.measure.scores import class_scores, effective_rows, value_scores, wilson
from neuroevo.measure.search_cost import SearchCost, payback
from neuroevo.measure.workload import SHORT
from neuroevo.report.outcomes import differing, scored_test, workload_of
from neuroevo.runs.formats import FORMAT
from neuroevo.runs.kinds import KINDS
from neuroevo.runtimes.model import run_batched

COMPARED = ("linear", "last_value", "combiner_best", "combiner_mean", "combiner_vote", "combiner_gp")
POINTS = 60
NEED_LABELS = ("error", "error_interval", "correct", "wrong", "accuracy", "recall")


class RivalCascade(NamedTuple):
    name: str
    family: str  # that of a `Rival`, or sequence for several of them in a row
    cascade: Cascade  # if it is not certified, the stages that were tried
    guarantee: Guarantee
    alone: bool = False  # whether it answers every row


def build_report(
    assembly: Assembly,
    splits: Splits,
    outcomes: pd.DataFrame,
    search: SearchCost,
    rivals: Sequence[RivalCascade] | None,
    batch_size: int,
    copies: Mapping[str, nn.Module] | None = None,
) -> dict[str, Any]:
    cascade, task, rows = assembly.cascade, splits.task, workload_of(assembly.cascade, splits, outcomes)
    test = _test_figures(cascade, task, outcomes)
    latency = measure_latency(cascade, rows, SHORT._replace(served=batch_size), to_time(rivals or ()), copies)
    served = next(row for row in latency if row["batch_size"] == batch_size)
    is_certified = assembly.threshold_sets is not None
    saved_macs = cascade.fallback_macs - test["cascade"]["macs_per_sample"]
    return {
        "format": FORMAT,
        "task": {
            "name": task.name,
            "kind": task.kind,
            "classes": list(task.classes),
            "notes": list(task.notes),
        },
        "rows": {name: len(getattr(splits, name)) for name in ("train", "validation", "calibration")},
        "device": str(rows.x.device),
        "threads": torch.get_num_threads(),
        "guarantee": asdict(assembly.guarantee) if assembly.guarantee else None,
        "test": test,
        "operations": count_operations(cascade, rows) if test["fallback"] else None,
        "curve": curve(assembly, scored_test(splits, outcomes), batch_size) if is_certified else None,
        "rivals": rivals and [rival_figures(rival, scored_test(splits, outcomes)) for rival in rivals],
        "copies": _copy_figures(cascade, copies, splits, outcomes) if copies else None,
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


def _copy_figures(
    cascade: Cascade, copies: Mapping[str, nn.Module], splits: Splits, outcomes: pd.DataFrame
) -> dict[str, Any]:
    """The float copy differs only by rounding, which is not worth a pass over the rows."""
    figures: dict[str, Any] = {name: {"disagreement": None} for name in copies}
    if "int8" in copies:
        scores = run_batched(lambda batch: copies["int8"](cascade.for_stages(batch)), splits.test.x)
        answers = cascade.signature.output.decode(scores).cpu().numpy()
        figures["int8"]["disagreement"] = float((answers != outcomes["fallback"]).mean())
    return figures


def to_time(rivals: Sequence[RivalCascade]) -> dict[str, Cascade]:
    """Any other would be served as the fallback alone."""
    return {rival.name: rival.cascade for rival in rivals if rival.guarantee.certified or rival.alone}


def _test_figures(cascade: Cascade, task: Task, outcomes: pd.DataFrame) -> dict[str, Any]:
    folds = int(outcomes["fold"].max()) if "fold" in outcomes else None

    def scores(column: str) -> dict[str, Any]:
        predicted, cluster = outcomes[column].to_numpy(), outcomes["cluster"].to_numpy()
        if not task.labelled:
            deferred = int((predicted < 0).sum())
            return dict.fromkeys(NEED_LABELS) | {
                "deferred": deferred,
                "completeness": 1 - deferred / len(predicted),
            }
        target = outcomes["target"].to_numpy()
        if task.classes:
            scores = class_scores(predicted, target, task.classes, task.positive, cluster)
            if "weight" in outcomes:
                wrong = (predicted >= 0) & (predicted != target)
                scores["weighted_error"] = float(np.average(wrong, weights=outcomes["weight"]))
            return scores
        # Every arm is scored on the rows that this model answers, so that they can be compared.
        predicted = np.where(np.isfinite(outcomes["prediction"]), predicted, np.nan)
        return value_scores(predicted, target, task.ordered, cluster)

    macs = float(outcomes["macs"].mean())
    own = scores("prediction") | {"macs_per_sample": macs}
    fallback = (
        scores("fallback") | {"macs_per_sample": cascade.fallback_macs} if "fallback" in outcomes else None
    )
    return {
        "samples": len(outcomes),
        "folds": folds,
        "added_error": (own["wrong"] - fallback["wrong"]) / len(outcomes)
        if fallback and task.labelled
        else None,
        **_disagreement(cascade, outcomes),
        "mac_ratio": cascade.fallback_macs / max(macs, 1) if fallback else None,
        "cascade": own,
        "fallback": fallback,
        "stages": _stages(cascade, outcomes),
        "compared": {column: scores(column) for column in COMPARED if column in outcomes},
    }


def _disagreement(cascade: Cascade, outcomes: pd.DataFrame) -> dict[str, Any]:
    """The classes are the fallback's answers, and only those that it gave."""
    if "fallback" not in outcomes:
        return dict.fromkeys(("disagreement", "disagreement_interval", "disagreement_by_class"))
    differs = differing(outcomes, len(cascade.stages))
    share, evidence = (
        float(differs.mean()),
        effective_rows(differs.to_numpy(), outcomes["cluster"].to_numpy()),
    )
    by_class = differs.groupby(outcomes["fallback"]).mean().to_dict()
    return {
        "disagreement": share,
        "disagreement_interval": wilson(share * evidence, evidence),
        "disagreement_by_class": {cascade.classes[label]: own for label, own in by_class.items()},
    }


def _stages(cascade: Cascade, outcomes: pd.DataFrame) -> list[dict[str, Any]]:
    def tally(rows: pd.DataFrame, column: str, same: str, other: str) -> dict[str, int | None]:
        if not cascade.classes or column not in rows:
            return {same: None, other: None}
        alike = int((rows["prediction"] == rows[column]).sum())
        return {same: alike, other: len(rows) - alike}

    stages = []
    for number, stage in enumerate(cascade.stages):
        here = outcomes[outcomes["stage"] == number]
        stages.append(
            {
                "name": stage.name,
                "kind": stage.kind,
                "models": stage.model_names,
                "formula": stage.formula,
                "threshold": stage.threshold if np.isfinite(stage.threshold) else None,
                "macs": stage.macs,
                **tally(here, "target", "correct", "wrong"),
                **tally(here, "fallback", "agreed", "differed"),
                "deferred": int((outcomes["stage"] > number).sum()),
            }
        )
    return stages


def curve(assembly: Assembly, test: ScoredRows, batch_size: int) -> list[dict[str, Any]]:
    """Saving against the bounded figure, from strict to loose. Only the `chosen` point has a guarantee."""
    cascade, guarantee, settings = assembly
    assert guarantee is not None and settings is not None
    answers = answers_of(cascade, test, settings[0].tolist())
    inside = run_batched(cascade.admits, test.rows.x).cpu().numpy()
    chosen = int((settings == [stage.threshold for stage in cascade.stages]).all(axis=1).argmax())
    shown = np.union1d(np.linspace(0, len(settings) - 1, POINTS).round().astype(int), [chosen]).tolist()
    cost = TimeCost(batch_size, typical(test.rows.x))
    return [
        _named(point(cascade, answers, inside, settings[index]), guarantee)
        | {"modelled_seconds": cost.through(cascade, route(answers.margin, settings[index]))}
        | {"chosen": index == chosen}
        for index in shown
    ]


def _named(figures: dict[str, float], guarantee: Guarantee) -> dict[str, Any]:
    """Where the labels are the fallback's answers, the error that is added against them is disagreement."""
    if guarantee.max_disagreement is None:
        return figures
    return {**figures, "added_error": None, "disagreement": figures["added_error"]}


def point(cascade: Cascade, answers: Answers, inside: np.ndarray, thresholds: ArrayLike) -> dict[str, float]:
    """What `cascade` would do with these thresholds, on rows of which some are `inside` its guard."""
    harmed, rescued = answers.changes(thresholds)
    macs = mean_macs(route(answers.margin, thresholds), cascade.macs_by_stage, inside)
    return {
        "added_error": int(harmed.sum() - rescued.sum()) / len(inside),
        "mac_ratio": cascade.fallback_macs / max(macs, 1),
        "deferred_share": answers.deferred_share(thresholds),
    }


def rival_figures(rival: RivalCascade, test: ScoredRows) -> dict[str, Any]:
    """Its row in the run's report. The cascade gets a report of its own, with what serving reads in one.

    `accuracy` and `agreement` are those of the net, or the last of several, when it answers every row.
    """
    cascade, guarantee, stages = rival.cascade, rival.guarantee, rival.cascade.stages
    thresholds = [stage.threshold for stage in stages]
    inside = run_batched(cascade.admits, test.rows.x).cpu().numpy()

    def served(answers: Answers) -> dict[str, float]:
        if guarantee.certified or rival.alone:
            return point(cascade, answers, inside, thresholds)
        return {"added_error": 0.0, "mac_ratio": 1.0, "deferred_share": 1.0}  # the fallback alone

    answers = answers_of(cascade, test)
    figures, right = _named(served(answers), guarantee), float(answers.right[-1].mean())
    own = (
        {"accuracy": right} if guarantee.max_disagreement is None else {"accuracy": None, "agreement": right}
    )
    if (truth := test.rows.truth) is not None:
        fallback_right = (test.rows.y.cpu() == truth.cpu()).numpy()
        labelled = answers_of(cascade, ScoredRows(replace(test.rows, y=truth), fallback_right))
        figures["added_error"], own["accuracy"] = (
            served(labelled)["added_error"],
            float(labelled.right[-1].mean()),
        )
    reached = route(answers.margin, thresholds)
    by_stage = [{"name": one.name, "deferred": int((reached > n).sum())} for n, one in enumerate(stages)]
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

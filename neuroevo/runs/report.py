"""report.json: the figures of a run."""

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from neuroevo.cascade.assemble import Guarantee
from neuroevo.cascade.module import Cascade
from neuroevo.data.splits import Splits
from neuroevo.data.task import Task
from neuroevo.measure.energy import modelled_energy
from neuroevo.measure.latency import measure_latency
from neuroevo.nets.graph import Graph
from neuroevo.runs.scores import class_scores, value_scores
from neuroevo.runs.storage import FORMAT

COMPARED = ("linear", "last_value", "combiner_best", "combiner_mean", "combiner_vote", "combiner_gp")


def build_report(
    cascade: Cascade,
    guarantee: Guarantee | None,
    splits: Splits,
    outcomes: pd.DataFrame,
    search: dict[str, Any],
) -> dict[str, Any]:
    task, test = splits.task, _test_figures(cascade, splits.task, outcomes)
    reached_fallback = float((outcomes["stage"] == len(cascade.stages)).mean()) * cascade.fallback_macs
    sample = splits.test.x if len(splits.test) else splits.validation.x
    return {
        "format": FORMAT,
        "task": {
            "name": task.name,
            "kind": task.kind,
            "classes": list(task.classes),
            "notes": list(task.notes),
        },
        "rows": {name: len(getattr(splits, name)) for name in ("train", "validation", "calibration")},
        "device": str(sample.device),
        "guarantee": asdict(guarantee) if guarantee else None,
        "test": test,
        "models": [_described(name, model) for name, model in cascade.members],
        "search": search,
        "latency": measure_latency(cascade, sample),
        "energy": modelled_energy(
            test["cascade"]["macs_per_sample"] - reached_fallback,
            reached_fallback,
            cascade.fallback_macs or None,
        ),
    }


def _test_figures(cascade: Cascade, task: Task, outcomes: pd.DataFrame) -> dict[str, Any]:
    target, folds = outcomes["target"].to_numpy(), int(outcomes["fold"].max()) if "fold" in outcomes else None

    def scores(column: str) -> dict[str, Any]:
        predicted = outcomes[column].to_numpy()
        if task.classes:
            return class_scores(predicted, target, task.classes, task.positive)
        return value_scores(predicted, target, task.ordered)

    macs = float(outcomes["macs"].mean())
    own = scores("prediction") | {"macs_per_sample": macs}
    fallback = (
        scores("fallback") | {"macs_per_sample": cascade.fallback_macs} if "fallback" in outcomes else None
    )
    return {
        "samples": len(outcomes),
        "folds": folds,
        "added_error": (own["wrong"] - fallback["wrong"]) / len(outcomes) if fallback else None,
        "mac_ratio": cascade.fallback_macs / macs if fallback else None,
        "cascade": own,
        "fallback": fallback,
        "stages": _stages(cascade, outcomes),
        "compared": {column: scores(column) for column in COMPARED if column in outcomes},
    }


def _stages(cascade: Cascade, outcomes: pd.DataFrame) -> list[dict[str, Any]]:
    right, stages = outcomes["prediction"] == outcomes["target"], []
    for number, stage in enumerate(cascade.evolved):
        here = outcomes["stage"] == number
        stages.append(
            {
                "name": stage.name,
                "formula": stage.formula,
                "threshold": stage.threshold if np.isfinite(stage.threshold) else None,
                "macs": stage.macs,
                "correct": int((here & right).sum()) if cascade.classes else None,
                "wrong": int((here & ~right).sum()) if cascade.classes else None,
                "deferred": int((outcomes["stage"] > number).sum()),
            }
        )
    return stages


def _described(name: str, model: Any) -> dict[str, Any]:
    if not isinstance(model, Graph):
        return {"name": name, "kind": model.kind, "macs": model.macs}
    shape = {"hidden": model.n_hidden, "biases": len(model.bias), "inputs_read": len(model.inputs_read)}
    return {"name": name, "kind": "graph", "macs": model.macs, **shape}

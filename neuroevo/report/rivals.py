"""The rivals' figures on the test rows."""

from dataclasses import asdict
from typing import Any, NamedTuple

from neuroevo.cascade.assemble import Guarantee, ScoredRows, answers_of
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.routing import route
from neuroevo.report.figures import point


class RivalCascade(NamedTuple):
    name: str
    family: str  # linear, mlp, pruned_mlp, cnn, or sequence for several of them in a row
    cascade: Cascade  # if it is not certified, the stages that were tried
    guarantee: Guarantee
    alone: bool = False  # whether it answers every row


def rival_figures(rival: RivalCascade, test: ScoredRows) -> dict[str, Any]:
    """Its row in the run's report. The cascade gets a report of its own, with what serving reads in one.

    `accuracy` is that of the net, or the last of several, when it answers every row.
    """
    cascade, guarantee, stages = rival.cascade, rival.guarantee, rival.cascade.stages
    answers, thresholds = answers_of(cascade, test), [stage.threshold for stage in stages]
    figures = {"added_error": 0.0, "mac_ratio": 1.0, "deferred_share": 1.0}  # the fallback alone
    if guarantee.certified or rival.alone:
        figures = point(cascade, answers, cascade.guard(test.rows.x).cpu().numpy(), thresholds)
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
        "accuracy": float(answers.right[-1].mean()),
        "certified": guarantee.certified,
        **figures,
        "alone": rival.alone,
        "stages": [stage.name for stage in stages],
        "validation_macs": None if rival.alone else guarantee.validation_macs,
    }

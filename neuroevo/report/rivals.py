"""The rivals' figures on the test rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from neuroevo.cascade.assemble import Assembly, Components, ScoredRows, answers_of
from neuroevo.cascade.stage import StageSpec
from neuroevo.report.curve import point


class Entry(NamedTuple):
    name: str
    family: str  # linear, mlp, pruned_mlp, cnn, or sequence for several of them in a row
    plans: Sequence[StageSpec]
    assembly: Assembly | None  # None: it stands alone, with no fallback
    certified_alone: bool = False


class Rivals(NamedTuple):
    parts: Components
    entries: list[Entry]


def rival_figures(rivals: Rivals, test: ScoredRows) -> list[dict[str, Any]]:
    """`accuracy` is that of the net, or the last of several, when it answers every row."""
    parts, rows = rivals.parts, []
    trusted = parts.guard(test.rows.x).cpu().numpy()
    for name, family, plans, assembly, certified in rivals.entries:
        answers = answers_of(parts, plans, test)
        macs, validation_macs = sum(stage.macs for stage in parts.cascade(plans).evolved), None
        if assembly is None:
            added = int(test.fallback_right.sum() - answers.right[0].sum()) / len(trusted)
            figures = {"added_error": added, "mac_ratio": parts.fallback_macs / macs, "deferred_share": 0.0}
        else:
            assert assembly.guarantee is not None
            certified, validation_macs = assembly.guarantee.certified, assembly.guarantee.validation_macs
            figures = {"added_error": 0.0, "mac_ratio": 1.0, "deferred_share": 1.0}  # the fallback alone
            if certified:
                thresholds = [stage.threshold for stage in assembly.cascade.evolved]
                figures = point(assembly.cascade, answers, trusted, thresholds)
        rows.append(
            {
                "name": name,
                "family": family,
                "macs": macs,
                "accuracy": float(answers.right[-1].mean()),
                "certified": certified,
                **figures,
                "alone": assembly is None,
                "stages": [plan.name for plan in plans],
                "validation_macs": validation_macs,
            }
        )
    return rows

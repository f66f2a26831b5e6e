"""Reading report.json, for the summary, the page and the table of a sweep."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from neuroevo.cascade.stage import Origin
from neuroevo.report.formats import against, formula, percent, points
from neuroevo.runs.formats import origin_by_name

Figures = Mapping[str, Any]  # report.json, or a part of it

SIMPLER = {"linear": "a linear model", "last_value": "repeating the last value"}
# The columns of the outcomes that hold the answers of simpler models, each with the label that is shown.
LABELS = {
    "linear": "linear model",
    "last_value": "last value",
    "combiner_best": "best member",
    "combiner_mean": "mean of members",
    "combiner_vote": "weighted vote",
    "combiner_gp": "evolved formula (mean if no better)",
}


class BudgetTerms(NamedTuple):
    """The figure that a run's guarantee bounds, which is disagreement or added error, and its limit."""

    key: str  # the figure's key in the report's `test`, `curve` and `rivals`
    limit: float
    counts: tuple[str, str]  # the keys that count a stage's good and bad answers

    @property
    def is_disagreement(self) -> bool:
        """Whether the budget is on differences from the fallback, which needs no labels."""
        return self.key == "disagreement"

    @property
    def name(self) -> str:
        """The figure's name in a sentence."""
        return self.key.replace("_", " ")

    def written(self, figures: Figures) -> str:
        """Write the figure that `figures` holds, with its unit."""
        share = figures[self.key]
        return percent(share) if self.is_disagreement else f"{points(share)} points"


def budget_of(report: Figures) -> BudgetTerms:
    """Return the budget of a run that has a fallback."""
    guarantee = report["guarantee"]
    if limit := guarantee.get("max_disagreement"):
        return BudgetTerms("disagreement", limit, ("agreed", "differed"))
    return BudgetTerms("added_error", guarantee["max_added_error"], ("correct", "wrong"))


def bounds_disagreement(report: Figures) -> bool:
    """Return whether the run has a fallback, and a budget on how often the cascade may differ from it."""
    return bool(report["guarantee"]) and budget_of(report).is_disagreement


def is_compressed(model: Figures) -> bool:
    """Return whether this entry of the report's `models` is a compressed version of the fallback."""
    return (model.get("origin") or origin_by_name(model["name"])) != Origin.INDEPENDENT


def has_compressed_stages(report: Figures) -> bool:
    """Return whether any stage is a compressed version of the fallback.

    Such a stage may do as many MACs as the fallback, only faster, so MACs do not show what it saves.
    """
    return any(map(is_compressed, report.get("models", ())))


def is_judged_by_time(report: Figures) -> bool:
    """Return whether MACs do not show the saving: a stage is compressed, or the fallback's are unknown."""
    return has_compressed_stages(report) or bool(
        report["test"]["fallback"] and report["test"]["mac_ratio"] is None
    )


def counted_operations(report: Figures) -> Figures | None:
    """Return the counts of operations, or None if only the MACs of a compressed stage are known."""
    hidden = any(is_compressed(model) and model["kind"] != "graph" for model in report.get("models", ()))
    return None if hidden else report.get("operations")


def served(report: Figures) -> Figures:
    """Return the timing at `serve.batch_size`, or at the largest batch if the report names no size."""
    size = (report.get("cost") or {}).get("batch_size")
    return next((row for row in report["latency"] if row["batch_size"] == size), report["latency"][-1])


def speed(timing: Figures) -> str:
    """Return the cascade's speed against the fallback's, as in "4.4x faster"."""
    return against(timing["fallback_seconds"] / timing["cascade_seconds"], "faster", "slower")


def stages_and_fallback(report: Figures) -> list[Figures]:
    """Return the figures of each stage, followed by the same figures for the fallback.

    Each entry has a name, the MACs per row, the budget's two `counts`, and the number of deferred rows.
    """
    stages = report["test"]["stages"]
    whole = totals(report)["cascade"]
    rest = {key: whole[key] - sum(stage[key] for stage in stages) for key in budget_of(report).counts}
    macs = report["test"]["fallback"]["macs_per_sample"]
    return [*stages, {"name": "fallback", "macs": macs, **rest, "deferred": whole["deferred"]}]


def totals(report: Figures) -> dict[str, Figures]:
    """Return the test figures of the cascade and of the fallback alone, with `agreed` and `differed`."""
    test = report["test"]

    def with_counts(scores: Figures, differed: int) -> Figures:
        return {**scores, "agreed": test["samples"] - scores["deferred"] - differed, "differed": differed}

    cascade = with_counts(test["cascade"], sum(stage.get("differed", 0) for stage in test["stages"]))
    return {"cascade": cascade, "fallback alone": with_counts(test["fallback"], 0)}


def formulas(test: Figures) -> dict[str, str]:
    """Return the formula of each stage that combines several models, by the stage's name."""
    combining = (stage for stage in test["stages"] if stage["formula"].strip("`") != stage["name"])
    return {stage["name"]: formula(stage["formula"]) for stage in combining}


def compared_models(test: Figures) -> dict[str, Figures]:
    """Return the scores of a model that has no fallback and of the simpler models, by label."""
    combined = test["stages"][0]["kind"] == "ensemble" or test["folds"]
    others = {LABELS[key]: scores for key, scores in test["compared"].items() if combined or key in SIMPLER}
    models = {"this model": test["cascade"], **others}
    return {label: scores for label, scores in models.items() if scores["error"] is not None}

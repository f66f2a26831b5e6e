"""What the summary, the page and the sweep table all read out of report.json."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from neuroevo.cascade.stage import Origin
from neuroevo.report.formats import against, formula, percent, points
from neuroevo.runs.formats import origin_by_name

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


class BudgetTerms(NamedTuple):
    """What the guarantee of a run with a fallback is about."""

    key: str  # of that figure in `test`, in `curve` and in `rivals`
    limit: float
    counts: tuple[str, str]  # the keys of the rows that a stage answers well, and badly

    @property
    def is_disagreement(self) -> bool:
        return self.key == "disagreement"

    @property
    def name(self) -> str:
        return self.key.replace("_", " ")

    def written(self, figures: Figures) -> str:
        share = figures[self.key]
        return percent(share) if self.is_disagreement else f"{points(share)} points"


def budget_of(report: Figures) -> BudgetTerms:
    guarantee = report["guarantee"]
    if limit := guarantee.get("max_disagreement"):
        return BudgetTerms("disagreement", limit, ("agreed", "differed"))
    return BudgetTerms("added_error", guarantee["max_added_error"], ("correct", "wrong"))


def is_copy(model: Figures) -> bool:
    """Return whether this entry of the report's `models` is a compressed version of the fallback."""
    return (model.get("origin") or origin_by_name(model["name"])) != Origin.INDEPENDENT


def has_copies(report: Figures) -> bool:
    """A copy may do all of the fallback's MACs, each in less time, so MACs then do not show the saving."""
    return any(map(is_copy, report.get("models", ())))


def counted_operations(report: Figures) -> Figures | None:
    """Return the counts of operations, or None if only the MACs of a compressed stage are known."""
    hidden = any(is_copy(model) and model["kind"] != "graph" for model in report.get("models", ()))
    return None if hidden else report.get("operations")


def served(report: Figures) -> Figures:
    """The timing that leads: at `serve.batch_size` or, in a report without one, at the largest batch."""
    size = (report.get("cost") or {}).get("batch_size")
    return next((row for row in report["latency"] if row["batch_size"] == size), report["latency"][-1])


def speed(timing: Figures) -> str:
    return against(timing["fallback_seconds"] / timing["cascade_seconds"], "faster", "slower")


def stages_and_fallback(report: Figures) -> list[Figures]:
    """Each one's name, its MACs for a row, the budget's two `counts`, and the rows that it deferred."""
    test, counts = report["test"], budget_of(report).counts
    stages, whole = test["stages"], totals(report)["cascade"]
    rest = {key: whole[key] - sum(stage[key] for stage in stages) for key in counts}
    macs = test["fallback"]["macs_per_sample"]
    return [*stages, {"name": "fallback", "macs": macs, **rest, "deferred": whole["deferred"]}]


def totals(report: Figures) -> dict[str, Figures]:
    """Of the cascade and of the fallback alone: their figures, with the rows that agreed and differed."""
    test = report["test"]
    differed = sum(stage.get("differed", 0) for stage in test["stages"])
    return {
        name: {**arm, "agreed": test["samples"] - arm["deferred"] - rows, "differed": rows}
        for name, arm, rows in (
            ("cascade", test["cascade"], differed),
            ("fallback alone", test["fallback"], 0),
        )
    }


def formulas(test: Figures) -> dict[str, str]:
    """Of the stages that combine models, by name."""
    combining = (one for one in test["stages"] if one["formula"].strip("`") != one["name"])
    return {one["name"]: formula(one["formula"]) for one in combining}


def compared_models(test: Figures) -> dict[str, Figures]:
    """The scores of a model with no fallback, and of the simpler ones, by their labels."""
    combined = test["stages"][0]["kind"] == "ensemble" or test["folds"]
    others = {LABELS[name]: arm for name, arm in test["compared"].items() if combined or name in SIMPLER}
    arms = {"this model": test["cascade"], **others}
    return {name: arm for name, arm in arms.items() if arm["error"] is not None}

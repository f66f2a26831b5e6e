"""Where the test rows were answered, and where the MACs went."""

from typing import Any, NamedTuple

from neuroevo.report.result import Result


class Step(NamedTuple):
    name: str
    macs: int  # per row that reaches it
    correct: int
    wrong: int
    deferred: int
    spent: float  # its share of all the cascade's MACs


def stages(result: Result) -> dict[str, Any] | None:
    test, outcomes = result.report["test"], result.outcomes
    if not test["fallback"]:
        return None
    evolved, fallback_macs, total = test["stages"], result.cascade.fallback_macs, outcomes["macs"].sum()
    fell_back = outcomes["stage"] == len(evolved)
    # A row far outside the training range goes straight to the fallback.
    entered = outcomes["stage"][outcomes["macs"] > fallback_macs * fell_back]
    steps = [
        Step(
            **{key: stage[key] for key in ("name", "macs", "correct", "wrong", "deferred")},
            spent=stage["macs"] * (entered >= number).sum() / total,
        )
        for number, stage in enumerate(evolved)
    ]
    correct, wrong = (
        test["cascade"][key] - sum(stage[key] for stage in evolved) for key in ("correct", "wrong")
    )
    spent = fallback_macs * fell_back.sum() / total
    steps.append(Step("fallback", fallback_macs, correct, wrong, test["cascade"]["deferred"], spent))
    return {"steps": steps, "rows": len(outcomes), "test": test}

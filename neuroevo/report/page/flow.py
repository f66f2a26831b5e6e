"""Where the test rows were answered, and where the MACs went."""

from typing import Any

from neuroevo.report.result import Result
from neuroevo.report.verdict import stages_and_fallback


def stages(result: Result) -> dict[str, Any] | None:
    """A step's `spent` is its share of all the cascade's MACs."""
    test, outcomes = result.report["test"], result.outcomes
    if not test["fallback"]:
        return None
    steps, fell_back = stages_and_fallback(test), outcomes["stage"] == len(test["stages"])
    # A row far outside the training range goes straight to the fallback.
    entered = outcomes["stage"][outcomes["macs"] > steps[-1]["macs"] * fell_back]
    reached = [*((entered >= number).sum() for number in range(len(steps) - 1)), fell_back.sum()]
    total = outcomes["macs"].sum()
    return {
        "steps": [{**step, "spent": step["macs"] * n / total} for step, n in zip(steps, reached, strict=True)]
    }

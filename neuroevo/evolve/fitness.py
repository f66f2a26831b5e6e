"""What the searches on rows minimise."""

from dataclasses import dataclass

from neuroevo.core.errors import InputError
from neuroevo.evolve.objectives import (
    CLASS_OBJECTIVES,
    CascadeCost,
    Objective,
    ObjectiveSettings,
    OwnObjective,
    SquaredError,
)

MADE_FOR_DONT_KNOW = ("competitive", "soft_competitive", "arithmetic")


@dataclass(frozen=True)
class Fitness:
    """`objective` on training rows, plus a price on size."""

    objective: Objective
    judge: Objective  # chooses champions, on validation rows
    mac_price: float = 0.0
    input_price: float = 0.0


def objectives_for(
    classes: tuple[str, ...], settings: ObjectiveSettings, allowed_wrong: float | None = None
) -> tuple[Objective, Objective]:
    """The objective and the judge. A certified cascade's stage may get the share `allowed_wrong` wrong."""
    scoring, cost = settings.scoring, None
    objective: Objective
    if not classes:
        if settings != ObjectiveSettings(scoring=scoring if callable(scoring) else "auto"):
            raise InputError(
                "The objective settings, which experiment=gradient_free and classic_neat set too, are for "
                "classes. Regression minimises the squared error."
            )
        objective = SquaredError()
    else:
        if scoring == "cascade_cost" and allowed_wrong is None:
            raise InputError("objective.scoring=cascade_cost needs a fallback, and certify=true.")
        dont_know = scoring in MADE_FOR_DONT_KNOW if settings.dont_know is None else settings.dont_know
        cost = None if allowed_wrong is None else CascadeCost(classes, dont_know, settings, allowed_wrong)
        if not callable(scoring) and scoring in CLASS_OBJECTIVES:
            objective = CLASS_OBJECTIVES[scoring](classes, dont_know, settings)
        else:
            usual = CLASS_OBJECTIVES["competitive" if dont_know else "cross_entropy"]
            objective = cost or usual(classes, dont_know, settings)
    if callable(scoring):
        objective = OwnObjective(scoring, objective)
    return objective, cost or objective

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
    """The objective on training rows, plus penalties for the size of a net."""

    objective: Objective
    judge: Objective  # the objective that chooses the champions, on validation rows
    mac_penalty: float = 0.0  # the penalty for each multiply-accumulate, that is, each edge
    input_penalty: float = 0.0  # the penalty for each input that a net reads


def objectives_for(
    classes: tuple[str, ...], settings: ObjectiveSettings, allowed_wrong: float | None = None
) -> tuple[Objective, Objective]:
    """Return the objective for training rows and the one that chooses champions on validation rows.

    Args:
        classes: The names of the classes, or none for regression.
        settings: The user's choice of scoring.
        allowed_wrong: In a certified cascade, the share of rows that a stage may answer wrongly.
    """
    scoring = settings.scoring
    cost = None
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

"""From the settings and the kind of task to what the searches minimise."""

from typing import NamedTuple

from neuroevo.core.errors import InputError
from neuroevo.evolve.evaluator import Fitness
from neuroevo.evolve.objectives import CLASS_OBJECTIVES, CascadeCost, ObjectiveSettings, SquaredError

MADE_FOR_DONT_KNOW = ("competitive", "soft_competitive", "arithmetic")


class Prices(NamedTuple):
    """What size adds to a loss."""

    mac: float
    input: float = 0.0


def make_goal(
    classes: tuple[str, ...], settings: ObjectiveSettings, prices: Prices, allowed_wrong: float | None
) -> Fitness:
    """`allowed_wrong` is the share of rows that a stage may get wrong; None outside a certified cascade."""
    if not classes:
        if settings != ObjectiveSettings():
            raise InputError(
                "The objective settings, which experiment=gradient_free and classic_neat set too, are for "
                "classes. Regression minimises the squared error."
            )
        return Fitness(
            objective=SquaredError(), judge=SquaredError(), mac_price=prices.mac, input_price=prices.input
        )

    scoring = settings.scoring
    if scoring == "auto":
        alone = "competitive" if settings.dont_know else "cross_entropy"
        scoring = alone if allowed_wrong is None else "cascade_cost"
    if scoring == "cascade_cost" and allowed_wrong is None:
        raise InputError("objective.scoring=cascade_cost needs a fallback, and certify=true.")
    dont_know = scoring in MADE_FOR_DONT_KNOW if settings.dont_know is None else settings.dont_know
    cost = None if allowed_wrong is None else CascadeCost(classes, dont_know, settings, allowed_wrong)
    objective = (
        cost
        if cost and scoring == "cascade_cost"
        else CLASS_OBJECTIVES[scoring](classes, dont_know, settings)
    )
    return Fitness(
        objective=objective, judge=cost or objective, mac_price=prices.mac, input_price=prices.input
    )

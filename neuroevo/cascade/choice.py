"""Choosing the stages, and the list of thresholds to certify, on validation rows."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch

from neuroevo.cascade.cost import MacCost, StageCost, costs_in_turn, mean_cost, reaching
from neuroevo.cascade.harm import flip_chance, harm_chance
from neuroevo.cascade.routing import route
from neuroevo.runtimes.cost import Cost

SETTINGS, RETREATS = 600, 12
ROUNDING = 1e-5  # of the largest margin: closer ones may change places in another batch or runtime
NEAR_TIE = 1e-4  # of the largest margin: all that an exact copy of the fallback must defer
GAP_SHARE = (3 - 5**0.5) / 2  # half-way between two margins of evenly spaced inputs there is often a third


class Option(NamedTuple):
    """A possible stage, as it does on the validation rows."""

    price: StageCost
    margin: np.ndarray  # [N]
    harmed: np.ndarray  # [N]: wrong where the fallback is right, or the chance of that
    noise: float | None = None  # of a close copy of the fallback, as `flip_chance` takes it

    @property
    def is_exact(self) -> bool:
        """Whether it is the fallback but for rounding."""
        return self.noise is not None and self.noise <= ROUNDING * self.margin.max()


class Outcome(NamedTuple):
    thresholds: np.ndarray
    harm: float  # expected rate


class Choice(NamedTuple):
    stages: tuple[int, ...]  # positions in the options; empty if none pays
    settings: np.ndarray  # [settings, stages], from strict to loose
    saves: np.ndarray  # [settings]: whether each costs less than the fallback alone, on the validation rows
    expected: np.ndarray  # [N]: the stage that answers each of those, at the harm rate aimed for


def _chance(option: Option, margin: np.ndarray) -> np.ndarray:
    if option.noise is not None:
        return flip_chance(margin, option.noise)
    return harm_chance(torch.from_numpy(margin[None]), torch.from_numpy(option.harmed[None]))[0].numpy()


class _Planner:
    """A sequence of stages is weighed at `costs`: those of one row more, at each stage and the fallback."""

    def __init__(self, options: Sequence[Option], fallback: Cost, batch_size: int) -> None:
        self.options, self.fallback, self.batch_size = options, fallback, batch_size
        self.margin = np.stack([option.margin for option in options]).astype(np.float64)
        self.chance = np.stack(list(map(_chance, options, self.margin)))
        self.surest = [np.argsort(-row, kind="stable")[: (row > 0).sum()] for row in self.margin]

    def prices(self, stages: tuple[int, ...]) -> list[Cost]:
        return [*costs_in_turn([self.options[stage].price for stage in stages]), self.fallback]

    def routed(self, stages: tuple[int, ...], thresholds: np.ndarray) -> np.ndarray:
        return route(self.margin[list(stages)], thresholds)

    def cost(self, stages: tuple[int, ...], thresholds: np.ndarray) -> float:
        return mean_cost(self.prices(stages), self.routed(stages, thresholds), self.batch_size)

    def costs(self, stages: tuple[int, ...], harm: float) -> list[float]:
        """A call's cost falls on fewer rows the later it comes, so a rough plan must first say how few."""
        costs = [one.row + one.call / self.batch_size for one in self.prices(stages)]
        if not self.fallback.call:
            return costs
        rough = self.at_price(stages, costs, self.price_for(stages, costs, harm, 6)).thresholds
        shares = reaching(self.routed(stages, rough), len(costs))
        return [
            one.marginal(share, self.batch_size)
            for one, share in zip(self.prices(stages), shares, strict=True)
        ]

    def at_price(self, stages: tuple[int, ...], costs: list[float], price: float) -> Outcome:
        """The thresholds that minimise cost + `price` x expected harms, set from the last stage back."""
        cost, harm = np.full(self.margin.shape[1], float(costs[-1])), np.zeros(self.margin.shape[1])
        thresholds = []
        for stage, own in zip(stages[::-1], costs[-2::-1], strict=True):
            rows = self.surest[stage]
            gain = np.cumsum(cost[rows] + price * (harm[rows] - self.chance[stage, rows]))
            threshold = self.margin[stage, rows[gain.argmax()]] if gain.max(initial=0) > 0 else np.inf
            answers = self.margin[stage] >= threshold
            cost, harm = own + cost * ~answers, np.where(answers, self.chance[stage], harm)
            thresholds.append(threshold)
        return Outcome(np.array(thresholds[::-1]), float(harm.mean()))

    def price_for(self, stages: tuple[int, ...], costs: list[float], harm: float, steps: int = 14) -> float:
        low, high = np.log(costs[-1]) + np.array([-1.0, 16.0])
        for _ in range(steps):
            middle = (low + high) / 2
            harmful = self.at_price(stages, costs, np.exp(middle)).harm > harm
            low, high = (middle, high) if harmful else (low, middle)
        return float(np.exp(high))

    def aimed(self, stages: tuple[int, ...], harm: float) -> np.ndarray:
        """The cheapest thresholds with this expected rate of harm."""
        costs = self.costs(stages, harm)
        return self.at_price(stages, costs, self.price_for(stages, costs, harm)).thresholds

    def retreats(self, stage: int, threshold: float) -> np.ndarray:
        """Still stricter thresholds, at which it answers ever more of those rows, beginning with none.

        The validation rows may have hidden a stage's confident mistakes. Then only that stage should suffer,
        and not the whole cascade. A close copy's noise is known well enough to need no retreat.
        """
        margins = self.margin[stage, self.surest[stage]]
        if self.options[stage].noise is not None:
            return np.full(RETREATS, threshold)
        return np.append(np.inf, margins)[np.arange(RETREATS) * (margins >= threshold).sum() // RETREATS]

    def in_gap(self, stage: int, thresholds: np.ndarray) -> np.ndarray:
        """Each moved down into the next gap between margins, so that no input's route hangs on rounding."""
        margins = np.append(self.margin[stage, self.surest[stage]], 0)
        gaps = -np.diff(margins)
        wide = np.flatnonzero((gaps > ROUNDING * margins[0]) | (margins[1:] == 0))
        places = np.append(margins[wide] - GAP_SHARE * gaps[wide], np.inf)
        if self.options[stage].is_exact and len(wide):  # it may answer below every margin that was seen
            places[-2] = min(places[-2], NEAR_TIE * margins[0])
        return np.where(thresholds < np.inf, places[np.searchsorted(-margins[wide], -thresholds)], np.inf)


def expected_costs(
    options: Sequence[Option], fallback: Cost, model: MacCost, harm_rates: Sequence[float]
) -> list[float]:
    """Of a row, through all the options in their order."""
    planner, stages = _Planner(options, fallback, model.batch_size), tuple(range(len(options)))
    return [planner.cost(stages, planner.aimed(stages, rate)) for rate in harm_rates]


def choose_stages(
    options: Sequence[Option],
    fallback: Cost,
    alone: float,
    model: MacCost,
    harm_rate: float,
    max_stages: int,
) -> Choice:
    """The sequence, cheap to dear, with the least expected cost at `harm_rate`. It must beat `alone`."""
    planner = _Planner(options, fallback, model.batch_size)
    order = sorted(
        range(len(options)), key=lambda one: (options[one].price.eager, sum(planner.prices((one,))[0]))
    )
    best, aimed, least = tuple[int, ...](), np.zeros(0), alone
    for length in range(1, max_stages + 1):
        for stages in combinations(order, length):
            thresholds = planner.aimed(stages, harm_rate)
            if (score := planner.cost(stages, thresholds) * (1 + model.stage_gain) ** length) < least:
                best, aimed, least = stages, thresholds, score
    # If few validation rows get that far, a compiled copy seems to save nothing, but it never costs either.
    # And where no stage beats the bare fallback, any exact copy may still beat handing the rows on to it.
    for one in order if len(best) < max_stages else ():
        if options[one].is_exact and not (
            best and (options[one].price.eager or options[best[-1]].noise is not None)
        ):
            wrapped = fallback.mean(1, model.batch_size)
            if planner.prices((one,))[0].mean(1, model.batch_size) < wrapped:
                best, aimed, alone = (*best, one), np.append(aimed, 0), alone if best else wrapped
                break
    if not best:
        return Choice((), np.zeros((0, 0)), np.zeros(0, bool), np.zeros(planner.margin.shape[1], int))

    costs = planner.costs(best, harm_rate)
    prices = np.geomspace(planner.price_for(best, costs, harm_rate / 100), costs[-1] / 2, SETTINGS)
    settings = np.minimum.accumulate([planner.at_price(best, costs, price).thresholds for price in prices])
    settings = np.r_[np.column_stack(list(map(planner.retreats, best, settings[0]))), settings]
    settings = np.column_stack([planner.in_gap(*pair) for pair in zip(best, settings.T, strict=True)])
    settings = settings[np.append(True, (settings[1:] != settings[:-1]).any(axis=1))]
    saves = np.array([planner.cost(best, row) < alone for row in settings])
    return Choice(best, settings, saves, planner.routed(best, aimed))

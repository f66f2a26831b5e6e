"""Choosing the stages, and the list of thresholds to certify, on validation rows."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch

from neuroevo.cascade.harm import harm_chance
from neuroevo.cascade.routing import Work, mean_macs, route, stage_macs

STAGE_GAIN = 0.1  # a further stage must lower the expected MACs by this share, as routing takes time too
SETTINGS = 600
ROUNDING = 1e-5  # of the largest margin: closer ones may change places in another batch or runtime
GAP_SHARE = (3 - 5**0.5) / 2  # half-way between two margins of evenly spaced inputs there is often a third


class Option(NamedTuple):
    """A possible stage, as it does on the validation rows."""

    work: Work
    margin: np.ndarray  # [N]
    harmed: np.ndarray  # [N]: wrong where the fallback is right


class Outcome(NamedTuple):
    thresholds: np.ndarray
    macs: float  # expected per sample
    harm: float  # expected rate


class Choice(NamedTuple):
    stages: tuple[int, ...]  # positions in the options; empty if none pays
    settings: np.ndarray  # [settings, stages], from strict to loose
    macs: np.ndarray  # [settings]: the mean cost of each on the validation rows
    expected_macs: float  # at the harm rate aimed for


class _Planner:
    def __init__(self, options: Sequence[Option], fallback_macs: int) -> None:
        self.options, self.fallback_macs = options, fallback_macs
        self.margin = np.stack([option.margin for option in options]).astype(np.float64)
        harmed = np.stack([option.harmed for option in options])
        self.chance = harm_chance(torch.from_numpy(self.margin), torch.from_numpy(harmed)).numpy()
        self.surest = [np.argsort(-row, kind="stable")[: (row > 0).sum()] for row in self.margin]

    def costs(self, stages: tuple[int, ...]) -> list[int]:
        return stage_macs(self.options[stage].work for stage in stages)

    def at_price(self, stages: tuple[int, ...], price: float) -> Outcome:
        """The thresholds that minimise MACs + `price` x expected harms, set from the last stage back."""
        macs, harm = np.full(self.margin.shape[1], float(self.fallback_macs)), np.zeros(self.margin.shape[1])
        thresholds = []
        for stage, cost in zip(stages[::-1], self.costs(stages)[::-1], strict=True):
            rows = self.surest[stage]
            gain = np.cumsum(macs[rows] + price * (harm[rows] - self.chance[stage, rows]))
            threshold = self.margin[stage, rows[gain.argmax()]] if gain.max(initial=0) > 0 else np.inf
            answers = self.margin[stage] >= threshold
            macs, harm = cost + macs * ~answers, np.where(answers, self.chance[stage], harm)
            thresholds.append(threshold)
        return Outcome(np.array(thresholds[::-1]), float(macs.mean()), float(harm.mean()))

    def price_for(self, stages: tuple[int, ...], harm: float) -> float:
        low, high = np.log(self.fallback_macs) + np.array([-1.0, 16.0])
        for _ in range(14):
            middle = (low + high) / 2
            low, high = (middle, high) if self.at_price(stages, np.exp(middle)).harm > harm else (low, middle)
        return float(np.exp(high))

    def in_gap(self, stage: int, thresholds: np.ndarray) -> np.ndarray:
        """Each moved down into the next gap between margins, so that no input's route hangs on rounding."""
        margins = np.append(self.margin[stage, self.surest[stage]], 0)
        gaps = -np.diff(margins)
        wide = np.flatnonzero((gaps > ROUNDING * margins[0]) | (margins[1:] == 0))
        places = np.append(margins[wide] - GAP_SHARE * gaps[wide], np.inf)
        return np.where(thresholds < np.inf, places[np.searchsorted(-margins[wide], -thresholds)], np.inf)

    def macs_at(self, stages: tuple[int, ...], thresholds: np.ndarray) -> float:
        return mean_macs(
            route(self.margin[list(stages)], thresholds), [*self.costs(stages), self.fallback_macs]
        )


def choose_stages(options: Sequence[Option], fallback_macs: int, harm_rate: float, max_stages: int) -> Choice:
    """The sequence, cheap to dear, with the least expected cost at `harm_rate`."""
    planner = _Planner(options, fallback_macs)
    by_size = sorted(range(len(options)), key=lambda index: planner.costs((index,)))
    best, least, best_score = tuple[int, ...](), float(fallback_macs), float(fallback_macs)
    for length in range(1, max_stages + 1):
        for stages in combinations(by_size, length):
            macs = planner.at_price(stages, planner.price_for(stages, harm_rate)).macs
            if (score := macs * (1 + STAGE_GAIN) ** length) < best_score:
                best, least, best_score = stages, macs, score
    if not best:
        return Choice((), np.zeros((0, 0)), np.zeros(0), least)

    prices = np.geomspace(planner.price_for(best, harm_rate / 100), fallback_macs / 2, SETTINGS)
    settings = np.minimum.accumulate([planner.at_price(best, price).thresholds for price in prices])
    settings = np.column_stack([planner.in_gap(*pair) for pair in zip(best, settings.T, strict=True)])
    settings = settings[np.append(True, (settings[1:] != settings[:-1]).any(axis=1))]
    return Choice(best, settings, np.array([planner.macs_at(best, row) for row in settings]), least)

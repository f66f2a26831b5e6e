"""Choosing the stages of a cascade, and the thresholds to certify, on the validation rows.

The aim is the lowest expected cost per row at a given rate of harms. The steps are:

1. For each candidate stage, estimate the probability that its answer to each row does harm (`harm.py`).
2. Replace the limit on harms by a *penalty*: the cost that one harm counts as. For a fixed sequence of stages
   and a fixed penalty, the best thresholds follow from one pass from the last stage to the first. A higher
   penalty gives stricter thresholds, so bisection finds the penalty that meets the rate of harms.
3. Do that for sequences of candidates, ordered from cheap to expensive, and keep the cheapest. The best
   sequences of each length are extended by one stage, in a beam search.
4. For that sequence, lower the penalty step by step to get a list of threshold sets from strict to loose.
   `certify.py` tests them in that order on the calibration rows.

A *harm* is a row that a stage gets wrong and the fallback right, and a *margin* is the lead of the best score
over the second. `N` is the number of validation rows.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from neuroevo.cascade.cost import MacCost, StageCost, costs_in_turn, mean_cost, reaching
from neuroevo.cascade.harm import flip_chance, harm_chance
from neuroevo.cascade.routing import route
from neuroevo.runtimes.cost import Cost

N_PENALTIES = 600  # in the list of threshold sets, before duplicates are removed
N_CAUTIOUS_SETS = 12  # the even stricter sets at the start of that list
ALL_OR_NONE_CAUTION = 2  # in standard deviations of the count of harms
BEAM_WIDTH = 24  # the sequences of each length that are extended
PATIENCE = 2  # longer sequences are not tried once so many lengths in a row have gained nothing
BISECTION_STEPS = 14
ROUGH_BISECTION_STEPS = 6
LOG_PENALTY_RANGE = np.array([-1.0, 16.0])  # that bisection searches, relative to the fallback's cost
# The next two are shares of a stage's largest margin.
ROUNDING = 1e-5  # margins that are closer than this may swap places in another batch or runtime
NEAR_TIE = 1e-4  # a stage that equals the fallback needs to defer only margins below this
RARE_TIES = 0.5  # as a share of the rate of harms
# Where a threshold lies in the gap between two margins. The share is irrational, because for inputs with
# evenly spaced values, a margin that was not seen often lies exactly half-way.
GAP_SHARE = (3 - 5**0.5) / 2

Stages = tuple[int, ...]  # a sequence of stages, as positions in the list of options


class Option(NamedTuple):
    """A candidate stage, and how it does on the validation rows.

    Attributes:
        cost: its cost per row and per call.
        margin: its `[N]` margins. It can answer only where they are positive.
        harmed: the `[N]` mask of the rows where its answer does harm, or the probability of that.
        noise: the mean error of its margin, if it is close to the fallback. See `flip_chance`.
    """

    cost: StageCost
    margin: np.ndarray
    harmed: np.ndarray
    noise: float | None = None

    @property
    def is_exact(self) -> bool:
        """Whether it equals the fallback, apart from floating-point rounding."""
        return self.noise is not None and self.noise <= ROUNDING * self.margin.max()

    def harm_chance(self) -> np.ndarray:
        """Return the `[N]` probability that its answer does harm."""
        margin = self.margin.astype(np.float64)
        if self.noise is not None:
            return flip_chance(margin, self.noise)
        if len(levels := np.unique(margin[margin > 0])) == 1:
            # It answers all the rows or none. So if it fails its test by chance, no stricter threshold helps.
            harms = self.harmed[margin == levels[0]]
            return np.full(len(margin), (harms.sum() + ALL_OR_NONE_CAUTION * harms.sum() ** 0.5) / len(harms))
        return harm_chance(torch.from_numpy(margin[None]), torch.from_numpy(self.harmed[None]))[0].numpy()


class Choice(NamedTuple):
    """The chosen stages, and the thresholds to certify.

    Attributes:
        stages: positions in the list of options. It is empty if no stage saves anything.
        thresholds: the `[sets, stages]` threshold sets, from strict to loose.
        saves: the `[sets]` mask of those that are cheaper than the fallback alone, on the validation rows.
        answering_stage: the `[N]` stage that answers each validation row, at the intended rate of harms.
    """

    stages: Stages
    thresholds: np.ndarray
    saves: np.ndarray
    answering_stage: np.ndarray


class _Solution(NamedTuple):
    thresholds: np.ndarray  # [stages]
    harm_rate: float  # expected with those thresholds


class _ThresholdSolver:
    """Finds the thresholds for any sequence of the options.

    Several methods take `marginal_costs`: the cost of one more row at each stage, and then at the fallback.
    """

    def __init__(self, options: Sequence[Option], fallback: Cost, batch_size: int) -> None:
        self.options = options
        self.fallback = fallback
        self.batch_size = batch_size
        self.margin = np.stack([option.margin for option in options]).astype(np.float64)  # [options, N]
        self.harm_chance = np.stack([option.harm_chance() for option in options])  # [options, N]
        # For each option, the rows that it can answer, from the highest margin to the lowest.
        self.ranked_rows = [np.argsort(-row, kind="stable")[: (row > 0).sum()] for row in self.margin]

    def costs(self, stages: Stages) -> list[Cost]:
        """Return the cost of each stage in this sequence, and then of the fallback."""
        return [*costs_in_turn([self.options[stage].cost for stage in stages]), self.fallback]

    def answering_stage(self, stages: Stages, thresholds: np.ndarray) -> np.ndarray:
        """Return the `[N]` position in `stages` that answers each row; `len(stages)` is the fallback."""
        return route(self.margin[list(stages)], thresholds)

    def mean_cost(self, stages: Stages, thresholds: np.ndarray) -> float:
        """Return the expected cost per row of the whole cascade."""
        return mean_cost(self.costs(stages), self.answering_stage(stages, thresholds), self.batch_size)

    def marginal_costs(self, stages: Stages, harm_rate: float) -> list[float]:
        """Return the cost of sending one more row to each stage, and then to the fallback.

        A row adds the cost of a call only if no other row of its batch gets as far. How likely that is
        depends on the thresholds, so those are first found roughly, with the calls spread over whole batches.
        """
        costs = self.costs(stages)
        spread = [cost.row + cost.call / self.batch_size for cost in costs]
        if not self.fallback.call:
            return spread
        penalty = self.penalty_for(stages, spread, harm_rate, ROUGH_BISECTION_STEPS)
        rough = self.solve(stages, spread, penalty).thresholds
        shares = reaching(self.answering_stage(stages, rough), len(costs))
        return [cost.marginal(share, self.batch_size) for cost, share in zip(costs, shares, strict=True)]

    def solve(self, stages: Stages, marginal_costs: list[float], penalty: float) -> _Solution:
        """Return the thresholds that minimise `cost + penalty * harms`, going from the last stage back."""
        # What each row costs, and its probability of harm, if the current stage defers it.
        later_cost = np.full(self.margin.shape[1], float(marginal_costs[-1]))
        later_harm = np.zeros(self.margin.shape[1])
        thresholds = []
        for stage, stage_cost in zip(stages[::-1], marginal_costs[-2::-1], strict=True):
            rows = self.ranked_rows[stage]
            # gain[k] is what the stage gains by answering its k + 1 most confident rows.
            gain = np.cumsum(later_cost[rows] + penalty * (later_harm[rows] - self.harm_chance[stage, rows]))
            threshold = self.margin[stage, rows[gain.argmax()]] if gain.max(initial=0) > 0 else np.inf
            answered = self.margin[stage] >= threshold
            later_cost = stage_cost + later_cost * ~answered
            later_harm = np.where(answered, self.harm_chance[stage], later_harm)
            thresholds.append(threshold)
        return _Solution(np.array(thresholds[::-1]), float(later_harm.mean()))

    def penalty_for(
        self, stages: Stages, marginal_costs: list[float], harm_rate: float, steps: int = BISECTION_STEPS
    ) -> float:
        """Return the lowest penalty whose thresholds keep the expected harms within `harm_rate`."""
        low, high = np.log([self._exact_cost(stages, marginal_costs), marginal_costs[-1]]) + LOG_PENALTY_RANGE
        for _ in range(steps):
            middle = (low + high) / 2
            if self.solve(stages, marginal_costs, np.exp(middle)).harm_rate > harm_rate:
                low = middle
            else:
                high = middle
        return float(np.exp(high))

    def _exact_cost(self, stages: Stages, marginal_costs: list[float]) -> float:
        """Return the cost of the fallback's answer. A last stage that equals it may be far cheaper."""
        return min(marginal_costs[-2:]) if self.options[stages[-1]].is_exact else marginal_costs[-1]

    def thresholds_for(self, stages: Stages, harm_rate: float) -> np.ndarray:
        """Return the cheapest thresholds with this expected rate of harms."""
        marginal_costs = self.marginal_costs(stages, harm_rate)
        penalty = self.penalty_for(stages, marginal_costs, harm_rate)
        return self.solve(stages, marginal_costs, penalty).thresholds

    def threshold_sets(self, stages: Stages, harm_rate: float) -> np.ndarray:
        """Return `[sets, stages]` thresholds, from far stricter than `harm_rate` needs to far looser."""
        marginal_costs = self.marginal_costs(stages, harm_rate)
        strictest = self.penalty_for(stages, marginal_costs, harm_rate / 100)
        penalties = np.geomspace(strictest, self._exact_cost(stages, marginal_costs) / 2, N_PENALTIES)
        sets = np.array([self.solve(stages, marginal_costs, penalty).thresholds for penalty in penalties])
        sets = np.minimum.accumulate(sets)  # no threshold may rise along the list
        cautious = np.column_stack(list(map(self._cautious_thresholds, stages, sets[0])))
        sets = np.concatenate([cautious, sets])
        sets = np.column_stack(list(map(partial(self._moved_into_gaps, harm_rate), stages, sets.T)))
        is_new = np.append(True, (sets[1:] != sets[:-1]).any(axis=1))
        return sets[is_new]

    def _cautious_thresholds(self, stage: int, threshold: float) -> np.ndarray:
        """Return thresholds that lead from answering no row to answering almost as many as `threshold`.

        The validation rows may not show a stage's confident mistakes. If the list began at `threshold`, its
        first set would then fail, and the whole cascade would be lost. With these, only that stage answers
        less. A stage that is close to the fallback needs none, because its noise is well known.
        """
        if self.options[stage].noise is not None:
            return np.full(N_CAUTIOUS_SETS, threshold)
        margins = self.margin[stage, self.ranked_rows[stage]]
        n_answered = np.arange(N_CAUTIOUS_SETS) * (margins >= threshold).sum() // N_CAUTIOUS_SETS
        return np.append(np.inf, margins)[n_answered]

    def _moved_into_gaps(self, harm_rate: float, stage: int, thresholds: np.ndarray) -> np.ndarray:
        """Lower each threshold into the next wide gap between margins, so that rounding changes no route."""
        margins = np.append(self.margin[stage, self.ranked_rows[stage]], 0)
        gaps = -np.diff(margins)
        wide = np.flatnonzero((gaps > ROUNDING * margins[0]) | (margins[1:] == 0))
        in_gap = np.append(margins[wide] - GAP_SHARE * gaps[wide], np.inf)
        if self.options[stage].is_exact and len(wide):  # it may answer below every margin that was seen
            # Trees that vote give exact ties. If those are rare, each is not worth a call of the fallback.
            has_rare_ties = 0 < np.mean(self.margin[stage] == 0) <= RARE_TIES * harm_rate
            in_gap[-2] = 0 if has_rare_ties else min(in_gap[-2], NEAR_TIE * margins[0])
        return np.where(thresholds < np.inf, in_gap[np.searchsorted(-margins[wide], -thresholds)], np.inf)


def choose_stages(
    options: Sequence[Option],
    fallback: Cost,
    cost_to_beat: float,
    cost_model: MacCost,
    harm_rate: float,
    max_stages: int,
) -> Choice:
    """Choose the sequence of stages with the lowest expected cost.

    Args:
        options: the candidate stages.
        fallback: the cost of the fallback inside a cascade.
        cost_to_beat: the cost per row from which the cascade is no better than the fallback on its own.
        cost_model: gives the batch size, and the share that each further stage must save.
        harm_rate: the share of the rows that the stages may be expected to harm.
        max_stages: the most stages to choose.
    """
    solver = _ThresholdSolver(options, fallback, cost_model.batch_size)
    order = _running_order(solver)
    best: Stages = ()
    best_thresholds = np.zeros(0)
    best_score = cost_to_beat
    beam: list[Stages] = [()]
    for length in range(1, max_stages + 1):
        extended = {
            tuple(sorted((*places, new))) for places in beam for new in range(len(order)) if new not in places
        }
        scores = {}
        for places in sorted(extended):
            stages = tuple(order[place] for place in places)
            thresholds = solver.thresholds_for(stages, harm_rate)
            scores[places] = solver.mean_cost(stages, thresholds) * (1 + cost_model.stage_gain) ** length
            if scores[places] < best_score:
                best = stages
                best_thresholds = thresholds
                best_score = scores[places]
        if length - len(best) >= PATIENCE:
            break
        beam = sorted(scores, key=scores.__getitem__)[:BEAM_WIDTH]

    if len(best) < max_stages and (stand_in := _exact_stand_in(solver, order, best)) is not None:
        if not best:
            cost_to_beat = fallback.mean(1, cost_model.batch_size)
        best = (*best, stand_in)
        best_thresholds = np.append(best_thresholds, 0)
    if not best:
        return Choice((), np.zeros((0, 0)), np.zeros(0, bool), np.zeros(solver.margin.shape[1], int))

    sets = solver.threshold_sets(best, harm_rate)
    saves = np.array([solver.mean_cost(best, thresholds) < cost_to_beat for thresholds in sets])
    return Choice(best, sets, saves, solver.answering_stage(best, best_thresholds))


def _running_order(solver: _ThresholdSolver) -> list[int]:
    """Return the positions of the options, in the order in which they would run.

    One numba or Triton call runs the leading sparse stages, so those come before the `eager` ones, which need
    a call of their own. Within each kind, cheap comes before expensive. The parts of a chain with early exits
    stay together, in the place of the whole chain, because only one hidden state is carried along.
    """
    costs = [option.cost for option in solver.options]
    alone = [solver.costs((number,))[0].mean(1, solver.batch_size) for number in range(len(costs))]

    def key(number: int) -> tuple[bool, float, int, float]:
        whole = number
        if costs[number].eager:
            needed = costs[number].rows.models.keys()
            continuing = [other for other, cost in enumerate(costs) if cost.rows.models.keys() >= needed]
            whole = max(continuing, key=alone.__getitem__)
        return costs[number].eager, alone[whole], whole, alone[number]

    return sorted(range(len(costs)), key=key)


def _exact_stand_in(solver: _ThresholdSolver, order: Sequence[int], chosen: Stages) -> int | None:
    """Return an option that equals the fallback and is cheaper, to add as the last stage, or None.

    The search misses two cases. If few validation rows get past the chosen stages, such a stage seems to save
    too little, but as a sparse stage it costs nothing unless a row reaches it. And if no stage beats the
    fallback on its own, such a stage may still beat a cascade that passes every row to the fallback.
    """
    fallback_cost = solver.fallback.mean(1, solver.batch_size)
    for number in order:
        option = solver.options[number]
        if chosen and (option.cost.eager or solver.options[chosen[-1]].noise is not None):
            continue
        if option.is_exact and solver.costs((number,))[0].mean(1, solver.batch_size) < fallback_cost:
            return number
    return None

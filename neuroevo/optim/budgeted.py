"""Calling the function that `minimize` is given: within a budget, and with care for noisy values."""

import math
from collections import deque
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from neuroevo.core.errors import InputError
from neuroevo.optim.losses import SURE, as_losses, is_better, is_same
from neuroevo.optim.race import Race

Objective = Callable[[np.ndarray], ArrayLike]

FINAL_SHARE = 0.1  # under noise, this share of the budget is kept for choosing and scoring the result
FINALISTS = 8  # this many points that set a record compete at the end, with as many winners of a generation
# Under noise, the fewest and the most evaluations that decide whether a point has reached the target.
MIN_REPEATS = 8
MAX_REPEATS = 30


class BudgetedObjective:
    """Calls the objective within the budget, and remembers the best point and its value."""

    def __init__(self, objective: Objective, budget: int, start: np.ndarray) -> None:
        self._objective = objective
        self.budget = budget
        self.spent = 0
        self.best = start
        self.best_loss = math.nan
        self.lowest = math.nan  # the lowest single value, which under noise is a lucky one
        self._noisy: bool | None = None  # unknown until two points have had finite values
        self._reserved = 0
        self._winner_loss = math.nan
        self._records: deque[np.ndarray] = deque(maxlen=FINALISTS)
        self._winners: deque[np.ndarray] = deque(maxlen=FINALISTS)

    def evaluate(self, points: np.ndarray) -> np.ndarray:
        """Return the `[P]` losses of a generation's `[P, D]` points, with NaN for those beyond the budget."""
        count = min(len(points), self.budget - self._reserved - self.spent)
        losses = np.full(len(points), np.nan)
        # A square first batch is split. It would hide the mistake of reading each row as one variable.
        if self.spent == 0 and count == points.shape[1] > 1:
            losses[: count - 1] = self._call(points[: count - 1])
            losses[count - 1 : count] = self._call(points[count - 1 : count])
        else:
            losses[:count] = self._call(points[:count])
        order = losses.argsort(kind="stable")
        winner = points[order[0]].copy()
        self._winner_loss = float(losses[order[0]])
        self._winners.append(winner)
        if not is_better(self.lowest, self._winner_loss):
            self._records.append(winner)
            self.best = winner
            self.best_loss = self.lowest = self._winner_loss
        if self._noisy is None:
            self._check_for_noise(points[order[:2]], losses[order[:2]])
        return losses

    def _check_for_noise(self, points: np.ndarray, losses: np.ndarray) -> None:
        """Evaluate the points again. If their values change, reserve a part of the budget for the end."""
        left = self.budget - self.spent - len(points)
        if left < 0 or not np.isfinite(losses).all():
            return
        self._noisy = not all(map(is_same, losses, self._call(points)))
        if self._noisy:
            self._reserved = min(math.ceil(FINAL_SHARE * self.budget), left)

    def end_generation(self, target: float | None) -> bool:
        """Return whether the search is over, in which case `best` and `best_loss` are its result."""
        if target is not None and self._winner_loss <= target and self._confirm(target):
            return True
        if self.spent < self.budget - self._reserved:
            return False
        if self._reserved:
            self._choose_finalist()
        return True

    def _confirm(self, target: float) -> bool:
        """Return whether the winner of the last generation reaches the target by more than luck."""
        if not self._noisy:
            return True
        winner = self._winners[-1]
        race = Race.of(1)
        for _ in range(min(MAX_REPEATS, self.budget - self._reserved - self.spent)):
            race.tell(self._repeated(winner[None], 1), incumbent=target)
            if not race.is_ahead():
                return False
            if race.trials >= MIN_REPEATS and race.is_ahead(SURE):
                self.best = winner
                self.best_loss = float(race.losses.mean())
                return True
        return False

    def _choose_finalist(self) -> None:
        """Halve the finalists until one is left, and score it on evaluations that did not choose it."""
        points = np.unique([*self._records, *self._winners], axis=0)
        round_budget = self._reserved // (1 + math.ceil(math.log2(len(points))))
        if round_budget < len(points):
            points = self._records[-1][None]
        race = Race.of(len(points))
        while (count := len(race.running)) > 1:
            race.tell(self._repeated(points[race.running], round_budget // count))
            race.keep_best(math.ceil(count / 2))
        race.tell(self._repeated(points[race.running], self.budget - self.spent))
        self.best = points[race.running[0]]
        self.best_loss = float(race.round_means()[0])

    def _repeated(self, points: np.ndarray, repeats: int) -> np.ndarray:
        """Return `[P, repeats]` values. Each repeat is a separate call, as one call may share its noise."""
        return np.column_stack([self._call(points) for _ in range(repeats)])

    def _call(self, points: np.ndarray) -> np.ndarray:
        self.spent += len(points)
        values = self._objective(points.copy())  # the objective may change its argument in place
        try:
            return as_losses(values, len(points))
        except InputError as error:
            raise InputError(
                f"{error} f gets a point in each row of an array of shape {points.shape}. "
                "If it takes a single point, pass lambda points: [f(x) for x in points]."
            ) from None

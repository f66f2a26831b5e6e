"""The function that `minimize` is given: its budget of evaluations, and its best point despite noise."""

import math
from collections import deque
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from neuroevo.core.errors import InputError
from neuroevo.optim.losses import SURE, as_losses, is_better, is_same

Objective = Callable[[np.ndarray], ArrayLike]

FINAL_SHARE = 0.1  # of the budget, which under noise is kept for choosing and scoring the result
FINALISTS = 8  # of each kind: the points that set a new lowest value, and the last generations' winners
REPEATS = 8, 30  # the fewest and the most evaluations that decide whether a point has reached the target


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
        """Return a generation's [P] losses, with NaN for the points beyond the budget."""
        count = min(len(points), self.budget - self._reserved - self.spent)
        losses = np.full(len(points), np.nan)
        # On a square batch, a function that reads rows as variables would give the right shape by accident.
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
        """Whether the last generation's winner reaches the target by more than luck."""
        if not self._noisy:
            return True
        winner = self._winners[-1]
        values: list[float] = []
        # Each value has a call of its own, since the points of one call may share their noise.
        for _ in range(min(REPEATS[1], self.budget - self._reserved - self.spent)):
            values.append(float(self._call(winner[None])[0]))
            mean = sum(values) / len(values)
            if not mean <= target:
                return False
            if (
                len(values) >= REPEATS[0]
                and mean + SURE * np.std(values, ddof=1) / len(values) ** 0.5 <= target
            ):
                self.best, self.best_loss = winner, mean
                return True
        return False

    def _choose_finalist(self) -> None:
        """Halve the finalists until one is left, and score it on evaluations that did not choose it."""
        points = np.unique([*self._records, *self._winners], axis=0)
        share = self._reserved // (1 + math.ceil(math.log2(len(points))))
        if share < len(points):
            points = self._records[-1][None]
        while len(points) > 1:
            means = self._mean_losses(points, share // len(points))
            points = points[means.argsort(kind="stable")[: -(-len(points) // 2)]]
        self.best = points[0]
        self.best_loss = float(self._mean_losses(points, self.budget - self.spent)[0])

    def _mean_losses(self, points: np.ndarray, repeats: int) -> np.ndarray:
        """The mean of each point's valid values, or NaN if it had none."""
        values = np.array([self._call(points) for _ in range(repeats)])
        with np.errstate(invalid="ignore"):
            return np.nansum(values, axis=0) / (~np.isnan(values)).sum(axis=0)

    def _call(self, points: np.ndarray) -> np.ndarray:
        self.spent += len(points)
        values = self._objective(points.copy())  # a copy, because an objective may work in place
        try:
            return as_losses(values, len(points))
        except InputError as error:
            raise InputError(
                f"{error} f gets a point in each row of an array of shape {points.shape}. "
                "If it takes a single point, pass lambda points: [f(x) for x in points]."
            ) from None

"""Comparing candidates whose losses are noisy, without spending many trials on the poor ones."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass
class Race:
    """Candidates are scored in rounds, and the worse ones drop out after each round.

    The caller scores the candidates in `running`, passes their losses to `tell`, and then drops some:
    `keep_best` compares them with each other, and `drop_behind` compares them with an incumbent, which is
    the best candidate from before the race.
    """

    running: np.ndarray  # [R]: the indices of the candidates that are still in the race
    losses: np.ndarray  # [R, trials]: their losses so far
    leads: np.ndarray  # [R, trials]: how much lower each of those was than the incumbent's loss
    last_round: int = 0  # the number of trials in the last round

    @classmethod
    def of(cls, count: int) -> Self:
        """Start a race of `count` candidates."""
        return cls(np.arange(count), np.empty((count, 0)), np.empty((count, 0)))

    @property
    def trials(self) -> int:
        """The number of losses of each running candidate."""
        return self.losses.shape[1]

    def tell(self, losses: np.ndarray, incumbent: np.ndarray | float = math.inf) -> None:
        """Add a round: `[R, trials]` losses, and the incumbent's `[trials]` losses on the same cases.

        Any finite loss beats an incumbent's loss that is not finite. A candidate whose own loss is not finite
        can only tie with the incumbent.
        """
        with np.errstate(invalid="ignore"):
            leads = incumbent - losses
        if not np.isfinite(leads).all():
            leads = np.where(np.isfinite(incumbent), leads, np.inf)
            leads[~np.isfinite(losses)] = np.nan
            leads[losses == incumbent] = 0
        self.losses = np.concatenate([self.losses, losses], axis=1)
        self.leads = np.concatenate([self.leads, leads], axis=1)
        self.last_round = losses.shape[1]

    def round_means(self) -> np.ndarray:
        """Return the `[R]` mean losses of the last round, leaving out NaN.

        Earlier rounds chose these candidates, so their losses in those rounds tend to be lucky.
        """
        losses = self.losses[:, -self.last_round :]
        with np.errstate(invalid="ignore"):
            return np.nansum(losses, axis=1) / (~np.isnan(losses)).sum(axis=1)

    def is_ahead(self, standard_errors: float = 0.0) -> np.ndarray:
        """Return `[R]` flags: whether each mean lead is at least this many of its standard errors.

        A negative number gives the candidates the benefit of the doubt.
        """
        leads = self.leads.sum(axis=1) / self.trials
        if not standard_errors:
            return leads >= 0
        with np.errstate(invalid="ignore"):
            return (leads == np.inf) | (leads >= standard_errors * standard_error(self.leads))

    def keep_best(self, count: int) -> None:
        """Keep the `count` candidates that did best in the last round, and put the best one first."""
        self._keep(self.round_means().argsort(kind="stable")[:count])

    def drop_behind(self, standard_errors: float = 0.0) -> None:
        """Drop the candidates that are behind the incumbent by more than this many standard errors."""
        self._keep(self.is_ahead(-standard_errors))

    def _keep(self, rows: np.ndarray) -> None:
        self.running = self.running[rows]
        self.losses = self.losses[rows]
        self.leads = self.leads[rows]


def standard_error(values: np.ndarray) -> np.ndarray:
    """Return the standard error of the mean along the last axis."""
    return values.std(axis=-1, ddof=1) / math.sqrt(values.shape[-1])

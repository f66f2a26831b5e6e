"""The loss that `Evolution` reports for its best net. A user's loop may stop on it."""

import math
from dataclasses import dataclass, field

import numpy as np

from neuroevo.optim.losses import SURE, is_same

WINDOW = 20  # only this many recent generations count, because a fitness may drift
MIN_REPEATS = 5  # the noise is not estimated from fewer repeated scores
MAX_COINCIDENCE = 0.05  # a fitness counts as free of noise once `coincidence` is this low


@dataclass
class LossEstimate:
    """The exact loss of the best net if the fitness has no noise, and otherwise an upper confidence bound.

    A loop tests this value after every generation, so a plain mean would stop it at the first lucky
    generation.
    """

    value: float = math.inf
    # The losses of the best net, without the lucky one that made it the best.
    losses: list[float] = field(default_factory=list)
    # Half the squared difference between two successive losses of one net, for each recent repeat.
    variances: list[float] = field(default_factory=list)
    noise: float = 0.0  # the mean of those variances at the last time that a loss varied
    # The chance that a noisy fitness would have given all the equal losses that were seen since then.
    coincidence: float = 1.0

    def observe(self, before: float, loss: float, other_losses: np.ndarray) -> None:
        """Take the previous and the new loss of the best net, and the losses of the other nets."""
        if math.isnan(loss):
            return
        self.losses = [*self.losses, loss][-WINDOW:]
        if is_same(before, loss):
            self.variances = [*self.variances, 0.0][-WINDOW:]
            if self.coincidence:
                self.coincidence *= _chance_of_repeat(loss, other_losses)
        elif math.isfinite(difference := loss - before):
            self.variances = [*self.variances, difference * difference / 2][-WINDOW:]
            self.noise = sum(self.variances) / len(self.variances)
            self.coincidence = 1.0

    def update(self, loss: float, varied_lately: bool) -> None:
        """Set `value` at the end of a generation. It stays unchanged while there is too little evidence."""
        if math.isnan(loss):
            return
        count = len(self.losses)
        repeats = len(self.variances)
        noise_free = self.coincidence <= (0 if self.noise else MAX_COINCIDENCE) and not varied_lately
        constant = count >= (WINDOW if self.noise else MIN_REPEATS) and not any(self.variances)
        if noise_free or constant:
            self.value = loss
        elif self.noise and count > 1 and repeats >= MIN_REPEATS:
            # The estimate of the noise is uncertain at first, so the margin is wider, as with Student's t.
            margin = SURE * (1 + 2 / repeats) * math.sqrt(self.noise / count)
            self.value = sum(self.losses) / count + margin


def _chance_of_repeat(loss: float, other_losses: np.ndarray) -> float:
    """Estimate the chance that a noisy fitness gives the same loss again.

    That can happen only if it has few possible values, such as 0 for success and 1 for failure.
    """
    if len(set(other_losses.tolist())) > len(other_losses) / 2:
        return 0.0
    return max(float((other_losses == loss).mean()), 0.5)

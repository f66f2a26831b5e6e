"""The loss that a search reports for its best net, which a user's loop may stop on."""

import math
from dataclasses import dataclass, field

import numpy as np

from neuroevo.optim.losses import SURE, is_same

WINDOW = 20  # only so many recent generations count, as a fitness may drift
MIN_REPEATS = 5
MAX_COINCIDENCE = 0.05


@dataclass
class LossEstimate:
    """The best net's exact loss if the fitness has no noise, and otherwise an upper confidence bound.

    A loop tests this figure after every generation, so a plain mean would stop it at the first lucky one.
    """

    value: float = math.inf
    losses: list[float] = field(default_factory=list)  # the best net's, but for the one that singled it out
    # Half the squared difference between two successive losses of one net, for each recent repeat.
    variances: list[float] = field(default_factory=list)
    noise: float = 0.0  # their mean when a loss last varied
    # The chance that a noisy fitness would have repeated itself as this one has since then.
    coincidence: float = 1.0

    def observe(self, before: float, loss: float, other_losses: np.ndarray) -> None:
        """Take the best net's last two losses, and the losses of the other nets of this generation."""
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
        """Set `value` at the end of a generation. While the evidence is thin, it stays as it was."""
        if math.isnan(loss):
            return
        count, repeats = len(self.losses), len(self.variances)
        noise_free = self.coincidence <= (0 if self.noise else MAX_COINCIDENCE) and not varied_lately
        constant = count >= (WINDOW if self.noise else MIN_REPEATS) and not any(self.variances)
        if noise_free or constant:
            self.value = loss
        elif self.noise and count > 1 and repeats >= MIN_REPEATS:
            # The noise is itself uncertain at first, so the margin widens much as Student's t does.
            margin = SURE * (1 + 2 / repeats) * math.sqrt(self.noise / count)
            self.value = sum(self.losses) / count + margin


def _chance_of_repeat(loss: float, other_losses: np.ndarray) -> float:
    """A noisy loss repeats by chance only if it takes few values, such as 0 for success and 1 for failure."""
    if len(set(other_losses.tolist())) > len(other_losses) / 2:
        return 0.0
    return max(float((other_losses == loss).mean()), 0.5)

"""PGPE with ClipUp (Toklu, Liskowski and Srivastava, 2020), for up to millions of variables.

It estimates a gradient from mirrored samples and their ranks, and learns a standard deviation for each
variable. Unlike the published method, it also finds the scale of its steps: one pair of samples lies ahead of
the mean and behind it along its last move, and all steps grow or shrink by which of the two is better. Its
time and memory grow only linearly with the number of variables.
"""

import math

import numpy as np

from neuroevo.optim.losses import is_better, ranks
from neuroevo.optim.optimizer import Asked, Optimizer

MOMENTUM = 0.9
SPEED = 1 / 15  # the mean moves by at most this share of a sample's distance from it
GROWTH = 1.1  # of all steps, if the sample ahead is no worse than the one behind
SHRINKAGE = 0.87
SCALE_RANGE = (1e-4, 10.0)  # of the steps, relative to the first ones
DEVIATION_RATE = 0.1
MAX_DEVIATION_CHANGE = 0.2
# Drawing normal numbers would take most of the time, so the samples of a large search are windows at
# different places in one stream of them. Each variable still gets independent numbers.
OWN_NOISE_UP_TO = 4096  # variables
STREAM_LENGTH = 2  # in windows


class PGPE(Optimizer):
    """Policy gradients with parameter-based exploration. The mean moves with clipped momentum.

    Args:
        mean: The `[D]` starting point.
        steps: The `[D]` first standard deviations. They also set the unit in which each variable moves.
        rng: The source of all random numbers.
        population_size: The number of candidates in each `ask`. It must be at least 4.
    """

    saved = (*Optimizer.saved, "mean", "_unit", "_scale", "_deviation", "_velocity")

    def __init__(
        self, mean: np.ndarray, steps: np.ndarray, rng: np.random.Generator, population_size: int
    ) -> None:
        self.mean = mean.astype(np.float32)
        self.population_size = population_size
        self._unit = steps.astype(np.float32)
        self._scale = 1.0
        # These two are measured in those units, times that scale.
        self._deviation = np.ones_like(self.mean)
        self._velocity = np.zeros_like(self.mean)
        super().__init__(self.mean, rng)

    def _noise(self, pairs: int) -> np.ndarray:
        size = len(self.mean)
        if size <= OWN_NOISE_UP_TO:
            return self._rng.standard_normal((pairs, size), np.float32)
        stream = self._rng.standard_normal(STREAM_LENGTH * size + pairs, np.float32)
        windows = np.lib.stride_tricks.sliding_window_view(stream, size)
        return windows[self._rng.choice(len(windows), pairs, replace=False)]

    def _sample(self) -> Asked:
        pairs = self.population_size // 2 - 1
        unit = self._scale * self._unit
        noise = self._noise(pairs)
        genomes = np.empty((self.population_size, len(self.mean)), np.float32)
        above = genomes[:pairs]
        np.multiply(noise, self._deviation * unit, out=above)
        np.subtract(self.mean, above, out=genomes[pairs : 2 * pairs])
        above += self.mean
        genomes[2 * pairs :] = self.mean  # an odd population includes the mean itself
        genomes[-2] += self._velocity * unit
        genomes[-1] -= self._velocity * unit
        return {"genomes": genomes, "noise": noise}

    def _update(self, asked: Asked, losses: np.ndarray) -> None:
        noise = asked["noise"]
        pairs = len(noise)
        utility = 0.5 - ranks(losses[: 2 * pairs]) / (2 * pairs - 1)
        above, below = utility.astype(np.float32).reshape(2, pairs)

        gradient = (above - below) @ noise * self._deviation
        max_speed = SPEED * float(np.linalg.norm(self._deviation))
        length = float(np.linalg.norm(gradient))
        velocity = MOMENTUM * self._velocity + gradient * (max_speed / 2 / length if length else 0)
        self._velocity = velocity * min(1, max_speed / (float(np.linalg.norm(velocity)) or math.inf))
        self.mean = self.mean + self._velocity * (self._scale * self._unit)
        factor = SHRINKAGE if is_better(losses[-1], losses[-2]) else GROWTH
        self._scale = min(max(self._scale * factor, SCALE_RANGE[0]), SCALE_RANGE[1])

        # The utilities sum to zero, so the 1 in the gradient's (noise**2 - 1) drops out.
        change = np.einsum("p,pd,pd->d", (above + below) * (DEVIATION_RATE / 2 / pairs), noise, noise)
        self._deviation = self._deviation * (1 + change.clip(-MAX_DEVIATION_CHANGE, MAX_DEVIATION_CHANGE))

"""The parts that the critic and the actor share: their weights in one vector, which Adam trains.

These nets are so small that a step in PyTorch is mostly overhead, and takes four times as long. So their
gradients are written out in NumPy, and the tests compare them with autograd.
"""

import math
from collections.abc import Sequence

import numpy as np

from neuroevo.optim.state import Stateful

BETAS = (0.9, 0.998)
EPSILON = 1e-8
# Added to each gradient. Adam's means for a dead node would otherwise decay to subnormal numbers, on which
# processors are very slow.
GRADIENT_FLOOR = 1e-12


class TrainedArrays(Stateful):
    """Arrays of weights that are views of one vector, with a moving average of them and Adam's state.

    Attributes:
        weights: The arrays.
        averages: Their moving averages.
        gradients: Arrays of the same shapes, which the caller fills before each `step`.
    """

    saved = ("_rows", "_steps")

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._shapes = [array.shape for array in arrays]
        vector = np.concatenate([array.ravel() for array in arrays])
        # The weights, their averages, the gradient, and Adam's means of the gradient and of its square.
        self._rows = np.zeros((5, len(vector)), np.float32)
        self._rows[:2] = vector
        self._steps = 0
        self._make_views()

    def _make_views(self) -> None:
        ends = np.cumsum([math.prod(shape) for shape in self._shapes])[:-1]
        self.weights, self.averages, self.gradients = (
            [part.reshape(shape) for part, shape in zip(np.split(row, ends), self._shapes, strict=True)]
            for row in self._rows[:3]
        )

    def step(self, learning_rate: float, averaging: float) -> None:
        """Take a step of Adam, and move the averages by the share `averaging` towards the new weights."""
        weights, averages, gradient, mean, square = self._rows
        self._steps += 1
        gradient += GRADIENT_FLOOR
        mean += (1 - BETAS[0]) * (gradient - mean)
        square += (1 - BETAS[1]) * (gradient * gradient - square)
        size = learning_rate * math.sqrt(1 - BETAS[1] ** self._steps) / (1 - BETAS[0] ** self._steps)
        weights -= size * mean / (np.sqrt(square) + EPSILON)
        averages += averaging * (weights - averages)

    def load_state_dict(self, state: dict) -> None:
        super().load_state_dict(state)
        self._make_views()

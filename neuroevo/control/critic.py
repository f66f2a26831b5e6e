"""The critic, which learns what return to expect after an action."""

from typing import NamedTuple

import numpy as np

from neuroevo.control.dense import TrainedArrays

TWINS = 2  # an actor exploits the errors of a single net
WIDTH = 64
ACTION_GAIN = 2.0  # actions lie within ±1, and this makes them about as large as the standardised inputs
NORM_EPSILON = 1e-5


class CriticPass(NamedTuple):
    """A forward pass over B rows: its `[TWINS, B]` values, and what the backward pass needs."""

    values: np.ndarray
    inputs: np.ndarray  # [B, inputs + actions + 1]
    normed: np.ndarray  # [TWINS, B, WIDTH]: the first layer's sums, divided by their root mean square
    gain: np.ndarray  # [TWINS, B, 1]: the inverse of that root
    first: np.ndarray  # the values of the two hidden layers
    second: np.ndarray


class Critic(TrainedArrays):
    """Twin nets with two hidden ReLU layers, from standardised inputs and actions to a value."""

    def __init__(self, n_inputs: int, n_actions: int, rng: np.random.Generator) -> None:
        def layer(rows: int, columns: int) -> np.ndarray:
            return rng.uniform(-1, 1, (TWINS, rows, columns)) / np.sqrt(rows)

        first = layer(n_inputs + n_actions + 1, WIDTH)  # its last row is the bias
        biases = np.zeros((TWINS, 1, WIDTH))
        super().__init__([first, layer(WIDTH, WIDTH), biases, layer(WIDTH, 1), biases[..., :1]])
        self._action_rows = slice(n_inputs, n_inputs + n_actions)

    def forward(self, x: np.ndarray, actions: np.ndarray, averaged: bool = False) -> CriticPass:
        """Rate `[B, actions]` actions at `[B, inputs]` inputs, with the weights or their averages."""
        to_first, to_second, second_bias, to_value, value_bias = self.averages if averaged else self.weights
        inputs = np.concatenate([x, ACTION_GAIN * actions, np.ones((len(x), 1), np.float32)], axis=1)
        normed = inputs @ to_first
        gain = (_row_means(normed, normed) + NORM_EPSILON) ** -0.5
        normed *= gain
        first = normed * (normed > 0)
        second = first @ to_second
        second += second_bias
        second *= second > 0
        return CriticPass((second @ to_value + value_bias)[..., 0], inputs, normed, gain, first, second)

    def _backward(self, run: CriticPass, at_values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Turn the `[TWINS, B]` gradient at the values into the gradients at the sums of the two layers."""
        at_second = (at_values[..., None] @ self.weights[3].mT) * (run.second > 0)
        at_first = at_second @ self.weights[1].mT.copy()
        at_first *= run.normed > 0
        at_first -= run.normed * _row_means(at_first, run.normed)
        at_first *= run.gain
        return at_first, at_second

    def set_gradients(self, x: np.ndarray, actions: np.ndarray, targets: np.ndarray) -> None:
        """Compute the gradient of each twin's mean Huber loss, for `[B]` target values."""
        run = self.forward(x, actions)
        at_values = (run.values - targets).clip(-1, 1) / len(x)
        at_first, at_second = self._backward(run, at_values)
        self.gradients[0][:] = run.inputs.T @ at_first
        self.gradients[1][:] = run.first.mT @ at_second
        self.gradients[2][:] = run.inputs[:, -1:].T @ at_second
        self.gradients[3][:] = run.second.mT @ at_values[..., None]
        self.gradients[4][:, 0, 0] = at_values.sum(1)

    def slopes(self, x: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return the `[B, actions]` gradient of the sum of the twins' values with respect to the actions."""
        run = self.forward(x, actions)
        at_first, _ = self._backward(run, np.ones_like(run.values))
        return ACTION_GAIN * (at_first @ self.weights[0][:, self._action_rows].mT).sum(0)


def _row_means(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.vecdot(first, second)[..., None] / WIDTH

"""The steps of recent episodes, from which the critic learns."""

from typing import Any, NamedTuple

import numpy as np

from neuroevo.control.playing import Trajectory
from neuroevo.control.policy import InputScaling
from neuroevo.optim.state import Stateful

DISCOUNT = 0.99
LOOKAHEAD = 5  # a target sums the rewards of this many steps, and then takes the critic's estimate
MAX_ROWS = 1_000_000
MAX_VALUES = 40_000_000  # of inputs and actions, which is 160 MB
REACH = 5  # after standardising, no input that was seen is further than this from 0
LEAST_SCALE = 1e-3  # for an input that has hardly varied


class Transitions(NamedTuple):
    """B steps, with standardised inputs."""

    inputs: np.ndarray  # [B, inputs]
    actions: np.ndarray  # [B, actions], from -1 to 1
    rewards: np.ndarray  # [B]: the discounted sum of up to LOOKAHEAD rewards
    later_inputs: np.ndarray  # [B, inputs]: the inputs after those steps
    later_weights: np.ndarray  # [B]: the discount of what follows then, which is 0 if the episode terminated


class Replay(Stateful):
    """A ring of the latest steps. An episode's last inputs have a row too, which is never drawn.

    Attributes:
        steps: The number of steps that have ever been added.
    """

    saved = ("steps", "_written", "_sums", "_range")

    def __init__(self, n_inputs: int, n_actions: int) -> None:
        self._n_inputs = n_inputs
        # A row holds the inputs, the actions, the reward, the later weight, and the steps looked ahead.
        self._width = n_inputs + n_actions + 3
        self._rows = np.empty((min(MAX_ROWS, MAX_VALUES // self._width), self._width), np.float32)
        self._written = self.steps = 0
        self._sums = np.zeros((2, n_inputs))  # of the inputs and of their squares
        self._range = np.array([[np.inf], [-np.inf]]).repeat(n_inputs, axis=1)

    def add(self, episode: Trajectory) -> None:
        """Store an episode, unless it has a value that is not finite."""
        inputs, actions, rewards, terminated = episode
        if not (np.isfinite(inputs).all() and np.isfinite(rewards).all() and np.isfinite(actions).all()):
            return
        length = len(rewards)
        ahead = np.minimum(LOOKAHEAD, length - np.arange(length))
        sums = np.correlate(np.pad(rewards, (0, LOOKAHEAD - 1)), DISCOUNT ** np.arange(LOOKAHEAD))
        ends = (np.arange(length) + ahead == length) & terminated
        rest = np.column_stack([actions, sums, DISCOUNT**ahead * ~ends, ahead])
        rows = np.hstack([inputs, np.pad(rest, ((0, 1), (0, 0)))])[-len(self._rows) :]
        self._rows[(self._written + np.arange(len(rows))) % len(self._rows)] = rows
        self._written += len(rows)
        self.steps += length
        seen = inputs[:-1].astype(np.float64)
        self._sums += [seen.sum(0), np.square(seen).sum(0)]
        self._range = np.stack(
            [np.minimum(self._range[0], seen.min(0)), np.maximum(self._range[1], seen.max(0))]
        )

    @property
    def _filled(self) -> np.ndarray:
        return self._rows[: self._written]

    def scaling(self) -> InputScaling:
        """Return the scaling that standardises all inputs seen so far."""
        if not self.steps:
            return InputScaling(np.zeros(self._n_inputs, np.float32), np.ones(self._n_inputs, np.float32))
        mean, square = self._sums / self.steps
        deviation = np.sqrt(np.maximum(square - mean * mean, 0))
        scale = np.maximum(deviation, np.abs(self._range - mean).max(0) / REACH)
        return InputScaling(
            mean.astype(np.float32), np.where(scale > LEAST_SCALE, scale, 1).astype(np.float32)
        )

    def reward_size(self) -> float:
        """Return the mean absolute value of the stored sums of rewards."""
        return float(np.abs(self._filled[:, -3]).mean())

    def sample(
        self, count: int, scaling: InputScaling, rng: np.random.Generator, latest: int = MAX_ROWS
    ) -> Transitions:
        """Draw up to `count` of the `latest` rows. An episode's last row gives no step."""
        back = rng.integers(min(latest, len(self._filled)), size=count)
        places = (self._written - 1 - back) % len(self._rows)
        rows = self._rows.take(places, axis=0)
        is_step = rows[:, -1] > 0
        rows = rows[is_step]
        later = (places[is_step] + rows[:, -1].astype(np.int64)) % len(self._rows)
        later_inputs = self._rows.take(later, axis=0)[:, : self._n_inputs]
        inputs = scaling(rows[:, : self._n_inputs])
        return Transitions(
            inputs, rows[:, self._n_inputs : -3], rows[:, -3], scaling(later_inputs), rows[:, -2]
        )

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"rows": self._filled}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._filled[:] = state["rows"]

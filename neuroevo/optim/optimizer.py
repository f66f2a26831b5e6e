"""The ask-and-tell interface of every optimiser of vectors."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from neuroevo.optim.losses import as_losses, is_better
from neuroevo.optim.state import Stateful

# What an optimiser remembers between `ask` and `tell`. The entry "genomes" has a row for each candidate.
Asked = dict[str, np.ndarray]


class Optimizer(Stateful, ABC):
    """Proposes candidates in `ask`, and learns from their losses in `tell`. Lower is better.

    It can be saved with `state_dict` at any time, even between `ask` and `tell`. A subclass implements
    `_sample` and `_update`.

    Attributes:
        best_loss: The lowest loss so far, or NaN until there is one. If losses are noisy, it is too low.
    """

    saved: ClassVar[tuple[str, ...]] = ("_best", "_asked", "_rng")

    def __init__(self, start: np.ndarray, rng: np.random.Generator) -> None:
        self.best_loss = math.nan
        self._best = start.copy()
        self._rng = rng
        self._asked: Asked | None = None

    @property
    def best(self) -> np.ndarray:
        """The `[D]` candidate that had `best_loss`, or the starting point until there is one."""
        return self._decode(self._best[None])[0]

    def ask(self) -> np.ndarray:
        """Return `[P, D]` candidates. Asking again before `tell` returns the same ones."""
        return self._decode(self.genomes())

    def genomes(self) -> np.ndarray:
        """Do what `ask` does, but return the optimiser's own array, which the caller must not change.

        It holds the candidates themselves, unless the optimiser has a coding or bounds.
        """
        if self._asked is None:
            self._asked = self._sample()
        return self._asked["genomes"]

    def tell(self, losses: ArrayLike) -> None:
        """Take the `[P]` losses of the candidates from the last `ask`. NaN ranks last."""
        asked = self._asked
        if asked is None:
            raise RuntimeError("Call ask() before tell().")
        values = as_losses(losses, len(asked["genomes"]))
        self._asked = None
        winner = values.argsort(kind="stable")[0]
        if is_better(values[winner], self.best_loss):
            self._best = asked["genomes"][winner].copy()
            self.best_loss = float(values[winner])
        self._update(asked, values)

    def state_dict(self) -> dict[str, Any]:
        # The loss is stored in an array, because JSON has no NaN.
        return super().state_dict() | {"best_loss": np.array([self.best_loss])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.best_loss = float(state["best_loss"][0])

    def _decode(self, genomes: np.ndarray) -> np.ndarray:
        """Return the candidates that the genomes stand for, in a new array."""
        return genomes.copy()

    @abstractmethod
    def _sample(self) -> Asked:
        """Draw the next generation."""

    @abstractmethod
    def _update(self, asked: Asked, losses: np.ndarray) -> None:
        """Learn from the losses of the generation that `_sample` drew."""

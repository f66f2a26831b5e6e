"""Passing a batch from model to model. Nothing here imports torch."""

from typing import Any, Protocol

import numpy as np

from neuroevo.core.batches import Array, Batch

Scores = Array  # [rows, outputs], in the form that the runtime produces
State = dict[str, Array]  # hidden values by name, whose first axis is the row
STATE = "state/"  # the prefix of the values that one part of a chain passes to the next


class RowScorer(Protocol):
    """What routing needs of a model. `StageModel` describes both members."""

    reads_state: bool

    def run(
        self, batch: Batch, rows: np.ndarray, state: State | None = None
    ) -> tuple[Scores, State | None]: ...


class Relay:
    """One batch on its way through the stages. It carries the hidden state along a chain.

    A model that reads the state may only get rows that the model which wrote it got too.
    """

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self._state: State = {}
        self._state_rows: Any = None

    def scores(self, model: RowScorer, rows: np.ndarray) -> Scores:
        """Return the model's `[len(rows), outputs]` scores for the rows at these sorted positions."""
        scores, state = model.run(self.batch, rows, self._state_of(rows) if model.reads_state else None)
        if state is not None:
            self._state = state
            self._state_rows = rows
        return scores

    def _state_of(self, rows: np.ndarray) -> State:
        if not self._state or len(rows) == len(self._state_rows):
            return self._state
        places = self._state_rows.searchsorted(rows)
        return {name: values[places] for name, values in self._state.items()}

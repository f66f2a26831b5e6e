"""Answering several requests at once, so that each gets the bits that it would get alone.

The kernels for evolved nets and for encoders compute each row by itself, so the requests share their calls.
onnxruntime and OpenVINO choose their arithmetic by the size of a batch, and a user's model may read the
padding. So any other model is called once for each request, with that request's own padding.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from neuroevo.bundle.padding import padded_together
from neuroevo.core.batches import Batch, n_rows, tensors_of
from neuroevo.data.layout import with_tensors
from neuroevo.runtimes.relay import Relay


class SharedCallError(Exception):
    """A model failed on the rows of several requests. Each must be answered alone, so that only one fails."""


def joined_batch(batches: Sequence[Batch], blanks: Mapping[str, float]) -> Batch:
    """Join batches. A tensor is padded on the right with its value in `blanks`, or else with zeros."""
    named = list(map(tensors_of, batches))
    arrays = {name: padded_together([own[name] for own in named], blanks.get(name, 0)) for name in named[0]}
    return with_tensors(batches[0], arrays)


class RequestRelay:
    """A `Relay` over the batches of several requests. Their rows are numbered through."""

    def __init__(self, batches: Sequence[Batch]) -> None:
        self._own = list(map(Relay, batches))
        self._starts = np.cumsum([0, *map(n_rows, batches)])
        self._shared: dict[Any, Relay] = {}  # by the padding that a model expects

    def scores(self, model: Any, rows: np.ndarray) -> np.ndarray:
        """Return the model's scores for the rows at these sorted positions."""
        if not model.shares_calls:
            parts = zip(
                self._own, np.split(rows, rows.searchsorted(self._starts[1:-1])), self._starts, strict=False
            )
            return padded_together(
                [relay.scores(model, own - start) for relay, own, start in parts if len(own)]
            )
        padding = tuple(model.padding[:2]) if model.padding else ()
        if padding not in self._shared:
            blanks = dict([padding]) if padding else {}
            self._shared[padding] = Relay(joined_batch([relay.batch for relay in self._own], blanks))
        scores = self._shared[padding].scores(model, rows)
        if np.isnan(scores).all():  # as a stage gives when any one row makes it fail
            raise SharedCallError
        return scores

"""Routing the documents of a ranking, in NumPy. `outputs/ranking.py` explains the cut and the standing."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from neuroevo.core.batches import Batch, as_array, n_rows, take
from neuroevo.data.document_batches import by_query, in_length_groups
from neuroevo.runtimes.relay import Relay, RowScorer


class RankingRules(NamedTuple):
    """The methods of `Ranking` with these names, as functions of arrays."""

    settled: Callable[..., np.ndarray]
    chosen: Callable[..., np.ndarray]
    confidence: Callable[..., np.ndarray]


class QueryRouting(NamedTuple):
    """Each stage scores the open documents that pass the range check, and the fallback those that are left.

    A query's `stage` is the last that scored any of its documents.
    """

    rules: RankingRules
    stages: Sequence[RowScorer]
    thresholds: Sequence[float]
    fallback: RowScorer | None
    macs: Sequence[int]  # for one document: of each stage, and then of the fallback
    for_stages: Callable[[Batch], Batch]  # see `Signature.for_stages`

    def route(
        self, documents: Batch, present: np.ndarray, inside: np.ndarray, finite: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return the fields of a `Prediction`, except for `value`.

        Args:
            documents: the M documents of all the queries.
            present: their `[N, documents]` places.
            inside: the `[M]` mask of those that the stages may score.
            finite: the `[M]` mask of those that the fallback may score.
        """
        last = len(self.stages)
        standing = np.where(present, np.float32(np.nan), np.float32(-np.inf))
        scores = standing.copy()
        stage = np.full(len(present), last)
        macs = np.zeros_like(stage)

        def record(number: int, reached: np.ndarray, found: np.ndarray) -> np.ndarray:
            """Note that a model scored the `reached` documents. Return its scores, with NaN elsewhere."""
            own = by_query(np.where(np.isfinite(found), found, np.nan).astype(np.float32), reached, np.nan)
            scores[reached] = own[reached]
            stage[reached.any(1)] = number
            macs[:] += reached.sum(1) * self.macs[number]
            return own

        inside = by_query(inside, present, False)
        relay = Relay(self.for_stages(documents))
        for number, model in enumerate(self.stages):
            reached = np.isnan(standing) & inside
            if not len(rows := reached[present].nonzero()[0]):
                break
            own = record(number, reached, as_array(relay.scores(model, rows))[:, 0])
            standing = self.rules.settled(standing, own, self.thresholds[number])

        is_open = np.isnan(standing)
        stage[is_open.any(1)] = last
        scored = np.full_like(scores, np.nan)
        reached = is_open & by_query(finite, present, False)
        if self.fallback is not None and reached.any():
            left = take(documents, reached[present].nonzero()[0])
            scored = record(last, reached, in_length_groups(self._fallback_scores, left))
        answered = np.all(~is_open | ~np.isnan(scored), axis=1)
        label = np.where(answered[:, None], self.rules.chosen(standing, scores), -1)
        margin = self.rules.confidence(scores)
        return {
            "label": label,
            "stage": stage,
            "margin": margin,
            "answered": answered,
            "scores": scores,
            "macs": macs,
        }

    def _fallback_scores(self, documents: Batch) -> np.ndarray:
        assert self.fallback is not None
        return as_array(self.fallback.run(documents, np.arange(n_rows(documents)))[0])

"""What the stages of a ranking would answer for some queries, under any thresholds.

The stages and their thresholds are chosen as if each document were a row whose margin is its distance from
the cut. They are then certified on whole queries, with the routing that will serve.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from neuroevo.cascade.answers import ScoredRows, answers_of, noise_of
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.outputs import Ranking
from neuroevo.cascade.routing import Answers
from neuroevo.cascade.stage import Stage
from neuroevo.core.batches import Batch
from neuroevo.data.log import joined
from neuroevo.runtimes.model import run_batched

HARMS_PER_QUERY = 1.5  # in a query whose answer differs, about so many documents were settled wrongly
FAR = 1e6  # stands for the infinite lead of a document whose query has no more than `top_k`


@dataclass(frozen=True)
class QueryAnswers:
    """The scores of each stage. It has the methods of `Answers` that certification and the report use."""

    spec: Ranking
    scores: Tensor  # [stages, N, documents]; NaN where a stage does not score a document
    reference: Tensor  # [N, documents]: the fallback's scores
    independent: Any = field(default_factory=lambda: slice(None))  # as in `Answers`
    evidence: float = 1.0

    def __len__(self) -> int:
        return len(self.reference)

    def once(self) -> "QueryAnswers":
        return QueryAnswers(self.spec, self.scores[:, self.independent], self.reference[self.independent])

    def followed_by(self, other: "QueryAnswers") -> "QueryAnswers":
        by_query = [own.scores.permute(1, 2, 0) for own in (self, other)]
        scores = joined(by_query, torch.nan).permute(2, 0, 1)
        return QueryAnswers(self.spec, scores, joined([self.reference, other.reference], -torch.inf))

    def standings(self, thresholds: ArrayLike) -> list[Tensor]:
        """Return the standing before each stage, and after the last of those that have a threshold."""
        standings = [self.reference.masked_fill(self.reference > -torch.inf, torch.nan)]
        for scores, threshold in zip(self.scores, np.asarray(thresholds).tolist(), strict=False):
            standings.append(self.spec.settled(standings[-1], scores, threshold))
        return standings

    def routed(self, thresholds: ArrayLike) -> np.ndarray:
        """Return the stage that settles each document."""
        is_open = torch.stack(self.standings(thresholds)).isnan()
        return is_open[1:].sum(0)[is_open[0]].numpy()

    def changes(self, thresholds: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        answers = self.spec.chosen(self.standings(thresholds)[-1], self.reference)
        harmed = self.spec.differing(answers, self.reference).numpy()
        return harmed, np.zeros_like(harmed)

    def deferred_share(self, thresholds: ArrayLike) -> float:
        """Return the share of the queries of which any document reaches the fallback."""
        return self.standings(thresholds)[-1].isnan().any(1).double().mean().item()

    def by_document(self, stages: Sequence[Stage]) -> Answers:
        """Return how each stage would do on each document, if it were the only stage."""
        present = self.reference > -torch.inf

        def leads(scores: Tensor) -> np.ndarray:
            return self.spec.leads(scores.masked_fill(~present, -torch.inf))[present].clamp(-FAR, FAR).numpy()

        true = leads(self.reference)
        found = np.stack(list(map(leads, self.scores)))
        margins = np.abs(found)
        noise = list(map(noise_of, stages, found - true, margins))
        return Answers(
            margins, found * true >= 0, np.ones(len(true), bool), np.zeros(len(true), int), noise=noise
        )


def answers_for(
    cascade: Cascade, scored: ScoredRows, sets: np.ndarray | None = None, exact: Collection[int] = ()
) -> Any:
    """Return `answers_of` or, for a ranking, the `QueryAnswers`.

    `sets` are all the `[sets, stages]` thresholds that will be tried, from strict to loose, if they are
    known. A stage then skips what cannot reach it. `exact` is as in `answers_of`.
    """
    spec = cascade.signature.spec
    if not isinstance(spec, Ranking):
        return answers_of(cascade, scored, None if sets is None else sets[0].tolist(), exact)
    documents = scored.rows
    queries = replace(documents, scores=scored.scores).by_input()
    assert queries.scores is not None
    reference = queries.scores.cpu()
    present = reference > -torch.inf
    scores = torch.full((len(cascade.stages), *reference.shape), torch.nan)
    answers = QueryAnswers(spec, scores, reference, queries.independent, queries.evidence)
    signature = cascade.signature
    inside = present.masked_scatter(present, admitted(cascade, documents.x))
    for number, stage in enumerate(cascade.stages):
        reached = inside
        if sets is not None:  # a looser threshold may move the cut, and so keep another document open
            earlier = np.unique(sets[:, :number], axis=0)
            reached = inside & torch.stack([answers.standings(own)[-1].isnan() for own in earlier]).any(0)
        if number in exact:
            scores[number][reached] = reference[reached]
        elif len(rows := reached[present].numpy().nonzero()[0]):

            def run(batch: Batch, stage: Stage = stage) -> Tensor:
                return stage(signature.for_stages(batch))[:, 0].float().cpu()

            scores[number][reached] = run_batched(run, documents.x[rows]).nan_to_num(*[torch.nan] * 3)
    return answers


def admitted(cascade: Cascade, x: Any) -> Tensor:
    """Return the mask of the rows `x`, or in a ranking of the documents, that pass the range check."""
    return run_batched(lambda batch: cascade.guard(cascade.signature.guarded(batch)), x).cpu()

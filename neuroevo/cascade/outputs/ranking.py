"""Ranking: an input is a query with its documents, and the answer is the best few of those.

The stages and the fallback score one document at a time. The *cut* lies between the last document of the
answer and the next one. A stage settles the documents that are far from it, and only the others go on.

The *standing* of `[N, documents]` records that: infinity for a document that is in the answer, minus infinity
for one that is out or absent, and NaN for one that is still open.
"""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from neuroevo.cascade.outputs.spec import OutputSpec
from neuroevo.cascade.outputs.values import Estimate
from neuroevo.core.batches import Batch, first_of, tensors_of
from neuroevo.data.documents import document_scores


@dataclass(frozen=True)
class Ranking(OutputSpec):
    """The scores are `[N, documents]`, and minus infinity for padding. The answer is `[N, top_k]` positions.

    Attributes:
        top_k: the number of documents in an answer. If a query has fewer, the rest are -1.
        padded: whether a document whose tensors are all zero is padding.
        n_axes: the most axes that a tensor has in a batch of queries. A batch of documents has one fewer.
    """

    top_k: int
    padded: bool = False
    n_axes: int = 0

    kind = "ranking"
    rule = None
    blank = -math.inf

    def decode(self, scores: Tensor) -> Tensor:
        best, positions = self._best(scores, self.top_k)
        return torch.where(best > -math.inf, positions, -1)

    def differ(self, answers: Tensor, reference: Tensor) -> Tensor:
        return (answers.sort(1).values != reference.sort(1).values).any(1)

    def confidence(self, outputs: Tensor) -> Tensor:
        best, _ = self._best(outputs, self.top_k + 1)
        return torch.where(best[:, -1] == -math.inf, math.inf, best[:, -2] - best[:, -1])

    def describe(self) -> str:
        if self.top_k == 1:
            return "the best document differs"
        return f"the best {self.top_k} documents differ as a set"

    def for_nets(self, scores: Tensor) -> tuple[OutputSpec, Tensor]:
        return Estimate(), scores

    def holds_queries(self, batch: Batch) -> bool:
        """Return whether this is a batch of queries, and not one of single documents."""
        return max(tensor.ndim for tensor in tensors_of(batch).values()) == self.n_axes

    def scores_of(self, model: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        if not self.holds_queries(batch):
            return model(batch)
        return document_scores(model, batch, self.padded)

    def shape_for(self, batch: Batch) -> tuple[int, ...]:
        return tuple(first_of(batch).shape[:2])

    def is_valid(self, scores: Tensor) -> Tensor:
        return (scores < math.inf).all(1)

    def cells(self, answers: Tensor, classes: Sequence[str]) -> list[str]:
        return [json.dumps([position for position in row if position >= 0]) for row in answers.tolist()]

    def leads(self, scores: Tensor) -> Tensor:
        """Return each document's lead over the best one outside the cut, or its lag behind the last inside.

        A lag is negative. A document with the score NaN may be the best or the worst, so it has neither, and
        counts against the others in both ways.
        """
        is_unknown = scores.isnan()
        last_in = self._best(scores.masked_fill(is_unknown, -math.inf), self.top_k)[0][:, -1:]
        first_out = self._best(scores.masked_fill(is_unknown, math.inf), self.top_k + 1)[0][:, -1:]
        return torch.where(
            scores > first_out, scores - first_out, torch.where(scores < last_in, scores - last_in, 0)
        )

    def settled(self, standing: Tensor, scores: Tensor, threshold: float) -> Tensor:
        """Return the standing after a stage has given these `scores` to the open documents."""
        is_open = standing.isnan()
        leads = self.leads(torch.where(is_open, scores, standing))
        is_far = is_open & (leads != 0) & (leads.abs() >= threshold)
        return torch.where(is_far, leads * math.inf, standing)

    def chosen(self, standing: Tensor, scores: Tensor) -> Tensor:
        """Return the answer, given the last score that each document got. It is ordered by those scores."""
        positions = self.decode(torch.where(standing.isnan(), scores, standing))
        own = torch.where(positions >= 0, scores.gather(1, positions.clamp(min=0)), -math.inf)
        return positions.gather(1, own.topk(self.top_k).indices)

    def _best(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return the best scores and their positions. Of two equal ones the first wins, as in ONNX."""
        padded = F.pad(scores, (0, count), value=-math.inf)
        if torch.compiler.is_exporting():
            return padded.topk(count)
        best, positions = padded.sort(dim=1, descending=True, stable=True)
        return best[:, :count], positions[:, :count]

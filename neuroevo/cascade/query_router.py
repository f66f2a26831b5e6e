"""Routing the documents of a ranking. `outputs/ranking.py` explains the cut and the standing."""

from typing import Any

import torch
from torch import Tensor

from neuroevo.cascade.prediction import Prediction
from neuroevo.cascade.router import Router
from neuroevo.core.batches import Batch
from neuroevo.data.documents import by_query, documents_in, in_length_groups, present_in
from neuroevo.runtimes.chains import Relay
from neuroevo.runtimes.model import run_on_rows


class QueryRouter(Router):
    """Each stage scores the open documents that pass the range check, and the fallback those that are left.

    A query's `stage` is the last that scored any of its documents. No gradients are kept.
    """

    def admits(self, raw: Batch) -> Tensor:
        present, _, guarded = self._taken_apart(raw)
        return by_query(self.guard(guarded), present, True).all(1)

    def scores(self, x: Tensor, raw: Batch, bypass: bool = False) -> Tensor:
        return self.predict(x, raw, bypass).scores

    @torch.no_grad()
    def predict(self, x: Tensor, raw: Batch, bypass: bool = False) -> Prediction:
        spec: Any = self.signature.spec
        last = len(self.stages)
        present, documents, guarded = self._taken_apart(raw)
        standing = torch.where(present, torch.nan, -torch.inf)
        scores = standing.clone()
        stage = torch.full((len(present),), last)
        macs = torch.zeros_like(stage)

        def record(number: int, reached: Tensor, found: Any, cost: int) -> Tensor:
            """Note that a model scored the `reached` documents. Return its scores, with NaN elsewhere."""
            own = by_query(torch.as_tensor(found, device="cpu")[:, 0].float(), reached, torch.nan)
            own = own.nan_to_num(torch.nan, torch.nan, torch.nan)
            scores[reached] = own[reached]
            stage[reached.any(1)] = number
            macs.add_(reached.sum(1), alpha=cost)
            return own

        inside = by_query(self.guard(guarded).cpu() & (not bypass), present, False)
        relay = Relay(self.signature.for_stages(documents))
        for number, current in enumerate(self.stages):
            reached = standing.isnan() & inside
            rows = reached[present].numpy().nonzero()[0]
            if not len(rows):
                break
            found = (
                relay.scores(current.model, rows)
                if current.model
                else run_on_rows(current, relay.batch, rows)
            )
            standing = spec.settled(standing, record(number, reached, found, current.macs), current.threshold)

        is_open = standing.isnan()
        stage[is_open.any(1)] = last
        scored = torch.full_like(scores, torch.nan)
        reached = is_open & by_query(guarded.flatten(1).isfinite().all(1).cpu(), present, False)
        if (fallback := self.fallback) is not None and reached.any():
            rows = reached[present].numpy().nonzero()[0]
            found = run_on_rows(lambda batch: in_length_groups(fallback, batch), documents, rows)
            scored = record(last, reached, found, self.fallback_macs)
        answered = ~(is_open & scored.isnan()).any(1)
        label = torch.where(answered[:, None], spec.chosen(standing, scores), -1)
        margin = spec.confidence(scores)
        result = Prediction.of(label, stage=stage, margin=margin, answered=answered, scores=scores, macs=macs)
        return result if x.is_cpu else Prediction(*(column.to(x.device) for column in result))

    def _taken_apart(self, queries: Batch) -> tuple[Tensor, Batch, Tensor]:
        """Return which documents are present, those documents, and what the range check reads of them."""
        spec: Any = self.signature.spec
        present = present_in(queries, spec.padded).cpu()
        documents = documents_in(queries, present)
        with torch.autocast(self.guard.low.device.type, enabled=False):
            return present, documents, self.signature.guarded(documents)

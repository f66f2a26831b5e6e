"""The router of a `Cascade` that ranks documents."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuroevo.cascade.prediction import Prediction
from neuroevo.cascade.query_routing import QueryRouting, RankingRules
from neuroevo.cascade.router import Router
from neuroevo.core.batches import Batch, as_array, as_tensors
from neuroevo.data.document_batches import by_query, documents_in, presence
from neuroevo.runtimes.model import OnRows


class QueryRouter(Router):
    """Runs the range check and the models in PyTorch, for a `QueryRouting`. No gradients are kept."""

    def admits(self, raw: Batch) -> Tensor:
        present, _, guarded = self._taken_apart(raw)
        return torch.from_numpy(by_query(as_array(self.guard(guarded)), present, True).all(1)).to(
            guarded.device
        )

    def scores(self, x: Tensor, raw: Batch, bypass: bool = False) -> Tensor:
        return self.predict(x, raw, bypass).scores

    @torch.no_grad()
    def predict(self, x: Tensor, raw: Batch, bypass: bool = False) -> Prediction:
        spec: Any = self.signature.spec
        routing = QueryRouting(
            RankingRules(*(_on_arrays(getattr(spec, name)) for name in RankingRules._fields)),
            [stage.scorer for stage in self.stages],
            [stage.threshold for stage in self.stages],
            None if self.fallback is None else OnRows(self.fallback),
            [*(stage.macs for stage in self.stages), self.fallback_macs],
            self.signature.for_stages,
        )
        present, documents, guarded = self._taken_apart(raw)
        inside = as_array(self.guard(guarded)) & (not bypass)
        finite = as_array(guarded.flatten(1).isfinite().all(1))
        found = as_tensors(routing.route(documents, present, inside, finite))
        result = Prediction.of(found.pop("label"), **found)
        return result if x.is_cpu else Prediction(*(column.to(x.device) for column in result))

    def _taken_apart(self, queries: Batch) -> tuple[np.ndarray, Batch, Tensor]:
        """Return which documents are present, those documents, and what the range check reads of them."""
        spec: Any = self.signature.spec
        present = presence(queries, spec.padded)
        documents = documents_in(queries, present)
        with torch.autocast(self.guard.low.device.type, enabled=False):
            return present, documents, self.signature.guarded(documents)


def _on_arrays(function: Callable[..., Tensor]) -> Callable[..., np.ndarray]:
    def apply(*arguments: Any) -> np.ndarray:
        return function(*(torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in arguments)).numpy()

    return apply

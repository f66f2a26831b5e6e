"""Models that run together."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from neuroevo.core.batches import Batch
from neuroevo.data.log import batch_size_for
from neuroevo.nets.modules import PopulationNet
from neuroevo.runtimes.model import is_external, run_batched


class Member(NamedTuple):
    name: str
    model: Any  # a `Model`, whose kind says what more it has

    @property
    def is_graph(self) -> bool:
        """Graphs are run, and exported, several at once."""
        return self.model.kind == "graph"


class ModelGroup(nn.Module):
    """`[N, ...]` to `[members, N, n_outputs]`. All the graphs among them run in one batched pass."""

    def __init__(self, members: Sequence[Member], n_outputs: int, device: torch.device | str = "cpu") -> None:
        super().__init__()
        self.names, self.n_outputs = tuple(member.name for member in members), n_outputs
        self._is_graph = [member.is_graph for member in members]
        graphs = [member.model for member in members if member.is_graph]
        others = [member.model for member in members if not member.is_graph]
        self.nets = PopulationNet(graphs).requires_grad_(False).to(device) if graphs else None
        self.others = nn.ModuleList(model if is_external(model) else model.to(device) for model in others)
        self._only_nets = not others

    @property
    def members(self) -> list[Member]:
        models = self._in_order(self.nets.graphs if self.nets else [], list(self.others))
        return list(map(Member, self.names, models))

    def forward(self, features: Tensor, raw: Batch = None) -> Tensor:
        """A user's model reads the `raw` rows, and all the others their pooled `features`."""
        if (nets := self.nets) and self._only_nets:
            return nets.forward(features)
        others = [self._scores(model, raw if is_external(model) else features) for model in self.others]
        return torch.stack(self._in_order(nets(features) if nets else [], others))

    def _scores(self, model: nn.Module, x: Any) -> Tensor:
        """A model without a "don't know" gets its lowest score there, which changes no margin."""
        scores = run_batched(model, x) if isinstance(x, Tensor) and len(x) > batch_size_for(x) else model(x)
        return scores if scores.shape[1] == self.n_outputs else torch.cat([scores, scores.amin(1, True)], 1)

    def _in_order(self, of_graphs: Any, of_others: Any) -> list[Any]:
        graphs, others = iter(of_graphs), iter(of_others)
        return [next(graphs if is_graph else others) for is_graph in self._is_graph]

"""Models that run together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.cascade.models.families import Model
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import PopulationNet


class Member(NamedTuple):
    name: str
    model: Model


class ModelGroup(nn.Module):
    """`[N, ...]` to `[members, N, outputs]`. All the networks among them run in one batched pass."""

    def __init__(self, members: Sequence[Member]) -> None:
        super().__init__()
        self.names = tuple(member.name for member in members)
        graphs = [model for _, model in members if isinstance(model, Graph)]
        self.nets = PopulationNet(graphs).requires_grad_(False) if graphs else None
        self.others = nn.ModuleList(model for _, model in members if not isinstance(model, Graph))
        self._only_nets = len(graphs) == len(members)
        self.macs = sum(model.macs for _, model in members)
        # Where each member stands when the networks come first.
        self._place = np.argsort(
            np.argsort([not isinstance(model, Graph) for _, model in members], kind="stable")
        )

    @property
    def members(self) -> list[Member]:
        models: list = [*(self.nets.graphs if self.nets else []), *self.others]
        return [Member(name, models[place]) for name, place in zip(self.names, self._place, strict=True)]

    def forward(self, x: Tensor) -> Tensor:
        if (nets := self.nets) and self._only_nets:
            return nets.forward(x)
        outputs = [*(nets(x) if nets else []), *(model(x) for model in self.others)]
        return torch.stack([outputs[place] for place in self._place])

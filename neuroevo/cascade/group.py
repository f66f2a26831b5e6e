"""The named models of a cascade, and groups of them that run together."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from neuroevo.cascade.signature import Signature
from neuroevo.core.batches import Batch
from neuroevo.nets.modules import PopulationNet
from neuroevo.runtimes.model import is_external, run_in_pieces


class Member(NamedTuple):
    """A model that can be in a stage, with the name that reports show."""

    name: str
    model: Any  # a `Graph` or a `StageModel`

    @property
    def is_graph(self) -> bool:
        """Whether the model is a sparse graph. Those are run, and exported, several at once."""
        return self.model.kind == "graph"


class ModelGroup(nn.Module):
    """Runs several models on one batch.

    Attributes:
        names: the names of the members, in order.
        nets: all the graphs among them, which run in one batched pass; None if there are none.
        others: the stage models among them.
    """

    def __init__(
        self,
        members: Sequence[Member],
        n_outputs: int,
        device: torch.device | str = "cpu",
        predicts_errors: bool = False,
    ) -> None:
        """With `predicts_errors`, the output after the scores is a predicted error, and not "don't know"."""
        super().__init__()
        self._predicts_errors = predicts_errors
        self.names = tuple(member.name for member in members)
        self.n_outputs = n_outputs
        self._is_graph = [member.is_graph for member in members]
        graphs = [member.model for member in members if member.is_graph]
        others = [member.model for member in members if not member.is_graph]
        self.nets = PopulationNet(graphs).requires_grad_(False).to(device) if graphs else None
        self.others = nn.ModuleList(model if is_external(model) else model.to(device) for model in others)
        self._only_nets = not others

    @classmethod
    def of(cls, members: Sequence[Member], signature: Signature, device: torch.device) -> "ModelGroup":
        """Return the group of these members in a cascade with this signature."""
        return cls(members, signature.n_outputs, device, not signature.output.has_margin)

    @property
    def members(self) -> list[Member]:
        """The models in their original order, with their current weights."""
        models = self._in_order(self.nets.graphs if self.nets else [], list(self.others))
        return list(map(Member, self.names, models))

    def place_beside(self, fallback: nn.Module) -> None:
        """Replace each model with its form for a cascade with this fallback. See `StageModel.beside`."""
        others: list[Any] = list(self.others)
        self.others = nn.ModuleList(model.beside(fallback) for model in others)

    def forward(self, features: Tensor, raw: Batch = None) -> Tensor:
        """Return `[members, N, n_outputs]`. External models read the `raw` rows, others the `features`."""
        if (nets := self.nets) and self._only_nets:
            return nets.forward(features)
        others = [self._scores(model, raw if is_external(model) else features) for model in self.others]
        return torch.stack(self._in_order(nets(features) if nets else [], others))

    def _scores(self, model: nn.Module, x: Any) -> Tensor:
        """Run a model. If it lacks the output after the scores, add one that has no effect on the margin."""
        scores = run_in_pieces(model, x)
        if scores.ndim > 2 or scores.shape[1] >= self.n_outputs:
            return scores
        neutral = torch.zeros_like(scores[:, :1]) if self._predicts_errors else scores.amin(1, True)
        return torch.cat([scores, neutral], 1)

    def _in_order(self, of_graphs: Any, of_others: Any) -> list[Any]:
        graphs = iter(of_graphs)
        others = iter(of_others)
        return [next(graphs if is_graph else others) for is_graph in self._is_graph]

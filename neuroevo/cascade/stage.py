"""One stage of a cascade: the models that it reads, their formula, and a threshold."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from neuroevo.cascade.signature import Signature
from neuroevo.ensemble.bank import Bank
from neuroevo.ensemble.build import Recipe
from neuroevo.gp.printing import format_formula
from neuroevo.nets.margin import margin

LARGEST_DECIDES = torch.finfo(torch.float32).tiny  # the threshold that defers only ties and "don't know"


class Plan(NamedTuple):
    name: str
    recipe: Recipe
    threshold: float = -math.inf
    min_margin: float = 0.0  # the least lead after a sigmoid


class Stage(nn.Module):
    """`[N, ...]` to `[N, outputs]`: a single model, or an ensemble whose members run in one pass.

    `banks` hold the cascade's models up to this stage. The stage owns the last if `owns_last`.
    """

    def __init__(self, plan: Plan, banks: Sequence[Bank], owns_last: bool, signature: Signature) -> None:
        super().__init__()
        self.plan, self._banks, self._signature = plan, tuple(banks), signature
        self.bank = banks[-1] if owns_last else None
        # Per sample that reaches the stage; models that ran earlier are not paid for again.
        self.macs = (self.bank.macs if self.bank else 0) + plan.recipe.operations(signature.n_outputs)
        if owns_last and len(banks) == 1:
            self.macs += signature.pooling_macs

    @property
    def name(self) -> str:
        return self.plan.name

    @property
    def threshold(self) -> float:
        return self.plan.threshold

    @property
    def formula(self) -> str:
        names = [name for bank in self._banks for name in bank.names]
        return format_formula(self.plan.recipe.formula, [names[model] for model in self.plan.recipe.reads])

    def extra_repr(self) -> str:
        return f"{self.formula}, threshold={self.threshold:.4g}, macs={self.macs}"

    def forward(self, x: Tensor) -> Tensor:
        x = self._signature.pooled(x)
        return self.plan.recipe(torch.cat([bank(x) for bank in self._banks]))

    def resume(self, x: Tensor, known: Tensor | None) -> tuple[Tensor, Tensor]:
        """The scores, and every model's outputs so far, from pooled rows and the earlier models' outputs."""
        if self.bank:
            known = self.bank(x) if known is None else torch.cat([known, self.bank(x)])
        assert known is not None
        return self.plan.recipe(known), known

    def answers(self, scores: Tensor, n_classes: int) -> tuple[Tensor, Tensor]:
        """Which rows this stage answers, and their margins. Regression has none, and answers all."""
        if not n_classes:
            return scores[:, 0].isfinite(), torch.full_like(scores[:, 0], torch.nan)
        margins = margin(scores, n_classes)
        sure = (margins >= self.threshold) & (margins < torch.inf)
        if self.plan.min_margin:
            sure &= margin(scores.sigmoid(), n_classes) >= self.plan.min_margin
        return sure, margins

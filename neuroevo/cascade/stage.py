"""One stage of a cascade: the models that it reads, their formula, and a threshold."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import ModelGroup
from neuroevo.cascade.signature import Signature
from neuroevo.gp import formula
from neuroevo.gp.printing import format_formula
from neuroevo.nets.margin import margin

LARGEST_DECIDES = torch.finfo(torch.float32).tiny  # the threshold that defers only ties and "don't know"
ALONE = formula.variable(0)

Known = tuple[Tensor, ...]  # the outputs of each bank that has run, `[members, N, outputs]`


class StageSpec(NamedTuple):
    name: str
    combination: Combination
    threshold: float = -math.inf
    min_margin: float = 0.0  # the least lead after a sigmoid
    blend: bool = False  # whether it joins one new model with those that ran before it


class Stage(nn.Module):
    """`[N, ...]` to `[N, outputs]`: a single model, or an ensemble whose members run in one pass.

    `banks` hold the cascade's models up to this stage. The stage owns the last if `owns_last`.
    """

    def __init__(
        self, plan: StageSpec, banks: Sequence[ModelGroup], owns_last: bool, signature: Signature
    ) -> None:
        super().__init__()
        self.plan, self._banks, self._signature = plan, tuple(banks), signature
        self.bank, self._owns_last = banks[-1] if owns_last else None, owns_last
        places = [(index, member) for index, bank in enumerate(banks) for member in range(len(bank.names))]
        self._places = [places[model] for model in plan.combination.reads]
        # Per sample that reaches the stage; models that ran earlier are not paid for again.
        self.macs = (self.bank.macs if self.bank else 0) + plan.combination.operations(signature.n_outputs)
        if owns_last and len(banks) == 1:
            self.macs += signature.pooling_macs

    @property
    def name(self) -> str:
        return self.plan.name

    @property
    def threshold(self) -> float:
        return self.plan.threshold

    @property
    def kind(self) -> str:
        """One of single, ensemble and blend. A name says nothing of this."""
        return "single" if len(self._places) == 1 else "blend" if self.plan.blend else "ensemble"

    @property
    def model_names(self) -> list[str]:
        return [self._banks[bank].names[member] for bank, member in self._places]

    @property
    def formula(self) -> str:
        return format_formula(self.plan.combination.formula, self.model_names)

    def extra_repr(self) -> str:
        return f"{self.formula}, threshold={self.threshold:.4g}, macs={self.macs}"

    def forward(self, x: Tensor) -> Tensor:
        x = self._signature.pooled(x)
        return self.plan.combination(torch.cat([bank(x) for bank in self._banks]))

    def resume(self, x: Tensor, known: Known | None) -> tuple[Tensor, Known]:
        """The scores, and every bank's outputs so far, from pooled rows and the earlier banks' outputs."""
        known = (*(known or ()), self._banks[-1](x)) if self._owns_last else known or ()
        outputs = [known[bank][member] for bank, member in self._places]
        tree = self.plan.combination.formula
        return outputs[0] if tree == ALONE else formula.evaluate(tree, outputs), known

    def answers(self, scores: Tensor, n_classes: int) -> tuple[Tensor, Tensor]:
        """Which rows this stage answers, and their margins. Regression has none, and answers all."""
        if not n_classes:
            return scores[:, 0].isfinite(), torch.full_like(scores[:, 0], torch.nan)
        margins = margin(scores, n_classes)
        return self._sure(scores, margins), margins

    def deferred(self, scores: Tensor) -> Tensor | None:
        """The positions of the rows that `answers` refuses; None if there are none."""
        if n_classes := len(self._signature.classes):
            margins = margin(scores, n_classes)
            least, most = (margins, margins) if margins.numel() == 1 else margins.aminmax()
            if self.threshold <= least.item() and most.item() < math.inf and not self.plan.min_margin:
                return None
            sure = self._sure(scores, margins)
        else:
            sure = self.answers(scores, 0)[0]
        (left,) = sure.logical_not().nonzero(as_tuple=True)
        return left if left.shape[0] else None

    def _sure(self, scores: Tensor, margins: Tensor) -> Tensor:
        sure = (margins >= self.threshold) & (margins < math.inf)
        if self.plan.min_margin:
            sure &= margin(scores.sigmoid(), len(self._signature.classes)) >= self.plan.min_margin
        return sure

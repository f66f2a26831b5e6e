"""One stage of a cascade: the models that it reads, their formula, and a threshold."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import ModelGroup
from neuroevo.cascade.signature import Signature
from neuroevo.core.batches import Batch
from neuroevo.gp import formula
from neuroevo.gp.printing import format_formula
from neuroevo.nets.margin import margin
from neuroevo.runtimes.model import is_external
from neuroevo.runtimes.onnx.model import OnnxModel

LARGEST_DECIDES = torch.finfo(torch.float32).tiny  # the threshold that defers only ties and "don't know"
ANSWERS_ALL = torch.finfo(torch.float32).min  # the one that defers only rows outside the guard
ALONE = formula.variable(0)


class Computed(NamedTuple):
    """What the stages so far hand on, for the rows that they deferred."""

    features: Tensor | None = None  # the pooled rows, once a model has needed them
    outputs: tuple[Tensor, ...] = ()  # of each group that has run, `[members, N, outputs]`

    def of(self, rows: Tensor) -> "Computed":
        features = None if self.features is None else self.features.index_select(0, rows)
        return Computed(features, tuple(group.index_select(1, rows) for group in self.outputs))


class StageSpec(NamedTuple):
    name: str
    combination: Combination
    threshold: float = -math.inf
    min_margin: float = 0.0  # the least lead after a sigmoid
    blend: bool = False  # whether it joins one new model with those that ran before it


class Stage(nn.Module):
    """`[N, ...]` to `[N, outputs]`: a single model, or an ensemble whose members run in one pass.

    `groups` hold the cascade's models up to this stage. The last is this stage's own `group`, unless it
    only reads models that have run. `macs` is per sample that reaches it.
    """

    def __init__(
        self, plan: StageSpec, groups: Sequence[ModelGroup], owns_last: bool, signature: Signature, macs: int
    ) -> None:
        super().__init__()
        self.plan, self._groups, self._signature, self.macs = plan, tuple(groups), signature, macs
        self.group, self._owns_last = groups[-1] if owns_last else None, owns_last
        places = [(index, member) for index, one in enumerate(groups) for member in range(len(one.names))]
        self._places = [places[model] for model in plan.combination.reads]
        external = [[is_external(model) for _, model in group.members] for group in groups]
        self._pools = owns_last and not all(external[-1]) and all(map(all, external[:-1]))
        self._reads_features = not all(all(external[group]) for group, _ in self._places)
        self.reads_raw = self._pools or (owns_last and any(external[-1]))
        for model in self.group.others if self.group else ():
            if isinstance(model, OnnxModel):
                for part in (*model.before, model):
                    part.n_scores = len(signature.classes) or 1

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        old = f"{prefix}bank."  # the first release's name for `group`
        for key in [key for key in state_dict if key.startswith(old)]:
            state_dict[f"{prefix}group.{key.removeprefix(old)}"] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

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
        return [self._groups[group].names[member] for group, member in self._places]

    @property
    def formula(self) -> str:
        return format_formula(self.plan.combination.formula, self.model_names)

    @property
    def onnx_model(self) -> OnnxModel | None:
        """If that is all the stage runs, and it reads the rows as they come."""
        models = list(self.group.others) if self.group else []
        alone = len(models) == len(self._places) == 1 and self.plan.combination.formula == ALONE
        raw = self._signature.pooled_shape == self._signature.shape
        return one if alone and isinstance(one := models[0], OnnxModel) and (one.external or raw) else None

    def extra_repr(self) -> str:
        return f"{self.formula}, threshold={self.threshold:.4g}, macs={self.macs}"

    def forward(self, x: Batch) -> Tensor:
        features = self._signature.pooled(x) if self._reads_features else None
        needed = dict.fromkeys(group for group, _ in self._places)
        return self._combined({group: self._groups[group](features, x) for group in needed})

    def _combined(self, by_group: Any) -> Tensor:
        outputs, tree = (
            [by_group[group][member] for group, member in self._places],
            self.plan.combination.formula,
        )
        return outputs[0] if tree == ALONE else formula.evaluate(tree, outputs)

    def resume(self, raw: Batch, computed: Computed) -> tuple[Tensor, Computed]:
        """The scores, and what to hand on. The `raw` rows are needed only if `reads_raw`."""
        if self._owns_last:
            features = self._signature.pooled(raw) if self._pools and raw is not None else computed.features
            computed = Computed(features, (*computed.outputs, self._groups[-1](features, raw)))
        return self._combined(computed.outputs), computed

    def deferred(self, scores: Tensor) -> Tensor | None:
        """The positions of the rows that it does not answer; None if there are none."""
        if n_classes := len(self._signature.classes):
            margins = margin(scores, n_classes)
            least, most = (margins, margins) if margins.numel() == 1 else margins.aminmax()
            if self.threshold <= least.item() and most.item() < math.inf and not self.plan.min_margin:
                return None
            sure = (margins >= self.threshold) & (margins < math.inf)
            if self.plan.min_margin:
                sure &= margin(scores.sigmoid(), n_classes) >= self.plan.min_margin
        else:  # regression has no margin
            sure = scores[:, 0].isfinite()
        (left,) = sure.logical_not().nonzero(as_tuple=True)
        return left if left.shape[0] else None

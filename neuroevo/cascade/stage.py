"""One stage of a cascade: the models that it reads, the formula that combines them, and a threshold."""

import math
from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from neuroevo.cascade.combination import Combination
from neuroevo.cascade.group import ModelGroup
from neuroevo.cascade.signature import Signature
from neuroevo.core.batches import Batch
from neuroevo.gp import formula
from neuroevo.gp.printing import format_formula
from neuroevo.runtimes.model import OnRows, StageModel, is_external
from neuroevo.runtimes.registry import runtime_of
from neuroevo.runtimes.relay import RowScorer

LARGEST_DECIDES = torch.finfo(torch.float32).tiny  # the threshold that defers only ties and "don't know"
ANSWERS_ALL = torch.finfo(torch.float32).min  # the threshold that defers only rows that fail the range check
SINGLE_MODEL = formula.variable(0)


class Origin(StrEnum):
    """How a stage relates to the fallback. This decides what may be assumed about its mistakes."""

    INDEPENDENT = "independent"  # evolved, or trained by the user
    DISTILLED = "distilled"  # cut from the fallback and then trained on the rows, like an early exit
    ROUNDED = "rounded"  # the whole fallback, with at most another rounding; it has learnt nothing


class StageSpec(NamedTuple):
    """The description of a stage, as plain data.

    Attributes:
        name: the name that reports show. Nothing else depends on it.
        combination: the models that the stage reads, and the formula that combines their outputs.
        threshold: the lowest margin at which the stage answers.
        min_margin: a second lower bound, on the margin after a sigmoid.
        blend: whether the stage combines one new model with models that earlier stages have run.
        origin: how the stage relates to the fallback.
    """

    name: str
    combination: Combination
    threshold: float = -math.inf
    min_margin: float = 0.0
    blend: bool = False
    origin: Origin = Origin.INDEPENDENT


class Computed(NamedTuple):
    """What the earlier stages have computed for the rows that they deferred, so that it is not repeated."""

    features: Tensor | None = None  # the pooled rows, once a model has needed them
    outputs: tuple[Tensor, ...] = ()  # `[members, N, outputs]` for each group that has run

    def of(self, rows: Tensor) -> "Computed":
        """Return the values of the rows at these positions."""
        features = None if self.features is None else self.features.index_select(0, rows)
        return Computed(features, tuple(group.index_select(1, rows) for group in self.outputs))


class Stage(nn.Module):
    """Maps a batch to `[N, outputs]` scores, with one model or with an ensemble that runs in one pass.

    Args:
        plan: the description of the stage. Its combination numbers the members of `groups`, in order.
        groups: the cascade's models up to this stage, with one group for each stage that adds any.
        owns_last: whether this stage adds the last group. Otherwise it only reads models that have run.
        signature: the cascade's inputs and outputs.
        macs: the cost of one row that reaches the stage.

    Attributes:
        group: the models that this stage adds, if there are any.
        reads_raw: whether `resume` needs the raw rows.
        differentiable: whether gradients flow through the stage.
    """

    def __init__(
        self, plan: StageSpec, groups: Sequence[ModelGroup], owns_last: bool, signature: Signature, macs: int
    ) -> None:
        super().__init__()
        self.plan = plan
        self.macs = macs
        self.group = groups[-1] if owns_last else None
        self._groups = tuple(groups)  # a tuple, so that the earlier stages' groups are not submodules
        self._owns_last = owns_last
        self._signature = signature
        places = [(number, slot) for number, group in enumerate(groups) for slot in range(len(group.names))]
        self._places = [places[model] for model in plan.combination.reads]

        external = [[is_external(model) for _, model in group.members] for group in groups]
        self._pools_first = owns_last and not all(external[-1]) and all(map(all, external[:-1]))
        self._reads_features = not all(all(external[group]) for group, _ in self._places)
        self.reads_raw = self._pools_first or (owns_last and any(external[-1]))

        models: list[Any] = list(self.group.others) if self.group else []
        self.differentiable = all(
            model.differentiable and runtime_of(model).differentiable for model in models
        )
        for model in models:
            for part in (*model.before, model):
                part.serve_in_stage(signature.output.n_scores)
        is_single = len(models) == len(self._places) == 1 and plan.combination.formula == SINGLE_MODEL
        self._is_direct = is_single and (models[0].external or signature.pooled_shape == signature.shape)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        stored = f"{prefix}bank."  # the name of `group` in the state dicts of version 0.1
        for key in [key for key in state_dict if key.startswith(stored)]:
            state_dict[f"{prefix}group.{key.removeprefix(stored)}"] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    @property
    def name(self) -> str:
        return self.plan.name

    @property
    def threshold(self) -> float:
        return self.plan.threshold

    @property
    def kind(self) -> str:
        """One of "single", "ensemble" and "blend"."""
        if len(self._places) == 1:
            return "single"
        return "blend" if self.plan.blend else "ensemble"

    @property
    def model_names(self) -> list[str]:
        """The names of the models that the formula reads."""
        return [self._groups[group].names[slot] for group, slot in self._places]

    @property
    def formula(self) -> str:
        """The formula that combines the models, as text."""
        return format_formula(self.plan.combination.formula, self.model_names)

    @property
    def model(self) -> StageModel | None:
        """The stage's only model, if that is a `StageModel` which reads the rows with no pooling."""
        return self._groups[-1].others[0] if self._is_direct else None  # type: ignore[return-value]

    @property
    def scorer(self) -> RowScorer:
        """What a `Relay` runs for this stage."""
        return OnRows(self) if self.model is None else self.model

    def extra_repr(self) -> str:
        return f"{self.formula}, threshold={self.threshold:.4g}, macs={self.macs}"

    def forward(self, x: Batch) -> Tensor:
        """Return the `[N, outputs]` scores, running every model that the formula reads."""
        features = self._signature.pooled(x) if self._reads_features else None
        needed = dict.fromkeys(group for group, _ in self._places)
        return self._combined({group: self._groups[group](features, x) for group in needed})

    def resume(self, raw: Batch, computed: Computed) -> tuple[Tensor, Computed]:
        """Return the scores and what later stages can reuse, running only the models that have not run."""
        if self._owns_last:
            features = computed.features
            if self._pools_first and raw is not None:
                features = self._signature.pooled(raw)
            computed = Computed(features, (*computed.outputs, self._groups[-1](features, raw)))
        return self._combined(computed.outputs), computed

    def deferred(self, scores: Tensor) -> Tensor | None:
        """Return the positions of the rows that this stage does not answer, or None if it answers all."""
        accepted = self._signature.output.accepts(scores, self.threshold, self.plan.min_margin)
        if accepted is None:
            return None
        (positions,) = accepted.logical_not().nonzero(as_tuple=True)
        return positions if positions.shape[0] else None

    def _combined(self, by_group: Any) -> Tensor:
        outputs = [by_group[group][slot] for group, slot in self._places]
        tree = self.plan.combination.formula
        return outputs[0] if tree == SINGLE_MODEL else formula.evaluate(tree, outputs)

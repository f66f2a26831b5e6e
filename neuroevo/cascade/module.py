"""The cascade: each stage sees only the rows that the one before deferred."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from neuroevo.cascade.guard import Guard
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import Plan, Stage
from neuroevo.data.inputs import batch_size_for
from neuroevo.ensemble.bank import Bank, Member
from neuroevo.errors import InputError
from neuroevo.nets.margin import margin

if TYPE_CHECKING:
    import pandas as pd


class Prediction(NamedTuple):
    """Each is `[N]`, but `scores`, which is `[N, classes]`, or `[N, 1]` in regression."""

    label: Tensor  # an index into `classes`; -1 if unanswered, and in regression
    stage: Tensor  # the model that answered; `len(stages)` for the fallback, and if none did
    margin: Tensor  # of the last model to see the row; NaN in regression, or if none did
    answered: Tensor
    value: Tensor  # regression's answer; NaN if unanswered, and for classes
    scores: Tensor
    macs: Tensor  # what the row cost


class Cascade(nn.Module):
    """Of `pool`, it keeps the models that its `plans` read, each once."""

    def __init__(
        self,
        signature: Signature,
        guard: Guard,
        pool: Sequence[Member],
        plans: Sequence[Plan],
        fallback: nn.Module | None = None,
        fallback_macs: int = 0,
    ) -> None:
        super().__init__()
        self.signature, self.guard = signature, guard
        self.stages = nn.ModuleList()
        banks: list[Bank] = []
        owned: list[int] = []
        for plan in plans:
            if new := [model for model in plan.recipe.reads if model not in owned]:
                banks.append(Bank([pool[model] for model in new]))
                owned += new
            recipe = plan.recipe._replace(reads=tuple(owned.index(model) for model in plan.recipe.reads))
            self.stages.append(Stage(plan._replace(recipe=recipe), banks, bool(new), signature))
        self.fallback, self.fallback_macs = fallback, fallback_macs
        self.report: dict[str, Any] | None = None  # the guarantee and test figures of the run that made it
        self.to(guard.low.device).eval()

    @property
    def classes(self) -> tuple[str, ...]:
        return self.signature.classes

    @property
    def evolved(self) -> list[Stage]:
        """`stages`, with their type."""
        return [stage for stage in self.stages if isinstance(stage, Stage)]

    @property
    def members(self) -> list[Member]:
        """The models that the stages' recipes number."""
        return [member for stage in self.evolved if stage.bank for member in stage.bank.members]

    def encode(self, frame: "pd.DataFrame") -> Tensor:
        """A table's rows as this model's input."""
        if self.signature.encoding is None:
            raise InputError("This model was not trained on a table; pass it tensors.")
        return self.signature.encoding.encode(frame).to(self.guard.low.device)

    def forward(self, x: Tensor) -> Tensor:
        """The scores of the model that answers each row or, failing that, saw it last. NaN if none did."""
        return self._route(x).scores

    @torch.no_grad()
    def predict(self, x: Tensor) -> Prediction:
        return self._route(x)

    def _route(self, x: Tensor) -> Prediction:
        x, n_classes, last = self._checked(x), len(self.classes), len(self.stages)
        scores = x.new_full((len(x), max(n_classes, 1)), torch.nan)
        margins = x.new_full((len(x),), torch.nan)
        stage_of = torch.full((len(x),), last, device=x.device)
        macs = torch.zeros_like(stage_of)

        rows, known = self.guard(x).nonzero()[:, 0], None
        seen = self.signature.pooled(_rows_of(x, rows)) if last and len(rows) else x
        for number, stage in enumerate(self.evolved):
            if not len(rows):
                break
            outputs, known = stage.resume(seen, known)
            sure, margins[rows] = stage.answers(outputs, n_classes)
            scores[rows] = outputs[:, : scores.shape[1]]
            macs[rows] += stage.macs
            stage_of[rows[sure]] = number
            left = (~sure).nonzero()[:, 0]
            rows, seen, known = rows[left], _rows_of(seen, left), known[:, left]

        answered = stage_of < last
        if self.fallback is not None and len(rows := (~answered).nonzero()[:, 0]):
            rows = rows[_rows_of(x, rows).flatten(1).isfinite().all(1)]
            if len(rows):
                outputs = self.fallback(_rows_of(x, rows))
                scores[rows], margins[rows] = outputs, margin(outputs, n_classes)
                macs[rows] += self.fallback_macs
                answered[rows] = outputs.isfinite().all(1)

        label = torch.where(answered & bool(n_classes), scores.argmax(1), -1)
        value = torch.where(answered & (not n_classes), scores[:, 0], torch.nan)
        return Prediction(label, stage_of, margins, answered, value, scores, macs)

    def _checked(self, x: Tensor) -> Tensor:
        shape = self.signature.shape
        if not isinstance(x, Tensor):
            raise InputError(f"Expected a tensor, not {type(x).__name__}. For a table, call encode() first.")
        if x.shape[1:] != shape:
            raise InputError(
                f"Expected inputs of shape [N, {', '.join(map(str, shape))}], not {list(x.shape)}."
            )
        if len(shape) == 3 and not x.is_floating_point():
            raise InputError(f"Expected float images, scaled as in training, not {x.dtype}.")
        return x.to(self.guard.low.dtype)


def _rows_of(x: Tensor, rows: Tensor) -> Tensor:
    return x if len(rows) == len(x) else x.index_select(0, rows)


def predict_batched(cascade: Cascade, x: Tensor) -> Prediction:
    parts = [cascade.predict(batch) for batch in x.split(batch_size_for(x))]
    return Prediction._make(torch.cat(column).cpu() for column in zip(*parts, strict=True))

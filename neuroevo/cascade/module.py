"""The cascade: each stage sees only the rows that the one before deferred."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from neuroevo.cascade.audit import Auditor, DisagreementBudget
from neuroevo.cascade.compiled import Compiled, compiled_for
from neuroevo.cascade.group import Member, ModelGroup
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.models.dense import DenseNetwork
from neuroevo.cascade.models.frozen import Frozen
from neuroevo.cascade.prediction import Prediction
from neuroevo.cascade.routing import Work, stage_macs
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import Computed, Stage, StageSpec
from neuroevo.cascade.watch import WeightWatch
from neuroevo.core.batches import Batch, first_of, mapped, take
from neuroevo.core.errors import InputError
from neuroevo.core.torch_state import is_traced
from neuroevo.data.log import Inputs, collated, in_order, spans_of
from neuroevo.nets.margin import margin
from neuroevo.nets.structured import Structured
from neuroevo.runtimes.model import is_external


class Visit(NamedTuple):
    number: int  # of a stage, or of the fallback
    rows: Tensor | None  # None for all
    outputs: Tensor


class Cascade(Structured):
    """Of `pool`, it keeps the models that its `plans` read, each once.

    Where no gradient is wanted it runs compiled code, unless `compiled` is set to False. While the weights of
    the fallback, or of a user's model in a stage, are not those that it was made with, no stage answers.
    """

    compiled = True
    auditor: Auditor | None = None
    _compiled: Compiled | None = None
    _watch: WeightWatch | None = None

    def __init__(
        self,
        signature: Signature,
        guard: Guard,
        pool: Sequence[Member],
        plans: Sequence[StageSpec],
        fallback: nn.Module | None = None,
        fallback_macs: int = 0,
    ) -> None:
        super().__init__()
        read = [pool[model].model for plan in plans for model in plan.combination.reads]
        if signature.featurizer and all(map(is_external, read)):
            signature = replace(signature, featurizer=signature.featurizer.guard_alone())
        self.signature, self.featurizer, self.guard = signature, signature.featurizer, guard
        self._stages: list[Stage] = []
        groups, owned, models = list[ModelGroup](), list[int](), [model for _, model in pool]
        costs = stage_macs(Work.of(plan.combination, models, signature) for plan in plans)
        for plan, macs in zip(plans, costs, strict=True):
            if new := [model for model in plan.combination.reads if model not in owned]:
                groups.append(
                    ModelGroup([pool[model] for model in new], signature.n_outputs, guard.low.device)
                )
                owned += new
            combination = plan.combination._replace(reads=tuple(map(owned.index, plan.combination.reads)))
            self._stages.append(
                Stage(plan._replace(combination=combination), groups, bool(new), signature, macs)
            )
        self.stages = cast(Sequence[Stage], nn.ModuleList(self._stages))
        self.fallback, self.fallback_macs = fallback, fallback_macs
        self.report: dict[str, Any] | None = None  # the guarantee and test figures of the run that made it
        self._watch = WeightWatch(self) if self.certified_models() else None
        self.eval()

    def certified_models(self) -> list[nn.Module]:
        """Return the models that the certificate depends on, and that their owner may go on training."""
        if self.fallback is None or not self._stages:
            return []
        own: list[nn.Module] = [model for _, model in self.members if isinstance(model, Frozen)]
        if isinstance(self.fallback, DenseNetwork):
            return [*own, self.fallback.layers[-1]]  # which any training reaches, and is quick to check
        return [*own, self.fallback]

    def is_outdated(self) -> bool:
        """Return whether the fallback, or a user's model in a stage, has changed since it was certified."""
        return self._watch is not None and self.fallback is not None and self._watch.has_changed(self)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.signature.classes

    @property
    def members(self) -> list[Member]:
        """The models that the stages' combinations number."""
        return [member for stage in self.stages if stage.group for member in stage.group.members]

    @property
    def macs_by_stage(self) -> list[int]:
        """Per sample that reaches each stage, and then the fallback."""
        return [*(stage.macs for stage in self._stages), self.fallback_macs]

    def train(self, mode: bool = True) -> Self:
        """Its models stay in eval mode, or batch normalisation would change what was certified."""
        self.training = mode
        for child in self.children():
            child.eval()
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        self.__dict__["_compiled"] = None
        if name == "fallback" and self._watch:
            self._watch.forget_stamp()
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._compiled = None
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._compiled = None
        super()._load_from_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_compiled": None}  # it holds addresses

    def structure(self) -> list[Any]:
        """The thresholds are part of it, as they were certified for one set of weights."""
        nets = [stage.group.nets.structure() for stage in self._stages if stage.group and stage.group.nets]
        stages = [
            [one.plan.combination, float(one.threshold), float(one.plan.min_margin)] for one in self._stages
        ]
        ends = self.signature
        return [ends.classes, ends.shape, ends.pooling, ends.target_offset, stages, nets]

    def encode(self, inputs: Any) -> Batch:
        """A table's rows, or a list of texts or of images (paths or PIL images), as this model's input."""
        batch, device = self.signature.encode(inputs), self.guard.low.device
        return mapped(batch, lambda tensor: tensor.to(device))

    def audit(self, share: float = 0.02, seed: int = 0, max_disagreement: float | None = None) -> Self:
        """From now on, have the fallback check this `share` of the stages' answers; 0 turns that off.

        `auditor.counters()` says how things stand. Once the budget is shown broken, there is one warning, and
        the fallback answers every row until `auditor.reset()`. The budget is by default the run's.
        """
        if not share:
            self.auditor = None
        elif self.fallback is None:
            raise InputError("An audit compares the stages with the fallback, and this model has none.")
        elif budget := DisagreementBudget.of(self.report, max_disagreement):
            self.auditor = Auditor(share, seed, budget, len(self._stages), self.fallback_macs)
        else:
            raise InputError(
                "This run neither bounds nor records its disagreement with the fallback. Give the audit a "
                "max_disagreement; `neuroevo measure input=PATH` shows what is usual."
            )
        return self

    def forward(self, x: Batch) -> Tensor:
        """Return the scores of the model that answers each row or, failing that, saw it last; else NaN.

        Only the top class is certified. The scores of a stage are on its own scale, and not the fallback's.
        """
        rows, raw, compiled = self._prepared(x)
        compiled = None if compiled and compiled.wants_gradient(rows) else compiled
        if not compiled and self.is_outdated():
            scores = self._scores(self._route(rows, raw, bypass=True)[0], rows)
        elif self.auditor:
            scores = self._audited(rows, raw, compiled.predict if compiled else self._predicted).scores
        elif compiled:
            scores = compiled.predict(rows, raw).scores
        else:
            scores = self._scores(self._route(rows, raw)[0], rows)
        return scores if rows is x else scores.to(first_of(x).device)

    def predict(self, x: Batch) -> Prediction:
        """Return each row's answer, and the stage that gave it. No gradient is kept."""
        compiled = self._compiled
        is_usual = self.compiled and not (self.auditor or is_traced(x))
        if is_usual and compiled and compiled.takes(x) and compiled.is_current():
            return compiled.predict(x, x)  # a small cascade takes less time than the steps below
        rows, raw, compiled = self._prepared(x)
        if not compiled and self.is_outdated():
            found = self._predict_eagerly(rows, raw, bypass=True)
        elif self.auditor:
            with torch.set_grad_enabled(False):
                found = self._audited(rows, raw, compiled.predict if compiled else self._predicted)
        else:
            found = compiled.predict(rows, raw) if compiled else self._predict_eagerly(rows, raw)
        if rows is x or (device := first_of(x).device) == rows.device:
            return found
        return Prediction(*(one.to(device) for one in found))

    def admits(self, x: Batch) -> Tensor:
        """`[N]`: whether the guard lets the stages see each row."""
        return self.guard(self.signature.guarded(self._checked(x)))

    def for_stages(self, x: Batch) -> Batch:
        """Return the batch as the stages get it, which is without any padding beyond the checked lengths."""
        return featurizer.for_stages(x) if (featurizer := self.signature.featurizer) else x

    def _prepared(self, x: Batch) -> tuple[Tensor, Batch, Compiled | None]:
        """The rows as the guard and as the models take them, and the compiled form if it can serve."""
        compiled = None
        if self.compiled and not is_traced(x):
            if (compiled := self._compiled) is None or not compiled.is_current():
                self._compiled = compiled = None if self.is_outdated() else compiled_for(self)
            if compiled and compiled.takes(x):
                return x, x, compiled
        raw = self._checked(x)
        if featurizer := self.signature.featurizer:
            with torch.autocast(self.guard.low.device.type, enabled=False):
                return featurizer(raw), raw, compiled
        raw = raw.resolve_neg().contiguous() if compiled else raw
        return raw, raw, compiled

    def _audited(self, x: Tensor, raw: Batch, predict: Callable[[Tensor, Batch], Prediction]) -> Prediction:
        assert self.auditor is not None
        bypass = partial(self._predicted, x, raw, bypass=True)
        return self.auditor.served(partial(predict, x, raw), bypass, self.fallback, raw)

    @torch.no_grad()
    def _predict_eagerly(self, x: Tensor, raw: Batch, bypass: bool = False) -> Prediction:
        return self._predicted(x, raw, bypass)

    def _predicted(self, x: Tensor, raw: Batch, bypass: bool = False) -> Prediction:
        visits, unanswered = self._route(x, raw, bypass)
        scores, n_classes = self._scores(visits, x), len(self.classes)
        margins = x.new_full((len(x),), torch.nan)
        stage = torch.full((len(x),), len(self._stages), device=x.device)
        macs, answered = torch.zeros_like(stage), torch.zeros_like(stage, dtype=torch.bool)
        costs = self.macs_by_stage
        for number, rows, outputs in visits:
            where = slice(None) if rows is None else rows
            stage[where], answered[where] = number, True
            macs[where] += costs[number]
            if n_classes:
                margins[where] = margin(outputs, n_classes).to(margins.dtype)
            if number == len(self._stages):
                answered[where] = outputs.isfinite().all(1)
        if unanswered is not None:
            stage[unanswered], answered[unanswered] = len(self._stages), False

        label = torch.where(answered & bool(n_classes), scores.argmax(1), -1)
        value = torch.where(answered & (not n_classes), scores[:, 0], torch.nan)
        return Prediction(label, stage, margins, answered, value, scores, macs)

    def _route(self, x: Tensor, raw: Batch, bypass: bool = False) -> tuple[list[Visit], Tensor | None]:
        """The models that ran, in order, and the rows, if any, that the last stage deferred to no fallback.

        A small net costs less than a dozen tensor calls, so a batch that needs no sorting gets none.
        With `bypass`, no stage sees a row.
        """
        if torch.is_autocast_enabled(kind := "cuda" if x.is_cuda else "cpu"):
            with torch.autocast(kind, enabled=False):  # it would change the answers that were certified
                return self._route(x, raw, bypass)
        if not bypass and self.guard.admits_all(x):
            visits, left = self._through_stages(raw, x)
        else:
            inside = self.guard(x) & (not bypass)
            rows = inside.nonzero()[:, 0]
            visits, left = self._through_stages(take(raw, rows), rows)
            visits = [one._replace(rows=rows if one.rows is None else rows[one.rows]) for one in visits]
            onward = ~inside & x.flatten(1).isfinite().all(1)
            if left is not None:
                onward[rows[left]] = True
            left = onward.nonzero()[:, 0] if onward.any() else None
        if left is None or self.fallback is None:
            return visits, left
        return [*visits, Visit(len(self._stages), left, self.fallback(take(raw, left)).to(x.device))], None

    def _through_stages(self, x: Batch, like: Tensor) -> tuple[list[Visit], Tensor | None]:
        """The stages that ran, and the rows, if any, that they all deferred. `like` has as many rows."""
        if not (n := like.shape[0]):
            return [], None
        x = self.for_stages(x)
        visits, rows, computed = [], None, Computed()
        differentiated = torch.is_grad_enabled() and first_of(x).requires_grad
        for number, stage in enumerate(self._stages):
            if differentiated and stage.onnx_model:  # it gives no gradient, and the fallback may
                break
            raw = x if rows is None else take(x, rows) if stage.reads_raw else None
            outputs, computed = stage.resume(raw, computed)
            visits.append(Visit(number, rows, outputs := outputs.to(like.device)))
            if (left := stage.deferred(outputs)) is None:
                return visits, None
            if left.shape[0] < outputs.shape[0]:
                rows, computed = left if rows is None else rows.index_select(0, left), computed.of(left)
        return visits, torch.arange(n, device=like.device) if rows is None else rows

    def _scores(self, visits: list[Visit], x: Tensor) -> Tensor:
        width, scores = len(self.signature.classes) or 1, None
        for _, rows, outputs in visits:
            own = outputs if outputs.shape[1] == width else outputs[:, :width]
            if rows is None:
                scores = own if own.dtype == x.dtype else own.to(x.dtype)
            else:
                scores = x.new_full((len(x), width), torch.nan) if scores is None else scores
                scores = scores.index_copy(0, rows, own.to(scores.dtype))
        scores = x.new_full((len(x), width), torch.nan) if scores is None else scores.contiguous()
        return scores.double() + offset if (offset := self.signature.target_offset) else scores

    def _checked(self, x: Batch) -> Batch:
        shape = self.signature.shape
        if layout := self.signature.layout:
            layout.check(x)
            return x
        if not isinstance(x, Tensor):
            raise InputError(f"Expected a tensor, not {type(x).__name__}. For a table, call encode() first.")
        if x.shape[1:] != shape:
            raise InputError(
                f"Expected inputs of shape [N, {', '.join(map(str, shape))}], not {list(x.shape)}."
            )
        if len(shape) == 3 and not x.is_floating_point():
            raise InputError(f"Expected float images, scaled as in training, not {x.dtype}.")
        own = self.guard.low
        return x if x.dtype == own.dtype and x.device == own.device else x.to(own.device, own.dtype)


def predict_batched(cascade: Cascade, x: Inputs) -> Prediction:
    spans = spans_of(x)
    parts = [cascade.predict(collated(x[span])) for span in spans]
    return Prediction(*(in_order(list(column), spans).cpu() for column in zip(*parts, strict=True)))

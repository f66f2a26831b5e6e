"""The cascade as a PyTorch module. Each stage sees only the rows that the stage before it deferred."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.cascade.arithmetic import ArithmeticCheck
from neuroevo.cascade.audit import Auditor, DisagreementBudget, audit_of
from neuroevo.cascade.compiled import Compiled, compiled_for
from neuroevo.cascade.group import Member, ModelGroup
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.models.dense import DenseNetwork
from neuroevo.cascade.models.frozen import Frozen
from neuroevo.cascade.outputs import Ranking
from neuroevo.cascade.prediction import Prediction
from neuroevo.cascade.query_router import QueryRouter
from neuroevo.cascade.router import Router, fallback_scores
from neuroevo.cascade.routing import Work, stage_macs
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import Stage, StageSpec
from neuroevo.cascade.stamp import Stamp
from neuroevo.cascade.watch import WeightWatch
from neuroevo.core.batches import Batch, first_of, mapped
from neuroevo.core.errors import InputError
from neuroevo.core.torch_state import is_traced
from neuroevo.data.log import Inputs, collated, in_order, spans_of
from neuroevo.nets.structured import Structured
from neuroevo.runtimes.functions import as_read_by
from neuroevo.runtimes.model import is_external
from neuroevo.runtimes.registry import runtime_of


class Cascade(Structured):
    """Cheap stages in front of a fallback. `fit_cascade` and `load` return one.

    Calling it gives scores, and `predict` gives the answers. If the weights of the fallback, or of a user's
    model in a stage, change after certification, the fallback answers every row.

    Args:
        signature: the inputs and outputs.
        guard: the range check. A row that fails it skips the stages.
        pool: the models that the stages can choose from. Only those that they read are kept.
        plans: the description of each stage, in order. Its combination numbers the models of `pool`.
        fallback: the model that gets the rows which every stage defers. Without one they get no answer.
        fallback_macs: its cost for one row.

    Attributes:
        compiled: set it to False to route in plain PyTorch even where no gradient is needed.
        arithmetic: checks that this machine computes the compressed stages as the certifying one did.
        auditor: the running audit, after a call of `audit`.
        report: the guarantee and the test figures of the run that made the cascade.
    """

    compiled = True
    arithmetic: ArithmeticCheck | None = None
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
        self.signature = signature
        self.featurizer = signature.featurizer  # as a submodule, it moves with the cascade
        self.guard = guard
        self._stages = _built_stages(pool, plans, signature, guard.low.device)  # faster than a ModuleList
        self.stages = cast(Sequence[Stage], nn.ModuleList(self._stages))
        self.fallback = fallback
        self.fallback_macs = fallback_macs
        self.report: dict[str, Any] | None = None
        self._watch = WeightWatch(self) if self.certified_models() else None
        self.eval()

    def certified_models(self) -> list[nn.Module]:
        """Return the models that the certificate depends on, and that their owner may go on training."""
        if self.fallback is None or not self._stages:
            return []
        own: list[nn.Module] = [model for _, model in self.members if isinstance(model, Frozen)]
        if isinstance(self.fallback, DenseNetwork):
            return [*own, self.fallback.layers[-1]]  # any training changes it, and it is quick to check
        return [*own, self.fallback]

    def new_stamp(self, own_tables: Sequence[dict[str, Any]]) -> Stamp:
        """Return a stamp that holds until a certified model, or a tensor in `own_tables`, is touched."""
        return self._watch.new_stamp(self, own_tables) if self._watch else Stamp([], own_tables)

    def is_outdated(self) -> bool:
        """Return whether a model, or the arithmetic that runs it, has changed since it was certified."""
        if check := self.arithmetic:
            if self.fallback is None and any(model.kind == "rounded" for model in check.fast_models):
                raise InputError(
                    "A stage of this run uses the fallback's weights. Load it without stages_only."
                )
            if not check.holds(self):
                return True
        return self._watch is not None and self.fallback is not None and self._watch.has_changed(self)

    def runtimes(self) -> dict[str, str]:
        """Return the name and version of the runtime of each member, and of the fallback."""
        compiled = self.compiled and compiled_for(self) is not None
        models = [*self.members, Member("fallback", self.fallback)]
        return {name: runtime_of(model, compiled).label() for name, model in models if model is not None}

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes, labels or tags, in the order of the scores. Other kinds have none."""
        return self.signature.classes

    @property
    def members(self) -> list[Member]:
        """The models of all the stages. The combination of a stage refers to them by position."""
        return [member for stage in self.stages if stage.group for member in stage.group.members]

    @property
    def macs_by_stage(self) -> list[int]:
        """The cost of one row that reaches each stage, and then of one that reaches the fallback."""
        return [*(stage.macs for stage in self._stages), self.fallback_macs]

    def train(self, mode: bool = True) -> Self:
        """Set the flag, but keep all models in eval mode. Batch norm would otherwise change the answers."""
        self.training = mode
        for child in self.children():
            child.eval()
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        self.__dict__["_compiled"] = None
        if name == "fallback" and self._watch:
            self._watch.forget_stamp()
        super().__setattr__(name, value)
        if name in ("fallback", "arithmetic"):
            self._share_fallback()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._compiled = None
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._compiled = None
        super()._load_from_state_dict(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_compiled": None}  # it holds addresses

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._share_fallback()

    def _share_fallback(self) -> None:
        """Give the fallback to the stages that run its weights in another precision."""
        if (fallback := self.fallback) is None:
            return
        for stage in self._stages:
            if stage.group:
                stage.group.place_beside(fallback)
        if check := self.arithmetic:
            check.fast_models = [model.beside(fallback) for model in check.fast_models]

    def structure(self) -> list[Any]:
        """Return what a state dict must match. That includes the thresholds, which fit only these weights."""
        nets = [stage.group.nets.structure() for stage in self._stages if stage.group and stage.group.nets]
        specs = (stage.plan for stage in self._stages)
        stages = [[spec.combination, float(spec.threshold), float(spec.min_margin)] for spec in specs]
        signature = self.signature
        return [signature.classes, signature.shape, signature.pooling, signature.target_offset, stages, nets]

    def encode(self, inputs: Any) -> Batch:
        """Turn the rows of a table, or a list of texts or images (paths or PIL images), into a batch."""
        return mapped(self.signature.encode(inputs), lambda tensor: tensor.to(self.guard.low.device))

    def audit(self, share: float = 0.02, seed: int = 0, max_disagreement: float | None = None) -> Self:
        """Start checking a random share of the stages' answers against the fallback, and return the cascade.

        `auditor.counters()` gives the results so far. Once they show that the budget is broken, there is one
        warning, and the fallback answers every row until `auditor.reset()`.

        Args:
            share: the share of the rows to check. 0 stops the audit.
            seed: the seed for choosing those rows.
            max_disagreement: the budget. The default is that of the run.
        """
        budget = DisagreementBudget.of(self.report, max_disagreement) if share else None
        output = self.signature.output
        self.auditor = audit_of(share, seed, budget, output, self.macs_by_stage, self.fallback is not None)
        return self

    def forward(self, x: Batch) -> Tensor:
        """Return the scores, each from the last model that saw the row, or NaN if none did.

        Only the answer is certified. The scores of a stage are on its own scale, and not the fallback's.
        """
        x = self._as_batch(x)
        rows, raw, compiled = self._prepared(x)
        compiled = None if compiled and compiled.wants_gradient(rows) else compiled
        if not compiled and self.is_outdated():
            scores = self._router.scores(rows, raw, bypass=True)
        elif self.auditor:
            scores = self._audited(rows, raw, compiled.predict if compiled else self._predicted).scores
        elif compiled:
            scores = compiled.predict(rows, raw).scores
        else:
            scores = self._router.scores(rows, raw)
        return scores if rows is x else scores.to(first_of(x).device)

    def predict(self, x: Batch) -> Prediction:
        """Return each row's answer, and the stage that gave it. No gradient is kept."""
        compiled = self._compiled
        is_usual = self.compiled and not (self.auditor or is_traced(x))
        if is_usual and compiled and compiled.takes(x) and compiled.is_current():
            return compiled.predict(x, x)  # a small cascade takes less time than the steps below
        x = self._as_batch(x)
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
        return Prediction(*(column.to(device) for column in found))

    def admits(self, x: Batch) -> Tensor:
        """Return the `[N]` mask of the rows that pass the range check, and so may be answered by a stage."""
        return self._router.admits(self._checked(self._as_batch(x)))

    def _as_batch(self, x: Any) -> Batch:
        """Convert an array, or a DataFrame of an estimator's columns. Anything else is returned as it is."""
        if isinstance(x, Tensor):
            return x
        if not (self.signature.encoding or self.signature.preprocessor):
            x = as_read_by(getattr(self.fallback, "model", None), x, self.signature.columns)
            x = x.to_numpy() if hasattr(x, "columns") else x
        is_array = isinstance(x, np.ndarray) and x.dtype.kind in "biuf"
        return torch.from_numpy(x.copy()) if is_array else x

    def _prepared(self, x: Batch) -> tuple[Tensor, Batch, Compiled | None]:
        """Return the input of the range check, the input of the models, and the compiled form if usable."""
        compiled = None
        if self.compiled and self.signature.output.rule is not None and not is_traced(x):
            compiled = self._compiled
            if compiled is None or not compiled.is_current():
                self._compiled = compiled = None if self.is_outdated() else compiled_for(self)
            if compiled and compiled.takes(x):
                return x, x, compiled
        raw = self._checked(x)
        if isinstance(self.signature.spec, Ranking):  # its router checks the range of each document
            return self.guard.low, raw, None
        if featurizer := self.signature.featurizer:
            with torch.autocast(self.guard.low.device.type, enabled=False):
                return featurizer(raw), raw, compiled
        raw = raw.resolve_neg().contiguous() if compiled else raw
        return raw, raw, compiled

    def _audited(self, x: Tensor, raw: Batch, predict: Callable[[Tensor, Batch], Prediction]) -> Prediction:
        assert self.auditor is not None and self.fallback is not None
        bypass = partial(self._predicted, x, raw, bypass=True)
        reference = partial(fallback_scores, self.fallback)
        return self.auditor.served(partial(predict, x, raw), bypass, reference, raw)

    @torch.no_grad()
    def _predict_eagerly(self, x: Tensor, raw: Batch, bypass: bool = False) -> Prediction:
        return self._predicted(x, raw, bypass)

    def _predicted(self, x: Tensor, raw: Batch, bypass: bool = False) -> Prediction:
        return self._router.predict(x, raw, bypass)

    @property
    def _router(self) -> Router:
        kind = QueryRouter if isinstance(self.signature.spec, Ranking) else Router
        return kind(self.signature, self.guard, self._stages, self.fallback, self.fallback_macs)

    def _checked(self, x: Batch) -> Batch:
        """Refuse a batch of the wrong form, and convert a plain tensor to the cascade's dtype and device."""
        shape = self.signature.shape
        if isinstance(self.signature.spec, Ranking):
            self.signature.input_layout.check(x)
            return x if self.signature.layout else x.to(self.guard.low)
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
        low = self.guard.low
        return x if x.dtype == low.dtype and x.device == low.device else x.to(low.device, low.dtype)


def _built_stages(
    pool: Sequence[Member], specs: Sequence[StageSpec], signature: Signature, device: torch.device
) -> list[Stage]:
    """Build the stages. Each model belongs to the first stage that reads it, and is renumbered."""
    models = [model for _, model in pool]
    costs = stage_macs(Work.of(spec.combination, models, signature) for spec in specs)
    stages = []
    groups: list[ModelGroup] = []
    owned: list[int] = []
    for spec, macs in zip(specs, costs, strict=True):
        new = [number for number in spec.combination.reads if number not in owned]
        if new:
            groups.append(ModelGroup.of([pool[number] for number in new], signature, device))
            owned += new
        combination = spec.combination._replace(reads=tuple(map(owned.index, spec.combination.reads)))
        stages.append(Stage(spec._replace(combination=combination), groups, bool(new), signature, macs))
    return stages


def predict_batched(cascade: Cascade, x: Inputs) -> Prediction:
    """Predict any number of rows, one batch at a time. The result is on the CPU, in the order of `x`."""
    spans = spans_of(x)
    parts = [cascade.predict(collated(x[span])) for span in spans]
    blanks = {"label": -1, "scores": cascade.signature.output.blank}
    columns = {field.name: [getattr(part, field.name) for part in parts] for field in fields(Prediction)}
    return Prediction(**{name: in_order(columns[name], spans, blanks.get(name, 0)).cpu() for name in columns})

"""Routing a batch in compiled code. Where that is not possible, `Cascade` routes it in plain PyTorch.

The leading stages that hold only graphs are lowered to one program, which a kernel runs together with the
range check. Rows that they defer go to the later stages and the fallback, which are called from Python.
"""

import logging
import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from itertools import takewhile
from operator import attrgetter
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.cascade.dispatch import CpuDispatch, Dispatch
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.models.dense import DenseNetwork
from neuroevo.cascade.prediction import DecodedPrediction, PackedPrediction, Prediction
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import Stage
from neuroevo.cascade.stamp import Stamp
from neuroevo.core.batches import Batch
from neuroevo.core.jit import compiled_module
from neuroevo.kernels.program import Program, Routing, Rule, lower
from neuroevo.kernels.results import row_bytes
from neuroevo.runtimes.model import OnRows, is_external
from neuroevo.runtimes.relay import Relay
from neuroevo.runtimes.replay import replayed

WANTS_GRADIENT = attrgetter("requires_grad")


class Servable(Protocol):
    """The part of `Cascade` that this module needs."""

    signature: Signature
    guard: Guard
    stages: Sequence[Stage]
    fallback: nn.Module | None
    fallback_macs: int

    def new_stamp(self, own_tables: Sequence[dict[str, Any]]) -> Stamp: ...


def lowered(cascade: Servable, width: int) -> tuple[Program, Routing]:
    """Lower the leading stages that hold only graphs to a program, for a kernel with `width` lanes.

    Returns:
        The program, and the thresholds, bounds and sizes that routing needs for all the stages.
    """
    routing = routing_of(cascade)
    held = list(cascade.stages)[: routing.n_stages]
    graphs = [member.model for stage in held if stage.group for member in stage.group.members]
    return lower(graphs, [stage.plan.combination for stage in held], width), routing


def routing_of(cascade: Servable) -> Routing:
    """Return what a kernel needs to route rows through the cascade.

    If a kind's rows differ in their number of scores, the kernel gets one stand-in score and the margin.
    """
    signature = cascade.signature
    guard = cascade.guard
    stages = list(cascade.stages)
    is_ragged = signature.output.rule is None
    rule = Rule.GIVEN if signature.output.rule is None else signature.output.rule
    held = list(takewhile(lambda stage: not (stage.group and stage.group.others), stages))
    held = [] if rule == Rule.GIVEN else held  # such margins are computed outside the kernel
    pooling = signature.pooling
    return Routing(
        n_stages=len(held),
        last=len(stages),
        n_classes=1 if is_ragged else signature.n_columns,
        rule=int(rule),
        n_outputs=signature.n_outputs,
        n_values=math.prod(signature.guarded_shape),
        n_bounds=len(guard.low),
        height=signature.shape[1] if pooling else 0,
        width=signature.shape[2] if pooling else 0,
        pooled_height=pooling.height if pooling else 0,
        pooled_width=pooling.width if pooling else 0,
        pools_by_max=int(pooling is not None and pooling.kind == "max"),
        low=np.array(guard.low.tolist(), np.float32),
        high=np.array(guard.high.tolist(), np.float32),
        threshold=np.array([stage.threshold for stage in stages], np.float64),
        min_margin=np.array([stage.plan.min_margin for stage in stages], np.float32),
        macs=np.array([*(stage.macs for stage in stages), cascade.fallback_macs], np.int64),
    )


class Compiled(Dispatch):
    """A compiled snapshot of a cascade. A call keeps no state, so threads may share it."""

    def __init__(self, cascade: Servable, width: int) -> None:
        self.signature = cascade.signature
        self.fallback = None if cascade.fallback is None else OnRows(cascade.fallback)
        self._stages = list(cascade.stages)
        self.program, self.routing = lowered(cascade, width)
        self.later = [stage.scorer for stage in self._stages[self.routing.n_stages :]]
        self._device = cascade.guard.low.device
        self._shape = None if self.signature.featurizer else self.signature.shape
        populations = [stage.group.nets for stage in self._stages if stage.group and stage.group.nets]
        others = [model for stage in self._stages if stage.group for model in stage.group.others]
        self._parameters = [nets.numbers for nets in populations]
        for model in (*others, cascade.fallback):
            if model is not None and not is_external(model):
                self._parameters += model.parameters()
        tables: list[Any] = [*(nets._parameters for nets in populations), cascade.guard._buffers]
        self._stamp = cascade.new_stamp(tables)
        self._plans = [(vars(stage), stage.plan) for stage in self._stages]

    def is_current(self) -> bool:
        """Return whether the cascade's weights and thresholds are still those that were compiled."""
        for attributes, plan in self._plans:
            if attributes["plan"] is not plan:
                return False
        return self._stamp.holds()

    def takes(self, x: Batch) -> bool:
        """Return whether the kernel can read `x` as it is, with no conversion and no featuriser."""
        same = type(x) is Tensor and x.dtype is torch.float32 and x.device == self._device
        return same and x.is_contiguous() and not x.is_neg() and x.shape[1:] == self._shape

    def wants_gradient(self, x: Tensor) -> bool:
        """Return whether a call on `x` must record gradients, which the kernels cannot do."""
        return torch.is_grad_enabled() and (x.requires_grad or any(map(WANTS_GRADIENT, self._parameters)))

    @abstractmethod
    def predict(self, x: Tensor, raw: Batch) -> Prediction:
        """Route the `raw` batch. `x` is `Signature.guarded` of it, contiguous and in float32."""

    def _relay(self, raw: Batch, for_stages: bool) -> Relay:
        return Relay(self.signature.for_stages(raw) if for_stages else raw)


def compiled_for(cascade: Servable) -> Compiled | None:
    """Compile a cascade for its device. Return None if it is not in float32, or if no kernel suits it."""
    low = cascade.guard.low
    rule = cascade.signature.output.rule
    if low.dtype is not torch.float32 or rule is None:
        return None
    if low.is_cuda:
        return OnCuda.of(cascade) if rule == Rule.TOP_TWO else None
    return OnCpu(cascade) if low.is_cpu and cpu_kernels() else None


@cache
def cpu_kernels() -> Any:
    """Return the module of the CPU kernels, or None if it cannot be compiled on this machine."""
    return compiled_module("neuroevo.kernels.cpu")


class OnCpu(Compiled, CpuDispatch):
    """A cascade that is compiled for the CPU."""

    def __init__(self, cascade: Servable) -> None:
        kernels = cpu_kernels()
        super().__init__(cascade, kernels.WIDTH)
        self._compile(kernels)
        self._packed = PackedPrediction if self.signature.spec is None else DecodedPrediction
        self._adds_margin = self.routing.rule == Rule.GIVEN

    def predict(self, x: Tensor, raw: Batch) -> Prediction:
        n = x.shape[0]
        return self._packed(self.route(x.data_ptr(), n, raw), n, self.signature)

    def _threads(self) -> int:
        return torch.get_num_threads()

    def _record(self, number: int, outputs: Any, rows: np.ndarray, results: np.ndarray, n: int) -> None:
        if self._adds_margin:
            outputs = torch.as_tensor(outputs)
            outputs = torch.cat([outputs, self.signature.output.confidence(outputs)[:, None].float()], 1)
        super()._record(number, outputs, rows, results, n)


@cache
def cuda_kernels(device: torch.device, *variant: Any) -> Any:
    """Return the GPU kernels, or None if Triton is absent, has no C compiler or does not support the GPU."""
    try:
        cuda = import_module("neuroevo.kernels.cuda")
        with torch.cuda.device(device if device.type == "cuda" else -1):
            return cuda.Kernels(device, cuda.Variant.of(*variant))
    except Exception:
        logging.getLogger(__name__).debug("Triton cannot serve, so PyTorch does.", exc_info=True)
        return None


class OnCuda(Compiled):
    """A cascade that is compiled for a GPU."""

    def __init__(self, cascade: Servable, kernels: Any) -> None:
        super().__init__(cascade, kernels.width)
        self._kernels = kernels
        if isinstance(cascade.fallback, DenseNetwork):  # a graph would skip a user's side effects
            self.fallback = OnRows(replayed(cascade.fallback))
        self._n_slots = self.program.n_slots
        self._table, self._arrays = kernels.table_of(self.program, self.routing)
        self._row_bytes = row_bytes(self.routing.n_classes)

    @classmethod
    def of(cls, cascade: Servable) -> "OnCuda | None":
        """Compile the cascade, or return None if there are no kernels for its GPU."""
        signature = cascade.signature
        low = cascade.guard.low
        sizes = len(signature.classes), math.prod(signature.guarded_shape), len(low)
        kernels = cuda_kernels(low.device, *sizes, signature.pooling is not None)
        return cls(cascade, kernels) if kernels else None

    def predict(self, x: Tensor, raw: Batch) -> Prediction:
        n = x.shape[0]
        results = x.new_empty(n * self._row_bytes, dtype=torch.uint8)
        if n:
            with torch.cuda.device_of(x):
                self._kernels.run(self._table, self._n_slots, x, results)
                self._hand_on(raw, results, n)
        return PackedPrediction(results, n, self.signature)

    def _fates(self, results: Tensor, n: int) -> np.ndarray:
        return results[-n:].cpu().numpy()  # the last field. Only here does the host wait for the GPU.

    def _record(self, number: int, outputs: Any, rows: np.ndarray, results: Tensor, n: int) -> None:
        scores = torch.as_tensor(outputs, device=self._device)
        places = torch.from_numpy(rows).to(self._device, non_blocking=True)  # do not wait for the model
        self._kernels.record(self._table, number, scores.contiguous(), places, results, n)

"""Serving a cascade through compiled code. `Cascade` routes in plain PyTorch wherever this cannot."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import import_module
from itertools import pairwise, takewhile
from operator import attrgetter
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.cascade.guard import Guard
from neuroevo.cascade.prediction import PackedPrediction, Prediction
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import Stage
from neuroevo.cascade.watch import Stamp
from neuroevo.core.batches import Batch, first_of, take
from neuroevo.core.errors import InputError
from neuroevo.core.jit import compiled_module
from neuroevo.kernels.program import Program, Routing, lower
from neuroevo.kernels.results import DEFERRED, field, row_bytes
from neuroevo.runtimes.model import is_external
from neuroevo.runtimes.onnx.model import Relay

WANTS_GRADIENT = attrgetter("requires_grad")
THREAD_WORK = 2**23  # about the edges that repay the start of a thread; reading a value counts as four


class Servable(Protocol):
    """What is read of a `Cascade`."""

    signature: Signature
    guard: Guard
    stages: Sequence[Stage]
    fallback: nn.Module | None
    fallback_macs: int

    def certified_models(self) -> list[nn.Module]: ...


def lowered(cascade: Servable, width: int) -> tuple[Program, Routing]:
    """The program holds the stages before the first that runs anything but graphs."""
    signature, guard, stages = cascade.signature, cascade.guard, list(cascade.stages)
    held = list(takewhile(lambda stage: not (stage.group and stage.group.others), stages))
    graphs = [member.model for stage in held if stage.group for member in stage.group.members]
    pooling = signature.pooling
    height, across, pooled_height, pooled_width = (
        (*signature.shape[1:], *pooling[1:]) if pooling else (0,) * 4
    )
    routing = Routing(
        n_stages=len(held),
        last=len(stages),
        n_classes=len(signature.classes),
        n_outputs=signature.n_outputs,
        n_values=math.prod(signature.guarded_shape),
        n_bounds=len(guard.low),
        height=height,
        width=across,
        pooled_height=pooled_height,
        pooled_width=pooled_width,
        pools_by_max=int(pooling is not None and pooling.kind == "max"),
        low=np.array(guard.low.tolist(), np.float32),
        high=np.array(guard.high.tolist(), np.float32),
        threshold=np.array([stage.threshold for stage in stages], np.float64),
        min_margin=np.array([stage.plan.min_margin for stage in stages], np.float32),
        macs=np.array([*(stage.macs for stage in stages), cascade.fallback_macs], np.int64),
    )
    return lower(graphs, [stage.plan.combination for stage in held], width), routing


class Compiled(ABC):
    """A cascade as it stood when this was made. A call keeps no state, so threads may share it."""

    def __init__(self, cascade: Servable, width: int) -> None:
        self.signature, self.fallback = cascade.signature, cascade.fallback
        self._stages = list(cascade.stages)
        self.program, self.routing = lowered(cascade, width)
        later = list(enumerate(self._stages))[self.routing.n_stages :]
        self._later = [(number, stage.onnx_model, stage) for number, stage in later]
        self._device = cascade.guard.low.device
        self._shape = None if self.signature.featurizer else self.signature.shape
        owners = [stage.group.nets for stage in self._stages if stage.group and stage.group.nets]
        nets = [one.numbers for one in owners]
        others = [model for stage in self._stages if stage.group for model in stage.group.others]
        own = [model for model in (*others, cascade.fallback) if model is not None and not is_external(model)]
        self._parameters = [*nets, *(one for model in own for one in model.parameters())]
        tables = [*(one._parameters for one in owners), cascade.guard._buffers]
        self._stamp = Stamp(cascade.certified_models(), tables)
        self._plans = [(vars(stage), stage.plan) for stage in self._stages]

    def is_current(self) -> bool:
        """Return whether the cascade's weights and thresholds are still those that were compiled."""
        for attributes, plan in self._plans:
            if attributes["plan"] is not plan:
                return False
        return self._stamp.holds()

    def takes(self, x: Batch) -> bool:
        """As it is, with no conversion and no featuriser."""
        same = type(x) is Tensor and x.dtype is torch.float32 and x.device == self._device
        return same and x.is_contiguous() and not x.is_neg() and x.shape[1:] == self._shape

    def wants_gradient(self, x: Tensor) -> bool:
        return torch.is_grad_enabled() and (x.requires_grad or any(map(WANTS_GRADIENT, self._parameters)))

    @abstractmethod
    def predict(self, x: Tensor, raw: Batch) -> Prediction:
        """`x` is what the guard reads of the `raw` rows, contiguous and in float32."""

    def _hand_on(self, raw: Batch, results: Any, n: int) -> None:
        """To the stages that are not in the program, and then to the fallback."""
        relay, featurizer = None, self.signature.featurizer
        staged = featurizer.for_stages(raw) if featurizer and self._later else raw
        for number, onnx_model, stage in self._later:
            if not len(left := (self._fates(results, n) == DEFERRED).nonzero()[0]):
                break
            if onnx_model:
                relay = relay or Relay(staged)
                self._record(number, relay.scores(onnx_model, left), left, results, n)
            else:
                self._record(number, self._through_torch(stage, staged, left, n), left, results, n)
        if self.fallback is not None and len(left := self._fates(results, n).nonzero()[0]):
            self._record(
                self.routing.last, self._through_torch(self.fallback, raw, left, n), left, results, n
            )

    def _through_torch(self, model: nn.Module, raw: Batch, rows: np.ndarray, n: int) -> Tensor:
        if torch.is_autocast_enabled(kind := "cuda" if first_of(raw).is_cuda else "cpu"):
            with torch.autocast(kind, enabled=False):  # it would change the answers that were certified
                return self._through_torch(model, raw, rows, n)
        with torch.set_grad_enabled(False):
            outputs = model(raw if len(rows) == n else take(raw, torch.from_numpy(rows)))
        width = self.routing.n_classes or 1
        if outputs.ndim != 2 or outputs.shape[0] != len(rows) or outputs.shape[1] < width:
            raise InputError(f"Expected scores of shape [{len(rows)}, {width}], not {list(outputs.shape)}.")
        return outputs.float()

    @abstractmethod
    def _fates(self, results: Any, n: int) -> np.ndarray: ...

    @abstractmethod
    def _record(self, number: int, outputs: Any, rows: np.ndarray, results: Any, n: int) -> None:
        """Take the `outputs` for `rows`, a tensor or an array, of a model that is not in the program."""


def compiled_for(cascade: Servable) -> Compiled | None:
    """None in another precision, and where the device's compiler is absent."""
    if (own := cascade.guard.low).dtype is not torch.float32:
        return None
    if own.is_cuda:
        return OnCuda.of(cascade)
    return OnCpu(cascade) if own.is_cpu and cpu_kernels() else None


@cache
def cpu_kernels() -> Any:
    return compiled_module("neuroevo.kernels.cpu")


class OnCpu(Compiled):
    def __init__(self, cascade: Servable) -> None:
        kernels, signature = cpu_kernels(), cascade.signature
        super().__init__(cascade, kernels.WIDTH)
        self._table, self._run = kernels.table_of(self.program, self.routing), kernels.run
        self._row_bytes = row_bytes(len(signature.classes))
        first_edges = int(self.program.first_edge[self.program.first_group[:2][-1]])
        self._thread_rows = max(THREAD_WORK // (4 * self.routing.n_values + first_edges), 1)

    def predict(self, x: Tensor, raw: Batch) -> Prediction:
        results = np.empty((n := x.shape[0]) * self._row_bytes, np.uint8)
        if (
            n >= 2 * self._thread_rows
            and (threads := min(torch.get_num_threads(), n // self._thread_rows)) > 1
        ):
            spans = pairwise(n * share // threads for share in range(threads + 1))
            with ThreadPoolExecutor(threads) as pool:  # one that lasted would be dead in a forked process
                left = any(
                    list(pool.map(lambda span: self._run(self._table, x.data_ptr(), results, *span), spans))
                )
        else:
            left = self._run(self._table, x.data_ptr(), results, 0, n)
        if left:
            self._hand_on(raw, results, n)
        return PackedPrediction(results, n, self.signature)

    def _fates(self, results: np.ndarray, n: int) -> np.ndarray:
        return field(results, n, self.routing.n_classes, "fate")

    def _record(self, number: int, outputs: Any, rows: np.ndarray, results: np.ndarray, n: int) -> None:
        if isinstance(outputs, Tensor):
            outputs = np.ascontiguousarray(outputs.numpy(force=True))
        cpu_kernels().record(self._table, number, outputs, rows, results)


@cache
def cuda_kernels(device: torch.device, *variant: Any) -> Any:
    """None if Triton is absent, lacks a C compiler or does not know the card. Only a trial shows that."""
    try:
        cuda = import_module("neuroevo.kernels.cuda")
        with torch.cuda.device(device if device.type == "cuda" else -1):
            return cuda.Kernels(device, cuda.Variant.of(*variant))
    except Exception:
        logging.getLogger(__name__).debug("Triton cannot serve, so PyTorch does.", exc_info=True)
        return None


class OnCuda(Compiled):
    def __init__(self, cascade: Servable, kernels: Any) -> None:
        super().__init__(cascade, kernels.width)
        self._kernels, self._n_slots = kernels, self.program.n_slots
        self._table, self._arrays = kernels.table_of(self.program, self.routing)
        self._row_bytes = row_bytes(self.routing.n_classes)

    @classmethod
    def of(cls, cascade: Servable) -> "OnCuda | None":
        signature, low = cascade.signature, cascade.guard.low
        sizes = len(signature.classes), math.prod(signature.guarded_shape), len(low)
        kernels = cuda_kernels(low.device, *sizes, signature.pooling is not None)
        return cls(cascade, kernels) if kernels else None

    def predict(self, x: Tensor, raw: Batch) -> Prediction:
        results = x.new_empty((n := x.shape[0]) * self._row_bytes, dtype=torch.uint8)
        if n:
            with torch.cuda.device_of(x):
                self._kernels.run(self._table, self._n_slots, x, results)
                self._hand_on(raw, results, n)
        return PackedPrediction(results, n, self.signature)

    def _fates(self, results: Tensor, n: int) -> np.ndarray:
        return results[-n:].cpu().numpy()  # the last field. Only here does the host wait for the card.

    def _record(self, number: int, outputs: Any, rows: np.ndarray, results: Tensor, n: int) -> None:
        scores, places = (torch.as_tensor(one, device=self._device) for one in (outputs, rows))
        self._kernels.record(self._table, number, scores.contiguous(), places, results, n)

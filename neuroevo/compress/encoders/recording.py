"""Watching one call of a model: its dense layers and layer norms, and the modules that they belong to."""

from collections.abc import Callable
from contextlib import ExitStack
from inspect import signature
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from neuroevo.compress.encoders.layers import linear
from neuroevo.compress.encoders.model import first_tensor
from neuroevo.core.batches import Batch


class RecordedCall(NamedTuple):
    """A call of a dense layer or a layer norm: a new module that does the same, and its input if known."""

    layer: Any
    input: Any

    @property
    def is_norm(self) -> bool:
        return isinstance(self.layer, nn.LayerNorm)


class ModuleVisit(NamedTuple):
    """A call of a module: the positions of the `RecordedCall`s inside it, and its first input and output."""

    module: nn.Module
    start: int
    stop: int
    input: Any
    output: Any


class Recording(TorchFunctionMode):
    """Runs `model` on a small batch. It watches functions, so the classes of the modules do not matter.

    Attributes:
        calls: the dense layers and layer norms, in the order in which they ran.
        visits: the modules that gave three axes, in the order in which they returned.
        scores: the output of the model.
    """

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        super().__init__()
        self.calls: list[RecordedCall] = []
        self.visits: list[ModuleVisit] = []
        self._open: list[tuple[int, Tensor | None]] = []
        with ExitStack() as stack, torch.no_grad():
            for module in model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(self._leave))
            with self:
                self.scores = model(batch)

    def _enter(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        is_leaf = next(module.children(), None) is None
        self._open.append((len(self.calls), None if is_leaf else _states((*args, *kwargs.values()))))

    def _leave(self, module: nn.Module, args: tuple, output: Any) -> None:
        start, states = self._open.pop()
        if (output := _states(output)) is not None:
            self.visits.append(ModuleVisit(module, start, len(self.calls), states, output))

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear:
            self._add_linear(*args, **kwargs)
        elif func is F.layer_norm:
            self._add_norm(*args, **kwargs)
        elif func is F.multi_head_attention_forward:  # the calls inside it cannot be seen
            given = signature(func).bind(*args, **kwargs).arguments
            if given["in_proj_weight"] is not None:
                self.calls.append(RecordedCall(linear(given["in_proj_weight"], given["in_proj_bias"]), None))
                self.calls.append(
                    RecordedCall(linear(given["out_proj_weight"], given["out_proj_bias"]), None)
                )
        return func(*args, **kwargs)

    def _add_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        if weight.ndim == 2:
            self.calls.append(RecordedCall(linear(weight, bias), input))

    def _add_norm(
        self, input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> None:
        norm = nn.LayerNorm(normalized_shape, eps, device=input.device).requires_grad_(False)
        if weight is not None:
            norm.weight.copy_(weight)
        if bias is not None:
            norm.bias.copy_(bias)
        self.calls.append(RecordedCall(norm, input))


def _states(value: Any) -> Tensor | None:
    """Return a copy of the first tensor, if it could hold token states. The model may change the original."""
    tensor = first_tensor(value)
    return tensor.clone() if tensor is not None and tensor.ndim == 3 and tensor.is_floating_point() else None

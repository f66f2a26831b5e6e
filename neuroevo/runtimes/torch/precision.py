"""Running any module in half precision or, on a CPU, with its dense layers in int8."""

from copy import deepcopy
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

HALF = {"float16": torch.float16, "bfloat16": torch.bfloat16}
PRECISIONS = ("float32", *HALF, "int8")
INT8_MAX = 127
MIN_WIDTH = 64  # a narrower layer saves less than rounding its input costs


class TorchOptions(NamedTuple):
    """How PyTorch runs a model.

    Attributes:
        precision: one of `PRECISIONS`.
        scope: what has that precision. "all" needs the fewest conversions. "autocast" suits code that makes
            float32 tensors of its own. "dense" changes only the wide dense layers, and is the only choice for
            int8.
        channels_last: whether images have their channels innermost in memory.
        replay_rows: on a GPU, a call on up to this many rows replays a CUDA graph.
        call_tokens: as in `Padding`, if a batch is to run in groups of like length.
    """

    precision: str = "float32"
    scope: str = "all"
    channels_last: bool = False
    replay_rows: int = 0
    call_tokens: int | None = None

    def in_float32(self) -> "TorchOptions":
        return self._replace(precision="float32", scope="all")

    def on(self, device: torch.device) -> "TorchOptions":
        """Return the options for a device. float32 replaces a precision that it has no fast operators for."""
        is_slow = self.precision == ("float16" if device.type == "cpu" else "int8")
        return self.in_float32() if is_slow else self

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the inputs and of the values between the layers."""
        return HALF.get(self.precision, torch.float32) if self.scope == "all" else torch.float32

    def converted(self, weight: Tensor, device: torch.device) -> Tensor:
        """Return a weight in the form in which it runs. That may be the same memory."""
        if not weight.is_floating_point():
            return weight.to(device)
        dtype = HALF[self.precision] if self.scope == "autocast" and weight.ndim > 1 else self.dtype
        layout = torch.channels_last if self.channels_last and weight.ndim == 4 else torch.preserve_format
        return weight.detach().to(device, dtype, memory_format=layout)

    def with_dense_layers(self, module: nn.Module) -> nn.Module:
        """Replace the module's `wide_layers` if they have a precision of their own, and return it."""
        for owner, name in wide_layers(module) if self.scope == "dense" else ():
            setattr(owner, name, RoundedLinear(getattr(owner, name), self.precision))
        return module

    def autocast(self, device: torch.device) -> torch.autocast:
        """Return the context to run in. It also turns off any autocast of the caller's."""
        is_on = self.scope == "autocast"
        return torch.autocast(device.type, HALF.get(self.precision), enabled=is_on, cache_enabled=False)


class RoundedLinear(nn.Module):
    """A dense layer from float32 to float32, whose matrix product is in half precision or in int8.

    In int8, each token has its own scale, so no row's result depends on its batch.
    """

    def __init__(self, layer: nn.Linear, precision: str) -> None:
        super().__init__()
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        self.weight = layer.weight  # some models read it, for example to learn its dtype
        self.bias = layer.bias
        weight = layer.weight.detach()
        self._scales: Tensor | None
        self._matrix, self._scales = (
            (weight.to(HALF[precision]), None) if precision in HALF else _rounded(weight)
        )

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.reshape(-1, self.in_features)
        if self._scales is None:
            y = (tokens.to(self._matrix.dtype) @ self._matrix.T).float()
        else:
            rounded, scales = _rounded(tokens)
            y = torch._int_mm(rounded, self._matrix.T).float().mul_(scales).mul_(self._scales.T)
        return (y if self.bias is None else y.add_(self.bias)).view(*x.shape[:-1], self.out_features)


def _rounded(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return a `[rows, columns]` matrix in int8, and the `[rows, 1]` scale of each row."""
    scales = matrix.abs().amax(1, keepdim=True).div_(INT8_MAX).clamp_(min=torch.finfo(torch.float32).tiny)
    return (matrix / scales).round_().to(torch.int8, memory_format=torch.contiguous_format), scales


def wide_layers(module: nn.Module) -> list[tuple[nn.Module, str]]:
    """Return the owner and the name of each dense layer that gains from rounding, except the last of all."""
    layers = [
        (owner, name, layer)
        for owner in module.modules()
        for name, layer in owner.named_children()
        if type(layer) is nn.Linear and not (layer._forward_hooks or layer._forward_pre_hooks)
    ]
    last = [layer for layer in module.modules() if type(layer) is nn.Linear][-1:]
    return [
        (owner, name)
        for owner, name, layer in layers
        if layer not in last and min(layer.in_features, layer.out_features) >= MIN_WIDTH
    ]


def duplicate(module: nn.Module, options: TorchOptions, device: torch.device) -> nn.Module:
    """Return a duplicate with converted weights. It shares those that need no conversion."""
    weights: dict[int, Any] = {}
    for weight in chain(module.parameters(), module.buffers()):
        converted = options.converted(weight, device)
        is_parameter = isinstance(weight, nn.Parameter)
        weights[id(weight)] = nn.Parameter(converted, requires_grad=False) if is_parameter else converted
    return options.with_dense_layers(deepcopy(module, weights))

"""A feed-forward model as a plain list of steps, in which layers can be narrowed, skipped and replaced."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Self

import torch
from torch import Tensor, nn

Layer = nn.Conv1d | nn.Conv2d | nn.Linear


class Network(nn.Module):
    """Runs its steps in order, and returns the result of the last. Step 0 stands for the input.

    Attributes:
        steps: each is a `Layer`, a `Call` or a module without weights.
        inputs: for each step, the numbers of the earlier steps whose results it reads.
        labels: for each layer, by its number, its name in the user's model.
    """

    def __init__(self) -> None:
        super().__init__()
        self.steps: Any = nn.ModuleList([nn.Identity()])
        self.inputs: list[tuple[int, ...]] = [()]
        self.labels: dict[int, str] = {}

    def add(self, step: nn.Module, inputs: Sequence[int]) -> int:
        """Append a step, and return its number."""
        self.steps.append(step)
        self.inputs.append(tuple(inputs))
        return len(self.inputs) - 1

    def layers(self) -> dict[int, Layer]:
        """Return the convolutions and the dense layers, by their numbers."""
        return {number: step for number, step in enumerate(self.steps) if isinstance(step, Layer)}

    def readers(self, number: int) -> list[int]:
        """Return the numbers of the steps that read the result of this one."""
        return [reader for reader, inputs in enumerate(self.inputs) if number in inputs]

    def values(self, x: Tensor) -> list[Tensor]:
        """Return the result of every step for a batch."""
        values = [x]
        for step, inputs in zip(self.steps, self.inputs, strict=True):
            if inputs:
                values.append(step(*[values[number] for number in inputs]))
        return values

    def forward(self, x: Tensor) -> Tensor:
        return self.values(x)[-1]

    def signature(self, x: Tensor) -> str:
        """Return a short text that stands for all that the time for rows like `x` depends on."""
        description = f"{self.steps} {self.inputs} {list(x.shape[1:])}"
        return f"network {blake2b(description.encode(), digest_size=8).hexdigest()}"


@dataclass(frozen=True)
class Slot:
    """Among the arguments of a `Call`, it marks the place of the next input."""


class Call(nn.Module):
    """Calls one PyTorch operator.

    Args:
        operator: such as `torch.ops.aten.relu.default`.
        arguments: its positional arguments. Each is a `Slot`, a list of them, or a constant.
        options: its keyword arguments, which are all constants.
    """

    def __init__(self, operator: Callable, arguments: Sequence[Any], options: dict[str, Any]) -> None:
        super().__init__()
        self.operator = operator
        self.options = options
        self.arguments: list[Any] = [None if isinstance(given, Tensor) else given for given in arguments]
        for position, argument in enumerate(arguments):
            if isinstance(argument, Tensor):  # as a buffer, it moves with the module
                self.register_buffer(str(position), argument.detach().clone())

    @property
    def name(self) -> str:
        """The name of the operator, such as "relu"."""
        return self.operator.__name__.partition(".")[0]

    def forward(self, *inputs: Tensor) -> Tensor:
        remaining = iter(inputs)

        def filled(argument: Any) -> Any:
            if isinstance(argument, list):
                return [filled(item) for item in argument]
            return next(remaining) if isinstance(argument, Slot) else argument

        arguments = filled(self.arguments)
        for position, constant in self._buffers.items():
            arguments[int(position)] = constant
        return self.operator(*arguments, **self.options)

    def extra_repr(self) -> str:
        return f"{self.name}, {self.arguments}"

    def narrowed(self, kept: Tensor, n_channels: int) -> Self:
        """Return the call for the `kept` channels. A constant with one value per channel keeps theirs."""
        narrow = deepcopy(self)
        for position, constant in self.named_buffers():
            if n_channels in constant.shape:
                narrow.register_buffer(
                    position, constant.index_select(constant.shape.index(n_channels), kept)
                )
        return narrow


def name_of(step: nn.Module) -> str:
    """Return the operator of a `Call`, and an empty text for any other step."""
    return step.name if isinstance(step, Call) else ""


def is_depthwise(layer: Layer) -> bool:
    """Return whether the layer filters each channel on its own."""
    return not isinstance(layer, nn.Linear) and 1 < layer.groups == layer.in_channels == layer.out_channels


def layer_with(weight: Tensor, bias: Tensor, **geometry: Any) -> Layer:
    """Return a dense layer or a convolution with these weights. `geometry` has the convolution's options."""
    n_outputs, n_inputs, *kernel = weight.shape
    layer: Layer
    if kernel:
        kind: Any = nn.Conv1d if len(kernel) == 1 else nn.Conv2d
        layer = kind(n_inputs * geometry.get("groups", 1), n_outputs, kernel, **geometry, device="meta")
    else:
        layer = nn.Linear(n_inputs, n_outputs, device="meta")
    layer.weight = nn.Parameter(weight.detach().clone(memory_format=torch.contiguous_format))
    layer.bias = nn.Parameter(bias.detach().clone())
    return layer


@torch.no_grad()
def rescale(layer: Layer, gain: Tensor, shift: Tensor) -> None:
    """Change the layer so that its outputs become `gain * outputs + shift`. Both are `[channels]`."""
    assert layer.bias is not None
    layer.weight.mul_(gain.view(-1, *[1] * (layer.weight.ndim - 1)))
    layer.bias.mul_(gain).add_(shift)


def by_channel(values: Tensor) -> Tensor:
    """Return `[N, channels, ...]` values as `[N * positions, channels]`."""
    return values.movedim(1, -1).flatten(0, -2)


def moments(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the variance and the mean of each column. `var_mean` is many times slower along this axis."""
    mean = values.mean(0)
    return (values - mean).square().mean(0), mean


def channels_last(x: Tensor) -> Tensor:
    """Return images in the memory format in which convolutions are fastest, and other batches unchanged."""
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x

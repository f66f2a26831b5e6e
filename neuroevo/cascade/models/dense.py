"""Conventional networks whose layers are described by plain data: the built-in fallbacks and the rivals."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from neuroevo.core.errors import InputError
from neuroevo.nets.macs import count_macs
from neuroevo.runtimes.model import Bare, Saved, TorchModel

LayerSpec = dict[str, Any]  # the name of a layer's class under "type", and that class's arguments
LAYER_TYPES = {
    kind.__name__: kind for kind in (nn.Linear, nn.Conv2d, nn.MaxPool2d, nn.BatchNorm2d, nn.ReLU, nn.Flatten)
}
RELU = {"type": "ReLU"}


class DenseNetwork(TorchModel):
    """An MLP or a CNN, which maps `[N, *shape]` inputs to `[N, classes]` logits.

    It first computes `(x - centre) / scale`. As for an evolved net, that step is not counted in its MACs.
    """

    centre: Tensor
    scale: Tensor

    def __init__(self, layers: Sequence[LayerSpec], shape: Sequence[int], centre: Tensor, scale: Tensor):
        super().__init__()
        self.specs = list(layers)
        self.shape = tuple(shape)
        self.kind = "cnn" if layers[0]["type"] == "Conv2d" else "mlp"
        self.trained_on = ""  # a digest of a fallback's training rows, which `fallback.reuse` compares
        self.register_buffer("centre", centre)
        self.register_buffer("scale", scale)
        self.layers = nn.Sequential(*(_built(**layer) for layer in layers))

    @classmethod
    def built_in(cls, kind: str, shape: Sequence[int], n_classes: int) -> "DenseNetwork":
        """Return an untrained built-in fallback of the `kind` "cnn" or "mlp", for inputs of `shape`."""
        scaling_shape = (shape[0], 1, 1) if len(shape) == 3 else tuple(shape)
        layers = built_in_layers(kind, shape, n_classes)
        return cls(layers, shape, torch.zeros(scaling_shape), torch.ones(scaling_shape))

    @cached_property
    def macs(self) -> int:  # type: ignore[override]
        return count_macs(self.layers, self.centre.new_zeros(1, *self.shape))

    def fit_scaling(self, x: Tensor) -> None:
        """Standardise each channel of an image, or each feature of a vector. Constant ones become zero."""
        spread, centre = torch.std_mean(x, dim=(0, 2, 3) if x.ndim == 4 else 0, correction=0)
        self.centre.copy_(centre.view_as(self.centre))
        self.scale.copy_(torch.where(spread > 0, spread, torch.inf).view_as(self.scale))

    def forward(self, x: Tensor) -> Tensor:
        x = (x - self.centre) / self.scale
        # Convolution and pooling are faster with the channels innermost.
        return self.layers(x.to(memory_format=torch.channels_last) if self.kind == "cnn" else x)

    def bare(self, x: Tensor) -> Bare:
        # Arithmetic may change the strides of a one-channel image, but the weights' layout then decides.
        layers = self.layers  # looked up once, outside the timed call
        centre, scale = self.centre, self.scale
        return Bare(lambda x: layers((x - centre) / scale))

    def saved(self) -> Saved:
        data = {"layers": self.specs, "shape": self.shape, "trained_on": self.trained_on}
        return Saved(data, self.state_dict())

    @classmethod
    def restored(cls, saved: Saved) -> "DenseNetwork":
        data, tensors = saved
        with torch.device("meta"):  # no initial weights are drawn, so the caller's generator is left alone
            network = cls(data["layers"], data["shape"], tensors["centre"], tensors["scale"])
        network.load_state_dict(tensors, assign=True)
        network.trained_on = data["trained_on"]
        network.macs = int(data["macs"])
        return network.requires_grad_(False).eval()


def _built(type: str, **arguments: Any) -> nn.Module:
    return LAYER_TYPES[type](**arguments)


def convolution(channels: int, filters: int, kernel: int, **options: int) -> LayerSpec:
    """Describe an `nn.Conv2d` from so many `channels` to so many `filters`."""
    return dict(type="Conv2d", in_channels=channels, out_channels=filters, kernel_size=kernel, **options)


def max_pool(size: int, **options: bool) -> LayerSpec:
    """Describe an `nn.MaxPool2d`."""
    return {"type": "MaxPool2d", "kernel_size": size, **options}


def perceptron(*widths: int) -> list[LayerSpec]:
    """Describe an MLP with ReLUs, given the widths of its input, its hidden layers and its output."""
    layers: list[LayerSpec] = [{"type": "Flatten"}]
    for inputs, outputs in pairwise(widths):
        layers += [{"type": "Linear", "in_features": inputs, "out_features": outputs}, RELU]
    return layers[:-1]


def check_fits(kind: str, shape: Sequence[int]) -> None:
    """Refuse a built-in fallback of this `kind` if it cannot read inputs of `shape`."""
    if kind == "cnn" and (len(shape) != 3 or min(shape[1:]) < 5):
        raise InputError(
            f"fallback=cnn needs images of at least 5x5 pixels, but the inputs have shape {list(shape)}. "
            "Use fallback=mlp."
        )


def built_in_layers(kind: str, shape: Sequence[int], n_classes: int) -> list[LayerSpec]:
    """Describe the layers of the built-in fallback of this `kind` for inputs of `shape`."""
    check_fits(kind, shape)
    if kind == "mlp":
        return perceptron(math.prod(shape), 128, 64, n_classes)
    channels, height, width = shape
    if (height, width) == (28, 28):  # LeNet
        layers = [convolution(channels, 20, 5), max_pool(2), RELU, convolution(20, 50, 5), max_pool(2), RELU]
        return layers + perceptron(800, 500, n_classes)
    if min(height, width) < 12:
        layers = [convolution(channels, 8, 3), RELU, convolution(8, 16, 3), RELU]
        return layers + perceptron(16 * (height - 4) * (width - 4), n_classes)
    layers = []
    filters = 32
    while min(height, width) > 4:
        norm = {"type": "BatchNorm2d", "num_features": filters}
        layers += [convolution(channels, filters, 3, padding=1), norm, max_pool(2), RELU]
        channels = filters
        filters = min(2 * filters, 256)
        height, width = height // 2, width // 2
    return layers + perceptron(channels * height * width, 256, n_classes)

"""The simple networks that an evolved first stage must beat."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from neuroevo.data.inputs import InputProfile
from neuroevo.nets.macs import count_macs

MLP_WIDTHS = (16, 32, 64)
PRUNED_FROM, EDGES_PER_INPUT = (192, 64), (40, 20, 10, 5)
# Filters, filters, dense units, and whether a stride takes the place of pooling, at a quarter of the MACs.
CNNS = ((4, 8, 64, True), (8, 12, 48, True), (4, 8, 64, False))


class Rival(nn.Module):
    """`[N, *shape]` to `[N, classes]` logits. Like the fallback's, its input scaling is free."""

    centre: Tensor
    scale: Tensor

    def __init__(
        self, name: str, family: str, layers: Sequence[nn.Module], centre: Tensor, scale: Tensor
    ) -> None:
        super().__init__()
        self.name, self.family, self.layers = name, family, nn.Sequential(*layers)
        self.register_buffer("centre", centre)
        self.register_buffer("scale", scale)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers((x - self.centre) / self.scale)

    @property
    def weights(self) -> list[Tensor]:
        """Of the dense layers."""
        return [layer.weight for layer in self.layers if isinstance(layer, nn.Linear)]

    @property
    def macs(self) -> int:
        """A pruned net is counted like an evolved one: one MAC for each edge on a path to an output."""
        if self.family != "pruned_mlp":
            return count_macs(self.layers, self.centre[None])
        return sum(int(live.sum()) for live in self.live_edges())

    def live_edges(self) -> list[Tensor]:
        """For each dense layer, which of its weights are not 0 and lie on a path to an output."""
        masks, used = list[Tensor](), torch.ones_like(self.weights[-1][:, 0], dtype=torch.bool)
        for weight in reversed(self.weights):
            masks.insert(0, (weight != 0) & used[:, None])
            used = masks[0].any(0)
        return masks


def perceptron(
    name: str, family: str, hidden: Sequence[int], profile: InputProfile, shape: Sequence[int], n_classes: int
) -> Rival:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in pairwise([math.prod(shape), *hidden, n_classes]):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return Rival(name, family, layers[:-1], *_scaling(profile, shape))


def dense_rivals(profile: InputProfile, shape: Sequence[int], n_classes: int) -> list[Rival]:
    return [
        perceptron("linear", "linear", (), profile, shape, n_classes),
        *(perceptron(f"MLP {width}", "mlp", (width,), profile, shape, n_classes) for width in MLP_WIDTHS),
    ]


def small_cnns(profile: InputProfile, shape: Sequence[int], n_classes: int) -> list[Rival]:
    """None for vectors."""
    if len(shape) != 3:
        return []
    centre, scale = _scaling(profile, shape)
    centre = centre.mean((1, 2), keepdim=True).expand_as(centre).contiguous()
    rivals = []
    for *filters, units, strided in CNNS:
        (channels, height, width), layers = shape, list[nn.Module]()
        for count in filters:
            kernel = min(5 if min(shape[1:]) >= 16 else 3, height, width)
            height, width = height - kernel + 1, width - kernel + 1
            step = 2 if min(height, width) >= 4 else 1
            layers += [nn.Conv2d(channels, count, kernel, step if strided else 1)]
            layers += [nn.ReLU()] if strided else [nn.MaxPool2d(step, ceil_mode=True), nn.ReLU()]
            channels, height, width = count, -(-height // step), -(-width // step)
        layers += [nn.Flatten(), nn.Linear(channels * height * width, units), nn.ReLU()]
        name = f"{'strided ' * strided}CNN {filters[0]}-{filters[1]}-{units}"
        rivals.append(Rival(name, "cnn", [*layers, nn.Linear(units, n_classes)], centre, scale))
    return rivals


def edge_budgets(shape: Sequence[int], n_classes: int) -> list[int]:
    """For the pruned MLP, largest first."""
    return [edges * max(math.prod(shape), 2 * n_classes) for edges in EDGES_PER_INPUT]


def _scaling(profile: InputProfile, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    centre, scale = (
        torch.tensor(a, dtype=torch.float32).view(*shape) for a in (profile.centre, profile.scale)
    )
    return centre, scale

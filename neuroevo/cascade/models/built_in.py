"""The conventional networks that answer what the evolved ones defer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from neuroevo.core.errors import InputError
from neuroevo.data.inputs import batch_size_for


class Conventional(nn.Module):
    """A CNN or an MLP with its own input scaling: `[N, *shape]` to `[N, n_classes]` logits."""

    centre: Tensor
    scale: Tensor

    def __init__(self, kind: str, shape: Sequence[int], n_classes: int) -> None:
        super().__init__()
        self.kind, self.shape, self.n_classes = kind, tuple(shape), n_classes
        self.trained_on = ""  # a digest of its training rows, by which a later run may reuse it
        check_fits(kind, shape)
        per_input = (shape[0], 1, 1) if len(shape) == 3 else tuple(shape)
        self.register_buffer("centre", torch.zeros(per_input))
        self.register_buffer("scale", torch.ones(per_input))
        self.layers = nn.Sequential(*(_cnn if kind == "cnn" else _mlp)(self.shape, n_classes))

    def fit_scaling(self, x: Tensor) -> None:
        """Standardise each channel of an image, or each feature of a vector."""
        spread, centre = torch.std_mean(x, dim=(0, 2, 3) if x.ndim == 4 else 0, correction=0)
        self.centre.copy_(centre.view_as(self.centre))
        self.scale.copy_(torch.where(spread > 0, spread, 1).view_as(self.scale))

    def forward(self, x: Tensor) -> Tensor:
        x = (x - self.centre) / self.scale
        # Convolution and pooling are faster with the channels innermost.
        return self.layers(x.to(memory_format=torch.channels_last) if self.kind == "cnn" else x)


def check_fits(kind: str, shape: Sequence[int]) -> None:
    if kind == "cnn" and (len(shape) != 3 or min(shape[1:]) < 5):
        raise InputError(
            f"fallback=cnn needs images of at least 5x5 pixels, but the inputs have shape {list(shape)}. "
            "Use fallback=mlp."
        )


def _mlp(shape: tuple[int, ...], n_classes: int) -> list[nn.Module]:
    hidden = [nn.Linear(torch.Size(shape).numel(), 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU()]
    return [nn.Flatten(), *hidden, nn.Linear(64, n_classes)]


def _cnn(shape: tuple[int, ...], n_classes: int) -> list[nn.Module]:
    channels, height, width = shape
    if (height, width) == (28, 28):
        return [
            *(nn.Conv2d(channels, 20, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(20, 50, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, n_classes)),
        ]
    if min(height, width) < 12:
        return [
            *(nn.Conv2d(channels, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(16 * (height - 4) * (width - 4), n_classes)),
        ]
    layers: list[nn.Module] = []
    filters = 32
    while min(height, width) > 4:
        layers += [nn.Conv2d(channels, filters, 3, padding=1), nn.BatchNorm2d(filters)]
        layers += [nn.MaxPool2d(2), nn.ReLU()]
        channels, filters, height, width = filters, min(2 * filters, 256), height // 2, width // 2
    return [
        *layers,
        nn.Flatten(),
        nn.Linear(channels * height * width, 256),
        nn.ReLU(),
        nn.Linear(256, n_classes),
    ]


@torch.no_grad()
def run_batched(module: nn.Module, x: Tensor) -> Tensor:
    return torch.cat([module(batch) for batch in x.split(batch_size_for(x))])

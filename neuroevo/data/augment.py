"""Augmentation of training rows. The fallback and the evolved nets get the same."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from neuroevo.core.errors import InputError, check_range


@dataclass(kw_only=True)
class Augment:
    """Each image gets a random affine map, drawn evenly within these limits."""

    shift: float = 0.0  # the largest shift, in pixels each way
    rotate: float = 0.0  # the largest rotation, in degrees
    stretch: float = 0.0  # the largest stretch, as a share of the width and, apart from it, of the height
    flip: bool = False  # mirror half of the images, left to right

    def __post_init__(self) -> None:
        check_range("augment.shift", self.shift, 0)
        check_range("augment.rotate", self.rotate, 0, 180)
        check_range("augment.stretch", self.stretch, 0, 0.9)

    @property
    def active(self) -> bool:
        return bool(self.shift or self.rotate or self.stretch or self.flip)

    def check(self, shape: tuple[int, ...]) -> None:
        if self.active and len(shape) != 3:
            raise InputError("The augment settings are for images, and these inputs are vectors.")
        if self.active and self.shift >= min(shape[1:]):
            raise InputError(
                f"augment.shift={self.shift:g} would move a {shape[1]}x{shape[2]} image out of view."
            )

    def __call__(self, x: Tensor, rng: np.random.Generator) -> Tensor:
        """`x` is `[N, channels, height, width]`."""
        return moved(x, self.maps(len(x), x, rng)) if self.active else x

    def maps(self, count: int, like: Tensor, rng: np.random.Generator) -> Tensor:
        """`[count, 2, 3]` random affine maps for images like those of `like`."""
        height, width = like.shape[2:]
        turn, *draws = rng.uniform(-1, 1, (5, count))
        cos, sin = np.cos(np.radians(self.rotate * turn)), np.sin(np.radians(self.rotate * turn))
        across, down = 1 + self.stretch * np.array(draws[:2])
        if self.flip:
            across = across * rng.choice([-1, 1], count)
        left, up = self.shift * np.array(draws[2:])
        # Whole pixels, unless something else calls for interpolation, which blurs.
        if not (self.rotate or self.stretch):
            left, up = np.round(left), np.round(up)
        maps = np.array([[across * cos, -across * sin, left], [down * sin, down * cos, up]])
        # From pixels to shares of the image, so that a map also fits a pooled copy of it.
        maps = maps.transpose(2, 0, 1) * [width / 2, height / 2, 1] / [[width / 2], [height / 2]]
        return torch.as_tensor(np.ascontiguousarray(maps), dtype=like.dtype, device=like.device)


def moved(x: Tensor, maps: Tensor) -> Tensor:
    """Each image through its map. The border repeats into what a move uncovers."""
    height, width = x.shape[2:]
    grid = (maps @ _pixels(height, width, x.device)).view(len(x), 2, height, width).permute(0, 2, 3, 1)
    return F.grid_sample(x, grid, padding_mode="border", align_corners=False)


@lru_cache(maxsize=4)
def _pixels(height: int, width: int, device: torch.device) -> Tensor:
    """`[3, pixels]`: each pixel's column and row, from -1 to 1 across the image, and 1."""
    rows, columns = torch.meshgrid(
        *((2 * torch.arange(size) + 1) / size - 1 for size in (height, width)), indexing="ij"
    )
    return torch.stack([columns, rows, torch.ones(height, width)]).flatten(1).to(device)

"""Random shifts, rotations, stretches and flips of training images, for the fallback and the evolved nets."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from neuroevo.core.errors import InputError, check_range


@dataclass(kw_only=True)
class Augment:
    """Each training image gets a random affine transform, drawn uniformly within these limits."""

    shift: float = 0.0  # the largest shift, in pixels in each direction
    rotate: float = 0.0  # the largest rotation, in degrees
    stretch: float = 0.0  # the largest stretch, as a share of the side; width and height vary independently
    flip: bool = False  # mirror half of the images, left to right

    def __post_init__(self) -> None:
        check_range("augment.shift", self.shift, 0)
        check_range("augment.rotate", self.rotate, 0, 180)
        check_range("augment.stretch", self.stretch, 0, 0.9)

    @property
    def active(self) -> bool:
        """Whether any augmentation is switched on."""
        return bool(self.shift or self.rotate or self.stretch or self.flip)

    def check(self, shape: tuple[int, ...]) -> None:
        """Refuse settings that do not suit inputs of this `shape`."""
        if self.active and len(shape) != 3:
            raise InputError("The augment settings are for images, and these inputs are vectors.")
        if self.active and self.shift >= min(shape[1:]):
            raise InputError(
                f"augment.shift={self.shift:g} would move a {shape[1]}x{shape[2]} image out of view."
            )

    def __call__(self, x: Tensor, rng: np.random.Generator) -> Tensor:
        """Return randomly transformed versions of the `[N, channels, height, width]` images `x`."""
        return moved(x, self.maps(len(x), x, rng)) if self.active else x

    def maps(self, count: int, like: Tensor, rng: np.random.Generator) -> Tensor:
        """Return `[count, 2, 3]` random affine maps for `moved`, for images like those of `like`."""
        height, width = like.shape[2:]
        draws = rng.uniform(-1, 1, (5, count))
        angle = np.radians(self.rotate * draws[0])
        x_scale, y_scale = 1 + self.stretch * draws[1:3]
        if self.flip:
            x_scale = x_scale * rng.choice([-1, 1], count)
        shifts = self.shift * draws[3:]
        if not (self.rotate or self.stretch):
            shifts = np.round(shifts)  # whole pixels need no interpolation, which would blur the image
        x_row = [x_scale * np.cos(angle), -x_scale * np.sin(angle), shifts[0]]
        y_row = [y_scale * np.sin(angle), y_scale * np.cos(angle), shifts[1]]
        maps = np.array([x_row, y_row]).transpose(2, 0, 1)
        # Convert from pixels to shares of the image, so that a map also fits the image after pooling.
        maps = maps * [width / 2, height / 2, 1] / [[width / 2], [height / 2]]
        return torch.as_tensor(np.ascontiguousarray(maps), dtype=like.dtype, device=like.device)


def moved(x: Tensor, maps: Tensor) -> Tensor:
    """Apply one of the `[N, 2, 3]` affine maps to each image. Border pixels fill any uncovered area."""
    height, width = x.shape[2:]
    grid = (maps @ _pixels(height, width, x.device)).view(len(x), 2, height, width).permute(0, 2, 3, 1)
    return F.grid_sample(x, grid, padding_mode="border", align_corners=False)


@lru_cache(maxsize=4)
def _pixels(height: int, width: int, device: torch.device) -> Tensor:
    """Return `[3, pixels]`: each pixel's column and row, from -1 to 1 across the image, and a 1."""
    rows, columns = torch.meshgrid(
        *((2 * torch.arange(size) + 1) / size - 1 for size in (height, width)), indexing="ij"
    )
    return torch.stack([columns, rows, torch.ones(height, width)]).flatten(1).to(device)

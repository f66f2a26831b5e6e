"""Pooling that shrinks large images before the evolved nets read them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from neuroevo.core.errors import check_choice, check_range

KINDS: dict[str, Callable[..., Tensor]] = {"mean": F.adaptive_avg_pool2d, "max": F.adaptive_max_pool2d}


class Pooling(NamedTuple):
    """Pools `[N, channels, any height, any width]` images down to this height and width."""

    kind: str
    height: int
    width: int

    def __call__(self, x: Tensor) -> Tensor:
        return KINDS[self.kind](x, (self.height, self.width))

    def macs(self, shape: Sequence[int]) -> int:
        """Return the cost for one image of `shape`: one MAC for each pixel of each window.

        Windows overlap where the sizes do not divide evenly.
        """

        def covered(size: int, windows: int) -> int:
            return sum(
                -(-(index + 1) * size // windows) - index * size // windows for index in range(windows)
            )

        return shape[0] * covered(shape[1], self.height) * covered(shape[2], self.width)


@dataclass(kw_only=True)
class PoolingSettings:
    """How large images are shrunk before the evolved nets read them. The fallback gets them whole."""

    size: int = 32  # images with a longer side are pooled down to this, keeping their proportions
    kind: str = "mean"  # how each window is reduced to one value: mean or max

    def __post_init__(self) -> None:
        check_range("pooling.size", self.size, 1)
        check_choice("pooling.kind", self.kind, KINDS)

    def for_shape(self, shape: Sequence[int]) -> Pooling | None:
        """Return the pooling for inputs of `shape`, or None if they are not large images."""
        if len(shape) != 3 or (longer := max(shape[1:])) <= self.size:
            return None
        return Pooling(self.kind, *(max(1, round(side * self.size / longer)) for side in shape[1:]))

"""The shape of a model's inputs and outputs."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from neuroevo.data.pooling import Pooling

if TYPE_CHECKING:
    from neuroevo.data.tables.encoding import TableEncoding


@dataclass(frozen=True, kw_only=True)
class Signature:
    shape: tuple[int, ...]  # of one input
    classes: tuple[str, ...]  # empty for regression
    n_outputs: int  # of the evolved models: one more than the classes with "don't know"
    encoding: "TableEncoding | None" = None
    plain_images: bool = False  # whether x is an image file's pixels in 0..1
    pooling: Pooling | None = None  # between x and the evolved models
    target_offset: float = 0.0  # added to a regression's outputs, in float64, where float32 would blur them

    def pooled(self, x: Tensor) -> Tensor:
        return self.pooling(x) if self.pooling else x

    @property
    def pooled_shape(self) -> tuple[int, ...]:
        return (self.shape[0], self.pooling.height, self.pooling.width) if self.pooling else self.shape

    @property
    def n_inputs(self) -> int:
        """Of the evolved models."""
        return math.prod(self.pooled_shape)

    @property
    def pooling_macs(self) -> int:
        return self.pooling.macs(self.shape) if self.pooling else 0

"""The shape of a model's inputs and outputs."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from neuroevo.core.batches import Batch
from neuroevo.data.featurizer import Featurizer
from neuroevo.data.layout import Layout
from neuroevo.data.pooling import Pooling

if TYPE_CHECKING:
    from neuroevo.data.tables.encoding import TableEncoding


@dataclass(frozen=True, kw_only=True)
class Signature:
    shape: tuple[int, ...]  # of one input; with a `layout`, a vector of its mean size
    classes: tuple[str, ...]  # empty for regression
    n_outputs: int  # of the evolved models: one more than the classes with "don't know"
    encoding: "TableEncoding | None" = None
    plain_images: bool = False  # whether x is an image file's pixels in 0..1
    pooling: Pooling | None = None  # between x and the evolved models
    layout: Layout | None = None  # of a batch, unless that is float32 `[N, *shape]`
    featurizer: Featurizer | None = None  # in place of pooling; a `layout` always has one
    target_offset: float = 0.0  # added to a regression's outputs, in float64, where float32 would blur them

    def pooled(self, x: Batch) -> Tensor:
        """What the evolved models read."""
        return self.featurizer(x) if self.featurizer else self.pooling(x) if self.pooling else x

    def guarded(self, x: Batch) -> Tensor:
        """What the guard reads, and compiled code."""
        return self.featurizer(x) if self.featurizer else x

    @property
    def guarded_shape(self) -> tuple[int, ...]:
        return self.featurizer.shape if self.featurizer else self.shape

    @property
    def pooled_shape(self) -> tuple[int, ...]:
        return (
            (self.shape[0], self.pooling.height, self.pooling.width) if self.pooling else self.guarded_shape
        )

    @property
    def n_inputs(self) -> int:
        """Of the evolved models."""
        return math.prod(self.pooled_shape)

    @property
    def pooling_macs(self) -> int:
        if self.featurizer:
            return self.featurizer.macs
        return self.pooling.macs(self.shape) if self.pooling else 0

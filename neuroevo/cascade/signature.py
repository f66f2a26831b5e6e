"""The shape of a model's inputs and outputs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from neuroevo.core.batches import Batch
from neuroevo.core.errors import InputError
from neuroevo.data.featurizer import Featurizer
from neuroevo.data.layout import Layout
from neuroevo.data.pooling import Pooling
from neuroevo.data.preprocessors import Preprocessor, Tokenizer
from neuroevo.data.texts.items import texts_of

if TYPE_CHECKING:
    from neuroevo.data.tables.encoding import TableEncoding


@dataclass(frozen=True, kw_only=True)
class Signature:
    shape: tuple[int, ...]  # of one input; with a `layout`, a vector of its mean size
    classes: tuple[str, ...]  # empty for regression
    n_outputs: int  # of the evolved models: one more than the classes with "don't know"
    encoding: "TableEncoding | None" = None
    plain_images: bool = False  # whether x is an image file's pixels in 0..1
    preprocessor: Preprocessor | None = None  # a hub model's, from a text or an image to x
    pooling: Pooling | None = None  # between x and the evolved models
    layout: Layout | None = None  # of a batch, unless that is float32 `[N, *shape]`
    featurizer: Featurizer | None = None  # in place of pooling; a `layout` always has one
    target_offset: float = 0.0  # added to a regression's outputs, in float64, where float32 would blur them

    def encode(self, inputs: Any) -> Batch:
        """A table's rows, or a list of texts, of pairs of texts or of images, as a batch."""
        if self.encoding:
            return self.encoding.encode(inputs)
        if not (self.preprocessor or self.plain_images):
            raise InputError(
                "This model was not trained on a table or on image files, nor in front of a hub model. "
                "Pass it tensors, made as in the run."
            )
        if isinstance(self.preprocessor, Tokenizer):
            inputs = texts_of(inputs, self.preprocessor.columns)
        single = isinstance(inputs, str) or not isinstance(inputs, Iterable)
        if not (items := [inputs] if single else list(inputs)):
            raise InputError("There is nothing to encode: the list is empty.")
        if self.preprocessor:
            return self.preprocessor.collate([self.preprocessor.prepared(item) for item in items])
        from neuroevo.data.images import read_image  # only images need Pillow

        return torch.stack([read_image(item, self.shape) for item in items])

    def pooled(self, x: Batch) -> Tensor:
        """What the evolved models read."""
        if self.featurizer:
            return self.featurizer.features(x)
        return self.pooling(x) if self.pooling else x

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

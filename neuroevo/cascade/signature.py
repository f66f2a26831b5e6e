"""The description of a cascade's inputs and outputs."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils.data import DataLoader

from neuroevo.cascade.outputs import Classification, Estimate, OutputSpec, Ranking
from neuroevo.core.batches import ONLY, Batch, as_tensors
from neuroevo.core.errors import InputError
from neuroevo.data.document_batches import layout_of_queries
from neuroevo.data.featurizer import Featurizer
from neuroevo.data.layout import Field, Layout
from neuroevo.data.pooling import Pooling
from neuroevo.data.preprocessors import Preprocessor
from neuroevo.data.raw_inputs import encoded
from neuroevo.data.sources import as_dataset

if TYPE_CHECKING:
    from neuroevo.data.tables.encoding import TableEncoding


@dataclass(frozen=True, kw_only=True)
class Signature:
    """What a cascade takes and gives, and how its input `x` becomes the features that evolved nets read."""

    shape: tuple[int, ...]  # of one row of x; with a `layout`, that of a vector with the mean size of a row
    classes: tuple[str, ...]  # the names of the classes, labels or tags, if the answers have any
    n_outputs: int  # of the evolved nets; one more than the classes if they may answer "don't know"
    encoding: "TableEncoding | None" = None  # turns the rows of a table into x
    columns: tuple[str, ...] = ()  # of the DataFrame that the log was, if its numbers are x as they are
    plain_images: bool = False  # whether x is an image file's pixels in 0..1
    preprocessor: Preprocessor | None = None  # turns a text or an image into x, for a hub model
    pooling: Pooling | None = None  # shrinks an image for the evolved nets
    layout: Layout | None = None  # the tensors of a batch, unless it is one float32 `[N, *shape]`
    featurizer: Featurizer | None = None  # takes the place of pooling; there is always one with a `layout`
    target_offset: float = 0.0  # added to a regression's outputs in float64, as float32 would lose digits
    # The kind of the fallback's outputs, unless its answer is its top class. In a ranking, all the fields
    # above describe a single document.
    spec: OutputSpec | None = None

    @cached_property
    def output(self) -> OutputSpec:
        """The meaning of the outputs."""
        return self.spec or (Classification(len(self.classes)) if self.classes else Estimate())

    @property
    def top_classes(self) -> tuple[str, ...]:
        """The classes if each answer is one of them, and otherwise none."""
        return () if self.spec else self.classes

    @cached_property
    def input_layout(self) -> Layout:
        """The layout of the batches that the cascade takes."""
        return layout_of_queries(self.row_layout) if isinstance(self.spec, Ranking) else self.row_layout

    @property
    def row_layout(self) -> Layout:
        """The layout of the batches that its models take."""
        return self.layout or Layout("tensor", (Field(ONLY, "float32", self.shape),))

    @cached_property
    def n_columns(self) -> int:
        """`Routing.n_classes` of the compiled router."""
        return self.spec.n_scores if self.spec else len(self.classes)

    def encode(self, inputs: Any) -> Batch:
        """Turn the rows of a table, or a list of texts, of pairs of texts or of images, into a batch."""
        if not (self.encoding or self.preprocessor or self.plain_images):
            raise InputError(
                "This model was not trained on a table or on image files, nor in front of a hub model. "
                "Pass it tensors, made as in the run."
            )
        inputs = as_dataset(inputs)[0] if isinstance(inputs, DataLoader) else inputs
        return as_tensors(encoded(inputs, self.encoding, self.preprocessor, self.shape))

    def for_stages(self, x: Batch) -> Batch:
        """Return the batch as the stages get it: cut or padded to a length on which they were checked."""
        return self.featurizer.for_stages(x) if self.featurizer else x

    def pooled(self, x: Batch) -> Tensor:
        """Return the `[N, *pooled_shape]` features that the evolved nets read."""
        if self.featurizer:
            return self.featurizer.features(x)
        return self.pooling(x) if self.pooling else x

    def guarded(self, x: Batch) -> Tensor:
        """Return the `[N, *guarded_shape]` values that the range check and the compiled kernels read."""
        return self.featurizer(x) if self.featurizer else x

    @property
    def guarded_shape(self) -> tuple[int, ...]:
        """The shape of one row of `guarded`."""
        return self.featurizer.shape if self.featurizer else self.shape

    @property
    def pooled_shape(self) -> tuple[int, ...]:
        """The shape of one row of `pooled`."""
        if self.pooling:
            return self.shape[0], self.pooling.height, self.pooling.width
        return self.guarded_shape

    @property
    def n_inputs(self) -> int:
        """The number of inputs of an evolved net."""
        return math.prod(self.pooled_shape)

    @property
    def pooling_macs(self) -> int:
        """The cost of computing the features of one row."""
        if self.featurizer:
            return self.featurizer.macs
        return self.pooling.macs(self.shape) if self.pooling else 0

"""Turning texts, images and the rows of a table into a batch of NumPy arrays, without torch."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from neuroevo.core.batches import Batch
from neuroevo.core.errors import InputError
from neuroevo.data.preprocessors import Preprocessor, QueryTokenizer, Tokenizer
from neuroevo.data.texts.items import texts_of
from neuroevo.data.texts.queries import queries_of

if TYPE_CHECKING:
    from neuroevo.data.tables.encoding import TableEncoding


def encoded(
    inputs: Any,
    encoding: "TableEncoding | None",
    preprocessor: Preprocessor | None,
    image_shape: Sequence[int],
) -> Batch:
    """Return the batch for `inputs`. With no encoding and no preprocessor, they are images of this shape."""
    if encoding:
        return encoding.array(inputs)
    if isinstance(preprocessor, QueryTokenizer):
        inputs = queries_of(inputs, preprocessor.columns)
    elif isinstance(preprocessor, Tokenizer):
        inputs = texts_of(inputs, preprocessor.columns)
    is_single = isinstance(inputs, str | bytes) or not isinstance(inputs, Iterable)
    items = [inputs] if is_single else list(inputs)
    if not items:
        raise InputError("There is nothing to encode: the list is empty.")
    if preprocessor:
        return preprocessor.stacked([preprocessor.prepared(item) for item in items])
    return np.stack([_pixels(item, image_shape) for item in items])


def _pixels(item: Any, shape: Sequence[int]) -> np.ndarray:
    from neuroevo.data.images import opened, pixels_of  # only images need Pillow

    with opened(item) as image:
        return pixels_of(image, shape)

"""Queries and their documents, for a ranking. Batches may hold tensors or arrays, and all else is NumPy.

In a batch of queries every tensor is `[N, documents, ...]`. In a batch of documents it is `[M, ...]`, and the
documents of one query follow each other. `present` is the `[N, documents]` mask of those that are no padding.
"""

from collections.abc import Callable, Mapping

import numpy as np

from neuroevo.core.batches import Array, Batch, as_array, first_of, mapped, n_rows, take, tensors_of
from neuroevo.data.layout import Layout

MASK = "attention_mask"  # the tensor that shows the real tokens of a text
GROUP_TOKENS = 512  # with padding, in one call of a model. More are no faster, and need more padding


def presence(queries: Batch, padded: bool) -> np.ndarray:
    """Return the mask of the documents. If they are `padded`, one whose tensors are all zero is absent."""
    if not padded:
        return np.ones(first_of(queries).shape[:2], bool)
    tensors = [queries[MASK]] if _has_mask(queries) else tensors_of(queries).values()
    return np.any([as_array(x != 0).any(tuple(range(2, x.ndim))) for x in tensors], 0)


def documents_in(queries: Batch, present: np.ndarray) -> Batch:
    """Return the documents that are `present`, as one batch."""
    return take(queries, present.nonzero())


def by_query(values: np.ndarray, present: np.ndarray, blank: float) -> np.ndarray:
    """Put the `[M, ...]` values of the documents into an `[N, documents, ...]` array."""
    result = np.full((*present.shape, *values.shape[1:]), blank, values.dtype)
    result[present] = values
    return result


def in_length_groups(model: Callable[[Batch], np.ndarray], documents: Batch) -> np.ndarray:
    """Return the model's `[M]` scores. Texts run in groups of like length, to save padding."""
    if not n_rows(documents):
        return np.zeros(0, np.float32)
    if not _has_mask(documents):
        return model(documents).reshape(-1)
    lengths = text_lengths(documents[MASK])
    order = np.argsort(-lengths, kind="stable")
    parts = []
    start = 0
    while start < len(order):
        length = max(int(lengths[order[start]]), 1)
        rows = order[start : start + max(GROUP_TOKENS // length, 1)]
        parts.append(model(_cut(take(documents, rows), length)).reshape(-1))
        start += len(rows)
    return np.concatenate(parts)[order.argsort()]


def _has_mask(batch: Batch) -> bool:
    return isinstance(batch, Mapping) and MASK in batch


def text_lengths(mask: Array) -> np.ndarray:
    """Return each text's length up to its last real token. Cutting on the left would shift its positions."""
    return ((as_array(mask) != 0) * np.arange(1, mask.shape[1] + 1)).max(1)


def _cut(texts: Batch, length: int) -> Batch:
    width = texts[MASK].shape[1]
    return mapped(texts, lambda x: x[:, :length] if x.shape[1:2] == (width,) else x)


def layout_of_queries(documents: Layout) -> Layout:
    """Return the layout of a batch of queries, each with any number of documents in this layout."""
    fields = (field._replace(shape=(None, *field.shape)) for field in documents.fields)
    return documents._replace(fields=tuple(fields))

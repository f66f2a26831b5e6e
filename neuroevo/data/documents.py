"""Queries and their documents, for a ranking.

In a batch of queries every tensor is `[N, documents, ...]`. In a batch of documents it is `[M, ...]`, and the
documents of one query follow each other. `present` is the `[N, documents]` mask of those that are no padding.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from neuroevo.core.batches import Batch, first_of, mapped, n_rows, take, tensors_of
from neuroevo.core.errors import InputError
from neuroevo.data.layout import Layout
from neuroevo.data.log import Inputs, Log, as_log, batches_of, hash_of, map_batches, values_in
from neuroevo.data.rows import Queries, Rows

MASK = "attention_mask"  # the tensor that shows the real tokens of a text
GROUP_TOKENS = 512  # with padding, in one call of a model. More are no faster, and need more padding


def present_in(queries: Batch, padded: bool) -> Tensor:
    """Return the mask of the documents. If they are `padded`, one whose tensors are all zero is absent."""
    first = first_of(queries)
    if not padded:
        return first.new_ones(first.shape[:2], dtype=torch.bool)
    tensors = [queries[MASK]] if _has_mask(queries) else tensors_of(queries).values()
    return reduce(torch.logical_or, ((x != 0)[..., None].flatten(2).any(2) for x in tensors))


def documents_in(queries: Batch, present: Tensor) -> Batch:
    """Return the documents that are `present`, as one batch."""
    return mapped(queries, lambda tensor: tensor[present])


def by_query(values: Tensor, present: Tensor, blank: float) -> Tensor:
    """Put the `[M]` values of the documents into an `[N, documents]` matrix."""
    return values.new_full(present.shape, blank).masked_scatter_(present.to(values.device), values)


def in_length_groups(model: Callable[[Batch], Tensor], documents: Batch) -> Tensor:
    """Return the model's outputs for the documents. Texts run in groups of like length, to save padding."""
    if not n_rows(documents):
        return torch.zeros(0, 1, device=first_of(documents).device)
    if not _has_mask(documents):
        return model(documents)
    lengths, order = _lengths(documents[MASK]).sort(descending=True, stable=True)
    parts = []
    start = 0
    while start < len(order):
        length = max(int(lengths[start]), 1)
        rows = order[start : start + max(GROUP_TOKENS // length, 1)]
        parts.append(model(_cut(take(documents, rows), length)).reshape(len(rows), -1))
        start += len(rows)
    return torch.cat(parts)[order.argsort()]


def _has_mask(batch: Batch) -> bool:
    return isinstance(batch, Mapping) and MASK in batch


def _lengths(mask: Tensor) -> Tensor:
    """Return each text's length up to its last real token. Cutting on the left would shift its positions."""
    return ((mask != 0) * torch.arange(1, mask.shape[1] + 1, device=mask.device)).amax(1)


def _cut(texts: Batch, length: int) -> Batch:
    width = texts[MASK].shape[1]
    return mapped(texts, lambda x: x[:, :length] if x.shape[1:2] == (width,) else x)


def layout_of_queries(documents: Layout) -> Layout:
    """Return the layout of a batch of queries, each with any number of documents in this layout."""
    fields = (field._replace(shape=(None, *field.shape)) for field in documents.fields)
    return documents._replace(fields=tuple(fields))


def is_padded(queries: Inputs) -> bool:
    """Return whether the queries may differ in their number of documents."""
    fields = as_log(queries).layout.fields
    return any(field.name == MASK or field.shape[:1] == (None,) for field in fields)


def documents_of(queries: Rows) -> Rows:
    """Return a row for each document of the queries. The documents of a query share its cluster."""
    x, present = _documents(queries.x)
    query = present.nonzero()[:, 0].numpy()
    cluster = query if queries.cluster is None else queries.cluster[query]
    y = queries.y[query]
    return Rows(
        x,
        y,
        queries.ids[query],
        cluster=cluster,
        evidence=queries.evidence,
        queries=Queries(queries, present),
    )


def _documents(x: Any) -> tuple[Inputs, Tensor]:
    layout = as_log(x).layout
    counts = {field.shape[:1] for field in layout.fields}
    if len(counts) > 1 or () in counts or not any(field.shape[1:] for field in layout.fields):
        raise InputError(
            "In a ranking each input is a query with its documents, so every tensor of a batch must be "
            f"[N, documents, ...], and these are {layout}."
        )
    if isinstance(x, Tensor):
        return x.flatten(0, 1), torch.ones(x.shape[:2], dtype=torch.bool)
    fields = (field._replace(shape=field.shape[1:]) for field in layout.fields)
    layout = layout._replace(fields=tuple(fields))
    if layout.is_ragged and MASK not in (field.name for field in layout.fields):
        raise InputError(f"The documents differ in length. Give each batch as a dict with an {MASK!r}.")
    documents, present, padding = _taken_apart(x, layout)

    def fetch(positions: np.ndarray) -> Batch:
        chosen = [documents[position] for position in positions.tolist()]
        by_name = {field.name: [document[field.name] for document in chosen] for field in layout.fields}
        return layout.packed(
            {
                name: pad_sequence(parts, True, padding[name]) if name in padding else torch.stack(parts)
                for name, parts in by_name.items()
            }
        )

    alone = [mapped(document, lambda tensor: tensor[None]) for document in documents]
    sizes, hashes = (np.array(list(map(measure, alone)), np.int64) for measure in (values_in, hash_of))
    log = Log(fetch, layout, np.arange(len(documents)), sizes, hashes)
    if layout.is_plain and len(log):
        return map_batches(lambda batch: batch, log).to(x.device), present
    return replace(log, device=x.device), present


def _taken_apart(x: Log, layout: Layout) -> tuple[list[dict[str, Tensor]], Tensor, dict[str, float]]:
    """Return each document without its padding, which are present, and the value that pads each tensor."""
    padding = {field.name: 0.0 for field in layout.fields if field.ragged_axes}
    found: list[list[dict[str, Tensor]]] = [[] for _ in range(len(x))]
    masks: list[Tensor] = [torch.zeros(0)] * len(x)
    for span, batch in batches_of(x.to("cpu")) if len(x) else ():
        present = present_in(batch, is_padded(x))
        for query, row in zip(np.arange(len(x))[span], range(len(present)), strict=True):
            masks[query] = present[row]
            own = {name: tensor[row][present[row]] for name, tensor in tensors_of(batch).items()}
            lengths = _lengths(own[MASK]).tolist() if padding else [0] * n_rows(own)
            for number, length in enumerate(lengths):
                whole = {name: tensor[number] for name, tensor in own.items()}
                found[query].append(whole | {name: whole[name][:length].clone() for name in padding})
                if padding and length < len(whole[MASK]):
                    padding = {name: whole[name].flatten()[-1].item() for name in padding}
    present = pad_sequence(masks, batch_first=True) if masks else torch.zeros(0, 0, dtype=torch.bool)
    return [document for query in found for document in query], present, padding

"""Queries and their documents as tensors and as logged rows. `document_batches.py` explains the terms."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from neuroevo.core.batches import Batch, as_array, first_of, mapped, n_rows, tensors_of
from neuroevo.core.errors import InputError
from neuroevo.data.document_batches import (
    MASK,
    by_query,
    documents_in,
    in_length_groups,
    presence,
    text_lengths,
)
from neuroevo.data.layout import Layout
from neuroevo.data.log import Inputs, Log, as_log, batches_of, hash_of, map_batches, values_in
from neuroevo.data.rows import Queries, Rows


def present_in(queries: Batch, padded: bool) -> Tensor:
    """Return `presence` as a tensor, on the device of the queries."""
    return torch.from_numpy(presence(queries, padded)).to(first_of(queries).device)


def document_scores(model: Callable[[Batch], Tensor], queries: Batch, padded: bool) -> Tensor:
    """Return the model's `[N, documents]` scores, with minus infinity for the absent ones."""
    present = presence(queries, padded)
    scores = in_length_groups(lambda batch: as_array(model(batch)), documents_in(queries, present))
    return torch.from_numpy(by_query(scores, present, -np.inf)).to(first_of(queries).device)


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
            lengths = text_lengths(own[MASK]).tolist() if padding else [0] * n_rows(own)
            for number, length in enumerate(lengths):
                whole = {name: tensor[number] for name, tensor in own.items()}
                found[query].append(whole | {name: whole[name][:length].clone() for name in padding})
                if padding and length < len(whole[MASK]):
                    padding = {name: whole[name].flatten()[-1].item() for name in padding}
    present = pad_sequence(masks, batch_first=True) if masks else torch.zeros(0, 0, dtype=torch.bool)
    return [document for query in found for document in query], present, padding

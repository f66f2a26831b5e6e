"""The texts of a ranking: queries with their documents, as Python objects or as the rows of a table."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from neuroevo.core.errors import InputError
from neuroevo.data.records import records_of
from neuroevo.data.tables.names import fold

QUERY_KEYS = ("query", "documents")
ADVICE = 'Write each as (query, [documents]) or {"query": ..., "documents": [...]}'

Query = tuple[str, list[str]]


def query_in(item: Any, usual: Sequence[str] = ()) -> Query:
    """Return the query and the documents of one item. `usual` holds the columns that a run was fitted on."""
    parts = item
    if isinstance(item, Mapping):
        cells = {fold(str(key)): value for key, value in item.items()}
        keys = next((keys for keys in (usual, QUERY_KEYS) if keys and set(map(fold, keys)) <= set(cells)), ())
        parts = [cells[fold(key)] for key in keys] if keys else sorted(cells.values(), key=is_list)
    if not _is_query(parts):
        raise InputError(
            f"In a ranking each input is a query with its documents, not {item!r:.60}. {ADVICE}."
        )
    if not len(parts[1]):
        raise InputError(f"The query {parts[0]!r:.40} has no documents. Leave it out.")
    return parts[0], list(parts[1])


def queries_of(inputs: Any, usual: Sequence[str] = ()) -> list[Query]:
    """Return the queries in one item, or in a list or a DataFrame of them."""
    if _is_query(inputs) or (isinstance(inputs, Mapping) and not all(map(is_list, inputs.values()))):
        return [query_in(inputs, usual)]
    items = records_of(inputs)
    return [query_in(item, usual) for item in (items if isinstance(items, Iterable) else [items])]


def grouped(rows: Iterable[Any]) -> Iterator[Any]:
    """Join the `TextRow`s of a table into one for each query, with the id of its first row.

    A row has a query and either a list of documents or one document. In the second case, the rows of a query
    follow each other.
    """
    for query, same in groupby(rows, key=lambda row: row.text[0]):
        first, *others = same
        if is_list(first.text[1]):
            yield from (first, *others)
        else:
            yield first._replace(text=[query, [row.text[1] for row in (first, *others)]])


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _is_query(parts: Any) -> bool:
    return is_list(parts) and len(parts) == 2 and isinstance(parts[0], str) and is_list(parts[1])

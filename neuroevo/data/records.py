"""Rows as plain dicts, and the columns of a DataFrame by name. Nothing here imports torch."""

from collections.abc import Mapping, Sequence
from typing import Any

from neuroevo.core.errors import InputError

LABEL_KEYS = ("labels", "label")


def is_columns(data: Any) -> bool:
    """Return whether `data` is a dict of lists, arrays or tensors."""
    return isinstance(data, Mapping) and all(
        isinstance(x, list) or getattr(x, "ndim", 0) for x in data.values()
    )


def n_rows_of(columns: Mapping[str, Any]) -> int:
    """Return the length that all the columns must have."""
    lengths = {len(column) for column in columns.values()}
    if len(lengths) > 1:
        raise InputError(f"The tensors of a dict must have equally many rows, not {sorted(lengths)}.")
    return max(lengths, default=0)


def records_of(data: Any) -> Any:
    """Return a DataFrame or a dict of columns as a list of dicts, and a Series as an array. Others pass."""
    if hasattr(data, "iloc"):
        return (
            data.astype(object).where(data.notna(), None).to_dict("records")
            if data.ndim == 2
            else data.to_numpy()
        )
    if is_columns(data):
        columns = {name: list(column) for name, column in data.items()}
        return [{name: column[row] for name, column in columns.items()} for row in range(n_rows_of(data))]
    return data


def places_of(wanted: Sequence[Any], given: Sequence[Any]) -> list[int] | None:
    """Return the position of each wanted column among the given ones, or None if they are in order."""
    if list(given) == list(wanted):
        return None
    places = {str(name).replace(" ", "_"): place for place, name in enumerate(given)}  # as LightGBM does
    for name in map(str, wanted):
        if name.replace(" ", "_") not in places:
            raise InputError(f"The model reads a column {name!r}, which these rows lack.")
    return [places[str(name).replace(" ", "_")] for name in wanted]

"""Turning what a caller passes to a `Predictor` into a batch of arrays that the models can read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from neuroevo.bundle.padding import padded_together
from neuroevo.core.batches import ONLY, Batch, tensors_of
from neuroevo.core.errors import InputError
from neuroevo.data.layout import Field, Layout
from neuroevo.data.lengths import Lengths
from neuroevo.data.preprocessors import Preprocessor
from neuroevo.data.raw_inputs import encoded
from neuroevo.data.records import places_of, records_of

if TYPE_CHECKING:
    from neuroevo.data.tables.encoding import TableEncoding

NUMBERS = "biuf"  # the kinds of dtype


@dataclass(frozen=True)
class InputReader:
    """The part of a `Signature` that describes the inputs.

    Attributes:
        reads: "text", "queries", "images", "table" or "arrays". A model of any kind also takes arrays.
        layout: the arrays of a batch.
        lengths: how the arrays of ragged rows are padded.
        pads_documents: whether a query may have fewer documents than its batch.
        columns: the names of the columns, if the numbers of a DataFrame are a batch as they are.
    """

    reads: str
    layout: Layout
    lengths: Sequence[Lengths]
    pads_documents: bool
    columns: Sequence[str]
    encoding: "TableEncoding | None"
    preprocessor: Preprocessor | None

    def batch_of(self, inputs: Any) -> Batch:
        """Return the batch for `inputs`, in the layout's dtypes, or raise an InputError."""
        if type(inputs) is np.ndarray and (inputs.dtype, inputs.shape[1:]) == self._usual_array:
            return inputs  # a small cascade takes less time than the steps below
        if not self._is_batch(inputs):
            inputs = self._from_rows(inputs) if self.reads == "arrays" else self._encoded(inputs)
        arrays = tensors_of(inputs)
        fields = self.layout.fields
        if len(arrays) != len(fields) or any(field.name not in arrays for field in fields):
            raise InputError(f"Expected {self.layout}, not the arrays {', '.join(map(str, arrays))}.")
        arrays = {field.name: self._conformed(arrays[field.name], field) for field in fields}
        if len(fields) > 1:
            self._check_sizes(arrays)
        return self.layout.packed(arrays)

    @cached_property
    def _usual_array(self) -> tuple[np.dtype, tuple[int | None, ...]] | None:
        """The dtype and the row's shape, if a batch is a single array of vectors or larger rows."""
        field = self.layout.fields[0]
        return (
            (np.dtype(field.dtype), field.shape)
            if self.layout.container == "tensor" and field.shape
            else None
        )

    def _is_batch(self, inputs: Any) -> bool:
        if isinstance(inputs, Mapping | tuple):
            return bool(inputs) and all(map(_is_numeric_array, tensors_of(inputs).values()))
        return _is_numeric_array(inputs)

    def _encoded(self, inputs: Any) -> Batch:
        if self.encoding and not hasattr(inputs, "iloc"):
            import pandas as pd

            inputs = pd.DataFrame(_records(inputs))
        return encoded(inputs, self.encoding, self.preprocessor, self.layout.fields[0].shape)  # type: ignore[arg-type]

    def _from_rows(self, inputs: Any) -> Batch:
        """Return the arrays for a DataFrame, or for a list whose items are one row each."""
        if hasattr(inputs, "iloc"):
            return self._from_frame(inputs)
        rows = records_of(inputs)
        rows = [rows] if self.columns and isinstance(rows, Mapping) else rows
        if not isinstance(rows, list | tuple) or not rows:
            raise InputError(
                f"Expected {self.layout}, or a list of one or more of its rows, not {inputs!r:.40}."
            )
        if self.columns and isinstance(rows[0], Mapping):
            rows = [_in_order(row, self.columns) for row in _records(rows)]
        batches = list(map(self._row_as_batch, rows))
        return {
            field.name: self._stacked([batch[field.name] for batch in batches], field)
            for field in self.layout.fields
        }

    def _row_as_batch(self, row: Any) -> dict[str, np.ndarray]:
        named = self._named(row)
        arrays = {
            field.name: self._conformed(_numbers(named[field.name], field.name)[None], field, is_listed=True)
            for field in self.layout.fields
        }
        if len(arrays) > 1:
            self._check_sizes(arrays)  # now, as padding would hide a difference
        return arrays

    def _from_frame(self, frame: Any) -> np.ndarray:
        if frame.ndim != 2 or "category" in map(str, frame.dtypes):
            raise InputError("Pass a DataFrame of numbers. Replace a column of categories by its codes.")
        places = places_of(self.columns, frame.columns) if self.columns else None
        frame = frame if places is None else frame.iloc[:, places]
        return _numbers(frame.to_numpy(na_value=np.nan).tolist(), ONLY).reshape(frame.shape)

    def _named(self, row: Any) -> Mapping[str, Any]:
        names = [field.name for field in self.layout.fields]
        if self.layout.container == "tensor":
            return {ONLY: row}
        if isinstance(row, Mapping) and set(row) == set(names):
            return row
        if self.layout.container == "tuple" and isinstance(row, list | tuple) and len(row) == len(names):
            return dict(zip(names, row, strict=True))
        raise InputError(
            f"Each row must be a dict with exactly the keys {', '.join(names)}, not {row!r:.40}."
        )

    def _stacked(self, parts: Sequence[np.ndarray], field: Field) -> np.ndarray:
        """Stack the rows of one array. Ragged ones are padded, if the run has shown how that is done."""
        lengths = next((own for own in self.lengths if own.padding and field.name in dict(own.axes)), None)
        if not (lengths or self.pads_documents) and len({part.shape for part in parts}) > 1:
            raise InputError(
                f"The rows of {field.name} differ in length, and this model was not fitted on padding."
            )
        return (
            padded_together(parts, lengths.padding.get(field.name, 0), lengths.pads_left)
            if lengths
            else padded_together(parts)
        )

    def _conformed(self, given: Any, field: Field, is_listed: bool = False) -> np.ndarray:
        """Check the shape of one array, and convert it to the field's dtype if that loses nothing."""
        array = np.asarray(given)
        sizes = array.shape[1:]
        if sizes != field.shape or not array.ndim:
            fits = (size == (wanted or size) > 0 for size, wanted in zip(sizes, field.shape, strict=True))
            if array.ndim != len(field.shape) + 1 or not all(fits):
                found = f"rows of shape {list(sizes)}" if is_listed else list(array.shape)
                raise InputError(f"Expected {field.name} of shape {field.dimensions}, not {found}.")
        if array.dtype == field.dtype:
            return array
        if field.is_float and len(sizes) == 3 and array.dtype.kind != "f" and not is_listed:
            raise InputError(f"Expected float images, scaled as in training, not {array.dtype}.")
        with np.errstate(over="ignore", invalid="ignore"):  # an infinite value gets no answer
            converted = array.astype(field.dtype)
        if not field.is_float and not (converted == array).all():
            raise InputError(f"{field.name} must hold values of the type {field.dtype}.")
        return converted

    def _check_sizes(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Refuse arrays that differ in their number of rows, or on axes that must be equally long."""
        for axes in ([(name, 0) for name in arrays], *(lengths.axes for lengths in self.lengths)):
            if len({arrays[name].shape[axis] for name, axis in axes}) > 1:
                shapes = ", ".join(f"{name} is {list(arrays[name].shape)}" for name, _ in axes)
                raise InputError(f"The arrays do not fit together: {shapes}.")


def _is_numeric_array(x: Any) -> bool:
    return hasattr(x, "shape") and not hasattr(x, "iloc") and np.asarray(x).dtype.kind in NUMBERS


def _numbers(values: Any, name: str) -> np.ndarray:
    """Return nested lists as an array. None becomes NaN."""
    try:
        if _is_numeric_array(values):
            return np.asarray(values)
        # The types are checked first, as NumPy would give every cell the size of the longest string.
        cells = np.array(values, object)
        kinds = set(map(type, cells.ravel()))
        if all(issubclass(kind, int | float | np.number | np.bool_ | None) for kind in kinds):
            array = np.asarray(values)
            return array if array.dtype.kind in NUMBERS else cells.astype(float)
    except (ValueError, OverflowError):
        pass
    raise InputError(f"{name} must be numbers, in lists of equal length, not {values!r:.40}.")


def _records(inputs: Any) -> list[Mapping[str, Any]]:
    """Return the rows of a table as dicts that all have the same keys."""
    rows = records_of(inputs)
    rows = [rows] if isinstance(rows, Mapping) else rows
    if not isinstance(rows, list | tuple) or not rows or not all(isinstance(row, Mapping) for row in rows):
        raise InputError(f"The rows of a table are a DataFrame, or dicts by column name, not {inputs!r:.40}.")
    for row in rows:
        if nested := [name for name, cell in row.items() if isinstance(cell, list | dict)]:
            raise InputError(f"The column {nested[0]!r} must hold a single value in each row.")
        if row.keys() != rows[0].keys():
            name = next(iter(row.keys() ^ rows[0].keys()))
            raise InputError(
                f"Only some rows have the column {name!r}. Give it in all, as None or null if unknown."
            )
    return list(rows)


def _in_order(row: Mapping[str, Any], columns: Sequence[str]) -> list[Any]:
    cells = list(row.values())
    return [cells[place] for place in places_of(columns, list(row)) or range(len(cells))]

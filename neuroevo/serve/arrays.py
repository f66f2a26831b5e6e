"""Reading the rows of a .npy or .npz file as a model's input."""

import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuroevo.cascade.signature import Signature
from neuroevo.core.batches import Batch
from neuroevo.core.errors import InputError
from neuroevo.data.layout import Field, Layout

SUFFIXES = (".npy", ".npz")


def read_arrays(path: Path, signature: Signature) -> tuple[int, Callable[[np.ndarray], Batch]]:
    """Return the number of rows, and a function that loads the rows at some positions as a batch."""
    layout = signature.input_layout
    found = _read_npz(path, layout) if path.suffix.lower() == ".npz" else [_read_npy(path, layout)]
    names = [path.name if len(found) == 1 else f"{field.name} in {path.name}" for field in layout.fields]
    arrays = [_as_rows(*parts) for parts in zip(found, layout.fields, names, strict=True)]
    if len(counts := sorted({len(array) for array in arrays})) > 1:
        raise InputError(f"The arrays in {path.name} must have equally many rows, not {counts}.")
    if not counts[0]:
        raise InputError(f"{path.name} has no rows.")

    def fetch(rows: np.ndarray) -> Batch:
        parts = zip(arrays, layout.fields, names, strict=True)
        return layout.packed({field.name: _tensor(array[rows], field, name) for array, field, name in parts})

    return counts[0], fetch


def _read_npy(path: Path, layout: Layout) -> np.ndarray:
    """Map the array from disk, without loading it."""
    if len(layout.fields) > 1:
        raise InputError(f"This model takes {layout}. Save them under those names, with numpy.savez.")
    try:
        return np.lib.format.open_memmap(path, mode="r")  # it never unpickles, so a file cannot run code
    except ValueError as error:
        raise InputError(
            f"{path.name} is not a whole .npy file of numbers ({str(error).rstrip('.'):.100}). "
            f"Write {'a float' if layout.fields[0].is_float else 'an integer'} array with numpy.save."
        ) from None


def _read_npz(path: Path, layout: Layout) -> list[np.ndarray]:
    """Load the array of each field. Other arrays in the file, such as labels, are ignored."""
    names = [field.name for field in layout.fields]
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            stored = archive.files
            if layout.container != "dict" and stored == [f"arr_{index}" for index in range(len(names))]:
                names = stored
            if set(names) <= set(stored):
                return [np.asarray(archive[name]) for name in names]
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path.name} is not a whole .npz file of numbers ({str(error).rstrip('.'):.100}). "
            "Write it with numpy.savez, and pad rows of different lengths."
        ) from None
    raise InputError(
        f"{path.name} holds {', '.join(stored[:8]) or 'nothing'}, and the model takes {', '.join(names)}. "
        "Save the arrays under those names."
    )


def _as_rows(array: np.ndarray, field: Field, name: str) -> np.ndarray:
    """Check the array against the field, and return it as `[N, *field.shape]`. `name` is for messages."""
    shape: Any = field.shape
    if array.dtype.kind not in "fiub":
        raise InputError(f"{name} holds {array.dtype}, not numbers. Save a {field.dtype} array.")
    if len(shape) == 3 and field.is_float and array.dtype.kind != "f":
        raise InputError(
            f"{name} holds {array.dtype}, whose scale is unknown. "
            "Save the images as floats, scaled as in training (usually 0 to 1)."
        )
    if None in shape:  # an axis of any length
        rows = array[None] if array.ndim == len(shape) else array
        sizes = zip(rows.shape[1:], shape, strict=False)
        if rows.ndim == len(shape) + 1 and all(0 < size == (wanted or size) for size, wanted in sizes):
            return rows
    elif _squeezed(shape) in (_squeezed(array.shape), _squeezed(array.shape[1:])):
        return array.reshape(-1, *shape)
    raise InputError(
        f"{name} has shape {list(array.shape)}, and the model takes {field.dimensions}. "
        "Save it in that shape."
    )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """Drop the axes of length 1, such as a grey image's channel. They do not affect the order of values."""
    return [length for length in shape if length != 1]


def _tensor(rows: np.ndarray, field: Field, name: str) -> Tensor:
    """Convert the rows to the field's dtype. Refuse integers that this would change."""
    # A float that overflows becomes infinite, and its row gets no answer.
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.array(rows, dtype=field.dtype.replace("bfloat16", "float32"), order="C")
    if not field.is_float and (values != rows).any():
        raise InputError(f"{name} holds values that are not {field.dtype}, which the model takes.")
    return torch.from_numpy(values).to(getattr(torch, field.dtype))

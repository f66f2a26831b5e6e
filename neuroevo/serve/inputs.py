"""A table, images or a .npy file as batches of a model's input."""

import math
import mimetypes
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuroevo.cascade.signature import Signature
from neuroevo.core.errors import InputError
from neuroevo.data.log import batch_size_for

ENCODED_VALUES = 4_000_000  # of a table at once; encoding has a fixed cost for each column


class InputBatch(NamedTuple):
    ids: Sequence[Any]
    x: Tensor


def batches_of(
    path: Path,
    signature: Signature,
    reading: Mapping[str, Any],
    warn: Callable[[str], object] = lambda message: print(f"Warning: {message}", file=sys.stderr),
) -> Iterator[InputBatch]:
    """For a table, `reading` holds fields of `ReadOptions`, and `warn` hears what was skipped or is new."""
    if not path.exists():
        raise InputError(f"There is no file or folder input={path}.")
    size = batch_size_for(torch.empty(0, *signature.shape))  # as in a run's own test
    is_array = path.suffix.lower() == ".npy" and path.is_file()
    if signature.encoding and not is_array:
        return _table(path, signature, reading, size, warn)
    if reading:
        raise InputError(f"task.{next(iter(reading))} is for tables only. Remove it.")
    if is_array:
        return _array(path, signature.shape, size)
    if signature.plain_images:
        return _images(path, signature.shape, size, warn)
    raise InputError(
        "This model was trained on tensors, and does not know how to make them from images or tables. "
        f"Pass a .npy file of shape {_rows_of(signature.shape)}, prepared as in training."
    )


def _table(
    path: Path, signature: Signature, reading: Mapping[str, Any], size: int, warn: Callable[[str], object]
) -> Iterator[InputBatch]:
    from neuroevo.data.tables.options import ReadOptions  # only tables need their readers
    from neuroevo.data.tables.structure import Notes
    from neuroevo.serve.novelty import Novelty

    if path.is_dir() or mimetypes.types_map.get(path.suffix.lower(), "").startswith("image/"):
        raise InputError(f"This model reads tables. Pass a CSV, xlsx, Parquet or .npy file, not {path}.")
    encoding = signature.encoding
    assert encoding is not None
    notes, novelty = Notes(), Novelty(encoding)
    step = size * max(1, ENCODED_VALUES // (size * math.prod(signature.shape)))
    for rows in encoding.chunks(path, ReadOptions(**reading), notes):
        novelty.look_at(rows)
        for start in range(0, len(rows), step):
            part = rows.iloc[start : start + step]
            ids, x = part.index.to_series().astype(object).fillna("").tolist(), encoding.encode(part)
            for first in range(0, len(part), size):
                yield InputBatch(ids[first : first + size], x[first : first + size])
    for message in (*novelty.warnings(), *notes.texts()):
        warn(message)


def _images(
    path: Path, shape: tuple[int, ...], size: int, warn: Callable[[str], object]
) -> Iterator[InputBatch]:
    from neuroevo.data.images import SUFFIXES, read_image, visible_files  # only images need Pillow

    if path.is_file() and path.suffix.lower() not in SUFFIXES:
        raise InputError(f"This model reads images. Pass an image, a folder or a .npy file, not {path.name}.")
    root, found = (path, visible_files(path)) if path.is_dir() else (path.parent, [path])
    files = [file for file in found if file.suffix.lower() in SUFFIXES]
    others = [file.relative_to(root).as_posix() for file in found if file.suffix.lower() not in SUFFIXES]
    skipped = [
        f"Skipped {len(others):,} of {len(found):,} files, such as {name}, whose format is not read. "
        "Save any images among them as PNG or JPEG."
        for name in others[:1]
    ]
    if not files:
        raise InputError(" ".join([f"There are no images in {path}.", *skipped]))
    for note in skipped:
        warn(note)
    for start in range(0, len(files), size):
        part = files[start : start + size]
        ids = [file.relative_to(root).as_posix() for file in part]
        yield InputBatch(ids, torch.stack([read_image(file, shape) for file in part]))


def _array(path: Path, shape: tuple[int, ...], size: int) -> Iterator[InputBatch]:
    try:
        array: np.ndarray = np.lib.format.open_memmap(path, mode="r")  # which cannot unpickle
    except ValueError as error:
        raise InputError(
            f"{path.name} is not a whole .npy file of numbers ({str(error).rstrip('.'):.100}). "
            "Write a float array with numpy.save."
        ) from None
    if array.dtype.kind not in "fiub":
        raise InputError(f"{path.name} holds {array.dtype}, not numbers. Save a float array.")
    if len(shape) == 3 and array.dtype.kind != "f":
        raise InputError(
            f"{path.name} holds {array.dtype}, whose scale is unknown. "
            "Save the images as floats, scaled as in training (usually 0 to 1)."
        )
    if _squeezed(array.shape) == _squeezed(shape):
        array = array[None]
    elif not array.ndim or _squeezed(array.shape[1:]) != _squeezed(shape):
        raise InputError(
            f"{path.name} has shape {list(array.shape)}, and the model takes {_rows_of(shape)}. "
            "Save it in that shape."
        )
    if not len(array):
        raise InputError(f"{path.name} has no rows.")
    for start in range(0, len(array), size):
        with np.errstate(over="ignore"):  # such a row becomes infinite, and gets no answer
            x = np.array(array[start : start + size], dtype=np.float32, order="C")
        yield InputBatch(range(start, start + len(x)), torch.from_numpy(x).view(-1, *shape))


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    """Axes of length 1, such as a grey image's channel, say nothing about the order of the values."""
    return [length for length in shape if length != 1]


def _rows_of(shape: tuple[int, ...]) -> str:
    return f"[N, {', '.join(map(str, shape))}]"

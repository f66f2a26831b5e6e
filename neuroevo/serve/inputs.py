"""A table, images, text or arrays as a saved model's input."""

import math
import mimetypes
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from neuroevo.cascade.signature import Signature
from neuroevo.core.batches import Batch
from neuroevo.core.errors import InputError
from neuroevo.data.log import BATCH_ROWS, BATCH_VALUES, TOKEN_VALUES, Inputs, Log, batch_size_for
from neuroevo.data.texts.file import READING, TextFile
from neuroevo.serve import arrays

ENCODED_VALUES = 4_000_000  # of a table at once; encoding has a fixed cost for each column
TENSOR_VALUES = 2**27  # more are not held in memory

Warn = Callable[[str], object]


class InputBatch(NamedTuple):
    ids: Sequence[Any]
    x: Batch


class _Indexed(NamedTuple):
    ids: Sequence[Any]
    fetch: Callable[[np.ndarray], Batch]


def _print_warning(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr)


def batches_of(
    path: Path, signature: Signature, reading: Mapping[str, Any], warn: Warn = _print_warning
) -> Iterator[InputBatch]:
    """`reading` holds fields of `ReadOptions`, and `warn` hears what was skipped or is new."""
    size = batch_size_for(torch.empty(0, *signature.shape))  # as in a run's own test
    if (kind := _kind_of(path, signature, reading)) == "table":
        return _table(path, signature, reading, size, warn)
    if kind == "text":
        return _text(path, signature, reading, warn)
    ids, fetch = _indexed(kind, path, signature, reading, warn)
    rows = np.arange(len(ids))
    return (InputBatch(ids[at : at + size], fetch(rows[at : at + size])) for at in range(0, len(ids), size))


def inputs_of(
    path: Path, signature: Signature, reading: Mapping[str, Any], warn: Warn = _print_warning
) -> tuple[list[Any], Inputs]:
    """The id of each row, and all the rows: one tensor if that can hold them, or else a `Log`."""
    size = batch_size_for(torch.empty(0, *signature.shape))
    if (kind := _kind_of(path, signature, reading)) == "table":
        batches = list(_table(path, signature, reading, size, warn))
        if not batches:
            raise InputError(f"{path.name} has no rows.")
        return [one for batch in batches for one in batch.ids], torch.cat([batch.x for batch in batches])
    ids, fetch = _indexed(kind, path, signature, reading, warn)
    if signature.layout or len(ids) * math.prod(signature.shape) > TENSOR_VALUES:
        return list(ids), replace(Log.read(fetch, len(ids)), layout=arrays.layout_for(signature))
    x = torch.empty(len(ids), *signature.shape)
    for start in range(0, len(ids), size):
        x[start : start + size] = fetch(np.arange(start, min(start + size, len(ids))))
    return list(ids), x


def _kind_of(path: Path, signature: Signature, reading: Mapping[str, Any]) -> str:
    if not path.exists():
        raise InputError(f"There is no file or folder input={path}.")
    if path.suffix.lower() in arrays.SUFFIXES and path.is_file():
        kind = "arrays"
    elif signature.encoding:
        kind = "table"
    elif signature.preprocessor or signature.plain_images:
        kind = signature.preprocessor.reads if signature.preprocessor else "images"
    else:
        layout = arrays.layout_for(signature)
        wanted = f".npy file of shape {layout.fields[0].dimensions}"
        raise InputError(
            "This model was trained on tensors, and does not know how to make them from images, text or "
            f"tables. Pass a {wanted if len(layout.fields) == 1 else f'.npz file with {layout}'}, "
            "prepared as in training."
        )
    if "column" in reading and kind != "text":
        raise InputError("task.column names a column of texts, for a model that reads text. Remove it.")
    if kind != "table" and (stray := [key for key in reading if kind != "text" or key not in READING]):
        raise InputError(f"task.{stray[0]} is for tables only. Remove it.")
    return kind


def _indexed(kind: str, path: Path, signature: Signature, reading: Mapping[str, Any], warn: Warn) -> _Indexed:
    if kind == "images":
        return _images(path, signature, warn)
    if kind == "arrays":
        count, fetch = arrays.read_arrays(path, signature)
        return _Indexed(range(count), fetch)
    tokenizer: Any = signature.preprocessor
    ids, tokens = zip(*_tokenised(path, signature, reading, warn), strict=True)
    return _Indexed(ids, lambda rows: tokenizer.collate([tokens[row] for row in rows]))


def text_groups(path: Path, signature: Signature, reading: Mapping[str, Any], group: str) -> np.ndarray:
    """Return the cell of the column `group` for each row that `inputs_of` reads from a table of texts."""
    tokenizer: Any = signature.preprocessor
    return np.array([row.group for row in TextFile(path, usual=tokenizer.columns, group=group, **reading)])


def _tokenised(
    path: Path, signature: Signature, reading: Mapping[str, Any], warn: Warn
) -> Iterator[tuple[Any, Any]]:
    """Each row's id and its tokens."""
    tokenizer: Any = signature.preprocessor
    file = TextFile(path, usual=tokenizer.columns, **reading)
    for row in file:
        yield row.id, tokenizer.prepared(row.text)
    if file.columns and "column" not in reading and file.columns != list(tokenizer.columns):
        warn(file.columns_note())
    if file.columns and file.left_out:
        warn(file.left_out_note())


def _text(path: Path, signature: Signature, reading: Mapping[str, Any], warn: Warn) -> Iterator[InputBatch]:
    """A long text gets a small batch, as the others are padded to it."""
    tokenizer: Any = signature.preprocessor
    ids, rows, longest = list[Any](), list[Any](), 0
    for name, row in _tokenised(path, signature, reading, warn):
        length = len(row[0])
        most = min(BATCH_VALUES // (TOKEN_VALUES * max(longest, length)), BATCH_ROWS)
        if rows and len(rows) >= most:
            yield InputBatch(ids, tokenizer.collate(rows))
            ids, rows, longest = [], [], 0
        ids, rows, longest = [*ids, name], [*rows, row], max(longest, length)
    yield InputBatch(ids, tokenizer.collate(rows))


def _table(
    path: Path, signature: Signature, reading: Mapping[str, Any], size: int, warn: Warn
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


def _images(path: Path, signature: Signature, warn: Warn) -> _Indexed:
    from neuroevo.data.images import SUFFIXES, visible_files  # only images need Pillow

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
    ids = [file.relative_to(root).as_posix() for file in files]
    return _Indexed(ids, lambda rows: signature.encode([files[row] for row in rows]))

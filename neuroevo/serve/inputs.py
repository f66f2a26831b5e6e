"""Reading a table, images, texts or arrays from disk as a saved model's input."""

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
from neuroevo.data.preprocessors import QueryTokenizer
from neuroevo.data.tables.options import ReadOptions
from neuroevo.data.tables.structure import Notes
from neuroevo.data.texts.file import READING, TextFile
from neuroevo.serve import arrays

ENCODED_VALUES = 4_000_000  # the values of a table that are encoded at once; each column has a fixed cost
TENSOR_VALUES = 2**27  # inputs with more values are read on demand, and not held in memory

Warn = Callable[[str], object]


class InputBatch(NamedTuple):
    """A batch of a model's input, with the id of each row."""

    ids: Sequence[Any]
    x: Batch


class _Indexed(NamedTuple):
    """Inputs that can be loaded in any order."""

    ids: Sequence[Any]
    fetch: Callable[[np.ndarray], Batch]  # loads the rows at these positions


def _print_warning(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr)


def batches_of(
    path: Path, signature: Signature, reading: Mapping[str, Any], warn: Warn = _print_warning
) -> Iterator[InputBatch]:
    """Return the inputs of a file or folder in batches, in order. They are read as they are needed.

    Args:
        signature: describes the input that the model takes.
        reading: the user's settings for reading: fields of `ReadOptions`, and `column` for texts.
        warn: is called with a message about anything that was skipped or is new to the model.
    """
    size = batch_size_for(torch.empty(0, *signature.shape))  # the batch size of a run's own test
    if (kind := _kind_of(path, signature, reading)) == "table":
        return _table_batches(path, signature, reading, size, warn)
    if kind == "text":
        return _text_batches(path, signature, reading, warn)
    ids, fetch = _indexed(kind, path, signature, reading, warn)
    rows = np.arange(len(ids))
    return (InputBatch(ids[at : at + size], fetch(rows[at : at + size])) for at in range(0, len(ids), size))


def inputs_of(
    path: Path, signature: Signature, reading: Mapping[str, Any], warn: Warn = _print_warning
) -> tuple[list[Any], Inputs]:
    """Return the id of each row, and all rows: as one tensor if possible, or else as a `Log`.

    The arguments are those of `batches_of`.
    """
    size = batch_size_for(torch.empty(0, *signature.shape))
    if (kind := _kind_of(path, signature, reading)) == "table":
        batches = list(_table_batches(path, signature, reading, size, warn))
        if not batches:
            raise InputError(f"{path.name} has no rows.")
        return [name for batch in batches for name in batch.ids], torch.cat([batch.x for batch in batches])
    ids, fetch = _indexed(kind, path, signature, reading, warn)
    if not signature.input_layout.is_plain or len(ids) * math.prod(signature.shape) > TENSOR_VALUES:
        return list(ids), replace(Log.read(fetch, len(ids)), layout=signature.input_layout)
    x = torch.empty(len(ids), *signature.shape)
    for start in range(0, len(ids), size):
        x[start : start + size] = fetch(np.arange(start, min(start + size, len(ids))))
    return list(ids), x


def _kind_of(path: Path, signature: Signature, reading: Mapping[str, Any]) -> str:
    """Return "arrays", "table", "text" or "images". Refuse settings that do not apply to that kind."""
    if not path.exists():
        raise InputError(f"There is no file or folder input={path}.")
    if path.suffix.lower() in arrays.SUFFIXES and path.is_file():
        kind = "arrays"
    elif signature.encoding:
        kind = "table"
    elif signature.preprocessor or signature.plain_images:
        kind = signature.preprocessor.reads if signature.preprocessor else "images"
    else:
        layout = signature.input_layout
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
    return np.array([row.group for row in _text_file(path, tokenizer, {**reading, "group": group})])


def _text_file(path: Path, tokenizer: Any, reading: Mapping[str, Any]) -> TextFile:
    has_queries = isinstance(tokenizer, QueryTokenizer)
    return TextFile(path, usual=tokenizer.columns, has_queries=has_queries, **reading)


def _tokenised(
    path: Path, signature: Signature, reading: Mapping[str, Any], warn: Warn
) -> Iterator[tuple[Any, Any]]:
    """Yield the id and the tokens of each text."""
    tokenizer: Any = signature.preprocessor
    file = _text_file(path, tokenizer, reading)
    for row in file:
        yield row.id, tokenizer.prepared(row.text)
    if file.columns and "column" not in reading and file.columns != list(tokenizer.columns):
        warn(file.columns_note())
    if file.columns and file.left_out:
        warn(file.left_out_note())


def _text_batches(
    path: Path, signature: Signature, reading: Mapping[str, Any], warn: Warn
) -> Iterator[InputBatch]:
    """Yield batches of texts. A long text gets a small batch, because the others are padded to its length."""
    tokenizer: Any = signature.preprocessor
    ids: list[Any] = []
    rows: list[Any] = []
    largest = np.zeros(2, int)  # the most texts in a row, and the most tokens in a text
    for name, row in _tokenised(path, signature, reading, warn):
        largest = np.maximum(largest, tokenizer.size_of(row))
        if rows and len(rows) >= min(BATCH_VALUES // (TOKEN_VALUES * largest.prod()), BATCH_ROWS):
            yield InputBatch(ids, tokenizer.collate(rows))
            ids, rows = [], []
            largest = np.array(tokenizer.size_of(row))
        ids.append(name)
        rows.append(row)
    yield InputBatch(ids, tokenizer.collate(rows))


def _table_batches(
    path: Path, signature: Signature, reading: Mapping[str, Any], size: int, warn: Warn
) -> Iterator[InputBatch]:
    """Yield a table's encoded rows in batches of `size`. The warnings come after the last batch."""
    from neuroevo.serve.novelty import Novelty  # it imports pandas, which only tables need

    if path.is_dir() or mimetypes.types_map.get(path.suffix.lower(), "").startswith("image/"):
        raise InputError(f"This model reads tables. Pass a CSV, xlsx, Parquet or .npy file, not {path}.")
    encoding = signature.encoding
    assert encoding is not None
    notes = Notes()
    novelty = Novelty(encoding)
    step = size * max(1, ENCODED_VALUES // (size * math.prod(signature.shape)))
    for rows in encoding.chunks(path, ReadOptions(**reading), notes):
        novelty.update(rows)
        for start in range(0, len(rows), step):
            part = rows.iloc[start : start + step]
            ids = part.index.to_series().astype(object).fillna("").tolist()
            x = encoding.encode(part)
            for first in range(0, len(part), size):
                yield InputBatch(ids[first : first + size], x[first : first + size])
    for message in (*novelty.warnings(), *notes.texts()):
        warn(message)


def _images(path: Path, signature: Signature, warn: Warn) -> _Indexed:
    """Find the images in a folder, or one image file. Their ids are their relative paths."""
    from neuroevo.data.images import SUFFIXES, visible_files  # only images need Pillow

    if path.is_file() and path.suffix.lower() not in SUFFIXES:
        raise InputError(f"This model reads images. Pass an image, a folder or a .npy file, not {path.name}.")
    root, found = (path, visible_files(path)) if path.is_dir() else (path.parent, [path])
    files = [file for file in found if file.suffix.lower() in SUFFIXES]
    others = [file.relative_to(root).as_posix() for file in found if file.suffix.lower() not in SUFFIXES]
    note = ""
    if others:
        note = (
            f"Skipped {len(others):,} of {len(found):,} files, such as {others[0]}, whose format is not "
            "read. Save any images among them as PNG or JPEG."
        )
    if not files:
        raise InputError(f"There are no images in {path}. {note}".strip())
    if note:
        warn(note)
    ids = [file.relative_to(root).as_posix() for file in files]
    return _Indexed(ids, lambda rows: signature.encode([files[row] for row in rows]))

"""Rows that are fetched a batch at a time, because no one tensor in memory could hold them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuroevo.core.batches import Batch, mapped, tensors_of
from neuroevo.core.errors import InputError
from neuroevo.data.layout import Layout

BATCH_VALUES, BATCH_ROWS = 2**21, 256  # the most that a conventional network gets at once
TOKEN_VALUES = 1024  # what a model makes of one token
# Rows go in one batch if padding makes it at most so many times larger, or leaves it under so many values.
PADDING_FACTOR, PADDED_VALUES = 4, 2**24
CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class Log:
    """It is indexed, split and moved like a tensor of rows. `fetch` collates the rows at some positions."""

    fetch: Callable[[np.ndarray], Batch]
    layout: Layout
    positions: np.ndarray  # [N]
    sizes: np.ndarray  # [N]: each row's `values_in`
    hashes: np.ndarray  # [N]: equal for copies, and the same in every process
    device: torch.device = CPU

    @classmethod
    def read(
        cls, fetch: Callable[[np.ndarray], Batch], count: int, alone: Callable[[int], Batch] | None = None
    ) -> "Log":
        """By one pass over the rows, each `alone` and so without padding."""
        sizes, hashes, layout = np.zeros(count, np.int64), np.zeros(count, np.int64), None
        for row in range(count):
            own = Layout.of(batch := alone(row) if alone else fetch(np.array([row])), 1)
            layout = layout.joined(own) if layout else own
            if not all(one.isfinite().all() for one in tensors_of(batch).values() if one.is_floating_point()):
                raise InputError(f"Row {row} has a NaN or infinite input. Fill it in, or leave the row out.")
            sizes[row], hashes[row] = values_in(batch), hash_of(batch)
        assert layout is not None
        ends = np.array([sizes.argmin(), sizes.argmax()])
        layout = layout.joined(Layout.of(fetch(ends), 2))
        return cls(fetch, layout, np.arange(count), sizes, hashes)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: Any) -> "Log":
        rows = rows.cpu().numpy() if isinstance(rows, Tensor) else rows
        return replace(self, positions=self.positions[rows], sizes=self.sizes[rows], hashes=self.hashes[rows])

    @property
    def shape(self) -> torch.Size:
        """With any other layout than a plain one, a row counts as a vector of the mean size."""
        if self.layout.is_plain:
            return torch.Size([len(self), *map(int, self.layout.fields[0].shape)])  # type: ignore[arg-type]
        return torch.Size([len(self), max(int(self.sizes.sum()) // max(len(self), 1), 1)])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_cpu(self) -> bool:
        return self.device == CPU

    def to(self, device: torch.device | str) -> "Log":
        return replace(self, device=torch.device(device))

    def split(self, size: int) -> Iterator[Batch]:
        return (collated(self[start : start + size]) for start in range(0, len(self), size))


Inputs = Tensor | Log  # many rows


def collated(x: Inputs) -> Batch:
    return x if isinstance(x, Tensor) else mapped(x.fetch(x.positions), lambda one: one.to(x.device))


def typical(x: Inputs) -> Batch:
    """A batch of one row, of about the mean size."""
    row = int(np.abs(x.sizes - x.sizes.mean()).argmin()) if isinstance(x, Log) else 0
    return collated(x[row : row + 1])


def layout_of(x: Inputs) -> Layout | None:
    """None for float32 rows of one shape."""
    return x.layout if isinstance(x, Log) and not x.layout.is_plain else None


def batch_size_for(x: Inputs) -> int:
    """Rows to give a conventional network at once; few enough that large images fit in memory."""
    return int(np.clip(BATCH_VALUES // x.shape[1:].numel(), 1, BATCH_ROWS))


def spans_of(x: Inputs) -> list[Any]:
    """The rows of each batch in a pass over `x`. Those of like length go together, which saves padding."""
    if isinstance(x, Tensor) or not x.layout.is_ragged:
        size = batch_size_for(x)
        return [slice(start, start + size) for start in range(0, max(len(x), 1), size)]
    order, spans = np.argsort(-x.sizes, kind="stable"), []
    while len(order):
        size = int(np.clip(BATCH_VALUES // x.sizes[order[0]], 1, BATCH_ROWS))
        spans.append(order[:size])
        order = order[size:]
    return spans


def short_rows(x: Log) -> np.ndarray:
    """`[N]`: False for the longest rows, if padding all the others to them would waste too much memory."""
    sizes = np.sort(x.sizes)
    padded = sizes * np.arange(1, len(sizes) + 1)
    affordable = padded <= np.maximum(PADDING_FACTOR * sizes.cumsum(), PADDED_VALUES)
    return x.sizes <= sizes[affordable].max(initial=0)


def without_long_rows(x: Inputs) -> Inputs:
    """Leave out of a sample the few rows that are far longer than the others, so that it can be collated."""
    return x if isinstance(x, Tensor) else x[short_rows(x)]


def in_pieces(x: Inputs) -> list[Batch]:
    """Collate all the rows: as one batch, but for those far longer than the others, which go apart."""
    if isinstance(x, Tensor) or (short := short_rows(x)).all():
        return [collated(x)]
    long = x[~short]
    return [collated(x[short]), *(collated(long[span]) for span in spans_of(long))]


def in_order(parts: list[Tensor], spans: list[Any]) -> Tensor:
    """What was computed for each of the `spans`, by row."""
    whole = torch.cat(parts)
    return whole if isinstance(spans[0], slice) else whole[np.concatenate(spans).argsort()]


def values_in(batch: Batch) -> int:
    """Of one row, as a measure of the memory and time that a model will spend on it."""
    return max(
        one[0].numel() * (TOKEN_VALUES if one.dtype in (torch.int64, torch.int32) else 1)
        for one in tensors_of(batch).values()
    )


def hash_of(batch: Batch) -> int:
    return _hashed(map(_exact, tensors_of(batch).values()))


def _exact(x: Tensor) -> np.ndarray:
    """Adding zero gives -0.0 the bytes of 0.0."""
    return np.ascontiguousarray((x.float() + 0.0 if x.is_floating_point() else x).numpy(force=True))


def _hashed(arrays: Iterable[np.ndarray]) -> int:
    digest = blake2b(digest_size=8)
    for one in arrays:
        digest.update(one.data)
    return int.from_bytes(digest.digest(), signed=True)


def hashes_of(x: Inputs) -> np.ndarray:
    """Return `[N]` hashes of the rows, which are equal for duplicates and the same in every process."""
    if isinstance(x, Log):
        return x.hashes
    return np.array([_hashed([row]) for span in spans_of(x) for row in _exact(x[span])], np.int64)

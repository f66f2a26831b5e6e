"""The inputs of many rows, held either in one tensor or in a `Log` that fetches them a batch at a time.

Most tasks fit in one float32 tensor. A `Log` replaces that tensor when the rows differ in length, are
made of several tensors, have another dtype, or are too many for memory. `Inputs` means either of the two.

Code that takes `Inputs` does not need to know which it has:

- Both have `len`, `shape`, `ndim`, `device`, `is_cpu` and `to`, and both can be indexed by row.
- `as_log(x)` gives everything else, such as `layout`, `sizes` and `hashes`, without copying a tensor.
- The functions of this module, such as `collated` and `batches_of`, take both.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from neuroevo.core.batches import Batch, mapped, take, tensors_of
from neuroevo.core.errors import InputError
from neuroevo.data.layout import Layout

BATCH_VALUES = 2**21  # the most values that a conventional network gets in one call
BATCH_ROWS = 256  # the most rows that it gets in one call
TOKEN_VALUES = (
    1024  # a token counts as this many values, as a model turns it into a vector of about this size
)
PADDING_FACTOR = 4  # padding may make a batch this many times larger
PADDED_VALUES = 2**24  # a batch with fewer values than this may have any amount of padding
CPU = torch.device("cpu")

Span = Any  # the rows of one batch: a slice, or an array of positions


@dataclass(frozen=True, eq=False)
class Log:
    """Rows that are fetched a batch at a time. Indexing a log gives a smaller log, and fetches nothing."""

    fetch: Callable[[np.ndarray], Batch]  # returns the rows at the given positions as one padded batch
    layout: Layout  # the names, dtypes and shapes of the tensors of a batch
    positions: np.ndarray  # [N]: the position to give `fetch` for each row
    sizes: np.ndarray  # [N]: the size of each row, as `values_in` counts it
    hashes: np.ndarray  # [N]: equal for duplicate rows, and the same in every process
    device: torch.device = CPU

    in_memory = False  # whether the inputs are one tensor, on which any tensor operation works

    @classmethod
    def read(
        cls, fetch: Callable[[np.ndarray], Batch], count: int, alone: Callable[[int], Batch] | None = None
    ) -> "Log":
        """Make a log by reading each of `count` rows once, on its own and therefore without padding.

        Args:
            fetch: Returns the rows at the given positions as one batch.
            count: The number of rows, at least 1.
            alone: If given, it reads the single rows in place of `fetch`, once each and in order.
        """
        sizes = np.zeros(count, np.int64)
        hashes = np.zeros(count, np.int64)
        layout = None
        for row in range(count):
            batch = alone(row) if alone else fetch(np.array([row]))
            row_layout = Layout.of(batch, 1)
            layout = layout.joined(row_layout) if layout else row_layout
            if not all(x.isfinite().all() for x in tensors_of(batch).values() if x.is_floating_point()):
                raise InputError(f"Row {row} has a NaN or infinite input. Fill it in, or leave the row out.")
            sizes[row] = values_in(batch)
            hashes[row] = hash_of(batch)
        assert layout is not None
        # Rows that cannot be padded into one batch should fail here, and not in the middle of a run.
        padded_pair = fetch(np.array([sizes.argmin(), sizes.argmax()]))
        return cls(fetch, layout.joined(Layout.of(padded_pair, 2)), np.arange(count), sizes, hashes)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: Any) -> "Log":
        rows = rows.cpu().numpy() if isinstance(rows, Tensor) else rows
        return replace(self, positions=self.positions[rows], sizes=self.sizes[rows], hashes=self.hashes[rows])

    @property
    def shape(self) -> torch.Size:
        """The shape of all rows as one tensor, or `[N, mean size of a row]` if the layout is not plain."""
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
        """Return a log whose batches are moved to `device` as they are fetched."""
        return replace(self, device=torch.device(device))

    def split(self, size: int) -> Iterator[Batch]:
        """Yield batches of `size` rows in order, as `Tensor.split` does."""
        return (self[start : start + size].collate() for start in range(0, len(self), size))

    def collate(self) -> Batch:
        """Return all the rows as one batch."""
        return mapped(self.fetch(self.positions), lambda tensor: tensor.to(self.device))

    def apply(self, function: Callable[[Batch], Tensor]) -> Tensor:
        """Return the `[N, ...]` results of `function` on all rows, in as few calls as memory allows."""
        return map_batches(function, self)

    def content(self) -> np.ndarray:
        """Return an `[N, ...]` array that identifies the rows, for a checksum or to compare rows."""
        return self.hashes

    def prefetched(self, max_values: int) -> "Inputs":
        """Return the same rows, fetched only once if they have one shape and at most `max_values` values."""
        if self.layout.is_ragged or self.shape.numel() > max_values:
            return self
        batch = self.collate()
        return replace(
            self, fetch=lambda rows: take(batch, torch.tensor(rows)), positions=np.arange(len(self))
        )

    def in_float32(self) -> "Inputs":
        """Return the same rows with every floating-point tensor converted to float32."""

        def fetch(rows: np.ndarray) -> Batch:
            return mapped(self.fetch(rows), lambda x: x.float() if x.is_floating_point() else x)

        fields = (
            field._replace(dtype="float32") if field.is_float else field for field in self.layout.fields
        )
        return replace(self, fetch=fetch, layout=self.layout._replace(fields=tuple(fields)))


@dataclass(frozen=True, eq=False)
class TensorLog:
    """A float32 tensor of rows, with the members of `Log` that a tensor lacks. `Log` documents them."""

    x: Tensor

    in_memory = True

    @property
    def layout(self) -> Layout:
        return Layout.of(self.x)

    @property
    def sizes(self) -> np.ndarray:
        return np.broadcast_to(values_in(self.x), len(self.x))

    @property
    def hashes(self) -> np.ndarray:
        rows = (row for _, batch in batches_of(self.x) for row in _canonical(batch))
        return np.array([_hash([row]) for row in rows], np.int64)

    def collate(self) -> Batch:
        return self.x

    def apply(self, function: Callable[[Batch], Tensor]) -> Tensor:
        return function(self.x)

    def content(self) -> np.ndarray:
        return self.x.detach().cpu().float().numpy()

    def prefetched(self, max_values: int) -> "Inputs":
        return self.x

    def in_float32(self) -> "Inputs":
        return self.x


Inputs = Tensor | Log


def as_log(x: Inputs) -> Log | TensorLog:
    """Return `x` with the interface of a `Log`. This is the only place that tells the two kinds apart."""
    return TensorLog(x) if isinstance(x, Tensor) else x


def collated(x: Inputs) -> Batch:
    """Return all the rows of `x` as one batch. Use `batches_of` if they may not fit in memory."""
    return as_log(x).collate()


def hashes_of(x: Inputs) -> np.ndarray:
    """Return `[N]` hashes of the rows, which are equal for duplicates and the same in every process."""
    return as_log(x).hashes


def layout_of(x: Inputs) -> Layout | None:
    """Return the layout that a saved model must record, or None for float32 rows of one shape."""
    layout = as_log(x).layout
    return None if layout.is_plain else layout


def typical(x: Inputs) -> Batch:
    """Return a batch of one row: the first whose size is nearest to the mean."""
    sizes = as_log(x).sizes
    row = int(np.abs(sizes - sizes.mean()).argmin())
    return collated(x[row : row + 1])


def shortest_and_longest(x: Inputs) -> list[int]:
    """Return the positions of the smallest row and of the largest. Both are 0 if all rows have one size."""
    sizes = as_log(x).sizes
    return [int(sizes.argmin()), int(sizes.argmax())]


def batch_size_for(x: Inputs) -> int:
    """Return how many rows to give a conventional network at once, so that large images fit in memory."""
    return _rows_per_batch(x.shape[1:].numel())


def _rows_per_batch(row_values: int) -> int:
    return min(max(BATCH_VALUES // row_values, 1), BATCH_ROWS)


def spans_of(x: Inputs) -> list[Span]:
    """Divide the rows into batches that fit in memory, and return the rows of each batch.

    Rows of one shape stay in order. Otherwise rows of similar length go together, which saves padding.
    """
    log = as_log(x)
    if not log.layout.is_ragged:
        size = batch_size_for(x)
        return [slice(start, start + size) for start in range(0, max(len(x), 1), size)]
    longest_first = np.argsort(-log.sizes, kind="stable")
    spans = []
    while len(longest_first):
        size = _rows_per_batch(log.sizes[longest_first[0]])
        spans.append(longest_first[:size])
        longest_first = longest_first[size:]
    return spans


def batches_of(x: Inputs) -> Iterator[tuple[Span, Batch]]:
    """Yield each of `spans_of(x)` with its batch."""
    return ((span, collated(x[span])) for span in spans_of(x))


def map_batches(function: Callable[[Batch], Tensor], x: Inputs) -> Tensor:
    """Call `function` on each batch of `x`, and return its `[N, ...]` results in the order of the rows."""
    # One tensor holds all results. Kept apart, each small result would pin the megabytes freed around it.
    results = None
    for span, batch in batches_of(x):
        part = function(batch)
        if results is None:
            results = part.new_empty(len(x), *part.shape[1:])
        if part.shape[1:] != results.shape[1:]:  # the scores of a tagger are as long as the batch
            width = max(part.shape[1], results.shape[1])
            part = in_width(part, width)
            results = results if results.shape[1] == width else in_width(results, width)
        results[span] = part
    assert results is not None
    return results


def joined(parts: list[Tensor], blank: float = 0) -> Tensor:
    """Join the results of several batches. If their second axes differ, the shorter ones are padded."""
    if len({part.shape[1:] for part in parts}) == 1:
        return torch.cat(parts)
    width = max(part.shape[1] for part in parts)
    return torch.cat([in_width(part, width, blank) for part in parts])


def in_width(values: Tensor, width: int, blank: float = 0) -> Tensor:
    """Cut or pad the second axis of `values`, on the right, to this width."""
    return F.pad(values, (*[0, 0] * (values.ndim - 2), 0, width - values.shape[1]), value=blank)


def in_order(parts: list[Tensor], spans: list[Span], blank: float = 0) -> Tensor:
    """Join the results that were computed for each of the `spans`, in the order of the rows."""
    results = joined(parts, blank)
    return results if isinstance(spans[0], slice) else results[np.concatenate(spans).argsort()]


def short_rows(x: Inputs) -> np.ndarray:
    """Return `[N]` booleans, False for rows so long that padding the others to them would waste memory."""
    sizes = as_log(x).sizes
    ascending = np.sort(sizes)
    padded = ascending * np.arange(1, len(sizes) + 1)
    affordable = padded <= np.maximum(PADDING_FACTOR * ascending.cumsum(), PADDED_VALUES)
    return sizes <= ascending[affordable].max(initial=0)


def without_long_rows(x: Inputs) -> Inputs:
    """Leave out of a sample the few rows that are far longer than the others, so that it can be collated."""
    is_short = short_rows(x)
    return x if is_short.all() else x[is_short]


def spread_sample(x: Inputs, count: int) -> Inputs:
    """Return up to `count` evenly spaced rows, without any that are too long to share a batch."""
    return without_long_rows(x[:: -(-len(x) // count)])


def in_pieces(x: Inputs) -> list[Batch]:
    """Return all the rows as one batch, followed by separate batches for any that are far longer."""
    is_short = short_rows(x)
    if is_short.all():
        return [collated(x)]
    return [collated(x[is_short]), *(batch for _, batch in batches_of(x[~is_short]))]


def values_in(batch: Batch) -> int:
    """Return the size of one row of `batch`, a measure of the memory and time that a model spends on it."""
    return max(
        x.shape[1:].numel() * (TOKEN_VALUES if x.dtype in (torch.int64, torch.int32) else 1)
        for x in tensors_of(batch).values()
    )


def hash_of(batch: Batch) -> int:
    """Return a 64-bit hash of the values of `batch`. Run folders store it, so it must not change."""
    return _hash(map(_canonical, tensors_of(batch).values()))


def _canonical(x: Tensor) -> np.ndarray:
    """Return an array in which equal values have equal bytes. Adding zero turns -0.0 into 0.0."""
    return np.ascontiguousarray((x.float() + 0.0 if x.is_floating_point() else x).numpy(force=True))


def _hash(arrays: Iterable[np.ndarray]) -> int:
    digest = blake2b(digest_size=8)
    for array in arrays:
        digest.update(array.data)
    return int.from_bytes(digest.digest(), signed=True)

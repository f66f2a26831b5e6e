"""Keeping a dataset's items so that each comes back as it was first read, in bounded memory."""

import io
import pickle
import random
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from neuroevo.core.errors import InputError
from neuroevo.core.failures import tolerating_errors

REREAD_ROWS = 32  # the rows that are read twice, to see whether the dataset repeats them


class Store:
    """A list of items, each of which comes back exactly as it was added.

    Items are kept in memory until `free_bytes` are used up. Later items are read from the dataset again, if
    that repeats them exactly. Otherwise they go to a temporary file, which has no name and so cannot outlast
    the process.
    """

    def __init__(self, free_bytes: float) -> None:
        self.free_bytes = free_bytes
        self._repeats: bool | None = None  # None until it has been tested
        self._items: list[bytes | Callable[[], Any]] = []  # a pickle, or a function that gets the item
        self._checksums: list[int] = []

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, row: int) -> Any:
        # Only bytes that this process pickled are ever unpickled.
        return pickle.loads(item) if isinstance(item := self._items[row], bytes) else item()

    def add(self, item: Any, reread: Callable[[int], Any] | None = None) -> None:
        """Append `item`. If given, `reread` returns the item of any row again from its dataset."""
        content = _pickled(item)
        self._checksums.append(zlib.crc32(content or b""))
        if content is None:
            self._items.append(lambda: item)
        elif len(content) <= self.free_bytes:
            self.free_bytes -= len(content)
            self._items.append(content)
        elif reread and self._is_repeatable(reread):
            self._items.append(partial(self._read_again, reread, len(self)))
        else:
            self._items.append(partial(self._read_back, self._written(content), len(content)))

    def _is_repeatable(self, reread: Callable[[int], Any]) -> bool:
        """Return whether reading rows again gives the same items, and draws no random number.

        A random transform that seldom acts may pass the comparison, but it has to draw a number.
        """
        if self._repeats is None:
            before = _pickled(_random_state())
            rows = np.linspace(0, len(self), REREAD_ROWS).astype(int)
            same = all(self._is_as_first_read(row, reread(row)) for row in rows.tolist())
            self._repeats = same and _pickled(_random_state()) == before
        return self._repeats

    def _is_as_first_read(self, row: int, item: Any) -> bool:
        return zlib.crc32(_pickled(item) or b"") == self._checksums[row]

    def _read_again(self, reread: Callable[[int], Any], row: int) -> Any:
        if not self._is_as_first_read(row, item := reread(row)):
            raise InputError(
                f"Row {row} has changed since it was first read. Leave the data alone during a run, or raise "
                "task.max_gigabytes so that it is all kept."
            )
        return item

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _written(self, content: bytes) -> int:
        """Append `content` to the temporary file, and return the offset at which it starts."""
        try:
            start = self._file.seek(0, io.SEEK_END)
            self._file.write(content)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"Cannot keep the rows past task.max_gigabytes in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with room for them, or give fewer rows."
            ) from None
        return start

    def _read_back(self, start: int, size: int) -> Any:
        self._file.seek(start)
        return pickle.loads(self._file.read(size))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle only a tensor's values. PyTorch would write its whole storage, and its address."""
        if type(value) is not Tensor:
            return NotImplemented
        flat = value.detach().cpu().contiguous().reshape(-1)
        return _tensor, (flat.view(torch.uint8).numpy().tobytes(), value.dtype, tuple(value.shape))


def _tensor(content: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if not content:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(content), dtype=dtype).view(shape)


def _pickled(item: Any) -> bytes | None:
    """Return the bytes of `item`, or None if it cannot be pickled."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    pickler.fast = True  # with no memo, equal items give equal bytes
    with tolerating_errors():  # the user's objects may raise anything
        pickler.dump(item)
        return buffer.getvalue()
    return None


def _random_state() -> tuple[Any, ...]:
    return torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()  # noqa: NPY002


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of PyTorch, NumPy and Python inside the block, and restore them after it.

    Random transforms in a dataset then give the same rows in every run.
    """
    _, numpy_state, python_state = _random_state()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)  # noqa: NPY002
            random.setstate(python_state)

"""Converting observations to the inputs of a net, and its outputs to actions. A saved policy needs no
Gymnasium.

A batch has the layout of a vector environment: an array with a leading axis, or a tuple or a dict of batches.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from neuroevo.core.errors import InputError

MAX_VALUES = 4096  # the most inputs, and the most outputs
MAX_MODULE_INPUTS = 200_000  # a user's module may read images of this many values
SUPPORTED = "Box, Discrete, MultiDiscrete, MultiBinary, and a Tuple or Dict of those"


class Codec(ABC):
    """Converts between the values of one Gymnasium space and vectors of `size` numbers."""

    size: int

    @abstractmethod
    def encode(self, batch: Any) -> np.ndarray:
        """Convert a batch of N values to `[N, size]` numbers."""

    @abstractmethod
    def decode(self, outputs: np.ndarray) -> Any:
        """Convert `[N, size]` outputs of a net to a batch of values that lie within the space."""

    @abstractmethod
    def stack(self, items: Sequence[Any]) -> Any:
        """Combine single values into a batch."""

    @abstractmethod
    def unstack(self, batch: Any) -> Sequence[Any]:
        """Split a batch into values that a single environment accepts."""

    @abstractmethod
    def names(self, stem: str) -> list[str]:
        """Return a name for each of the `size` numbers, built from `stem`."""

    @property
    @abstractmethod
    def continuous(self) -> np.ndarray:
        """A `[size]` mask that is false for the numbers that only mark a category."""


class BoxCodec(Codec):
    """An array of numbers. An output is squashed between two finite bounds by tanh, or clipped at a single
    bound.
    """

    def __init__(self, shape: Sequence[int], dtype: str, low: Sequence[str], high: Sequence[str]) -> None:
        self._shape = tuple(shape)
        self._dtype = np.dtype(dtype)
        self.size = math.prod(shape)
        self._low = np.array(low, float)
        self._high = np.array(high, float)
        # Environments often use the largest float to mean that there is no bound.
        self._bounded = np.maximum(-self._low, self._high) < 1e30
        low_end, high_end = (np.where(self._bounded, end, 0) / 2 for end in (self._low, self._high))
        # Whole numbers get equal shares of the range.
        self.middle = low_end + high_end
        self.reach = high_end - low_end + 0.5 * (self._dtype.kind != "f")
        self.only_squashes = self._dtype.kind == "f" and bool(self._bounded.all())

    def encode(self, batch: np.ndarray) -> np.ndarray:
        if batch.shape[1:] != self._shape:
            raise ValueError(f"its shape is {batch.shape[1:]}, and not {self._shape}")
        return batch.reshape(len(batch), self.size)

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        outputs = np.where(np.isfinite(outputs), outputs, 0)
        values = np.where(self._bounded, self.middle + self.reach * np.tanh(outputs), outputs)
        values = values if self._dtype.kind == "f" else values.round()
        values = np.minimum(np.maximum(values, self._low), self._high)
        return values.astype(self._dtype).reshape(len(outputs), *self._shape)

    def stack(self, items: Sequence[Any]) -> np.ndarray:
        return _stacked(items, self._shape, np.float32)

    def unstack(self, batch: np.ndarray) -> Sequence[Any]:
        return [batch[index, ...] for index in range(len(batch))]

    def names(self, stem: str) -> list[str]:
        return [stem + str(list(index)) * bool(index) for index in np.ndindex(self._shape)]

    @property
    def continuous(self) -> np.ndarray:
        return np.ones(self.size, bool)


class DiscreteCodec(Codec):
    """Categories. They are encoded as one-hot inputs, and decoded by taking the largest output."""

    def __init__(self, shape: Sequence[int], dtype: str, start: Sequence[int], count: Sequence[int]) -> None:
        self._shape = tuple(shape)
        self._dtype = np.dtype(dtype)
        self.size = sum(count)
        self._start = np.array(start)
        self._count = np.array(count)
        self._first = np.cumsum(count) - self._count
        columns = map(slice, self._first.tolist(), np.cumsum(count).tolist())
        self._choices = list(zip(columns, start, strict=True))  # plain numbers are faster to loop over

    def encode(self, batch: np.ndarray) -> np.ndarray:
        if batch.shape[1:] != self._shape:
            raise ValueError(f"its shape is {batch.shape[1:]}, and not {self._shape}")
        given = batch.reshape(len(batch), -1) - self._start
        chosen = given.astype(np.intp, copy=False)
        if ((chosen != given) | (chosen < 0) | (chosen >= self._count)).any():
            raise ValueError("it is none of the space's categories")
        inputs = np.zeros((len(batch), self.size), np.float32)
        inputs[np.arange(len(batch))[:, None], self._first + chosen] = 1
        return inputs

    def decode(self, outputs: np.ndarray) -> np.ndarray:
        chosen = np.empty((len(outputs), len(self._count)), self._dtype)
        for index, (columns, start) in enumerate(self._choices):
            chosen[:, index] = outputs[:, columns].argmax(1) + start
        return chosen.reshape(len(outputs), *self._shape)

    def stack(self, items: Sequence[Any]) -> np.ndarray:
        return _stacked(items, self._shape, None)

    def unstack(self, batch: np.ndarray) -> Sequence[Any]:
        return list(batch) if self._shape else batch.tolist()

    def names(self, stem: str) -> list[str]:
        places = zip(np.ndindex(self._shape), self._start, self._count, strict=True)
        return [
            f"{stem}{str(list(index)) * bool(index)} = {value}"
            for index, start, count in places
            for value in range(start, start + count)
        ]

    @property
    def continuous(self) -> np.ndarray:
        return np.zeros(self.size, bool)


def _stacked(items: Sequence[Any], shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Stack items to `[N, *shape]`. An item may have more or fewer axes of length 1, such as a scalar for
    (1,).
    """
    with suppress(ValueError):  # the items differ in shape
        if (batch := np.array(items, dtype)).shape[1:] == shape:
            return batch
    arrays = [np.asarray(item, dtype) for item in items]
    for array in arrays:
        if array.squeeze().shape != tuple(length for length in shape if length != 1):
            raise ValueError(f"its shape is {array.shape}, and not {shape}")
    return np.array([array.reshape(shape) for array in arrays])


class NestedCodec(Codec):
    """A dict of spaces with these `keys`, or a tuple of spaces if `keys` is None."""

    def __init__(self, keys: Sequence[Any] | None, parts: Sequence[dict[str, Any]]) -> None:
        self._is_dict = keys is not None
        self._parts = dict(zip(keys or range(len(parts)), map(codec_of, parts), strict=True))
        self._ends = np.cumsum([part.size for part in self._parts.values()])
        self.size = int(self._ends[-1])

    def _joined(self, values: Sequence[Any]) -> Any:
        return dict(zip(self._parts, values, strict=True)) if self._is_dict else tuple(values)

    def encode(self, batch: Any) -> np.ndarray:
        return np.concatenate([part.encode(batch[key]) for key, part in self._parts.items()], axis=1)

    def decode(self, outputs: np.ndarray) -> Any:
        shares = zip(self._parts.values(), np.split(outputs, self._ends[:-1], axis=1), strict=True)
        return self._joined([part.decode(share) for part, share in shares])

    def stack(self, items: Sequence[Any]) -> Any:
        if len(items[0]) != len(self._parts):
            raise ValueError(f"it has {len(items[0])} parts, and not {len(self._parts)}")
        return self._joined([part.stack([item[key] for item in items]) for key, part in self._parts.items()])

    def unstack(self, batch: Any) -> Sequence[Any]:
        columns = (part.unstack(batch[key]) for key, part in self._parts.items())
        return list(map(self._joined, zip(*columns, strict=True)))

    def names(self, stem: str) -> list[str]:
        return [
            name
            for key, part in self._parts.items()
            for name in part.names(str(key) if self._is_dict else f"{stem}[{key}]")
        ]

    @property
    def continuous(self) -> np.ndarray:
        return np.concatenate([part.continuous for part in self._parts.values()])


CODECS: dict[str, Any] = {"box": BoxCodec, "discrete": DiscreteCodec, "nested": NestedCodec}


def codec_of(described: dict[str, Any]) -> Codec:
    """Build the codec for a result of `describe`."""
    return CODECS[described["kind"]](**{key: value for key, value in described.items() if key != "kind"})


def describe(space: Any, role: str, limit: int = MAX_VALUES) -> dict[str, Any]:
    """Describe a Gymnasium space as JSON values, for `codec_of`, if it needs at most `limit` numbers.

    `role` names the space in error messages.
    """
    from gymnasium import spaces

    def described(part: Any) -> dict[str, Any]:
        if isinstance(part, spaces.Tuple | spaces.Dict) and len(part):
            keys = list(part.spaces) if isinstance(part, spaces.Dict) else None
            parts = part.spaces.values() if isinstance(part, spaces.Dict) else part.spaces
            return {"kind": "nested", "keys": keys, "parts": list(map(described, parts))}
        if not isinstance(part, spaces.Box | spaces.MultiBinary | spaces.Discrete | spaces.MultiDiscrete):
            verb = "is" if part is space else "holds"
            raise InputError(
                f"{role} {verb} a {type(part).__name__} space, which is not supported. Register the "
                f"environment with a wrapper that gives one of these: {SUPPORTED}."
            )
        _check_size(spaces.flatdim(part), part, role, limit)
        array = {"shape": list(map(int, part.shape or ())), "dtype": str(part.dtype)}
        if isinstance(part, spaces.Discrete | spaces.MultiDiscrete):
            count = part.n if isinstance(part, spaces.Discrete) else part.nvec
            ranges = {"start": np.ravel(part.start).tolist(), "count": np.ravel(count).tolist()}
            return {"kind": "discrete", **array, **ranges}
        ends = (part.low, part.high) if isinstance(part, spaces.Box) else (0, 1)
        # The bounds are stored as text, because JSON has no infinity.
        low, high = ([str(float(value)) for value in np.broadcast_to(end, part.shape).flat] for end in ends)
        return {"kind": "box", **array, "low": low, "high": high}

    whole = described(space)
    _check_size(codec_of(whole).size, space, role, limit)
    return whole


def _check_size(size: int, space: Any, role: str, limit: int) -> None:
    if not 0 < size <= limit:
        shape = f" of shape {space.shape}" * bool(space.shape)
        module = ", or read images with task.module" * (
            limit < size <= MAX_MODULE_INPUTS and "observation" in role
        )
        raise InputError(
            f"{role}, a {type(space).__name__}{shape}, needs {size:,} numbers, and a net may have 1 to "
            f"{limit:,}. Register the environment with a wrapper that reduces it to a few features{module}."
        )

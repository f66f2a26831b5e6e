"""The form of a batch that is not one float32 tensor of a fixed shape."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from neuroevo.core.batches import Batch, mapped, tensors_of
from neuroevo.core.errors import InputError


class Field(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int | None, ...]  # of one row; None where rows differ in length, and so are padded

    @property
    def is_float(self) -> bool:
        return getattr(torch, self.dtype).is_floating_point

    def fits(self, tensor: Tensor) -> bool:
        sizes = tensor.shape
        if len(sizes) != len(self.shape) + 1 or tensor.is_floating_point() != self.is_float:
            return False
        for axis, own in enumerate(self.shape, 1):  # noqa: SIM110  # a loop is faster than all(), on each call
            if not sizes[axis] == (own or sizes[axis]) > 0:
                return False
        return True

    @property
    def dimensions(self) -> str:
        return f"[{', '.join(['N', *(str(size or 'length') for size in self.shape)])}]"

    def __str__(self) -> str:
        return f"{self.dtype} {self.dimensions}"


class Layout(NamedTuple):
    container: str  # tensor, dict or tuple
    fields: tuple[Field, ...]

    @classmethod
    def of(cls, batch: Batch, rows: int | None = None) -> "Layout":
        """An InputError says why `batch` is not one, or not one of so many `rows`."""
        container = _container(batch)
        if not container or not (tensors := tensors_of(batch)):
            raise InputError(f"A batch must be a tensor, or a dict or tuple of them, not {batch!r:.40}.")
        for name, tensor in tensors.items():
            if not isinstance(tensor, Tensor) or not isinstance(name, str):
                raise InputError(f"A batch holds only tensors, but {name!r} is a {type(tensor).__name__}.")
            if not tensor.ndim or tensor.shape[0] != (rows := tensor.shape[0] if rows is None else rows):
                raise InputError(
                    f"Each tensor of a batch must have the rows on its first axis, but in a batch of {rows} "
                    f"{name!r} has the shape {list(tensor.shape)}. Pad sequences with batch_first=True."
                )
        named = ((name, str(one.dtype).removeprefix("torch."), one) for name, one in tensors.items())
        return cls(container, tuple(Field(name, dtype, tuple(one.shape[1:])) for name, dtype, one in named))

    def joined(self, other: "Layout") -> "Layout":
        """The layout that batches of both fit."""
        if self == other:
            return self
        if self._outline() != other._outline():
            raise InputError(f"The inputs differ in kind: some are {self}, and others {other}.")
        fields = (
            own._replace(
                shape=tuple(a if a == b else None for a, b in zip(own.shape, its.shape, strict=True))
            )
            for own, its in zip(self.fields, other.fields, strict=True)
        )
        return self._replace(fields=tuple(fields))

    def _outline(self) -> list[Any]:
        return [self.container, *((field.name, field.dtype, len(field.shape)) for field in self.fields)]

    @property
    def is_ragged(self) -> bool:
        return any(None in field.shape for field in self.fields)

    @property
    def is_plain(self) -> bool:
        """Whether a shape says all of it."""
        return self.container == "tensor" and self.fields[0].dtype == "float32" and not self.is_ragged

    def check(self, batch: Batch) -> None:
        tensors = tensors_of(batch) if _container(batch) == self.container else {}
        found = [tensors.get(field.name) for field in self.fields]
        fit = (isinstance(one, Tensor) and own.fits(one) for own, one in zip(self.fields, found, strict=True))
        if len(tensors) != len(found) or not all(fit) or len(set(map(len, tensors.values()))) > 1:
            given = Layout.of(batch) if _container(batch) else type(batch).__name__
            raise InputError(f"Expected {self}, not {given}.")

    def packed(self, tensors: Mapping[str, Tensor]) -> Batch:
        """A batch from its tensors by name."""
        ordered = {field.name: tensors[field.name] for field in self.fields}
        if self.container == "dict":
            return ordered
        return tuple(ordered.values()) if self.container == "tuple" else ordered[self.fields[0].name]

    def to_json(self) -> dict[str, Any]:
        return {"container": self.container, "fields": [field._asdict() for field in self.fields]}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Layout":
        fields = (Field(one["name"], one["dtype"], tuple(one["shape"])) for one in data["fields"])
        return cls(data["container"], tuple(fields))

    def __str__(self) -> str:
        if self.container == "tensor":
            return f"a tensor of {self.fields[0]}"
        named = self.container == "dict"
        return f"a {self.container} of {', '.join(f'{one.name}: ' * named + str(one) for one in self.fields)}"


def with_tensors(batch: Batch, tensors: Mapping[str, Tensor]) -> Batch:
    """Return a batch in the container of `batch`, which holds these tensors of the same names instead."""
    replacements = (tensors[name] for name in tensors_of(batch))
    return mapped(batch, lambda _: next(replacements))


def _container(batch: Any) -> str | None:
    kinds: dict[str, Any] = {"tensor": Tensor, "dict": Mapping, "tuple": tuple | list}
    return next((name for name, kind in kinds.items() if isinstance(batch, kind)), None)

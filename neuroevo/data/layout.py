"""The layout of a batch: its container, and the name, dtype and shape of each tensor in it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from neuroevo.core.batches import Array, Batch, is_tensor, mapped, tensors_of
from neuroevo.core.errors import InputError


class Field(NamedTuple):
    """One tensor of a batch."""

    name: str
    dtype: str  # such as "float32"
    shape: tuple[int | None, ...]  # of one row; None marks a ragged axis, on which rows differ and are padded

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def ragged_axes(self) -> list[int]:
        """The axes of the batch's tensor on which rows differ in length. Axis 0 counts the rows."""
        return [axis for axis, size in enumerate(self.shape, 1) if size is None]

    def fits(self, tensor: Array) -> bool:
        """Return whether `tensor` has this shape, and holds floats exactly if this field does."""
        sizes = tensor.shape
        if len(sizes) != len(self.shape) + 1 or tensor.is_floating_point() != self.is_float:
            return False
        for axis, size in enumerate(self.shape, 1):  # noqa: SIM110  # all() would slow every prediction
            if not sizes[axis] == (size or sizes[axis]) > 0:
                return False
        return True

    @property
    def dimensions(self) -> str:
        """The shape as messages show it, such as "[N, length, 3]"."""
        return f"[{', '.join(['N', *(str(size or 'length') for size in self.shape)])}]"

    def __str__(self) -> str:
        return f"{self.dtype} {self.dimensions}"


def holds_tokens(field: Field) -> bool:
    """Return whether the field is a vector of integers for each row, which is read as token ids."""
    return field.dtype in ("int64", "int32") and len(field.shape) == 1


class Layout(NamedTuple):
    """What all batches of a task have in common. A saved cascade checks its inputs against it."""

    container: str  # "tensor", "dict" or "tuple"
    fields: tuple[Field, ...]

    @classmethod
    def of(cls, batch: Batch, rows: int | None = None) -> "Layout":
        """Return the layout of `batch`. Raise InputError if it is no batch, or has not that many `rows`."""
        container = _container(batch)
        if not container or not (tensors := tensors_of(batch)):
            raise InputError(f"A batch must be a tensor, or a dict or tuple of them, not {batch!r:.40}.")
        fields = []
        for name, tensor in tensors.items():
            if not is_tensor(tensor) or not isinstance(name, str):
                raise InputError(f"A batch holds only tensors, but {name!r} is a {type(tensor).__name__}.")
            if rows is None and tensor.ndim:
                rows = tensor.shape[0]
            if not tensor.ndim or tensor.shape[0] != rows:
                raise InputError(
                    f"Each tensor of a batch must have the rows on its first axis, but in a batch of {rows} "
                    f"{name!r} has the shape {list(tensor.shape)}. Pad sequences with batch_first=True."
                )
            fields.append(Field(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape[1:])))
        return cls(container, tuple(fields))

    def joined(self, other: "Layout") -> "Layout":
        """Return the layout that fits the batches of both. An axis on which they differ becomes ragged."""
        if self == other:
            return self
        if self._without_sizes() != other._without_sizes():
            raise InputError(f"The inputs differ in kind: some are {self}, and others {other}.")
        fields = []
        for field, other_field in zip(self.fields, other.fields, strict=True):
            sizes = zip(field.shape, other_field.shape, strict=True)
            fields.append(field._replace(shape=tuple(a if a == b else None for a, b in sizes)))
        return self._replace(fields=tuple(fields))

    def _without_sizes(self) -> list[Any]:
        return [self.container, *((field.name, field.dtype, len(field.shape)) for field in self.fields)]

    @property
    def is_ragged(self) -> bool:
        """Whether rows differ in length, so that batches are padded."""
        return any(None in field.shape for field in self.fields)

    @property
    def is_plain(self) -> bool:
        """Whether a batch is a single float32 tensor whose rows all have one shape."""
        return self.container == "tensor" and self.fields[0].dtype == "float32" and not self.is_ragged

    def check(self, batch: Batch) -> None:
        """Raise InputError unless `batch` has this layout."""
        tensors = tensors_of(batch) if _container(batch) == self.container else {}
        fits = (is_tensor(x := tensors.get(field.name)) and field.fits(x) for field in self.fields)
        if len(tensors) != len(self.fields) or not all(fits) or len(set(map(len, tensors.values()))) > 1:
            given = Layout.of(batch) if _container(batch) else type(batch).__name__
            raise InputError(f"Expected {self}, not {given}.")

    def packed(self, tensors: Mapping[str, Array]) -> Batch:
        """Put named tensors into this layout's container, and return that batch."""
        ordered = {field.name: tensors[field.name] for field in self.fields}
        if self.container == "dict":
            return ordered
        return tuple(ordered.values()) if self.container == "tuple" else ordered[self.fields[0].name]

    def to_json(self) -> dict[str, Any]:
        return {"container": self.container, "fields": [field._asdict() for field in self.fields]}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Layout":
        """Rebuild the layout that `to_json` described."""
        fields = (Field(field["name"], field["dtype"], tuple(field["shape"])) for field in data["fields"])
        return cls(data["container"], tuple(fields))

    def __str__(self) -> str:
        if self.container == "tensor":
            return f"a tensor of {self.fields[0]}"
        fields = (
            f"{field.name}: {field}" if self.container == "dict" else str(field) for field in self.fields
        )
        return f"a {self.container} of {', '.join(fields)}"


def with_tensors(batch: Batch, tensors: Mapping[str, Array]) -> Batch:
    """Return a batch in the container of `batch`, which holds these tensors of the same names instead."""
    replacements = (tensors[name] for name in tensors_of(batch))
    return mapped(batch, lambda _: next(replacements))


def _container(batch: Any) -> str | None:
    if is_tensor(batch):
        return "tensor"
    if isinstance(batch, Mapping):
        return "dict"
    return "tuple" if isinstance(batch, tuple | list) else None

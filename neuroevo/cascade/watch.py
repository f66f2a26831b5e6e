"""Noticing that a model has changed since the cascade was certified, for example by further training."""

import warnings
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from neuroevo.cascade.audit import BudgetWarning

ADDRESS = Tensor.data_ptr
VERSION = attrgetter("_version")  # PyTorch's count of the in-place writes to a tensor
SAMPLED_VALUES = 8  # so many values of each tensor are compared on every call


class Owner(Protocol):
    """The part of `Cascade` that the watch needs."""

    def certified_models(self) -> Sequence[nn.Module]: ...


class WeightWatch:
    """Stores a checksum of each weight of some models, and says whether the weights are still the same.

    Checksums are too slow for every call. So a call first compares a stamp, which takes about 0.1 µs for each
    tensor: the tensors' identities, addresses and write counters, and a few values of each. PyTorch does not
    count a write through `tensor.data`, which is noticed only if it changes one of those values.
    """

    def __init__(self, owner: Owner) -> None:
        models = owner.certified_models()
        self._certified = _checksums(models)
        self._stamp: Stamp | None = Stamp(models)
        self._changed = False

    def has_changed(self, owner: Owner) -> bool:
        """Compare the owner's models with the certified ones, and warn when they come to differ."""
        if self._stamp is None or not self._stamp.holds():
            current = owner.certified_models()
            warned = self._changed
            stamp = Stamp(current)
            self._changed = _checksums(current) != self._certified
            self._stamp = stamp
            if self._changed and not warned:
                warnings.warn(
                    "The fallback, or a model of yours in a stage, has changed since the cascade was "
                    "certified. The fallback now answers every row. Certify the stages again with "
                    "neuroevo.recalibrate.",
                    BudgetWarning,
                    stacklevel=4,
                )
        return self._changed

    def forget_stamp(self) -> None:
        """Make the next call compare the checksums. That is needed after a model was replaced."""
        self._stamp = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stamp": None}  # it holds addresses


class Stamp:
    """A quick check that some `models` have not changed since the stamp was created.

    `own_tables` are dicts of further tensors, of which only the identities and write counters are compared.
    """

    def __init__(self, models: Sequence[nn.Module], own_tables: Sequence[dict[str, Any]] = ()) -> None:
        modules = [module for model in models for module in model.modules()]
        tables = (
            vars(module).get(name) for module in modules for name in ("_modules", "_parameters", "_buffers")
        )
        self._tables = [table for table in (*tables, *own_tables) if isinstance(table, dict) and table]
        self._tables_then = [dict(table) for table in self._tables]
        self._tensors = [tensor for model in models for tensor in _weights(model)]
        own = [tensor for table in own_tables for tensor in table.values() if tensor is not None]
        self._counted = [tensor for tensor in (*self._tensors, *own) if not tensor.is_inference()]
        self._samples = [_sample(tensor) for tensor in self._tensors if tensor.is_cpu]
        self._places = [*map(ADDRESS, self._tensors), *map(VERSION, self._counted)]
        self._values = b"".join(self._samples)

    def holds(self) -> bool:
        """Return True if nothing has changed, and False if something may have."""
        try:
            return (
                self._tables == self._tables_then
                and [*map(ADDRESS, self._tensors), *map(VERSION, self._counted)] == self._places
                and b"".join(self._samples) == self._values  # safe to read while the addresses are the same
            )
        except RuntimeError:  # a table holds another tensor, and tensors cannot be compared as a whole
            return False


def _weights(model: nn.Module) -> Iterator[Tensor]:
    """Yield the parameters and saved buffers, or only the parameters if the model writes to its buffers."""
    if getattr(model, "has_side_effects", False):
        tensors: Any = model.parameters()
    else:
        tensors = model.state_dict(keep_vars=True).values()
    for tensor in tensors:
        is_plain = type(tensor) in (Tensor, nn.Parameter) and not is_lazy(tensor)
        if is_plain and tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized):
            yield tensor


def _sample(tensor: Tensor) -> memoryview:
    """Return a live view of a few values from the middle. An embedding's first row may never be trained."""
    tensor = tensor.detach()
    flat = tensor.as_strided((tensor.numel(),), (1,)) if _is_dense(tensor) else tensor.flatten()
    middle = flat[len(flat) // 2 :][:SAMPLED_VALUES]
    # Tensor.numpy would prevent the user from resizing the tensor.
    return np.from_dlpack(middle.contiguous().view(torch.uint8)).data


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


def _checksums(models: Sequence[nn.Module]) -> list[Any]:
    """Return the layers' types and checksums of the weights in float32, which no change of device affects."""
    checksums: list[Any] = [type(module).__name__ for model in models for module in model.modules()]
    for tensor in chain.from_iterable(map(_weights, models)):
        values = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
        checksums.append(zlib.crc32(np.from_dlpack(values.to("cpu", torch.float32).contiguous()).data))
    return checksums

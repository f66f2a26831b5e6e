"""A check, quick enough for every call, that nobody has touched some models."""

from collections.abc import Container, Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from neuroevo.runtimes.functions import ScoringFunction

ADDRESS = Tensor.data_ptr
VERSION = attrgetter("_version")  # PyTorch's count of the in-place writes to a tensor
SAMPLED_VALUES = 64  # so many values of each weight are compared on every call
TABLES = ("_modules", "_parameters", "_buffers")
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
STANDARD_ATTRIBUTES = frozenset(vars(nn.Module()))
LIBRARY_MODULES = ("torch.nn.", "torch.jit.", "neuroevo.")  # users do not set these modules' attributes

AttributeKey = tuple[int, str]  # the id of the dict that holds an attribute, and its name


class Stamp:
    """Records the state of some `models`, and takes about 0.1 µs for each tensor to compare it again.

    It compares the layers and their hooks, each weight's identity, address, write counter and a few of its
    values, and the other attributes of the user's own modules. PyTorch does not count a write through
    `tensor.data`, which is noticed only if it changes one of those values.

    Args:
        own_tables: Dicts of further tensors, of which only the identities and write counters are compared.
        ignored: Attributes that are left out.
    """

    def __init__(
        self,
        models: Sequence[nn.Module],
        own_tables: Sequence[dict[str, Any]] = (),
        ignored: Container[AttributeKey] = (),
    ) -> None:
        modules = _all_modules(models)
        hooks = _tables(modules, HOOK_TABLES)
        self._unused_hooks = [table for table in hooks if not table]
        self._tables = [table for table in (*_tables(modules, TABLES), *hooks, *own_tables) if table]
        self._tables_then = [dict(table) for table in self._tables]

        self._weights = [tensor for model in models for tensor in weights_of(model)]
        self._samples = [_sample(tensor) for tensor in self._weights if tensor.is_cpu]
        self._values = b"".join(self._samples)

        weight_ids = set(map(id, self._weights))
        attributes = [
            (home, name)
            for module in modules
            for home, name in _attributes(module)
            if id(home[name]) not in weight_ids and (id(home), name) not in ignored
        ]
        self._homes = [home for home, _ in attributes]
        self._names = [name for _, name in attributes]
        self._attributes = [home[name] for home, name in attributes]
        self._attribute_versions = list(map(_version_of, self._attributes))

        own = [tensor for table in own_tables for tensor in table.values()]
        tensors = (*self._weights, *own, *self._attributes)
        self._counted = [tensor for tensor in tensors if _version_of(tensor) is not None]
        self._places = [*map(ADDRESS, self._weights), *map(VERSION, self._counted)]

    def holds(self) -> bool:
        """Return True if nothing has changed, and False if something may have."""
        try:
            return (
                self._tables == self._tables_then
                and [*map(ADDRESS, self._weights), *map(VERSION, self._counted)] == self._places
                and b"".join(self._samples) == self._values  # safe to read while the addresses are the same
                and not any(self._unused_hooks)
                and (not self._homes or [*map(dict.get, self._homes, self._names)] == self._attributes)
            )
        except (RuntimeError, ValueError):  # an entry is another array, and arrays have no one truth value
            return False

    def changed_attributes(self) -> Iterator[AttributeKey]:
        """Yield the attributes that were replaced or written to."""
        for home, name, value, version in zip(
            self._homes, self._names, self._attributes, self._attribute_versions, strict=True
        ):
            if home.get(name) is not value or _version_of(value) != version:
                yield id(home), name


def _all_modules(models: Sequence[nn.Module]) -> list[nn.Module]:
    """Return the models' modules, including those in plain lists and dicts, which PyTorch does not see."""
    found: dict[int, nn.Module] = {}
    waiting: list[Any] = list(models)
    while waiting:
        module = waiting.pop()
        if isinstance(module, nn.Module) and id(module) not in found:
            found[id(module)] = module
            waiting += module.children()
            for value in (home[name] for home, name in _attributes(module)):
                if isinstance(value, list | tuple | dict):
                    waiting += value.values() if isinstance(value, dict) else value
    return list(found.values())


def _tables(modules: Sequence[nn.Module], names: Sequence[str]) -> list[dict[Any, Any]]:
    """Return the modules' dicts of these names. A scripted module has other objects in their place."""
    tables = (vars(module).get(name) for module in modules for name in names)
    return [table for table in tables if isinstance(table, dict)]


def _attributes(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the dict and the name of each of the module's tensors, and of what a user's class has added."""
    for table in _tables([module], ("_parameters", "_buffers")):
        yield from ((table, name) for name, tensor in table.items() if tensor is not None)
    for estimator in module.watched if isinstance(module, ScoringFunction) else ():
        yield from ((vars(estimator), name) for name in vars(estimator))
    if not type(module).__module__.startswith(LIBRARY_MODULES):
        yield from ((vars(module), name) for name in vars(module).keys() - STANDARD_ATTRIBUTES)


def _version_of(value: Any) -> int | None:
    """Return the write counter of a tensor that has one."""
    is_counted = isinstance(value, Tensor) and not is_lazy(value) and not value.is_inference()
    return value._version if is_counted else None


def weights_of(model: nn.Module) -> Iterator[Tensor]:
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
    """Return a live view of the values around the middle. An embedding's first row may never be trained."""
    tensor = tensor.detach()
    flat = tensor.as_strided((tensor.numel(),), (1,)) if _is_dense(tensor) else tensor.flatten()
    middle = flat[max(len(flat) - SAMPLED_VALUES, 0) // 2 :][:SAMPLED_VALUES]
    # Tensor.numpy would prevent the user from resizing the tensor.
    return np.from_dlpack(middle.contiguous().view(torch.uint8)).data


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)

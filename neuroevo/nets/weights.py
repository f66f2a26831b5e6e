"""The weights of a user's module as flat vectors. In a search, they take the place of graphs."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from neuroevo.core.errors import InputError
from neuroevo.nets.batch import member_index


@dataclass(frozen=True, eq=False)
class Weights:
    """The `[D]` float32 values of a module's evolved parameters, one parameter after another."""

    vector: np.ndarray

    def state_dict(self) -> dict[str, Any]:
        """Return the constructor's arguments."""
        return {"vector": self.vector}


@dataclass(frozen=True, eq=False)
class WeightBatch:
    """The `[P, D]` weights of P members. It has the methods of `GraphBatch` that searches use."""

    matrix: np.ndarray

    @classmethod
    def of(cls, members: Iterable[Weights]) -> Self:
        """Collect the weights of single members into a batch."""
        return cls(np.stack([member.vector for member in members]))

    def followed_by(self, other: Self) -> Self:
        """Return a batch of these members and then those of `other`."""
        return type(self)(np.concatenate([self.matrix, other.matrix]))

    def take(self, members: np.ndarray) -> Self:
        """Return a batch of the members at these positions. A position may repeat."""
        return type(self)(self.matrix[members])

    def __len__(self) -> int:
        return len(self.matrix)

    def __getitem__(self, member: int) -> Weights:
        return Weights(self.matrix[member_index(member)].copy())

    def __iter__(self) -> Iterator[Weights]:
        return (self[member] for member in range(len(self)))


class ModuleTemplate:
    """A private copy of a module, in eval mode, and the place of each of its parameters in a vector.

    Frozen parameters are left out of the vector, unless all are frozen. Buffers are never part of it. The
    parameters are sorted by name, so the order in which a class defines its layers does not matter.

    Attributes:
        shapes: The shape of each parameter in the vector, by name.
        device: Where the module runs. By default it is the device of its parameters.
    """

    def __init__(self, module: nn.Module, device: torch.device | str | None = None) -> None:
        if not isinstance(module, nn.Module):
            raise InputError(f"Expected a torch.nn.Module, such as nn.Linear(4, 2), not {module!r:.60}.")
        if isinstance(module, torch.jit.ScriptModule):
            raise InputError("A scripted module cannot run with other weights. Pass the plain module.")
        if any(map(is_lazy, module.parameters())):
            raise InputError("The module has lazy layers. Call it once, so that they get their shapes.")
        with torch.inference_mode(False):  # a module that is built in inference mode cannot be trained
            self.module = copy_of(module).eval().to(device)
        self.module.zero_grad()
        real = {
            name: value for name, value in sorted(self.module.named_parameters()) if value.is_floating_point()
        }
        self._evolved = {name: value for name, value in real.items() if value.requires_grad} or real
        self.shapes = {name: list(value.shape) for name, value in self._evolved.items()}
        self.sizes = [value.numel() for value in self._evolved.values()]
        if not sum(self.sizes):
            raise InputError("The module has no floating-point parameters, so there is nothing to evolve.")
        self.device = next(iter(self._evolved.values())).device

    def weights(self) -> Weights:
        """Return the module's own weights."""
        parts = [value.detach().float().cpu().flatten() for value in self._evolved.values()]
        return Weights(torch.cat(parts).numpy())

    def _fixed(self) -> dict[str, Tensor]:
        named = (*self.module.named_parameters(), *self.module.named_buffers())
        return {name: value.detach() for name, value in named if name not in self._evolved}

    def fixed_values(self) -> dict[str, np.ndarray]:
        """Return the bytes of each frozen parameter and buffer. NumPy lacks some of PyTorch's types."""
        return {name: _bytes_of(value) for name, value in self._fixed().items()}

    def load_fixed_values(self, values: dict[str, np.ndarray]) -> None:
        """Restore a result of `fixed_values`."""
        fixed = self._fixed()
        sizes = {name: value.numel() * value.element_size() for name, value in fixed.items()}
        if sizes != {name: len(data) for name, data in values.items()}:
            raise InputError("The module's buffers or frozen parameters differ from those that were saved.")
        for name, value in fixed.items():
            if value.numel():
                value.copy_(torch.tensor(values[name]).view(value.dtype).view(value.shape))

    def parameters_of(self, vectors: Tensor) -> dict[str, Tensor]:
        """Split `[..., D]` vectors into the module's parameters, which keep the leading axes."""
        parts = zip(self._evolved.items(), vectors.split(self.sizes, -1), strict=True)
        return {name: part.view((*part.shape[:-1], *like.shape)).to(like) for (name, like), part in parts}

    def with_weights(self, weights: Weights) -> nn.Module:
        """Return a copy of the module that has these weights."""
        with torch.inference_mode(False), torch.no_grad():
            module = copy_of(self.module)
            for name, value in self.parameters_of(torch.from_numpy(weights.vector)).items():
                module.get_parameter(name).copy_(value)
        return module


def copy_of(module: nn.Module) -> nn.Module:
    """Return a deep copy, even if the module holds computed tensors, as pruning and weight_norm leave it."""
    held = (value for layer in module.modules() for value in vars(layer).values())
    computed = {
        id(value): value.detach().clone() for value in held if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, computed)


def _bytes_of(value: Tensor) -> np.ndarray:
    return value.cpu().contiguous().view(-1).view(torch.uint8).numpy()

"""What a stage, or the fallback, must be."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from neuroevo.core.batches import Batch
from neuroevo.data.log import Inputs, collated, spans_of


class Model(Protocol):
    """Anything that gives `[N, outputs]` scores: a `Graph`, which runs beside others, or a `TorchModel`."""

    @property
    def kind(self) -> str:
        """Its entry in `kinds.KINDS`, by which it is saved and loaded."""

    @property
    def macs(self) -> int:
        """Per sample."""


class Saved(NamedTuple):
    data: dict[str, Any]  # for JSON
    tensors: dict[str, Tensor]


class Bare(NamedTuple):
    run: Callable[[Batch], object]
    mode: Callable[[], AbstractContextManager] = nullcontext  # in which to call it


class TorchModel(nn.Module):
    """A `Model` that is a module. The defaults suit one that is traced and timed as it stands."""

    kind: str
    macs: int
    seconds: Sequence[float] | None = None  # for each row and each call, where those were measured
    external = False  # a user's: it gets the task's raw input, and stays on its own device

    def weights(self) -> Iterable[Tensor]:
        return self.state_dict().values()

    def saved(self) -> Saved:
        return Saved({}, self.state_dict())

    def bare(self, x: Batch) -> Bare:
        """What to time on rows like `x`: the model without the work that only a cascade needs."""
        return Bare(self)

    def traceable(self, example: Batch) -> nn.Module:
        """What PyTorch's exporter should follow. A ValueError says why there is none."""
        return self


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name[len(prefix) + 1 :]: one for name, one in tensors.items() if name.startswith(f"{prefix}.")}


def is_external(model: object) -> bool:
    return getattr(model, "external", False)


@torch.no_grad()
def run_batched(module: Callable[[Batch], Tensor], x: Inputs) -> Tensor:
    # One tensor for all: kept apart, each batch's few scores would pin the megabytes freed around them.
    whole = None
    for span in spans_of(x):
        part = module(collated(x[span]))
        whole = part.new_empty(len(x), *part.shape[1:]) if whole is None else whole
        whole[span] = part
    assert whole is not None
    return whole

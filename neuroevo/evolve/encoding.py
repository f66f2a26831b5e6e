"""The interface between `Evolution` and the kind of net that it evolves."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import nn

from neuroevo.evolve.core import SearchCore

# One net as plain data, which is a `Graph` or `Weights`, and many of them: a `GraphBatch` or `WeightBatch`.
Member = Any
Members = Any

# A mutation's steps are between these powers of ten, times the usual steps. Small ones refine a net, and
# large ones find a new kind.
STEP_POWERS = (-1.7, 0.2)
LINE_STEP = 0.4  # the deviation of an offspring along the line to its mate, as a share of their distance


class Encoding(ABC):
    """Says how nets are stored, proposed, mutated and run.

    Attributes:
        member_type: The class of one member. Calling it with a member's `state_dict` rebuilds that member.
        settings: The JSON values that a saved search must match.
        population: The usual number of nets in an `ask`.
        start: The member that the search begins from, if there is one.
        device: Where the nets run.
    """

    member_type: Any
    settings: dict[str, Any]
    population: int
    start: Member | None
    device: torch.device

    @abstractmethod
    def core(self, seed: int) -> SearchCore:
        """Create the search that proposes members."""

    @abstractmethod
    def batched(self, members: Members, previous: Any) -> Any:
        """Return one module that runs all members. It may reuse parts of the `previous` one, if not None."""

    @abstractmethod
    def single(self, member: Member) -> nn.Module:
        """Return one member as a module of its own."""

    @abstractmethod
    def topology(self, member: Member) -> int:
        """Return a number that is equal for members whose weights have the same meaning."""

    @abstractmethod
    def offspring(self, parents: list[Member], mates: list[Member], rng: np.random.Generator) -> Members:
        """Return a mutated child of each parent. Each mate has the topology of its parent."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a saved search needs of this encoding, beside its `settings`."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Restore a result of `state_dict`, or raise an `InputError` if it does not fit."""

    def record(self, members: Members, best: Member) -> dict[str, Any]:
        """Return values that describe a generation, for its row of the history."""
        return {}


def mutated_vector(
    parent: np.ndarray, mate: np.ndarray, steps: np.ndarray | float, rng: np.random.Generator
) -> np.ndarray:
    """Add noise to a parent's weights, and move them along the line to its mate's.

    Good nets tend to lie along such lines (Vassiliades and Mouret, 2018).
    """
    noise = 10 ** rng.uniform(*STEP_POWERS) * steps * rng.standard_normal(len(parent), np.float32)
    along_line = rng.normal(0, LINE_STEP) * (rng.random() < 0.5)
    return parent + noise + along_line * (mate - parent)

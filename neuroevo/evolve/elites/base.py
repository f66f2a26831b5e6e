"""What a front and an archive share: they hold nets with their scores, and breed from them."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from torch import nn

from neuroevo.evolve.elites.view import Elites
from neuroevo.evolve.encoding import Encoding, Member, Members
from neuroevo.optim.state import Stateful


class Keeper(Stateful, ABC):
    """Keeps the elites of a search. A subclass says which nets stay, and which should be parents.

    Attributes:
        members: The N elites.
        losses: Their `[N, K]` losses.
        measures: Their `[N, D]` behaviours. D is 0 in a search without measures.
    """

    # The designer proposes one generation in this many, and the others are offspring of the elites.
    designer_period: ClassVar[int]
    saved: ClassVar[tuple[str, ...]] = ("members", "losses", "measures")

    def __init__(self, encoding: Encoding, n_losses: int, n_measures: int) -> None:
        self._encoding = encoding
        self.rebuilt = {"members": encoding.member_type}  # type: ignore[misc]
        self.members: list[Member] = []
        self.losses = np.empty((0, n_losses))
        self.measures = np.empty((0, n_measures))
        self._nets: dict[Member, nn.Module] = {}
        self._topologies: dict[Member, int] = {}

    @abstractmethod
    def _survivors(self, losses: np.ndarray, measures: np.ndarray) -> np.ndarray:
        """Return the rows to keep, lowest first loss first. Of two equal rows, the earlier one wins."""

    @abstractmethod
    def _appeal(self, rng: np.random.Generator) -> np.ndarray:
        """Return `[N]` positive numbers, in proportion to which the elites become parents."""

    def offer(self, members: Members, losses: np.ndarray, measures: np.ndarray) -> None:
        """Take a generation's `[P, K]` losses and `[P, D]` measures. Nets with any not finite are ignored."""
        offered = np.flatnonzero(np.isfinite(losses).all(1) & np.isfinite(measures).all(1))
        if not len(offered):
            return
        held = len(self.members)
        losses = np.concatenate([self.losses, losses[offered]])
        measures = np.concatenate([self.measures, measures[offered]])
        kept = self._survivors(losses, measures)
        self.members = [self.members[i] if i < held else members[offered[i - held]] for i in kept.tolist()]
        self.losses = losses[kept]
        self.measures = measures[kept]

    def offspring(self, count: int, rng: np.random.Generator) -> Members:
        """Return `count` mutated children of the elites."""
        self._topologies = self._for_each(self._topologies, self._encoding.topology)
        topologies = np.array(list(self._topologies.values()))
        appeal = self._appeal(rng)
        parents = rng.choice(len(appeal), count, p=appeal / appeal.sum())
        alike = topologies[parents, None] == topologies
        mates = (alike * rng.random(alike.shape, np.float32)).argmax(1)
        mates = np.where(topologies[mates] == topologies[parents], mates, parents)
        chosen = [[self.members[index] for index in side] for side in (parents, mates)]
        return self._encoding.offspring(chosen[0], chosen[1], rng)

    def view(self, shows_measures: bool) -> Elites:
        """Return the elites as modules. Each module is built only once."""
        self._nets = self._for_each(self._nets, self._encoding.single)
        return Elites(self._nets.values(), self.losses.copy(), self.measures.copy(), shows_measures)

    def _for_each(self, known: dict[Member, Any], compute: Any) -> dict[Member, Any]:
        return {member: known[member] if member in known else compute(member) for member in self.members}

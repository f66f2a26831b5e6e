"""The front and the archive of one search, which begin when the search is first told what they need."""

from typing import Any

import numpy as np

from neuroevo.core.errors import InputError
from neuroevo.evolve.contest import ENTRIES
from neuroevo.evolve.elites.archive import Archive
from neuroevo.evolve.elites.base import Keeper
from neuroevo.evolve.elites.front import ParetoFront
from neuroevo.evolve.elites.view import Elites
from neuroevo.evolve.encoding import Encoding, Members

KEEPERS = {"front": ParetoFront, "archive": Archive}
NEEDS = {"front": "losses of shape [P, K], for K objectives", "archive": "measures of shape [P, D]"}


class EliteCollection:
    """Keeps a search's elites, and says in which generations their offspring are the nets to score."""

    def __init__(self, encoding: Encoding) -> None:
        self._encoding = encoding
        self._keepers: dict[str, Keeper] = {}

    def offer(self, members: Members, losses: np.ndarray, measures: np.ndarray) -> None:
        """Take `[P, K]` losses and `[P, D]` measures. Once elites are kept, K and D must stay the same."""
        told = (losses.shape[1], measures.shape[1])
        for keeper in self._keepers.values():
            if (before := (keeper.losses.shape[1], keeper.measures.shape[1])) != told:
                raise InputError(
                    f"Each net had {before[0]} losses and {before[1]} measures before, and now has {told[0]} "
                    f"and {told[1]}. Tell the same ones in every generation."
                )
        for name, wanted in {"front": told[0] > 1, "archive": told[1] > 0}.items():
            if wanted:
                keeper = self._keepers.get(name) or KEEPERS[name](self._encoding, *told)
                keeper.offer(members, losses, measures)
                self._keepers[name] = keeper

    def breeds(self, generation: int) -> bool:
        """Return whether this generation consists of offspring of the elites."""
        keepers = self._keepers.values()
        if not keepers or not all(keeper.members for keeper in keepers):
            return False
        return generation % max(keeper.designer_period for keeper in keepers) > 0

    def offspring(self, generation: int, rng: np.random.Generator) -> Members:
        """Return the members of a generation for which `breeds` is true. Two keepers take turns."""
        keepers = list(self._keepers.values())
        return keepers[generation % len(keepers)].offspring(max(self._encoding.population - ENTRIES, 2), rng)

    def view(self, name: str) -> Elites:
        """Return the "front" or the "archive"."""
        if name not in self._keepers:
            raise InputError(f"There is no {name} until tell() has been given {NEEDS[name]}.")
        return self._keepers[name].view(shows_measures=name == "archive")

    def record(self) -> dict[str, int]:
        """Return the size of the front and of the archive, if they exist."""
        return {f"{name}_size": len(keeper.members) for name, keeper in self._keepers.items()}

    def state_dict(self) -> dict[str, Any]:
        return {name: keeper.state_dict() for name, keeper in self._keepers.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._keepers = {name: KEEPERS[name](self._encoding, 0, 0) for name in state}
        for name, keeper in self._keepers.items():
            keeper.load_state_dict(state[name])

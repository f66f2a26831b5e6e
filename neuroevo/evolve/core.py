"""The ask-and-tell core of every search over nets.

Searches on rows, `Evolution` and the search for a policy all use it. They differ only in where their losses
come from. For a user's module, vectors of weights take the place of the graphs.
"""

import operator
from collections.abc import Generator
from contextlib import suppress
from typing import Any, ClassVar, Protocol

import numpy as np

from neuroevo.core.checkpoints import copied
from neuroevo.core.ranks import Ranks
from neuroevo.core.seeds import generator
from neuroevo.evolve.evaluator import Evaluator
from neuroevo.evolve.population import Population
from neuroevo.evolve.tuners.base import Generation, Tuned, Tuner
from neuroevo.nets.batch import GraphBatch


class PopulationFactory(Protocol):
    """The part of a `GraphDesigner` that the core needs."""

    name: ClassVar[str]

    def population(self, space: Any, rng: np.random.Generator) -> Population: ...


class Space(Protocol):
    """The part of a `SearchSpace` that the core needs."""

    @property
    def generations(self) -> int: ...

    def checked(self, asked: Any, designer: str) -> Any: ...


class SearchCore:
    """Runs a search in rounds, with the scoring left to the caller.

    In a round, the population proposes graphs, the tuner fits their weights, and the population learns from
    the losses of the tuned graphs.

    With an `evaluator`, the tuner gets its losses from there, and a round takes one `ask` and one `tell`. All
    ranks of the evaluator must make these calls together. Only the population on rank 0 evolves, so the ranks
    cannot drift apart even if they round differently.

    Without an evaluator, each batch of the tuner's trials takes an `ask` and a `tell` of its own.

    Attributes:
        rounds: The number of finished rounds.
        tuner_record: What the tuner reported about the last round, for the history.
    """

    def __init__(
        self,
        designer: PopulationFactory,
        space: Space,
        tuner: Tuner | None,
        seed: int,
        evaluator: Evaluator | None = None,
    ) -> None:
        self.rng = generator(seed, "designer")
        self.population = designer.population(space, self.rng)
        self.rounds = 0
        self.tuner_record: dict[str, float] = {}
        self._name = designer.name
        self._space = space
        self._tuner = tuner
        self._seed = seed
        self._evaluator = evaluator
        self._ranks = evaluator.ranks if evaluator else Ranks()
        self._on_rank_0 = self._ranks.first if evaluator else operator.call
        # The round in progress, and the graphs whose losses it waits for.
        self._waiting: tuple[Generator[GraphBatch, np.ndarray, None], GraphBatch] | None = None
        # A round in progress is saved as the state before it and the losses since, and replayed from those.
        self._state_before: dict[str, Any] = {}
        self._told: list[np.ndarray] = []

    def ask(self, rng: np.random.Generator | None = None) -> GraphBatch:
        """Return the graphs to score next. Asking again before `tell` returns the same ones.

        `rng` is for the tuner. By default, each round gets a generator that depends only on the seed.
        """
        if self._waiting is None:
            running = self._round(rng)
            graphs = next(running)
            for losses in self._told:
                graphs = running.send(losses.copy())
            self._waiting = (running, graphs)
        return self._waiting[1]

    def tell(self, losses: np.ndarray) -> None:
        """Take the `[P]` losses of the graphs from the last `ask`. They must not be NaN."""
        assert self._waiting is not None
        running, _ = self._waiting
        told = [*self._told, losses]
        # If the round ends or fails here, the next `ask` starts a new one.
        self._waiting = None
        self._told = []
        with suppress(StopIteration):
            self._waiting = (running, running.send(losses.copy()))
            self._told = told

    def _round(self, rng: np.random.Generator | None) -> Generator[GraphBatch, np.ndarray, None]:
        if self._evaluator is None:  # the caller may then save the search in the middle of the round
            self._state_before = self._designer_state()
        generation = self._on_rank_0(self._propose)
        tuned = Tuned(generation.graphs)
        if self._tuner:
            rng = rng or generator(self._seed, "tuner", self.rounds)
            if self._evaluator:
                tuned = self._tuner.tune(generation, self._evaluator, rng)
            else:
                tuned = yield from self._tuner.trials(generation, rng)
        graphs, gradients, record = tuned
        self.tuner_record = record or {}
        losses = yield graphs
        if gradients:  # all ranks help to compute those that the population asks for
            self._ranks.lead(lambda shared: self.population.tell(graphs, losses, shared), gradients)
        else:
            self._on_rank_0(lambda: self.population.tell(graphs, losses, None))
        self.rounds += 1

    def _propose(self) -> Generation:
        graphs = self._space.checked(self.population.ask(), self._name)
        settled = self.population.settled
        if settled is None:
            settled = np.zeros(len(graphs), bool)
        return Generation(graphs, settled, progress=min(self.rounds / self._space.generations, 1))

    def _designer_state(self) -> dict[str, Any]:
        state = self.population.state_dict()
        if self.population.changes_state_in_place:
            state = copied(state)
        return {"population": state, "rng": self.rng.bit_generator.state}

    def state_dict(self) -> dict[str, Any]:
        """Return the state as arrays and JSON values. With an evaluator, call it only between rounds."""
        designer = self._state_before if self._waiting else self._designer_state()
        return {"designer": designer, "told": self._told}

    def restore(self, state: dict[str, Any], rounds: int) -> None:
        """Continue from a result of `state_dict` that was taken after this many rounds."""
        self.population.load_state_dict(state["designer"]["population"])
        self.rng.bit_generator.state = state["designer"]["rng"]
        self.rounds = rounds
        self._told = state["told"]
        self._waiting = None

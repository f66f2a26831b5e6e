"""Evolving nets for any fitness, in a loop that the user writes."""

from contextlib import closing
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from neuroevo.core.checkpoints import copied, read_state, write_state
from neuroevo.core.errors import InputError, whole_number
from neuroevo.core.files import with_folder
from neuroevo.core.process_group import joined
from neuroevo.core.seeds import generator
from neuroevo.evolve.contest import ENTRIES, Contest
from neuroevo.evolve.elites.collection import EliteCollection
from neuroevo.evolve.elites.view import Elites
from neuroevo.evolve.encoding import Encoding, Member, Members
from neuroevo.evolve.graph_encoding import GraphEncoding
from neuroevo.evolve.loop import GraphDesigner
from neuroevo.evolve.module_encoding import ModuleEncoding
from neuroevo.evolve.population import Population
from neuroevo.evolve.tuners.base import Tuner
from neuroevo.evolve.workers import FitnessWorkers, NetFitness, joined_scores
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import SparseNet
from neuroevo.optim.losses import as_columns

FORMAT = "neuroevo.Evolution 1"
MAX_WORKERS = 1024


class Evolution:
    """Evolves the topologies and weights of nets for losses that you compute. Lower is better.

    Example:
        ```python
        search = Evolution(n_inputs=2, n_outputs=1)
        while search.best_loss > 0.01:
            nets = search.ask()
            search.tell(loss_of_each(nets))
        ```

    Args:
        n_inputs: The number of inputs of each net.
        n_outputs: The number of outputs of each net.
        designer: The method that proposes the nets, by name or as an object.
        recurrent: Whether nets may have delayed edges, which give them memory.
        seed: The random seed. The same seed and losses give the same nets.
        population: The number of nets in each `ask`. With a tuner that tries many weights for each topology,
            it is the number of topologies.
        tuner: A gradient-free method that changes the weights in place of the designer.
        start: An earlier winner to search around.
        device: Where the nets run.

    Attributes:
        generation: The number of calls of `tell` so far.
        evaluations: The number of nets that have been scored.
    """

    def __init__(
        self,
        n_inputs: int,
        n_outputs: int,
        designer: str | GraphDesigner = "neat",
        recurrent: bool = False,
        seed: int = 0,
        *,
        population: int | None = None,
        tuner: str | Tuner | None = None,
        start: SparseNet | Graph | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        self._begin(
            GraphEncoding(n_inputs, n_outputs, designer, recurrent, population, tuner, start, device), seed
        )

    @classmethod
    def from_module(
        cls,
        module: nn.Module,
        population: int = 64,
        seed: int = 0,
        *,
        optimizer: str = "auto",
        step: float | None = None,
        device: torch.device | str | None = None,
    ) -> Self:
        """Create a search over the weights of your own module, which starts from the weights that it has.

        `ask` then gives a `ModulePopulation`, and `best` is a copy of the module. Your module is not changed.

        Args:
            module: Any module. Its frozen parameters and its buffers keep their values.
            population: The number of nets in each `ask`.
            seed: The random seed.
            optimizer: "cma", "pgpe" or "ga". "auto" takes CMA-ES for up to 200 parameters, and PGPE for more.
            step: The first deviation of a weight, as a share of the root mean square of its tensor. The
                default is 1 for CMA-ES with up to 200 parameters, and otherwise 0.3.
            device: Where the nets run. By default it is where the module is.
        """
        search = cls.__new__(cls)
        search._begin(ModuleEncoding(module, population, optimizer, step, device), seed)
        return search

    def _begin(self, encoding: Encoding, seed: int) -> None:
        self.seed = whole_number("seed", seed, 0)
        self.encoding = encoding
        self.device = encoding.device
        self.generation = self.evaluations = 0
        self._core = encoding.core(self.seed)
        self._contest = Contest(encoding.member_type, encoding.start)
        self._elites = EliteCollection(encoding)
        self._nets: Any = None
        self._asked: Members | None = None
        self._best: tuple[Member, nn.Module] | None = None
        self._last: tuple[Members, np.ndarray] | None = None
        self._nets_are_current = False

    def members(self) -> Members:
        """Return the nets of `ask` as plain data: a `GraphBatch`, or the weights of a module."""
        if self._asked is None:
            if self._elites.breeds(self.generation):
                rng = generator(self.seed, "breeding", self.generation)
                members = self._elites.offspring(self.generation, rng)
            else:
                members = self._core.ask()
            self._asked = members.followed_by(self._contest.entries(members, self.population.favourite()))
            self._nets_are_current = False
        return self._asked

    def ask(self) -> Any:
        """Return the nets to score, as one module. Asking again before `tell` returns the same nets.

        It is a `PopulationNet`, or a `ModulePopulation` in a search from `from_module`.
        """
        members = self.members()
        if not self._nets_are_current:
            self._nets = self.encoding.batched(members, self._nets)
            self._nets_are_current = True
        return self._nets

    def tell(self, losses: ArrayLike, measures: ArrayLike | None = None) -> None:
        """Take the scores of the nets of the last `ask`. NaN ranks last.

        Args:
            losses: `[P]`, or `[P, K]` for several objectives, which makes the search keep a `front`. `best`
                and `best_loss` then go by the first objective.
            measures: `[P, D]` numbers that describe how each net behaved, which makes it keep an `archive`.
        """
        if (members := self._asked) is None:
            raise InputError("Call ask() before each tell().")
        table = as_columns(losses, len(members), "losses")
        behaviours = table[:, :0] if measures is None else as_columns(measures, len(members), "measures")
        bred = self._elites.breeds(self.generation)
        self._elites.offer(members, table, behaviours)
        values = table[:, 0]
        self._contest.update(members, values)
        self._asked = None
        self._last = (members, values)
        self.generation += 1
        self.evaluations += len(values)
        if not bred:
            self.population.noisy = self._contest.doubt > 0
            self._core.tell(np.fmin(values[:-ENTRIES], np.inf))  # NaN becomes infinity

    def run(
        self, fitness: NetFitness, evaluations: int = 10_000, workers: int = 1, target: float | None = None
    ) -> Any:
        """Run the search with a function that scores one net at a time, and return `best`.

        Under torchrun, all ranks must make this call. They share the nets, and end with the same search.

        Args:
            fitness: Takes a net, and returns its loss, a list of losses, or a dict of "loss" and "measures".
            evaluations: How many more nets to score. The last generation is always finished.
            workers: The processes that call `fitness`, on each rank.
            target: The search stops early once `best_loss` is this low.
        """
        if not callable(fitness):
            raise InputError(f"fitness must be a function that takes a net, not {fitness!r:.60}.")
        end = self.evaluations + whole_number("evaluations", evaluations, 1)
        workers = whole_number("workers", workers, 1, MAX_WORKERS)
        with joined() as ranks, closing(FitnessWorkers(fitness, self.encoding, workers)) as pool:

            def score(members: Members, seeds: np.ndarray) -> list[Any]:
                return ranks.map_shares(
                    lambda share: pool.scores([members[i] for i in share], seeds[share].tolist()),
                    [1] * len(members),
                )

            def lead(score_on_all_ranks: Any) -> None:
                while self.evaluations < end and (target is None or self.best_loss > target):
                    members = self.members()
                    seeds = generator(self.seed, "fitness", self.generation).integers(
                        2**32, size=len(members)
                    )
                    self.tell(*joined_scores(score_on_all_ranks(members, seeds)))

            ranks.lead(lead, score)
            if ranks.size > 1:
                self.load_state_dict(ranks.first(self.state_dict))
        return self.best

    @property
    def best_member(self) -> Member:
        """The best net as plain data, like one of `members`."""
        if self._contest.best is None:
            raise InputError("There is no best net yet. Call ask() and tell() first.")
        return self._contest.best

    @property
    def best(self) -> Any:
        """The best net so far: a `SparseNet`, or a copy of your module. Training it changes no search."""
        member = self.best_member
        if self._best is None or self._best[0] is not member:
            self._best = member, self.encoding.single(member)
        return self._best[1]

    @property
    def front(self) -> Elites:
        """The nets that no other net beats in all objectives, once `tell` has taken `[P, K]` losses."""
        return self._elites.view("front")

    @property
    def archive(self) -> Elites:
        """The best net of each kind of behaviour, once `tell` has taken `measures`."""
        return self._elites.view("archive")

    @property
    def best_loss(self) -> float:
        """The loss of the best net or, if losses are noisy, an upper confidence bound on its mean loss.

        It is infinity until a net has been scored twice, because a single loss may be luck.
        """
        return self._contest.estimate.value

    @property
    def population(self) -> Population:
        """The designer's population, for results that only it has, such as the CPPN of HyperNEAT."""
        return self._core.population

    def record(self) -> dict[str, Any]:
        """Return a row for a history that describes the last generation."""
        row: dict[str, Any] = {"generation": self.generation, "evaluations": self.evaluations}
        if self._last and self._contest.best:
            members = self._last[0]
            ordered = np.sort(self._last[1])
            row |= {
                "population_size": len(members),
                "best_loss": self.best_loss,
                "lowest_loss": float(ordered[0]),
                "median_loss": float(ordered[len(ordered) // 2]),
                **self.encoding.record(members, self._contest.best),
            }
        return self.population.record() | self._elites.record() | row

    def state_dict(self) -> dict[str, Any]:
        """Return NumPy arrays and JSON values from which the search continues exactly."""
        return copied(
            {
                "format": FORMAT,
                "settings": self.encoding.settings | {"seed": self.seed},
                "encoding": self.encoding.state_dict(),
                "counts": [self.generation, self.evaluations, self._core.rounds],
                **self._core.state_dict(),
                "asked": self._asked is not None,
                "contest": self._contest.state_dict(),
                "elites": self._elites.state_dict(),
            }
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from the `state_dict` of a search that was created with the same arguments."""
        own = self.encoding.settings | {"seed": self.seed}
        for name, saved in _saved_settings(state).items():
            if saved != own.get(name):
                raise InputError(
                    f"The saved search has {name}={saved}, but this one has {name}={own.get(name)}."
                )
        state = copied(state)
        # The files of earlier releases have no entries for the encoding and the elites.
        self.encoding.load_state_dict(state.get("encoding", {}))
        self.generation, self.evaluations, rounds = state["counts"]
        self._core.restore(state, rounds)
        self._contest.load_state_dict(state["contest"])
        self._elites.load_state_dict(state.get("elites", {}))
        self._asked = self._last = None
        if state["asked"]:
            self.members()

    def __getstate__(self) -> dict[str, Any]:
        """Support `copy` and `pickle`, which cannot handle the generator of a round in progress."""
        return {"encoding": self.encoding, "seed": self.seed, "state": self.state_dict()}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._begin(saved["encoding"], saved["seed"])
        self.load_state_dict(saved["state"])

    def save(self, path: str | Path) -> None:
        """Save the search to one safetensors file. An existing file is replaced completely or not at all."""
        write_state(with_folder(path), self.state_dict())

    @classmethod
    def load(
        cls,
        path: str | Path,
        *,
        designer: GraphDesigner | None = None,
        tuner: Tuner | None = None,
        module: nn.Module | None = None,
        device: torch.device | str | None = None,
    ) -> Self:
        """Load a saved search. The file holds no code, so pass again whatever was your own.

        That is the `module` of `from_module`, whose weights do not matter, or a designer or tuner of your own
        or with custom settings.
        """
        try:
            state = read_state(Path(path))
        except (OSError, ValueError) as error:
            raise InputError(f"{path} is not a saved search ({error}).") from None
        settings = dict(_saved_settings(state))
        if (settings.pop("parameters", None) is None) != (module is None):
            fix = "Pass its module as module= again." if module is None else "Leave module= out."
            raise InputError(
                f"This search {'evolves' if module is None else 'does not evolve'} a module. {fix}"
            )
        if module is not None:
            search = cls.from_module(module, **settings, device=device)
        else:
            for role, given in {"designer": designer, "tuner": tuner}.items():
                if given is None and not (settings[role] or "none").isidentifier():
                    raise InputError(
                        f"This search was made with {settings[role]}. Pass that as {role}= again."
                    )
                settings[role] = given or settings[role]
            search = cls(**settings, device=device or "cpu")
        search.load_state_dict(state)
        return search


def _saved_settings(state: Any) -> dict[str, Any]:
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise InputError("This is not a saved state of an Evolution.")
    return state["settings"]

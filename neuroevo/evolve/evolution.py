"""Evolving nets for any fitness, in a loop that the user writes."""

import math
from dataclasses import is_dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike

from neuroevo.core.checkpoints import copied, read_state, write_state
from neuroevo.core.errors import InputError, check_range
from neuroevo.core.files import with_folder
from neuroevo.data.inputs import InputProfile
from neuroevo.evolve.components import component, name_of
from neuroevo.evolve.contest import ENTRIES, Contest
from neuroevo.evolve.core import SearchCore
from neuroevo.evolve.loop import GraphDesigner
from neuroevo.evolve.population import Population, SearchSpace
from neuroevo.evolve.tuners.base import Tuner
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import PopulationNet, SparseNet
from neuroevo.optim.losses import as_losses

HORIZON = 100  # a search has no fixed end, so designers and tuners plan for this many rounds
FORMAT = "neuroevo.Evolution 1"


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
        n_inputs = _whole_number("n_inputs", n_inputs, 1)
        n_outputs = _whole_number("n_outputs", n_outputs, 1)
        self.seed = _whole_number("seed", seed, 0)
        self.device = torch.device(device)
        if recurrent not in (True, False):
            raise InputError(f"recurrent must be True or False, not {recurrent!r}.")
        self.designer, self.tuner = _components(designer, tuner)
        fitted = bool(self.tuner and self.tuner.fits_weights)
        if population is None:
            tuners_default = self.tuner and self.tuner.search_size(False, False).population
            population = tuners_default or self.designer.untuned_population
        population = _whole_number("population", population, 2 if fitted else 2 + ENTRIES, 1_000_000)
        self.space = SearchSpace(
            profile=InputProfile.unknown(n_inputs),
            n_outputs=n_outputs,
            population=population if fitted else population - ENTRIES,
            generations=HORIZON,
            fitted=fitted,
            recurrent=bool(recurrent),
            tuned=self.tuner is not None,
        )
        self._settings = {
            "n_inputs": n_inputs,
            "n_outputs": n_outputs,
            "designer": _described(self.designer),
            "recurrent": bool(recurrent),
            "seed": self.seed,
            "population": population,
            "tuner": self.tuner and _described(self.tuner),
        }
        self.generation = self.evaluations = 0
        self._core = SearchCore(self.designer, self.space, self.tuner, self.seed)
        self._contest = Contest()
        if start is not None:
            self._contest.best = graph = self._checked_start(start)
            self.population.start_from(graph)
        self._nets: PopulationNet | None = None
        self._asked: GraphBatch | None = None
        self._best: tuple[Graph, SparseNet] | None = None
        self._last: tuple[GraphBatch, np.ndarray] | None = None

    def _checked_start(self, start: Any) -> Graph:
        graph = start.graph if isinstance(start, SparseNet) else start
        space = self.space
        if not isinstance(graph, Graph):
            raise InputError(f"start must be a SparseNet, such as search.best, not {type(start).__name__}.")
        if (graph.n_inputs, graph.n_outputs) != (space.n_inputs, space.n_outputs):
            raise InputError(
                f"start has {graph.n_inputs} inputs and {graph.n_outputs} outputs, "
                f"but this search has {space.n_inputs} and {space.n_outputs}."
            )
        if graph.recurrent and not space.recurrent:
            raise InputError("start has delayed edges, so this search needs recurrent=True.")
        if not np.isfinite(graph.vector).all():
            raise InputError("start has weights that are not finite.")
        return graph.pruned()

    def ask(self) -> PopulationNet:
        """Return the nets to score, as one module. Asking again before `tell` returns the same nets."""
        if self._asked is None or self._nets is None:
            members = self._core.ask()
            graphs = members.followed_by(self._contest.entries(members, self.population.favourite()))
            if self._nets is None:
                self._nets = PopulationNet(graphs, self.device).requires_grad_(False)
            else:
                self._nets = self._nets.with_graphs(graphs)
            self._asked = graphs
        return self._nets

    def tell(self, losses: ArrayLike) -> None:
        """Take one loss for each net of the last `ask`. NaN ranks last."""
        if self._asked is None:
            raise InputError("Call ask() before each tell().")
        graphs = self._asked
        values = as_losses(losses, len(self._asked))
        self._contest.update(graphs, values)
        self._asked = None
        self._last = (graphs, values)
        self.generation += 1
        self.evaluations += len(values)
        self.population.noisy = self._contest.doubt > 0
        self._core.tell(np.fmin(values[:-ENTRIES], np.inf))  # NaN becomes infinity

    @property
    def best(self) -> SparseNet:
        """The best net so far. Training it does not change the search."""
        if (graph := self._contest.best) is None:
            raise InputError("There is no best net yet. Call ask() and tell() first.")
        if self._best is None or self._best[0] is not graph:
            with torch.inference_mode(False):  # a module that is built in inference mode cannot be trained
                self._best = graph, SparseNet(graph.pruned(), self.device)
        return self._best[1]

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
            graphs = self._last[0]
            ordered = np.sort(self._last[1])
            row |= {
                "population_size": len(graphs),
                "best_loss": self.best_loss,
                "lowest_loss": float(ordered[0]),
                "median_loss": float(ordered[len(ordered) // 2]),
                "best_macs": self._contest.best.macs,
                "mean_macs": float(graphs.macs.mean()),
            }
        return self.population.record() | row

    def state_dict(self) -> dict[str, Any]:
        """Return NumPy arrays and JSON values from which the search continues exactly."""
        return copied(
            {
                "format": FORMAT,
                "settings": self._settings,
                "counts": [self.generation, self.evaluations, self._core.rounds],
                **self._core.state_dict(),
                "asked": self._asked is not None,
                "contest": self._contest.state_dict(),
            }
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from the `state_dict` of a search that was created with the same arguments."""
        for name, saved in _saved_settings(state).items():
            if saved != (own := self._settings[name]):
                raise InputError(f"The saved search has {name}={saved}, but this one has {name}={own}.")
        state = copied(state)
        self.generation, self.evaluations, rounds = state["counts"]
        self._core.restore(state, rounds)
        self._contest.load_state_dict(state["contest"])
        self._asked = self._last = None
        if state["asked"]:
            self.ask()

    def __getstate__(self) -> dict[str, Any]:
        """Support `copy` and `pickle`, which cannot handle the generator of a round in progress."""
        parts = {"designer": self.designer, "tuner": self.tuner, "device": self.device}
        return {"arguments": self._settings | parts, "state": self.state_dict()}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        Evolution.__init__(self, **saved["arguments"])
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
        device: torch.device | str = "cpu",
    ) -> Self:
        """Load a saved search. Pass the designer or tuner again if it is your own or has custom settings."""
        try:
            state = read_state(Path(path))
        except (OSError, ValueError) as error:
            raise InputError(f"{path} is not a saved search ({error}).") from None
        settings = dict(_saved_settings(state))
        for role, given in {"designer": designer, "tuner": tuner}.items():
            if given is None and not (settings[role] or "none").isidentifier():
                raise InputError(f"This search was made with {settings[role]}. Pass that as {role}= again.")
            settings[role] = given or settings[role]
        search = cls(**settings, device=device)
        search.load_state_dict(state)
        return search


def _whole_number(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise InputError(f"{name} must be a whole number, not {value!r}.")
    check_range(name, int(value), low, high)
    return int(value)


def _components(designer: Any, tuner: Any) -> tuple[GraphDesigner, Tuner | None]:
    """Build the designer and the tuner, and refuse those that need rows of data."""
    designer = component("designer", "neat" if designer == "auto" else designer)
    if not isinstance(designer, GraphDesigner):
        raise InputError(f"designer={name_of(type(designer))} works only on rows. Use neat, for instance.")
    if tuner is None and designer.evolves_weights:
        return designer, None
    tuner = component("tuner", "mutation" if tuner is None else tuner)
    if tuner.uses_gradients:
        raise InputError(
            f"tuner={name_of(type(tuner))} needs gradients, and a fitness has none. "
            "Leave tuner out, or use cma, ga or mutation."
        )
    return designer, tuner


def _described(part: Any) -> str:
    """Return the name of a designer or tuner if that is enough to build it again, or else its repr."""
    name = name_of(type(part))
    if name.isidentifier() and part == type(part)():
        return name
    return repr(part) if is_dataclass(part) else f"{type(part).__qualname__}()"


def _saved_settings(state: Any) -> dict[str, Any]:
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise InputError("This is not a saved state of an Evolution.")
    return state["settings"]

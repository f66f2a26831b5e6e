"""Evolution for any fitness, with the loop in the user's hands."""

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
from neuroevo.core.seeds import generator
from neuroevo.data.inputs import InputProfile
from neuroevo.evolve.components import component, name_of
from neuroevo.evolve.contest import ENTRIES, Contest
from neuroevo.evolve.loop import GraphDesigner
from neuroevo.evolve.population import Population, SearchSpace
from neuroevo.evolve.tuners.asking import Tuning
from neuroevo.evolve.tuners.base import Generation, Tuner
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import PopulationNet, SparseNet
from neuroevo.optim.losses import as_losses

HORIZON = 100  # a search has no set end, so designers and tuners plan for this many generations
FORMAT = "neuroevo.Evolution 1"


class Evolution:
    """Evolves the topologies and weights of nets for losses that you compute; lower is better.

        search = Evolution(n_inputs=2, n_outputs=1)
        while search.best_loss > 0.01:
            nets = search.ask()
            search.tell(loss_of_each(nets))

    `population` is the number of nets in each `ask`, or with a tuner that tries many weights for each net,
    the number of topologies. `start` is an earlier winner to go on from. The nets run on `device`.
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
        n_inputs, n_outputs = _whole("n_inputs", n_inputs, 1), _whole("n_outputs", n_outputs, 1)
        self.seed, self.device = _whole("seed", seed, 0), torch.device(device)
        if recurrent not in (True, False):
            raise InputError(f"recurrent must be True or False, not {recurrent!r}.")
        self.designer, self.tuner = _components(designer, tuner)
        fitted = bool(self.tuner and self.tuner.fits_weights)
        if population is None:
            sized = self.tuner and self.tuner.search_size(False, False).population
            population = sized or self.designer.untuned_population
        population = _whole("population", population, 2 if fitted else 2 + ENTRIES, 1_000_000)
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
        self.generation = self.evaluations = 0  # calls of tell, and the nets that they scored
        self._rng, self._rounds = generator(self.seed, "designer"), 0  # the designer's own generations
        self._population, self._contest = self.designer.population(self.space, self._rng), Contest()
        if start is not None:
            self._contest.best = graph = self._checked_start(start)
            self._population.start_from(graph)
        self._nets: PopulationNet | None = None
        self._asked: GraphBatch | None = None
        self._best: tuple[Graph, SparseNet] | None = None
        self._last: tuple[GraphBatch, np.ndarray] | None = None
        # A round is saved as the designer's state before it, and the losses that its tuner has been told.
        self._members: GraphBatch | None = None
        self._tuning: Tuning | None = None
        self._before: dict[str, Any] = {}
        self._told: list[np.ndarray] = []

    def _checked_start(self, start: Any) -> Graph:
        graph, space = start.graph if isinstance(start, SparseNet) else start, self.space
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
        """The nets to score. Asking again before `tell` gives the same ones."""
        if self._asked is None or self._nets is None:
            members = self._open_round() if self._members is None else self._members
            graphs = members.followed_by(self._contest.entries(members, self._population.favourite()))
            nets = self._nets
            self._nets = PopulationNet(graphs, self.device) if nets is None else nets.with_graphs(graphs)
            self._asked, self._nets.numbers.requires_grad = graphs, False
        return self._nets

    def _open_round(self) -> GraphBatch:
        self._before = self._designer_state()
        graphs = self.space.checked(self._population.ask(), self.designer.name)
        if self.tuner:
            settled = self._population.settled
            settled = np.zeros(len(graphs), bool) if settled is None else settled
            generation = Generation(graphs, settled, min(self._rounds / HORIZON, 1))
            self._tuning = Tuning(self.tuner, generation, generator(self.seed, "tuner", self._rounds))
            for losses in self._told:
                self._tuning.tell(losses)
            graphs = self._tuning.graphs
        self._members = graphs
        return graphs

    def tell(self, losses: ArrayLike) -> None:
        """One loss for each net of the last `ask`. NaN ranks last."""
        if self._asked is None or self._members is None:
            raise InputError("Call ask() before each tell().")
        graphs, values = self._asked, as_losses(losses, len(self._asked))
        self._contest.update(graphs, values)
        self._asked, self._last = None, (graphs, values)
        self.generation, self.evaluations = self.generation + 1, self.evaluations + len(values)
        own = np.fmin(values[:-ENTRIES], np.inf)  # designers and tuners need not know of NaN
        if self._tuning and not self._tuning.done:
            self._told.append(own)
            self._tuning.tell(own)
            self._members = self._tuning.graphs
        else:
            self._population.noisy = self._contest.doubt > 0
            self._population.tell(self._members, own)
            self._members, self._tuning, self._told, self._rounds = None, None, [], self._rounds + 1

    @property
    def best(self) -> SparseNet:
        """The best net so far. Training it does not change the search."""
        if (graph := self._contest.best) is None:
            raise InputError("There is no best net yet. Call ask() and tell() first.")
        if self._best is None or self._best[0] is not graph:
            with torch.inference_mode(False):  # or it could never be trained
                self._best = graph, SparseNet(graph.pruned(), self.device)
        return self._best[1]

    @property
    def best_loss(self) -> float:
        """The best net's loss or, if losses are noisy, an upper confidence bound on its mean loss.

        It is infinity until a net has been scored again, as one generation cannot show whether it was luck.
        """
        return self._contest.estimate.value

    @property
    def population(self) -> Population:
        """The designer's, for what only it knows, such as HyperNEAT's CPPN."""
        return self._population

    def record(self) -> dict[str, Any]:
        """A flat row for a history, about the last `tell`."""
        row: dict[str, Any] = {"generation": self.generation, "evaluations": self.evaluations}
        if self._last and self._contest.best:
            graphs, ordered = self._last[0], np.sort(self._last[1])
            row |= {
                "population_size": len(graphs),
                "best_loss": self.best_loss,
                "lowest_loss": float(ordered[0]),
                "median_loss": float(ordered[len(ordered) // 2]),
                "best_macs": self._contest.best.macs,
                "mean_macs": float(graphs.macs.mean()),
            }
        return self._population.record() | row

    def _designer_state(self) -> dict[str, Any]:
        return {"population": copied(self._population.state_dict()), "rng": self._rng.bit_generator.state}

    def state_dict(self) -> dict[str, Any]:
        """NumPy arrays and JSON values, from which the search goes on exactly."""
        return copied(
            {
                "format": FORMAT,
                "settings": self._settings,
                "counts": [self.generation, self.evaluations, self._rounds],
                "designer": self._designer_state() if self._members is None else self._before,
                "told": self._told,
                "asked": self._asked is not None,
                "contest": self._contest.state_dict(),
            }
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, saved in _saved_settings(state).items():
            if saved != (own := self._settings[name]):
                raise InputError(f"The saved search has {name}={saved}, but this one has {name}={own}.")
        state = copied(state)
        self._population.load_state_dict(state["designer"]["population"])
        self._rng.bit_generator.state = state["designer"]["rng"]
        self.generation, self.evaluations, self._rounds = state["counts"]
        self._told, self._contest = state["told"], Contest.from_state(state["contest"])
        self._members = self._tuning = self._asked = self._last = None
        if state["asked"]:
            self.ask()

    def __getstate__(self) -> dict[str, Any]:
        """For `copy` and `pickle`, which could not take a tuner's thread."""
        parts = {"designer": self.designer, "tuner": self.tuner, "device": self.device}
        return {"arguments": self._settings | parts, "state": self.state_dict()}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        Evolution.__init__(self, **saved["arguments"])
        self.load_state_dict(saved["state"])

    def save(self, path: str | Path) -> None:
        """To one safetensors file, which is replaced whole or not at all."""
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
        """A saved search. A designer or tuner that is your own, or has other settings, is passed again."""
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


def _whole(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise InputError(f"{name} must be a whole number, not {value!r}.")
    check_range(name, int(value), low, high)
    return int(value)


def _components(designer: Any, tuner: Any) -> tuple[GraphDesigner, Tuner | None]:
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
    """Its name, if that is enough to make it again."""
    name = name_of(type(part))
    if name.isidentifier() and part == type(part)():
        return name
    return repr(part) if is_dataclass(part) else f"{type(part).__qualname__}()"


def _saved_settings(state: Any) -> dict[str, Any]:
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise InputError("This is not a saved state of an Evolution.")
    return state["settings"]

"""The encoding of sparse nets whose topologies evolve."""

import zlib
from dataclasses import is_dataclass, replace
from typing import Any

import numpy as np
import torch

from neuroevo.core.errors import InputError, whole_number
from neuroevo.data.inputs import InputProfile
from neuroevo.evolve.components import component, name_of
from neuroevo.evolve.contest import ENTRIES
from neuroevo.evolve.core import SearchCore
from neuroevo.evolve.encoding import Encoding, mutated_vector
from neuroevo.evolve.loop import GraphDesigner
from neuroevo.evolve.population import MAX_POPULATION, SearchSpace
from neuroevo.evolve.tuners.base import Tuner
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import PopulationNet, SparseNet

HORIZON = 100  # a search has no fixed end, so designers and tuners plan for this many rounds
WEIGHT_STEP = 1.0  # the usual step of a weight in a mutation
RESTRUCTURED = 0.2  # the share of offspring whose topology changes


class GraphEncoding(Encoding):
    """Nets are graphs, which a designer proposes. The arguments are those of `Evolution`."""

    member_type = Graph

    def __init__(
        self,
        n_inputs: int,
        n_outputs: int,
        designer: str | GraphDesigner,
        recurrent: bool,
        population: int | None,
        tuner: str | Tuner | None,
        start: SparseNet | Graph | None,
        device: torch.device | str,
    ) -> None:
        n_inputs = whole_number("n_inputs", n_inputs, 1)
        n_outputs = whole_number("n_outputs", n_outputs, 1)
        self.device = torch.device(device)
        if recurrent not in (True, False):
            raise InputError(f"recurrent must be True or False, not {recurrent!r}.")
        self.designer, self.tuner = _components(designer, tuner)
        fitted = bool(self.tuner and self.tuner.fits_weights)
        if population is None:
            tuners_default = self.tuner and self.tuner.search_size(False, False).population
            population = tuners_default or self.designer.untuned_population
        self.population = whole_number("population", population, 2 if fitted else 2 + ENTRIES, MAX_POPULATION)
        self.space = SearchSpace(
            profile=InputProfile.unknown(n_inputs),
            n_outputs=n_outputs,
            population=self.population if fitted else self.population - ENTRIES,
            generations=HORIZON,
            fitted=fitted,
            recurrent=bool(recurrent),
            tuned=self.tuner is not None,
            own_activations=True,
        )
        self.settings = {
            "n_inputs": n_inputs,
            "n_outputs": n_outputs,
            "designer": _described(self.designer),
            "recurrent": bool(recurrent),
            "population": self.population,
            "tuner": self.tuner and _described(self.tuner),
        }
        self.start = None if start is None else self._checked_start(start)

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

    def core(self, seed: int) -> SearchCore:
        core = SearchCore(self.designer, self.space, self.tuner, seed)
        if self.start:
            core.population.start_from(self.start)
        return core

    def batched(self, members: GraphBatch, previous: PopulationNet | None) -> PopulationNet:
        if previous is None:
            return PopulationNet(members, self.device).requires_grad_(False)
        return previous.with_graphs(members)

    def single(self, member: Graph) -> SparseNet:
        with torch.inference_mode(False):  # a module that is built in inference mode cannot be trained
            return SparseNet(member.pruned(), self.device)

    def topology(self, member: Graph) -> int:
        return zlib.crc32(
            np.concatenate([member.source, member.target, member.activation, member.delayed]).data
        )

    def offspring(self, parents: list[Graph], mates: list[Graph], rng: np.random.Generator) -> GraphBatch:
        children = []
        for parent, mate in zip(parents, mates, strict=True):
            if rng.random() < RESTRUCTURED:
                parent = mate = self.designer.restructured(parent, replace(self.space, fitted=True), rng)
            children.append(parent.with_vector(mutated_vector(parent.vector, mate.vector, WEIGHT_STEP, rng)))
        return GraphBatch.of(children)

    def record(self, members: GraphBatch, best: Graph) -> dict[str, Any]:
        return {"best_macs": best.macs, "mean_macs": float(members.macs.mean())}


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

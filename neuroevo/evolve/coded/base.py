"""What the GA and GP designers share: turning structures into graphs that inherit the champion's weights."""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from neuroevo.core.errors import InputError
from neuroevo.evolve.neat.genomes import find
from neuroevo.evolve.population import Population, SearchSpace
from neuroevo.evolve.tuners.base import EdgeGradients
from neuroevo.nets.activation_codes import IDENTITY
from neuroevo.nets.activations import ACTIVATIONS
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.optim.losses import as_losses
from neuroevo.optim.state import Stateful


class Blueprint(NamedTuple):
    """The structure of a net, without weights. Nodes are numbered as in `Graph`."""

    source: np.ndarray
    target: np.ndarray
    activation: np.ndarray  # [hidden]
    tag: np.ndarray  # [hidden]: a number that identifies the same neuron in related genomes


class Individual(NamedTuple):
    """A graph, with what is needed to pass its weights on to other structures."""

    graph: Graph
    names: np.ndarray  # [nodes]: numbers that identify the same nodes in other graphs
    dropped: np.ndarray  # the inputs that it or its ancestors did better without

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Individual":
        return cls(Graph(**state["graph"]), state["names"], state["dropped"])


def fully_connected(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the `[2, edges]` sources and targets of the edges from every source to every target."""
    return np.stack([np.tile(sources, len(targets)), np.repeat(targets, len(sources))]).astype(np.int64)


class CodedPopulation(Stateful, Population):
    """A population whose genomes hold no weights.

    So that tuning adds up over the generations, each new structure takes the weights of the champion wherever
    it has the same edges. The champion itself is the last member of each generation. Before it come variants
    of it that lack some of its weakest inputs, because random mutation rarely removes the right ones.
    """

    settled: np.ndarray
    search: Any  # the `GA` or the `TreeSearch` that evolves the codes

    saved: ClassVar[tuple[str, ...]] = ("_champion", "_kept", "search")
    rebuilt: ClassVar = {"_champion": Individual, "_kept": Individual}

    def __init__(self, space: SearchSpace, rng: np.random.Generator) -> None:
        if space.recurrent:
            raise InputError("The designers ga and gp make no recurrent nets. Use neat, for instance.")
        self.space = space
        self.rng = rng
        self.settled = np.zeros(0, dtype=bool)
        self._champion: Individual | None = None
        self._kept: Individual | None = None
        self._asked: list[Individual] = []

    @abstractmethod
    def _propose(self) -> list[Blueprint]:
        """Return the structures of the next generation."""

    @abstractmethod
    def _learn(self, losses: np.ndarray) -> None:
        """Take the losses of the structures from `_propose`."""

    def ask(self) -> GraphBatch:
        self._asked = [self._build(blueprint) for blueprint in self._propose()]
        proposed = len(self._asked)
        self._asked += [*self._with_fewer_inputs(self._champion), self._champion] if self._champion else []
        self.settled = np.arange(len(self._asked)) >= proposed
        return GraphBatch.of(member.graph for member in self._asked)

    def tell(self, graphs: GraphBatch, losses: np.ndarray, gradients: EdgeGradients | None = None) -> None:
        losses = as_losses(losses, len(self._asked))
        best = int(np.argsort(losses, kind="stable")[0])
        self._champion = self._asked[best]._replace(graph=graphs[best])
        self._learn(losses[~self.settled])

    def refresh(self, keep_best: bool) -> None:
        if keep_best:
            self._kept = self._champion
        self._champion = self._kept

    def _with_fewer_inputs(self, champion: Individual) -> list[Individual]:
        """Return variants without the weakest input, without another weak one, and without several."""
        graph = champion.graph
        read = champion.graph.inputs_read
        if len(read) < 3:
            return []
        weakest = read[np.bincount(graph.source, graph.weight**2)[read].argsort(kind="stable")]
        place = self.rng.integers(1, len(read) // 2 + 1)
        variants = []
        for columns in (weakest[:1], weakest[place : place + 1], weakest[: place + 1]):
            without = graph.with_edges(~np.isin(graph.source, columns))
            variants.append(Individual(without, champion.names, np.append(champion.dropped, columns)))
        return variants

    def _build(self, blueprint: Blueprint) -> Individual:
        """Give a structure the champion's weights where possible, and random weights elsewhere."""
        n_inputs = self.space.n_inputs
        n_outputs = self.space.n_outputs
        dropped = self._champion.dropped if self._champion else np.zeros(0, dtype=np.int64)
        kept = ~np.isin(blueprint.source, dropped)
        fixed = n_inputs + n_outputs
        source = blueprint.source[kept]
        target = blueprint.target[kept]
        hidden_names = fixed + blueprint.tag * len(ACTIVATIONS) + blueprint.activation
        names = np.concatenate([np.arange(fixed), hidden_names])
        weight = self.rng.standard_normal(len(source)) / np.sqrt(np.bincount(target)[target])
        bias = np.zeros(len(names) - n_inputs)
        if self._champion:
            old, old_names, _ = self._champion
            same_node, old_node = _match(old_names[n_inputs:], names[n_inputs:])
            bias[same_node] = old.bias[old_node]
            # A new edge into a tuned node starts with a small weight, so that it does little harm.
            weight[same_node[target - n_inputs]] *= 0.1
            old_edges = old_names[old.source] << 31 | old_names[old.target]
            same_edge, old_edge = _match(old_edges, names[source] << 31 | names[target])
            weight[same_edge] = old.weight[old_edge]
        codes = np.concatenate([np.full(n_outputs, IDENTITY), blueprint.activation]).astype(np.uint8)
        numbers = (weight.astype(np.float32), bias.astype(np.float32))
        graph = Graph(n_inputs, n_outputs, source, target, *numbers, codes)
        return Individual(graph, names, dropped)

    def record(self) -> dict[str, Any]:
        return self.search.record()


def _match(old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the values of `new` that are in `old`, and their indices in `old`."""
    order = np.argsort(old)
    place, found = find(old[order], new)
    return found, order[place[found]]

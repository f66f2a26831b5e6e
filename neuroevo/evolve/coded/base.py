"""What the coded designers share: turning structures into graphs that inherit the champion's weights."""

from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np

from neuroevo.core.errors import InputError
from neuroevo.evolve.neat.genomes import find
from neuroevo.evolve.population import Population, SearchSpace
from neuroevo.evolve.tuners.base import EdgeGradients
from neuroevo.nets.activations import ACTIVATIONS, IDENTITY
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.optim.losses import as_losses


class Blueprint(NamedTuple):
    """A structure without numbers. Nodes are numbered as in `Graph`."""

    source: np.ndarray
    target: np.ndarray
    activation: np.ndarray  # [hidden]
    tag: np.ndarray  # [hidden]: the same for the same neuron in related genomes


class Champion(NamedTuple):
    graph: Graph
    names: np.ndarray  # [nodes]
    dropped: np.ndarray  # inputs that this line did better without


def fully_connected(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """`[2, edges]`: every source to every target."""
    return np.stack([np.tile(sources, len(targets)), np.repeat(targets, len(sources))]).astype(np.int64)


class CodedPopulation(Population):
    """The code holds no weights. So that tuning adds up over the generations, each structure starts from
    the champion's weights where it has the same edges, and the champion itself is asked for again, last.

    With it come copies that lack some of its weakest inputs, as blind mutation rarely hits the right ones.
    """

    settled: np.ndarray
    search: Any  # over the codes: a `GA` or a `TreeSearch`

    def __init__(self, space: SearchSpace, rng: np.random.Generator) -> None:
        if space.recurrent:
            raise InputError("The designers ga and gp make no recurrent nets. Use neat, for instance.")
        self.space, self.rng = space, rng
        self.settled = np.zeros(0, dtype=bool)
        self._champion: Champion | None = None
        self._kept: Champion | None = None
        self._asked: list[Champion] = []

    @abstractmethod
    def _propose(self) -> list[Blueprint]: ...

    @abstractmethod
    def _learn(self, losses: np.ndarray) -> None: ...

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

    def _with_fewer_inputs(self, champion: Champion) -> list[Champion]:
        """Without its weakest input, without another of the weaker half, and without several."""
        graph, read = champion.graph, champion.graph.inputs_read
        if len(read) < 3:
            return []
        weakest = read[np.bincount(graph.source, graph.weight**2)[read].argsort(kind="stable")]
        place, copies = self.rng.integers(1, len(read) // 2 + 1), []
        for columns in (weakest[:1], weakest[place : place + 1], weakest[: place + 1]):
            without = graph.with_edges(~np.isin(graph.source, columns))
            copies.append(Champion(without, champion.names, np.append(champion.dropped, columns)))
        return copies

    def _build(self, blueprint: Blueprint) -> Champion:
        n_inputs, n_outputs = self.space.n_inputs, self.space.n_outputs
        dropped = self._champion.dropped if self._champion else np.zeros(0, dtype=np.int64)
        kept, fixed = ~np.isin(blueprint.source, dropped), n_inputs + n_outputs
        source, target = blueprint.source[kept], blueprint.target[kept]
        names = np.concatenate(
            [np.arange(fixed), fixed + blueprint.tag * len(ACTIVATIONS) + blueprint.activation]
        )
        weight = self.rng.standard_normal(len(source)) / np.sqrt(np.bincount(target)[target])
        bias = np.zeros(len(names) - n_inputs)
        if self._champion:
            old, old_names, _ = self._champion
            same_node, old_node = _match(old_names[n_inputs:], names[n_inputs:])
            bias[same_node] = old.bias[old_node]
            # A new edge into a tuned node starts weak, so that it spoils little.
            weight[same_node[target - n_inputs]] *= 0.1
            same_edge, old_edge = _match(
                old_names[old.source] << 31 | old_names[old.target], names[source] << 31 | names[target]
            )
            weight[same_edge] = old.weight[old_edge]
        codes = np.concatenate([np.full(n_outputs, IDENTITY), blueprint.activation]).astype(np.uint8)
        graph = Graph(
            n_inputs, n_outputs, source, target, weight.astype(np.float32), bias.astype(np.float32), codes
        )
        return Champion(graph, names, dropped)

    def record(self) -> dict[str, Any]:
        return self.search.record()

    def state_dict(self) -> dict[str, Any]:
        members = {"champion": self._champion, "kept": self._kept}
        return {
            name: member and member._asdict() | {"graph": member.graph.state_dict()}
            for name, member in members.items()
        } | {"search": self.search.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.search.load_state_dict(state["search"])
        self._champion, self._kept = (
            state[name] and Champion(**state[name] | {"graph": Graph(**state[name]["graph"])})
            for name in ("champion", "kept")
        )


def _match(old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of `new` are in `old`, and where."""
    order = np.argsort(old)
    place, found = find(old[order], new)
    return found, order[place[found]]

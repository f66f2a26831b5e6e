"""Cartesian genetic programming (Miller) with weighted nodes. A generation is one parent and its mutated
offspring.

The nodes stand on a grid. A node's genes are its activation, its bias, and a source, a weight and a switch
for each input. Nodes on which no output depends are inactive, and are left out of the net. The best offspring
replaces the parent even if it is only as good, so inactive genes drift until a mutation puts them to use. A
single parent can get stuck; if the loss stalls, try another seed.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from neuroevo.core.errors import InputError, check_choices, check_range
from neuroevo.evolve.population import Population, SearchSpace
from neuroevo.evolve.templates import Template, TemplateDesigner, check_edges, usual_width
from neuroevo.evolve.tuners.base import EdgeGradients
from neuroevo.nets.activation_codes import IDENTITY, code_of
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.operations import NAMES
from neuroevo.nets.topology import reaches
from neuroevo.optim.losses import as_losses, ranks

FEEDBACK = 0.25  # in a recurrent net, the share of sources that are delayed
BIAS_SCALE = 0.1  # a mutation of a bias is this share of that of a weight
SWITCHED_ON = 0.8  # the share of sources that are switched on at the start


@dataclass(kw_only=True)
class CgpDesigner(TemplateDesigner):
    """Evolves a grid of nodes, each of which reads inputs or nodes of earlier columns."""

    # Nodes in each column. None: 4, or 16 to 64 with a tuner that fits the weights; at least two for each
    # output.
    rows: int | None = None
    columns: int = 3  # columns of the grid, and so the most hidden nodes on one path
    levels_back: int | None = None  # how many columns back a node may read; None: all of them
    arity: int | None = None  # sources of each node; None: twice the inputs, within 6 to 64
    # The activations of the nodes. All start with the first, and a mutation may pick any.
    activations: list[str] = field(default_factory=lambda: ["tanh", "relu", "identity"])
    # How many sources, switches and activations of active nodes change in an offspring, on average. Those of
    # inactive nodes change at the same rate.
    changes: float = 4.0
    power: float = 2.0  # without a fitting tuner, the largest weight noise, relative to the first weights
    name = "cgp"

    def __post_init__(self) -> None:
        for name in ("rows", "columns", "levels_back", "arity"):
            check_range(f"designer.{name}", getattr(self, name), 1, 1024)
        for name in ("changes", "power"):
            check_range(f"designer.{name}", getattr(self, name), 0)
        check_choices("designer.activations", self.activations, NAMES)

    def population(self, space: SearchSpace, rng: np.random.Generator) -> Population:
        return CgpPopulation(self, space, rng)


class Grids(NamedTuple):
    """The genomes of a population. The outputs come first, with one source each, then the nodes column by
    column.
    """

    source: np.ndarray  # [P, nodes, arity], numbered as in `Graph`
    delayed: np.ndarray  # [P, nodes, arity]
    weight: np.ndarray  # [P, nodes, arity]
    on: np.ndarray  # [P, nodes, arity]
    bias: np.ndarray  # [P, nodes]
    activation: np.ndarray  # [P, nodes]

    def take(self, members: np.ndarray) -> "Grids":
        """Return the genomes with these indices."""
        return Grids(*(genes[members] for genes in self))

    def expressed(self, n_inputs: int, n_outputs: int) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the edges and nodes that an output depends on. A repeated source counts once."""
        size, nodes, arity = self.source.shape
        keys = np.where(self.on, 2 * self.source + self.delayed, -1)
        order = keys.argsort(kind="stable")
        edges = np.empty_like(self.on)
        np.put_along_axis(edges, order, np.diff(np.take_along_axis(keys, order, 2), prepend=-1) > 0, 2)
        inner = np.flatnonzero(edges & (self.source >= n_inputs))
        reader = inner // arity
        read = reader - reader % nodes + self.source.take(inner) - n_inputs
        active = reaches(read, reader, np.tile(np.arange(nodes) < n_outputs, size)).reshape(size, nodes)
        return edges & active[..., None], active


class CgpPopulation(Population):
    """Member 0 of each generation is the parent."""

    def __init__(self, settings: CgpDesigner, space: SearchSpace, rng: np.random.Generator) -> None:
        self.settings = settings
        self.space = space
        self.rng = rng
        inputs = len(space.profile.usable)
        n_outputs = space.n_outputs
        self.rows = settings.rows or usual_width(space, 4)
        arity = settings.arity or min(max(2 * inputs, 6), 64)
        nodes = n_outputs + self.rows * settings.columns
        check_edges("cgp", space.population, nodes * arity, "a smaller population or grid")
        self.codes = [code_of(name) for name in settings.activations]
        self.column = np.append([settings.columns] * n_outputs, np.arange(nodes - n_outputs) // self.rows)
        self.in_grid = np.arange(nodes) >= n_outputs
        self.slots = self.in_grid[:, None] | (np.arange(arity) == 0)
        self.scale = np.where(self.in_grid, (1 if space.fitted else 2) * arity**-0.5, 1)[:, None]
        self.settled = np.ones(space.population, dtype=bool)

        shape = space.population, nodes, arity
        source, delayed = self._sources(np.broadcast_to(np.arange(nodes)[:, None], shape))
        # Each output starts on its own node of the last column, so that it can reach the whole grid.
        source[:, :n_outputs, 0] = space.n_inputs + nodes - 1 - np.arange(n_outputs) % self.rows
        weight = (self.scale * rng.standard_normal(shape)).astype(np.float32)
        weight[:, :n_outputs] = 1
        on = self.slots & ((rng.random(shape) < SWITCHED_ON) | ~self.in_grid[:, None])
        activation = np.tile(np.where(self.in_grid, self.codes[0], IDENTITY), (space.population, 1))
        # Before the first tell(), each member has a random parent of its own.
        self.parent = Grids(source, delayed, weight, on, np.zeros(shape[:2], np.float32), activation)

    def _sources(self, reader: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Draw a source for each of these nodes, and whether its edge is delayed.

        A source is an input or an earlier node. A delayed edge may read any node.
        """
        rng = self.rng
        space = self.space
        column = self.column[reader]
        earliest = np.maximum(column - (self.settings.levels_back or self.settings.columns), 0)
        node = rng.integers(self.rows * earliest, self.rows * np.maximum(column, 1))
        raw = self.in_grid[reader] & ((column == 0) | (rng.random(reader.shape) < 0.5))
        inputs = space.profile.draw(reader.size, rng).reshape(reader.shape)
        source = np.where(raw, inputs, space.n_inputs + space.n_outputs + node)
        delayed = self.in_grid[reader] & (rng.random(reader.shape) < FEEDBACK * space.recurrent)
        remembered = space.n_inputs + rng.integers(len(self.column), size=reader.shape)
        return np.where(delayed, remembered, source), delayed

    def _offspring(self) -> Grids:
        """Mutate the parent. If no tuner fits the weights, half of the offspring get only weight noise."""
        rng = self.rng
        space = self.space
        grids = self.parent.take(np.arange(space.population) % len(self.parent.bias))
        _, active = self.parent.expressed(space.n_inputs, space.n_outputs)
        genes = space.n_outputs + (active[0].sum() - space.n_outputs) * (2 * self.slots.shape[1] + 1)
        altered = space.population - 1 if space.fitted else space.population // 2

        def chosen(mask: np.ndarray) -> tuple[np.ndarray, ...]:
            """Draw the genes to mutate among those in the mask, as indices of offspring and genes."""
            places = mask.nonzero()
            total = altered * len(places[0])
            count = rng.binomial(total, min(self.settings.changes / genes, 1))
            child, gene = np.divmod(rng.choice(total, count, replace=False), len(places[0]))
            return 1 + child, *(axis[gene] for axis in places)

        weight = grids.weight[1 + altered :]
        bias = grids.bias[1 + altered :]
        power = self.settings.power * 100 ** -rng.random((len(bias), 1))
        weight += power[..., None] * self.scale * rng.standard_normal(weight.shape)
        bias += power * BIAS_SCALE * rng.standard_normal(bias.shape)
        rewired = chosen(self.slots)
        grids.source[rewired], grids.delayed[rewired] = self._sources(rewired[1])
        grids.on[chosen(self.slots & self.in_grid[:, None])] ^= True
        changed = chosen(self.in_grid)
        grids.activation[changed] = rng.choice(self.codes, len(changed[0]))
        return grids

    def ask(self) -> GraphBatch:
        self._asked = grids = self._offspring()
        n_inputs = self.space.n_inputs
        n_outputs = self.space.n_outputs
        self._edges, self._active = grids.expressed(n_inputs, n_outputs)
        columns = (grids.source, grids.delayed, grids.weight, self._edges)
        source, delayed, weight, edges = (genes.reshape(len(genes), -1) for genes in columns)
        target = n_inputs + np.arange(self.slots.size) // self.slots.shape[1]
        template = Template(n_inputs, n_outputs, source, target, delayed, grids.activation)
        return template.filled(weight, grids.bias, edges, self._active)

    def tell(self, graphs: GraphBatch, losses: np.ndarray, gradients: EdgeGradients | None = None) -> None:
        """Choose the next parent. An offspring wins a tie with the parent, so inactive genes drift."""
        places = ranks(as_losses(losses, self.space.population))
        winner = (np.roll(places, -1).argmin(0, keepdims=True) + 1) % len(places)  # the parent comes last
        self.parent = self._asked.take(winner)
        tuned = graphs[winner.item()]
        self.parent.weight[self._edges[winner]] = tuned.weight
        self.parent.bias[self._active[winner]] = tuned.bias

    def start_from(self, graph: Graph) -> None:
        """Put each node of the graph, in order, in the first free place in a column after its sources."""
        first = graph.n_inputs
        grid = self.parent.take(np.array([0]))
        arity = self.slots.shape[1]
        refusal = InputError(
            f"designer=cgp can start only from a net that fits its grid of {self.rows} x "
            f"{self.settings.columns} nodes with {arity} sources each, such as its own winner. "
            "Use designer='neat'."
        )
        place = np.arange(len(graph.bias))
        for node in range(graph.n_outputs, len(place)):
            read = graph.source[(graph.target == first + node) & ~graph.delayed] - first
            read = read[read >= 0]
            if ((read < graph.n_outputs) | (read > node)).any():
                raise refusal
            column = self.column[place[read]].max(initial=-1) + 1
            place[node] = max(place[node - 1] + 1, graph.n_outputs + self.rows * column)
            if place[node] >= len(self.column):
                raise refusal
        number = np.append(np.arange(first), first + place)
        for node, own in enumerate(place):
            edges = np.flatnonzero(graph.target == first + node)
            if len(edges) > arity if self.in_grid[own] else len(edges) != 1:
                raise refusal
            slots = 0, own, slice(len(edges))
            grid.source[slots] = number[graph.source[edges]]
            grid.delayed[slots] = graph.delayed[edges]
            grid.weight[slots] = graph.weight[edges]
            grid.on[0, own] = np.arange(arity) < len(edges)
        grid.bias[0, place] = graph.bias
        grid.activation[0, place] = graph.activation
        self.parent = grid

    def record(self) -> dict[str, Any]:
        _, active = self.parent.expressed(self.space.n_inputs, self.space.n_outputs)
        return {"active_nodes": int(active[0].sum()) - self.space.n_outputs}

    def state_dict(self) -> dict[str, Any]:
        return self.parent._asdict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.parent = Grids(**state)

"""Creating the first genomes, and the mutations that add genes.

In each mutation, `counts[g]` is the number of genes that genome g should gain.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from neuroevo.evolve.neat.genomes import (
    Edges,
    Genomes,
    edges_of,
    find,
    genome_of,
    innovation,
    key_of,
    lowest,
    merge,
    nodes_of,
    number_of,
    pick,
)
from neuroevo.evolve.population import SearchSpace
from neuroevo.evolve.tuners.base import EdgeGradients
from neuroevo.nets.activation_codes import IDENTITY
from neuroevo.nets.graph import Graph
from neuroevo.nets.topology import depths
from neuroevo.optim.state import Stateful

ONE_LAYER = 64  # if the first genome has more hidden nodes than this, a quarter of them form a second layer
WIDE = 64  # with a tuner that fits the weights, nets with more usable inputs than this start sparse
# How many sources and targets are drawn for a new node. Repeated draws give it fewer edges.
FAN_IN = 24
FAN_OUT = 12
# The sources that are drawn for a node of the first and of the second layer, if the first genome has both.
BROAD_FAN_IN = 72
SECOND_FAN_IN = 160
LOOPS = 2  # in a recurrent net, a node from `wire_node` reads this many other hidden nodes with a delay
CANDIDATES = 8  # this many candidates are drawn for each edge or node that is added


class Registry(Stateful):
    """The numbers and the layers of all nodes that a search has created.

    A node stays in the layer in which it was created, and edges lead only to later layers unless they are
    delayed. So no mutation or crossover can create a cycle, and the depth of every graph is bounded.
    """

    saved = ("layer", "_origin")

    def __init__(self, n_inputs: int, n_outputs: int, initial_hidden: int, max_depth: int) -> None:
        second = initial_hidden // 4 if initial_hidden > ONE_LAYER and max_depth > 1 else 0
        sizes = [n_inputs, n_outputs, initial_hidden - second, second]
        self.layer = np.repeat([0, max_depth + 1, 1, max_depth], sizes)
        self._origin = np.full(len(self.layer), -1)  # the innovation number of the edge that a node split

    def between(self, source: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the node that splits each edge. It is the same in every genome and generation."""
        edges, first, edge = np.unique(innovation(source, target), return_index=True, return_inverse=True)
        by_origin = np.argsort(self._origin, kind="stable")
        place, known = find(self._origin[by_origin], edges)
        numbers = by_origin[place]
        new = first[~known]
        numbers[~known] = len(self.layer) + np.arange(len(new))
        low = self.layer[source[new]] + 1
        high = self.layer[target[new]]
        # Early layers are more likely, because that is where a network needs most of its nodes.
        layers = np.minimum(rng.integers(low, high), rng.integers(low, high))
        self.layer = np.concatenate([self.layer, layers])
        self._origin = np.concatenate([self._origin, edges[~known]])
        return numbers[edge]

    def new(self, layers: np.ndarray) -> np.ndarray:
        """Register new nodes in these layers that split no edge, and return their numbers."""
        self.layer = np.append(self.layer, layers)
        self._origin = np.append(self._origin, 0 * layers - 1)
        return np.arange(len(self.layer) - len(layers), len(self.layer))


@dataclass(frozen=True)
class Growth:
    """Creates and grows genomes. New hidden nodes get `activation`, unless a method takes another."""

    space: SearchSpace
    registry: Registry
    activation: int
    rng: np.random.Generator

    def first_genomes(self, n_hidden: int) -> Genomes:
        """Create a population of one topology, with one or two hidden layers between inputs and outputs."""
        space = self.space
        rng = self.rng
        usable = self.space.profile.usable
        outputs = space.n_inputs + np.arange(space.n_outputs)
        hidden = space.n_inputs + space.n_outputs + np.arange(n_hidden)
        first = hidden[self.registry.layer[hidden] == 1]
        second = hidden[self.registry.layer[hidden] > 1]
        readers = np.concatenate([first, outputs]) if space.fitted or not n_hidden else first
        if space.fitted and len(usable) > WIDE:
            draws = BROAD_FAN_IN if len(second) else FAN_IN
            source = np.repeat(space.profile.draw(len(first), rng), draws)
            for _ in range(2 if len(second) else 1):
                source = self._patch(source)
            source = np.concatenate([source, space.profile.draw(len(outputs) * FAN_IN, rng)])
            target = np.concatenate([np.repeat(first, draws), np.repeat(outputs, FAN_IN)])
        else:
            source = np.tile(usable, len(readers))
            target = np.repeat(readers, len(usable))
        feeding = rng.permuted(np.tile(first, (len(second), 1)), axis=1)[:, :SECOND_FAN_IN]
        last = second if len(second) else first
        source = np.concatenate([source, feeding.ravel(), np.tile(last, len(outputs))])
        target = np.concatenate([target, np.repeat(second, feeding.shape[1]), np.repeat(outputs, len(last))])

        edges = merge(edges_of(np.zeros_like(source), source, target, np.zeros(len(source))))
        nodes = np.concatenate([outputs, hidden])
        codes = np.repeat([IDENTITY, self.activation], [len(outputs), n_hidden])
        single = Genomes(
            space.n_inputs, space.n_outputs, 1, edges, nodes_of(np.zeros_like(nodes), nodes, codes)
        )
        # With a fitting tuner all genomes start with the same weights, so a node means the same in each.
        weight = rng.standard_normal((1 if space.fitted else space.population, len(edges.key)))
        weight /= np.sqrt(np.bincount(edges.target)[edges.target])
        genomes = single.take(np.zeros(space.population, dtype=np.int64))
        weight = np.broadcast_to(weight, (space.population, len(edges.key))).ravel().astype(np.float32)
        return replace(genomes, edges=genomes.edges._replace(weight=weight))

    def direct_genome(self, max_edges: int) -> Genomes:
        """Create one genome whose inputs feed its outputs with weight 0. If recurrent, it has delayed edges
        too.
        """
        space = self.space
        shape = (space.n_inputs, space.n_outputs, 1 + space.recurrent)
        chosen = self.rng.choice(math.prod(shape), min(math.prod(shape), max_edges), replace=False)
        source, output, delayed = np.unravel_index(chosen, shape)
        target = space.n_inputs + output
        edges = merge(edges_of(0 * source, source, target, np.zeros(len(source)), delayed > 0))
        outputs = space.n_inputs + np.arange(space.n_outputs)
        return Genomes(space.n_inputs, space.n_outputs, 1, edges, nodes_of(0 * outputs, outputs, IDENTITY))

    def adopted(self, graph: Graph) -> Genomes:
        """Convert a graph from outside this search to a genome. Each node's depth becomes its layer."""
        first = graph.n_inputs
        ends = graph.n_inputs + graph.n_outputs
        now = ~graph.delayed
        layer = np.maximum(depths(graph.source[now], graph.target[now], first + len(graph.bias)), 1)
        last = max(self.registry.layer.max(), layer.max())
        feeds = np.isin(np.arange(first, ends), graph.source[now])
        self.registry.layer[first:ends] = np.where(feeds, layer[first:ends], last)
        number = np.append(np.arange(ends), self.registry.new(layer[ends:]))
        source = number[graph.source]
        target = number[graph.target]
        edges = merge(edges_of(0 * source, source, target, graph.weight, graph.delayed))
        nodes = nodes_of(0 * number[first:], number[first:], graph.activation)._replace(bias=graph.bias)
        return Genomes(graph.n_inputs, graph.n_outputs, 1, edges, nodes)

    def wire_node(
        self, genome: Genomes, activation: int, spread: float, bias_share: float, first_layer: bool = False
    ) -> Genomes:
        """Add a node to a single genome. It reads many earlier nodes, and feeds later ones with weight 0.

        For sources of size 1, its sum has the standard deviation `spread`. Its bias is on the scale of the
        share `bias_share` of that. With `first_layer`, it reads only inputs.
        """
        rng = self.rng
        layer = self.registry.layer
        others = np.append(np.arange(genome.n_inputs), genome.nodes.key)
        hidden = layer[genome.nodes.key[genome.hidden]]
        deepest = 1 if first_layer else min(hidden.max(initial=0) + 1, layer[others].max() - 1)
        own = 1 + rng.integers(max(deepest, 1), size=2).min(keepdims=True)  # early layers are more likely
        node = self.registry.new(own)
        sources = rng.permutation(others[layer[others] < own])[:FAN_IN]
        targets = rng.permutation(others[layer[others] > own])[:FAN_OUT]
        weights = rng.normal(0, spread / np.sqrt(len(sources)), len(sources))
        edges = [
            edges_of(0 * sources, sources, node.repeat(len(sources)), weights),
            edges_of(0 * targets, node.repeat(len(targets)), targets, np.zeros(len(targets))),
        ]
        if self.space.recurrent:
            edges.append(edges_of(0 * targets, node.repeat(len(targets)), targets, 0.0 * targets, True))
            sources = np.append(node, rng.permutation(genome.nodes.key[genome.hidden])[:LOOPS])
            edges.append(edges_of(0 * sources, sources, node.repeat(len(sources)), 0.0 * sources, True))
        new = nodes_of(0 * node, node, activation)
        new.bias[:] = rng.normal(0, spread * bias_share / 2)
        return replace(genome, edges=merge(genome.edges, *edges), nodes=merge(genome.nodes, new))

    def add_edges(self, genomes: Genomes, counts: np.ndarray, gradients: EdgeGradients | None) -> Genomes:
        """Draw candidate edges, and add those with the steepest gradients, or else random ones."""
        rng = self.rng
        layer = self.registry.layer
        owner = np.repeat(np.arange(genomes.size), counts * CANDIDATES)
        if not len(owner):
            return genomes
        # Most candidates resemble an edge that the genome has: the same target and a similar source.
        known_source, known_target = self._some_edge(genomes, owner)
        free = rng.random(len(owner)) < 0.3
        target = np.where(free, self._some_node(genomes, owner, 0), known_target)
        source = np.where(free, self.space.profile.draw(len(owner), rng), self._near(known_source))
        inner = np.where(free, rng.random(len(owner)) < 0.5, known_source >= genomes.n_inputs)
        source = np.where(inner, self._some_node(genomes, owner, genomes.n_outputs), source)

        weight = np.zeros(len(owner)) if self.space.fitted else rng.standard_normal(len(owner))
        delayed = np.zeros(len(owner), dtype=bool)
        if self.space.recurrent:
            source = np.where(inner, self._some_node(genomes, owner, 0), source)
            delayed = (layer[source] >= layer[target]) | (rng.random(len(owner)) < 0.5)
        new = edges_of(owner, source, target, weight, delayed)
        new = merge(pick(new, delayed | (layer[source] < layer[target])))
        new = pick(new, ~find(genomes.edges.key, new.key)[1])
        if not len(new.key):
            return genomes
        owner = genome_of(new.key)
        priority = rng.random(len(owner)) if gradients is None else -gradients(owner, new.source, new.target)
        return replace(genomes, edges=merge(genomes.edges, pick(new, lowest(owner, priority, counts))))

    def split_edges(self, genomes: Genomes, counts: np.ndarray) -> Genomes:
        """Replace edges by a new node each, with weight 1 into the node and the old weight out of it."""
        edges = genomes.edges
        layer = self.registry.layer
        apart = layer.take(edges.target) - layer.take(edges.source) > 1
        room = np.flatnonzero(edges.enabled & ~edges.delayed & apart)
        split = room[lowest(genomes.edge_owner[room], self.rng.random(len(room)), counts)]
        node = self.registry.between(edges.source[split], edges.target[split], self.rng)
        fresh = ~find(genomes.nodes.key, key_of(genomes.edge_owner[split], node))[1]
        split = split[fresh]
        node = node[fresh]
        owner = genomes.edge_owner[split]
        enabled = edges.enabled.copy()
        enabled[split] = False
        return self._with(
            replace(genomes, edges=edges._replace(enabled=enabled)),
            owner,
            node,
            edges_of(owner, edges.source[split], node, np.ones(len(node))),
            edges_of(owner, node, edges.target[split], edges.weight[split]),
        )

    def sprout_nodes(self, genomes: Genomes, counts: np.ndarray) -> Genomes:
        """Add nodes that read a patch of nearby inputs. Their outgoing weights start at 0."""
        if not counts.any():
            return genomes
        rng = self.rng
        registry = self.registry
        owner = np.repeat(np.arange(genomes.size), counts * CANDIDATES)
        source = self._some_edge(genomes, owner)[0]
        target = self._some_edge(genomes, owner)[1]
        room = np.flatnonzero(registry.layer[target] - registry.layer[source] > 1)
        chosen = room[lowest(owner[room], rng.random(len(room)), counts)]
        node = registry.between(source[chosen], target[chosen], rng)
        fresh = ~find(genomes.nodes.key, key_of(owner[chosen], node))[1]
        node = node[fresh]
        owner, source, target = (column[chosen[fresh]] for column in (owner, source, target))

        owners = np.repeat(owner, FAN_IN)
        nodes = np.repeat(node, FAN_IN)
        anchor = np.repeat(source, FAN_IN)
        inner = self._some_node(genomes, owners, genomes.n_outputs)
        drawn = self.space.profile.draw(len(anchor), rng)
        patch = self._patch(np.where(anchor < genomes.n_inputs, anchor, drawn))
        sources = np.where(registry.layer[inner] < registry.layer[nodes], inner, patch)
        incoming = edges_of(owners, sources, nodes, rng.normal(0, FAN_IN**-0.5, len(nodes)))

        owners = np.repeat(owner, FAN_OUT)
        nodes = np.repeat(node, FAN_OUT)
        targets = self._some_edge(genomes, owners)[1]
        is_later = registry.layer[targets] > registry.layer[nodes]
        targets = np.where(is_later, targets, np.repeat(target, FAN_OUT))
        outgoing = edges_of(owners, nodes, targets, np.zeros(len(nodes)))
        return self._with(genomes, owner, node, incoming, outgoing)

    def _with(self, genomes: Genomes, owner: np.ndarray, node: np.ndarray, *edges: Edges) -> Genomes:
        """Add the nodes with these owners and numbers, and the edges."""
        if not len(node):
            return genomes
        nodes = merge(genomes.nodes, nodes_of(owner, node, self.activation))
        return replace(genomes, edges=merge(genomes.edges, *edges), nodes=nodes)

    def _near(self, node: np.ndarray) -> np.ndarray:
        """Return an input near each node. Callers discard the result for nodes that are not inputs."""
        return self.space.profile.near(np.minimum(node, self.space.n_inputs - 1), self.rng)

    def _patch(self, anchor: np.ndarray) -> np.ndarray:
        return self._near(self._near(anchor))

    def _some_node(self, genomes: Genomes, owner: np.ndarray, skip: int) -> np.ndarray:
        """Draw a node of each owner, leaving out its first `skip` nodes, or take its last if it has no
        others.
        """
        low = genomes.node_starts[owner] + skip
        high = genomes.node_starts[owner + 1]
        return number_of(genomes.nodes.key[self.rng.integers(np.minimum(low, high - 1), high)])

    def _some_edge(self, genomes: Genomes, owner: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Draw an edge of each owner, and return its ends. Without edges, they are an input and an output."""
        source = self.space.profile.draw(len(owner), self.rng)
        target = np.full(len(owner), genomes.n_inputs)
        has = np.flatnonzero(genomes.n_edges[owner])
        edge = self.rng.integers(genomes.edge_starts[owner[has]], genomes.edge_starts[owner[has] + 1])
        source[has] = genomes.edges.source[edge]
        target[has] = genomes.edges.target[edge]
        return source, target

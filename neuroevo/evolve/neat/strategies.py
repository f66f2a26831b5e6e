"""NEAT without a tuner: each species has one topology, and an evolution strategy evolves its weights.

A search starts from small nets. A species keeps its share of the population for as long as it improves, which
gives a new structure time to be tuned. It is then replaced, in turns by a mutated offspring of the best
species so far and by a new small net.

There is one species for each hundred nets, and at most ten, with no crossover. The first net joins every
input to every output, directly and through two hidden nodes. Biases start with small steps, because most
controllers are nearly symmetric. A recurrent net also reads each input with a delay, which gives it the
input's rate of change. Steps grow beyond three times their first size only where the loss is nearly linear,
because the weights would otherwise run off to controllers that are all or nothing.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from neuroevo.evolve.neat import variation
from neuroevo.evolve.neat.genomes import DELAYED, Genomes, find
from neuroevo.evolve.neat.growth import Growth, Registry
from neuroevo.evolve.neat.lines import Line, LossRecord
from neuroevo.evolve.neat.settings import NeatSettings
from neuroevo.evolve.population import Population, SearchSpace
from neuroevo.evolve.tuners.base import EdgeGradients
from neuroevo.nets.activations import code_of
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.optim.strategy import Strategy

STEP = 2.0  # the first standard deviation of the sum into a node, for inputs of size 1
# The share of STEP that biases get at first. Most controllers are nearly symmetric, and a bias breaks that.
BIAS_STEP = 0.03
NOISY_BIAS_STEP = 0.3  # the same share once the losses are known to be noisy
HIDDEN_STEP = 0.5  # the share for edges from hidden nodes at first, so that direct edges are tried first
FEEDBACK_STEP = 0.5  # the step of feedback edges; feedback above 1 saturates or explodes
CHANGE_GAIN = 15.0  # an input changes little from one time step to the next, so its change needs more weight
START_STEP = 0.03  # the share of the usual steps with which the search around a given net starts
LEAST_RENEWAL = 0.03  # an offspring adds between this share and all of the usual steps to those of its parent
NOISE_PATIENCE = 2  # noise hides progress, so a species may then stall for this many times as long


class StrategyPopulation(Population):
    """A few species, each with a fixed share of the population."""

    changes_state_in_place = False

    def __init__(self, settings: NeatSettings, space: SearchSpace, rng: np.random.Generator) -> None:
        settings.check_untuned()
        self.settings = resolved = settings.resolved(space)
        self.space = space
        self.rng = rng
        self.codes = [code_of(name) for name in resolved.activations]
        self.registry = Registry(space.n_inputs, space.n_outputs, 0, resolved.max_depth)
        self.growth = Growth(replace(space, fitted=True), self.registry, self.codes[0], rng)
        count = min(resolved.species or 1, space.population // 2)
        self.shares = [len(part) for part in np.array_split(np.arange(space.population), count)]
        self.parent: Line | None = None  # the best species that has ended
        self.may_widen = True
        self.failures = 0  # the species that have ended since that one
        self.ended = 0  # all the species that have ended
        self.lines = [self._founded(resolved.initial_hidden + place, BIAS_STEP) for place in range(count)]
        self._topologies: GraphBatch | None = None

    def _founded(self, n_hidden: int, bias_step: float) -> Line:
        """Create a species whose inputs feed the outputs directly, and through `n_hidden` hidden nodes."""
        direct = self.growth.direct_genome(math.ceil(self.settings.max_edges / 2))  # this leaves room to grow
        genome = self._with_nodes(direct, n_hidden, bias_step)
        return Line(genome, self._strategy(genome, bias_step), LossRecord())

    def _with_nodes(self, genome: Genomes, count: int, bias_step: float) -> Genomes:
        """Add up to `count` hidden nodes to a genome.

        The first species alternate between two activations. Later ones draw any activation, and those early
        in the list more often.
        """
        for number in range(min(count, self.settings.max_hidden - int(genome.n_hidden[0]))):
            place = self.rng.integers(len(self.codes), size=2).min() if self.ended else number % 2
            grown = self.growth.wire_node(genome, self.codes[place % len(self.codes)], STEP, bias_step)
            genome = grown if grown.n_edges[0] <= self.settings.max_edges else genome
        return genome

    def _strategy(self, genome: Genomes, bias_step: float) -> Strategy:
        """Create a strategy around the weights of a genome, with steps that suit the role of each weight."""
        graph = genome.graphs()[0]
        keys = genome.edges.key
        fan_in = np.bincount(graph.target[~graph.delayed], minlength=graph.n_inputs + len(graph.bias))
        steps = STEP / np.sqrt(np.maximum(fan_in[graph.target], 1))
        inner = graph.source >= graph.n_inputs
        steps[inner] *= 1 if self.ended or self.noisy else HIDDEN_STEP
        steps[inner & graph.delayed] = FEEDBACK_STEP
        bias_steps = np.full(len(graph.bias), STEP * bias_step)
        strategy = Strategy(graph.vector, np.append(steps, bias_steps), self.rng)
        # With opposite weights, an edge from an input and its delayed twin measure how the input changes.
        twin, paired = find(keys, keys & ~DELAYED)
        late = np.flatnonzero(paired & graph.delayed & ~inner)
        strategy.oppose(twin[late], late, CHANGE_GAIN)
        return strategy

    def _offspring(self, parent: Line, bias_step: float) -> Line:
        """Create a mutated species. Unless it has lost edges, it computes the same function as its parent."""
        settings = self.settings
        rng = self.rng
        genome = parent.tuned_genome()

        def count(chance: float, genes: np.ndarray) -> np.ndarray:
            batch = np.ceil(2 * rng.random() * settings.batch_share * genes).astype(int)
            return batch * (rng.random() < chance)

        genome = variation.delete_edges(genome, count(settings.delete_edge, genome.n_edges // 2), True, rng)
        genome = variation.drop_dead_ends(genome)
        room = np.maximum(settings.max_edges - genome.n_edges, 0)
        new_edges = np.minimum(count(settings.add_edge, genome.n_edges), room)
        genome = self.growth.add_edges(genome, new_edges, None)
        if rng.random() < settings.add_node:
            genome = self._with_nodes(genome, 1 + int(count(1, genome.n_hidden + 1)[0]), bias_step)
        return self._heir(parent, genome, bias_step, LEAST_RENEWAL ** rng.random())

    def _heir(self, parent: Line, genome: Genomes, bias_step: float, renewal: float) -> Line:
        """Create a species with the covariance that its parent learnt, plus the share `renewal` of the usual
        steps.
        """
        strategy = self._strategy(genome, bias_step)
        keys = [np.append(genes.edges.key, ~genes.nodes.key) for genes in (parent.genome, genome)]
        _, before, after = np.intersect1d(keys[0], keys[1], return_indices=True)
        strategy.inherit(parent.strategy, before, after, renewal)
        return Line(genome, strategy, LossRecord())

    def _successor(self, line: Line) -> Line:
        """Return the species that replaces one which has converged or stalled."""
        self.ended += 1
        self.failures += 1
        noisy = self.noisy
        loss = line.progress.loss(noisy)
        if self.parent is None or loss < self.parent.progress.loss(noisy) - line.progress.least_gain(noisy):
            self.parent = line
            self.failures = 0
        bias_step = BIAS_STEP ** self.rng.random() ** 2
        if self.failures % 2:
            more = int(self.rng.integers(3 + math.isqrt(4 * self.ended)))
            return self._founded(self.settings.initial_hidden + more, bias_step)
        return self._offspring(self.parent, bias_step)

    def _widened(self, line: Line) -> Line:
        """Add hidden nodes to a first species at once, because under noise a stall takes long to detect."""
        genome = self._with_nodes(line.tuned_genome(), self.settings.initial_hidden, NOISY_BIAS_STEP)
        return self._heir(line, genome, NOISY_BIAS_STEP, 0.5)

    def start_from(self, graph: Graph) -> None:
        self.may_widen = False
        genome = self.growth.adopted(graph)
        self.lines = [Line(genome, self._strategy(genome, 1.0), LossRecord()) for _ in self.lines]
        for place, line in enumerate(self.lines):
            line.strategy.shape *= min(START_STEP * 2**place, 1)

    def ask(self) -> GraphBatch:
        if self._topologies is None:
            lines = GraphBatch.of([line.graph for line in self.lines])
            self._topologies = lines.take(np.repeat(np.arange(len(lines)), self.shares))
        weights = []
        biases = []
        for line, share in zip(self.lines, self.shares, strict=True):
            line.strategy.population_size = share
            samples = line.strategy.ask()
            n_edges = len(line.graph.weight)
            weights.append(samples[:, :n_edges].ravel())
            biases.append(samples[:, n_edges:].ravel())
        weight = np.concatenate(weights, dtype=np.float32)
        bias = np.concatenate(biases, dtype=np.float32)
        return replace(self._topologies, weight=weight, bias=bias)

    def tell(self, graphs: GraphBatch, losses: np.ndarray, gradients: EdgeGradients | None = None) -> None:
        first = 0
        for place, (line, share) in enumerate(zip(self.lines, self.shares, strict=True)):
            own = losses[first : first + share]
            line.strategy.tell(own)
            if self.noisy:
                line.graph = line.graph.with_vector(line.strategy.mean)
            elif own.min() < line.progress.lowest:
                line.graph = graphs[first + int(own.argmin())]
            ordered = np.sort(own).tolist()
            converged = line.progress.update(ordered[0], ordered[share // 2], self.noisy)
            patience = self.settings.stagnation * max(1, math.sqrt(2 * len(line.strategy.mean) / share))
            if converged or line.progress.idle >= patience * (NOISE_PATIENCE if self.noisy else 1):
                self.lines[place] = self._successor(line)
                self._topologies = None
            first += share
        if self.noisy and self.may_widen and not self.ended:
            self.may_widen = False
            self._topologies = None
            self.lines = [self._widened(line) for line in self.lines]

    def favourite(self) -> Graph:
        line = min(self.lines, key=lambda line: line.progress.median)
        return line.graph if self.noisy else line.graph.with_vector(line.strategy.mean)

    def record(self) -> dict[str, Any]:
        hidden = np.average([line.graph.n_hidden for line in self.lines], weights=self.shares)
        return {"species": len(self.lines), "ended_species": self.ended, "mean_hidden": float(hidden)}

    def state_dict(self) -> dict[str, Any]:
        return {
            "lines": [line.state_dict() for line in self.lines],
            "parent": self.parent and self.parent.state_dict(),
            "counts": [self.failures, self.ended, self.may_widen],
            "registry": self.registry.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lines = [Line.from_state(line, self.rng) for line in state["lines"]]
        self._topologies = None
        self.parent = state["parent"] and Line.from_state(state["parent"], self.rng)
        self.failures, self.ended, self.may_widen = state["counts"]
        self.registry.load_state_dict(state["registry"])

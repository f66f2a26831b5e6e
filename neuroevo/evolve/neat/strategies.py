"""NEAT without a tuner: each species has one topology, and an evolution strategy evolves its weights.

A search starts from a small net. A species keeps its share of the population for as long as it improves,
which gives a new structure time to be tuned. It is then replaced, in turns by a mutated offspring of the best
species so far and by a new small net.

Without noise, a species that ends first tries smaller versions of itself for one generation, and lives on as
the best of them if that has a lower loss. Unless the nets are recurrent, every third new species is then one
wide layer, of sine nodes at first, because some functions give a small net nothing to follow. If the best
species has shrunk, every third is a narrower net on the inputs that it kept.

There is one species for each hundred nets, and at most ten, with no crossover. The first net joins every
input to every output, directly and through two hidden nodes. Biases start with small steps, because most
controllers are nearly symmetric. A recurrent net also reads each input with a delay, which gives it the
input's rate of change. Steps grow beyond three times their first size only where the loss is nearly linear,
because the weights would otherwise run off to controllers that are all or nothing.
"""

import math
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from neuroevo.evolve.neat.founding import Founder
from neuroevo.evolve.neat.lines import Line
from neuroevo.evolve.neat.settings import NeatSettings
from neuroevo.evolve.neat.shrinking import smaller_nets
from neuroevo.evolve.population import Population, SearchSpace
from neuroevo.evolve.tuners.base import EdgeGradients
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.optim.losses import is_same

# The share of the usual step that biases get at first. Most controllers are nearly symmetric, and a bias
# breaks that.
BIAS_STEP = 0.03
NOISY_BIAS_STEP = 0.3  # the same share once the losses are known to be noisy
START_STEP = 0.03  # the share of the usual steps with which the search around a given net starts
NOISE_PATIENCE = 2  # noise hides progress, so a species may then stall for this many times as long
SHRINKING_GAIN = 0.05  # unless the loss counts a net's size, a smaller net must be better by this share


class StrategyPopulation(Population):
    """A few species, each with a fixed share of the population."""

    changes_state_in_place = False

    def __init__(self, settings: NeatSettings, space: SearchSpace, rng: np.random.Generator) -> None:
        settings.check_untuned()
        self.settings = resolved = settings.resolved(space)
        self.space = space
        self.rng = rng
        self.founder = Founder(resolved, space, rng)
        count = min(resolved.species or 1, space.population // 2)
        self.shares = [len(part) for part in np.array_split(np.arange(space.population), count)]
        self.parent: Line | None = None  # the best species that has ended
        self.may_widen = True
        self.failures = 0  # the species that have ended since that one
        self.ended = 0  # all the species that have ended
        self.lines = [self.founder.small(resolved.initial_hidden + more, BIAS_STEP) for more in range(count)]
        self._topologies: GraphBatch | None = None

    def _successor(self, line: Line) -> Line:
        """Return the species that replaces one which has converged or stalled."""
        self.ended += 1
        self.failures += 1
        self.founder.is_first = False
        noisy = self.noisy
        loss = line.progress.loss(noisy)
        if self.parent is None or loss < self.parent.progress.loss(noisy) - line.progress.least_gain(noisy):
            self.parent = line
            self.failures = 0
        if self.founder.fits_function:
            cycle, turn = divmod(self.ended, 3)
            if turn == 1:
                return self.founder.wide(cycle)
            if turn == 2 and self.parent.shrunk and self.parent.graph.macs:
                return self.founder.narrow(self.parent.graph)
        bias_step = BIAS_STEP ** self.rng.random() ** 2
        if self.failures % 2:
            more = int(self.rng.integers(3 + math.isqrt(4 * self.ended)))
            return self.founder.small(self.settings.initial_hidden + more, bias_step)
        return self.founder.offspring(self.parent, bias_step)

    def _after_shrinking(self, line: Line, losses: np.ndarray) -> Line:
        """Continue with the best of a species' smaller versions, or end the species if none is better."""
        line.shrinking = False
        best = 1 + int(losses[1:].argmin())
        size_counts = losses[1] < losses[0] and not is_same(losses[1], losses[0])
        margin = 0 if size_counts else SHRINKING_GAIN * abs(line.progress.lowest)
        if self.noisy or not losses[best] < line.progress.lowest - margin:
            return self._successor(line)
        graph, kept = smaller_nets(line.graph, line.strategy.shape, len(losses))[best]
        return self.founder.shrunk(line, graph, kept, float(losses[best]))

    def _widened(self, line: Line) -> Line:
        """Add hidden nodes to a first species at once, because under noise a stall takes long to detect."""
        genome = self.founder.with_nodes(line.tuned_genome(), self.settings.initial_hidden, NOISY_BIAS_STEP)
        return self.founder.heir(line, genome, NOISY_BIAS_STEP, 0.5)

    def start_from(self, graph: Graph) -> None:
        self.may_widen = False
        genome = self.founder.growth.adopted(graph)
        self.lines = [self.founder.around(genome, 1.0) for _ in self.lines]
        for place, line in enumerate(self.lines):
            line.strategy.shape *= min(START_STEP * 2**place, 1)

    def ask(self) -> GraphBatch:
        if any(line.shrinking for line in self.lines):
            return GraphBatch.of(chain.from_iterable(map(self._members_of, self.lines, self.shares)))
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

    def _members_of(self, line: Line, share: int) -> list[Graph]:
        if line.shrinking:
            return [graph for graph, _ in smaller_nets(line.graph, line.strategy.shape, share)]
        line.strategy.population_size = share
        return [line.graph.with_vector(sample) for sample in line.strategy.ask()]

    def tell(self, graphs: GraphBatch, losses: np.ndarray, gradients: EdgeGradients | None = None) -> None:
        self.founder.noisy = self.noisy
        first = 0
        for place, (line, share) in enumerate(zip(self.lines, self.shares, strict=True)):
            own = losses[first : first + share]
            if line.shrinking:
                self.lines[place] = self._after_shrinking(line, own)
            elif self._has_ended(line, own, graphs, first):
                line.shrinking = not self.noisy and len(line.graph.weight) > 0
                self.lines[place] = line if line.shrinking else self._successor(line)
            if self.lines[place] is not line:
                self._topologies = None
            first += share
        if self.noisy and self.may_widen and not self.ended:
            self.may_widen = False
            self._topologies = None
            self.lines = [self._widened(line) for line in self.lines]

    def _has_ended(self, line: Line, losses: np.ndarray, graphs: GraphBatch, first: int) -> bool:
        """Update a species, and return whether it has converged or stalled.

        `losses` are those of its members, which begin at the position `first` of `graphs`.
        """
        size = len(line.strategy.mean)
        line.strategy.hurried = self.founder.fits_function
        line.strategy.tell(losses)
        if self.noisy:
            line.graph = line.graph.with_vector(line.strategy.mean)
        elif losses.min() < line.progress.lowest:
            line.graph = graphs[first + int(losses.argmin())]
        ordered = np.sort(losses).tolist()
        converged = line.progress.update(ordered[0], ordered[len(losses) // 2], self.noisy)
        patience = self.settings.stagnation * max(1, math.sqrt(2 * size / len(losses)))
        return converged or line.progress.idle >= patience * (NOISE_PATIENCE if self.noisy else 1)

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
            "registry": self.founder.registry.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lines = [Line.from_state(line, self.rng) for line in state["lines"]]
        self._topologies = None
        self.parent = state["parent"] and Line.from_state(state["parent"], self.rng)
        self.failures, self.ended, self.may_widen = state["counts"]
        self.founder.is_first = not self.ended
        self.founder.registry.load_state_dict(state["registry"])

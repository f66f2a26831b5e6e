"""Creating the species of NEAT without a tuner: new nets, and the offspring of earlier species."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from neuroevo.evolve.neat import variation
from neuroevo.evolve.neat.genomes import DELAYED, Genomes, find, pick
from neuroevo.evolve.neat.growth import Growth, Registry
from neuroevo.evolve.neat.lines import Line, LossRecord
from neuroevo.evolve.neat.settings import NeatSettings
from neuroevo.evolve.population import SearchSpace
from neuroevo.nets.activation_codes import code_of
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.optim.strategy import Strategy

STEP = 2.0  # the first standard deviation of the sum into a node, for inputs of size 1
HIDDEN_STEP = 0.5  # the share for edges from hidden nodes at first, so that direct edges are tried first
FEEDBACK_STEP = 0.5  # the step of feedback edges; feedback above 1 saturates or explodes
CHANGE_GAIN = 15.0  # an input changes little from one time step to the next, so its change needs more weight
LEAST_RENEWAL = 0.03  # an offspring adds between this share and all of the usual steps to those of its parent
NARROW_BIAS_STEP = 0.5
FITTING_ACTIVATIONS = ("gaussian", "sine")

WIDTH = 12  # the hidden nodes of the first wide net
WIDER = 2  # each later one has this many more
WIDE_SPREAD = 1.6  # the first deviation of the sum into each of its hidden nodes
WIDE_STEP = 1.4  # the step of that sum
WIDE_BIAS_SHARE = 0.6
# The step of the sum into its outputs. With a larger one, the noise of many nodes would hide the signal.
WIDE_OUTPUT_STEP = 0.15


class Founder:
    """Creates species within the limits of the resolved `settings`.

    Several methods take a `bias_step`, which is the share of the usual step that biases get.

    Attributes:
        is_first: Whether no species has ended yet.
        noisy: Whether the losses are known to be noisy.
    """

    def __init__(self, settings: NeatSettings, space: SearchSpace, rng: np.random.Generator) -> None:
        self.settings = settings
        self.rng = rng
        self._recurrent = space.recurrent
        self._has_default_activations = settings.activations == NeatSettings().activations
        self.is_first = True
        self.noisy = False
        self.registry = Registry(space.n_inputs, space.n_outputs, 0, settings.max_depth or 1)
        self.growth = Growth(replace(space, fitted=True), self.registry, self.codes[0], rng)

    @property
    def fits_function(self) -> bool:
        """Whether the search is like fitting a fixed function, for which large nets can be tuned quickly."""
        return not self.noisy and not self._recurrent

    @property
    def codes(self) -> list[int]:
        """The activations of new nodes."""
        more = FITTING_ACTIVATIONS if self.fits_function and self._has_default_activations else ()
        return [code_of(name) for name in (*self.settings.activations, *more)]

    def small(self, n_hidden: int, bias_step: float) -> Line:
        """Create a species whose inputs feed the outputs directly, and through `n_hidden` hidden nodes."""
        return self.around(self.with_nodes(self._direct(), n_hidden, bias_step), bias_step)

    def narrow(self, parent: Graph) -> Line:
        """Create a species that reads only the inputs that `parent` reads, and has fewer hidden nodes."""
        count = 1 + int(self.rng.integers(max(parent.n_hidden - 1, 1)))
        genome = self.with_nodes(self._direct(), count, 1.0)
        sources = genome.edges.source
        kept = (sources >= genome.n_inputs) | np.isin(sources, parent.inputs_read)
        return self.around(replace(genome, edges=pick(genome.edges, kept)), NARROW_BIAS_STEP)

    def wide(self, number: int) -> Line:
        """Create the species of one wide layer with this number. They take the activations from the last."""
        code = self.codes[-1 - number % len(self.codes)]
        genome = self.growth.direct_genome(0)
        for _ in range(min(WIDTH + WIDER * number, self.settings.max_hidden)):
            grown = self.growth.wire_node(genome, code, WIDE_SPREAD, WIDE_BIAS_SHARE, first_layer=True)
            genome = grown if grown.n_edges[0] <= self.settings.max_edges else genome
        graph = genome.graphs()[0]
        node = np.append(graph.target, graph.n_inputs + np.arange(len(graph.bias)))
        spreads = np.where(node < graph.n_inputs + graph.n_outputs, WIDE_OUTPUT_STEP, WIDE_STEP)
        steps = spreads / np.sqrt(np.bincount(node)[node])
        return Line(genome, Strategy(graph.vector, steps, self.rng), LossRecord())

    def around(self, genome: Genomes, bias_step: float) -> Line:
        """Create a species that searches around the weights of a genome."""
        return Line(genome, self._strategy(genome, bias_step), LossRecord())

    def offspring(self, parent: Line, bias_step: float) -> Line:
        """Create a mutated species. Unless it has lost edges, it computes the same function as its parent."""
        settings: Any = self.settings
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
            genome = self.with_nodes(genome, 1 + int(count(1, genome.n_hidden + 1)[0]), bias_step)
        return self.heir(parent, genome, bias_step, LEAST_RENEWAL ** rng.random())

    def shrunk(self, parent: Line, graph: Graph, kept: np.ndarray, loss: float) -> Line:
        """Create a species from a `graph` with this `loss`, which has the `kept` edges of its parent."""
        genome = replace(parent.genome, edges=pick(parent.genome.edges, kept))
        genome = variation.drop_dead_ends(genome.with_numbers(GraphBatch.of([graph])))
        line = self.heir(parent, genome, 1.0, LEAST_RENEWAL)
        line.shrunk = True
        line.progress = LossRecord(parent.progress.first, lowest=loss, median=loss)
        return line

    def heir(self, parent: Line, genome: Genomes, bias_step: float, renewal: float) -> Line:
        """Create a species with its parent's covariance, plus the share `renewal` of the usual steps."""
        line = self.around(genome, bias_step)
        keys = [np.append(genes.edges.key, ~genes.nodes.key) for genes in (parent.genome, genome)]
        _, before, after = np.intersect1d(keys[0], keys[1], return_indices=True)
        line.strategy.inherit(parent.strategy, before, after, renewal)
        return line

    def _direct(self) -> Genomes:
        return self.growth.direct_genome(math.ceil(self.settings.max_edges / 2))  # this leaves room to grow

    def with_nodes(self, genome: Genomes, count: int, bias_step: float) -> Genomes:
        """Add up to `count` hidden nodes to a genome.

        The first species alternate between two activations. Later ones draw any activation, and those early
        in the list more often.
        """
        for number in range(min(count, self.settings.max_hidden - int(genome.n_hidden[0]))):
            place = number % 2 if self.is_first else self.rng.integers(len(self.codes), size=2).min()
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
        steps[inner] *= HIDDEN_STEP if self.is_first and not self.noisy else 1
        steps[inner & graph.delayed] = FEEDBACK_STEP
        bias_steps = np.full(len(graph.bias), STEP * bias_step)
        strategy = Strategy(graph.vector, np.append(steps, bias_steps), self.rng)
        # With opposite weights, an edge from an input and its delayed twin measure how the input changes.
        twin, paired = find(keys, keys & ~DELAYED)
        late = np.flatnonzero(paired & graph.delayed & ~inner)
        strategy.oppose(twin[late], late, CHANGE_GAIN)
        return strategy

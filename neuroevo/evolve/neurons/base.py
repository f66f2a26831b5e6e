"""Evolving neurons: they are drawn into nets of one hidden layer, rated by the losses of those nets, and
bred.

A neuron's fitness is the mean credit of its nets, which falls with the logarithm of a net's rank. Each of the
best quarter is crossed with a better neuron, and the offspring, with Cauchy noise, replace the worse half.
SANE has one population, and any neuron may take any position. ESP has a population for each position, so a
weight from another position keeps its meaning. That is why only ESP can be recurrent.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from neuroevo.core.errors import InputError, check_range
from neuroevo.evolve.coded.base import fully_connected
from neuroevo.evolve.population import Population, SearchSpace
from neuroevo.evolve.templates import Template, TemplateDesigner, check_edges, usual_width
from neuroevo.evolve.tuners.base import EdgeGradients
from neuroevo.nets.activation_codes import IDENTITY, code_of
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.optim.losses import as_losses, ranks
from neuroevo.optim.state import Stateful

MIN_NEURONS = 4  # the fewest neurons for each place in a net, because a quarter of them breed
BIAS_SCALES = (0.3, 0.1)  # the scales of the first hidden biases and output biases
LONGEST_JUMP = 30  # Cauchy noise is clipped at this many scales, or one of many weights would always be huge


@dataclass(kw_only=True)
class NeuronsDesigner(TemplateDesigner):
    """The settings that SANE and ESP share."""

    # Hidden neurons in a net. None: 5, or 16 to 64 with a tuner that fits the weights; at least two for each
    # output.
    hidden: int | None = None
    activation: str = "tanh"  # the hidden neurons' activation
    trials: int = 10  # the nets that a neuron joins in each generation, or fewer in a small population
    mutation: float = 0.3  # the chance that each of an offspring's weights gets Cauchy noise
    power: float = 0.3  # the scale of that noise, relative to the first weights

    def __post_init__(self) -> None:
        check_range("designer.hidden", self.hidden, 1, 1024)
        check_range("designer.trials", self.trials, 1)
        check_range("designer.mutation", self.mutation, 0, 1)
        check_range("designer.power", self.power, 0)
        code_of(self.activation)


class NeuronPopulation(Stateful, Population):
    """Subpopulations of neurons. Member 0 of a generation is always the best net of the previous one.

    The genes of a neuron are, in this order: its weights from the inputs, from the hidden neurons if the net
    is recurrent, and to the outputs; its bias; and its vote on the bias of each output.

    Args:
        by_place: Whether each place in the hidden layer has its own subpopulation, as in ESP.

    Attributes:
        neurons: `[subpopulations, neurons, genes]`.
        champion: The `[hidden, genes]` neurons of the best net.
    """

    saved: ClassVar[tuple[str, ...]] = ("neurons", "champion")

    def __init__(
        self, settings: NeuronsDesigner, space: SearchSpace, rng: np.random.Generator, by_place: bool
    ) -> None:
        self.settings = settings
        self.space = space
        self.rng = rng
        inputs = space.profile.usable
        n_outputs = space.n_outputs
        self.hidden = hidden = settings.hidden or usual_width(space, 5)
        fans = [len(inputs), hidden * space.recurrent, n_outputs]
        check_edges(settings.name, space.population, hidden * sum(fans), "a smaller population or layer")
        self.template = _one_layer(space, hidden, code_of(settings.activation))
        self._weights = sum(fans)
        self.scale = np.repeat(
            [len(inputs) ** -0.5, hidden**-0.5, hidden**-0.5, *BIAS_SCALES], [*fans, 1, n_outputs]
        )
        self._for_each_place = max((space.population - 1) // settings.trials, MIN_NEURONS)
        drawn = self.scale * rng.standard_normal((hidden, self._for_each_place, len(self.scale)))
        self.neurons = drawn.reshape(hidden if by_place else 1, -1, len(self.scale)).astype(np.float32)
        self.champion = drawn[:, 0].astype(np.float32)
        self.settled = np.ones(space.population, dtype=bool)

    def ask(self) -> GraphBatch:
        """Form nets by repeatedly shuffling the subpopulations, so all neurons get equally many trials."""
        wanted = self.space.population - 1
        groups, size, n_genes = self.neurons.shape
        shuffles = math.ceil(wanted / self._for_each_place)
        numbers = np.tile(np.arange(groups * size).reshape(groups, size), (shuffles, 1, 1))
        by_place = self.rng.permuted(numbers, axis=2).reshape(shuffles, self.hidden, -1)
        self._teams = by_place.swapaxes(1, 2).reshape(-1, self.hidden)[:wanted]
        genes = np.concatenate([self.champion[None], self.neurons.reshape(-1, n_genes)[self._teams]])
        weight, bias, votes = np.split(genes, [self._weights, self._weights + 1], axis=2)
        return self.template.filled(weight.reshape(len(genes), -1), np.hstack([votes.mean(1), bias[..., 0]]))

    def _genes_of(self, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """Convert the weights and biases of P nets to `[P, hidden, genes]`."""
        weight = weight.reshape(-1, self.hidden, self._weights)
        votes, own = np.split(bias.reshape(len(weight), -1), [self.space.n_outputs], axis=1)
        return np.concatenate([weight, own[..., None], votes[:, None].repeat(self.hidden, 1)], axis=2)

    def tell(self, graphs: GraphBatch, losses: np.ndarray, gradients: EdgeGradients | None = None) -> None:
        net_ranks = ranks(as_losses(losses, self.space.population))
        genes = self._genes_of(graphs.weight, graphs.bias)
        groups, size, n_genes = self.neurons.shape
        self.champion = genes[net_ranks.argmin()]
        if self.space.fitted:  # each neuron keeps the weights that it was tuned to in its best net
            order = net_ranks[1:].argsort(kind="stable")
            tried, first = np.unique(self._teams[order], return_index=True)
            self.neurons[np.divmod(tried, size)] = genes[1:][order].reshape(-1, n_genes)[first]
        # Ranks do not depend on the scale of the losses, and the logarithm makes the best nets count most.
        credit = np.log(len(net_ranks) / (net_ranks[1:] + 0.5))
        total = np.bincount(self._teams.ravel(), credit.repeat(self.hidden), groups * size)
        trials = np.bincount(self._teams.ravel(), minlength=groups * size)
        self._breed((total / np.maximum(trials, 1)).reshape(groups, size))

    def _breed(self, fitness: np.ndarray) -> None:
        """Cross each neuron of the best quarter with a better one. The offspring replace the worse half."""
        rng = self.rng
        groups, size, n_genes = self.neurons.shape
        group = np.arange(groups)[:, None]
        quarter = size // 4
        ranked = self.neurons[group, np.argsort(-fitness, kind="stable")]
        own = ranked[:, :quarter]
        mate = ranked[group, rng.integers(np.maximum(np.arange(quarter), 1), size=(groups, quarter))]
        head = np.arange(n_genes) < rng.integers(1, n_genes, size=(groups, quarter, 1))
        offspring = np.hstack([np.where(head, own, mate), np.where(head, mate, own)])
        mutated = rng.random(offspring.shape) < self.settings.mutation
        ranked[:, -2 * quarter :] = offspring + mutated * self._noise(offspring.shape)
        self.neurons = ranked

    def _noise(self, shape: tuple[int, ...]) -> np.ndarray:
        jumps = self.rng.standard_cauchy(shape).clip(-LONGEST_JUMP, LONGEST_JUMP)
        return self.settings.power * self.scale * jumps

    def refill(self) -> None:
        """Replace the neurons for each place by the champion's neuron and noisy variants of it."""
        noise = self._noise((self.hidden, self._for_each_place, len(self.scale)))
        noise[:, 0] = 0
        self.neurons = (self.champion[:, None] + noise).reshape(self.neurons.shape).astype(np.float32)

    def start_from(self, graph: Graph) -> None:
        template = self.template
        first = self.space.n_inputs
        nodes = len(self.template.activation)
        numbers = np.zeros((2, first + nodes, nodes), dtype=np.float32)
        if fits := np.array_equal(graph.activation, template.activation):
            numbers[graph.delayed * 1, graph.source, graph.target - first] = graph.weight
        weight = numbers[template.delayed * 1, template.source, template.target - first]
        if not fits or np.count_nonzero(weight) < np.count_nonzero(graph.weight):
            raise InputError(
                f"designer={self.settings.name} can start only from one layer of {self.hidden} "
                f"{self.settings.activation} neurons, such as its own winner. Use designer='neat'."
            )
        self.champion = self._genes_of(weight, graph.bias)[0]
        self.refill()


def _one_layer(space: SearchSpace, hidden: int, activation: int) -> Template:
    """Return the template of a net with one hidden layer. Its edges are in the order of the genes."""
    outputs = space.n_inputs + np.arange(space.n_outputs)
    neurons = outputs[-1] + 1 + np.arange(hidden)
    read = np.concatenate([space.profile.usable, neurons[: hidden * space.recurrent]])
    incoming = fully_connected(read, neurons)
    outgoing = fully_connected(outputs, neurons)[::-1]
    source, target = np.dstack([part.reshape(2, hidden, -1) for part in (incoming, outgoing)]).reshape(2, -1)
    delayed = np.minimum(source, target) >= neurons[0]
    codes = np.repeat([IDENTITY, activation], [space.n_outputs, hidden])
    return Template(space.n_inputs, space.n_outputs, source, target, delayed, codes)

"""Neurons that are drawn into nets of one hidden layer, credited with those nets' losses, and bred."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from neuroevo.core.errors import InputError, check_range
from neuroevo.evolve.coded.base import fully_connected
from neuroevo.evolve.population import Population, SearchSpace
from neuroevo.evolve.templates import Template, TemplateDesigner, check_edges, usual_width
from neuroevo.evolve.tuners.base import EdgeGradients
from neuroevo.nets.activations import IDENTITY, code_of
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.optim.losses import as_losses, ranks

FEWEST = 4  # neurons for each place, as a quarter of them breed
BIAS_SCALES = 0.3, 0.1  # of the first hidden and output biases
LONGEST_JUMP = 30  # of Cauchy noise, in units of its scale; among many weights, one would always be huge


@dataclass(kw_only=True)
class NeuronsDesigner(TemplateDesigner):
    # Hidden neurons in a net. None: 5, or 16 to 64 with a tuner that fits the weights; at least two for each
    # output.
    hidden: int | None = None
    activation: str = "tanh"  # the hidden neurons' activation
    trials: int = 10  # nets that a neuron joins in each generation; fewer where the population is small
    mutation: float = 0.3  # the chance that each of an offspring's weights gets Cauchy noise
    power: float = 0.3  # the scale of that noise, relative to the first weights

    def __post_init__(self) -> None:
        check_range("designer.hidden", self.hidden, 1, 1024)
        check_range("designer.trials", self.trials, 1)
        check_range("designer.mutation", self.mutation, 0, 1)
        check_range("designer.power", self.power, 0)
        code_of(self.activation)


class NeuronPopulation(Population):
    """`neurons` is `[subpopulations, neurons, genes]`. Member 0 is always the last generation's best net.

    A neuron's genes are its weights from the inputs, from the hidden places if they are recurrent, and to the
    outputs; then its bias, and its vote on each output's bias.
    """

    def __init__(
        self, settings: NeuronsDesigner, space: SearchSpace, rng: np.random.Generator, by_place: bool
    ) -> None:
        self.settings, self.space, self.rng = settings, space, rng
        inputs, n_outputs = space.profile.usable, space.n_outputs
        self.hidden = hidden = settings.hidden or usual_width(space, 5)
        fans = [len(inputs), hidden * space.recurrent, n_outputs]
        check_edges(settings.name, space.population, hidden * sum(fans), "a smaller population or layer")
        self.template = _one_layer(space, hidden, code_of(settings.activation))
        self._weights = sum(fans)
        self.scale = np.repeat(
            [len(inputs) ** -0.5, hidden**-0.5, hidden**-0.5, *BIAS_SCALES], [*fans, 1, n_outputs]
        )
        self._for_each_place = max((space.population - 1) // settings.trials, FEWEST)
        drawn = self.scale * rng.standard_normal((hidden, self._for_each_place, len(self.scale)))
        self.neurons = drawn.reshape(hidden if by_place else 1, -1, len(self.scale)).astype(np.float32)
        self.champion = drawn[:, 0].astype(np.float32)
        self.settled = np.ones(space.population, dtype=bool)

    def ask(self) -> GraphBatch:
        """Shuffling the subpopulations over and over gives all neurons equally many trials."""
        wanted, (groups, size, n_genes) = self.space.population - 1, self.neurons.shape
        shuffles = -(-wanted // self._for_each_place)
        numbers = np.tile(np.arange(groups * size).reshape(groups, size), (shuffles, 1, 1))
        by_place = self.rng.permuted(numbers, axis=2).reshape(shuffles, self.hidden, -1)
        self._teams = by_place.swapaxes(1, 2).reshape(-1, self.hidden)[:wanted]
        genes = np.concatenate([self.champion[None], self.neurons.reshape(-1, n_genes)[self._teams]])
        weight, bias, votes = np.split(genes, [self._weights, self._weights + 1], axis=2)
        return self.template.filled(weight.reshape(len(genes), -1), np.hstack([votes.mean(1), bias[..., 0]]))

    def _genes_of(self, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """`[P, hidden, genes]`, from the numbers of P nets."""
        weight = weight.reshape(-1, self.hidden, self._weights)
        votes, own = np.split(bias.reshape(len(weight), -1), [self.space.n_outputs], axis=1)
        return np.concatenate([weight, own[..., None], votes[:, None].repeat(self.hidden, 1)], axis=2)

    def tell(self, graphs: GraphBatch, losses: np.ndarray, gradients: EdgeGradients | None = None) -> None:
        places = ranks(as_losses(losses, self.space.population))
        genes, (groups, size, n_genes) = self._genes_of(graphs.weight, graphs.bias), self.neurons.shape
        self.champion = genes[places.argmin()]
        if self.space.fitted:  # each neuron keeps the weights that it was tuned to in its best net
            order = places[1:].argsort(kind="stable")
            tried, first = np.unique(self._teams[order], return_index=True)
            self.neurons[np.divmod(tried, size)] = genes[1:][order].reshape(-1, n_genes)[first]
        # Ranks ignore the scale of the losses, and their logarithm lets the best nets count most.
        credit = np.log(len(places) / (places[1:] + 0.5))
        total = np.bincount(self._teams.ravel(), credit.repeat(self.hidden), groups * size)
        trials = np.bincount(self._teams.ravel(), minlength=groups * size)
        self._breed((total / np.maximum(trials, 1)).reshape(groups, size))

    def _breed(self, fitness: np.ndarray) -> None:
        """Each of the top quarter is crossed with a better one, and the offspring replace the lower half."""
        rng, (groups, size, n_genes) = self.rng, self.neurons.shape
        group, quarter = np.arange(groups)[:, None], size // 4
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
        """For each place, the best net's neuron and noisy copies of it."""
        noise = self._noise((self.hidden, self._for_each_place, len(self.scale)))
        noise[:, 0] = 0
        self.neurons = (self.champion[:, None] + noise).reshape(self.neurons.shape).astype(np.float32)

    def start_from(self, graph: Graph) -> None:
        template, first, nodes = self.template, self.space.n_inputs, len(self.template.activation)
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

    def state_dict(self) -> dict[str, Any]:
        return {"neurons": self.neurons.copy(), "champion": self.champion.copy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.neurons, self.champion = state["neurons"].copy(), state["champion"].copy()


def _one_layer(space: SearchSpace, hidden: int, activation: int) -> Template:
    """Its edges stand neuron by neuron, in the order of the genes."""
    outputs = space.n_inputs + np.arange(space.n_outputs)
    neurons = outputs[-1] + 1 + np.arange(hidden)
    read = np.concatenate([space.profile.usable, neurons[: hidden * space.recurrent]])
    incoming, outgoing = fully_connected(read, neurons), fully_connected(outputs, neurons)[::-1]
    source, target = np.dstack([part.reshape(2, hidden, -1) for part in (incoming, outgoing)]).reshape(2, -1)
    delayed = np.minimum(source, target) >= neurons[0]
    codes = np.repeat([IDENTITY, activation], [space.n_outputs, hidden])
    return Template(space.n_inputs, space.n_outputs, source, target, delayed, codes)

"""The simple networks that an evolved first stage must beat, and their training."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.candidates.pruned_cnn import WIDTHS, fast_cnn, keep_strongest
from neuroevo.cascade.models.dense import RELU, DenseNetwork, LayerSpec, convolution, max_pool, perceptron
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.progress import Progress
from neuroevo.core.seeds import generator
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import PopulationNet
from neuroevo.runtimes.model import Model
from neuroevo.train.pruning import prune_with_adamw
from neuroevo.train.trainer import AdamW, Trainer

MLP_WIDTHS = (16, 32, 64)
PRUNED_FROM, EDGES_PER_INPUT = (192, 64), (40, 20, 10, 5)
# Filters, filters, dense units, and whether a stride takes the place of pooling, at a quarter of the MACs.
CNNS = ((4, 8, 64, True), (8, 12, 48, True), (4, 8, 64, False))
BATCH_SIZE, WEIGHT_DECAY = 128, 0.1
MLP_RATE, PRUNING_RATE, CNN_RATE, FAST_CNN_RATE = 0.005, 0.01, 0.01, 0.005
PRUNING, PLAIN = 1.5, 0.15  # the steps to each pruned size, and on the plain rows, as shares of `steps`
NARROWING = 0.6  # likewise, to each narrower CNN


class Rival(NamedTuple):
    name: str
    family: str  # linear, mlp, pruned_mlp, cnn, pruned_cnn or int8
    model: Model


def small_cnns(shape: Sequence[int], n_classes: int) -> dict[str, list[LayerSpec]]:
    cnns = {}
    for *filters, units, strided in CNNS:
        (channels, height, width), layers = shape, list[LayerSpec]()
        for count in filters:
            kernel = min(5 if min(shape[1:]) >= 16 else 3, height, width)
            height, width = height - kernel + 1, width - kernel + 1
            step = 2 if min(height, width) >= 4 else 1
            layers += [convolution(channels, count, kernel, stride=step if strided else 1)]
            layers += [RELU] if strided else [max_pool(step, ceil_mode=True), RELU]
            channels, height, width = count, -(-height // step), -(-width // step)
        name = f"{'strided ' * strided}CNN {filters[0]}-{filters[1]}-{units}"
        cnns[name] = layers + perceptron(channels * height * width, units, n_classes)
    return cnns


def as_graph(mlp: DenseNetwork) -> Graph:
    """The function of its layers, which read scaled inputs."""
    layers = [layer for layer in mlp.layers if isinstance(layer, nn.Linear)]
    n_inputs, n_outputs = layers[0].in_features, layers[-1].out_features
    # A graph numbers its nodes inputs, outputs, hidden.
    firsts = np.cumsum([n_inputs + n_outputs, *(layer.out_features for layer in layers[:-2])]).tolist()
    edges = []
    for layer, source, target in zip(layers, [0, *firsts], [*firsts, n_inputs], strict=True):
        rows, columns = np.indices(layer.weight.shape).reshape(2, -1)
        edges.append((source + columns, target + rows, layer.weight.detach().cpu().numpy().ravel()))
    bias = torch.cat([layer.bias.detach() for layer in (layers[-1], *layers[:-1])]).cpu().numpy()
    sources, targets, weights = map(np.concatenate, zip(*edges, strict=True))
    return Graph.from_edges(n_inputs, n_outputs, sources, targets, weights, bias=bias)


def _arrays(module: nn.Module) -> dict[str, np.ndarray]:
    return {name: tensor.cpu().numpy().copy() for name, tensor in module.state_dict().items()}


def _loaded(module: Any, arrays: dict[str, np.ndarray]) -> Any:
    module.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
    return module


class _SideBySide(nn.ModuleList):
    """Dense networks as a population. They share each batch, whose drawing costs as much as a step."""

    def __init__(self, networks: Sequence[DenseNetwork], centre: Tensor, scale: Tensor) -> None:
        super().__init__(networks)
        self._centre, self._scale = centre, scale

    def forward(self, scaled: Tensor) -> Tensor:
        x = scaled.view(-1, *self._centre.shape) * self._scale + self._centre  # each has its own scaling
        return torch.stack([network(x) for network in self])


@dataclass(frozen=True, kw_only=True)
class RivalTraining:
    """Each rival learns from the fallback's logits on augmented rows. Those can be too much for a small net,
    so a copy then ends on the plain rows and labels, and the validation rows choose between the two."""

    distilling: Trainer
    plain: Trainer
    validation_loss: Callable[[nn.Module], np.ndarray]  # `[P]`, of a population that reads scaled inputs
    n_classes: int
    max_macs: int  # the fallback's
    steps: int
    seed: int
    progress: Progress
    checkpoints: Checkpoints

    def rivals(self) -> Iterator[Rival]:
        shape = self.distilling.sampler.train.x.shape[1:]
        n_inputs, n_classes = math.prod(shape), self.n_classes
        mlps = {f"MLP {width}": perceptron(n_inputs, width, n_classes) for width in MLP_WIDTHS}
        for name, network in self._dense(
            "MLPs", {"linear": perceptron(n_inputs, n_classes)} | mlps, MLP_RATE
        ):
            yield Rival(name, "mlp" if name in mlps else "linear", network)
        yield from self._pruned(n_inputs)
        if len(shape) == 3:
            for name, network in self._dense("CNNs", small_cnns(shape, n_classes), CNN_RATE):
                yield Rival(name, "cnn", network)

    def pruned_cnns(self) -> Iterator[DenseNetwork]:
        """From wide to narrow. Each is cut from the one before, and so has all its training."""
        x, wide = self.distilling.sampler.train.x, None
        for widths in WIDTHS if x.ndim == 4 else ():
            name = f"pruned CNN {'-'.join(map(str, widths))}"
            net = self._untrained(name, {name: fast_cnn(x.shape[1:], widths, self.n_classes)})[name]
            population = _SideBySide([net], *self._scaling())

            def train(
                rng: np.random.Generator, wide: Any = wide, population: Any = population
            ) -> dict[str, Any]:
                if wide:
                    keep_strongest(wide, population[0], self.distilling, rng)
                steps = math.ceil(self.steps * (NARROWING if wide else 1))
                self._adamw(FAST_CNN_RATE).fit(population, steps, rng)
                ended, better = self._ended_plainly(population, FAST_CNN_RATE, rng)
                return {
                    "distilled": _arrays(population[0]),
                    "best": _arrays((ended if better else population)[0]),
                }

            state = self._once(name, train)
            wide = _loaded(net, state["distilled"])
            yield _loaded(copy.deepcopy(net), state["best"]).requires_grad_(False).eval()

    def _dense(self, step: str, layers: dict[str, list[LayerSpec]], rate: float) -> Iterator[tuple[str, Any]]:
        nets = {name: net for name, net in self._untrained(step, layers).items() if net.macs < self.max_macs}
        population = _SideBySide(list(nets.values()), *self._scaling())

        def train(rng: np.random.Generator) -> dict[str, Any]:
            self._adamw(rate).fit(population, self.steps, rng)
            ended, better = self._ended_plainly(population, rate, rng)
            for index in np.flatnonzero(better).tolist():
                population[index] = ended[index]
            return _arrays(population)

        if nets:
            _loaded(population, self._once(step, train))
        return zip(nets, population.requires_grad_(False).eval(), strict=True)

    def _pruned(self, n_inputs: int) -> Iterator[Rival]:
        """Each is cut from the one before, and so has all its training."""
        sampler, training = self.distilling.sampler, self._adamw(PRUNING_RATE)
        sizes = [edges * max(n_inputs, 2 * self.n_classes) for edges in EDGES_PER_INPUT]

        def widest(rng: np.random.Generator) -> Graph:
            wide = self._untrained("wide", {"": perceptron(n_inputs, *PRUNED_FROM, self.n_classes)})[""]
            self._adamw(MLP_RATE).fit(_SideBySide([wide], *self._scaling()), self.steps, rng)
            return as_graph(wide)

        def train(before: Graph | None, edges: int, rng: np.random.Generator) -> dict[str, Any]:
            steps = math.ceil(PRUNING * self.steps)
            graph = prune_with_adamw(before or widest(rng), edges, training, steps, rng)
            ended, better = self._ended_plainly(PopulationNet([graph], sampler.device), MLP_RATE, rng)
            return {
                "distilled": graph.state_dict(),
                "best": (ended.graphs[0] if better else graph).state_dict(),
            }

        graph = None
        for edges in (size for size in sizes if size < self.max_macs):
            state = self._once(name := f"pruned MLP {edges:,}", partial(train, graph, edges))
            graph, best = Graph(**state["distilled"]), Graph(**state["best"])
            yield Rival(name, "pruned_mlp", best.reading_raw(sampler.profile.centre, sampler.profile.scale))

    def _ended_plainly(
        self, nets: nn.Module, rate: float, rng: np.random.Generator
    ) -> tuple[Any, np.ndarray]:
        """A copy of the population, and which of its members are the better for it."""
        training = replace(self._adamw(rate / 2), trainer=self.plain)
        training.fit(ended := copy.deepcopy(nets), math.ceil(PLAIN * self.steps), rng)
        return ended, self.validation_loss(ended) < self.validation_loss(nets)

    def _once(self, step: str, train: Callable[[np.random.Generator], dict[str, Any]]) -> dict[str, Any]:
        """The state that `train` gives, or that it gave before an interruption."""
        if not (state := self.checkpoints.load(step)):
            with self.progress.phase(f"Rival {step}", 1) as advance:
                self.checkpoints.save(step, state := train(generator(self.seed, f"rival {step}")))
                advance("trained")
        return state

    def _adamw(self, rate: float) -> AdamW:
        return AdamW(self.distilling, rate, WEIGHT_DECAY, BATCH_SIZE)

    def _scaling(self) -> list[Tensor]:
        profile, x = self.distilling.sampler.profile, self.distilling.sampler.train.x
        return [x.new_tensor(array).view(x.shape[1:]) for array in (profile.centre, profile.scale)]

    def _untrained(self, step: str, layers: dict[str, list[LayerSpec]]) -> dict[str, DenseNetwork]:
        centre, scale = self._scaling()
        shape = scale.shape
        if "CNN" in step:  # a filter meets every pixel, so all of a channel share their scaling
            centre, scale = centre.mean((1, 2), keepdim=True), scale[:, :1, :1].clone()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(generator(self.seed, f"{step} weights").integers(2**62)))
            return {
                name: DenseNetwork(specs, shape, centre, scale).to(scale.device)
                for name, specs in layers.items()
            }

"""The HyperNEAT designer (Stanley, D'Ambrosio and Gauci).

NEAT evolves the CPPN, which gives the weights and the biases. The inputs feed the hidden nodes and the
outputs, and the hidden nodes feed the outputs. In a recurrent net the hidden nodes read each other, or the
outputs do if there are no hidden nodes. Redrawing shrinks the weights from a layer as that layer grows, so
that the same picture gives about the same outputs.
"""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from neuroevo.core.errors import InputError, check_choices, check_range
from neuroevo.data.inputs import InputProfile
from neuroevo.evolve.hyperneat.substrate import Layers, Substrate, coordinates
from neuroevo.evolve.loop import GraphSearch
from neuroevo.evolve.neat.designer import NeatPopulation
from neuroevo.evolve.neat.settings import NeatSettings
from neuroevo.evolve.population import Population, SearchSpace
from neuroevo.evolve.search import Problem, RowSearch, SearchSettings
from neuroevo.evolve.templates import TemplateDesigner
from neuroevo.evolve.tuners.base import EdgeGradients, Generation, SearchSize, Tuner
from neuroevo.evolve.tuners.mutation import MutationTuner
from neuroevo.nets.activation_codes import code_of
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.modules import SparseNet
from neuroevo.nets.operations import NAMES
from neuroevo.optim.state import Stateful

# A pattern needs several nodes with different activations, so CPPNs start larger and grow faster than nets.
CPPN_SEARCH: dict[str, Any] = {
    "initial_hidden": 8,
    "add_node": 0.1,
    "change_activation": 0.2,
    "delete_edge": 0.05,
    "phased": False,
}


@dataclass(kw_only=True)
class HyperNeatDesigner(TemplateDesigner):
    """Evolves a small net, the CPPN, that computes each weight from the positions of its two nodes."""

    # Where the inputs lie: a shape such as [28, 28], or coordinates from -1 to 1 for each. None: an image's
    # own shape, or else a line.
    inputs: Any = None
    outputs: Any = None  # where the outputs lie, in the same form; None: on a line
    # Where the hidden nodes lie, in the same form; 0 leaves them out. None: 6 x 6 if the inputs have several
    # axes; else a line of 5, or of 16 with a tuner that fits the weights.
    hidden: Any = None
    activation: str = "tanh"  # the hidden nodes' activation
    # The activations of the CPPN, which is the small net that gives the weights.
    cppn_activations: list[str] = field(default_factory=lambda: ["sine", "gaussian", "abs", "sigmoid"])
    threshold: float = 0.2  # there is no edge where the output of the CPPN is closer to 0 than this
    power: float = 0.5  # the largest standard deviation of a change to the CPPN's weights
    name = "hyperneat"

    def __post_init__(self) -> None:
        for name in Layers._fields:
            if (layout := getattr(self, name)) is not None:
                coordinates(f"designer.{name}", layout)
                setattr(self, name, np.asarray(layout).tolist())  # a list can be compared and printed in full
        code_of(self.activation)
        check_choices("designer.cppn_activations", self.cppn_activations, NAMES)
        check_range("designer.threshold", self.threshold, 0, 1)
        check_range("designer.power", self.power, 0)

    def check(self, tuner: Tuner, search: SearchSettings, shape: tuple[int, ...] | None = None) -> None:
        super().check(tuner, search, shape)
        if shape is not None and len(shape) == 1:  # an image may still be pooled to another size
            self._layer("inputs", shape[0])

    def search(self, problem: Problem, size: SearchSize, index: int) -> RowSearch:
        shape = list(problem.train.x.shape[1:])
        channels, *sides = shape
        own = sides if channels == 1 and sides else shape
        return GraphSearch(self if self.inputs else replace(self, inputs=own), problem, size, index)

    def population(self, space: SearchSpace, rng: np.random.Generator) -> Population:
        return HyperNeatPopulation(self, space, rng)

    def layers(self, space: SearchSpace) -> Layers:
        """Return the coordinates of all nodes."""
        inputs = self._layer("inputs", space.n_inputs)
        usual = [6, 6] if inputs.shape[1] > 1 else 16 if space.fitted else 5
        hidden = coordinates("designer.hidden", usual if self.hidden is None else self.hidden)
        return Layers(inputs, self._layer("outputs", space.n_outputs), hidden)

    def _layer(self, name: str, nodes: int) -> np.ndarray:
        layout = getattr(self, name)
        if len(layer := coordinates(f"designer.{name}", nodes if layout is None else layout)) != nodes:
            raise InputError(
                f"designer.{name} places {len(layer):,} nodes, but the nets have {nodes:,} {name}."
            )
        return layer


class HyperNeatPopulation(Stateful, Population):
    """A NEAT population of CPPNs, each of which is scored by the net that it draws.

    Tuned weights cannot be written back into a CPPN, so a tuner only helps to judge it.
    """

    saved = ("neat", "cppn")
    rebuilt: ClassVar = {"cppn": Graph}

    def __init__(self, settings: HyperNeatDesigner, space: SearchSpace, rng: np.random.Generator) -> None:
        self.settings = settings
        self.space = space
        self.rng = rng
        self.layers = settings.layers(space)
        self.substrate = self._substrate(self.layers, space.profile.usable, space.population)
        cppns = SearchSpace(
            profile=InputProfile.unknown(self.substrate.queries.shape[1]),
            n_outputs=self.substrate.n_outputs,
            population=space.population,
            generations=space.generations,
            fitted=False,
        )
        neat = NeatSettings(activations=settings.cppn_activations, **CPPN_SEARCH)
        self.neat = NeatPopulation(neat, cppns, rng)
        self._mutation = MutationTuner(power=settings.power)
        self.settled = np.ones(space.population, dtype=bool)
        self.cppn: Graph | None = None  # the best CPPN of the last generation

    def _substrate(self, layers: Layers, usable: np.ndarray, nets: int) -> Substrate:
        activation = code_of(self.settings.activation)
        return Substrate(layers, usable, activation, self.space.recurrent, nets, self.layers)

    def ask(self) -> GraphBatch:
        generation = Generation(self.neat.ask(), self.neat.settled, 0)
        self._cppns = self._mutation.tune(generation, None, self.rng).graphs
        return self.substrate.drawn_by(self._cppns, self.settings.threshold)

    def tell(self, graphs: GraphBatch, losses: np.ndarray, gradients: EdgeGradients | None = None) -> None:
        self.neat.tell(self._cppns, losses)
        self.cppn = self._cppns[int(np.argsort(losses, kind="stable")[0])]

    def redrawn(self, inputs: Any = None, outputs: Any = None, hidden: Any = None) -> SparseNet:
        """Return the net that the best CPPN draws for other node positions, such as a finer resolution.

        Each argument has the form of the designer's setting of that name. None leaves that layer as it is.
        """
        if self.cppn is None:
            raise InputError("There is no fittest CPPN yet. Call ask() and tell() first.")
        given = {"inputs": inputs, "outputs": outputs, "hidden": hidden}
        changed = {name: coordinates(name, layout) for name, layout in given.items() if layout is not None}
        for name, layer in changed.items():
            before = getattr(self.layers, name)
            if layer.shape[1] != before.shape[1] or not (len(layer) and len(before)):
                raise InputError(
                    f"{name} must have nodes, on as many axes as in the search. It had {len(before):,} on "
                    f"{before.shape[1]}, and this has {len(layer):,} on {layer.shape[1]}."
                )
        usable = np.arange(len(changed["inputs"])) if "inputs" in changed else self.space.profile.usable
        substrate = self._substrate(self.layers._replace(**changed), usable, 1)
        return SparseNet(substrate.drawn_by(GraphBatch.of([self.cppn]), self.settings.threshold)[0].pruned())

    def refresh(self, keep_best: bool) -> None:
        self.neat.refresh(keep_best)

    def record(self) -> dict[str, Any]:
        return {"species": self.neat.record()["species"], "cppn_edges": self.cppn.macs if self.cppn else 0}

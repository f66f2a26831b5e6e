"""NEAT's settings."""

from dataclasses import dataclass, field, replace
from typing import Any

from neuroevo.core.errors import InputError, check_range
from neuroevo.evolve.population import SearchSpace
from neuroevo.nets.activations import code_of

# What None stands for: with blind weight mutation (AccNEAT's rates), and with a tuner that fits the weights.
AUTOMATIC: dict[str, tuple[float, float]] = {
    "max_depth": (8, 2),
    "add_edge": (0.3, 0.8),
    "add_node": (0.01, 0.8),
    "delete_edge": (0.3, 0.8),
    "delete_node": (0.01, 0.3),
    "batch_share": (0.0, 0.15),
    "crossover": (0.75, 0.25),
    "phase_margin": (1.0, 2.0),
    "prune_patience": (5, 2),
}
# Without a tuner, an evolution strategy evolves each species' weights, and offspring are few.
UNTUNED = {
    "initial_hidden": 2,
    "max_depth": 2,
    "add_edge": 0.3,
    "add_node": 1.0,
    "delete_edge": 0.2,
    "batch_share": 0.15,
}
ALSO_UNTUNED = ("max_hidden", "max_edges", "activations", "species", "stagnation")
SPECIES_SIZE = 100
CHANCES = ("add_edge", "add_node", "delete_edge", "delete_node", "toggle", "change_activation", "crossover")


@dataclass(kw_only=True)
class NeatSettings:
    # Hidden nodes at the start. None: 1; with a tuner that fits the weights 16 to 64, or to 672 on large
    # data; without a tuner 2.
    initial_hidden: int | None = None
    max_hidden: int = 1024  # the most hidden nodes in a genome
    max_edges: int = 60_000  # the most edges in a genome, so that a generation's time is bounded
    max_depth: int | None = None  # the most hidden nodes on one path
    # New nodes get the first activation; a mutation picks any.
    activations: list[str] = field(default_factory=lambda: ["relu", "tanh", "sigmoid", "abs"])

    add_edge: float | None = None  # the chance that an offspring gains edges
    add_node: float | None = None  # the chance that it gains nodes
    delete_edge: float | None = None  # the chance that it loses edges
    delete_node: float | None = None  # the chance that it loses nodes
    toggle: float = 0.02  # the chance that it has edges switched on or off
    change_activation: float = 0.03  # the chance that it has activations changed
    crossover: float | None = None  # the chance that it has two parents
    batch_share: float | None = None  # a mutation adds this share of the genome, or deletes half as much

    compatibility: float = 1.0  # the distance within which a genome belongs to a species
    # `compatibility` moves to keep this many species; 0 fixes it. None: up to 10, by population.
    species: int | None = None
    excess_weight: float = 1.0  # in that distance, the weight of excess genes
    disjoint_weight: float = 1.0  # in that distance, the weight of disjoint genes
    difference_weight: float = 0.4  # in that distance, the weight of differences between shared genes
    survival: float = 0.4  # the share of a species that may breed
    stagnation: int = 15  # generations without progress after which a species gets no offspring

    phased: bool = True  # grow and prune in turns; else every mutation is open all the time
    phase_margin: float | None = None  # pruning starts when mean complexity is this share above its floor
    prune_patience: int | None = None  # generations without a fall in complexity that end pruning

    def __post_init__(self) -> None:
        for name in (*CHANCES, "batch_share", "survival"):
            check_range(f"designer.{name}", getattr(self, name), 0, 1)
        for name in ("max_edges", "max_depth", "stagnation", "prune_patience"):
            check_range(f"designer.{name}", getattr(self, name), 1)
        distances = ("compatibility", "excess_weight", "disjoint_weight", "difference_weight")
        for name in (*distances, "max_hidden", "species", "phase_margin"):
            check_range(f"designer.{name}", getattr(self, name), 0)
        check_range("designer.initial_hidden", self.initial_hidden, 0, self.max_hidden)
        if not self.activations:
            raise InputError("designer.activations must name at least one activation.")
        for name in self.activations:
            code_of(name)

    def check_untuned(self) -> None:
        for name, default in vars(NeatSettings()).items():
            if getattr(self, name) != default and name not in (*UNTUNED, *ALSO_UNTUNED):
                raise InputError(f"designer.{name} has an effect only with a tuner, such as tuner=mutation.")

    def resolved(self, space: SearchSpace) -> Any:
        """These settings with a number for every None."""
        automatic: dict[str, Any] = {name: values[space.fitted] for name, values in AUTOMATIC.items()}
        inputs = len(space.profile.usable)
        hidden = max(min(inputs, 672) if space.large else min(inputs // 10, 64), 16) if space.fitted else 1
        automatic["initial_hidden"] = hidden
        automatic["species"] = min(max(space.population // 8, 2), 10)
        if not space.tuned:
            automatic |= UNTUNED | {"species": min(max(space.population // SPECIES_SIZE, 1), 10)}
        automatic["initial_hidden"] = min(automatic["initial_hidden"], self.max_hidden)
        return replace(
            self, **{name: value for name, value in automatic.items() if getattr(self, name) is None}
        )

"""The settings of NEAT, and their defaults for each kind of tuner."""

from dataclasses import dataclass, field, replace
from typing import Any

from neuroevo.core.errors import InputError, check_range
from neuroevo.evolve.population import SearchSpace
from neuroevo.nets.activation_codes import code_of

# The two values that None stands for. The first is for random weight mutation, with the rates of AccNEAT. The
# second is for a tuner that fits the weights.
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
# The defaults without a tuner. A strategy then evolves the weights of each species, and offspring are rare.
UNTUNED = {
    "initial_hidden": 2,
    "max_depth": 2,
    "add_edge": 0.3,
    "add_node": 1.0,
    "delete_edge": 0.2,
    "batch_share": 0.15,
}
# The other settings that have an effect without a tuner.
ALSO_UNTUNED = ("max_hidden", "max_edges", "activations", "species", "stagnation")
SPECIES_SIZE = 100  # without a tuner, there is one species for this many members
CHANCES = ("add_edge", "add_node", "delete_edge", "delete_node", "toggle", "change_activation", "crossover")


@dataclass(kw_only=True)
class NeatSettings:
    """The limits on genomes, the chances of mutations, and the rules for species."""

    # Hidden nodes at the start. None: 1 with weight mutation, 2 without a tuner, and with a tuner that fits
    # the weights 16 to 64, or up to 672 on large data.
    initial_hidden: int | None = None
    max_hidden: int = 1024  # the most hidden nodes in a genome
    max_edges: int = 60_000  # the most edges in a genome, so that a generation's time is bounded
    max_depth: int | None = None  # the most hidden nodes on one path
    # New nodes get the first activation; a mutation picks any. Without a tuner, noise or memory, this default
    # list also has gaussian and sine.
    activations: list[str] = field(default_factory=lambda: ["relu", "tanh", "sigmoid", "abs"])

    add_edge: float | None = None  # the chance that an offspring gains edges
    add_node: float | None = None  # the chance that an offspring gains nodes
    delete_edge: float | None = None  # the chance that an offspring loses edges
    delete_node: float | None = None  # the chance that an offspring loses nodes
    toggle: float = 0.02  # the chance that edges of an offspring are switched on or off
    change_activation: float = 0.03  # the chance that activations of an offspring change
    crossover: float | None = None  # the chance that an offspring has two parents
    batch_share: float | None = None  # a mutation adds this share of the genome, or deletes half as much

    compatibility: float = 1.0  # the distance within which a genome belongs to a species
    # `compatibility` moves to keep this many species; 0 fixes it. None: up to 10, by population.
    species: int | None = None
    excess_weight: float = 1.0  # the weight of excess genes in the distance between genomes
    disjoint_weight: float = 1.0  # the weight of disjoint genes in the distance between genomes
    difference_weight: float = 0.4  # the weight of differences between shared genes in that distance
    survival: float = 0.4  # the share of a species that may breed
    stagnation: int = 15  # generations without progress after which a species gets no offspring

    phased: bool = True  # grow and prune in turns; if false, every mutation is possible at any time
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
        """Refuse settings that would have no effect without a tuner."""
        for name, default in vars(NeatSettings()).items():
            if getattr(self, name) != default and name not in (*UNTUNED, *ALSO_UNTUNED):
                raise InputError(f"designer.{name} has an effect only with a tuner, such as tuner=mutation.")

    def resolved(self, space: SearchSpace) -> Any:
        """Return these settings with each None replaced by its default for this search."""
        automatic: dict[str, Any] = {name: values[space.fitted] for name, values in AUTOMATIC.items()}
        inputs = len(space.profile.usable)
        hidden = max(min(inputs, 672) if space.large else min(inputs // 10, 64), 16) if space.fitted else 1
        automatic["initial_hidden"] = hidden
        automatic["species"] = min(max(space.population // 8, 2), 10)
        if not space.tuned:
            automatic |= UNTUNED | {"species": min(max(space.population // SPECIES_SIZE, 1), 10)}
        automatic["initial_hidden"] = min(automatic["initial_hidden"], self.max_hidden)
        missing = {name: value for name, value in automatic.items() if getattr(self, name) is None}
        return replace(self, **missing)

"""The settings of the tree search."""

from dataclasses import dataclass, field, replace

from neuroevo.core.errors import check_choice, check_choices, check_range
from neuroevo.gp.operators import CROSSOVERS, INITIALISATIONS, MUTATIONS
from neuroevo.optim.adaptation import Adaptations
from neuroevo.optim.selection import SELECTIONS


@dataclass(kw_only=True)
class GPOperators:
    """Each offspring draws one selection, one crossover and one mutation from the lists."""

    max_depth: int = 6  # the greatest depth of a tree
    initial_depth: int = 3  # the depth of the first trees; never more than max_depth
    initialisation: str = "half_and_half"  # how the first trees are made: half_and_half, full or grow
    # The selections that offspring draw from.
    selections: list[str] = field(default_factory=lambda: list(SELECTIONS))
    # The crossovers that they draw from.
    crossovers: list[str] = field(default_factory=lambda: list(CROSSOVERS))
    mutations: list[str] = field(default_factory=lambda: list(MUTATIONS))  # the mutations that they draw from
    elite_share: float = 0.2  # the share of the parents that compete with the offspring; at least one does
    node_penalty: float = 0.0  # added to the loss for each node
    distinct_losses: bool = False  # keep one tree of each loss; for smooth losses, where a tie means a twin
    adaptations: Adaptations = field(default_factory=Adaptations)

    def __post_init__(self) -> None:
        check_range("max_depth", self.max_depth, 1)
        check_range("initial_depth", self.initial_depth, 1)
        check_choice("initialisation", self.initialisation, INITIALISATIONS)
        check_range("elite_share", self.elite_share, 0, 1)
        check_range("node_penalty", self.node_penalty, 0)
        for name, known in (("selections", SELECTIONS), ("crossovers", CROSSOVERS), ("mutations", MUTATIONS)):
            check_choices(name, getattr(self, name), known)

    def sized(self, population_size: int) -> "GPConfig":
        return replace(GPConfig(**vars(self)), population_size=population_size)


@dataclass(kw_only=True)
class GPConfig(GPOperators):
    population_size: int = 100  # trees in each generation

    def __post_init__(self) -> None:
        check_range("population_size", self.population_size, 2)
        super().__post_init__()

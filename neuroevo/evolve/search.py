"""The interfaces of searches and of the designers that start them, and the settings that they share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from neuroevo.core.errors import check_choice, check_range
from neuroevo.core.ranks import Ranks
from neuroevo.core.seeds import generator
from neuroevo.data.augment import Augment
from neuroevo.data.inputs import InputProfile
from neuroevo.data.rows import Rows
from neuroevo.evolve.evaluator import RowEvaluator
from neuroevo.evolve.fitness import Fitness
from neuroevo.evolve.tuners.base import SearchSize, Tuner
from neuroevo.nets.graph import Graph
from neuroevo.optim.state import Stateful
from neuroevo.train.distillation import TeacherLogits
from neuroevo.train.sampler import Sampler

LARGE = 5_000_000  # from this many training values on, one long search beats several short ones


@dataclass(kw_only=True)
class SelectionSettings:
    """Instance selection scores nets on a changing subset of the rows, which favours the hard ones."""

    # Score nets on a changing share of the rows. None: with tuners that use no gradients, on up to
    # search.fitness_rows rows that are not augmented.
    enabled: bool | None = None
    share: float = 0.15  # the share of each class that is drawn, and at least 256 rows
    period: int | None = None  # generations between draws; None: 50, or a tenth of a short run

    def __post_init__(self) -> None:
        check_range("search.instance_selection.share", self.share, 1e-6, 1)
        check_range("search.instance_selection.period", self.period, 1)


@dataclass(kw_only=True)
class SearchSettings:
    """The size of the searches, and what they minimise. None means a default that suits the tuner and the
    data.
    """

    population: int | None = None  # nets in each generation, and plans in the search over plans
    generations: int | None = None  # generations of each search, including the search over plans
    # fitness, or random as a baseline: it tries as many nets or plans without selection, and keeps the best.
    selection: str = "fitness"
    restarts: int | None = None  # independent searches for each designer; all their champions compete
    # Rounds of pruning, each of which halves the best net. None: with designer=conv, down to 100 edges for
    # each output; else 4 with distillation, and 0 without.
    halvings: int | None = None
    fitness_rows: int = 16_384  # the most rows on which a generation is scored
    min_significance: float = 0.0  # inputs whose significance, from 0 to 1, is lower are left out
    augment: bool = True  # false: only the fallback sees augmented samples; tiny nets cannot fit them
    edge_cost: float = 0.02  # without a fallback, what each edge adds to the loss summed over all rows
    # What each input that a net reads adds to that loss. None: 0, but for the GA and GP designers without a
    # fallback it is more than a column of noise would gain.
    input_cost: float | None = None
    instance_selection: SelectionSettings = field(default_factory=SelectionSettings)

    def __post_init__(self) -> None:
        check_range("search.population", self.population, 2, 100_000)
        check_choice("search.selection", self.selection, ("fitness", "random"))
        for name in ("generations", "restarts", "fitness_rows"):
            check_range(f"search.{name}", getattr(self, name), 1)
        check_range("search.min_significance", self.min_significance, 0, 1)
        check_range("search.halvings", self.halvings, 0)
        check_range("search.edge_cost", self.edge_cost, 0)
        check_range("search.input_cost", self.input_cost, 0)

    def size(self, default: SearchSize) -> SearchSize:
        """Return the size of the search, with `default` for the settings that are None."""
        return SearchSize(*(getattr(self, name) or value for name, value in default._asdict().items()))


@dataclass(frozen=True, kw_only=True)
class Problem:
    """The data, the fitness and the settings that all searches of one fit share."""

    train: Rows
    validation: Rows
    profile: InputProfile
    fitness: Fitness
    tuner: Tuner
    settings: SearchSettings = field(default_factory=SearchSettings)
    augment: Augment = field(default_factory=Augment)
    teacher: TeacherLogits | None = None
    fallback_edges: int = 0  # a net with this many edges would cost as much as the fallback
    least_edges: int = 0  # pruning a net below this size would save almost nothing
    certified: bool = False  # whether the nets are meant as stages of a certified cascade
    of_classes: bool = True  # whether the teacher's scores are the logits of classes
    seed: int = 0
    ranks: Ranks = field(default_factory=Ranks)

    @property
    def large(self) -> bool:
        """Whether there is enough data to train a large net from the start."""
        return self.train.x.numel() >= LARGE

    def evaluator(self) -> RowEvaluator:
        """Create the evaluator of one search."""
        sampler = Sampler(self.train, self.profile, self.augment, self.teacher, self.of_classes)
        return RowEvaluator(sampler, self.validation, self.fitness, self.ranks)


class Search(Stateful, ABC):
    """A search that runs step by step, and can be saved and continued after any step.

    Attributes:
        name: The name of its designer.
        steps: The number of steps so far.
    """

    def __init__(self, name: str, seed: int) -> None:
        self.name = name
        self.seed = seed
        self.steps = 0

    def step(self) -> dict[str, Any] | None:
        """Take the next step, and return its row of the history if it has one."""
        row = self._step()
        self.steps += 1
        return row and {"step": self.steps, **row}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"generation": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.steps = state["generation"]

    @abstractmethod
    def champions(self) -> list[Graph]:
        """Return the nets that the search has chosen, smallest first. They read scaled inputs."""

    @abstractmethod
    def _step(self) -> dict[str, Any] | None: ...


class RowSearch(Search):
    """A search on the rows of a `Problem`: `generations` steps of evolution, then `pruning_rounds` steps.

    All ranks take each step together. The state of rank 0 is complete, and continues on any number of ranks.
    """

    generations: int
    pruning_rounds: int
    only_trains = False  # whether nothing in it evolves

    def __init__(self, name: str, problem: Problem, index: int) -> None:
        """`index` tells this search apart from the other searches of the same fit."""
        super().__init__(name, seed=int(generator(problem.seed, "search", index).integers(2**62)))
        self.settings = problem.settings
        self.ranks = problem.ranks
        self.tuner = problem.tuner.for_restart(index)
        self.evaluator = problem.evaluator()

    def _step(self) -> dict[str, Any] | None:
        rng = generator(self.seed, "generation", self.steps)
        row = self._evolve(rng) if self.steps < self.generations else self._prune(rng)
        evaluations = self.evaluator.counter.collect(self.ranks)
        return row and {**row, "row_evaluations": evaluations}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"evaluations": self.evaluator.counter.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.evaluator.counter.count = state["evaluations"] * self.ranks.leads

    @abstractmethod
    def _evolve(self, rng: np.random.Generator) -> dict[str, Any]: ...

    @abstractmethod
    def _prune(self, rng: np.random.Generator) -> dict[str, Any] | None: ...


class Designer(ABC):
    """A method that designs nets. It holds only settings, and starts the searches that do the work."""

    selects_inputs: ClassVar[bool] = False  # whether reading an input is penalised when there is no fallback
    name: ClassVar[str] = "custom"  # shown in the history and the report

    def check(self, tuner: Tuner, search: SearchSettings, shape: tuple[int, ...] | None = None) -> None:  # noqa: B027
        """Refuse settings that it cannot work with. `shape` is the shape of one input, if known."""

    def search_size(self, problem: Problem) -> SearchSize:
        """Return the default size of its searches."""
        return problem.tuner.search_size(problem.large, problem.teacher is not None)

    def searches(self, problem: Problem) -> list[RowSearch]:
        """Create all its searches for a problem, one for each restart."""
        size = problem.settings.size(self.search_size(problem))
        return [self.search(problem, size, index) for index in range(size.restarts)]

    @abstractmethod
    def search(self, problem: Problem, size: SearchSize, index: int) -> RowSearch:
        """Create the search with this index."""

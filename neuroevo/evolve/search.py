"""What every designer and search is: their settings, what they are given, and the steps of a search."""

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
from neuroevo.evolve.serving import Serving
from neuroevo.evolve.tuners.base import SearchSize, Tuner
from neuroevo.nets.graph import Graph
from neuroevo.train.distillation import TeacherLogits
from neuroevo.train.sampler import Sampler

LARGE = 5_000_000  # training values, from which one long search does better than several short ones


@dataclass(kw_only=True)
class SelectionSettings:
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
    """None is chosen from the tuner and the size of the data."""

    population: int | None = None  # nets in each generation; with designer=conv, whole cascades
    generations: int | None = None  # generations of each search; designer=conv has none unless you ask
    # fitness, or random as a control: as many trials in the same space, of which the best is kept.
    selection: str = "fitness"
    restarts: int | None = None  # independent searches for each designer, whose champions share one pool
    # Rounds of pruning, each of which halves the best net. None: with designer=conv, down to 100 edges for
    # each output; else 4 with distillation, and 0 without.
    halvings: int | None = None
    fitness_rows: int = 16_384  # the most rows that score a generation
    min_significance: float = 0.0  # inputs of a lower significance, from 0 to 1, are left out
    augment: bool = True  # false: only the fallback sees augmented rows, which the smallest nets cannot fit
    edge_cost: float = 0.02  # without a fallback: what an edge adds to the loss summed over all rows
    # What an input that is read adds to that loss. None: for the GA and GP designers without a fallback, more
    # than a column of noise gains; else 0.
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
        return SearchSize(*(getattr(self, name) or value for name, value in default._asdict().items()))


@dataclass(frozen=True, kw_only=True)
class Problem:
    """What the searches of one fit are given."""

    train: Rows
    validation: Rows
    profile: InputProfile
    fitness: Fitness
    tuner: Tuner
    settings: SearchSettings = field(default_factory=SearchSettings)
    augment: Augment = field(default_factory=Augment)
    teacher: TeacherLogits | None = None
    fallback_edges: int = 0  # the size of a net that would cost as much as the fallback
    least_edges: int = 0  # a smaller net would save next to nothing more
    serving: Serving | None = None  # in a certified cascade
    seed: int = 0
    ranks: Ranks = field(default_factory=Ranks)

    @property
    def certified(self) -> bool:
        return self.serving is not None

    @property
    def large(self) -> bool:
        return self.train.x.numel() >= LARGE

    def evaluator(self) -> RowEvaluator:
        sampler = Sampler(self.train, self.profile, self.augment, self.teacher)
        return RowEvaluator(sampler, self.validation, self.fitness, self.ranks)


class Search(ABC):
    """It takes `generations` steps of evolution, then `pruning_rounds` steps, and can stop after any.

    All ranks take each step. Rank 0's state is the whole state, and continues on any number of ranks.
    """

    generations: int
    pruning_rounds: int
    only_trains = False  # whether nothing in it evolves
    remark: str | None = None  # for the user, before it starts

    def __init__(self, name: str, problem: Problem, index: int) -> None:
        """`name` is the designer's, and `index` tells this search from the others of its fit."""
        self.name, self.settings, self.ranks = name, problem.settings, problem.ranks
        self.tuner, self.evaluator = problem.tuner.for_restart(index), problem.evaluator()
        self.seed, self.steps = int(generator(problem.seed, "search", index).integers(2**62)), 0

    def step(self) -> dict[str, Any] | None:
        """Gives its row of the history, if it has one."""
        rng = generator(self.seed, "generation", self.steps)
        row = self._evolve(rng) if self.steps < self.generations else self._prune(rng)
        self.steps, evaluations = self.steps + 1, self.evaluator.counter.collect(self.ranks)
        return row and {"step": self.steps, **row, "row_evaluations": evaluations}

    def state_dict(self) -> dict[str, Any]:
        return {"generation": self.steps, "evaluations": self.evaluator.counter.count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["generation"]
        self.evaluator.counter.count = state["evaluations"] * self.ranks.leads

    @abstractmethod
    def champions(self) -> list[Graph]:
        """The best net of each size, after the tuner's last effort. They read scaled inputs."""

    @abstractmethod
    def _evolve(self, rng: np.random.Generator) -> dict[str, Any]: ...

    @abstractmethod
    def _prune(self, rng: np.random.Generator) -> dict[str, Any] | None: ...


class Designer(ABC):
    """Settings that start searches."""

    selects_inputs: ClassVar[bool] = False  # whether, without a fallback, each input that is read has a price
    name: ClassVar[str] = "custom"  # in the history and the report

    def check(self, tuner: Tuner, search: SearchSettings, shape: tuple[int, ...] | None = None) -> None:  # noqa: B027
        """Refuse, before any training, what it cannot work with. `shape` is that of an input, once known."""

    def search_size(self, problem: Problem) -> SearchSize:
        """The defaults of the search settings."""
        return problem.tuner.search_size(problem.large, problem.teacher is not None)

    def searches(self, problem: Problem) -> list[Search]:
        size = problem.settings.size(self.search_size(problem))
        return [self.search(problem, size, index) for index in range(size.restarts)]

    @abstractmethod
    def search(self, problem: Problem, size: SearchSize, index: int) -> Search:
        """The search with this number, before its first step."""

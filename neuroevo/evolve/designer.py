"""What every designer is: settings that start searches."""

from abc import ABC, abstractmethod
from typing import ClassVar

from neuroevo.evolve.search import Problem, Search, SearchSettings
from neuroevo.evolve.tuners.base import SearchSize, Tuner


class Designer(ABC):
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

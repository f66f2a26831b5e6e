"""Running the searches of a fit, each from wherever an interrupted run left it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.progress import Advance, Progress
from neuroevo.core.torch_state import overridden
from neuroevo.evolve.search import Problem, RowSearch
from neuroevo.nets.graph import Graph


class Searches:
    """Call `evolve`, `prune` and `champions`, in that order."""

    def __init__(
        self, searches: list[RowSearch], problem: Problem, progress: Progress, checkpoints: Checkpoints
    ) -> None:
        self.problem, self._progress, self._checkpoints = problem, progress, checkpoints
        self.searches = searches
        self.names = tuple(dict.fromkeys(search.name for search in self.searches))
        self._states = [self._restored(index, search) for index, search in enumerate(self.searches)]

    def _restored(self, index: int, search: RowSearch) -> dict[str, Any]:
        """Its `history`, with its `evolution` or, once it has ended, its `champions`."""
        state = self.problem.ranks.first(lambda: self._checkpoints.load(f"search{index + 1}"))
        if state and state["history"][0]["part"] != f"{search.name} {index + 1}":
            self._progress.say(
                f"Another designer began this run, so its search begins again with {search.name}."
            )
            state = None
        if state and "evolution" in state:
            search.load_state_dict(state["evolution"])
        return state or {"history": []}

    def _save(self, index: int, **state: Any) -> None:
        self._states[index] = {"history": self._states[index]["history"], **state}
        self._checkpoints.save(f"search{index + 1}", self._states[index])

    def evolve(self) -> None:
        title = "Training" if all(search.only_trains for search in self.searches) else "Evolution"
        self._advance(f"{title} ({', '.join(self.names)})", lambda search: range(search.generations))

    def prune(self) -> None:
        if any(search.pruning_rounds for search in self.searches):
            self._advance("Pruning", lambda one: range(one.generations, one.generations + one.pruning_rounds))

    def _advance(self, title: str, steps_of: Callable[[RowSearch], range]) -> None:
        with self._phase(title, sum(len(steps_of(search)) for search in self.searches)) as advance:
            for index, search in enumerate(self.searches):
                history = self._states[index]["history"]
                for step in steps_of(search):
                    if step == search.steps and "champions" not in self._states[index]:
                        if row := search.step():
                            history.append({"part": f"{search.name} {index + 1}", **row})
                        self._save(index, evolution=search.state_dict())
                    self._progress.log(history)
                    advance(_status(history[step]) if step < len(history) else "retrained after each cut")

    def champions(self) -> list[Graph]:
        """Of all searches. They read the task's inputs as they come."""
        with self._phase("Last tuning", len(self.searches)) as advance:
            for index, search in enumerate(self.searches):
                if "champions" not in self._states[index]:
                    graphs = [graph.state_dict() for graph in search.champions()]
                    self._save(
                        index, champions=graphs, evaluations=search.evaluator.counter.collect(search.ranks)
                    )
                advance(f"champions: {len(self._states[index]['champions'])}")
        profile = self.problem.profile
        graphs = [graph for state in self._states for graph in state["champions"]]
        return [Graph(**graph).reading_raw(profile.centre, profile.scale) for graph in graphs]

    @property
    def history(self) -> list[dict[str, Any]]:
        return [row for state in self._states for row in state["history"]]

    @property
    def row_evaluations(self) -> int:
        return sum(state["evaluations"] for state in self._states)

    @contextmanager
    def _phase(self, title: str, total: int) -> Iterator[Advance]:
        with (
            self._progress.phase(title, total) as advance,
            # On a card, handing each small backward pass to another thread costs more than running it.
            torch.autograd.set_multithreading_enabled(False),
            overridden(torch.backends.cudnn, deterministic=True, benchmark=False),  # one seed, one result
        ):
            yield advance


def _status(row: dict[str, Any]) -> str:
    phase = f"{row['phase']}: " if "phase" in row else ""
    if "stages" in row:
        return f"{phase}the best cascade has stages of {row['stages']} edges"
    return f"{phase}best {row['best_macs']:,} edges, validation loss {row['validation_loss']:.4f}"

"""Running the searches of a fit, with checkpoints from which an interrupted run continues."""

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
    """All the searches of one fit. Call `evolve`, `prune` and `champions`, in that order."""

    def __init__(
        self, searches: list[RowSearch], problem: Problem, progress: Progress, checkpoints: Checkpoints
    ) -> None:
        self.problem = problem
        self._progress = progress
        self._checkpoints = checkpoints
        self.searches = searches
        self.names = tuple(dict.fromkeys(search.name for search in self.searches))
        self._states = [self._restored(index, search) for index, search in enumerate(self.searches)]

    def _restored(self, index: int, search: RowSearch) -> dict[str, Any]:
        """Restore a search from its checkpoint, if there is one, and return the saved state.

        The state has the `history`, and either the `evolution` or, once the search has ended, the
        `champions`.
        """
        state = self.problem.ranks.first(lambda: self._checkpoints.load(f"search{index + 1}"))
        if state and state["history"][0]["part"] != f"{search.name} {index + 1}":
            message = f"Another designer began this run, so its search begins again with {search.name}."
            self._progress.say(message)
            state = None
        if state and any("stages" in row for row in state["history"]):  # of a GA over whole cascades
            self._progress.say("An earlier neuroevo began this run, so its search begins again.")
            state = None
        if state and "evolution" in state:
            search.load_state_dict(state["evolution"])
        return state or {"history": []}

    def _save(self, index: int, **state: Any) -> None:
        self._states[index] = {"history": self._states[index]["history"], **state}
        self._checkpoints.save(f"search{index + 1}", self._states[index])

    def evolve(self) -> None:
        """Run the generations of every search."""
        title = "Training" if all(search.only_trains for search in self.searches) else "Evolution"
        self._advance(f"{title} ({', '.join(self.names)})", lambda search: range(search.generations))

    def prune(self) -> None:
        """Run the pruning rounds of the searches that have any."""
        if any(search.pruning_rounds for search in self.searches):
            self._advance("Pruning", _pruning_steps)

    def _advance(self, title: str, steps_of: Callable[[RowSearch], range]) -> None:
        """Run these steps of each search, and save after each. Steps already done are only shown."""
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
        """Finish the searches, and return their best networks, with the input scaling folded in."""
        with self._phase("Last tuning", len(self.searches)) as advance:
            for index, search in enumerate(self.searches):
                if "champions" not in self._states[index]:
                    graphs = [graph.state_dict() for graph in search.champions()]
                    evaluations = search.evaluator.counter.collect(search.ranks)
                    self._save(index, champions=graphs, evaluations=evaluations)
                advance(f"champions: {len(self._states[index]['champions'])}")
        profile = self.problem.profile
        graphs = [graph for state in self._states for graph in state["champions"]]
        return [Graph(**graph).reading_raw(profile.centre, profile.scale) for graph in graphs]

    @property
    def history(self) -> list[dict[str, Any]]:
        """The records of every step, for one search after another."""
        return [row for state in self._states for row in state["history"]]

    @property
    def row_evaluations(self) -> int:
        """How many times a network was run on a row. It is known only after `champions`."""
        return sum(state["evaluations"] for state in self._states)

    @contextmanager
    def _phase(self, title: str, total: int) -> Iterator[Advance]:
        with (
            self._progress.phase(title, total) as advance,
            # On a GPU, handing each small backward pass to another thread costs more than running it.
            torch.autograd.set_multithreading_enabled(False),
            overridden(torch.backends.cudnn, deterministic=True, benchmark=False),  # one seed, one result
        ):
            yield advance


def _pruning_steps(search: RowSearch) -> range:
    return range(search.generations, search.generations + search.pruning_rounds)


def _status(row: dict[str, Any]) -> str:
    phase = f"{row['phase']}: " if "phase" in row else ""
    return f"{phase}best {row['best_macs']:,} edges, validation loss {row['validation_loss']:.4f}"

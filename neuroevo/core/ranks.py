"""The processes of one run, and how they share work. One process alone needs no process group.

All ranks make the same calls on their `Ranks`, in the same order. Machines may round differently, so whatever
decides those calls must be exact, or be the result of one of them.
"""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import accumulate, pairwise, product
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from neuroevo.core.errors import InputError

Work = TypeVar("Work")
Result = TypeVar("Result")
RELAY_GAIN = 1.1  # handing jobs on has its cost, so it must promise this much


class LostRankError(ConnectionError):
    def __init__(self) -> None:
        super().__init__("Another process of this run has stopped.")


class _Refusal(NamedTuple):
    message: str


class Ranks:
    """Rank 0 leads. Work that is given to a rank sees this object as one process, so calls may be nested."""

    def __init__(self, group: Any = None, local_rank: int = 0) -> None:
        """`group` is a gloo group, in which a rank that waits uses no CPU."""
        self.group, self.local_rank = group, local_rank
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        self._refused = False

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def first(self, work: Callable[[], Result]) -> Result:
        """Rank 0 does `work`, and all get its result."""
        leads = self.leads
        return self.gather(lambda: work() if leads else None)[0]  # type: ignore[return-value]

    def gather(self, work: Callable[[], Result]) -> list[Result]:
        """Each rank does `work`, and all get every result, by rank."""
        with self.alone():
            result = work()
        results = self._exchange(result)
        for rank, one in enumerate(results):
            if isinstance(one, _Refusal):
                self._refused = True
                raise InputError(f"On rank {rank}: {one.message}" if rank else one.message)
        return results

    def map(
        self, work: Callable[[Work], Result], jobs: Sequence[Work], costs: Sequence[int] | None = None
    ) -> list[Result]:
        """`[work(job) for job in jobs]`, with each job done by one rank. `costs` balance the shares."""
        costs = [1] * len(jobs) if costs is None else costs
        return self.map_shares(lambda share: [work(jobs[index]) for index in share], costs)

    def map_shares(self, work: Callable[[list[int]], Sequence[Result]], costs: Sequence[int]) -> list[Result]:
        """Like `map`, for jobs best done together: `work` turns a share of their positions into results.

        The same costs give the same shares. Rank 0 always has one, and an empty one is skipped.
        """
        share = _shares(costs, self.size)[self.rank]
        done = self.gather(lambda: dict(zip(share, work(share) if share else [], strict=True)))
        results = {index: result for part in done for index, result in part.items()}
        return [results[index] for index in range(len(costs))]

    def relay(
        self, advance: Callable[[Work, float], Work], jobs: Sequence[Work], costs: Sequence[int]
    ) -> list[Work]:
        """Like `map`, for jobs that can pause: `advance` takes one on until that share of it is done.

        Three whole jobs on two ranks take the time of two. If one changes hands half-way, they take 1.5.
        """
        whole = max(sum(costs[index] for index in share) for share in _shares(costs, self.size))
        if whole <= RELAY_GAIN * max([sum(costs) / self.size, *costs]):
            return self.map(lambda job: advance(job, 1), jobs, costs)
        jobs = list(jobs)

        def run(legs: dict[int, float]) -> dict[int, Work]:
            return {index: advance(jobs[index], share) for index, share in legs.items()}

        for round_ in _rounds(costs, self.size):
            for part in self.gather(partial(run, round_[self.rank])):
                for index, job in part.items():
                    jobs[index] = job
        return jobs

    def lead(self, work: Callable[[Callable[..., Result]], object], joint: Callable[..., Result]) -> None:
        """Rank 0 does `work(joint)`, and the others join in each call that it makes to `joint`."""
        if not self.leads:
            while (arguments := self.first(lambda: None)) is not None:
                joint(*arguments)
            return
        work(lambda *arguments: joint(*self.first(lambda: arguments)))
        self.first(lambda: None)

    def in_turn(self, work: Callable[[], Result]) -> Result:
        """This rank's own result. Rank 0 goes first, then one on each other machine, then the rest."""
        turn, results = 0 if self.leads else 2 if self.local_rank else 1, []
        for now in range(3):
            self.gather((lambda: results.append(work())) if now == turn else lambda: None)
        return results[0]

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Within it, this rank does all of the work that it asks for."""
        place = self.rank, self.size
        self.rank, self.size = 0, 1
        try:
            yield
        finally:
            self.rank, self.size = place

    def refuse(self, message: str) -> None:
        """Have the others raise `message` from their next call, and wait for them to get here too."""
        with suppress(LostRankError):
            if not self._refused:
                self._exchange(_Refusal(message))
            self._exchange(None)  # torchrun stops all ranks once one has gone, and rank 0 has to tidy up

    def _exchange(self, value: Any) -> list[Any]:
        """The only collective, so a refusal fits wherever the others are waiting."""
        if self.size == 1:
            return [value]
        own = torch.frombuffer(bytearray(pickle.dumps(value, protocol=5)), dtype=torch.uint8)
        lengths = [torch.zeros(1, dtype=torch.int64) for _ in range(self.size)]
        try:
            dist.all_gather(lengths, torch.tensor([len(own)]), self.group)
            parts = [own if rank == self.rank else own.new_empty(int(n)) for rank, n in enumerate(lengths)]
            for rank, part in enumerate(parts):
                dist.broadcast(part, rank, self.group)
        except RuntimeError as error:
            raise LostRankError from error
        return [value if part is own else pickle.loads(part.numpy().data) for part in parts]


def _shares(costs: Sequence[int], size: int) -> list[list[int]]:
    """Dearest first, each job goes to the rank that has least to do."""
    shares: list[list[int]] = [[] for _ in range(size)]
    loads = [0] * size
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        rank = loads.index(min(loads))
        shares[rank].append(index)
        loads[rank] += costs[index]
    return [sorted(share) for share in shares]


def _rounds(costs: Sequence[int], size: int) -> Iterator[list[dict[int, float]]]:
    """For each round and rank: its jobs, and the share of each that is done when the round ends.

    McNaughton's rule: the jobs, end to end, are cut into equal lanes. One that is cut begins at the head of
    the later lane, and a round ends there, so that the earlier lane can take it over.
    """
    spans = list(pairwise(accumulate((size * max(cost, 1) for cost in costs), initial=0)))
    lane = max(spans[-1][1] // size, *(end - start for start, end in spans))
    stops = sorted({0, lane, *(end % lane for start, end in spans if start // lane < end // lane)})
    done = [0] * len(costs)
    for early, late in pairwise(stops):
        round_: list[dict[int, float]] = [{} for _ in range(size)]
        for rank, (index, (start, end)) in product(range(size), enumerate(spans)):
            if (leg := min(end, rank * lane + late) - max(start, rank * lane + early)) > 0:
                done[index] += leg
                round_[rank][index] = done[index] / (end - start)
        yield round_

"""The processes (*ranks*) of one run, and how they share work. A single process needs no process group.

All ranks must make the same calls on their `Ranks`, in the same order. Machines may round differently, so
whatever decides those calls must be exact, or be the result of one of these calls.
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
RELAY_GAIN = 1.1  # moving jobs between ranks takes time, so it must promise at least this speed-up


class LostRankError(ConnectionError):
    """Raised on the remaining ranks when one has stopped."""

    def __init__(self) -> None:
        super().__init__("Another process of this run has stopped.")


class _Refusal(NamedTuple):
    """Sent in place of a result by a rank that met bad input."""

    message: str


class Ranks:
    """Shares work among the processes of a run. Rank 0 leads.

    While a rank does work that it was given, this object behaves as a single process, so calls may be nested.

    Args:
        group: A gloo process group, in which a waiting rank uses no CPU. None means a single process.
        local_rank: This process's rank on its own machine.
    """

    def __init__(self, group: Any = None, local_rank: int = 0) -> None:
        self.group = group
        self.local_rank = local_rank
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        self._refused = False

    @property
    def leads(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    def first(self, work: Callable[[], Result]) -> Result:
        """Run `work` on rank 0 alone, and return its result on every rank."""
        leads = self.leads
        return self.gather(lambda: work() if leads else None)[0]  # type: ignore[return-value]

    def gather(self, work: Callable[[], Result]) -> list[Result]:
        """Run `work` on every rank, and return all the results, ordered by rank, on every rank."""
        with self.alone():
            result = work()
        results = self._exchange(result)
        for rank, reply in enumerate(results):
            if isinstance(reply, _Refusal):
                self._refused = True
                raise InputError(f"On rank {rank}: {reply.message}" if rank else reply.message)
        return results

    def map(
        self, work: Callable[[Work], Result], jobs: Sequence[Work], costs: Sequence[int] | None = None
    ) -> list[Result]:
        """Return `[work(job) for job in jobs]` on every rank, with each job done by one rank.

        The jobs' relative `costs` are used to give all ranks about the same load.
        """
        costs = [1] * len(jobs) if costs is None else costs
        return self.map_shares(lambda share: [work(jobs[index]) for index in share], costs)

    def map_shares(self, work: Callable[[list[int]], Sequence[Result]], costs: Sequence[int]) -> list[Result]:
        """Like `map`, for jobs that are best done together.

        `work` takes the indices of one rank's jobs, and returns their results. It is not called for an empty
        share. The same costs always give the same shares.
        """
        share = _shares(costs, self.size)[self.rank]
        done = self.gather(lambda: dict(zip(share, work(share) if share else [], strict=True)))
        results = {index: result for part in done for index, result in part.items()}
        return [results[index] for index in range(len(costs))]

    def relay(
        self, advance: Callable[[Work, float], Work], jobs: Sequence[Work], costs: Sequence[int]
    ) -> list[Work]:
        """Like `map`, for jobs that can be paused and moved to another rank.

        `advance(job, share)` continues a job until that share of it is done, and returns the job. Three equal
        jobs on two ranks take the time of two. If one of them moves half-way through, they take only 1.5.
        """
        without_moving = max(sum(costs[index] for index in share) for share in _shares(costs, self.size))
        if without_moving <= RELAY_GAIN * max([sum(costs) / self.size, *costs]):
            return self.map(lambda job: advance(job, 1), jobs, costs)
        jobs = list(jobs)

        def run(targets: dict[int, float]) -> dict[int, Work]:
            return {index: advance(jobs[index], share) for index, share in targets.items()}

        for assignments in _rounds(costs, self.size):
            for part in self.gather(partial(run, assignments[self.rank])):
                for index, job in part.items():
                    jobs[index] = job
        return jobs

    def lead(self, work: Callable[[Callable[..., Result]], object], joint: Callable[..., Result]) -> None:
        """Run `work(joint)` on rank 0. Whenever it calls `joint`, all ranks call it with its arguments."""
        if not self.leads:
            while (arguments := self.first(lambda: None)) is not None:
                joint(*arguments)
            return
        work(lambda *arguments: joint(*self.first(lambda: arguments)))
        self.first(lambda: None)

    def in_turn(self, work: Callable[[], Result]) -> Result:
        """Run `work` on every rank, and return this rank's result.

        Rank 0 goes first, then one rank on each other machine, and then the rest. A download therefore
        happens once on each machine.
        """
        turn = 0 if self.leads else 2 if self.local_rank else 1
        results = []
        for now in range(3):
            self.gather((lambda: results.append(work())) if now == turn else lambda: None)
        return results[0]

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Inside the block, behave as a single process, so this rank does all the work it asks for."""
        rank_and_size = self.rank, self.size
        self.rank, self.size = 0, 1
        try:
            yield
        finally:
            self.rank, self.size = rank_and_size

    def refuse(self, message: str) -> None:
        """Make the other ranks raise an InputError with `message`, and wait until they have done so."""
        with suppress(LostRankError):
            if not self._refused:
                self._exchange(_Refusal(message))
            self._exchange(None)  # torchrun stops all ranks once one exits, and rank 0 has to clean up first

    def _exchange(self, value: Any) -> list[Any]:
        """Send `value` to all ranks, and return every rank's value.

        This is the only collective operation, so a refusal arrives wherever the other ranks are waiting.
        """
        if self.size == 1:
            return [value]
        sent = torch.frombuffer(bytearray(pickle.dumps(value, protocol=5)), dtype=torch.uint8)
        lengths = [torch.zeros(1, dtype=torch.int64) for _ in range(self.size)]
        try:
            dist.all_gather(lengths, torch.tensor([len(sent)]), self.group)
            parts = [sent if rank == self.rank else sent.new_empty(int(n)) for rank, n in enumerate(lengths)]
            for rank, part in enumerate(parts):
                dist.broadcast(part, rank, self.group)
        except RuntimeError as error:
            raise LostRankError from error
        return [value if part is sent else pickle.loads(part.numpy().data) for part in parts]


def _shares(costs: Sequence[int], size: int) -> list[list[int]]:
    """Return the indices of each rank's jobs. From the most expensive on, each goes to the idlest rank."""
    shares: list[list[int]] = [[] for _ in range(size)]
    loads = [0] * size
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        rank = loads.index(min(loads))
        shares[rank].append(index)
        loads[rank] += costs[index]
    return [sorted(share) for share in shares]


def _rounds(costs: Sequence[int], size: int) -> Iterator[list[dict[int, float]]]:
    """Yield, for each round and rank, its jobs and the share of each that is done when the round ends.

    This is McNaughton's rule. The jobs are laid end to end and cut into equal lanes, one for each rank. A job
    that is cut starts at the beginning of the later lane. A round ends where that piece ends, so that the
    rank of the earlier lane can finish the job.
    """
    spans = list(pairwise(accumulate((size * max(cost, 1) for cost in costs), initial=0)))
    lane = max(spans[-1][1] // size, *(end - start for start, end in spans))
    stops = sorted({0, lane, *(end % lane for start, end in spans if start // lane < end // lane)})
    done = [0] * len(costs)
    for early, late in pairwise(stops):
        assignments: list[dict[int, float]] = [{} for _ in range(size)]
        for rank, (index, (start, end)) in product(range(size), enumerate(spans)):
            if (overlap := min(end, rank * lane + late) - max(start, rank * lane + early)) > 0:
                done[index] += overlap
                assignments[rank][index] = done[index] / (end - start)
        yield assignments

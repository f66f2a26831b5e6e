"""Playing episodes with a whole population, in this process or shared among workers and ranks."""

import signal
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor

from neuroevo.control.environments import Environment, EnvironmentCopies, Episodes, VectorEnvironment
from neuroevo.control.policy import InputScaling
from neuroevo.core.errors import InputError
from neuroevo.core.ranks import Ranks
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.modules import PopulationNet

MAX_COPIES = 64  # of an environment in one process; more would only take memory
SECONDS_BEFORE_WORKERS = 3  # they take as long to start, which a shorter search would not repay
IDLE_SECONDS = 60  # after which a worker ends, so that none outlives a run that was killed

# From unscaled inputs `[members, episodes, inputs]` and a state to outputs and the next state.
Actor = Callable[[np.ndarray, Any], tuple[np.ndarray, Any]]
Job = tuple[InputScaling, GraphBatch, Sequence[int], int | None]


class Played(NamedTuple):
    returns: np.ndarray  # [members, episodes]
    lengths: np.ndarray

    @property
    def steps(self) -> int:
        return int(self.lengths.sum())


def play(
    episodes: Episodes, actor: Actor, members: int, seeds: Sequence[int], limit: int | None = None
) -> Played:
    """Each member plays each seed's episode, for `limit` steps at most. Only those up to its end count."""
    inputs, state, size = episodes.reset(members, seeds), None, members * len(seeds)
    live, returns, lengths = np.ones(size, bool), np.zeros(size), np.zeros(size, np.int64)
    for _ in range(limit or episodes.environment.time_limit):
        outputs, state = actor(inputs.reshape(members, len(seeds), -1), state)
        inputs, rewards, ended = episodes.step(outputs.reshape(size, -1), live)
        returns += np.where(live, rewards, 0)
        lengths += live
        live &= ~ended
        if not np.isfinite(inputs).all():  # `Policy.act` would refuse it, so the episode has no return
            broken = live & ~np.isfinite(inputs).all(1)
            returns[broken] = np.nan
            live &= ~broken
        if not live.any():
            break
    return Played(returns.reshape(members, -1), lengths.reshape(members, -1))


def play_nets(
    episodes: Episodes,
    scaling: InputScaling,
    graphs: GraphBatch,
    seeds: Sequence[int],
    limit: int | None = None,
) -> Played:
    """Each of the `graphs` plays each seed's episode."""
    nets = PopulationNet(graphs)
    return play(episodes, lambda inputs, state: nets.step(scaling(inputs), state), len(graphs), seeds, limit)


class Rollouts:
    """Nets in, returns out. A return depends on its net and its seed alone, whichever process plays it."""

    def __init__(self, environment: Environment, ranks: Ranks, workers: int) -> None:
        self.environment, self._ranks, self._workers = environment, ranks, workers
        self.copies, self.vector = EnvironmentCopies(environment), VectorEnvironment(environment)
        self._seconds, self._pool = 0.0, None

    def on_copies(
        self, scaling: InputScaling, graphs: GraphBatch, seeds: Sequence[int], limit: int | None = None
    ) -> Played:
        """All ranks call it together. Each job is some members' turn at some of the episodes."""
        start, shares = time.perf_counter(), self._ranks.size * self._ranks.first(self._busy_workers)
        count = shares * -(-len(graphs) * len(seeds) // (shares * MAX_COPIES))
        rows = np.array_split(np.arange(len(graphs)), min(count, len(graphs)))
        columns = np.array_split(np.array(seeds), min(-(-count // len(rows)), len(seeds)))
        jobs = [(scaling, graphs.take(row), column.tolist(), limit) for row in rows for column in columns]
        parts = self._ranks.map_shares(lambda share: self._run([jobs[at] for at in share]), [1] * len(jobs))
        grid = [parts[start : start + len(columns)] for start in range(0, len(parts), len(columns))]
        self._seconds += time.perf_counter() - start
        return Played(*(np.block([[part[at] for part in row] for row in grid]) for at in range(2)))

    def _busy_workers(self) -> int:
        return self._workers if self._seconds >= SECONDS_BEFORE_WORKERS else 1

    def _run(self, jobs: list[Job]) -> list[Played]:
        if self._busy_workers() == 1:
            return [play_nets(self.copies, *job) for job in jobs]
        pool = self._pool = self._pool or ProcessPoolExecutor(
            self._workers,
            timeout=IDLE_SECONDS,
            initializer=_start_worker,
            initargs=(self.environment,),
            env={"OMP_NUM_THREADS": "1"},
        )
        try:
            return [future.result() for future in [pool.submit(_play_in_worker, job) for job in jobs]]
        except BrokenProcessPool as error:
            raise InputError(
                f"A process that played {self.environment.spec.id} has died. Continue with task.workers=1."
            ) from error

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()
        self.copies.close()
        self.vector.close()


_copies: list[EnvironmentCopies] = []  # a worker's


def _start_worker(environment: Environment) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the run, which then ends its workers
    _copies.append(EnvironmentCopies(environment))


def _play_in_worker(job: Job) -> Played:
    return play_nets(_copies[0], *job)

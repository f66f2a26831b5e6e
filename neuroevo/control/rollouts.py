"""Playing episodes with a whole population, in this process or shared among workers and ranks."""

import math
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor

from neuroevo.control.environments import Environment, EnvironmentInstances, Episodes, VectorEnvironment
from neuroevo.control.policy import InputScaling
from neuroevo.core.errors import InputError
from neuroevo.core.ranks import Ranks
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.modules import PopulationNet

MAX_INSTANCES = 64  # the most environment instances in one process; more would only take memory
SECONDS_BEFORE_WORKERS = 3  # workers take this long to start, so a shorter search does not use them
IDLE_SECONDS = 60  # an idle worker ends after this time, so that none outlives a run that was killed

# Maps unscaled [members, episodes, inputs] inputs and a state to the outputs and the next state.
Actor = Callable[[np.ndarray, Any], tuple[np.ndarray, Any]]
Job = tuple[InputScaling, GraphBatch, Sequence[int], int | None]


class Played(NamedTuple):
    """The results of the episodes of a population."""

    returns: np.ndarray  # [members, episodes]
    lengths: np.ndarray  # [members, episodes]

    @property
    def steps(self) -> int:
        """The total number of environment steps."""
        return int(self.lengths.sum())


def play(
    episodes: Episodes, actor: Actor, members: int, seeds: Sequence[int], limit: int | None = None
) -> Played:
    """Let each member play the episode of each seed, for at most `limit` steps."""
    inputs = episodes.reset(members, seeds)
    state = None
    size = members * len(seeds)
    live = np.ones(size, bool)
    returns = np.zeros(size)
    lengths = np.zeros(size, np.int64)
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
    """Let each graph play the episode of each seed, for at most `limit` steps."""
    nets = PopulationNet(graphs)
    return play(episodes, lambda inputs, state: nets.step(scaling(inputs), state), len(graphs), seeds, limit)


class Rollouts:
    """Plays the episodes of nets, in worker processes if that is faster.

    A return depends only on its net and its seed, and not on the process that plays it.
    """

    def __init__(self, environment: Environment, ranks: Ranks, workers: int) -> None:
        self.environment = environment
        self._ranks = ranks
        self._workers = workers
        self.instances = EnvironmentInstances(environment)
        self.vector = VectorEnvironment(environment)
        self._seconds = 0.0
        self._pool = None

    def on_instances(
        self, scaling: InputScaling, graphs: GraphBatch, seeds: Sequence[int], limit: int | None = None
    ) -> Played:
        """Let each graph play the episode of each seed, on separate environment instances.

        All ranks must call it together. The work is split into jobs, each with some of the graphs and some of
        the seeds.
        """
        start = time.perf_counter()
        shares = self._ranks.size * self._ranks.first(self._busy_workers)
        count = shares * math.ceil(len(graphs) * len(seeds) / (shares * MAX_INSTANCES))
        rows = np.array_split(np.arange(len(graphs)), min(count, len(graphs)))
        columns = np.array_split(np.array(seeds), min(math.ceil(count / len(rows)), len(seeds)))
        jobs = [(scaling, graphs.take(row), column.tolist(), limit) for row in rows for column in columns]
        parts = self._ranks.map_shares(lambda share: self._run([jobs[i] for i in share]), [1] * len(jobs))
        grid = [parts[first : first + len(columns)] for first in range(0, len(parts), len(columns))]
        self._seconds += time.perf_counter() - start
        returns = np.block([[part.returns for part in row] for row in grid])
        return Played(returns, np.block([[part.lengths for part in row] for row in grid]))

    def _busy_workers(self) -> int:
        return self._workers if self._seconds >= SECONDS_BEFORE_WORKERS else 1

    def _run(self, jobs: list[Job]) -> list[Played]:
        if self._busy_workers() == 1:
            return [play_nets(self.instances, *job) for job in jobs]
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
        """End the workers and close the environments."""
        if self._pool:
            self._pool.shutdown()
        self.instances.close()
        self.vector.close()


_instances: list[EnvironmentInstances] = []  # a worker process keeps its environments here


def _start_worker(environment: Environment) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C goes to the run, which then ends its workers
    _instances.append(EnvironmentInstances(environment))


def _play_in_worker(job: Job) -> Played:
    return play_nets(_instances[0], *job)

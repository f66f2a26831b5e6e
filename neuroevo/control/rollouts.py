"""Sharing the episodes of a population among worker processes and ranks."""

import math
import signal
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor

from neuroevo.control.environments import Environment, EnvironmentInstances, VectorEnvironment
from neuroevo.control.module_policy import PolicyModule
from neuroevo.control.playing import Played, play_nets
from neuroevo.control.policy import InputScaling
from neuroevo.core.errors import InputError
from neuroevo.core.ranks import Ranks

MAX_INSTANCES = 64  # the most environment instances in one process; more would only take memory
SECONDS_BEFORE_WORKERS = 3  # workers take this long to start, so a shorter search does not use them
IDLE_SECONDS = 60  # an idle worker ends after this time, so that none outlives a run that was killed
MODULE_JOB = 8  # the most members, and the most seeds, in one job of a user's module

Job = tuple[InputScaling, Any, Sequence[int], int | None, np.ndarray | None]


class Rollouts:
    """Plays the episodes of nets, in worker processes if that is faster.

    A return depends only on its net and its seed, and not on the process that plays it.
    """

    def __init__(
        self, environment: Environment, ranks: Ranks, workers: int, module: PolicyModule | None = None
    ) -> None:
        self.environment = environment
        self.module = module
        self._ranks = ranks
        self._workers = workers
        self.instances = EnvironmentInstances(environment)
        self.vector = VectorEnvironment(environment)
        self._seconds = 0.0
        self._pool = None

    def on_instances(
        self,
        scaling: InputScaling,
        members: Any,
        seeds: Sequence[int],
        limit: int | None = None,
        noise: np.ndarray | None = None,
    ) -> Played:
        """Do what `play_nets` does, on separate environment instances.

        All ranks must call it together. The work is split into jobs, each with some of the nets and some of
        the seeds.
        """
        start = time.perf_counter()
        n_rows, n_columns = self._grid(len(members), len(seeds))
        rows = np.array_split(np.arange(len(members)), n_rows)
        columns = np.array_split(np.array(seeds), n_columns)
        jobs = [
            (scaling, members.take(row), column.tolist(), limit, None if noise is None else noise[row])
            for row in rows
            for column in columns
        ]
        parts = self._ranks.map_shares(lambda share: self._run([jobs[i] for i in share]), [1] * len(jobs))
        grid = [parts[first : first + n_columns] for first in range(0, len(parts), n_columns)]
        self._seconds += time.perf_counter() - start
        returns = np.block([[part.returns for part in row] for row in grid])
        lengths = np.block([[part.lengths for part in row] for row in grid])
        trajectories = [
            trajectory
            for row, members_of_row in zip(grid, rows, strict=True)
            for member in range(len(members_of_row))
            for part, column in zip(row, columns, strict=True)
            for trajectory in part.trajectories[member * len(column) : (member + 1) * len(column)]
        ]
        return Played(returns, lengths, trajectories)

    def _grid(self, members: int, episodes: int) -> tuple[int, int]:
        """Return into how many parts the nets and the seeds are split."""
        # The rounding of a module may depend on the size of its batch, so the workers must not decide that.
        if self.module:
            return math.ceil(members / MODULE_JOB), math.ceil(episodes / MODULE_JOB)
        shares = self._ranks.size * self._ranks.first(self._busy_workers)
        count = shares * math.ceil(members * episodes / (shares * MAX_INSTANCES))
        rows = min(count, members)
        return rows, min(math.ceil(count / rows), episodes)

    def _busy_workers(self) -> int:
        return self._workers if self._seconds >= SECONDS_BEFORE_WORKERS else 1

    def _run(self, jobs: list[Job]) -> list[Played]:
        if self._busy_workers() == 1:
            return [play_nets(self.instances, *job, self.module) for job in jobs]
        pool = self._pool = self._pool or ProcessPoolExecutor(
            self._workers,
            timeout=IDLE_SECONDS,
            initializer=_start_worker,
            initargs=(self.environment, self.module),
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


_kept: list[Any] = []  # a worker process keeps its environments and the user's module here


def _start_worker(environment: Environment, module: PolicyModule | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C goes to the run, which then ends its workers
    _kept.extend([EnvironmentInstances(environment), module])


def _play_in_worker(job: Job) -> Played:
    return play_nets(_kept[0], *job, _kept[1])

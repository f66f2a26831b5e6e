"""Scoring nets one by one with a user's Python function, in this process or in several."""

import multiprocessing
import os
import random
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any

import numpy as np
import torch
from joblib.externals import loky
from torch import nn

import neuroevo.core.forking  # noqa: F401 (it makes PyTorch's threads safe to fork)
from neuroevo.core.errors import InputError
from neuroevo.evolve.encoding import Encoding, Member
from neuroevo.nets.activation_codes import OWN
from neuroevo.nets.activations import add_activation
from neuroevo.optim.losses import as_columns

NetFitness = Callable[[Any], Any]
Score = tuple[np.ndarray, np.ndarray]  # one net's [K] losses and [D] measures


class FitnessWorkers:
    """Calls a fitness function for each member. With more than one worker, processes share the members."""

    def __init__(self, fitness: NetFitness, encoding: Encoding, workers: int) -> None:
        self._task = (fitness, encoding)
        self._pool: Any = None
        if workers == 1:
            return
        start = {"initializer": _start_worker, "initargs": (self._task, dict(OWN))}
        if sys.platform == "linux" and not torch.cuda.is_initialized():
            # A forked worker starts at once, and the fitness need not be pickled. CUDA does not survive it.
            self._pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), **start)  # type: ignore[call-overload]
        else:
            self._pool = loky.ProcessPoolExecutor(workers, **start)

    def scores(self, members: Sequence[Member], seeds: Sequence[int]) -> list[Score]:
        """Return the score of each member. A worker seeds its global generators with the member's seed."""
        if self._pool is None:
            return [_score(*self._task, member) for member in members]
        jobs = [self._pool.submit(_score_in_worker, *job) for job in zip(members, seeds, strict=True)]
        try:
            return [job.result() for job in jobs]
        except BrokenExecutor as error:
            raise InputError("A process that ran the fitness has died. Try workers=1 to see why.") from error
        finally:
            for job in jobs:
                job.cancel()

    def close(self) -> None:
        """End the workers."""
        if self._pool:
            self._pool.shutdown()


def _score(fitness: NetFitness, encoding: Encoding, member: Member) -> Score:
    net: nn.Module = encoding.single(member).requires_grad_(False)
    result = fitness(net)
    given = result if isinstance(result, Mapping) else {"loss": result}
    is_pair = (
        isinstance(result, tuple) and len(result) == 2 and len(np.shape(result[1])) > len(np.shape(result[0]))
    )
    if is_pair or result is None or set(given) - {"measures"} != {"loss"}:
        raise InputError(
            "The fitness must return a loss, a list of losses, or a dict with the keys loss and measures, "
            f"not {result!r:.60}."
        )
    rows = {key: as_columns([value], 1, f"the fitness's {key}")[0] for key, value in given.items()}
    return rows["loss"], rows.get("measures", np.empty(0))


def joined_scores(scores: Sequence[Score]) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the `[P, K]` losses of a generation, and its `[P, D]` measures if it has any.

    A fitness may return a single NaN for a net that failed, whatever it returns for the others.
    """
    failed = [len(losses) == 1 and not len(measures) and np.isnan(losses[0]) for losses, measures in scores]
    usual = scores[int(np.argmin(failed))]
    blank = (usual[0] * np.nan, usual[1] * np.nan)
    scores = [blank if has_failed else score for score, has_failed in zip(scores, failed, strict=True)]
    if len({(len(losses), len(measures)) for losses, measures in scores}) > 1:
        raise InputError("The fitness must return the same number of losses and measures for every net.")
    losses, measures = map(np.stack, zip(*scores, strict=True))
    return losses, measures if measures.size else None


_task: list[Any] = []  # a worker keeps the fitness and the encoding here


def _start_worker(task: tuple[NetFitness, Encoding], activations: dict[str, Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C goes to the search, which then ends its workers
    threading.Thread(target=_end_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    for name, function in activations.items():
        add_activation(name, function)
    _task[:] = task


def _end_with_parent() -> None:
    """End this worker if its search is killed, as it would otherwise wait for ever."""
    parent = os.getppid()
    while os.getppid() == parent:
        threading.Event().wait(1)
    os._exit(1)


def _score_in_worker(member: Member, seed: int) -> Score:
    # Every worker begins with the same generators, and would otherwise repeat the noise of the others.
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    torch.default_generator.manual_seed(seed)
    return _score(_task[0], _task[1], member)

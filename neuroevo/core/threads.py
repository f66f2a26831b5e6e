"""Keeping PyTorch's threads from spinning while other programs want the cores.

A thread that waits for another spins for milliseconds. That is fastest on a quiet machine, but on a busy one
it uses up the time that the other needs. GNU OpenMP reads its wait policy only when it is loaded, and fewer
threads would round sums differently. It does stop spinning whenever it manages more threads than there are
cores, even if they sleep, so a team of sleeping threads is kept for as long as the machine is busy.
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

INTERVAL = 0.1  # seconds between two looks
BUSY = 0.1  # the share of its time that the run waits for a core, above which the machine is busy
PATIENCE = 10  # quiet looks in a row, after which threads spin again


@contextmanager
def sharing_cores() -> Iterator[None]:
    """It does nothing outside Linux, or if the user has chosen how threads wait."""
    chosen = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & set(os.environ)
    statistics = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
    if chosen or torch.get_num_threads() == 1 or not statistics.exists():
        yield
        return
    stop = threading.Event()
    watcher = threading.Thread(target=_watch, args=(_busy_looks(statistics, stop),), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        stop.set()
        watcher.join()


def _watch(looks: Iterator[bool]) -> None:
    def while_busy() -> None:
        _gather_team()  # which ends with the thread that gathered it
        quiet = 0
        for busy in looks:
            if (quiet := 0 if busy else quiet + 1) == PATIENCE:
                return

    while any(looks):
        holder = threading.Thread(target=while_busy, daemon=True)
        holder.start()
        holder.join()


def _busy_looks(statistics: Path, stop: threading.Event) -> Iterator[bool]:
    before, then = _seconds_waited(statistics), time.monotonic()
    while not stop.wait(INTERVAL):
        waited, now = _seconds_waited(statistics), time.monotonic()
        yield waited - before > BUSY * (now - then)
        before, then = waited, now


def _seconds_waited(statistics: Path) -> float:
    """By a thread that was ready to run, but had no core."""
    return int(statistics.read_bytes().split()[1]) / 1e9


def _gather_team() -> None:
    with suppress(AttributeError):  # a PyTorch without OpenMP
        openmp = ctypes.CDLL(torch._C.__file__)  # a library finds the symbols of those that it links to
        openmp.GOMP_parallel(openmp.omp_get_thread_num, None, (os.cpu_count() or 1) + 1, 0)

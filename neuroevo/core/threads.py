"""Keeping PyTorch's threads from spinning while other programs need the cores.

An OpenMP thread that waits for another spins for milliseconds. That is fastest on a quiet machine, but on a
busy one it uses up the time that the other thread needs. GNU OpenMP reads its wait policy only when it is
loaded, and using fewer threads would change how sums are rounded. But it does stop spinning whenever it
manages more threads than there are cores, even if they sleep. So a team of sleeping threads is kept for as
long as the machine is busy.
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

INTERVAL = 0.1  # the seconds between two measurements of the load
BUSY = 0.1  # the machine is busy if the run waits for a core for more than this share of its time
PATIENCE = 10  # threads spin again after this many quiet measurements in a row


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Inside the block, stop PyTorch's threads from spinning whenever the machine is busy.

    This does nothing outside Linux, or if the user has chosen how OpenMP's threads wait.
    """
    chosen = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & set(os.environ)
    statistics = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
    if chosen or torch.get_num_threads() == 1 or not statistics.exists():
        yield
        return
    stop = threading.Event()
    watcher = threading.Thread(target=_watch, args=(_busy_readings(statistics, stop),), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        stop.set()
        watcher.join()


def _watch(readings: Iterator[bool]) -> None:
    """Keep a team of sleeping threads from each busy reading until PATIENCE quiet ones follow each other."""

    def hold_team() -> None:
        _start_team()  # the team ends with the thread that started it
        n_quiet = 0
        for is_busy in readings:
            n_quiet = 0 if is_busy else n_quiet + 1
            if n_quiet == PATIENCE:
                return

    while any(readings):
        holder = threading.Thread(target=hold_team, daemon=True)
        holder.start()
        holder.join()


def _busy_readings(statistics: Path, stop: threading.Event) -> Iterator[bool]:
    """Yield whether the machine was busy in each INTERVAL, until `stop` is set."""
    last_waited = _seconds_waited(statistics)
    last_time = time.monotonic()
    while not stop.wait(INTERVAL):
        waited = _seconds_waited(statistics)
        now = time.monotonic()
        yield waited - last_waited > BUSY * (now - last_time)
        last_waited, last_time = waited, now


def _seconds_waited(statistics: Path) -> float:
    """Return how long the thread of this schedstat file has been ready to run without a core."""
    return int(statistics.read_bytes().split()[1]) / 1e9


def _start_team() -> None:
    with suppress(AttributeError):  # a PyTorch without OpenMP
        openmp = ctypes.CDLL(torch._C.__file__)  # a library finds the symbols of those that it links to
        openmp.GOMP_parallel(openmp.omp_get_thread_num, None, (os.cpu_count() or 1) + 1, 0)

"""Timing one call of a model on one CPU core, in a way that other running programs hardly affect."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter, process_time

import torch

ROUNDS = 7  # the most calls after the first
TIME_LIMIT = 1.0  # the seconds after which no further call is made
WAITING = 20  # if wall time is this many times CPU time, the call waits for something, such as a server


@contextmanager
def one_thread() -> Iterator[None]:
    """Limit PyTorch to one thread. On a busy machine, threads spend CPU time waiting for each other."""
    threads = torch.get_num_threads()
    if threads == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def seconds_of(call: Callable[[], object], enough: float = 0.0) -> float:
    """Return the shortest time of several calls, and stop early once it is under `enough` seconds.

    This is CPU time, unless the call mostly waits. Then it is wall time.
    """
    least_wall = least_cpu = float("inf")
    deadline = perf_counter() + TIME_LIMIT
    for number in range(ROUNDS + 1):
        wall, cpu = perf_counter(), process_time()
        call()
        wall, cpu = perf_counter() - wall, process_time() - cpu
        least_wall = min(least_wall, wall)
        # Other threads add to the CPU time, and Windows counts it in steps that a short call can miss.
        least_cpu = min(least_cpu, cpu or wall, wall)
        seconds = least_wall if least_wall > WAITING * least_cpu else least_cpu
        if seconds < enough or (number and perf_counter() > deadline):
            break
    return seconds

"""The time of a model's call on one core, read so that other programs hardly change it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter, process_time

import torch

ROUNDS, TIME_LIMIT = 7, 1.0  # the most calls after the first, and the seconds after which no more are made
WAITING = 20  # a call whose wall time is so many times its CPU time waits for something, such as a server


@contextmanager
def one_thread() -> Iterator[None]:
    """On a busy machine, threads spend their CPU time waiting for each other."""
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
    """Return the least time that `call` takes. It stops as soon as that is under `enough` seconds."""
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

"""Timing a call on one CPU core or on a GPU, in a way that other running programs hardly affect."""

import math
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter, process_time
from typing import NamedTuple

import torch

Work = Callable[[], object]

ROUND_SECONDS = 0.001  # a shorter call is repeated until a round takes this long
ENOUGH_SECONDS = 0.15  # no round begins after so much work, once there have been MIN_ROUNDS
MIN_ROUNDS = 3
MAX_ROUNDS = 25
WAITING = 20  # if wall time is this many times CPU time, the call waits for something, such as a server
DISTURBED = 1.3  # the machine was busy if the median round's wall time is this many times the result


class Timing(NamedTuple):
    """The seconds of one call, and whether other programs may have lengthened them."""

    seconds: float
    disturbed: bool = False


@contextmanager
def one_thread() -> Iterator[None]:
    """Limit PyTorch, and the runtimes that follow its setting, to one thread."""
    threads = torch.get_num_threads()
    if threads == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def time_of(work: Work, between: Work | None = None, device: torch.device | None = None) -> Timing:
    """Return the shortest time of several calls of `work`, after one to warm up.

    This is CPU time, which does not count the turns of other programs. It is wall time on a GPU, and for a
    call that mostly waits.

    Args:
        work: the call to time.
        between: runs before each call, and is not timed. It can leave the caches as serving would.
        device: the GPU to wait for, if the work runs on one.
    """
    on_gpu = device is not None and device.type == "cuda"
    finish = partial(torch.cuda.synchronize, device) if on_gpu else lambda: None

    def one_round(calls: int) -> tuple[float, float]:
        if between:
            between()
        finish()
        wall_start = perf_counter()
        cpu_start = process_time()
        for _ in range(calls):
            work()
            finish()
        cpu = process_time() - cpu_start
        wall = perf_counter() - wall_start
        if on_gpu or sys.platform == "win32":  # Windows counts CPU time in steps of 16 ms
            cpu = wall
        return wall / calls, min(cpu or wall, wall) / calls  # other threads add to the CPU time

    one_round(1)
    rounds: list[tuple[float, float]] = []
    calls = 1
    spent = 0.0
    while len(rounds) < MIN_ROUNDS or (len(rounds) < MAX_ROUNDS and spent < ENOUGH_SECONDS):
        start = process_time()
        rounds.append(one_round(calls))
        wall, cpu = map(min, zip(*rounds, strict=True))
        seconds = wall if wall > WAITING * cpu else cpu
        spent += max(process_time() - start, calls * seconds)
        if not between:
            calls = math.ceil(ROUND_SECONDS / seconds)
    return Timing(seconds, statistics.median(wall for wall, _ in rounds) > DISTURBED * seconds)

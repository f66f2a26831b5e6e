"""What the engine's benchmarks share: a clock, and its arguments."""

import argparse
import time
from collections.abc import Callable

import torch


def add_timing_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--cpu-time", action="store_true", help="in place of wall time, for a busy machine")
    return parser


def stopwatch(work: Callable[[], object], cpu_time: bool = False) -> float:
    """Seconds, with whatever `work` left running on a card."""
    clock = time.process_time if cpu_time else time.perf_counter
    start = clock()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return clock() - start

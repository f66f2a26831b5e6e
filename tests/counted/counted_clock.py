"""A stand-in for the clock of the latency table. It counts the work of a call, so no test depends on speed.

The rates are roughly those of one core with 512-bit vectors.
"""

import re
import sys

import torch

from neuroevo.nets.macs import counted
from neuroevo.runtimes import latency, timing
from neuroevo.runtimes.functions import Estimator
from neuroevo.runtimes.model import StageModel
from neuroevo.runtimes.timing import Timing

NS = 1e-9
ESTIMATOR_SECONDS = 1e-3
real_time_of = timing.time_of
real_cache = latency.MachineCache


# The nanoseconds for each row and for each call, of one unit of each kind of work in the kernels.
KERNEL_RATES = {
    "predictions": (10, 4000),
    "values": (0.09, 0),
    "pixels": (0.2, 0),
    "reads": (0.12, 0),
    "edges": (0.0225, 0.216),
    "nodes": (0.0625, 0.6),
    "exponentials": (0.25, 2.4),
    "sines": (4.4, 42),
    "scores": (3, 0),
    "hand_ons": (0, 9000),
}


class CountedCache:
    """It knows the kernels' times from the work that their keys name, and keeps nothing."""

    def get(self, key):
        if not key.startswith("kernels: "):
            return None
        amounts = {name: int(amount) for amount, name in re.findall(r"(\d+) (\w+)", key)}
        rows = amounts.pop("rows")
        return NS * sum(
            n * (rows * KERNEL_RATES[name][0] + KERNEL_RATES[name][1]) for name, n in amounts.items()
        )

    def add(self, key, timing, replace=False):
        return timing.seconds


def compiled_seconds(model, n_rows):
    """Return the seconds of a stage model whose work PyTorch cannot see."""
    precision = str(getattr(model, "precision", ""))
    content = getattr(model, "content", b"")
    is_int8 = precision == "int8" or b"QuantizeLinear" in content
    mac = 0.0025 if is_int8 else 0.005 if precision == "bfloat16" else 0.009
    return NS * (5000 + mac * model.macs * (n_rows + 1))


def counted_time_of(work, between=None, device=None):
    compiled = []
    running = []

    def watch(frame, event, _):
        if event == "return" and running and running[-1] is frame:
            running.pop()
        elif event == "call" and frame.f_code.co_name == "run" and not running:
            model = frame.f_locals.get("self")
            if isinstance(model, StageModel) and model.runtime != "torch":
                running.append(frame)
                compiled.append(compiled_seconds(model, len(frame.f_locals["rows"])))
        elif event == "call" and frame.f_code is Estimator.forward.__code__:
            compiled.append(ESTIMATOR_SECONDS)

    def watched(_):
        before = sys.getprofile()
        sys.setprofile(watch)
        try:
            with torch.set_grad_enabled(wants_gradients):
                work()
        finally:
            sys.setprofile(before)

    wants_gradients = torch.is_grad_enabled()
    if between:
        between()
    found = counted(watched, torch.zeros(1))
    if compiled:
        return Timing(sum(compiled))
    per_call = 1000 + 2700 * found.calls + 6200 * found.convolutions + 0.038 * found.weights
    return Timing(NS * (per_call + 0.014 * found.macs + 0.47 * found.values))


def scale_rates(patch, factor):
    """Make the kernels so many times slower, as on another machine. `patch` is a MonkeyPatch."""
    for name, (row, call) in KERNEL_RATES.items():
        patch.setitem(KERNEL_RATES, name, (factor * row, factor * call))


def install():
    timing.time_of = counted_time_of
    latency.MachineCache = CountedCache

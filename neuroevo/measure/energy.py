"""Energy per sample: read from a hardware counter (RAPL or NVML), or else estimated from the time.

`energy.source` names the origin. `nvml` covers the GPU and not the host. `rapl` covers the CPU packages and
their memory; it needs Linux and usually root, and has been tested only against fake counters. `model`
multiplies the time by `energy.assumed_watts`, which is 10 W for each CPU thread or 150 W for a GPU, and
`energy.reason` says why no counter was read. Idle power is not subtracted and other programs are included, so
measure on a quiet machine.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from time import perf_counter, sleep
from typing import Any, NamedTuple

import numpy as np
import torch

from neuroevo.cascade.module import Cascade
from neuroevo.core.seeds import generator
from neuroevo.data.log import collated
from neuroevo.measure.forms import Form, forms_of, serving, without_gradients
from neuroevo.measure.latency import MAX_VALUES, synchronise
from neuroevo.measure.workload import Effort, Workload

POWERCAP = Path("/sys/class/powercap")
# Without a counter, energy is the measured time at an assumed power, so it cannot contradict the clock.
THREAD_WATTS = 10.0
GPU_WATTS = 150.0

ROWS = 4096  # the most rows that are run over and over while the counter is read
PATIENCE = 1.0  # seconds to wait for a counter to move; NVML's does so every 20 to 100 ms


class NoReading(Exception):
    """The energy counter cannot be used. The message says why."""


class Counter(NamedTuple):
    """A hardware energy counter."""

    source: str  # "rapl" or "nvml"
    covers: str  # the hardware whose energy it counts
    joules: Callable[[], float]  # returns the running total


@contextmanager
def counter_for(device: torch.device) -> Iterator[Counter]:
    """Open the energy counter of a device. Opening it, or any later read, may raise `NoReading`."""
    if device.type == "cuda":
        with _nvml(device) as counter:
            yield counter
        return
    try:
        yield _rapl()
    except PermissionError:
        raise NoReading("the RAPL counters are readable only by root") from None
    except OSError as error:
        raise NoReading(f"the RAPL counters cannot be read ({error.strerror})") from None


def _rapl() -> Counter:
    """Return a counter over the CPU packages and their memory, from Linux's powercap files."""
    # intel-rapl-mmio repeats the packages, and AMD's zones go by Intel's name.
    names = {zone: (zone / "name").read_text().strip() for zone in sorted(POWERCAP.glob("intel-rapl:*"))}
    # A package holds its core and uncore zones but not its memory, and psys holds them all.
    zones = [zone for zone, name in names.items() if name.startswith("package")]
    if zones:
        zones += [zone for zone, name in names.items() if name == "dram"]
    else:
        zones = [zone for zone, name in names.items() if name == "psys"][:1]
    if not zones:
        raise NoReading("this machine has no RAPL counters")

    def read(file: str) -> list[int]:
        try:
            return [int((zone / file).read_text()) for zone in zones]
        except ValueError:
            raise NoReading(f"RAPL's {file} does not hold a number") from None

    ranges = read("max_energy_range_uj")  # a zone's counter wraps around at this value
    last = read("energy_uj")
    total = 0

    def joules() -> float:
        nonlocal last, total
        now = read("energy_uj")
        total += sum(b - a + size * (b < a) for a, b, size in zip(last, now, ranges, strict=True))
        last = now
        return total / 1e6

    return Counter("rapl", ", ".join(names[zone] for zone in zones), joules)


@contextmanager
def _nvml(device: torch.device) -> Iterator[Counter]:
    try:
        import pynvml
    except ImportError:
        raise NoReading("nvidia-ml-py is not installed") from None
    try:
        pynvml.nvmlInit()
        try:
            # By UUID, as NVML's numbers ignore CUDA_VISIBLE_DEVICES.
            gpu = torch.cuda.get_device_properties(device)
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{gpu.uuid}")
            yield Counter("nvml", gpu.name, lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1e3)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise NoReading(f"NVML cannot read this GPU's energy ({error})") from None


def measure_energy(
    cascade: Cascade, rows: Workload, timing: Mapping[str, Any], effort: Effort
) -> dict[str, Any]:
    """Return the joules per sample of the cascade and of its fallback, and how they were found.

    `timing` is a row of the result of `measure_latency`. It gives the batch size and the form of the
    fallback.
    """
    try:
        with counter_for(rows.x.device) as counter, without_gradients(cascade):
            return _counted(counter, cascade, rows, timing, effort)
    except NoReading as reason:
        watts = THREAD_WATTS * torch.get_num_threads() if rows.x.is_cpu else GPU_WATTS
        size, alone = timing["batch_size"], timing["fallback_seconds"]
        return {
            "source": "model",
            "reason": str(reason),
            "batch_size": size,
            "assumed_watts": watts,
            "cascade_joules": watts * timing["cascade_seconds"] / size,
            "fallback_joules": alone and watts * alone / size,
        }


def _counted(
    counter: Counter, cascade: Cascade, rows: Workload, timing: Mapping[str, Any], effort: Effort
) -> dict[str, Any]:
    """Measure with a counter: the cascade and the fallback in turns, and then the idle machine."""
    size = timing["batch_size"]
    rows = rows.without_rare_long_rows()
    count = max(1, min(ROWS, MAX_VALUES // rows.x.shape[1:].numel()) // size)
    x = rows.draw(count * size, generator(0, "energy")).x
    forms = {"cascade": serving(cascade)}
    if cascade.fallback is not None:
        forms["fallback"] = forms_of(cascade.fallback, collated(x[:2]))[timing["fallback_form"]]

    def runner(form: Form) -> Callable[[], None]:
        batches = cycle([form.batches(x[start : start + size], size) for start in range(0, len(x), size)])

        def run() -> None:
            for piece in next(batches):
                form.run(piece)
            synchronise(x.device)

        return run

    runners = {name: runner(form) for name, form in forms.items()}
    samples: dict[str, list[float]] = {"cascade": [], "fallback": []}
    for number in range(effort.energy_rounds):
        for name in list(forms)[:: -1 if number % 2 else 1]:
            with forms[name].in_force():
                joules, calls, _ = energy_window(counter, runners[name], effort.window)
            samples[name].append(joules / (calls * size))
    sleep(effort.window)  # clocks and fans take a while to come down
    joules, _, seconds = energy_window(counter, lambda: sleep(0.005), effort.window)

    result = {"source": counter.source, "covers": counter.covers, "batch_size": size}
    for name, taken in samples.items():
        result[f"{name}_joules"] = float(np.median(taken)) if taken else None
        result[f"{name}_spread"] = [min(taken), max(taken)] if taken else None
    return result | {"idle_watts": joules / seconds}


def energy_window(counter: Counter, work: Callable[[], None], seconds: float) -> tuple[float, int, float]:
    """Repeat `work` for about `seconds`, and return the joules, the number of calls and the exact time.

    The window starts and ends at an update of the counter, because its value is stale between updates.
    """
    before, _ = _next_update(counter, work)
    start, calls = perf_counter(), 0
    while perf_counter() - start < seconds:
        work()
        calls += 1
    after, more = _next_update(counter, work)
    if after < before:
        raise NoReading(f"the {counter.source.upper()} counter ran backwards")
    return after - before, calls + more, perf_counter() - start


def _next_update(counter: Counter, work: Callable[[], None]) -> tuple[float, int]:
    """Repeat `work` until the counter changes, and return its reading and the number of calls."""
    stale = counter.joules()
    start, calls = perf_counter(), 0
    while perf_counter() - start < PATIENCE:
        work()
        calls += 1
        if (reading := counter.joules()) != stale:
            return reading, calls
    raise NoReading(f"the {counter.source.upper()} counter does not move")

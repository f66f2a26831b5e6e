"""Energy per sample: from a hardware counter where one can be read, else from the measured time."""

from collections.abc import Callable, Mapping
from itertools import cycle
from time import perf_counter, sleep
from typing import Any

import numpy as np
import torch

from neuroevo.cascade.module import Cascade
from neuroevo.core.seeds import generator
from neuroevo.measure.counters import Counter, NoReading, counter_for
from neuroevo.measure.forms import Form, forms_of, without_gradients
from neuroevo.measure.latency import MAX_VALUES, synchronise
from neuroevo.measure.workload import Effort, Workload

# Without a counter, energy is the measured time at an assumed power, so it cannot contradict the clock.
THREAD_WATTS, CARD_WATTS = 10.0, 150.0

ROWS = 4096
PATIENCE = 1.0  # seconds to wait for a counter to move; NVML's does so every 20 to 100 ms


def measure_energy(
    cascade: Cascade, rows: Workload, timing: Mapping[str, Any], effort: Effort
) -> dict[str, Any]:
    """At the batch size, and against the form of the fallback, of `timing`: a row of `measure_latency`."""
    try:
        with counter_for(rows.x.device) as counter, without_gradients(cascade):
            return _counted(counter, cascade, rows, timing, effort)
    except NoReading as reason:
        watts = THREAD_WATTS * torch.get_num_threads() if rows.x.is_cpu else CARD_WATTS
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
    size, device = timing["batch_size"], rows.x.device
    count = max(1, min(ROWS, MAX_VALUES // rows.x[0].numel()) // size)
    x, arms = rows.draw(count * size, generator(0, "energy")).x, {"cascade": Form(cascade)}
    if cascade.fallback is not None:
        arms["fallback"] = forms_of(cascade.fallback, x[:2])[timing["fallback_form"]]

    def runner(form: Form) -> Callable[[], None]:
        batches = cycle(form.batches(x, size))

        def run() -> None:
            form.run(next(batches))
            synchronise(device)

        return run

    runners = {arm: runner(form) for arm, form in arms.items()}
    samples: dict[str, list[float]] = {"cascade": [], "fallback": []}
    for number in range(effort.energy_rounds):
        for arm in list(arms)[:: -1 if number % 2 else 1]:
            with arms[arm].in_force():
                joules, calls, _ = _window(counter, runners[arm], effort.window)
            samples[arm].append(joules / (calls * size))
    sleep(effort.window)  # clocks and fans take a while to come down
    joules, _, seconds = _window(counter, lambda: sleep(0.005), effort.window)

    result = {"source": counter.source, "covers": counter.covers, "batch_size": size}
    for arm, taken in samples.items():
        result[f"{arm}_joules"] = float(np.median(taken)) if taken else None
        result[f"{arm}_spread"] = [min(taken), max(taken)] if taken else None
    return result | {"idle_watts": joules / seconds}


def _window(counter: Counter, work: Callable[[], None], seconds: float) -> tuple[float, int, float]:
    """Joules, calls of `work` and seconds. Both ends fall on an update of the counter, which lags between."""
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
    stale, start, calls = counter.joules(), perf_counter(), 0
    while perf_counter() - start < PATIENCE:
        work()
        calls += 1
        if (reading := counter.joules()) != stale:
            return reading, calls
    raise NoReading(f"the {counter.source.upper()} counter does not move")

"""Time per batch of the real cascade, routing included, beside the fallback alone."""

import math
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuroevo.cascade.module import Cascade
from neuroevo.core.seeds import generator
from neuroevo.measure.forms import Form, forms_of, without_gradients
from neuroevo.measure.workload import Effort, Workload

DEFERRED_ROWS, MAX_NEEDED_ROWS = 8, 1024  # a turn should hold this many deferred rows, within that many rows
MAX_VALUES = 2**25  # of the inputs drawn for one turn
MIN_ROUNDS, ROUNDS_AT_LONGEST = 3, 4  # slow rounds are cut to what this many of the longest turns would take


def measure_latency(cascade: Cascade, rows: Workload, effort: Effort) -> list[dict[str, Any]]:
    """A row for each batch size, but for those at which one batch would take too long."""
    with without_gradients(cascade):
        forms = {} if cascade.fallback is None else forms_of(cascade.fallback, rows.x[:2])
        return compare(Form(cascade), forms, rows, rows.deferred_share(cascade), effort)


def compare(
    cascade: Form, forms: Mapping[str, Form], rows: Workload, deferred_share: float, effort: Effort
) -> list[dict[str, Any]]:
    """`cascade` against the fastest of `forms`, which is chosen afresh at each batch size."""
    results: list[dict[str, Any]] = []
    for size in sorted(effort.batch_sizes):
        if results:
            last = results[-1]
            slower = max(last["cascade_seconds"], last["fallback_seconds"] or 0)
            if slower * size / last["batch_size"] > effort.longest_turn:
                break
        results.append(_at_size(cascade, forms, rows, deferred_share, size, effort))
    return results


def _at_size(
    cascade: Form, forms: Mapping[str, Form], rows: Workload, share: float, size: int, effort: Effort
) -> dict[str, Any]:
    rng = generator(0, "latency", size)
    one = (rows.draw_deferring(size, int(share * size), rng) if 0 < share < 1 else rows.draw(size, rng)).x
    paces = _paces({"cascade": cascade, **forms}, one, effort)
    fastest = min(forms, key=paces.__getitem__, default=None)
    arms, pace = {"cascade": cascade}, {"cascade": paces["cascade"]}
    if fastest:
        arms["fallback"], pace["fallback"] = forms[fastest], paces[fastest]
        pace["cascade"] = max(pace["cascade"], share * pace["fallback"])  # `one` may have deferred nothing

    # Only the cascade's time depends on the rows, so only it needs many.
    needed = min(DEFERRED_ROWS / share, MAX_NEEDED_ROWS) / size if share else 1
    counts = {}
    for arm in arms:
        wanted = math.ceil(max(effort.turn / pace[arm], needed if arm == "cascade" else 1))
        counts[arm] = max(1, min(wanted, int(effort.longest_turn / pace[arm]), MAX_VALUES // one.numel()))
    affordable = ROUNDS_AT_LONGEST * effort.longest_turn / sum(counts[arm] * pace[arm] for arm in arms)

    times: dict[str, list[float]] = {"cascade": [], "fallback": []}
    rounds = min(effort.rounds, max(MIN_ROUNDS, int(affordable)))
    for number in range(rounds + 1):
        for arm in list(arms)[:: -1 if number % 2 else 1]:
            seconds = _turn(arms[arm], rows, counts[arm] * size, size, share * (arm == "cascade"), rng)
            times[arm] += [seconds] * bool(number)  # the first round warms up

    result: dict[str, Any] = {"batch_size": size}
    for arm, taken in times.items():
        result[f"{arm}_seconds"] = float(np.median(taken)) if taken else None
        result[f"{arm}_spread"] = np.quantile(taken, [0.1, 0.9]).tolist() if taken else None
        result[f"{arm}_rows_per_second"] = size / float(np.median(taken)) if taken else None
    return result | {
        "fallback_form": fastest,
        "deferred_share": share,
        "rounds": rounds,
        "rows_per_round": counts["cascade"] * size,
    }


def _turn(form: Form, rows: Workload, count: int, size: int, share: float, rng: np.random.Generator) -> float:
    """Seconds per batch. Where few rows are deferred, one more or less would decide the result.

    So the whole numbers on each side of their expected count are both timed, and weighted to give it.
    """
    if not 0 < share * count < min(DEFERRED_ROWS, count):
        return _seconds(form, form.batches(rows.draw(count, rng).x, size))
    fewer, part = divmod(share * count, 1)
    low, high = (
        _seconds(form, form.batches(rows.draw_deferring(count, int(fewer) + more, rng).x, size))
        for more in (0, 1)
    )
    return low + part * (high - low)


def _paces(forms: Mapping[str, Form], x: Tensor, effort: Effort) -> dict[str, float]:
    """Each form's best time for the batch `x`. They take turns, so that a busy moment misleads about none."""
    batches = {name: form.batches(x, len(x)) for name, form in forms.items()}
    paces, start = {name: _seconds(form, batches[name]) for name, form in forms.items()}, perf_counter()
    for _ in range(effort.rounds):
        for name, form in forms.items():
            # A quick form runs several times over, as it will when it is timed in earnest.
            repeats = int(np.clip(effort.turn / 4 / paces[name], 1, 100))
            paces[name] = min(paces[name], _seconds(form, batches[name] * repeats))
        if perf_counter() - start > effort.longest_turn / 2:
            break
    return paces


def _seconds(form: Form, batches: Sequence[Tensor]) -> float:
    run, device = form.run, batches[0].device
    with form.in_force():
        synchronise(device)
        start = perf_counter()
        for batch in batches:
            run(batch)
        synchronise(device)
        return (perf_counter() - start) / len(batches)


def synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)

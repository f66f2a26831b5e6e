"""Time per batch of the real cascade, routing included, beside the fallback alone."""

import math
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from neuroevo.cascade.module import Cascade
from neuroevo.core.batches import Batch, first_of
from neuroevo.core.seeds import generator
from neuroevo.data.log import Inputs, collated
from neuroevo.measure.forms import Form, forms_of, serving, without_gradients
from neuroevo.measure.workload import Effort, Workload

DEFERRED_ROWS, MAX_NEEDED_ROWS = 8, 1024  # a turn should hold this many deferred rows, within that many rows
MAX_VALUES = 2**25  # of the inputs drawn for one turn
MIN_ROUNDS, ROUNDS_AT_LONGEST = 3, 4  # slow rounds are cut to what this many of the longest turns would take


class Arm(NamedTuple):
    """A cascade to time, with the rows as it routes them, and the share that it defers."""

    form: Form
    rows: Workload
    share: float

    @classmethod
    def of(cls, cascade: Cascade, rows: Workload) -> "Arm":
        return cls(serving(cascade), rows, rows.deferred_share(cascade))

    def typical(self, size: int, rng: np.random.Generator) -> Inputs:
        rows, share = self.rows, self.share
        return (
            rows.draw_deferring(size, int(share * size), rng) if 0 < share < 1 else rows.draw(size, rng)
        ).x


def measure_latency(
    cascade: Cascade,
    rows: Workload,
    effort: Effort,
    rivals: Mapping[str, Cascade] | None = None,
    copies: Mapping[str, nn.Module] | None = None,
) -> list[dict[str, Any]]:
    """A row for each batch size, but for those at which one batch would take too long."""
    rows = rows.without_rare_long_rows().in_memory(MAX_VALUES)
    with without_gradients(cascade):
        forms = {} if cascade.fallback is None else forms_of(cascade.fallback, collated(rows.x[:2]))
        others = {name: Arm.of(one, Workload.of(one, rows.x)) for name, one in (rivals or {}).items()}
        others |= {name: Arm(Form(model), rows, 0) for name, model in (copies or {}).items()}
        own = Arm.of(cascade, rows)
        latency = compare(own.form, forms, rows, own.share, effort, others)
    for row in latency if copies else ():
        row["copy_seconds"] = {name: row["rival_seconds"].pop(name) for name in copies or ()}
    return latency


def compare(
    cascade: Form,
    forms: Mapping[str, Form],
    rows: Workload,
    deferred_share: float,
    effort: Effort,
    rivals: Mapping[str, Arm] | None = None,
) -> list[dict[str, Any]]:
    """`cascade` against the `rivals` and the fastest of `forms`, which is chosen afresh at each size."""
    own, results = Arm(cascade, rows, deferred_share), list[dict[str, Any]]()
    for arm in (own, *(rivals or {}).values()):  # the row that goes furthest has all the code compiled
        _seconds(arm.form, arm.form.batches(arm.rows.x[[int(arm.rows.stage.argmax())]], 1))
    for size in sorted({*effort.batch_sizes, effort.served or effort.batch_sizes[0]}):
        if results and size != effort.served:
            last = results[-1]
            slower = max(last["cascade_seconds"], last["fallback_seconds"] or 0)
            if slower * size / last["batch_size"] > effort.longest_turn:
                continue
        results.append(_at_size(own, forms, rivals or {}, size, effort))
    return results


def _at_size(
    own: Arm, forms: Mapping[str, Form], rivals: Mapping[str, Arm], size: int, effort: Effort
) -> dict[str, Any]:
    rng = generator(0, "latency", size)
    paces = _paces({"cascade": own.form, **forms}, one := own.typical(size, rng), effort)
    fastest = min(forms, key=paces.__getitem__, default=None)
    arms, pace = {"cascade": own}, {"cascade": paces["cascade"]}
    if fastest:
        arms["fallback"], pace["fallback"] = Arm(forms[fastest], own.rows, 0), paces[fastest]

    def batches(name: str) -> int:
        # Only a cascade's time depends on the rows, so only it needs many.
        share = arms[name].share
        needed = min(DEFERRED_ROWS / share, MAX_NEEDED_ROWS) / size if share else 1
        pace[name] = max(pace[name], share * pace.get("fallback", 0))  # a typical batch may defer nothing
        wanted = math.ceil(max(effort.turn / pace[name], needed))
        return max(1, min(wanted, int(effort.longest_turn / pace[name]), MAX_VALUES // one.shape.numel()))

    affordable = ROUNDS_AT_LONGEST * effort.longest_turn / sum(batches(arm) * pace[arm] for arm in arms)
    for name, rival in rivals.items():
        arms[name] = rival
        pace |= _paces({name: rival.form}, rival.typical(size, rng), effort._replace(rounds=1))

    times: dict[str, list[float]] = {name: [] for name in ("fallback", *arms)}
    rounds = min(effort.rounds, max(MIN_ROUNDS, int(affordable)))
    for number in range(rounds + 1):
        for name, arm in list(arms.items())[:: -1 if number % 2 else 1]:
            seconds = _turn(arm.form, arm.rows, batches(name) * size, size, arm.share, rng)
            times[name] += [seconds] * bool(number)  # the first round warms up

    result: dict[str, Any] = {"batch_size": size}
    for name in ("cascade", "fallback"):
        taken = times[name]
        result[f"{name}_seconds"] = float(np.median(taken)) if taken else None
        result[f"{name}_spread"] = np.quantile(taken, [0.1, 0.9]).tolist() if taken else None
        result[f"{name}_rows_per_second"] = size / float(np.median(taken)) if taken else None
    return result | {
        "rival_seconds": {name: float(np.median(times[name])) for name in rivals},
        "fallback_form": fastest,
        "deferred_share": own.share,
        "rounds": rounds,
        "rows_per_round": batches("cascade") * size,
    }


def _turn(form: Form, rows: Workload, count: int, size: int, share: float, rng: np.random.Generator) -> float:
    """Seconds per batch. Where few rows are deferred, one more or less would decide the result.

    So the whole numbers on each side of their expected count are both timed, and weighted to give it.
    """
    if not 0 < share * count < min(DEFERRED_ROWS, count):
        return _seconds(form, form.batches(rows.draw(count, rng).x, size)) * size / count
    fewer, part = divmod(share * count, 1)
    low, high = (
        _seconds(form, form.batches(rows.draw_deferring(count, int(fewer) + more, rng).x, size))
        * size
        / count
        for more in (0, 1)
    )
    return low + part * (high - low)


def _paces(forms: Mapping[str, Form], x: Inputs, effort: Effort) -> dict[str, float]:
    """Each form's best time for the batch `x`. They take turns, so that a busy moment misleads about none."""
    batches = {name: form.batches(x, len(x)) for name, form in forms.items()}
    paces, start = {name: _seconds(form, batches[name]) for name, form in forms.items()}, perf_counter()
    for _ in range(effort.rounds):
        for name, form in forms.items():
            # A quick form runs several times over, as it will when it is timed in earnest.
            repeats = int(np.clip(effort.turn / 4 / paces[name], 1, 100))
            paces[name] = min(paces[name], _seconds(form, batches[name] * repeats) / repeats)
        if perf_counter() - start > effort.longest_turn / 2:
            break
    return paces


def _seconds(form: Form, batches: Sequence[Batch]) -> float:
    """For all the `batches` together."""
    run, device = form.run, first_of(batches[0]).device
    with form.in_force():
        synchronise(device)
        start = perf_counter()
        for batch in batches:
            run(batch)
        synchronise(device)
        return perf_counter() - start


def synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)

"""Measuring the time per batch of a cascade, routing included, and of the fallback alone.

The models that are compared take turns, so that a busy moment of the machine affects them alike. A *turn*
times several batches of one model, and in a *round* each model has one turn.

The fallback is timed in its fastest eager form, which `fallback_form` names. For a CNN, the channels-last
layout and running without oneDNN are tried too. After a warm-up the models take turns, each time on new rows
of which every stage answers its true share. The report has the median over the turns, and the 10th and 90th
percentiles. Loading data and copying it to a GPU are not timed.

A run takes 5 rounds of at least 4 ms, and `neuroevo measure` takes 21 rounds of 0.2 s. A batch size that
would take too long is left out. If a run keeps no rows, it is timed on made-up rows, with the thresholds
moved until each stage answers the same share as of the test rows.
"""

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
from neuroevo.data.log import Inputs, as_log, collated
from neuroevo.measure.forms import Form, forms_of, serving, without_gradients
from neuroevo.measure.workload import Effort, Workload

DEFERRED_ROWS = 8  # a turn should include this many deferred rows
MAX_NEEDED_ROWS = 1024  # but it is not made longer than this many rows for their sake
MAX_VALUES = 2**25  # the most input values that are drawn for one turn
MIN_ROUNDS = 3
ROUNDS_AT_LONGEST = 4  # all rounds together should take no longer than this many of the longest turns


class Arm(NamedTuple):
    """One model in a comparison, with the rows to run it on and the share of them that it defers."""

    form: Form
    rows: Workload
    share: float

    @classmethod
    def of(cls, cascade: Cascade, rows: Workload) -> "Arm":
        """Return the arm for a cascade. `rows` must record how this cascade routes them."""
        return cls(serving(cascade), rows, rows.deferred_share(cascade))

    def typical(self, size: int, rng: np.random.Generator) -> Inputs:
        """Draw a batch of `size` rows with the usual number of deferred ones, rounded down."""
        if 0 < self.share < 1:
            return self.rows.draw_deferring(size, int(self.share * size), rng).x
        return self.rows.draw(size, rng).x


def measure_latency(
    cascade: Cascade,
    rows: Workload,
    effort: Effort,
    rivals: Mapping[str, Cascade] | None = None,
    copies: Mapping[str, nn.Module] | None = None,
) -> list[dict[str, Any]]:
    """Time the cascade and its fallback, and return the figures for each batch size.

    A batch size is left out if one batch would take too long.

    Args:
        cascade: The model to time.
        rows: The inputs, with the stage that answers each.
        effort: The batch sizes, and how long to measure.
        rivals: Other cascades to time, by name. Their times go under `rival_seconds`.
        copies: Conversions of the whole fallback to time, by name. Their times go under `copy_seconds`.
    """
    rows = rows.without_rare_long_rows()
    rows = rows._replace(x=as_log(rows.x).prefetched(MAX_VALUES))  # each row is drawn many times
    with without_gradients(cascade):
        forms = {} if cascade.fallback is None else forms_of(cascade.fallback, collated(rows.x[:2]))
        others = {name: Arm.of(rival, Workload.of(rival, rows.x)) for name, rival in (rivals or {}).items()}
        others |= {name: Arm(Form(model), rows, 0) for name, model in (copies or {}).items()}
        latency = compare(Arm.of(cascade, rows), forms, others, effort)
    for row in latency if copies else ():
        row["copy_seconds"] = {name: row["rival_seconds"].pop(name) for name in copies or ()}
    return latency


def compare(
    own: Arm, forms: Mapping[str, Form], rivals: Mapping[str, Arm], effort: Effort
) -> list[dict[str, Any]]:
    """Time the cascade `own`, the `rivals`, and the fastest of the fallback's `forms` at each batch size."""
    results: list[dict[str, Any]] = []
    for arm in (own, *rivals.values()):  # running the row that goes furthest compiles all the code
        _seconds(arm.form, arm.form.batches(arm.rows.x[[int(arm.rows.stage.argmax())]], 1))
    for size in sorted({*effort.batch_sizes, effort.served or effort.batch_sizes[0]}):
        if results and size != effort.served:
            last = results[-1]
            slower = max(last["cascade_seconds"], last["fallback_seconds"] or 0)
            if slower * size / last["batch_size"] > effort.longest_turn:
                continue
        results.append(_at_size(own, forms, rivals, size, effort))
    return results


def _at_size(
    own: Arm, forms: Mapping[str, Form], rivals: Mapping[str, Arm], size: int, effort: Effort
) -> dict[str, Any]:
    """Return the figures for one batch size. A model's `pace` is a first estimate of its batch time."""
    rng = generator(0, "latency", size)
    batch = own.typical(size, rng)
    max_batches = MAX_VALUES // batch.shape.numel()
    pace = _paces({"cascade": own.form, **forms}, batch, effort)
    arms = {"cascade": own}
    if fastest := min(forms, key=pace.__getitem__, default=None):
        arms["fallback"] = Arm(forms[fastest], own.rows, 0)
        pace["fallback"] = pace[fastest]

    def batches(name: str) -> int:
        """Return the number of batches in one turn of this model."""
        # Only a cascade's time depends on the rows, so only it needs many.
        share = arms[name].share
        needed = min(DEFERRED_ROWS / share, MAX_NEEDED_ROWS) / size if share else 1
        pace[name] = max(pace[name], share * pace.get("fallback", 0))  # a typical batch may defer nothing
        wanted = math.ceil(max(effort.turn / pace[name], needed))
        return max(1, min(wanted, int(effort.longest_turn / pace[name]), max_batches))

    affordable = ROUNDS_AT_LONGEST * effort.longest_turn / sum(batches(arm) * pace[arm] for arm in arms)
    for name, rival in rivals.items():
        arms[name] = rival
        pace |= _paces({name: rival.form}, rival.typical(size, rng), effort._replace(rounds=1))

    times: dict[str, list[float]] = {name: [] for name in ("fallback", *arms)}
    rounds = min(effort.rounds, max(MIN_ROUNDS, int(affordable)))
    for number in range(rounds + 1):
        for name, arm in list(arms.items())[:: -1 if number % 2 else 1]:
            seconds = _turn(arm.form, arm.rows, batches(name) * size, size, arm.share, rng)
            if number:  # the first round only warms up
                times[name].append(seconds)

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
    """Run `count` rows in batches of `size`, and return the seconds per batch.

    If few rows are deferred, one more or less would decide the result. So the whole numbers just below and
    above their expected count are both timed, and the result is interpolated between them.
    """

    def per_batch(drawn: Workload) -> float:
        return _seconds(form, form.batches(drawn.x, size)) * size / count

    if not 0 < share * count < min(DEFERRED_ROWS, count):
        return per_batch(rows.draw(count, rng))
    fewer, fraction = divmod(share * count, 1)
    low, high = (per_batch(rows.draw_deferring(count, int(fewer) + more, rng)) for more in (0, 1))
    return low + fraction * (high - low)


def _paces(forms: Mapping[str, Form], x: Inputs, effort: Effort) -> dict[str, float]:
    """Return each form's shortest time for the batch `x`, over a few rounds."""
    batches = {name: form.batches(x, len(x)) for name, form in forms.items()}
    paces = {name: _seconds(form, batches[name]) for name, form in forms.items()}
    start = perf_counter()
    for _ in range(effort.rounds):
        for name, form in forms.items():
            # A quick form runs several times in a row, as it will in a real turn.
            repeats = int(np.clip(effort.turn / 4 / paces[name], 1, 100))
            paces[name] = min(paces[name], _seconds(form, batches[name] * repeats) / repeats)
        if perf_counter() - start > effort.longest_turn / 2:
            break
    return paces


def _seconds(form: Form, batches: Sequence[Batch]) -> float:
    """Return the wall time for all the `batches` together."""
    run = form.run
    device = first_of(batches[0]).device
    with form.in_force():
        synchronise(device)
        start = perf_counter()
        for batch in batches:
            run(batch)
        synchronise(device)
        return perf_counter() - start


def synchronise(device: torch.device) -> None:
    """Wait until a GPU has finished its queued work. On a CPU, do nothing."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)

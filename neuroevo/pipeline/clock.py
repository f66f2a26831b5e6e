"""Checking the cost model against the clock, on training rows, before any stage is chosen.

The cost model cannot see work outside PyTorch, or an operator that a runtime runs unusually slowly. A
measurement replaces it only where it is far off, and is then rounded, so that one seed gives one result.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from neuroevo.cascade.cost import TimeCost
from neuroevo.cascade.group import Member
from neuroevo.compress.precision import is_on_gpu
from neuroevo.data.inputs import subsample
from neuroevo.data.log import as_log, batch_size_for, collated, without_long_rows
from neuroevo.measure.clock import one_thread, seconds_of
from neuroevo.pipeline.context import Context
from neuroevo.runtimes.cost import Cost
from neuroevo.runtimes.model import is_external
from neuroevo.runtimes.registry import runtime_of

UNCOUNTED_FACTOR = 16  # a model that takes so many times its estimate does work that was not counted
USELESS_FACTOR = 1.3  # a stage that takes so many times as long as the fallback can never save time
NOISE_SECONDS = 100e-6  # differences below this decide nothing
MAX_BATCH_SECONDS = 0.05  # as estimated; a heavy model is timed on a smaller batch than it will serve
CALL_SHARES = np.array([0.01, 0.25, 0.5, 0.75, 0.95])  # a call's share of a batch's time is rounded to these


def correct_costs_by_timing(
    context: Context, fallback: Any, members: Sequence[Member], name: str = "clock"
) -> None:
    """Time the fallback and the external `members`, and set `seconds` on any whose estimate is far off.

    The result is saved in the checkpoint `name`, so that a resumed run continues with the same costs.
    """
    settings = context.settings
    models = {key: model for key, model in members if is_external(model)}
    if not (settings.certified and settings.cost == "time" and (models or is_external(fallback))):
        return
    if not context.splits.train.x.is_cpu or is_on_gpu(fallback):
        return  # the cost model describes a CPU

    def measured() -> dict[str, Any]:
        state = context.checkpoints.load(name)
        if state is None:
            with one_thread(), torch.no_grad():
                state = _corrections(context, fallback, models)
            context.checkpoints.save(name, state)
        return state

    state = context.ranks.first(measured)
    if state["fallback"]:
        fallback.seconds = tuple(state["fallback"])
        context.note("The fallback takes far longer than its operators explain, so its cost is measured.")
    for key in models.keys() & state["members"].keys():
        models[key].seconds = tuple(state["members"][key])
    if slower := ", ".join(state["slower"]):
        context.note(f"These were timed as slower than the fallback, and are not used: {slower}.")


def _corrections(context: Context, fallback: Any, models: dict[str, Any]) -> dict[str, Any]:
    """Return the corrected costs of the fallback and of the models, and the names of the slower ones."""
    estimate = context.cost.of_model(fallback, fallback.macs)
    timer = _Timer(context, estimate)
    fallback_seconds = timer.seconds(fallback)
    corrected = timer.measured_cost(fallback, fallback_seconds) if is_external(fallback) else None
    fallback_cost = corrected or estimate

    state: dict[str, Any] = {"fallback": corrected, "members": {}, "slower": []}
    for name, model in models.items():
        runtime = runtime_of(model)
        # If the estimate can be trusted, it is enough to know that the model is faster than the fallback.
        seconds = timer.seconds(runtime.for_timing(model), enough=fallback_seconds * runtime.sees_all_work)
        if seconds > USELESS_FACTOR * fallback_seconds + NOISE_SECONDS:
            state["members"][name] = Cost(2 * fallback_cost.row, 2 * fallback_cost.call)
            state["slower"].append(name)
        elif not runtime.sees_all_work and (cost := timer.measured_cost(model, seconds)):
            state["members"][name] = cost
    return state


class _Timer:
    """Times models on one batch of training rows, whose size suits a fallback with the given cost."""

    def __init__(self, context: Context, fallback_cost: Cost) -> None:
        x = context.splits.train.x
        self._cost_model = context.cost
        affordable = max(int(MAX_BATCH_SECONDS / max(fallback_cost.row, 1e-12)), 2)
        count = min(self._cost_model.batch_size, batch_size_for(x), affordable)
        self._rows = without_long_rows(x[subsample(len(x), count)])
        # The cost model assumes rows of the mean length, and these are padded to their longest.
        self._padding_factor = as_log(self._rows).sizes.max() / as_log(x).sizes.mean()
        self._machine_factor = _machine_factor()

    def seconds(self, model: nn.Module, enough: float = 0.0, rows: int | None = None) -> float:
        """Time one call on the batch, or on its first `rows`. Timing stops once a call beats `enough`."""
        return seconds_of(partial(model, collated(self._rows[:rows])), enough)

    def measured_cost(self, model: Any, seconds: float) -> Cost | None:
        """Return the cost of a model that takes `seconds` for the batch, or None if its estimate will do."""
        count = len(self._rows)
        estimate = self._cost_model.of_model(model, model.macs)
        expected = self._machine_factor * (estimate.call + estimate.row * count * self._padding_factor)
        if seconds <= UNCOUNTED_FACTOR * (expected + NOISE_SECONDS):
            return None
        one_row_share = self.seconds(model, rows=1) / seconds
        call_share = (one_row_share * count - 1) / max(count - 1, 1)
        call_share = float(CALL_SHARES[np.abs(CALL_SHARES - call_share).argmin()])
        rounded = 2.0 ** round(math.log2(seconds))
        return Cost((1 - call_share) * rounded / count, call_share * rounded)


def _machine_factor() -> float:
    """Return how many times longer this machine takes than the cost model says, for some dense layers."""
    x = torch.ones(32, 256)
    weight = torch.eye(256)

    def layers(x: torch.Tensor) -> torch.Tensor:
        for _ in range(8):
            x = (x @ weight).relu()
        return x

    estimate = TimeCost(len(x), x[:1]).to_beat(layers, 8 * weight.numel()) * len(x)
    return max(seconds_of(partial(layers, x)) / estimate, 1)

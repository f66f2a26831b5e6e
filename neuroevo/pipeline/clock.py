"""Checking the cost model against the clock, on training rows, before any stage is chosen.

The cost model cannot see work outside PyTorch, or an operator that onnxruntime runs slowly. The clock
overrules it only where it is far off, and measured costs are rounded, so that one seed gives one result.
"""

import math
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from neuroevo.cascade.cost import TimeCost
from neuroevo.cascade.group import Member
from neuroevo.data.inputs import subsample
from neuroevo.data.log import Inputs, Log, batch_size_for, collated, without_long_rows
from neuroevo.measure.clock import one_thread, seconds_of
from neuroevo.pipeline.context import Context
from neuroevo.runtimes.cost import Cost
from neuroevo.runtimes.model import is_external
from neuroevo.runtimes.onnx.model import OnnxModel

UNCOUNTED = 16  # a model that takes so many times its modelled time does work that was not counted
LOSES = 1.3  # a stage that takes so many times as long as the fallback can never pay
NOISE = 100e-6  # seconds of a call that decide nothing
BATCH_SECONDS = 0.05  # modelled; a heavy model is timed on a smaller batch than is served
CALL_SHARES = np.array([0.01, 0.25, 0.5, 0.75, 0.95])  # of a batch's time, which even one row takes


def check_costs(context: Context, fallback: Any, members: Sequence[Member], name: str = "clock") -> None:
    """Give a measured cost, in `seconds`, to the `fallback` and to those `members` that need one.

    The result is saved under `name`, so that a resumed run goes on with the same costs.
    """
    settings, models = context.settings, {key: model for key, model in members if is_external(model)}
    if not (settings.certified and settings.cost == "time" and (models or is_external(fallback))):
        return
    if not context.splits.train.x.is_cpu or any(weight.is_cuda for weight in fallback.parameters()):
        return  # the cost model describes a CPU

    def measured() -> dict[str, Any]:
        if (state := context.checkpoints.load(name)) is None:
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
    timer = _Timer(context, context.cost.of_model(fallback, fallback.macs))
    seconds = timer.seconds(fallback)
    corrected = timer.measured_price(fallback, seconds) if is_external(fallback) else None
    row, call = corrected or context.cost.of_model(fallback, fallback.macs)

    state: dict[str, Any] = {"fallback": corrected, "members": {}, "slower": []}
    for name, model in models.items():
        if isinstance(model, OnnxModel):
            # A duplicate takes its one-thread sessions with it.
            taken = timer.seconds(deepcopy(model), enough=seconds)
        else:
            taken = timer.seconds(model)
        if taken > LOSES * seconds + NOISE:
            state["members"][name] = Cost(2 * row, 2 * call)
            state["slower"].append(name)
        elif not isinstance(model, OnnxModel) and (price := timer.measured_price(model, taken)):
            state["members"][name] = price
    return state


class _Timer:
    """It times models on one batch of training rows, whose size suits a fallback with the given `price`."""

    def __init__(self, context: Context, price: Cost) -> None:
        x, self._cost = context.splits.train.x, context.cost
        affordable = max(int(BATCH_SECONDS / max(price.row, 1e-12)), 2)
        count = min(self._cost.batch_size, batch_size_for(x), affordable)
        self._rows: Inputs = without_long_rows(x[subsample(len(x), count)])
        # The cost model knows rows of the mean length, and these are padded to their longest.
        self._padding = self._rows.sizes.max() / x.sizes.mean() if isinstance(self._rows, Log) else 1
        self._slowness = _slowness()

    def seconds(self, model: nn.Module, enough: float = 0.0, rows: int | None = None) -> float:
        return seconds_of(partial(model, collated(self._rows[:rows])), enough)

    def measured_price(self, model: Any, seconds: float) -> Cost | None:
        """Return the price of a model that takes `seconds` for the batch; None if the modelled one does."""
        count, (row, call) = len(self._rows), self._cost.of_model(model, model.macs)
        if seconds <= UNCOUNTED * (self._slowness * (call + row * count * self._padding) + NOISE):
            return None
        alone = self.seconds(model, rows=1) / seconds
        share = (alone * count - 1) / max(count - 1, 1)
        share = float(CALL_SHARES[np.abs(CALL_SHARES - share).argmin()])
        rounded = 2.0 ** round(math.log2(seconds))
        return Cost((1 - share) * rounded / count, share * rounded)


def _slowness() -> float:
    """Return how many times longer this machine takes than the cost model says, for some dense layers."""
    x, weight = torch.ones(32, 256), torch.eye(256)

    def layers(x: torch.Tensor) -> torch.Tensor:
        for _ in range(8):
            x = (x @ weight).relu()
        return x

    modelled = TimeCost(len(x), x[:1]).to_beat(layers, 8 * weight.numel()) * len(x)
    return max(seconds_of(partial(layers, x)) / modelled, 1)

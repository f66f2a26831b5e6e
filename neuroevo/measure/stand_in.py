"""Timing a run that kept no rows. Time depends on where rows are answered, and not on what they hold."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from neuroevo.cascade.guard import made_up
from neuroevo.cascade.models.frozen import Frozen
from neuroevo.cascade.module import Cascade
from neuroevo.measure.workload import Workload, sample_size
from neuroevo.nets.margin import margin


@torch.no_grad()
def stand_in(cascade: Cascade, test: Mapping[str, Any]) -> tuple[Cascade, Workload]:
    """Made-up rows, and a copy of `cascade` whose stages answer them in the test rows' shares."""
    signature, n = cascade.signature, sample_size(cascade.signature.shape)
    # A user's models know which inputs must be whole numbers.
    ranges = next((one.probe for one in cascade.modules() if isinstance(one, Frozen)), {})
    if not ranges.get("reach", torch.zeros(())).any():
        shape = signature.shape if len(cascade.guard.low) > 1 else ()
        ranges = {
            name: one.reshape(shape) if one.ndim else one for name, one in cascade.guard.ranges().items()
        }
    x = made_up(ranges, (n, *signature.shape)).to(cascade.guard.low.device)
    specs, left = [], x
    for stage, figures in zip(cascade.stages, test["stages"], strict=True):
        threshold = -math.inf
        if cascade.classes and (deferred := min(round(n * figures["deferred"] / test["samples"]), len(left))):
            margins, order = margin(stage(left), len(cascade.classes)).sort()
            threshold = (
                float(margins[deferred - 1 : deferred + 1].mean()) if deferred < len(left) else math.inf
            )
            left = left[order[:deferred]]
        specs.append(stage.plan._replace(threshold=threshold, min_margin=0.0))
    twin = Cascade(signature, cascade.guard, cascade.members, specs, cascade.fallback, cascade.fallback_macs)
    return twin, Workload.of(twin, x)

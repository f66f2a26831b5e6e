"""The rows on which a saved run is timed again: the few that its folder may keep, or made-up ones."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from neuroevo.cascade.guard import made_up
from neuroevo.cascade.models.frozen import Frozen
from neuroevo.cascade.module import Cascade
from neuroevo.core.errors import InputError
from neuroevo.core.seeds import generator
from neuroevo.measure.workload import Workload, sample_size
from neuroevo.nets.margin import margin

SAMPLE = "sample.safetensors"


def sample_file(rows: Workload) -> bytes:
    """Each stage answers the same share of it as of `rows`."""
    count = min(len(rows.x), sample_size(rows.x.shape[1:]))
    return save({"x": rows.draw(count, generator(0, "sample")).x.cpu().contiguous()})


def read_sample(folder: Path, shape: tuple[int, ...]) -> Tensor:
    try:
        x = load((folder / SAMPLE).read_bytes())["x"]
        if x.shape[1:] == shape and len(x):
            return x
    except (SafetensorError, KeyError):
        pass
    raise InputError(f"{folder / SAMPLE} is damaged. Delete it, or name rows to time in input=PATH.")


@torch.no_grad()
def stand_in(cascade: Cascade, test: Mapping[str, Any]) -> tuple[Cascade, Workload]:
    """Made-up rows, and a copy of `cascade` whose stages answer them in the test rows' shares.

    Time depends on where rows are answered, and not on what they hold.
    """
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

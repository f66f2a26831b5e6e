"""The rows on which a saved run is timed again: the few that its folder may keep, or made-up ones."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from neuroevo.cascade.guard import Guard, made_up
from neuroevo.cascade.models.frozen import Frozen
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.signature import Signature
from neuroevo.core.batches import ONLY, n_rows, take, tensors_of
from neuroevo.core.errors import InputError
from neuroevo.core.seeds import generator
from neuroevo.data.layout import Layout
from neuroevo.data.log import Inputs, Log, collated, layout_of
from neuroevo.measure.workload import Workload, sample_size
from neuroevo.runtimes.model import run_batched

SAMPLE = "sample.safetensors"


def sample_file(rows: Workload) -> bytes | None:
    """Each stage answers the same share of it as of `rows`.

    None for rows of many lengths: padded to the longest, they would take another time than they do.
    """
    if (layout := layout_of(rows.x)) and layout.is_ragged:
        return None
    count = min(len(rows.x), sample_size(rows.x.shape[1:]))
    tensors = tensors_of(collated(rows.draw(count, generator(0, "sample")).x))
    return save({name: one.cpu().contiguous().clone() for name, one in tensors.items()})


def read_sample(folder: Path, signature: Signature) -> Inputs:
    try:
        tensors = load((folder / SAMPLE).read_bytes())
        if signature.layout:
            return _log_of(tensors, signature.layout)
        if (x := tensors[ONLY]).shape[1:] == signature.shape and len(x):
            return x
    except (SafetensorError, KeyError, InputError):
        pass
    raise InputError(f"{folder / SAMPLE} is damaged. Delete it, or name rows to time in input=PATH.")


def _log_of(tensors: Mapping[str, Tensor], layout: Layout) -> Log:
    layout.check(batch := layout.packed(tensors))
    return Log.read(lambda rows: take(batch, torch.from_numpy(rows)), n_rows(batch))


@torch.no_grad()
def stand_in(cascade: Cascade, test: Mapping[str, Any]) -> tuple[Cascade, Workload]:
    """Made-up rows, and a copy of `cascade` whose stages answer them in the test rows' shares.

    Time depends on where rows are answered, and not on what they hold.
    """
    signature, n = cascade.signature, sample_size(cascade.signature.shape)
    x = _made_up(cascade, n).to(cascade.guard.low.device)
    specs, left = [], x
    for stage, figures in zip(cascade.stages, test["stages"], strict=True):
        threshold = -math.inf
        if cascade.classes and (deferred := min(round(n * figures["deferred"] / test["samples"]), len(left))):
            margins, order = signature.output.confidence(run_batched(stage, left)).sort()
            threshold = (
                float(margins[deferred - 1 : deferred + 1].mean()) if deferred < len(left) else math.inf
            )
            left = left[order[:deferred]]
        specs.append(stage.plan._replace(threshold=threshold, min_margin=0.0))
    twin = Cascade(signature, cascade.guard, cascade.members, specs, cascade.fallback, cascade.fallback_macs)
    return twin, Workload.of(twin, x)


def _made_up(cascade: Cascade, n: int) -> Inputs:
    signature, guard = cascade.signature, cascade.guard
    guards = {
        name: Guard(*torch.tensor(bounds))
        for name, bounds in (signature.featurizer.ranges if signature.featurizer else {}).items()
    }
    if layout := signature.layout:
        if layout.is_ragged or not all(field.is_float for field in layout.fields):
            raise InputError(
                "This run keeps no rows, and tokens, whole numbers and rows of many lengths cannot be made "
                "up so that they take their true time. Name real ones in input=PATH."
            )
        fields: Any = layout.fields
        tensors = {
            name: made_up(guards[name].ranges(), (n, *shape)).to(getattr(torch, dtype))
            for name, dtype, shape in fields
        }
        return _log_of(tensors, layout)
    # A user's models know which inputs must be whole numbers.
    ranges = next((one.probe for one in cascade.modules() if isinstance(one, Frozen)), {})
    if not ranges.get("reach", torch.zeros(())).any():
        guard = guards.get(ONLY, guard)
        shape = signature.shape if guard.low.numel() > 1 else ()
        ranges = {name: one.reshape(shape) if one.ndim else one for name, one in guard.ranges().items()}
    return made_up(ranges, (n, *signature.shape))

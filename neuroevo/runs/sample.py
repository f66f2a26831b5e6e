"""The rows on which a saved run can be timed again: a sample kept in its folder, or synthetic rows."""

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
from neuroevo.data.log import Inputs, Log, as_log, collated
from neuroevo.measure.workload import Workload, sample_size
from neuroevo.runtimes.model import run_batched

SAMPLE = "sample.safetensors"


def sample_file(rows: Workload) -> bytes | None:
    """Return a safetensors file with a sample of `rows`, in which each stage has its usual share.

    Return None if the rows differ in length, because padding them to the longest would change their time.
    """
    if as_log(rows.x).layout.is_ragged:
        return None
    count = min(len(rows.x), sample_size(rows.x.shape[1:]))
    tensors = tensors_of(collated(rows.draw(count, generator(0, "sample")).x))
    return save({name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()})


def read_sample(folder: Path, signature: Signature) -> Inputs:
    """Read the rows that `sample_file` wrote. Raise an InputError if they do not fit the model."""
    try:
        tensors = load((folder / SAMPLE).read_bytes())
        if not signature.input_layout.is_plain:
            return _log_of(tensors, signature.input_layout)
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
    """Return synthetic rows, and a duplicate of `cascade` that routes them like the test rows.

    The duplicate's thresholds are set so that each stage answers the same share as in `test`, the report's
    test figures. That is enough for timing, which depends on where rows are answered and not on their values.
    """
    signature = cascade.signature
    if signature.output.rule is None:
        raise InputError(
            f"This run keeps no rows, and those of the kind {signature.output.kind} cannot be made up. "
            "Name real rows in input=PATH."
        )
    n = sample_size(signature.shape)
    x = made_up_rows(cascade, n).to(cascade.guard.low.device)
    specs = []
    left = x  # the rows that no stage has answered yet
    for stage, figures in zip(cascade.stages, test["stages"], strict=True):
        threshold = -math.inf
        if signature.n_columns and (
            deferred := min(round(n * figures["deferred"] / test["samples"]), len(left))
        ):
            margins, order = signature.output.confidence(run_batched(stage, left)).sort()
            between = float(margins[deferred - 1 : deferred + 1].mean())
            threshold = between if deferred < len(left) else math.inf
            left = left[order[:deferred]]
        specs.append(stage.plan._replace(threshold=threshold, min_margin=0.0))
    twin = Cascade(signature, cascade.guard, cascade.members, specs, cascade.fallback, cascade.fallback_macs)
    return twin, Workload.of(twin, x)


def made_up_rows(cascade: Cascade, n: int) -> Inputs:
    """Return `n` synthetic rows that pass the range check."""
    signature, guard = cascade.signature, cascade.guard
    guards = {
        name: Guard(*torch.tensor(bounds))
        for name, bounds in (signature.featurizer.ranges if signature.featurizer else {}).items()
    }
    if layout := signature.layout:
        if layout.is_ragged or not all(field.is_float for field in layout.fields):
            raise InputError(
                "This run keeps no rows, and tokens, whole numbers and rows of many lengths cannot be made "
                "up with realistic timing. Name real rows in input=PATH."
            )
        fields: Any = layout.fields
        tensors = {
            name: made_up(guards[name].ranges(), (n, *shape)).to(getattr(torch, dtype))
            for name, dtype, shape in fields
        }
        return _log_of(tensors, layout)
    # A user's models know which inputs must be whole numbers.
    ranges = next((module.probe for module in cascade.modules() if isinstance(module, Frozen)), {})
    if not ranges.get("reach", torch.zeros(())).any():
        guard = guards.get(ONLY, guard)
        shape = signature.shape if guard.low.numel() > 1 else ()
        ranges = {
            name: value.reshape(shape) if value.ndim else value for name, value in guard.ranges().items()
        }
    return made_up(ranges, (n, *signature.shape))

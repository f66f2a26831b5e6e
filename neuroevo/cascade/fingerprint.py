"""The fingerprint of a cascade's arithmetic: the scores of its compressed models on synthetic inputs.

int8 and bfloat16 give other results on other processors. A compressed model therefore has two *forms*: the
fast one that was chosen, and a portable one (`StageModel.portable`). Both are certified.
"""

from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from neuroevo.cascade.guard import made_up
from neuroevo.cascade.machine_check import N_ROWS, are_same, chained_scores
from neuroevo.cascade.models.frozen import Frozen
from neuroevo.cascade.signature import Signature
from neuroevo.core.batches import Batch, tensors_of
from neuroevo.core.failures import tolerating_errors
from neuroevo.data.inputs import subsample
from neuroevo.data.layout import Layout
from neuroevo.data.log import layout_of, typical
from neuroevo.data.ranges import common_ranges
from neuroevo.data.rows import Rows
from neuroevo.runtimes.chains import earlier_parts, link
from neuroevo.runtimes.model import Saved, StageModel, under
from neuroevo.runtimes.registry import runtime_of
from neuroevo.runtimes.timing import one_thread

TENSORS = ("fast", "portable", "scale", "error")  # of a fingerprint
SAMPLED_ROWS = 512  # the inputs lie within the range that many of these rows reach


class SyntheticBatch(NamedTuple):
    """The recipe of a batch that is like the task's, but holds no value of any one row.

    Attributes:
        layout: the tensors of the batch, none of them ragged.
        ranges: "centre.NAME" and "reach.NAME" of each tensor, as `made_up` takes them.
    """

    layout: Layout
    ranges: dict[str, Tensor]

    @classmethod
    def like(cls, rows: Rows) -> Self:
        """Return the recipe for rows of the mean size of these, with no padding."""
        sample = subsample(len(rows), SAMPLED_ROWS)
        x = rows.x[sample]
        cluster = None if rows.cluster is None else rows.cluster[sample]
        is_table = layout_of(x) is None and x.ndim == 2
        common = common_ranges(x, cluster, axes=int(is_table), strict=True)
        example = typical(x)
        sizes = {size for tensor in tensors_of(example).values() for size in tensor.shape[1:]}
        ranges: dict[str, Tensor] = {}
        for name, tensor in tensors_of(example).items():
            low, high = common[name]
            if not tensor.is_floating_point():
                usual = tensor.flatten().long().mode().values.cpu()
                is_mask = bool(high - low <= 1)
                is_length = tensor.ndim == 1 and int(usual) in sizes
                if is_mask or is_length:  # random values would describe padding that is not there
                    low = high = usual.double()
            ranges |= {
                f"centre.{name}": ((low + high) / 2).float(),
                f"reach.{name}": ((high - low) / 2).float(),
            }
        return cls(Layout.of(example), ranges)

    def batch(self, device: torch.device) -> Batch:
        """Return the `N_ROWS` rows, which are the same on every machine."""
        tensors = {}
        for field in self.layout.fields:
            spec = {key: self.ranges[f"{key}.{field.name}"] for key in ("centre", "reach")}
            shape: Any = (N_ROWS, *field.shape)
            values = made_up(spec | {"whole": torch.tensor(not field.is_float)}, shape)
            tensors[field.name] = values.to(device, getattr(torch, field.dtype))
        return self.layout.packed(tensors)


class Fingerprint(NamedTuple):
    """What the compressed models of a cascade computed on the machine that certified them.

    Attributes:
        inputs: the recipe of the inputs.
        fast: the `[models, rows, classes]` scores of the forms that were chosen.
        portable: those of the portable forms.
        scale: the `[models]` spread of the scores, against which differences are measured.
        error: the `[models]` mean difference of each portable form from the fallback; infinite if unknown.
        device: the type of the cascade's device, such as "cpu".
    """

    inputs: SyntheticBatch
    fast: Tensor
    portable: Tensor
    scale: Tensor
    error: Tensor
    device: str

    def saved(self) -> Saved:
        """Return what a run folder stores of it."""
        data = {"layout": self.inputs.layout.to_json(), "device": self.device}
        ranges = {f"ranges.{name}": tensor for name, tensor in self.inputs.ranges.items()}
        return Saved(data, {name: getattr(self, name) for name in TENSORS} | ranges)

    @classmethod
    def restored(cls, saved: Saved) -> Self:
        """Rebuild a fingerprint from the result of `saved`."""
        data, tensors = saved
        inputs = SyntheticBatch(Layout.from_json(data["layout"]), under("ranges", tensors))
        return cls(inputs, device=str(data["device"]), **{name: tensors[name] for name in TENSORS})


def is_compressed(model: object) -> bool:
    """Return whether neuroevo made this model from the fallback, so that its arithmetic must be checked."""
    is_own = isinstance(model, StageModel) and not isinstance(model, Frozen)
    return is_own and (model.external or model.runtime != "torch")  # type: ignore[attr-defined]


def portable_forms(models: Sequence[Any]) -> list[Any]:
    """Return the portable form of each model, which is often the model itself. The models are not changed."""
    forms = [model.portable() if isinstance(model, StageModel) else model for model in models]
    if are_same(forms, models):
        return forms
    forms = [copy(form) if earlier_parts(form) else form for form in forms]
    link(forms)
    return forms


@torch.no_grad()
def scores_on(batch: Batch, models: Sequence[StageModel], signature: Signature) -> Tensor | None:
    """Return the `[models, rows, classes]` scores, or None if a model fails or its runtime is missing.

    The models must be in the order in which they run.
    """
    with tolerating_errors():
        pooled = None if all(model.external for model in models) else signature.pooled(batch)
        scores = chained_scores(models, signature.for_stages(batch), pooled, signature.output.n_scores)
        return None if scores is None else torch.from_numpy(scores)
    return None


def scores_on_one_thread(batch: Batch, models: Sequence[StageModel], signature: Signature) -> Tensor | None:
    """Return `scores_on` with one thread. The number of threads can change the order of sums."""
    models = [runtime_of(model).for_timing(model) for model in models]
    with one_thread():
        return scores_on(batch, models, signature)

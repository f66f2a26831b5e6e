"""Noticing that a model has changed since the cascade was certified, for example by further training."""

import warnings
import zlib
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from neuroevo.cascade.audit import BudgetWarning
from neuroevo.cascade.models.frozen import Frozen
from neuroevo.cascade.models.probe import repeats_probe
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stamp import AttributeKey, Stamp, weights_of

HARMLESS_CHANGES = 3  # an attribute that changes so often without effect is a counter or a cache


class Owner(Protocol):
    """The part of `Cascade` that the watch needs."""

    signature: Signature

    def certified_models(self) -> Sequence[nn.Module]: ...


class WeightWatch:
    """Says whether some models are still those that were certified.

    They are if their weights have the same checksums, and they give the same scores on their made-up probe
    inputs. That is too slow for every call, so it is checked only once a `Stamp` has stopped holding.
    """

    def __init__(self, owner: Owner) -> None:
        self._certified = _checksums(owner.certified_models())
        self._harmless_changes = Counter[AttributeKey]()
        self._stamp: Stamp | None = self.new_stamp(owner)
        self._changed = False

    def new_stamp(self, owner: Owner, own_tables: Sequence[dict[str, Any]] = ()) -> Stamp:
        """Return a stamp of the owner's models as they are, and of the tensors in `own_tables`."""
        ignored = {key for key, count in self._harmless_changes.items() if count >= HARMLESS_CHANGES}
        return Stamp(owner.certified_models(), own_tables, ignored)

    def has_changed(self, owner: Owner) -> bool:
        """Compare the owner's models with the certified ones, and warn when they come to differ."""
        if self._stamp is not None and self._stamp.holds():
            return self._changed
        touched = list(self._stamp.changed_attributes()) if self._stamp else []
        models = owner.certified_models()
        changed = _checksums(models) != self._certified or not all(
            repeats_probe(model, owner.signature.shape) for model in models if isinstance(model, Frozen)
        )
        if not changed and not self._changed:
            self._harmless_changes.update(touched)
        is_new = changed and not self._changed
        self._changed = changed
        self._stamp = self.new_stamp(owner)
        if is_new:
            warnings.warn(
                "The fallback, or a model of yours in a stage, has changed since the cascade was certified. "
                "The fallback now answers every row. Certify the stages again with neuroevo.recalibrate.",
                BudgetWarning,
                stacklevel=4,
            )
        return changed

    def forget_stamp(self) -> None:
        """Make the next call compare the checksums. That is needed after a model was replaced."""
        self._stamp = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stamp": None, "_harmless_changes": Counter()}  # they hold addresses


def _checksums(models: Sequence[nn.Module]) -> list[Any]:
    """Return the layers' types and checksums of the weights in float32, which no change of device affects."""
    checksums: list[Any] = [type(module).__name__ for model in models for module in model.modules()]
    for tensor in chain.from_iterable(map(weights_of, models)):
        values = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
        checksums.append(zlib.crc32(np.from_dlpack(values.to("cpu", torch.float32).contiguous()).data))
    return checksums

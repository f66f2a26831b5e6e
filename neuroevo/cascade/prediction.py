"""The result of `Cascade.predict`."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuroevo.cascade.signature import Signature
from neuroevo.kernels.results import AFTER_SCORES, FIELDS, field


@dataclass(eq=False)
class Prediction:
    """A cascade's answers for a batch.

    The answers are in `label` or in `value`, in the shape that the kind of output gives them. The other of
    the two is `[N]`, and holds -1 or NaN. `scores` has the shape of the fallback's, and the rest are `[N]`.
    """

    label: Tensor  # indices into `classes`, booleans, or positions of documents; -1 or False if unanswered
    stage: Tensor  # the stage that answered; `len(stages)` for the fallback, and also if nothing answered
    margin: Tensor  # of the last model that saw the row; NaN if none did, or if it has no margin
    answered: Tensor  # False for a row with NaN or infinity, or one that was deferred to no fallback
    value: Tensor  # numbers or vectors; NaN if unanswered
    scores: Tensor  # of the last model that saw the row; NaN if none did
    macs: Tensor  # the total cost of the models that ran on the row

    def __iter__(self) -> Iterator[Tensor]:
        return (getattr(self, column.name) for column in fields(self))

    @classmethod
    def of(cls, answers: Tensor, **others: Tensor) -> "Prediction":
        """Return the prediction with these `answers` in the field that suits their type."""
        unused = {
            "label": torch.full_like(others["stage"], -1),
            "value": torch.full_like(others["margin"], torch.nan),
        }
        return cls(**unused | {"value" if answers.is_floating_point() else "label": answers}, **others)


class _Unpacked:
    """A field of a `PackedPrediction`. It becomes a tensor when it is first read."""

    def __set_name__(self, _: type, name: str) -> None:
        self.name = name

    def __get__(self, packed: Any, _: type) -> Any:
        if packed is None:
            return self
        signature = packed._signature
        results = packed._results
        name = self.name
        if isinstance(results, np.ndarray):
            tensor = torch.from_numpy(field(results, packed._n, signature.n_columns, name))
        else:  # cloned, because torch.save refuses views of one buffer that differ in type
            tensor = _tensor_field(results, packed._n, signature.n_columns, name).clone()
        if signature.target_offset and name in ("value", "scores"):
            tensor = tensor.double() + signature.target_offset
        packed.__dict__[name] = tensor
        return tensor


class _UnpackedLabel(_Unpacked):
    """The field that nearly every caller reads. It begins the CPU's buffer, which allows a short cut."""

    def __get__(self, packed: Any, owner: type) -> Any:
        if packed is None or type(packed._results) is not np.ndarray:
            return super().__get__(packed, owner)
        packed.label = label = torch.from_numpy(packed._results[: packed._n])
        return label


class _Decoded(_Unpacked):
    """`label` or `value` of a kind that the kernels route, but do not decode."""

    def __get__(self, packed: Any, _: type) -> Any:
        if packed is None:
            return self
        spec = packed._signature.spec
        if self.name != spec.field:
            found = torch.full((packed._n,), -1 if self.name == "label" else torch.nan, device="cpu")
        elif field(packed._results, packed._n, spec.n_scores, "answered").all():
            found = spec.decode(packed.scores)
        else:
            found = spec.answers(packed.scores, packed.answered)
        packed.__dict__[self.name] = found
        return found


class PackedPrediction(Prediction):
    """A prediction that is stored in the byte buffer which the kernels wrote.

    Creating seven tensors takes longer than running a small net, so each is created only when it is read.
    """

    label: Any = _UnpackedLabel()
    stage, margin, answered, value, scores, macs = (_Unpacked() for _ in range(6))

    def __init__(self, results: np.ndarray | Tensor, n: int, signature: Signature) -> None:
        self._results = results
        self._n = n
        self._signature = signature

    def __reduce__(self) -> tuple[type, tuple[Tensor, ...]]:
        return Prediction, tuple(self)


class DecodedPrediction(PackedPrediction):
    """A packed prediction of any kind but classification. Its answers are decoded from its scores."""

    label, value = _Decoded(), _Decoded()


def _tensor_field(results: Tensor, n: int, n_classes: int, name: str) -> Tensor:
    """Do the same as `field` for results in a tensor, such as those on a GPU."""
    (kind, before) = FIELDS[name]
    width = n_classes or 1
    dtype = getattr(torch, kind.__name__)
    start = n * (before + 4 * width * (name in AFTER_SCORES))
    if name == "scores":
        return results[start : start + 4 * n * width].view(dtype).view(n, width)
    return results[start : start + n * dtype.itemsize].view(dtype)

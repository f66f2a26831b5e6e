"""The result of `Cascade.predict`."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuroevo.cascade.signature import Signature
from neuroevo.kernels.results import field, tensor_field


@dataclass(eq=False)
class Prediction:
    """A cascade's answers for a batch.

    Every field has the shape `[N]`, except `scores`, which is `[N, classes]`, or `[N, 1]` in regression.
    """

    label: Tensor  # an index into `classes`; -1 if unanswered, and in regression
    stage: Tensor  # the stage that answered; `len(stages)` for the fallback, and also if nothing answered
    margin: Tensor  # of the last model that saw the row; NaN in regression, or if none did
    answered: Tensor  # False for a row with NaN or infinity, or one that was deferred to no fallback
    value: Tensor  # the answer in regression; NaN if unanswered, and in classification
    scores: Tensor  # of the last model that saw the row; NaN if none did
    macs: Tensor  # the total cost of the models that ran on the row

    def __iter__(self) -> Iterator[Tensor]:
        return (getattr(self, column.name) for column in fields(self))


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
            tensor = torch.from_numpy(field(results, packed._n, len(signature.classes), name))
        else:  # cloned, because torch.save refuses views of one buffer that differ in type
            tensor = tensor_field(results, packed._n, len(signature.classes), name).clone()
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

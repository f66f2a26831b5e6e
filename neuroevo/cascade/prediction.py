"""What `Cascade.predict` gives."""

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
    """Each is `[N]`, but `scores`, which is `[N, classes]`, or `[N, 1]` in regression."""

    label: Tensor  # an index into `classes`; -1 if unanswered, and in regression
    stage: Tensor  # the model that answered; `len(stages)` for the fallback, and if none did
    margin: Tensor  # of the last model to see the row; NaN in regression, or if none did
    answered: Tensor
    value: Tensor  # regression's answer; NaN if unanswered, and for classes
    scores: Tensor
    macs: Tensor  # what the row cost

    def __iter__(self) -> Iterator[Tensor]:
        return (getattr(self, one.name) for one in fields(self))


class _Unpacked:
    def __set_name__(self, _: type, name: str) -> None:
        self.name = name

    def __get__(self, packed: Any, _: type) -> Any:
        if packed is None:
            return self
        signature, name = packed._signature, self.name
        if isinstance(results := packed._results, np.ndarray):
            tensor = torch.from_numpy(field(results, packed._n, len(signature.classes), name))
        else:  # a copy, as torch.save refuses views of one buffer that differ in type
            tensor = tensor_field(results, packed._n, len(signature.classes), name).clone()
        if signature.target_offset and name in ("value", "scores"):
            tensor = tensor.double() + signature.target_offset
        packed.__dict__[name] = tensor
        return tensor


class PackedPrediction(Prediction):
    """Seven tensors take longer to make than a small net takes to run, so each is made when it is read."""

    label, stage, margin, answered, value, scores, macs = (_Unpacked() for _ in range(7))

    def __init__(self, results: np.ndarray | Tensor, n: int, signature: Signature) -> None:
        self._results, self._n, self._signature = results, n, signature

    def __reduce__(self) -> tuple[type, tuple[Tensor, ...]]:
        return Prediction, tuple(self)

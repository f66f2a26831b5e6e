"""What a model's outputs mean: its answer, how confident it is, and whether two answers differ."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from neuroevo.nets.margin import margin


class OutputSpec(ABC):
    """Interprets the `[N, outputs]` outputs of the stages and of the fallback, for one kind of task.

    The compiled kernels and the C and ONNX exports have their own code for the same rules.

    Attributes:
        field: the field of a `Prediction` that holds the answers.
    """

    field: str

    @property
    @abstractmethod
    def n_scores(self) -> int:
        """The columns that hold scores. An evolved net may have one more output, for "don't know"."""

    @abstractmethod
    def decode(self, scores: Tensor, valid: Tensor | None = None) -> Tensor:
        """Return the `[N]` answers for `[N, n_scores]` scores. A row that is not `valid` gets no answer."""

    @abstractmethod
    def confidence(self, outputs: Tensor) -> Tensor:
        """Return the `[N]` values that a stage compares with its threshold. Higher is more confident."""

    @abstractmethod
    def confidence_error(self, scores: Tensor, reference: Tensor) -> Tensor:
        """Return `[N]`: how much more confident `scores` are of their answer than the `reference` scores."""

    @abstractmethod
    def accepts(self, outputs: Tensor, threshold: float, min_margin: float = 0.0) -> Tensor | None:
        """Return the `[N]` mask of the rows that a stage answers. None is a quick way to say all of them."""

    @abstractmethod
    def differ(self, answers: Any, reference: Any) -> Any:
        """Return the `[N]` mask of the answers that differ from the `reference`. Both are tensors or arrays.

        Where the reference has no answer, there is nothing to differ from.
        """


@dataclass(frozen=True)
class Classification(OutputSpec):
    """The answer is the class with the top score, or -1 for none. Confidence is the top-two margin."""

    n_classes: int
    field = "label"

    @property
    def n_scores(self) -> int:
        return self.n_classes

    def decode(self, scores: Tensor, valid: Tensor | None = None) -> Tensor:
        return scores.argmax(1) if valid is None else torch.where(valid, scores.argmax(1), -1)

    def confidence(self, outputs: Tensor) -> Tensor:
        return margin(outputs, self.n_classes)

    def confidence_error(self, scores: Tensor, reference: Tensor) -> Tensor:
        top_two = scores.topk(2)
        return (reference.gather(1, top_two.indices) - top_two.values).diff()[:, 0]

    def accepts(self, outputs: Tensor, threshold: float, min_margin: float = 0.0) -> Tensor | None:
        margins = self.confidence(outputs)
        lowest, highest = (margins, margins) if margins.numel() == 1 else margins.aminmax()
        if threshold <= lowest.item() and highest.item() < math.inf and not min_margin:
            return None
        accepted = (margins >= threshold) & (margins < math.inf)
        if min_margin:
            accepted &= self.confidence(outputs.sigmoid()) >= min_margin
        return accepted

    def differ(self, answers: Any, reference: Any) -> Any:
        return (answers != reference) & (reference >= 0)


class Regression(OutputSpec):
    """The answer is the single output, or NaN for none. There is no confidence: any finite value stands."""

    field = "value"
    n_scores = 1

    def decode(self, scores: Tensor, valid: Tensor | None = None) -> Tensor:
        return scores[:, 0] if valid is None else torch.where(valid, scores[:, 0], torch.nan)

    def confidence(self, outputs: Tensor) -> Tensor:
        return torch.full_like(outputs[:, 0], torch.nan)

    def confidence_error(self, scores: Tensor, reference: Tensor) -> Tensor:
        return self.confidence(scores)

    def accepts(self, outputs: Tensor, threshold: float, min_margin: float = 0.0) -> Tensor | None:
        return outputs[:, 0].isfinite()

    def differ(self, answers: Any, reference: Any) -> Any:
        return (answers != reference) & (reference == reference)  # only NaN is not equal to itself

"""`OutputSpec`, the interface of a kind of output."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from typing import Self

import numpy as np
import torch
from torch import Tensor

from neuroevo.core.batches import Batch, n_rows
from neuroevo.kernels.program import Rule


class OutputSpec(ABC):
    """Says what a model's `[N, outputs]` scores mean, and which changes of its answer the guarantee bounds.

    For a kind of your own, write a frozen dataclass with `decode` and `differ`. `confidence`, `loss` and
    `describe` are optional, and the other methods are for neuroevo itself. Use only PyTorch operators, with
    no branch on the values, so that the ONNX export can trace them.

    Attributes:
        kind: the name of the kind in reports and run folders.
        n_scores: the number of the model's outputs. It is set once the model has been tried.
        field: the field of a `Prediction` that holds the answers: "value" for floats, and otherwise "label".
        blank: the score that pads a row which is shorter than others.
    """

    kind = "custom"
    n_scores = 0
    field = "label"
    blank = 0.0

    @abstractmethod
    def decode(self, scores: Tensor) -> Tensor:
        """Return the `[N, ...]` answers for `[N, outputs]` scores."""

    @abstractmethod
    def differ(self, answers: Tensor, reference: Tensor) -> Tensor:
        """Return the `[N]` mask of the rows whose answers count as different from the fallback's."""

    def confidence(self, outputs: Tensor) -> Tensor:
        """Return the `[N]` margins: how far each row's scores lie from another answer, and 0 for a tie.

        Do not override this if there is no such distance. An evolved net then gets one more output, which
        predicts the logarithm of its error, and any other stage answers either all the rows or none.
        """
        if outputs.shape[1] > self.n_scores:
            return (-outputs[:, self.n_scores]).exp()
        return torch.ones_like(outputs[:, 0])

    def loss(self, scores: Tensor, teacher: Tensor) -> Tensor:
        """Return the `[N]` differentiable losses with which a stage learns the fallback's scores."""
        return (scores - teacher).square().mean(1)

    def describe(self) -> str:
        """Return a clause that says when an answer differs, as in "any label differs"."""
        return f"{type(self).__name__}.differ says so"

    @property
    def has_margin(self) -> bool:
        """Whether the scores themselves show how safe an answer is."""
        return type(self).confidence is not OutputSpec.confidence

    @property
    def rule(self) -> Rule | None:
        """How the compiled router finds the margin, or None if it cannot serve this kind."""
        return Rule.GIVEN if self.has_margin else Rule.PREDICTED_ERROR

    @property
    def n_net_outputs(self) -> int:
        """The number of outputs of an evolved net."""
        return self.n_scores + (not self.has_margin)

    def sized(self, n_scores: int) -> Self:
        """Return a copy of this spec for a model with so many outputs."""
        sized = copy(self)
        vars(sized).update(n_scores=n_scores)  # a frozen dataclass refuses assignment
        is_float = sized.decode(torch.ones(2, n_scores, device="cpu")).is_floating_point()
        vars(sized).update(field="value" if is_float else "label")
        return sized

    def for_nets(self, scores: Tensor) -> "tuple[OutputSpec, Tensor]":
        """Return the `[N, k]` targets that evolved nets learn from the fallback's scores, and their kind."""
        return self, scores

    def scores_of(self, model: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        """Return the scores that a whole model, such as the fallback, gives a batch."""
        return model(batch)

    def of_stage(self, outputs: Tensor, batch: Batch, rows: Tensor | None = None) -> Tensor:
        """Return a stage's outputs for these `rows` of a batch, or for all, in the shape of the scores."""
        return outputs

    def shape_for(self, batch: Batch) -> tuple[int, ...]:
        """Return the shape of the scores of a batch."""
        return n_rows(batch), self.n_scores

    def is_valid(self, scores: Tensor) -> Tensor:
        """Return the `[N]` mask of the rows whose scores give an answer."""
        return scores.isfinite().flatten(1).all(1)

    def answers(self, scores: Tensor, valid: Tensor) -> Tensor:
        """Return the answers. A row that is not `valid` gets NaN, False or -1, whichever suits their type."""
        found = self.decode(scores)
        valid = valid.view(-1, *[1] * (found.ndim - 1))
        if found.dtype == torch.bool:
            return found & valid
        return torch.where(valid, found, torch.nan if found.is_floating_point() else -1)

    def differing(self, answers: Tensor, reference_scores: Tensor) -> Tensor:
        """Return `differ`, given the fallback's scores. Where those give no answer, nothing differs."""
        return self.differ(answers, self.decode(reference_scores)) & self.is_valid(reference_scores)

    def accepts(self, outputs: Tensor, threshold: float, min_margin: float = 0.0) -> Tensor | None:
        """Return the `[N]` mask of the rows that a stage answers. None is a quick way to say all of them."""
        margins = self.confidence(outputs)
        return (margins >= threshold) & (margins < math.inf) & self.is_valid(outputs)

    def confidence_error(self, scores: Tensor, reference: Tensor) -> Tensor:
        """Return `[N]`: how much more confident `scores` are of their answer than the `reference` scores."""
        other = self.confidence(reference)
        differs = self.differ(self.decode(scores), self.decode(reference))
        return self.confidence(scores) - torch.where(differs, -other, other)

    def classes_in(self, answers: Tensor) -> Tensor | None:
        """If an answer can hold several classes, return the `[N, classes]` mask of those that it holds."""
        return None

    def cells(self, answers: Tensor, classes: Sequence[str]) -> list[str]:
        """Return each answer as the text of a CSV cell. Several values are separated by spaces."""
        values = answers.reshape(len(answers), -1).numpy(force=True).astype(str)
        return [" ".join(row) for row in np.where(values == "nan", "", values).tolist()]

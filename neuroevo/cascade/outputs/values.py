"""The kinds of output whose answers are numbers. They have no margin, so a stage predicts its own error."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from neuroevo.cascade.outputs.spec import OutputSpec
from neuroevo.kernels.program import Rule


@dataclass(frozen=True)
class Tolerant(OutputSpec):
    """An answer differs if its `distance` from the fallback's is above `tolerance`."""

    tolerance: float

    @abstractmethod
    def distance(self, answers: Tensor, reference: Tensor) -> Tensor:
        """Return the `[N]` distances between two answers."""

    def differ(self, answers: Tensor, reference: Tensor) -> Tensor:
        return ~(self.distance(answers, reference) <= self.tolerance)


@dataclass(frozen=True)
class Regression(Tolerant):
    """The answer is the outputs themselves: `[N]` if there is one, and otherwise `[N, outputs]`."""

    kind = "regression"

    def decode(self, scores: Tensor) -> Tensor:
        return scores[:, 0] if self.n_scores == 1 else scores

    def distance(self, answers: Tensor, reference: Tensor) -> Tensor:
        gaps = (answers - reference).abs()
        return gaps if gaps.ndim == 1 else gaps.amax(1)

    def describe(self) -> str:
        return f"{'the value' if self.n_scores == 1 else 'any output'} is more than {self.tolerance:g} off"


@dataclass(frozen=True)
class Embedding(Tolerant):
    """The answer is a vector, of which the direction counts."""

    kind = "embedding"

    def decode(self, scores: Tensor) -> Tensor:
        return scores

    def distance(self, answers: Tensor, reference: Tensor) -> Tensor:
        cosines = F.cosine_similarity(answers, reference, eps=1e-18)
        return torch.where((answers == reference).all(1), 0, 1 - cosines)  # two zero vectors are the same

    def loss(self, scores: Tensor, teacher: Tensor) -> Tensor:
        """Return about the cosine distance if the lengths agree, and more if they do not."""
        lengths = teacher.square().sum(1)
        return (scores - teacher).square().sum(1) / (lengths + 1e-3 * lengths.mean() + 1e-30) / 2

    def describe(self) -> str:
        return f"the cosine distance between the two vectors is above {self.tolerance:g}"


class Estimate(OutputSpec):
    """The single output of a model without a fallback. There is no confidence: any finite value stands."""

    kind = "regression"
    n_scores = 1
    field = "value"
    rule = Rule.TOP_TWO  # which gives no margin where there are no classes

    def decode(self, scores: Tensor) -> Tensor:
        return scores[:, 0]

    def differ(self, answers: Tensor, reference: Tensor) -> Tensor:
        return answers != reference

    def confidence(self, outputs: Tensor) -> Tensor:
        return torch.full_like(outputs[:, 0], torch.nan)

    def accepts(self, outputs: Tensor, threshold: float, min_margin: float = 0.0) -> Tensor | None:
        return outputs[:, 0].isfinite()

"""The kinds of output whose answers are classes: one for a row, several for a row, or one for each token."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from neuroevo.cascade.outputs.spec import OutputSpec
from neuroevo.core.batches import Batch, first_of, n_rows, tensors_of
from neuroevo.data.log import in_width
from neuroevo.kernels.program import Rule
from neuroevo.nets.margin import margin

TEMPERATURE = 3.0  # softens the logits in the losses, so that a stage learns the fallback's doubts too
NOT_ZERO = 1e-30  # added to the scores of real tokens, which it changes only if they are zero


def divergence(scores: Tensor, teacher: Tensor) -> Tensor:
    """Return the KL divergence of logits from the teacher's, along the last axis, at a high temperature."""
    student_log, teacher_log = (logits.div(TEMPERATURE).log_softmax(-1) for logits in (scores, teacher))
    return TEMPERATURE**2 * F.kl_div(student_log, teacher_log, reduction="none", log_target=True).sum(-1)


@dataclass(frozen=True)
class Classification(OutputSpec):
    """The answer is the class with the top score, or -1 for none. Confidence is the top-two margin."""

    n_classes: int

    kind = "classification"
    rule = Rule.TOP_TWO

    @property
    def n_scores(self) -> int:  # type: ignore[override]
        return self.n_classes

    def decode(self, scores: Tensor) -> Tensor:
        return scores.argmax(1)

    def differ(self, answers: Tensor, reference: Tensor) -> Tensor:
        return answers != reference

    def confidence(self, outputs: Tensor) -> Tensor:
        return margin(outputs, self.n_classes)

    def loss(self, scores: Tensor, teacher: Tensor) -> Tensor:
        return divergence(scores, teacher)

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

    def cells(self, answers: Tensor, classes: Sequence[str]) -> list[str]:
        return [classes[label] for label in answers.tolist()]


@dataclass(frozen=True)
class MultiLabel(OutputSpec):
    """Each score is a label's logit, less that of its threshold. The answer is `[N, labels]` booleans."""

    kind = "multilabel"
    rule = Rule.NEAREST_ZERO

    def decode(self, scores: Tensor) -> Tensor:
        return scores > 0

    def differ(self, answers: Tensor, reference: Tensor) -> Tensor:
        return (answers != reference).any(1)

    def confidence(self, outputs: Tensor) -> Tensor:
        return outputs.abs().amin(1)

    def loss(self, scores: Tensor, teacher: Tensor) -> Tensor:
        def entropy(logits: Tensor) -> Tensor:
            chances = (teacher / TEMPERATURE).sigmoid()
            return F.binary_cross_entropy_with_logits(logits / TEMPERATURE, chances, reduction="none")

        return TEMPERATURE**2 * (entropy(scores) - entropy(teacher)).sum(1)

    def describe(self) -> str:
        return "any label differs"

    def classes_in(self, answers: Tensor) -> Tensor:
        return answers

    def cells(self, answers: Tensor, classes: Sequence[str]) -> list[str]:
        return [
            _as_json([name for name, holds in zip(classes, row, strict=True) if holds])
            for row in answers.tolist()
        ]


@dataclass(frozen=True)
class Tagging(OutputSpec):
    """The scores are `[N, tokens, tags]`, and the answer is each token's tag, or -1 for padding.

    Padding is on the right, and all its scores are zero. An evolved net cannot read single tokens. Its only
    output is the margin with which every token of the row has the usual tag, such as "no entity".

    Attributes:
        padding: the name of a tensor of the batch that shows the padding, and its value there.
        n_tokens: the length of every row, if there is no padding.
        usual: the tag that most tokens have.
    """

    padding: Sequence | None = None
    n_tokens: int = 0
    usual: int = 0

    kind = "tagging"
    rule = None
    n_net_outputs = 1

    def decode(self, scores: Tensor) -> Tensor:
        return torch.where(_is_real(scores), scores.argmax(-1), -1)

    def differ(self, answers: Tensor, reference: Tensor) -> Tensor:
        width = max(answers.shape[1], reference.shape[1])
        return (in_width(answers, width, -1) != in_width(reference, width, -1)).any(1)

    def confidence(self, outputs: Tensor) -> Tensor:
        best, second = outputs.topk(2).values.unbind(2)
        return _least_of_real(best - second, outputs)

    def loss(self, scores: Tensor, teacher: Tensor) -> Tensor:
        teacher = in_width(teacher, scores.shape[1])
        return (divergence(scores, teacher) * _is_real(teacher)).sum(1)

    def describe(self) -> str:
        return "any token's tag differs"

    def for_nets(self, scores: Tensor) -> tuple[OutputSpec, Tensor]:
        others = scores.index_fill(2, torch.tensor([self.usual], device=scores.device), -math.inf)
        return _AllUsual().sized(1), _least_of_real(scores[..., self.usual] - others.amax(2), scores)[:, None]

    def least_sure(self, scores: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
        """Return both `[N, tags]` scores for the token of each row that the teacher doubts most."""
        gaps = torch.where(_is_real(teacher), margin(teacher, self.n_scores), math.inf)
        places = torch.arange(len(teacher), device=teacher.device), gaps.argmin(1)
        return in_width(scores, teacher.shape[1])[places], teacher[places]

    def real_tokens(self, batch: Batch) -> Tensor:
        """Return the `[N, tokens]` mask of the tokens that are not padding."""
        if not self.padding:
            return first_of(batch).new_ones((n_rows(batch), self.n_tokens), dtype=torch.bool)
        name, value = self.padding
        real = tensors_of(batch)[name] != value
        return real if real.ndim == 2 else real.flatten(2).any(2)

    def scores_of(self, model: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        scores = model(batch)
        return without_padding(scores, self.real_tokens(batch)) if self.padding else scores + NOT_ZERO

    def of_stage(self, outputs: Tensor, batch: Batch, rows: Tensor | None = None) -> Tensor:
        real = self.real_tokens(batch).to(outputs.device)
        real = real if rows is None else real[rows]
        if outputs.ndim == 2:  # from a net
            is_usual = torch.arange(self.n_scores, device=outputs.device) == self.usual
            return without_padding(outputs[:, None, :1].relu() * is_usual, real)
        return without_padding(in_width(outputs, real.shape[1]), real)

    def shape_for(self, batch: Batch) -> tuple[int, ...]:
        return *self.real_tokens(batch).shape, self.n_scores

    def classes_in(self, answers: Tensor) -> Tensor:
        found = answers.new_zeros((len(answers), 1 + self.n_scores), dtype=torch.bool)
        return found.scatter_(1, answers + 1, True)[:, 1:]

    def cells(self, answers: Tensor, classes: Sequence[str]) -> list[str]:
        return [_as_json([classes[tag] for tag in row if tag >= 0]) for row in answers.tolist()]


class _AllUsual(MultiLabel):
    """What a net in front of a tagger learns. It can answer only where its output is positive."""

    def confidence(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0]


def without_padding(scores: Tensor, real: Tensor) -> Tensor:
    """Return `[N, tokens, tags]` scores that are all zero at exactly the tokens which are not `real`."""
    return torch.where(real[..., None].to(scores.device), scores + NOT_ZERO, 0)


def _is_real(scores: Tensor) -> Tensor:
    return (scores != 0).any(-1)


def _least_of_real(by_token: Tensor, scores: Tensor) -> Tensor:
    return torch.where(_is_real(scores), by_token, math.inf).amin(1)


def _as_json(names: list[str]) -> str:
    return json.dumps(names, ensure_ascii=False)

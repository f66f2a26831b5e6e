"""Objectives map outputs `[P, N, outputs]` and targets `[N]` to losses `[P]`. Lower is better.

They alone know about classes, regression and "don't know", which is the output after the last class.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from neuroevo.cascade.harm import deferred_share
from neuroevo.core.errors import InputError, check_choice, check_range
from neuroevo.core.targets import build
from neuroevo.nets.activations import sigmoid
from neuroevo.nets.margin import margin, score_of, top_two
from neuroevo.optim.losses import as_losses

SCORINGS = ("auto", "cascade_cost", "cross_entropy", "competitive", "soft_competitive", "arithmetic")
TEMPERATURE = 2.0  # softens a teacher's scores, so that its second choices count
CPU_BLOCK = 2**17  # output values that are scored at once

RowLosses = Callable[[Tensor, Tensor], Tensor]  # outputs and targets to [P, N]


@dataclass(kw_only=True)
class ObjectiveSettings:
    # cascade_cost, cross_entropy, competitive, soft_competitive, arithmetic, or a function of your own. auto:
    # cascade_cost in a certified cascade; else competitive with "don't know", cross_entropy without.
    scoring: Any = "auto"
    # Whether "don't know" is an output. None: with competitive, soft_competitive and arithmetic scoring.
    dont_know: bool | None = None
    unknown_cost: float = 0.25  # the cost of "don't know", as a share of a full error
    runner_up_cost: float = 0.9  # the cost of a wrong answer whose second choice is right
    max_unknown: float = 1.0  # the quota: the share of rows on which "don't know" is charged unknown_cost
    min_correct: float = 0.0  # the share of rows that a net must get right to unlock "don't know"
    min_margin: float = 0.0  # two largest outputs closer than this, after a sigmoid, mean "don't know"
    # Without a fallback: the weight of each class's errors, by name; 1 where not named.
    class_weights: dict[Any, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.scoring = build(self.scoring, "objective", takes_batch=True)
        if not callable(self.scoring):
            check_choice("objective.scoring", self.scoring, SCORINGS)
        for name in ("unknown_cost", "runner_up_cost", "max_unknown", "min_correct", "min_margin"):
            check_range(f"objective.{name}", getattr(self, name), 0, 1)
        self.class_weights = {str(name): weight for name, weight in self.class_weights.items()}
        for name, weight in self.class_weights.items():
            check_range(f"objective.class_weights.{name}", weight, 1e-6)


class Objective(Protocol):
    n_outputs: int

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss that selection uses; it need not be differentiable."""

    def surrogate(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """`[P, N]`: a differentiable loss for each row. For classes, `targets` may be a teacher's scores."""

    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """`[P, N]`: 0 for the right class and 1 otherwise, or the residual."""

    def right(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """`[P, N]`: the rows that instance selection may draw less often."""


class SquaredError:
    n_outputs = 1

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _means(self.surrogate, outputs, targets)

    def surrogate(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.errors(outputs, targets).square()

    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs[..., 0] - targets

    def right(self, outputs: Tensor, targets: Tensor) -> Tensor:
        size = self.errors(outputs, targets).abs()
        return size <= size.median(dim=1, keepdim=True).values


class CrossEntropy:
    """The smooth loss for classes, and the base of the other scorings, which share it as their surrogate."""

    def __init__(self, classes: tuple[str, ...], dont_know: bool, settings: ObjectiveSettings) -> None:
        if unknown := sorted(set(settings.class_weights) - set(classes)):
            raise InputError(
                f"objective.class_weights names {unknown[0]!r}; the classes are {list(classes)}."
            )
        self.settings, self.n_classes, self.n_outputs = settings, len(classes), len(classes) + dont_know
        weights = torch.tensor([settings.class_weights.get(name, 1.0) for name in classes])
        self._weights = weights / weights.mean() if settings.class_weights else None

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _means(self.surrogate, outputs, targets)

    def _weighted(self, losses: Tensor, targets: Tensor) -> Tensor:
        if self._weights is None:
            return losses
        self._weights = self._weights.to(targets.device)
        return losses * self._weights[targets]

    def _weighted_means(self, losses: RowLosses, outputs: Tensor, targets: Tensor) -> Tensor:
        return _means(lambda block, y: self._weighted(losses(block, y), y), outputs, targets)

    def surrogate(self, outputs: Tensor, targets: Tensor) -> Tensor:
        classes = outputs[..., : self.n_classes].transpose(1, 2)
        if targets.ndim == 2:
            taught, targets = (targets.T / TEMPERATURE).softmax(0), targets.argmax(1)
            losses = -((classes / TEMPERATURE).log_softmax(1) * (TEMPERATURE * taught)).sum(1)
        else:
            losses = -score_of(classes.log_softmax(1).transpose(1, 2), targets)
        if self.n_outputs > self.n_classes:
            # Least when "don't know" wins on just the rows whose chance of error exceeds its cost.
            best, cost = classes.detach().amax(1), self.settings.unknown_cost
            lead, wrong = outputs[..., -1] - best, score_of(outputs.detach(), targets) < best
            losses = losses - torch.where(wrong, 1 - cost, cost) * F.logsigmoid(
                torch.where(wrong, lead, -lead)
            )
        return self._weighted(losses, targets)

    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (~self.right(outputs, targets)).float()

    def right(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return score_of(outputs, targets) > top_two(outputs)[1]


class Arithmetic(CrossEntropy):
    """The summed absolute distance of the outputs, through a sigmoid, from the one-hot target."""

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._weighted_means(_distance, outputs, targets)


class Competitive(CrossEntropy):
    """The largest output is the answer, and each row costs a share of a full error."""

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._weighted_means(self.shares, outputs, targets)

    def shares(self, outputs: Tensor, targets: Tensor) -> Tensor:
        settings, own = self.settings, score_of(outputs, targets)
        first, second = top_two(outputs)
        clear = first > second
        close = torch.zeros_like(clear)
        if settings.min_margin:
            close = clear & (sigmoid(first) - sigmoid(second) < settings.min_margin)
        decided = clear & ~close
        correct = decided & (own == first)
        shares = 1 - (decided & (own == second)) * (1 - settings.runner_up_cost)
        if self.n_outputs > self.n_classes:
            # Past the quota every "don't know" is excused in part, so that the order of rows is no matter.
            unsure = decided & (outputs[..., -1] == first)
            quota = settings.max_unknown * len(targets)
            excused = (quota / unsure.sum(1, keepdim=True).clamp(min=1)).clamp(max=1)
            unlocked = correct.sum(1, keepdim=True) >= settings.min_correct * len(targets) - 1e-9
            shares = shares + unsure * (excused * unlocked) * (settings.unknown_cost - shares)
        return shares.masked_fill(close, settings.unknown_cost) * ~correct


class SoftCompetitive(Competitive):
    """Competitive, where a full error is the arithmetic distance."""

    def shares(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return super().shares(outputs, targets) * _distance(outputs, targets)


class CascadeCost(CrossEntropy):
    """The share of rows that must go to the fallback if at most `allowed` may be answered wrongly."""

    def __init__(
        self, classes: tuple[str, ...], dont_know: bool, settings: ObjectiveSettings, allowed: float
    ) -> None:
        super().__init__(classes, dont_know, settings)
        self.allowed = allowed

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        wrong = score_of(outputs, targets) < outputs[..., : self.n_classes].amax(2)
        return deferred_share(margin(outputs, self.n_classes), wrong, self.allowed)


class OwnObjective:
    """A user's function from outputs and targets to `[P]` losses. The rest is as in the `usual` objective.

    If the function has a `surrogate`, gradient steps descend that.
    """

    def __init__(self, function: Callable[[Tensor, Tensor], Any], usual: Objective) -> None:
        self.function, self.n_outputs = function, usual.n_outputs
        self.surrogate = getattr(function, "surrogate", usual.surrogate)
        self.errors, self.right = usual.errors, usual.right

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if isinstance(losses := self.function(outputs, targets), Tensor):
            return losses
        return torch.as_tensor(as_losses(losses, len(outputs)), device=outputs.device)

    def unscaling(self, centre: float, scale: float, y: Tensor) -> "OwnObjective":
        """For shifted and scaled targets, such as `y`. The user's function still sees the task's units.

        Guessing the mean then loses 1, as it does in squared error, so prices and decay weigh the same.
        """

        def unscaled(losses: RowLosses, unit: float) -> Any:
            return lambda *pair: losses(*(one.double() * scale + centre for one in pair)) / unit

        guess = abs(unscaled(self, 1)(y.mean().expand(1, len(y), 1), y).item())
        unit = guess if 0 < guess < torch.inf else 1
        function = unscaled(self, unit)
        if hasattr(self.function, "surrogate"):
            function.surrogate = unscaled(self.surrogate, unit)
        return OwnObjective(function, SquaredError())


def _means(losses: RowLosses, outputs: Tensor, targets: Tensor) -> Tensor:
    """`[P]`. A CPU takes a few members at a time, so that the steps between stay in its cache."""
    if not outputs.is_cpu or outputs.numel() <= CPU_BLOCK:
        return losses(outputs, targets).mean(1)
    blocks = outputs.split(max(1, CPU_BLOCK // outputs[0].numel()))
    return torch.cat([losses(block, targets).mean(1) for block in blocks])


def _distance(outputs: Tensor, targets: Tensor) -> Tensor:
    return sigmoid(outputs).sum(2) + 1 - 2 * sigmoid(score_of(outputs, targets))


CLASS_OBJECTIVES = {
    "cross_entropy": CrossEntropy,
    "competitive": Competitive,
    "soft_competitive": SoftCompetitive,
    "arithmetic": Arithmetic,
}

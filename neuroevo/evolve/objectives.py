"""Objectives map outputs `[P, N, outputs]` and targets `[N]` to losses `[P]`. Lower is better.

They are the only part of a search that knows about classes, regression and "don't know". If a net can say
"don't know", that is the output after the last class.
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
TEMPERATURE = 2.0  # softens the logits of a teacher, so that its second choices count too
CPU_BLOCK = 2**17  # a CPU scores this many output values at once

RowLosses = Callable[[Tensor, Tensor], Tensor]  # maps outputs and targets to [P, N] losses


@dataclass(kw_only=True)
class ObjectiveSettings:
    """How the answers of a net are scored."""

    # cascade_cost, cross_entropy, competitive, soft_competitive, arithmetic, or a function of your own. auto:
    # cascade_cost in a certified cascade; else competitive with "don't know", cross_entropy without.
    scoring: Any = "auto"
    # Whether "don't know" is an output. None: with competitive, soft_competitive and arithmetic scoring.
    dont_know: bool | None = None
    unknown_cost: float = 0.25  # the cost of "don't know", as a share of a full error
    runner_up_cost: float = 0.9  # the cost of a wrong answer whose second choice is right
    max_unknown: float = 1.0  # "don't know" costs only unknown_cost on up to this share of the rows
    min_correct: float = 0.0  # a net must get this share of rows right before "don't know" costs less
    min_margin: float = 0.0  # if the top two outputs are closer, after a sigmoid, it means "don't know"
    # Without a fallback, the weight of the errors of each class, by name. Other classes have the weight 1.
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
    """Scores the outputs of P nets on N rows."""

    @property
    def n_outputs(self) -> int:
        """The number of outputs that a net needs."""

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the `[P]` losses that selection uses. They need not be differentiable."""

    def surrogate(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return a differentiable `[P, N]` loss. For classes, `targets` may be a teacher's logits."""

    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return `[P, N]` errors: 0 for the right class and 1 otherwise, or the residual in regression."""

    def right(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return a `[P, N]` mask of the easy rows, which instance selection may draw less often."""


class SquaredError:
    """The mean squared error, for regression."""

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
    """The cross-entropy. The other objectives for classes inherit it as their differentiable surrogate."""

    def __init__(self, classes: tuple[str, ...], dont_know: bool, settings: ObjectiveSettings) -> None:
        if unknown := sorted(set(settings.class_weights) - set(classes)):
            raise InputError(
                f"objective.class_weights names {unknown[0]!r}; the classes are {list(classes)}."
            )
        self.settings = settings
        self.n_classes = len(classes)
        self.n_outputs = len(classes) + dont_know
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
            teacher = (targets.T / TEMPERATURE).softmax(0)
            targets = targets.argmax(1)
            losses = -((classes / TEMPERATURE).log_softmax(1) * (TEMPERATURE * teacher)).sum(1)
        else:
            losses = -score_of(classes.log_softmax(1).transpose(1, 2), targets)
        if self.n_outputs > self.n_classes:
            # This is lowest if "don't know" wins exactly where the chance of error exceeds its cost.
            best = classes.detach().amax(1)
            cost = self.settings.unknown_cost
            lead = outputs[..., -1] - best
            wrong = score_of(outputs.detach(), targets) < best
            signed_lead = torch.where(wrong, lead, -lead)
            losses = losses - torch.where(wrong, 1 - cost, cost) * F.logsigmoid(signed_lead)
        return self._weighted(losses, targets)

    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (~self.right(outputs, targets)).float()

    def right(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return score_of(outputs, targets) > top_two(outputs)[1]


class Arithmetic(CrossEntropy):
    """The summed absolute distance between the sigmoids of the outputs and the one-hot target."""

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._weighted_means(_distance, outputs, targets)


class Competitive(CrossEntropy):
    """The largest output is the answer. Each row costs between 0, if it is right, and 1, for a full error."""

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._weighted_means(self.shares, outputs, targets)

    def shares(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the `[P, N]` cost of each answer, as a share of a full error."""
        settings = self.settings
        own = score_of(outputs, targets)
        first, second = top_two(outputs)
        clear = first > second
        close = torch.zeros_like(clear)
        if settings.min_margin:
            close = clear & (sigmoid(first) - sigmoid(second) < settings.min_margin)
        decided = clear & ~close
        correct = decided & (own == first)
        shares = 1 - (decided & (own == second)) * (1 - settings.runner_up_cost)
        if self.n_outputs > self.n_classes:
            # Beyond the quota, every "don't know" is excused in part, so the order of rows does not matter.
            unsure = decided & (outputs[..., -1] == first)
            quota = settings.max_unknown * len(targets)
            excused = (quota / unsure.sum(1, keepdim=True).clamp(min=1)).clamp(max=1)
            unlocked = correct.sum(1, keepdim=True) >= settings.min_correct * len(targets) - 1e-9
            shares = shares + unsure * (excused * unlocked) * (settings.unknown_cost - shares)
        return shares.masked_fill(close, settings.unknown_cost) * ~correct


class SoftCompetitive(Competitive):
    """Like `Competitive`, but a full error costs the distance of `Arithmetic`."""

    def shares(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return super().shares(outputs, targets) * _distance(outputs, targets)


class CascadeCost(CrossEntropy):
    """The share of rows that must go to the fallback if at most the share `allowed` may be wrong."""

    def __init__(
        self, classes: tuple[str, ...], dont_know: bool, settings: ObjectiveSettings, allowed: float
    ) -> None:
        super().__init__(classes, dont_know, settings)
        self.allowed = allowed

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        wrong = score_of(outputs, targets) < outputs[..., : self.n_classes].amax(2)
        return deferred_share(margin(outputs, self.n_classes), wrong, self.allowed)


class OwnObjective:
    """Wraps a user's function from outputs and targets to `[P]` losses.

    Gradient steps use the function's `surrogate` method if it has one. Everything else comes from the `usual`
    objective.
    """

    def __init__(self, function: Callable[[Tensor, Tensor], Any], usual: Objective) -> None:
        self.function = function
        self.n_outputs = usual.n_outputs
        self.surrogate = getattr(function, "surrogate", usual.surrogate)
        self.errors = usual.errors
        self.right = usual.right

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if isinstance(losses := self.function(outputs, targets), Tensor):
            return losses
        return torch.as_tensor(as_losses(losses, len(outputs)), device=outputs.device)

    def unscaling(self, centre: float, scale: float, y: Tensor) -> "OwnObjective":
        """Return this objective for scaled targets such as `y`. The user's function still sees the task's
        units.

        The losses are divided so that always predicting the mean loses 1, as with squared error. The size
        penalties and the weight decay then have their usual strength.
        """

        def unscaled(losses: RowLosses, unit: float) -> Any:
            return lambda *pair: losses(*(values.double() * scale + centre for values in pair)) / unit

        guess = abs(unscaled(self, 1)(y.mean().expand(1, len(y), 1), y).item())
        unit = guess if 0 < guess < torch.inf else 1
        function = unscaled(self, unit)
        if hasattr(self.function, "surrogate"):
            function.surrogate = unscaled(self.surrogate, unit)
        return OwnObjective(function, SquaredError())


def _means(losses: RowLosses, outputs: Tensor, targets: Tensor) -> Tensor:
    """Return the `[P]` means over the rows. A CPU takes a few nets at a time, so that their values stay in
    its cache.
    """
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

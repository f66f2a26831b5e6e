"""Turning whatever a user's model returns into a logit for each class."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from neuroevo.cascade.models.settings import Role
from neuroevo.core.errors import InputError
from neuroevo.data.tables.names import listing

LEAST_PROBABILITY = 1e-30
MASKED_LOGIT = -1e4


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How a user's model is built and called, and how its outputs become logits. Run folders store it."""

    columns: list[int]  # the index of the model's output for each of the task's classes, or -1 if it has none
    probabilities: bool  # whether its outputs are probabilities, and not logits
    threshold: float  # for a model with one output: the probability from which the second class is chosen
    output: str | None = None  # where the scores are in a tuple, dict or object that the model returns
    transformed: bool = False  # whether it was certified with a transform
    feed: Sequence[Any] = ()  # the fields of the `Feed` that it was certified with
    side_effects: bool = True  # whether a call changed its buffers, or drew random numbers
    layout: dict[str, Any] | None = None  # the `Layout` of its batches as JSON, unless it is plain
    hub: dict[str, Any] | None = None  # how to build a hub model, which needs none of the user's code
    # How to build the model and its transform, as {_target_, arguments}; None if they came as objects.
    model: dict[str, Any] | None = None
    transform: dict[str, Any] | None = None
    kind: str = "classification"  # that of its `OutputSpec`; with any other, the outputs keep their order
    least_probability: float = LEAST_PROBABILITY  # a smaller one counts as this
    has_macs: bool = True  # False if its MACs could not be counted, and were not stated
    needs_float64: bool = False  # whether it is an estimator whose answers change once it is converted

    def logits(self, scores: Tensor) -> Tensor:
        """Convert the model's `[N, outputs]` to `[N, classes]` logits, in the order of the task's classes."""
        if self.kind == "multilabel":
            return self._above_threshold(scores)
        if self.kind == "tagging":  # a tag may be masked out
            return self._log(scores) if self.probabilities else scores.clamp(min=MASKED_LOGIT)
        if self.kind != "classification":
            return scores
        if scores.shape[1] == 1:
            half_margin = self._above_threshold(scores) / 2
            scores = torch.cat([-half_margin, half_margin], dim=1)
        elif self.probabilities:
            scores = self._log(scores)
        # A class that is masked out, or that the model lacks, gets the finite logit of a negligible chance.
        impossible = scores.amax(1, keepdim=True) + math.log(LEAST_PROBABILITY)
        scores = torch.where(scores == -math.inf, impossible, scores)
        if -1 in self.columns:
            scores = torch.cat([scores, impossible], dim=1)
        width = scores.shape[1]
        if self.columns == list(range(width)):
            return scores
        return scores[:, [column % width for column in self.columns]]

    def _above_threshold(self, scores: Tensor) -> Tensor:
        if self.probabilities:
            scores = self._log(scores) - self._log(1 - scores)
        return scores - math.log(self.threshold / (1 - self.threshold))

    def _log(self, probabilities: Tensor) -> Tensor:
        return probabilities.clamp(min=self.least_probability).log()


def picked(outputs: Any, where: str | None, role: Role) -> Tensor:
    """Return the tensor of scores among the `outputs` of a model.

    `where` is a dotted path of positions, keys or attributes. At its end, or without one, the scores are the
    tensor itself, its `logits`, or its only part.
    """
    if where is None and isinstance(outputs, Tensor):
        return outputs
    for step in [] if where is None else where.split("."):
        parts = _parts(outputs)
        if step not in parts:
            held = f"holds {listing(list(parts), 8)}" if parts else f"is a {type(outputs).__name__}"
            raise InputError(
                f"{role.key}.output={where} is not in what the {role.noun} returns, which {held}."
            )
        outputs = parts[step]
    outputs = getattr(outputs, "logits", outputs)
    if isinstance(outputs, Tensor):
        return outputs
    parts = _parts(outputs)
    if "logits" in parts or len({id(part) for part in parts.values()}) == 1:
        return picked(parts.get("logits", next(iter(parts.values()))), None, role)
    returned = f"The {role.noun} returns a {type(outputs).__name__}"
    if not parts:
        raise InputError(f"{returned}, not a tensor of scores.")
    raise InputError(
        f"{returned} that holds {listing(list(parts), 8)}. "
        f"Name the scores in {role.key}.output (output= in Python)."
    )


def _parts(outputs: Any) -> dict[str, Any]:
    """Return the parts of a tuple, dict or object by name. A named tuple's also come by position."""
    if isinstance(outputs, tuple | list):
        named = [*zip(getattr(outputs, "_fields", ()), outputs, strict=False), *enumerate(outputs)]
    else:
        named = list((outputs if isinstance(outputs, Mapping) else getattr(outputs, "__dict__", {})).items())
    return {str(name): part for name, part in named if part is not None}

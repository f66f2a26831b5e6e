"""From whatever a user's model returns to a logit for each class."""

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


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How the model's outputs become a logit for each of the task's classes."""

    columns: list[int]  # the model's output for each class; -1 for a class that it lacks
    probabilities: bool
    threshold: float  # for a model with one output: the probability from which the second class is chosen
    output: str | None = None  # where the scores are in a tuple, dict or object that the model returns
    transformed: bool = False  # whether it was certified with a transform
    feed: Sequence[Any] = ()  # the `Feed` that it was certified with
    side_effects: bool = True  # whether a call changed its buffers, or drew random numbers
    layout: dict[str, Any] | None = None  # of its batches, as JSON, unless they are one float32 tensor
    hub: dict[str, Any] | None = None  # how to build a hub model, which needs none of the user's code
    # How to build the model and its transform, as {_target_, arguments}; None if they came as objects.
    model: dict[str, Any] | None = None
    transform: dict[str, Any] | None = None

    def logits(self, scores: Tensor) -> Tensor:
        if scores.shape[1] == 1:
            if self.probabilities:
                scores = _log(scores) - _log(1 - scores)
            lead = (scores - math.log(self.threshold / (1 - self.threshold))) / 2
            scores = torch.cat([-lead, lead], dim=1)
        elif self.probabilities:
            scores = _log(scores)
        # A class that is masked out, or that the model lacks, gets the finite logit of a negligible chance.
        never = scores.amax(1, keepdim=True) + math.log(LEAST_PROBABILITY)
        scores = torch.where(scores == -math.inf, never, scores)
        if -1 in self.columns:
            scores = torch.cat([scores, never], dim=1)
        width = scores.shape[1]
        if self.columns == list(range(width)):
            return scores
        return scores[:, [column % width for column in self.columns]]


def _log(probabilities: Tensor) -> Tensor:
    return probabilities.clamp(min=LEAST_PROBABILITY).log()


def picked(outputs: Any, where: str | None, role: Role) -> Tensor:
    """The scores among what a model returns."""
    if where is None and isinstance(outputs, Tensor):
        return outputs
    for step in [] if where is None else where.split("."):
        if step not in (parts := _parts(outputs)):
            held = f"holds {listing(list(parts), 8)}" if parts else f"is a {type(outputs).__name__}"
            raise InputError(
                f"{role.key}.output={where} is not in what the {role.noun} returns, which {held}."
            )
        outputs = parts[step]
    if isinstance(outputs := getattr(outputs, "logits", outputs), Tensor):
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
    if isinstance(outputs, tuple | list):
        named = [*zip(getattr(outputs, "_fields", ()), outputs, strict=False), *enumerate(outputs)]
    else:
        named = list((outputs if isinstance(outputs, Mapping) else getattr(outputs, "__dict__", {})).items())
    return {str(name): part for name, part in named if part is not None}

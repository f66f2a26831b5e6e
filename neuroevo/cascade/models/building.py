"""Building a user's model and transform from their names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from neuroevo.core.errors import InputError
from neuroevo.core.targets import build


def build_model(spec: Any) -> nn.Module:
    if not isinstance(model := build(spec, "fallback.model"), nn.Module):
        raise InputError(f"fallback.model must be a torch.nn.Module, not {_described(model)}.")
    return model


def build_transform(spec: Any) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """A `_target_` may be a function of the batch, or something that makes one."""
    if (transform := build(spec, "fallback.transform", takes_batch=True)) is not None and not callable(
        transform
    ):
        raise InputError(f"fallback.transform must be callable on a batch, not {_described(transform)}.")
    return transform


def _described(value: Any) -> str:
    return f"the class {value.__name__} itself" if isinstance(value, type) else type(value).__name__

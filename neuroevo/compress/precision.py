"""Copies are made from float32, as onnxruntime has few operators for any other precision."""

from copy import deepcopy
from dataclasses import replace
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor, nn

from neuroevo.core.batches import mapped
from neuroevo.data.log import Inputs

Module = TypeVar("Module", bound=nn.Module)


def _precisions(model: nn.Module) -> set[torch.dtype]:
    return {one.dtype for one in chain(model.parameters(), model.buffers()) if one.is_floating_point()}


def is_coarse(model: nn.Module) -> bool:
    """Whether it rounds so much that a float32 copy changes some of its answers."""
    return any(dtype.itemsize < 4 for dtype in _precisions(model))


def in_float32(model: Module, x: Inputs) -> tuple[Module, Inputs]:
    """A model in another precision is copied, and so left as it is."""
    if _precisions(model) - {torch.float32}:
        model = deepcopy(model).float()
    if isinstance(x, Tensor):
        return model, x
    fields = tuple(one._replace(dtype="float32") if one.is_float else one for one in x.layout.fields)
    return model, replace(
        x,
        fetch=lambda rows: mapped(x.fetch(rows), lambda one: one.float() if one.is_floating_point() else one),
        layout=x.layout._replace(fields=fields),
    )

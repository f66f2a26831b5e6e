"""Bringing a model into the form that is compressed, which is float32.

Transforms train in it, and onnxruntime has few operators for any other floating-point type.
"""

from copy import deepcopy
from itertools import chain

import torch
from torch import nn


def _float_dtypes(model: nn.Module) -> set[torch.dtype]:
    return {
        tensor.dtype for tensor in chain(model.parameters(), model.buffers()) if tensor.is_floating_point()
    }


def is_half_precision(model: nn.Module) -> bool:
    """Return whether the model rounds so much that running it in float32 changes some of its answers."""
    return any(dtype.itemsize < 4 for dtype in _float_dtypes(model))


def is_on_gpu(model: nn.Module) -> bool:
    """Return whether any of the model's parameters is on a GPU."""
    return any(weight.is_cuda for weight in model.parameters())


def in_float32(model: nn.Module) -> nn.Module:
    """Return the model itself if it is in float32, and otherwise a converted duplicate on the same device."""
    return deepcopy(model).float() if _float_dtypes(model) - {torch.float32} else model


def in_float32_on_cpu(model: nn.Module) -> nn.Module:
    """Return the model itself if it already has that form, and otherwise a converted duplicate."""
    return deepcopy(model).float().cpu() if is_on_gpu(model) else in_float32(model)

"""What a module needs so that `torch.export`, and the ONNX exporter on top of it, can follow its code."""

import contextlib
import io
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from neuroevo.core.torch_state import overridden
from neuroevo.data.layout import Layout
from neuroevo.nets.side_effects import EvalMode


class SeparateTensors(nn.Module):
    """Wraps a module so that it takes the tensors of a batch as separate arguments."""

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        super().__init__()
        self.module = module
        self.layout = layout
        self.training = False

    def forward(self, *tensors: Tensor) -> Tensor:
        names = (field.name for field in self.layout.fields)
        return self.module(self.layout.packed(dict(zip(names, tensors, strict=True))))


class Applied(nn.Module):
    """Wraps a function of one batch, so that it can be exported."""

    def __init__(self, function: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, batch: Any) -> Tensor:
        return self.function(batch)


@contextlib.contextmanager
def exporting(module: nn.Module) -> Iterator[None]:
    """Return the context in which to export a module: in eval mode, without gradients and without logs."""
    with EvalMode(module), quiet(), _traceable_normalize(), _readable_tf32(), torch.no_grad():
        yield


def _traceable_normalize() -> contextlib.AbstractContextManager:
    """Replace torchvision's `normalize`. It tests a tensor for zeros, which the exporter cannot follow."""

    def normalize(tensor: Tensor, mean: Any, std: Any, inplace: bool = False) -> Tensor:
        mean, std = (torch.as_tensor(values, dtype=tensor.dtype).view(-1, 1, 1) for values in (mean, std))
        return tensor.sub_(mean).div_(std) if inplace else (tensor - mean) / std

    functional = sys.modules.get("torchvision.transforms._functional_tensor")
    return overridden(functional, normalize=normalize) if functional else contextlib.nullcontext()


@contextlib.contextmanager
def _readable_tf32() -> Iterator[None]:
    """Let the exporter read cuDNN's `allow_tf32`, which raises once the user has set an `fp32_precision`."""
    cudnn: Any = torch.backends.cudnn
    with contextlib.ExitStack() as stack:
        try:
            bool(cudnn.allow_tf32)
        except RuntimeError:
            for operators in (cudnn.conv, cudnn.rnn):
                stack.enter_context(overridden(operators, fp32_precision="tf32"))
        yield


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence the exporter, which logs its own internals and prints whole graphs when it fails."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)

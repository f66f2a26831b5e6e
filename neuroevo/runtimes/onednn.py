"""Running a model's float32 dense layers in oneDNN, which PyTorch ships but does not use for them.

On some processors that is twice as fast as PyTorch's BLAS. Only the order of the sums changes.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from neuroevo.runtimes.latency import LatencyTable, Work

MIN_MACS = 10**7  # a smaller product does not repay the call
TIMED_SHAPE = (256, 768)  # the rows and the width of the product that decides
CLEAR_GAIN = 0.8


class OneDnnLinear(TorchFunctionMode):
    """Inside this context, large calls of `F.linear` that need no gradient run in oneDNN."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and _suits(*args):
            x, weight, bias = (*args, None)[:3]
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return func(*args, **(kwargs or {}))


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    tensors = [x, weight] if bias is None else [x, weight, bias]
    is_plain = all(
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype == torch.float32
        and tensor.layout == torch.strided
        and not tensor.is_nested
        for tensor in tensors
    )
    if not is_plain or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    is_usual = x.ndim > 1 and weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    return is_usual and weight.is_contiguous() and x.numel() * len(weight) >= MIN_MACS


def fastest_linear(latency: LatencyTable) -> Callable[[], AbstractContextManager]:
    """Return the context manager in which float32 dense layers are fastest on this machine."""
    if not torch.backends.mkldnn.is_available():
        return nullcontext

    def seconds(mode: Callable[[], AbstractContextManager]) -> float:
        def prepare() -> Work:
            x = torch.ones(TIMED_SHAPE)
            weight = torch.ones(x.shape[1], x.shape[1])

            def work() -> None:
                with torch.no_grad(), mode():
                    F.linear(x, weight)

            return work

        return latency.seconds(f"linear {TIMED_SHAPE} in {mode.__name__}", prepare)

    return OneDnnLinear if seconds(OneDnnLinear) < CLEAR_GAIN * seconds(nullcontext) else nullcontext

"""PyTorch's global state: changing settings temporarily, and asking whether a tensor is being traced."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def overridden(backend: Any, **flags: Any) -> Iterator[None]:
    """Set these flags of a `torch.backends` module inside the block, and restore them after it.

    A backend's own `flags()` would also reset its other flags, such as the choice of TF32.
    """
    with ExitStack() as stack:
        for name, value in flags.items():
            stack.callback(setattr, backend, name, getattr(backend, name))
            setattr(backend, name, value)
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """Make a GPU compute in full float32. Its TF32 would hide whether two forms of a model are equal."""
    with (
        overridden(torch.backends.cudnn.conv, fp32_precision="ieee"),  # type: ignore[attr-defined]
        overridden(torch.backends.cuda.matmul, fp32_precision="ieee"),
    ):
        yield


@contextmanager
def default_tensors(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Make `dtype` and `device` PyTorch's defaults inside the block."""
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(dtype)
        if torch.get_default_device() != device:  # a device context slows every call, so avoid a needless one
            stack.enter_context(device)
        yield


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Use PyTorch's default settings inside the block, whatever the caller has set.

    That means gradients, float32, the CPU and no autocast. The global random generator is restored
    afterwards.
    """
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        default_tensors(torch.float32, torch.device("cpu")),
        torch.random.fork_rng(devices=[]),
        ExitStack() as stack,
    ):
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def is_traced(x: Any) -> bool:
    """Return whether PyTorch records the operations on `x`, so that they must not leave PyTorch."""
    return (
        (type(x) is not Tensor and isinstance(x, Tensor | torch.fx.Proxy))
        or torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )

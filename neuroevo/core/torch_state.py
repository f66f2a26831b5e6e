"""PyTorch's global state: settings changed for a while and then put back, and whether it is tracing."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def overridden(backend: Any, **flags: Any) -> Iterator[None]:
    """Only these flags change. A backend's own `flags()` also resets the others, such as the TF32 choice."""
    with ExitStack() as stack:
        for name, value in flags.items():
            stack.callback(setattr, backend, name, getattr(backend, name))
            setattr(backend, name, value)
        yield


@contextmanager
def default_tensors(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(dtype)
        if torch.get_default_device() != device:  # only then, as this slows every call of torch
            stack.enter_context(device)
        yield


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Gradients, float32, the CPU and no autocast, whatever surrounds the call. The generator is put back."""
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
    """Whether PyTorch follows the operations on `x`, and so must see them."""
    return (
        (type(x) is not Tensor and isinstance(x, Tensor | torch.fx.Proxy))
        or torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )

"""Calling a user's module without changing it or PyTorch's random generators."""

import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain

import torch
from torch import Tensor, nn

from neuroevo.core.batches import Batch, first_of

_LOCK = threading.Lock()


class EvalMode:
    """A context manager that puts `roots` in eval mode, and restores each submodule's mode afterwards.

    It may be nested, and several threads may be inside it at once.
    """

    def __init__(self, *roots: nn.Module) -> None:
        # A frozen TorchScript module has no mode.
        self._modules = [part for root in roots for part in root.modules() if hasattr(part, "training")]
        self._overriding = any(map(_overrides_train, self._modules))
        self._before: list[bool] = []
        self._entered = 0

    def __enter__(self) -> None:
        with _LOCK:
            if not self._entered:
                self._before = [module.training for module in self._modules]
                if any(self._before):
                    self._set([False] * len(self._modules))
            self._entered += 1

    def __exit__(self, *_: object) -> None:
        with _LOCK:
            self._entered -= 1
            if not self._entered and any(self._before):
                self._set(self._before)

    def _set(self, modes: list[bool]) -> None:
        """Set the flags directly, because `train()` is far slower and exported programs refuse it."""
        if self._overriding:
            for module, mode in zip(self._modules, modes, strict=True):
                if _overrides_train(module):
                    with suppress(NotImplementedError):
                        module.train(mode)
        for module, mode in zip(self._modules, modes, strict=True):
            if "training" in (attributes := module.__dict__):
                attributes["training"] = mode
            else:
                module.training = mode


def _overrides_train(module: nn.Module) -> bool:
    return type(module).train is not nn.Module.train


@contextmanager
def side_effects_undone(
    module: nn.Module, x: Batch, device: torch.device, parameters: bool = True
) -> Iterator[list[str]]:
    """On exit, restore the random generators, the module's buffers and optionally its parameters.

    Inside the context the generators are seeded from the batch `x`. Random draws therefore repeat for the
    same input, and are independent for different inputs.

    The context gives a list. After the exit, it has "buffers", "generator" or "parameters" for each one that
    was written to.
    """
    changed: list[str] = []
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    states = [generator.get_state() for generator in generators]
    seed = zlib.crc32(first_of(x).detach().cpu().float().contiguous().numpy().data)
    seeded = [generator.manual_seed(seed).get_state() for generator in generators]
    tensors = [
        (owner, name, tensor, tensor.detach().clone(), _write_count(tensor))
        for owner in module.modules()
        for name, tensor in chain(owner.named_buffers(recurse=False), owner.named_parameters(recurse=False))
        if type(tensor) is Tensor or (parameters and type(tensor) is nn.Parameter)
        if tensor.layout == torch.strided and not tensor.is_meta
    ]
    try:
        yield changed
    finally:
        for generator, state, start in zip(generators, states, seeded, strict=True):
            if not torch.equal(generator.get_state(), start):
                changed.append("generator")
            generator.set_state(state)
        for owner, name, tensor, values, writes in tensors:
            # A buffer whose shape has changed is a cache. The module relies on it, so it is left alone.
            current = getattr(owner, name)
            if current.shape != values.shape:
                continue
            if _write_count(tensor) != writes or not torch.equal(current, values):
                changed.append("parameters" if isinstance(tensor, nn.Parameter) else "buffers")
                tensor.detach().copy_(values)
                if current is not tensor:
                    setattr(owner, name, tensor)


def _write_count(tensor: Tensor) -> int:
    """Count a tensor's in-place writes, even those that changed nothing.

    An embedding with `max_norm` may change nothing on the rows that are tried, and yet change others.
    """
    return 0 if tensor.is_inference() else tensor._version

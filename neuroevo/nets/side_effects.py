"""Calling a user's module, and leaving it and the random generators as they were."""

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
    """Within it, all of `roots` are in eval mode. It may be nested, and entered by several threads."""

    def __init__(self, *roots: nn.Module) -> None:
        # A frozen TorchScript module has no mode.
        self._modules = [one for root in roots for one in root.modules() if hasattr(one, "training")]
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
        """Writes the flags: `train()` takes many times as long, and exported programs refuse it."""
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
    """Puts back the buffers, the generators and, if asked, the parameters. The list that it yields then has
    "buffers", "generator" or "parameters" for each that was written to.

    Random draws are seeded by the rows `x`, so they repeat for one input and are independent for another.
    """
    changed: list[str] = []
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    states = [generator.get_state() for generator in generators]
    seed = zlib.crc32(first_of(x).detach().cpu().float().contiguous().numpy().data)
    seeded = [generator.manual_seed(seed).get_state() for generator in generators]
    tensors = [
        (owner, name, tensor, tensor.detach().clone(), _writes(tensor))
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
            # A buffer that has taken another shape is a cache, which the module will count on.
            now = getattr(owner, name)
            if now.shape == values.shape and (_writes(tensor) != writes or not torch.equal(now, values)):
                changed.append("parameters" if isinstance(tensor, nn.Parameter) else "buffers")
                tensor.detach().copy_(values)
                if now is not tensor:
                    setattr(owner, name, tensor)


def _writes(tensor: Tensor) -> int:
    """It also counts a write that changed nothing, as an embedding's `max_norm` may on the rows tried."""
    return 0 if tensor.is_inference() else tensor._version

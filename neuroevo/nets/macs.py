"""Counting the multiply-accumulates (MACs) of a PyTorch module. A `Graph` counts its own."""

import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from neuroevo.core.batches import Batch, take
from neuroevo.core.torch_state import overridden
from neuroevo.nets.side_effects import EvalMode

_PRODUCTS = re.compile(r"linear(?!\dd)|conv(?!ert)|lstm|gru|rnn|attention|matmul|mm\b|mv\b|dot\b")


class MacCounter(TorchDispatchMode):
    """A context manager that counts the work of the operators that run inside it.

    It uses the formulas of PyTorch's `FlopCounterMode`, but not that class, whose hooks break some modules.

    Attributes:
        macs: the multiply-accumulates.
        missed: the names of operators that multiply matrices but have no formula, and so were not counted.
        calls: the calls of operators that create a tensor.
        values: the elements of those tensors.
        convolutions: the calls of convolutions.
        weights: the elements of the weights of all convolutions and matrix products.
    """

    def __init__(self) -> None:
        from torch.utils.flop_counter import flop_registry

        super().__init__()
        self._formulas = flop_registry
        self.missed: set[str] = set()
        self.macs = self.calls = self.values = self.convolutions = self.weights = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = func.overloadpacket
        kwargs = kwargs or {}
        if operator not in self._formulas and func is not torch.ops.prim.device.default:
            with self:
                if (outputs := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return outputs
        outputs = func(*args, **kwargs)
        name = str(operator)
        made = outputs[0] if isinstance(outputs, tuple) and outputs else outputs
        if isinstance(made, Tensor) and not getattr(func, "is_view", False):
            self.calls += 1
            self.values += made.numel()
        if operator is torch.ops.aten.convolution:
            self.convolutions += 1
            self.weights += args[1].numel()
        elif operator in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.weights += args[-1].numel()
        if operator in self._formulas:
            self.macs += self._formulas[operator](*args, **kwargs, out_val=outputs) // 2
        elif re.fullmatch(r"quantized\.(linear|conv\dd)(_relu)?(_dynamic)?", name):
            self.macs += outputs.numel() * args[1].unpack()[0][0].numel()
        elif _PRODUCTS.search(name):
            self.missed.add(name)
        return outputs


def counted(run: Callable[[Batch], object], sample: Batch, rows: int = 2) -> MacCounter:
    """Count the work of one call of `run`, on a batch that repeats the first row of `sample`.

    The default is two `rows`, because one row would turn some matrix products into matrix-vector products,
    which have no formula.
    """
    with ExitStack() as stack:
        # Fused and compiled kernels hide their operators, so they are switched off.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(torch.jit.optimized_execution(False))
        for backend in (torch.backends.mkldnn, torch.backends.cudnn):
            stack.enter_context(overridden(backend, enabled=False))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        with torch.no_grad(), MacCounter() as counter:
            run(take(sample, [0] * rows))
    return counter


def count_macs(module: nn.Module, sample: Tensor) -> int:
    """Return the MACs per sample of `module` in eval mode. `sample` is a batch of its inputs."""
    with EvalMode(module):
        return counted(module, sample).macs // 2

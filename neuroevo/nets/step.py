"""One step of many nets, each on its own rows. It uses a compiled kernel if it can, and PyTorch if not."""

from functools import cache, cached_property
from importlib import import_module
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from neuroevo.core.errors import InputError
from neuroevo.core.jit import compiled_module
from neuroevo.core.torch_state import is_traced
from neuroevo.nets.activation_codes import FIRST_OWN
from neuroevo.nets.activations import require_built_in
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.recurrence import StepTables, StepValues, step_tables
from neuroevo.nets.torch_step import TorchStep

Array = TypeVar("Array", Tensor, np.ndarray)


def as_array(name: str, values: Any, dtype: Any = np.float32) -> np.ndarray:
    """Convert a tensor, an array or nested lists to a NumPy array. `name` is for the error message."""
    try:
        return np.asarray(values.numpy(force=True) if isinstance(values, Tensor) else values, dtype)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"{name} must be a tensor, an array or lists of numbers of equal lengths, "
            f"not this {type(values).__name__}."
        ) from None


@cache
def _cpu_kernel() -> Any:
    return compiled_module("neuroevo.nets.cpu_step")


@cache
def _cuda_kernel(device: torch.device) -> Any:
    """Return the kernel, or None if Triton is missing, has no C compiler or does not support the GPU.

    Only a trial run shows which is the case.
    """
    trial = Stepper(GraphBatch.of([Graph.from_edges(1, 1, [0], [1], [1.0], delayed=[True])]), np.arange(2))
    ones = torch.ones(1, 1, 1, device=device)
    try:
        kernel = import_module("neuroevo.nets.triton_step")
        trial.on_gpu(kernel, torch.ones(2, device=device), ones, ones)
    except Exception:
        return None
    return kernel


class Stepper:
    """Checks the arguments of a step and chooses its back end. It caches tables, and holds no weights.

    `order` gives, for each entry of `numbers`, its position in the graphs' weights and then biases.
    """

    def __init__(self, graphs: GraphBatch, order: np.ndarray) -> None:
        self.graphs, self.order = graphs, order
        self._tables: dict[torch.device, tuple[list[Tensor], int]] = {}
        self._plain: dict[torch.device, TorchStep] = {}

    @cached_property
    def _sizes(self) -> tuple[int, int, int, int]:
        """The numbers of members, inputs, outputs and state values."""
        graphs = self.graphs
        n_state = StepValues.of(graphs).width - graphs.n_inputs if graphs.delayed.any() else 0
        return len(graphs), graphs.n_inputs, graphs.n_outputs, n_state

    @cached_property
    def _compilable(self) -> bool:
        """Whether the compiled kernels know all the activations."""
        return bool(self.graphs.activation.max() < FIRST_OWN)

    def __call__(self, numbers: Any, x: Any, state: Any, alone: bool) -> tuple[Any, Any]:
        """Do what `PopulationNet.step` describes. If `alone`, arguments and results have no P axis."""
        y: Any
        if type(state) is tuple:
            raise InputError("step gives a pair, with the state second. Write y, state = net.step(x, state).")
        if not isinstance(x, Tensor):
            x = as_array("The inputs", x)
            state = None if state is None else as_array("state", state)
            if numbers.is_cpu and numbers.dtype is torch.float32 and self._compilable and _cpu_kernel():
                y, state = self._on_cpu(numbers.detach().numpy(), *self._checked(x, state, alone))
                return (y[0], state[0]) if alone else (y, state)
            with torch.no_grad():
                y, state = self(numbers, torch.from_numpy(x.copy()).to(numbers.device), state, alone)
            return y.cpu().numpy(), state.cpu().numpy()
        if x.device != numbers.device:
            raise InputError(f"The inputs are on {x.device}, but the nets are on {numbers.device}.")
        if x.dtype is not numbers.dtype:
            x = x.to(numbers.dtype)
        if state is not None:
            state = state if isinstance(state, Tensor) else as_array("state", state, np.float64).copy()
            state = torch.as_tensor(state, dtype=x.dtype, device=x.device)
        x, state = self._checked(x, state, alone)
        if is_traced(x):
            y, state = self.through_torch(numbers, x, state)
        elif (numbers.requires_grad or x.requires_grad or state.requires_grad) and torch.is_grad_enabled():
            y, state = _Differentiable.apply(numbers, x, state, self)
        else:
            y, state = self.run(numbers, x, state)
        return (y[0], state[0]) if alone else (y, state)

    def _checked(self, x: Any, state: Any, alone: bool) -> tuple[Any, Any]:
        """Check the shapes, and return `x` and the state as `[P, N, values]`. A state of None is zeros."""
        size, n_inputs, _, n_state = self._sizes
        members = () if alone else (size,)
        shape = x.shape
        if len(shape) != 3 - alone or shape[-1] != n_inputs or not (alone or shape[0] == size):
            wanted = f"[N, {n_inputs}]" if alone else f"[{size} nets, N, {n_inputs}]"
            raise InputError(f"step needs inputs of shape {wanted}, for any N rows, not {list(shape)}.")
        expected = (*members, shape[-2], n_state)
        if state is None:
            state = x.new_zeros(expected) if isinstance(x, Tensor) else np.zeros(expected, np.float32)
        elif state.shape != expected:
            raise InputError(
                f"These nets and inputs need a state of shape {list(expected)}, not {list(state.shape)}. "
                "Start new nets, or other rows, with state=None."
            )
        return (x[None], state[None]) if alone else (x, state)

    def run(self, numbers: Tensor, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Take a step without gradients, on the fastest back end that is available."""
        if numbers.dtype is torch.float32 and self._compilable:
            if x.is_cpu and _cpu_kernel():
                arrays = numbers.numpy(force=True), x.numpy(force=True), state.numpy(force=True)
                y, after = self._on_cpu(*arrays)
                return torch.from_numpy(y), torch.from_numpy(after)
            if x.is_cuda and x.shape[1] and (kernel := _cuda_kernel(x.device)):
                return self.on_gpu(kernel, numbers, x, state)
        return self.through_torch(numbers.detach(), x.detach(), state.detach())

    @cached_property
    def _cpu_tables(self) -> tuple[Any, ...]:
        tables, n_slots = step_tables(self.graphs, self.order, _cpu_kernel().PART_SLOTS)
        return *tables, n_slots

    def _on_cpu(self, numbers: np.ndarray, x: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        y = np.empty((*x.shape[:2], self._sizes[2]), np.float32)
        after = np.empty(state.shape, np.float32)
        # numba would compile once more for each other layout, and for arrays that are read-only.
        x = x if x.flags.carray else x.copy()
        state = state if state.flags.carray else state.copy()
        _cpu_kernel().step(*self._cpu_tables, numbers, x, state, y, after)
        return y, after

    @cached_property
    def _tables_per_net(self) -> tuple[StepTables, int]:
        return step_tables(self.graphs, self.order, 1)

    def compiled(self, numbers: Tensor) -> Any:
        """Return the `CompiledNets` that `step_one` takes."""
        if not self._compilable:
            require_built_in(self.graphs.activation, "step_one")
        kernel = import_module("neuroevo.nets.cpu_step")
        (tables, n_slots) = self._tables_per_net
        values = np.zeros((len(self.graphs), n_slots + kernel.TILE), np.float32)
        return kernel.CompiledNets(*tables, numbers.float().numpy(force=True), values, *self._sizes[1:])

    def on_gpu(self, kernel: Any, numbers: Tensor, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Take a step with `kernel`, which is the module `triton_step`."""
        if x.device not in self._tables:
            tables, n_slots = self._tables_per_net
            self._tables[x.device] = [torch.as_tensor(table, device=x.device) for table in tables], n_slots
        y = x.new_empty(*x.shape[:2], self._sizes[2])
        after = x.new_empty(state.shape)
        with torch.cuda.device_of(x):
            kernel.step(*self._tables[x.device], numbers, x.contiguous(), state.contiguous(), y, after)
        return y, after

    def through_torch(self, numbers: Tensor, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Take a step in plain PyTorch operations, which can be differentiated and traced."""
        if is_traced(x):  # tensors that are made while tracing may be fake, so they must not be cached
            return TorchStep(self.graphs, self.order, x.device)(numbers, x, state)
        if x.device not in self._plain:
            with torch.inference_mode(False):
                self._plain[x.device] = TorchStep(self.graphs, self.order, x.device)
        return self._plain[x.device](numbers, x, state)


class _Differentiable(torch.autograd.Function):
    """The compiled step with a backward pass, so that asking for gradients changes no output.

    The backward pass repeats the step in plain PyTorch.
    """

    @staticmethod
    def forward(ctx: Any, numbers: Tensor, x: Tensor, state: Tensor, stepper: Stepper) -> tuple[Tensor, ...]:
        ctx.save_for_backward(numbers, x, state)
        ctx.stepper = stepper
        return stepper.run(numbers, x, state)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        given = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with torch.enable_grad():
            return *torch.autograd.grad(ctx.stepper.through_torch(*given), given, upstream), None

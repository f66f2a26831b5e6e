"""One step of many nets, each on its own rows: in one compiled call, or through torch where there is none."""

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
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.recurrence import StepTables, StepValues, step_tables
from neuroevo.nets.torch_step import TorchStep

Array = TypeVar("Array", Tensor, np.ndarray)


def as_array(name: str, values: Any, dtype: Any = np.float32) -> np.ndarray:
    try:
        return np.asarray(values.numpy(force=True) if isinstance(values, Tensor) else values, dtype)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"{name} must be a tensor, an array or lists of numbers of equal lengths, "
            f"unlike this {type(values).__name__}."
        ) from None


@cache
def _cpu_kernel() -> Any:
    return compiled_module("neuroevo.nets.cpu_step")


@cache
def _cuda_kernel(device: torch.device) -> Any:
    """None if Triton is absent, lacks a C compiler or does not know the card. Only a trial shows that."""
    trial = Stepper(GraphBatch.of([Graph.from_edges(1, 1, [0], [1], [1.0], delayed=[True])]), np.arange(2))
    ones = torch.ones(1, 1, 1, device=device)
    try:
        kernel = import_module("neuroevo.nets.triton_step")
        trial.on_card(kernel, torch.ones(2, device=device), ones, ones)
    except Exception:
        return None
    return kernel


class Stepper:
    """It holds no weights. `order` says which of the graphs' weights and biases each of the numbers is."""

    def __init__(self, graphs: GraphBatch, order: np.ndarray) -> None:
        self.graphs, self.order = graphs, order
        self._tables: dict[torch.device, tuple[list[Tensor], int]] = {}
        self._plain: dict[torch.device, TorchStep] = {}

    @cached_property
    def _sizes(self) -> tuple[int, int, int, int]:
        """Members, inputs, outputs, and the values in a state."""
        graphs = self.graphs
        n_state = StepValues.of(graphs).width - graphs.n_inputs if graphs.delayed.any() else 0
        return len(graphs), graphs.n_inputs, graphs.n_outputs, n_state

    def __call__(self, numbers: Any, x: Any, state: Any, alone: bool) -> tuple[Any, Any]:
        """A net that is `alone` has no axis for the members."""
        y: Any
        if type(state) is tuple:
            raise InputError("step gives a pair, of which state is the second: y, state = net.step(x, state)")
        if not isinstance(x, Tensor):
            x, state = as_array("The inputs", x), None if state is None else as_array("state", state)
            if numbers.is_cpu and numbers.dtype is torch.float32 and _cpu_kernel():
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
        size, n_inputs, _, n_state = self._sizes
        members, shape = () if alone else (size,), x.shape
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
        """Without gradients."""
        if numbers.dtype is torch.float32:
            if x.is_cpu and _cpu_kernel():
                y, after = self._on_cpu(
                    numbers.numpy(force=True), x.numpy(force=True), state.numpy(force=True)
                )
                return torch.from_numpy(y), torch.from_numpy(after)
            if x.is_cuda and x.shape[1] and (kernel := _cuda_kernel(x.device)):
                return self.on_card(kernel, numbers, x, state)
        return self.through_torch(numbers.detach(), x.detach(), state.detach())

    @cached_property
    def _cpu_tables(self) -> tuple[Any, ...]:
        tables, n_slots = step_tables(self.graphs, self.order, _cpu_kernel().PART_SLOTS)
        return *tables, n_slots

    def _on_cpu(self, numbers: np.ndarray, x: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        y, after = np.empty((*x.shape[:2], self._sizes[2]), np.float32), np.empty(state.shape, np.float32)
        # numba would compile once more for each other layout, and for arrays that are read-only.
        x, state = x if x.flags.carray else x.copy(), state if state.flags.carray else state.copy()
        _cpu_kernel().step(*self._cpu_tables, numbers, x, state, y, after)
        return y, after

    @cached_property
    def _one_by_one(self) -> tuple[StepTables, int]:
        return step_tables(self.graphs, self.order, 1)

    def compiled(self, numbers: Tensor) -> Any:
        kernel, (tables, n_slots) = import_module("neuroevo.nets.cpu_step"), self._one_by_one
        values = np.zeros((len(self.graphs), n_slots + kernel.TILE), np.float32)
        return kernel.CompiledNets(*tables, numbers.float().numpy(force=True), values, *self._sizes[1:])

    def on_card(self, kernel: Any, numbers: Tensor, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if x.device not in self._tables:
            tables, n_slots = self._one_by_one
            self._tables[x.device] = [torch.as_tensor(one, device=x.device) for one in tables], n_slots
        y, after = x.new_empty(*x.shape[:2], self._sizes[2]), x.new_empty(state.shape)
        with torch.cuda.device_of(x):
            kernel.step(*self._tables[x.device], numbers, x.contiguous(), state.contiguous(), y, after)
        return y, after

    def through_torch(self, numbers: Tensor, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if is_traced(x):  # tensors made now may be fakes, and must not be kept
            return TorchStep(self.graphs, self.order, x.device)(numbers, x, state)
        if x.device not in self._plain:
            with torch.inference_mode(False):
                self._plain[x.device] = TorchStep(self.graphs, self.order, x.device)
        return self._plain[x.device](numbers, x, state)


class _Differentiable(torch.autograd.Function):
    """The compiled step, with the same bits when gradients are wanted. Backward runs it again."""

    @staticmethod
    def forward(
        ctx: Any, numbers: Tensor, x: Tensor, state: Tensor, stepper: Stepper
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(numbers, x, state)
        ctx.stepper = stepper
        return stepper.run(numbers, x, state)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        given = [one.detach().requires_grad_() for one in ctx.saved_tensors]
        with torch.enable_grad():
            return *torch.autograd.grad(ctx.stepper.through_torch(*given), given, upstream), None

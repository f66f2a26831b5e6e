"""Running one module with many sets of weights in one batched call."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from neuroevo.core.errors import InputError
from neuroevo.nets.recurrent_layers import BatchableRecurrence
from neuroevo.nets.weights import ModuleTemplate, WeightBatch, copy_of

# The members run in groups whose largest layer output has about this many values. On a CPU, it then stays in
# the cache.
GROUP_VALUES = {"cpu": 2**19}
GPU_GROUP_VALUES = 2**27
MIN_GROUP = 4  # fewer members than this are quicker one by one


class ModuleRunner:
    """Calls a module for each row of a matrix of weights, and remembers how that is best done."""

    def __init__(self, template: ModuleTemplate) -> None:
        self.template = template
        # Calls may leave tensors in the module that cannot be copied, so they get a module of their own.
        self._module = copy_of(template.module)
        layers = self._module.modules()
        # Attention, too, has a fused form that vmap cannot batch, which PyTorch skips inside such a mode.
        fused = nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention
        self._has_fused_layers = any(isinstance(layer, fused) for layer in layers)
        self._groups: dict[Any, int] = {}  # the members to run at once, by the shapes of the arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleRunner, (self.template,)

    @torch.no_grad()
    def __call__(self, matrix: Tensor, own: tuple[Any, ...], *shared: Any, **named: Any) -> Any:
        """Call each member with its row of each argument in `own`, and then the other arguments."""

        def call(parameters: dict[str, Tensor], arguments: tuple[Any, ...]) -> Any:
            return functional_call(self._module, parameters, (*arguments, *shared), named)

        def call_member(member: int) -> Any:
            return call(*tree_map(lambda rows: rows[member], (parameters, own)))

        parameters = self.template.parameters_of(matrix)
        shapes = tuple(getattr(leaf, "shape", None) for leaf in tree_leaves((own, shared, named)))
        if not self._groups:
            _refuse_hidden_state(lambda: call_member(0), matrix.device)
        if shapes not in self._groups:
            limit = GROUP_VALUES.get(matrix.device.type, GPU_GROUP_VALUES)
            self._groups[shapes] = limit // self._largest_output(lambda: call_member(0))
        if (group := min(self._groups[shapes], len(matrix))) >= MIN_GROUP:
            batched = torch.vmap(call, randomness="different", chunk_size=group)
            try:
                recurrence = BatchableRecurrence() if self._has_fused_layers else nullcontext()
                with recurrence, sdpa_kernel(SDPBackend.MATH):
                    return batched(parameters, own)
            except (RuntimeError, TypeError, ValueError):  # vmap refuses, for instance, an `if` on a tensor
                self._groups[shapes] = 0
        return tree_map(_stacked, *map(call_member, range(len(matrix))))

    def _largest_output(self, call: Any) -> int:
        """Make the call, and return the most values that one of the module's layers gave."""
        sizes = [1]

        def note(layer: nn.Module, inputs: Any, outputs: Any) -> None:
            sizes.extend(leaf.numel() for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor))

        with ExitStack() as hooks:
            for layer in self._module.modules():
                if not isinstance(layer, torch.jit.ScriptModule):  # those take no hooks
                    hooks.enter_context(layer.register_forward_hook(note))
            note(self._module, None, call())
        return max(sizes)


def _refuse_hidden_state(call: Callable[[], Any], device: torch.device) -> None:
    """Refuse a module whose second call differs from its first, as each member would affect the next."""
    results = []
    for _ in range(2):
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            results.append([leaf.clone() for leaf in tree_leaves(call()) if isinstance(leaf, Tensor)])
    for first, second in zip(*results, strict=True):
        if not first.is_meta and not torch.allclose(first, second, rtol=1e-3, atol=1e-5, equal_nan=True):
            raise InputError(
                "The module gives other results when it is called again, so it keeps a state, which its "
                "members would share. Let it take its state and return (outputs, state), or use search.run."
            )


def _stacked(*values: Any) -> Any:
    """Stack one part of each member's result."""
    if values[0] is None:
        return None
    if not isinstance(values[0], Tensor | np.ndarray | np.generic | int | float):
        raise InputError(
            f"The module returned a {type(values[0]).__name__}, which cannot hold all members' results. "
            "Return tensors, or score one net at a time with search.run."
        )
    return torch.stack([torch.as_tensor(value) for value in values])


class ModulePopulation(nn.Module):
    """P versions of one module, which differ in their weights. `Evolution.from_module` gives these.

    A call takes the module's own arguments, and each tensor that it returns gains a first axis of length P.
    The members run in eval mode and without gradients. `nets[i]` is a copy of the module with the weights of
    member i.

    Attributes:
        weights: The members' evolved parameters. `weights.matrix` is a `[P, D]` NumPy array.
    """

    def __init__(self, runner: ModuleRunner, weights: WeightBatch) -> None:
        super().__init__()
        self.weights = weights
        self._runner = runner
        self._memory = Memory(runner.template.module)
        self._matrix = torch.from_numpy(weights.matrix).to(runner.template.device)

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, member: int) -> nn.Module:
        return self._runner.template.with_weights(self.weights[member])

    def __iter__(self) -> Iterator[nn.Module]:
        return (self[member] for member in range(len(self)))

    def forward(self, *arguments: Any, **named: Any) -> Any:
        """Run all members on the same arguments. If the first is a NumPy array, so are the results."""
        tensors = [self._as_tensor(one) if isinstance(one, np.ndarray) else one for one in arguments]
        result = self._runner(self._matrix, (), *tensors, **named)
        return (
            tree_map_only(Tensor, as_numpy, result)
            if arguments and isinstance(arguments[0], np.ndarray)
            else result
        )

    def step(self, x: Any, state: Any = None) -> tuple[Any, Any]:
        """Run each member on its own rows.

        A module with memory takes its state as the second argument, and returns its outputs and the next
        state as a pair. The first axis of its inputs holds the N rows, and not time.

        Args:
            x: `[P, N, ...]`. If it is a NumPy array, so are the outputs.
            state: The state from the step before, or None at the start.

        Returns:
            The `[P, N, ...]` outputs, and the next state, which is None for a module without memory.
        """
        rows = tree_map_only(np.ndarray, self._as_tensor, x)
        for leaf in tree_leaves(rows):
            if not isinstance(leaf, Tensor) or leaf.shape[:1] != (len(self),):
                given = list(leaf.shape) if isinstance(leaf, Tensor) else f"a {type(x).__name__}"
                raise InputError(f"step needs inputs of shape [{len(self)} nets, N, ...], not {given}.")
        if state is None:
            result = self._runner(self._matrix, (rows,), *self._memory.first_state)
        else:
            result = self._runner(self._matrix, (rows, state))
        outputs, state = self._memory.split(result)
        return as_numpy(outputs) if isinstance(x, np.ndarray) else outputs, state

    def _as_tensor(self, array: np.ndarray) -> Tensor:
        dtype = next(self._runner.template.module.parameters()).dtype if array.dtype.kind == "f" else None
        return torch.tensor(np.ascontiguousarray(array), dtype=dtype, device=self._matrix.device)


class Memory:
    """How a module takes and returns a state.

    Attributes:
        first_state: What to pass after the inputs in a first step: None, if the module insists on a state.
    """

    def __init__(self, module: nn.Module) -> None:
        arguments = list(inspect.signature(module.forward).parameters.values())[1:2]
        states = [argument for argument in arguments if argument.kind <= argument.POSITIONAL_OR_KEYWORD]
        self._takes_state = bool(states)
        self.first_state = tuple(None for state in states if state.default is state.empty)

    def split(self, result: Any) -> tuple[Any, Any]:
        """Return the outputs and the state. Of a pair from a module that takes no state, the first counts."""
        if not isinstance(result, tuple) or len(result) != 2:
            return result, None
        return result[0], result[1] if self._takes_state else None


def as_numpy(values: Tensor) -> np.ndarray:
    """Convert a tensor to an array. NumPy has no bfloat16, so that becomes float32."""
    return (values.float() if values.dtype is torch.bfloat16 else values).numpy(force=True)

"""A user's module as a policy: while its weights evolve, and once it is saved."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.control.policy import InputScaling, Policy
from neuroevo.control.spaces import codec_of
from neuroevo.core.errors import InputError
from neuroevo.core.targets import build, said
from neuroevo.nets.module_population import Memory, ModulePopulation, ModuleRunner, as_numpy
from neuroevo.nets.weights import ModuleTemplate, WeightBatch


def built_module(spec: Any, seed: int = 0) -> nn.Module:
    """Build the module that `task.module` names. Its initial weights depend only on the seed."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        module = build(spec, "task.module")
    if not isinstance(module, nn.Module):
        raise InputError("task.module must build a torch.nn.Module. Name it in task.module._target_.")
    return module


def input_shape(observations: dict[str, Any]) -> tuple[int, ...]:
    """Return the shape of one row for a module. A `Box` keeps its shape, and all else is one vector."""
    is_array = observations["kind"] == "box" and observations["shape"]
    return tuple(observations["shape"]) if is_array else (codec_of(observations).size,)


class PolicyModule:
    """A module that has been checked against an environment's spaces, and runs with many sets of weights.

    Args:
        spec: The setting `task.module`.
        seed: The seed of its initial weights.
        observations: The observation space, as `spaces.describe` gives it.
        actions: The action space, in the same form.
        weights: A state dict to load into it.

    Attributes:
        scaling: It divides bytes by 255, and leaves all else as it is, because the module may be trained.
    """

    def __init__(
        self,
        spec: Any,
        seed: int,
        observations: dict[str, Any],
        actions: dict[str, Any],
        weights: dict[str, Tensor] | None = None,
    ) -> None:
        module = built_module(spec, seed)
        if weights is not None:
            module.load_state_dict(weights)
        self.template = ModuleTemplate(module, "cpu")
        self._arguments = (spec, seed, observations, actions, module.state_dict())
        self._runner = ModuleRunner(self.template)
        self._shape = input_shape(observations)
        size = math.prod(self._shape)
        scale = 255 if observations.get("dtype") == "uint8" and observations["kind"] == "box" else 1
        self.scaling = InputScaling(np.zeros(size, np.float32), np.full(size, scale, np.float32))
        self._check(codec_of(actions).size)

    def __reduce__(self) -> tuple[Any, ...]:
        """Let a worker process build the module again, because not every module can be pickled."""
        return PolicyModule, self._arguments

    def _check(self, n_outputs: int) -> None:
        given = f"float32 inputs of shape {['N', *self._shape]}".replace("'", "")
        step = self.stepper(WeightBatch.of([self.template.weights()]))
        inputs = np.zeros((1, 2, math.prod(self._shape)), np.float32)
        try:
            outputs, state = step(inputs, None)
            step(inputs, state)
            again, _ = step(inputs, None)
        except InputError:
            raise
        except Exception as error:  # the user's module may raise anything
            raise InputError(f"task.module must take {given}, but it failed with {said(error)}.") from error
        if not np.array_equal(outputs, again, equal_nan=True):
            raise InputError(
                "task.module is random in eval mode, so no test could be repeated. Remove the randomness."
            )
        if outputs.shape[1:2] != (2,) or outputs.size != 2 * n_outputs:
            raise InputError(
                f"task.module must return [N, {n_outputs}] outputs for this environment's actions, but for "
                f"N = 2 it returned {list(outputs.shape[1:])}."
            )

    def stepper(self, members: WeightBatch) -> Callable[[np.ndarray, Any], tuple[np.ndarray, Any]]:
        """Return the function from `[P, N, inputs]` inputs and a state to the outputs and the next state."""
        nets = ModulePopulation(self._runner, members)

        def step(inputs: np.ndarray, state: Any) -> tuple[np.ndarray, Any]:
            with _one_thread():
                return nets.step(inputs.reshape(*inputs.shape[:2], *self._shape), state)

        return step


class ModulePolicy(Policy):
    """A policy whose `net` is the user's module.

    Attributes:
        spec: The setting `task.module`, from which the module was built.
    """

    spec: Any = None

    @cached_property
    def _memory(self) -> Memory:
        return Memory(self.net)

    def _step(self, inputs: np.ndarray, state: Any) -> tuple[np.ndarray, Any]:
        weight = next(self.net.parameters())
        x = torch.from_numpy(inputs).view(1, *input_shape(self.spaces["observations"])).to(weight)
        with torch.no_grad(), _one_thread():
            result = self.net(x, *(self._memory.first_state if state is None else [state]))
        outputs, state = self._memory.split(result)
        return as_numpy(outputs).reshape(1, -1), state


@contextmanager
def _one_thread() -> Iterator[None]:
    """Use one thread, as workers do. More may round differently, and an episode magnifies the difference."""
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)

"""Building a user's model and transform from their names, and giving the model its weights."""

import inspect
import pickle
import pkgutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from neuroevo.errors import InputError

# Where training scripts keep the weights, beside the optimiser's state.
_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model")


def build_model(spec: Any) -> nn.Module:
    if not isinstance(model := _build(spec), nn.Module):
        raise InputError(f"fallback.model must be a torch.nn.Module, not {_described(model)}.")
    return model


def build_transform(spec: Any) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """A `_target_` may be a function of the batch, or something that makes one."""
    if (transform := _build(spec, takes_batch=True)) is not None and not callable(transform):
        raise InputError(f"fallback.transform must be callable on a batch, not {_described(transform)}.")
    return transform


def _described(value: Any) -> str:
    return f"the class {value.__name__} itself" if isinstance(value, type) else type(value).__name__


def _build(spec: Any, takes_batch: bool = False) -> Any:
    """Call a `_target_` with `_args_` and the other entries as its arguments. This runs the user's code."""
    if isinstance(spec, list):
        return [_build(item) for item in spec]
    if not isinstance(spec, dict):
        return spec
    arguments = {name: _build(value) for name, value in spec.items()}
    if "_target_" not in arguments:
        return arguments
    if not (name := arguments.pop("_target_")):
        if arguments:
            raise InputError(
                f"The argument {next(iter(arguments))} of the fallback has no _target_ to go to."
            )
        return None
    positional, later = arguments.pop("_args_", ()), arguments.pop("_partial_", False)
    try:
        target = pkgutil.resolve_name(name)
        if later or (takes_batch and not positional and _lacks_first_argument(target, arguments)):
            return partial(target, *positional, **arguments)
        return target(*positional, **arguments)
    except Exception as error:  # the user's code may raise anything
        raise InputError(f"Could not build {name}: {type(error).__name__}: {one_line(error)}.") from error


def _lacks_first_argument(target: Any, arguments: Mapping[str, Any]) -> bool:
    if not inspect.isfunction(target):
        return False
    first = next(iter(inspect.signature(target).parameters.values()), None)
    return first is not None and first.default is first.empty and first.name not in arguments


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")


def load_weights(model: nn.Module, path: Path) -> None:
    """From safetensors or `torch.save`, without running anything that the file holds."""
    if not path.is_file():
        raise InputError(f"There is no file fallback.weights={path}.")
    not_weights = InputError(
        f"{path} is not a state dict. Save one with torch.save(model.state_dict(), ...)."
    )
    try:
        state = (
            load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        )
    except (pickle.UnpicklingError, SafetensorError, EOFError, LookupError, RuntimeError, OSError) as error:
        raise not_weights from error
    if not isinstance(state, Mapping):
        raise not_weights
    inner: Any = next((state[key] for key in _CHECKPOINT_KEYS if isinstance(state.get(key), Mapping)), state)
    fit_weights(model, _unwrapped(inner, model), str(path))


def _unwrapped(state: Mapping[str, Any], model: nn.Module) -> Mapping[str, Any]:
    """Without the prefix that DataParallel, torch.compile or a LightningModule puts before each name."""
    wanted, names = list(model.state_dict()), set(map(str, state))
    if not wanted or names >= set(wanted):
        return state
    prefixes = {name.removesuffix(wanted[0]) for name in names if name.endswith(f".{wanted[0]}")}
    fitting = [prefix for prefix in prefixes if all(prefix + name in names for name in wanted)]
    if len(fitting) != 1:  # of two copies, such as a student and its teacher, neither is guessed
        return state
    return {name.removeprefix(fitting[0]): state[name] for name in state if name.startswith(fitting[0])}


def fit_weights(model: nn.Module, state: Mapping[str, Any], origin: str) -> None:
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(f"The weights in {origin} do not fit the model: {one_line(error)}.") from None

"""Building a user's model and transform from their names."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from neuroevo.errors import InputError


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

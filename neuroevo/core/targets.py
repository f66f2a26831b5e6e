"""Building the object that a `_target_` entry in the settings names. This runs the user's code."""

import inspect
import pkgutil
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from traceback import extract_tb
from typing import Any

from neuroevo.core.errors import InputError, one_line


def build(spec: Any, key: str, takes_batch: bool = False) -> Any:
    """Call each `_target_` in `spec`, with `_args_` and the other entries as its arguments.

    Hydra's `instantiate` is not used, because it would resolve a `${...}` in a path or a name a second time.

    Args:
        spec: A setting's value. Lists and dicts are searched, and anything else is returned as it is.
        key: The setting's name, for messages.
        takes_batch: If true, a function that lacks its first argument is not called, but returned with its
            other arguments bound.
    """
    if isinstance(spec, list):
        return [build(item, key) for item in spec]
    if not isinstance(spec, dict):
        return spec
    arguments = {name: build(value, f"{key}.{name}") for name, value in spec.items()}
    if "_target_" not in arguments:
        return arguments
    if not (name := arguments.pop("_target_")):
        if arguments:
            raise InputError(f"The argument {next(iter(arguments))} of {key} has no _target_ to go to.")
        return None
    positional = arguments.pop("_args_", ())
    is_partial = arguments.pop("_partial_", False)
    arguments.pop("_convert_", None)  # it asks Hydra for plain lists and dicts, which these already are
    try:
        target = pkgutil.resolve_name(name)
    except Exception as error:  # the user's module may raise anything
        raise InputError(
            f"Cannot import {name} from the working folder or a package: {said(error)}."
        ) from error
    try:
        if is_partial or (takes_batch and not positional and _lacks_first_argument(target, arguments)):
            return partial(target, *positional, **arguments)
        return target(*positional, **arguments)
    except InputError:
        raise
    except Exception as error:
        if not name.startswith("neuroevo."):
            raise InputError(f"{name} failed with {said(error)}.") from error
        if stray := re.search(r"unexpected keyword argument '(\w+)'", str(error)):
            raise InputError(f"There is no setting {key}.{stray[1]} for this {key}.") from None
        raise  # a bug in this package keeps its traceback


def said(error: Exception) -> str:
    """Describe `error` in one line, with where it arose if that is a file in the working folder."""
    frames = [frame for frame in extract_tb(error.__traceback__) if Path(frame.filename).parent == Path.cwd()]
    where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {one_line(error)}{where}"


def _lacks_first_argument(target: Any, arguments: Mapping[str, Any]) -> bool:
    if not inspect.isfunction(target):
        return False
    first = next(iter(inspect.signature(target).parameters.values()), None)
    return first is not None and first.default is first.empty and first.name not in arguments

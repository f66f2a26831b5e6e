"""Reading the tensors in a user's checkpoint, without running or importing anything that it names."""

import pickle
import warnings
import zipfile
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import torch
from safetensors.torch import load_file

from neuroevo.cascade.models.settings import Role
from neuroevo.core.errors import InputError

_TENSOR_BUILDERS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_qtensor")


def read_checkpoint(path: Path, role: Role) -> dict[str, Any]:
    """Return every entry of the checkpoint, however deeply it is nested, under its dotted name."""
    if not path.is_file():
        raise InputError(f"There is no file {role.key}.weights={path}.")
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            content = load_file(path) if path.suffix == ".safetensors" else _unpickled(file)
        return _entries(content, "", set())
    except Exception as error:  # a damaged pickle may raise anything
        if _is_torchscript(path):
            raise InputError(
                f"{path} is a TorchScript archive, which is code. If you trust it, drop {role.key}.weights "
                f"and write {role.key}.model._target_=torch.jit.load {role.key}.model.f={path}."
            ) from None
        raise not_weights(path) from error


def _is_torchscript(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())
    return False


def not_weights(path: Path) -> InputError:
    """Return the error for a file that holds no weights."""
    return InputError(f"{path} is not a state dict. Save one with torch.save(model.state_dict(), ...).")


def _unpickled(file: IO[bytes]) -> Any:
    try:
        return torch.load(file, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        # The file names other classes, so it is read again with placeholders for them. PyTorch's own list of
        # safe globals cannot do that for subclasses of dict, such as Lightning's hyperparameters. TorchScript
        # and tar archives would bypass `pickle_module`, but they never get here: they raise RuntimeError.
        file.seek(0)
        reader = SimpleNamespace(
            __name__=__name__, Unpickler=_TensorsOnly, load=lambda f, **kw: _TensorsOnly(f, **kw).load()
        )
        return torch.load(file, "cpu", pickle_module=reader, weights_only=False, encoding="latin1")


class _StandIn(dict):
    """A harmless placeholder for any other class, function or object. It keeps items and attributes."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any) -> "_StandIn":
        return _StandIn()

    append = extend = add = __call__

    def __setstate__(self, state: Any) -> None:
        if not isinstance(state, dict):
            return
        if "_modules" not in state:
            self.update(state)
            return
        # A whole pickled module becomes its state dict.
        unsaved = state.get("_non_persistent_buffers_set", ())
        tensors = {**state["_parameters"], **state["_buffers"]}
        self.update({name: x for name, x in tensors.items() if x is not None and name not in unsaved})
        for prefix, child in state["_modules"].items():
            self.update({f"{prefix}.{name}": value for name, value in (child or {}).items()})


class _TensorsOnly(pickle.Unpickler):
    """An unpickler that builds only tensors and plain containers.

    A pickle can reach code only through `find_class`. A file may also set attributes on whatever that
    returns, so it never returns an object that is both shared and mutable.
    """

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module in ("builtins", "__builtin__") and name == "set":
            return set
        if module == "torch" and isinstance(constant := vars(torch).get(name), torch.dtype | torch.qscheme):
            return constant
        if module == "torch._utils" and name in _TENSOR_BUILDERS:
            return lambda *args: getattr(torch._utils, name)(*args)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda data, *_: data
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):  # a tensor with Python attributes
            return lambda rebuild, _, arguments, *__: rebuild(*arguments)
        return type("StandIn", (_StandIn,), {})

    def load(self) -> Any:
        # In the legacy format a module's class comes with its source, which PyTorch would go on to inspect.
        if storage := vars(self).get("persistent_load"):
            self.persistent_load = lambda key: key[1] if key[0] == "module" else storage(key)  # type: ignore[method-assign]
        return super().load()


def _entries(node: Any, prefix: str, seen: set[int]) -> dict[str, Any]:
    """Flatten nested dicts, lists and tuples into one dict with dotted names. `seen` stops cycles."""
    if not isinstance(node, dict | list | tuple) or id(node) in seen:
        return {}
    seen.add(id(node))
    entries = {}
    for key, value in dict.items(node) if isinstance(node, dict) else enumerate(node):
        name = f"{prefix}{key}"
        entries[name] = value
        entries.update(_entries(value, f"{name}.", seen))
    return entries

"""Finding a model's weights among the entries of a checkpoint, and loading them into it."""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from neuroevo.cascade.models.checkpoint_files import not_weights, read_checkpoint
from neuroevo.cascade.models.settings import FALLBACK, Role
from neuroevo.core.errors import InputError, one_line
from neuroevo.data.tables.names import listing

# DataParallel, torch.compile, FSDP, activation checkpointing and Fabric put these into names, at any depth.
WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}
# Counters of batch normalisation and of the profiler thop. No output depends on them.
COUNTERS = {"num_batches_tracked", "total_ops", "total_params"}
USUAL_KEYS = ("state_dict", "model_state_dict", "model")  # preferred if a file has several sets of weights


def load_weights(model: nn.Module, path: Path, key: str | None = None, role: Role = FALLBACK) -> str | None:
    """Load the checkpoint at `path` into `model`, wherever in the file its weights are.

    If `key` is given, only the entries below it are considered. Return a note for the user if another set of
    weights in the file would also have fitted.
    """
    entries = read_checkpoint(path, role)
    wanted = model.state_dict(keep_vars=True)
    if not any(isinstance(value, Tensor) for value in entries.values()):
        raise not_weights(path)
    if key is not None:
        start = f"{str(key).rstrip('.')}."
        entries = {name: value for name, value in entries.items() if name.startswith(start)}
        if not entries:
            raise InputError(f"{path} holds nothing under {role.key}.weights_key={key}.")
    states = _fitting_states(entries, wanted)
    note = None
    usual = [prefix for prefix in states if prefix.partition(".")[0] in USUAL_KEYS]
    chosen = usual[0] if len(usual) == 1 else next(iter(states))
    if len(states) > 1:
        keys = listing([prefix.rstrip(".") for prefix in states], 6)
        found = f"{path} holds {len(states)} sets of weights for this model: {keys}."
        if len(usual) != 1 and all(_is_whole(state, wanted) for state in states.values()):
            raise InputError(f"{found} Choose one with {role.key}.weights_key.")
        note = f"{found} Took {chosen.rstrip('.')}; {role.key}.weights_key chooses another."
    state: Any = OrderedDict(states[chosen] | {name: wanted[name] for name in wanted if _is_counter(name)})
    state._metadata = getattr(wanted, "_metadata", None)  # quantised layers read their version from it
    fit_weights(model, state, str(path))
    return note


def fit_weights(model: nn.Module, state: Mapping[str, Any], origin: str) -> None:
    """Load `state` into `model`, or raise an InputError that says that it came from `origin`."""
    try:
        model.load_state_dict(state)
    except (RuntimeError, KeyError) as error:
        raise InputError(f"The weights in {origin} do not fit the model: {one_line(error)}.") from None


def _fitting_states(entries: dict[str, Any], wanted: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the distinct state dicts in `entries` that best fit the model's, `wanted`, by their prefixes."""
    by_unwrapped = {_unwrapped(name): name for name in wanted}

    def model_name(name: str) -> str:
        return name if name in wanted else by_unwrapped.get(_unwrapped(name), name)

    # A prefix scores a point for each of the model's names below it, and another if the shape fits too.
    points: Counter[str] = Counter({"": 0})
    for name, value in entries.items():
        for cut in (0, *(index + 1 for index, letter in enumerate(name) if letter == ".")):
            if (match := model_name(name[cut:])) in wanted:
                points[name[:cut]] += 1 + _same_shape(value, wanted[match])
    most = max(points.values())
    best = [prefix for prefix, count in points.items() if count == most]
    states: dict[str, dict[str, Any]] = {}
    for prefix in best:
        if any(other != prefix and other.startswith(prefix) for other in best):
            continue
        below = {
            model_name(name[len(prefix) :]): entries[name] for name in entries if name.startswith(prefix)
        }
        # Tensors that the model lacks are kept, so that the weights of a deeper network are refused.
        state = {
            name: value for name, value in below.items() if name in wanted or _is_extra(name, value, wanted)
        }
        # A file may hold tied weights under just one of their names.
        by_id = {id(wanted[name]): state[name] for name in state if isinstance(wanted.get(name), Tensor)}
        state |= {name: by_id[id(x)] for name, x in wanted.items() if name not in state and id(x) in by_id}
        if not any(_equal(state, other) for other in states.values()):
            states[prefix] = state
    return states


def _is_extra(name: str, value: Any, wanted: Mapping[str, Any]) -> bool:
    """Return whether an entry that the model lacks is a weight, and not a counter or a piece of another."""
    return isinstance(value, Tensor) and not _is_counter(name) and name.rpartition(".")[0] not in wanted


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def _is_counter(name: str) -> bool:
    return name.rpartition(".")[2] in COUNTERS


def _is_whole(state: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    return all(name in state or _is_counter(name) for name in wanted)


def _same_shape(saved: Any, wanted: Any) -> bool:
    tensors = isinstance(saved, Tensor) and isinstance(wanted, Tensor)
    return tensors and not is_lazy(wanted) and saved.shape == wanted.shape


def _equal(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    return a.keys() == b.keys() and all(
        _same_shape(a[key], b[key]) and torch.equal(a[key], b[key]) for key in a
    )

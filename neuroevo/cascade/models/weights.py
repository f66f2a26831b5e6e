"""Finding a model's weights among the entries of a checkpoint, and giving them to it."""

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

# What DataParallel, torch.compile, FSDP, activation checkpointing and Fabric put into names, at any depth.
WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}
# Counters of batch normalisation and of the profiler thop. No output depends on them.
COUNTERS = {"num_batches_tracked", "total_ops", "total_params"}
USUAL_KEYS = ("state_dict", "model_state_dict", "model")


def load_weights(model: nn.Module, path: Path, key: str | None = None, role: Role = FALLBACK) -> str | None:
    """`key` is the start of the names to take. Returns a note if another copy would have fitted too."""
    entries, own = read_checkpoint(path, role), model.state_dict(keep_vars=True)
    if not any(isinstance(value, Tensor) for value in entries.values()):
        raise not_weights(path)
    if key is not None:
        start = f"{str(key).rstrip('.')}."
        if not (entries := {name: value for name, value in entries.items() if name.startswith(start)}):
            raise InputError(f"{path} holds nothing under {role.key}.weights_key={key}.")
    copies, note = _copies(entries, own), None
    usual = [prefix for prefix in copies if prefix.partition(".")[0] in USUAL_KEYS]
    chosen = usual[0] if len(usual) == 1 else next(iter(copies))
    if len(copies) > 1:
        keys = listing([prefix.rstrip(".") for prefix in copies], 6)
        found = f"{path} holds {len(copies)} sets of weights for this model: {keys}."
        if len(usual) != 1 and all(_is_whole(state, own) for state in copies.values()):
            raise InputError(f"{found} Choose one with {role.key}.weights_key.")
        note = f"{found} Took {chosen.rstrip('.')}; {role.key}.weights_key chooses another."
    state: Any = OrderedDict(copies[chosen] | {name: own[name] for name in own if _is_counter(name)})
    state._metadata = getattr(own, "_metadata", None)  # by which quantised layers know their layout
    fit_weights(model, state, str(path))
    return note


def fit_weights(model: nn.Module, state: Mapping[str, Any], origin: str) -> None:
    try:
        model.load_state_dict(state)
    except (RuntimeError, KeyError) as error:
        raise InputError(f"The weights in {origin} do not fit the model: {one_line(error)}.") from None


def _copies(entries: dict[str, Any], own: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The different state dicts that fit best, in the model's own names, by the prefix that each had."""
    plain = {_unwrapped(name): name for name in own}

    def own_name(name: str) -> str:
        return name if name in own else plain.get(_unwrapped(name), name)

    fitting: Counter[str] = Counter({"": 0})
    for name, value in entries.items():
        for cut in (0, *(place + 1 for place, letter in enumerate(name) if letter == ".")):
            if (match := own_name(name[cut:])) in own:
                fitting[name[:cut]] += 1 + _same_shape(value, own[match])
    most = max(fitting.values())
    best = [prefix for prefix, count in fitting.items() if count == most]
    copies: dict[str, dict[str, Any]] = {}
    for prefix in best:
        if any(other != prefix and other.startswith(prefix) for other in best):
            continue
        under = {own_name(name[len(prefix) :]): entries[name] for name in entries if name.startswith(prefix)}
        # Tensors that the model lacks stay in, so that the weights of a deeper network are refused.
        state = {
            name: value
            for name, value in under.items()
            if name in own
            or (isinstance(value, Tensor) and not _is_counter(name) and name.rpartition(".")[0] not in own)
        }
        # A file may hold tied weights under just one of their names.
        held = {id(own[name]): value for name, value in state.items() if isinstance(own.get(name), Tensor)}
        state |= {name: held[id(one)] for name, one in own.items() if name not in state and id(one) in held}
        if not any(_equal(state, other) for other in copies.values()):
            copies[prefix] = state
    return copies


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def _is_counter(name: str) -> bool:
    return name.rpartition(".")[2] in COUNTERS


def _is_whole(state: Mapping[str, Any], own: Mapping[str, Any]) -> bool:
    return all(name in state or _is_counter(name) for name in own)


def _same_shape(saved: Any, own: Any) -> bool:
    tensors = isinstance(saved, Tensor) and isinstance(own, Tensor)
    return tensors and not is_lazy(own) and saved.shape == own.shape


def _equal(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return one.keys() == other.keys() and all(
        _same_shape(one[name], other[name]) and torch.equal(one[name], other[name]) for name in one
    )

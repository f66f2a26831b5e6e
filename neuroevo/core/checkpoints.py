"""Saved progress, from which an interrupted run continues.

A *state* is a dict of JSON values and NumPy arrays. It is stored as a safetensors file, never as a pickle.
"""

import json
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from neuroevo.core.errors import InputError
from neuroevo.core.files import write_whole


def write_state(path: Path, state: dict[str, Any]) -> None:
    """Write `state` to `path` with a checksum. After a failure, the file is as it was before."""
    arrays: dict[str, np.ndarray] = {}

    def set_aside(array: np.ndarray) -> dict[str, str]:
        key = str(len(arrays))
        arrays[key] = np.array(array, order="C")
        return {"$array": key}

    text = json.dumps(state, default=set_aside)
    arrays["state"] = np.frombuffer(text.encode(), dtype=np.uint8)
    write_whole(path, save(arrays, {"crc32": _checksum(arrays)}))


def read_state(path: Path) -> dict[str, Any]:
    """Read the state that `write_state` wrote. Raise a ValueError with the cause if the file is damaged."""
    try:
        with safe_open(path, "numpy") as file:
            text = file.get_tensor("state").tobytes()
            checksum = (file.metadata() or {}).get("crc32")
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(error) from None
    if checksum and checksum != _checksum(arrays):  # the checkpoints of earlier versions have none
        raise ValueError("it does not match its checksum")
    try:
        return json.loads(text, object_hook=lambda node: arrays[node["$array"]] if "$array" in node else node)
    except KeyError as error:
        raise ValueError(f"it lacks the array {error}") from None


def _checksum(arrays: dict[str, np.ndarray]) -> str:
    parts = sorted((key, x.dtype.name, x.shape, zlib.crc32(x.data)) for key, x in arrays.items())
    return str(zlib.crc32(json.dumps(parts).encode()))


def copied(state: Any) -> Any:
    """Return a deep copy of a state. It is several times faster than `copy.deepcopy`."""
    if isinstance(state, dict):
        return {name: copied(value) for name, value in state.items()}
    if isinstance(state, list):
        return [copied(value) for value in state]
    return state.copy() if isinstance(state, np.ndarray) else state


@dataclass(frozen=True)
class Checkpoints:
    """Named states in a folder. Without a folder, nothing is saved and nothing is found."""

    folder: Path | None = None
    prefix: str = ""  # the start of each file name; see `within`
    after_save: Callable[[], object] = field(default=lambda: None, repr=False)

    def within(self, name: str) -> "Checkpoints":
        """Return the checkpoints of the step `name`, whose names cannot clash with those of other steps."""
        return replace(self, prefix=f"{self.prefix}{name}.")

    def save(self, name: str, state: dict[str, Any]) -> None:
        """Save `state` under `name`, replacing any earlier one, and then call `after_save`."""
        if self.folder is None:
            return
        write_state(self.folder / f"{self.prefix}{name}.safetensors", state)
        self.after_save()

    def discard(self, keep: Collection[str]) -> None:
        """Delete all the states with this prefix, except those named in `keep`."""
        for path in self.folder.glob(f"{self.prefix}*.safetensors") if self.folder else ():
            if path.stem.removeprefix(self.prefix) not in keep:
                path.unlink()

    def load(self, name: str) -> dict[str, Any] | None:
        """Return the state that was saved under `name`, or None if there is none."""
        if self.folder is None or not (path := self.folder / f"{self.prefix}{name}.safetensors").exists():
            return None
        try:
            return read_state(path)
        except ValueError as error:
            raise InputError(f"{path} is damaged ({error}). Delete it to do that part again.") from None

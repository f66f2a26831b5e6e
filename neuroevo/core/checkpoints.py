"""Saved progress, from which an interrupted run goes on. A state holds only arrays and JSON."""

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
    arrays: dict[str, np.ndarray] = {}

    def set_aside(array: np.ndarray) -> dict[str, str]:
        key = str(len(arrays))
        arrays[key] = np.array(array, order="C")
        return {"$array": key}

    text = json.dumps(state, default=set_aside)
    arrays["state"] = np.frombuffer(text.encode(), dtype=np.uint8)
    write_whole(path, save(arrays, {"crc32": _checksum(arrays)}))


def read_state(path: Path) -> dict[str, Any]:
    """A ValueError says why the file holds none."""
    try:
        with safe_open(path, "numpy") as file:
            text, checksum = file.get_tensor("state").tobytes(), (file.metadata() or {}).get("crc32")
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(error) from None
    if checksum and checksum != _checksum(arrays):  # the checkpoints of earlier versions have none
        raise ValueError("it does not match its checksum")
    try:
        return json.loads(text, object_hook=lambda one: arrays[one["$array"]] if "$array" in one else one)
    except KeyError as error:
        raise ValueError(f"it lacks the array {error}") from None


def _checksum(arrays: dict[str, np.ndarray]) -> str:
    parts = sorted((key, one.dtype.name, one.shape, zlib.crc32(one.data)) for key, one in arrays.items())
    return str(zlib.crc32(json.dumps(parts).encode()))


def copied(state: Any) -> Any:
    """A state that shares nothing with this one. `deepcopy` takes several times as long."""
    if isinstance(state, dict):
        return {name: copied(one) for name, one in state.items()}
    if isinstance(state, list):
        return [copied(one) for one in state]
    return state.copy() if isinstance(state, np.ndarray) else state


@dataclass(frozen=True)
class Checkpoints:
    """Without a folder, nothing is kept."""

    folder: Path | None = None
    prefix: str = ""
    after_save: Callable[[], object] = field(default=lambda: None, repr=False)

    def within(self, name: str) -> "Checkpoints":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def save(self, name: str, state: dict[str, Any]) -> None:
        if self.folder is None:
            return
        write_state(self.folder / f"{self.prefix}{name}.safetensors", state)
        self.after_save()

    def discard(self, keep: Collection[str]) -> None:
        for path in self.folder.glob(f"{self.prefix}*.safetensors") if self.folder else ():
            if path.stem.removeprefix(self.prefix) not in keep:
                path.unlink()

    def load(self, name: str) -> dict[str, Any] | None:
        if self.folder is None or not (path := self.folder / f"{self.prefix}{name}.safetensors").exists():
            return None
        try:
            return read_state(path)
        except ValueError as error:
            raise InputError(f"{path} is damaged ({error}). Delete it to do that part again.") from None

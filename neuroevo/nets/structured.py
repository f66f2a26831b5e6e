"""Modules whose numbers mean something only in their own structure."""

import hashlib
import json
from typing import Any

import torch
from torch import nn

from neuroevo.core.errors import InputError

KEY = "structure_sha256"


class OtherStructureError(InputError, RuntimeError):
    """PyTorch raises RuntimeError for a state dict that does not fit."""


class Structured(nn.Module):
    """Its state dict holds a checksum of `structure()`, and one with another checksum is refused whole.

    A state dict without a checksum can only be checked by its shapes.
    """

    def structure(self) -> list[Any]:
        raise NotImplementedError

    def _checksum(self) -> list[int]:
        return list(hashlib.sha256(json.dumps(self.structure()).encode()).digest())

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + KEY] = torch.tensor(self._checksum(), dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        saved = state_dict.pop(prefix + KEY, None)  # from PyTorch's copy, not from the caller's dict
        # Rounded, as an average of several state dicts is in floats.
        if saved is not None and saved.float().round().tolist() != self._checksum():
            raise OtherStructureError(
                f"This state dict is of a {type(self).__name__} with another topology or other thresholds. "
                "Build it from the same graphs, or load a whole run with neuroevo.load."
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

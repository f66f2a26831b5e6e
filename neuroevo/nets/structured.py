"""A base class for modules whose weights are meaningful only with their own topology."""

import hashlib
import json
from typing import Any

import torch
from torch import nn

from neuroevo.core.errors import InputError

KEY = "structure_sha256"


class OtherStructureError(InputError, RuntimeError):
    """A state dict does not fit. It is a `RuntimeError` too, as PyTorch raises in that case."""


class Structured(nn.Module):
    """A module that saves a checksum of `structure()` in its state dict.

    Loading a state dict with another checksum raises `OtherStructureError` and changes nothing. A state dict
    without a checksum is checked only by its shapes.
    """

    def structure(self) -> list[Any]:
        """Return everything besides the tensors that defines the module, as values that JSON can hold."""
        raise NotImplementedError

    def _checksum(self) -> list[int]:
        return list(hashlib.sha256(json.dumps(self.structure()).encode()).digest())

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + KEY] = torch.tensor(self._checksum(), dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        saved = state_dict.pop(prefix + KEY, None)  # PyTorch passes a copy, so the caller's dict keeps it
        # An average of several state dicts holds the checksum as floats, so it is rounded.
        if saved is not None and saved.float().round().tolist() != self._checksum():
            raise OtherStructureError(
                f"This state dict comes from a {type(self).__name__} with another topology or other "
                "thresholds. Build it from the same graphs, or load a whole run with neuroevo.load."
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

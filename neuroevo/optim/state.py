"""Saving and restoring the state of a search as NumPy arrays and JSON values, without pickle."""

from dataclasses import is_dataclass
from typing import Any, ClassVar

import numpy as np

from neuroevo.core.checkpoints import copied


class Stateful:
    """Gives a class `state_dict` and `load_state_dict` from a list of its attributes.

    The key of an attribute is its name without leading underscores. Users keep saved searches, so renaming
    such an attribute changes a file format.
    """

    saved: ClassVar[tuple[str, ...]] = ()
    # The class of each attribute that is created anew from its state. It may hold None or a list of such
    # objects. The class is called with the state as keyword arguments, unless it has a `from_state` method.
    rebuilt: ClassVar[dict[str, Any]] = {}

    def state_dict(self) -> dict[str, Any]:
        """Return the state, from which an object that was built with the same arguments continues exactly."""
        return {name.lstrip("_"): state_of(getattr(self, name)) for name in self.saved}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a result of `state_dict`."""
        for name in self.saved:
            value = copied(state[name.lstrip("_")])
            current = getattr(self, name, None)
            if name in self.rebuilt:
                setattr(self, name, _rebuild(self.rebuilt[name], value))
            elif isinstance(current, np.random.Generator):
                current.bit_generator.state = value
            elif current is not None and hasattr(current, "load_state_dict"):
                current.load_state_dict(value)
            elif isinstance(current, np.ndarray) and isinstance(value, list):  # it was stored as plain JSON
                setattr(self, name, np.array(value, current.dtype))
            else:
                setattr(self, name, value)


def state_of(value: Any) -> Any:
    """Convert a value to NumPy arrays and JSON values."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if hasattr(value, "state_dict"):
        return value.state_dict()
    if hasattr(value, "_asdict"):
        return state_of(value._asdict())
    if isinstance(value, dict):
        return {key: state_of(item) for key, item in value.items()}
    if isinstance(value, list):
        return [state_of(item) for item in value]
    return state_of(vars(value)) if is_dataclass(value) else value


def _rebuild(kind: Any, state: Any) -> Any:
    if state is None:
        return None
    if isinstance(state, list):
        return [_rebuild(kind, item) for item in state]
    return kind.from_state(state) if hasattr(kind, "from_state") else kind(**state)

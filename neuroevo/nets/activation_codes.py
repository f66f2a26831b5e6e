"""The codes under which a graph stores its activations. That of a built-in one is its position in `NAMES`."""

import zlib
from collections.abc import Callable
from typing import Any

from neuroevo.core.errors import InputError
from neuroevo.nets.operations import NAMES

IDENTITY = NAMES.index("identity")
SIGMOID = NAMES.index("sigmoid")
N_CODES = 256  # a code is one byte
# The codes of users' activations begin here. Each follows from its name, so it is the same in every process.
FIRST_OWN = 128
OWN: dict[str, Callable[[Any], Any]] = {}  # the users' functions of a tensor, by name


def own_code(name: str) -> int:
    """Return the code of a user's activation."""
    return FIRST_OWN + zlib.crc32(name.encode()) % (N_CODES - FIRST_OWN)


def code_of(name: str) -> int:
    """Return the code of the activation with this name, or raise `InputError`."""
    if name in OWN:
        return own_code(name)
    if name not in NAMES:
        raise InputError(
            f"There is no activation {name!r}. Choose from {', '.join([*NAMES, *OWN])}, or add your own with "
            "neuroevo.add_activation."
        )
    return NAMES.index(name)

"""Writing numbers, arrays and text as C source."""

import math
import re
import textwrap
from collections.abc import Iterable

import numpy as np

LARGEST = float(np.finfo(np.float32).max)


def number(value: float) -> str:
    """Return the shortest literal that reads back as the same float32."""
    if abs(value) > LARGEST:
        return "INFINITY" if value > 0 else "-INFINITY"
    return "NAN" if math.isnan(value) else f"{np.float32(value)!s}f"


def string(text: str) -> str:
    """Return a string literal. Special characters are escaped, so no quote, trigraph or comment acts."""
    escaped = re.sub(
        rb"[^A-Za-z0-9 _.,:=+()\[\]-]", lambda found: b"\\%03o" % found[0][0], text.encode(errors="replace")
    )
    return f'"{escaped.decode()}"'


def identifier(text: str) -> str:
    """Turn any text, such as a file's name, into a valid C identifier."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")


def floats(name: str, values: Iterable[float]) -> str:
    """Return the definition of a constant array of floats."""
    return _array("float", name, map(number, values))


def indices(name: str, values: np.ndarray) -> str:
    """Return the definition of a constant array, in the smallest unsigned type that holds the values."""
    bits = 8 * np.min_scalar_type(int(values.max(initial=0))).itemsize
    return _array(f"uint{bits}_t", name, map(str, values))


def _array(kind: str, name: str, items: Iterable[str]) -> str:
    # C has no empty arrays.
    lines = textwrap.wrap(", ".join(items) or "0", 96, break_on_hyphens=False)
    return f"static const {kind} {name}[] = {{\n    " + "\n    ".join(lines) + "\n};\n"

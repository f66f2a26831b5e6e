"""The Triton functions that follow from tables: the operations, and where each number and result lies."""

import linecache
from collections.abc import Iterator
from typing import Any

import numpy as np
import triton  # type: ignore
import triton.language as tl  # type: ignore
from triton.language.extra import libdevice  # type: ignore

from neuroevo.kernels.operations import OPERATIONS
from neuroevo.kernels.program import TYPES, Program, Routing
from neuroevo.kernels.results import AFTER_SCORES, FIELDS, Columns

# Triton's own exp, sin, cos and log are approximations.
SCOPE = {name: getattr(libdevice, name) for name in ("exp", "tanh", "sin", "cos", "log")}
SCOPE |= {"tl": tl, "Program": Program, "Routing": Routing, "Columns": Columns, "__name__": __name__}


def _jitted(lines: Iterator[str]) -> Any:
    """Triton compiles a function's source, which it looks up by the name of its file."""
    source, scope = "".join(f"{line}\n" for line in lines), dict(SCOPE)
    name = source.removeprefix("def ").partition("(")[0]
    path = f"<{__name__}.{name}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    exec(compile(source, path, "exec"), scope)
    return triton.jit(scope[name])


def _operate() -> Iterator[str]:
    yield "def operate(code, a, b):"
    for code, steps in enumerate(OPERATIONS):
        yield f"    {'elif' if code else 'if'} code == {code}:"
        for step in steps or ("a",):
            yield f"        a = {step.replace('where(', 'tl.where(').replace('abs(', 'tl.abs(')}"
    yield "    return a"


def _unpacked() -> Iterator[str]:
    """From one table of their numbers and addresses, which is far quicker to pass than thirty arguments."""
    yield "def unpacked(table):"
    for place, (name, kind) in enumerate((Program.__annotations__ | Routing.__annotations__).items()):
        to = "tl.int32" if kind is int else f"tl.pointer_type(tl.{TYPES.get(name, 'int32')})"
        yield f"    {name} = tl.load(table + {place}).to({to})"
    yield f"    return Program({', '.join(Program._fields)}), Routing({', '.join(Routing._fields)})"


def _columns_of() -> Iterator[str]:
    yield "def columns_of(results, n, n_scores):"
    for name, (kind, before) in FIELDS.items():
        start = f"results + n.to(tl.int64) * ({before} + {4 * (name in AFTER_SCORES)} * n_scores)"
        to = "uint8" if kind is np.bool_ else kind.__name__
        yield f"    {name} = ({start}).to(tl.pointer_type(tl.{to}))"
    yield f"    return Columns({', '.join(Columns._fields)})"


operate, unpacked, columns_of = _jitted(_operate()), _jitted(_unpacked()), _jitted(_columns_of())

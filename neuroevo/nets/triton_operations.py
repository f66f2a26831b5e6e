"""The Triton function `operate(code, a, b)`, which is generated from `operations.OPERATIONS`."""

import linecache
from collections.abc import Iterator
from typing import Any

import triton  # type: ignore
import triton.language as tl  # type: ignore
from triton.language.extra import libdevice  # type: ignore

from neuroevo.nets.operations import OPERATIONS

# Triton's own exp, sin, cos and log are approximations.
SCOPE = {name: getattr(libdevice, name) for name in ("exp", "tanh", "sin", "cos", "log")}
SCOPE |= {"tl": tl, "__name__": __name__}


def jitted(lines: Iterator[str], **names: Any) -> Any:
    """Turn lines of source into a Triton function, which can use `names` as globals.

    Triton looks a function's source up by its file name, so the lines are registered in `linecache`.
    """
    source = "".join(f"{line}\n" for line in lines)
    scope = SCOPE | names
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


operate = jitted(_operate())

"""Describing the form in which each model of a cascade runs on this machine."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from neuroevo.cascade.module import Cascade


def form_lines(cascade: "Cascade") -> list[str]:
    """Return a line with the runtime of each model, and one with the verdict of any fingerprint."""
    check = cascade.arithmetic
    if check:
        check.holds(cascade)
    runtimes = "; ".join(f"{name} in {label}" for name, label in cascade.runtimes().items())
    return [f"Runtimes: {runtimes}.", *([f"On this machine, {check.serves}."] if check else [])]

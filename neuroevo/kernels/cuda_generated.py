"""Triton functions that are generated from the field lists of `Program`, `Routing` and the results."""

from collections.abc import Iterator

import numpy as np

from neuroevo.kernels.program import TYPES, Program, Routing
from neuroevo.kernels.results import AFTER_SCORES, FIELDS, Columns
from neuroevo.nets.triton_operations import jitted


def _unpacked() -> Iterator[str]:
    """Yield the source of a function that reads the program and the routing from `Kernels.table_of`."""
    yield "def unpacked(table):"
    for place, (name, kind) in enumerate((Program.__annotations__ | Routing.__annotations__).items()):
        to = "tl.int32" if kind is int else f"tl.pointer_type(tl.{TYPES.get(name, 'int32')})"
        yield f"    {name} = tl.load(table + {place}).to({to})"
    yield f"    return Program({', '.join(Program._fields)}), Routing({', '.join(Routing._fields)})"


def _columns_of() -> Iterator[str]:
    """Yield the source of a function that returns a pointer to each field of the results buffer."""
    yield "def columns_of(results, n, n_scores):"
    for name, (kind, before) in FIELDS.items():
        start = f"results + n.to(tl.int64) * ({before} + {4 * (name in AFTER_SCORES)} * n_scores)"
        to = "uint8" if kind is np.bool_ else kind.__name__
        yield f"    {name} = ({start}).to(tl.pointer_type(tl.{to}))"
    yield f"    return Columns({', '.join(Columns._fields)})"


unpacked = jitted(_unpacked(), Program=Program, Routing=Routing)
columns_of = jitted(_columns_of(), Columns=Columns)

"""Counting all the arithmetic for a row: MACs, and also biases, activations, margins and the range check."""

import math
from typing import Any

from neuroevo.cascade.module import Cascade
from neuroevo.core.batches import Batch
from neuroevo.core.failures import tolerating_errors
from neuroevo.data.log import typical
from neuroevo.measure.workload import Workload
from neuroevo.nets.macs import counted
from neuroevo.runtimes.model import is_external


def count_operations(cascade: Cascade, rows: Workload) -> dict[str, Any]:
    """Return the operations per row of the range check, of each stage and of the fallback.

    `per_sample` is the cascade's mean over `rows`, and `ratio` is the fallback's count divided by that mean.
    """
    signature = cascade.signature
    x = typical(rows.x)
    guard = 2 * math.prod(signature.guarded_shape)  # each value against both ends of its range
    margin = 2 * signature.n_outputs + 2  # each score against the best two; their gap against the threshold
    stages = [stage.macs + margin for stage in cascade.stages]
    for number, stage in enumerate(cascade.stages):
        for _, model in stage.group.members if stage.group else ():
            stages[number] += _beside_macs(model, x if is_external(model) else signature.pooled(x))
    fallback = cascade.fallback_macs + _beside_macs(cascade.fallback, x)
    mean = float(guard + rows.reaching(cascade) @ [*stages, fallback + margin])
    return {
        "guard": guard,
        "stages": stages,
        "fallback": fallback,
        "per_sample": mean,
        "ratio": fallback / mean,
    }


def _beside_macs(model: Any, x: Batch) -> int:
    """Count a model's operations other than MACs, for one row.

    For a graph, these are its biases and activations. For a module, each value that an operator makes counts
    once.
    """
    if getattr(model, "kind", None) == "graph":
        return len(model.bias) + model.n_hidden
    with tolerating_errors():  # the user's code may raise anything; then only its MACs count
        return (counted(model, x, 2).values - counted(lambda x: x, x, 2).values) // 2
    return 0

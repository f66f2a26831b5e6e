"""Everything that a row pays for, and not only its MACs."""

import math
from typing import Any

import numpy as np

from neuroevo.cascade.module import Cascade
from neuroevo.core.batches import Batch
from neuroevo.core.failures import tolerating_errors
from neuroevo.data.log import typical
from neuroevo.measure.workload import Workload
from neuroevo.nets.macs import counted
from neuroevo.runtimes.model import is_external


def count_operations(cascade: Cascade, rows: Workload) -> dict[str, Any]:
    """For a row that reaches the guard, each stage and the fallback; and the mean over `rows`."""
    signature, x, last = cascade.signature, typical(rows.x), len(cascade.stages)
    guard = 2 * math.prod(signature.guarded_shape)  # each value against both ends of its range
    margin = 2 * signature.n_outputs + 2  # each score against the best two; their gap against the threshold
    stages = [
        stage.macs
        + margin
        + sum(
            _beside_macs(model, x if is_external(model) else signature.pooled(x))
            for _, model in (stage.group.members if stage.group else ())
        )
        for stage in cascade.stages
    ]
    fallback = cascade.fallback_macs + _beside_macs(cascade.fallback, x)
    fell_back = rows.stage == last
    inside = rows.macs > cascade.fallback_macs * fell_back  # the others skip the stages
    paid = sum(cost * np.mean(inside & (rows.stage >= number)) for number, cost in enumerate(stages))
    mean = float(guard + paid + (fallback + margin) * fell_back.mean())
    return {
        "guard": guard,
        "stages": stages,
        "fallback": fallback,
        "per_sample": mean,
        "ratio": fallback / mean,
    }


def _beside_macs(model: Any, x: Batch) -> int:
    """A graph's biases and activations. For a module, one for each value that any of its operators makes."""
    if getattr(model, "kind", None) == "graph":
        return len(model.bias) + model.n_hidden
    with tolerating_errors():  # the user's code may raise anything; its MACs then stand alone
        return (counted(model, x, 2).values - counted(lambda x: x, x, 2).values) // 2
    return 0

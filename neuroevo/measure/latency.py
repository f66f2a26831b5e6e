"""Time per batch of the real cascade, routing included, beside the fallback alone."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neuroevo.cascade.module import Cascade

BATCH_SIZES = (1, 32, 256)
ROUNDS = 5


@torch.inference_mode()
def measure_latency(cascade: Cascade, x: Tensor) -> list[dict[str, Any]]:
    """Medians of rounds in which the arms take turns, after one to warm up.

    A round runs many batches, since the cascade's time depends on which rows it gets.
    """
    arms = {"cascade_seconds": cascade, "fallback_seconds": cascade.fallback}
    rows = []
    for size in BATCH_SIZES:
        count = min(max(1024 // size, 4), 128)
        batches = x[torch.arange(count * size, device=x.device) % len(x)].split(size)
        rounds = [
            {name: _seconds(arm, batches) for name, arm in arms.items() if arm} for _ in range(ROUNDS + 1)
        ]
        medians = {name: float(np.median([one[name] for one in rounds[1:]])) for name in rounds[0]}
        rows.append({"batch_size": size, **dict.fromkeys(arms), **medians})
    return rows


def _seconds(arm: Callable[[Tensor], Tensor], batches: tuple[Tensor, ...]) -> float:
    start = time.perf_counter()
    for batch in batches:
        result = arm(batch)
    result.cpu()  # waits for a card to finish
    return (time.perf_counter() - start) / len(batches)

"""Choosing between float32 and bfloat16 for trials and training, from the latency table."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import torch

from neuroevo.compress.job import CompressionJob
from neuroevo.runtimes.timing import Work


class Speed(NamedTuple):
    """The faster precision for some work, and the seconds of the work in it."""

    in_bfloat16: bool
    seconds: float


def products_in(device: torch.device, in_bfloat16: bool) -> AbstractContextManager:
    """Return the context in which matrix products are computed in bfloat16, or else in float32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=in_bfloat16)


def faster_precision(job: CompressionJob, key: str, prepare: Callable[[bool], Work]) -> Speed:
    """Time some work in both precisions. `prepare` is told whether the work is to be in bfloat16."""
    device = job.x.device
    # Without the instructions for it, bfloat16 is so slow that even timing it would take long.
    on_gpu = device.type == "cuda"
    has_bfloat16 = torch.cuda.is_bf16_supported() if on_gpu else torch.ops.mkldnn._is_mkldnn_bf16_supported()
    speeds = [
        Speed(
            option, job.latency.seconds(f"{key}, bfloat16={option}", partial(prepare, option), device=device)
        )
        for option in sorted({False, has_bfloat16})
    ]
    return min(speeds, key=lambda speed: speed.seconds)

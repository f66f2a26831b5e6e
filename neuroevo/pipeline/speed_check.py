"""Timing a finished cascade, and removing its stages if the fallback alone is faster.

This is for a GPU, and for kinds whose margins PyTorch computes. There, routing costs launches and waits that
no single model's time shows, and a whole batch may take hardly longer than one row.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from neuroevo.cascade.assemble import Assembly, Guarantee
from neuroevo.cascade.module import Cascade
from neuroevo.core.batches import Batch, first_of
from neuroevo.data.inputs import subsample
from neuroevo.data.log import in_pieces
from neuroevo.kernels.program import Rule
from neuroevo.pipeline.context import Context
from neuroevo.runtimes.machine_cache import digest
from neuroevo.runtimes.model import bare

TIMED_BATCHES = 32  # whether a batch reaches the fallback varies, so one batch would not do
MAX_VALUES = 2**27  # in all those batches
MAX_MACS = 2e11  # of the fallback in all those batches, on a CPU


def unless_slower(context: Context, assembly: Assembly) -> Assembly:
    """Return the assembly, or its fallback alone if that is faster on the validation rows."""
    settings = context.settings
    cascade = assembly.cascade
    is_modelled = context.splits.validation.x.is_cpu and cascade.signature.output.rule not in (
        None,
        Rule.GIVEN,
    )
    if is_modelled or not (settings.certified and settings.cost == "time"):
        return assembly
    if not cascade.stages or (ratio := time_ratio(context, cascade)) <= 1:
        return assembly
    assert assembly.guarantee is not None
    reason = f"the stages took {ratio:.2f} times as long as the fallback at batch {settings.serve.batch_size}"
    refusal = Guarantee.none(context.budget, assembly.guarantee.calibration_samples, reason)
    dropped = (*assembly.guarantee.dropped, *(stage.name for stage in cascade.stages))
    alone = Cascade(cascade.signature, cascade.guard, [], [], cascade.fallback, cascade.fallback_macs)
    return Assembly(alone, replace(refusal, dropped=dropped))


@torch.no_grad()
def time_ratio(context: Context, cascade: Cascade) -> float:
    """Return the time of the cascade over that of its fallback, on batches of validation rows."""
    x = context.splits.validation.by_input().x
    size = context.settings.serve.batch_size
    count = min(TIMED_BATCHES, max(MAX_VALUES // (size * x.shape[1:].numel()), 1))
    if x.is_cpu:
        count = max(min(count, int(MAX_MACS / (max(cascade.fallback_macs, 1) * context.batch_size))), 1)
    rows = np.resize(subsample(len(x), count * size), (count, size))  # this repeats them if they are few
    batches = [piece for part in rows for piece in in_pieces(x[part])]
    stages = [(stage.name, stage.macs, stage.threshold) for stage in cascade.stages]
    key = f"{digest([stages, cascade.fallback_macs, x.shape[1:]])}, {count} batches of {size}"

    def seconds(name: str, run: Callable[[Batch], object]) -> float:
        work = _one_pass(run, batches)
        return context.latency.seconds(f"{name} {key}", lambda: work, device=x.device, check=True)

    assert cascade.fallback is not None
    in_cascade = seconds("cascade", lambda batch: cascade.predict(batch).label)
    run, mode = bare(cascade.fallback, batches[0])
    with mode():
        return in_cascade / seconds("fallback", run)


def _one_pass(run: Callable[[Batch], object], batches: Sequence[Batch]) -> Callable[[], None]:
    def work() -> None:
        for batch in batches:
            run(batch)
            if (first := first_of(batch)).is_cuda:  # a caller waits for each batch's answers
                torch.cuda.synchronize(first.device)

    return work

"""The latency table of a run: opening it, and giving all ranks the times of rank 0."""

from collections.abc import Sequence
from typing import Any

from neuroevo.cascade.group import Member
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.ranks import Ranks
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.settings import Settings
from neuroevo.runtimes.latency import LATENCY, LatencyTable, read_table


def table_for(settings: Settings, checkpoints: Checkpoints, ranks: Ranks) -> LatencyTable:
    """Return the run's table, with the times of `serve.latency_table` and those of its own earlier start."""
    path = settings.serve.latency_table
    replayed = ranks.first(lambda: read_table(path)) if path else None
    return LatencyTable(replayed, checkpoints.folder and checkpoints.folder / LATENCY)


def share_costs(context: Context, fallback: Any, members: Sequence[Member]) -> None:
    """Measure on rank 0 all that the searches will ask the cost model, and give all ranks those times."""
    if not context.settings.certified:
        return

    def measured() -> dict[str, float]:
        for model in (fallback, *(model for _, model in members)):
            context.cost.in_edges(model, model.macs)
        return context.latency.entries

    with context.progress.waiting("Timing"):
        context.latency.entries |= context.ranks.first(measured)

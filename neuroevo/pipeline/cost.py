"""Adding up what the search cost."""

from statistics import fmean

from neuroevo.evolve.tuners.hybrid import HybridTuner
from neuroevo.measure.search_cost import SearchCost, Stopwatch, evolution_macs
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.pool import Pool

GRADIENT_PASSES = 3  # a backward pass costs two forward ones; rows that were only scored are charged it too


def search_cost(job: Context, pool: Pool, stopwatch: Stopwatch) -> SearchCost:
    champion_macs = fmean(member.model.macs for member in pool.parts.pool if member.name.startswith("net"))
    macs = evolution_macs(pool.history, pool.row_evaluations, champion_macs)
    if isinstance(job.settings.tuner, HybridTuner):
        macs *= GRADIENT_PASSES
    fallback_rows = pool.goal.lessons.scores.shape[:2].numel() if pool.goal.lessons else 0
    if job.settings.certified:
        fallback_rows += len(job.splits.validation) + len(job.splits.calibration)
    macs += fallback_rows * pool.parts.fallback_macs
    designers = tuple(dict.fromkeys(row["part"].split()[0] for row in pool.history))
    return SearchCost(stopwatch.stop(), pool.row_evaluations, round(macs), stopwatch.processes, designers)

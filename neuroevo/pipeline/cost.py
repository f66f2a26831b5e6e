"""Adding up what the search cost."""

from statistics import fmean

from neuroevo.candidates.evolved import Searches
from neuroevo.measure.search_cost import SearchCost, Stopwatch
from neuroevo.nets.graph import Graph
from neuroevo.pipeline.context import Context

GRADIENT_PASSES = 3  # a backward pass costs two forward ones; rows that were only scored are charged it too


def search_cost(
    context: Context, searches: Searches, champions: list[Graph], stopwatch: Stopwatch
) -> SearchCost:
    """A generation's row evaluations count at its mean size, and those after the last at the champions'."""
    problem, splits, macs, done = searches.problem, context.splits, 0.0, dict[str, int]()
    for row in searches.history:
        macs += (row["row_evaluations"] - done.get(row["part"], 0)) * row["mean_macs"]
        done[row["part"]] = row["row_evaluations"]
    macs += (searches.row_evaluations - sum(done.values())) * fmean(graph.macs for graph in champions)
    macs *= GRADIENT_PASSES if problem.tuner.uses_gradients else 1
    scored = problem.teacher.scores.shape[:2].numel() if problem.teacher else 0
    scored += (len(splits.validation) + len(splits.calibration)) * problem.certified
    macs += scored * problem.fallback_macs
    return SearchCost(
        stopwatch.stop(), searches.row_evaluations, round(macs), stopwatch.processes, searches.names
    )

"""Compare the evolution of plans with uniform, greedy and random search, at equal time for trials.

python benchmarks/plan_search.py DATA_DIR WORK_DIR --models distilbert resnet20 [--seeds 0 1 2] [--train]

uniform   the best plan that treats all layers alike, from which the other methods start
predicted spends the size where the statistics of the layers promise most; only encoders have one
greedy    tries each gene a level lower and higher, and makes the best moves that the size allows
random    draws every gene at random, and brings the plan to the same size
evolved   the adaptive GA, which also starts from the predicted plan

The winners of each size are judged on training rows that are drawn anew: by the error of their margins before
any training, and by the cascade's time that the search expects from that error. With `--train`, they are also
trained, and the cascade of all sizes and the whole model is costed on the validation rows. All times are
modelled from the latency table. WORK_DIR keeps the fallback's scores.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from common import Overrides, Seeds, main, show, splits_of
from own_models import EXAMPLES, JOBS

from neuroevo.cascade.combination import Combination
from neuroevo.cascade.stage import StageSpec
from neuroevo.compress.search import SECONDS, PlanEffort, SizeSearch, search_plans
from neuroevo.compress.space import PlanSpace
from neuroevo.compress.trials import Trials
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.pipeline import compression, flow, stages
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.plan_runner import PlanRunner, job_for
from neuroevo.pipeline.pool import components

JUDGING_ROWS = 64  # times the multiple of the last round
TRADES = (1, 2, 3, 5, 8)  # the numbers of genes that greedy search tries to raise in one step


def greedy(search: SizeSearch) -> None:
    (trade_levels if search.size else climb)(search)


def climb(search: SizeSearch) -> None:
    """Move to the best plan that is one level away, while there is time. The size is free."""
    genome = search.start
    steps = np.eye(len(genome), dtype=genome.dtype)
    while search.has_time:
        near = np.vstack([genome, genome + steps, genome - steps])
        near = np.unique(near.clip(0, search.trials.highest), axis=0)
        best = near[search.race(near, None).argmin()]
        if (best == genome).all():
            return
        genome = best


def trade_levels(search: SizeSearch) -> None:
    """Measure the slope of the error along each gene, and move down it at equal size, while there is time."""
    trials = search.trials
    seconds = trials.space.seconds
    genome = search.start
    steps = np.eye(len(genome), dtype=genome.dtype)
    while search.has_time:
        own = trials.run(genome, 0)
        slopes = []  # the error that a step removes for each second that it adds
        for moved in (genome + steps, genome - steps):
            results = np.array([trials.run(other, 0) for other in moved.clip(0, trials.highest)])
            with np.errstate(invalid="ignore", divide="ignore"):
                slopes.append((own.error - results[:, 1]) / (results[:, 0] - own.seconds))
        candidates = [genome]
        for count in TRADES:
            raised = np.argsort(-slopes[0])[:count]
            traded = (genome + steps[raised].sum(0)).clip(0, trials.highest)
            for gene in np.argsort(slopes[1]):
                if gene not in raised and traded[gene] and seconds(traded[None])[0] > search.size:
                    traded[gene] -= 1
            candidates.append(search.coding.resized(traded[None], search.rng)[0])
        best = candidates[search.race(np.array(candidates), search.size).argmin()]
        if (best == genome).all():
            return
        genome = best


METHODS = {
    "uniform": None,
    "predicted": SizeSearch.try_predicted,
    "greedy": greedy,
    "random": SizeSearch.draw_at_random,
    "evolved": SizeSearch.evolve,
}


class Study:
    """One model, with the work that all methods and seeds share."""

    def __init__(self, overrides: list[str], folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        context = flow.with_own_classes(Context(*splits_of(overrides), checkpoints=Checkpoints(folder)))
        self.fallback = fallback = flow.get_fallback(context)
        context = flow.with_scores(context, fallback.module, fallback.macs)
        self.whole = flow.whole_models(context, fallback)
        self.context = replace(flow.with_features(context, None), checkpoints=Checkpoints())
        self.job = job_for(self.context, fallback.module, context.splits.train)
        self.space = self._space()
        self._judge = Trials(self.space, JUDGING_ROWS, np.random.default_rng(0))

    def _space(self) -> PlanSpace:
        for space in compression.spaces_for(self.job):
            if space.sizes:
                return space
        sys.exit("No plan space suits this model.")

    def figures(self, method: str, seed: int, seconds: float, train: bool) -> dict[str, Any]:
        """Search with one method, and judge its winners."""
        self.space.job = replace(self.job, seed=seed)
        found = search_plans(
            self.space, PlanEffort(seconds=seconds if METHODS[method] else 0), METHODS[method]
        )
        figures = {"trials": sum(size.record["trials"] for size in found)}
        for number, (genome, record) in enumerate(found, 1):
            trial = self._judge.run(genome, 2)
            expected = trial.seconds + self._judge.deferred_seconds(genome[None], np.array([trial.error]))[0]
            figures[f"size {number}"] = trial.seconds / record["whole_seconds"]
            figures[f"error {number}"] = trial.error
            figures[f"expected {number}, µs"] = 1e6 * expected
        if train:
            figures["trained cascade, µs"] = 1e6 * self._trained([size.genome for size in found])
        return figures

    def _trained(self, genomes: list[np.ndarray]) -> float:
        """Return the seconds per validation row of the cascade that has these plans as its candidates."""
        context = self.context
        plans = self.space.plans(genomes)
        runner = PlanRunner(context, plans, lambda: self.space.job)
        compressed = [*(part for plan in plans for part in runner.run(plan)), *self.whole]
        members = [part.member for part in compressed]
        parts = components(context, self.fallback, members, len(context.classes))
        specs = [
            StageSpec(part.name, Combination((number,)), origin=part.origin)
            for number, part in enumerate(compressed)
        ]
        choice, _ = stages.certifier_of(context, parts).choose(specs)
        cascade = parts.cascade([specs[number] for number in choice.stages])
        return context.cost.through(cascade, choice.answering_stage) / context.cost.batch_size


def plan_search(
    data_dir: Path,
    work_dir: Path,
    *,
    models: Sequence[Literal[*JOBS]] = ("distilbert", "resnet20"),
    methods: Sequence[Literal[*METHODS]] = tuple(METHODS),
    seeds: Seeds = range(3),
    seconds: float = SECONDS,
    train: bool = False,
    overrides: Overrides = (),
) -> None:
    sys.path.append(str(EXAMPLES))
    for name in models:
        settings = [word.format(data=data_dir) for word in JOBS[name].overrides.split()]
        study = Study([*settings, "device=cpu", *overrides], work_dir / name)
        rows = {}
        for seed in seeds:
            for method in methods:
                rows[method, seed] = study.figures(method, seed, seconds, train)
                print(method, seed, rows[method, seed], flush=True)
        table = pd.DataFrame(rows).T
        show(f"{name}, medians of the seeds", table.groupby(level=0, sort=False).median(), decimals=3)


if __name__ == "__main__":
    main(plan_search)

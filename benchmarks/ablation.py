"""Compare the evolved cascade with its controls at equal CPU time, by their expected latency.

python benchmarks/ablation.py DATA_DIR WORK_DIR --tasks mnist fashion_mnist spoken_digits [--seeds 0 1 2 3 4]

All seeds share the fallback, its compressed models and its scores. WORK_DIR keeps those and every search, so
use a new folder for each `--set`. The arms of a seed share the trained convolutional network, whose time is
not counted.

evolved   the GA over whole cascades, and then the pruning that its winner prescribes
random    as many genomes, drawn from the same space
fixed     no trials; their time goes to longer pruning. With NEAT, one pair of nets trains for long
default   no setting is changed
no GP     the default's nets, with no formula to join them
"""

import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
from common import Overrides, Seeds, configured, main, show, splits_of
from expected_latency import expected
from own_models import EXAMPLES, JOBS

from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.seeds import generator
from neuroevo.evolve.conv.search import SIZE, ConvSearch
from neuroevo.nets.graph import Graph
from neuroevo.pipeline import flow, stages
from neuroevo.pipeline.context import Context

TASKS = {
    "mnist": "task=mnist data_dir={data} max_added_error=0.0017",
    "fashion_mnist": "task=fashion_mnist data_dir={data}",
    **{name: JOBS[name].overrides for name in ("spoken_digits", "resnet20", "distilbert")},
}
ARMS = ("evolved", "random", "fixed", "default", "no GP")


class Searched(NamedTuple):
    searches: Any
    graphs: list[Graph]
    seconds: dict[str, float]  # of the CPU, for the trials and for the pruning


class Arms:
    """The arms of one task, with the work that they share."""

    def __init__(self, overrides: list[str], folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.overrides = overrides
        self.folder = folder
        context = flow.with_own_classes(Context(*splits_of(overrides), checkpoints=Checkpoints(folder)))
        self.fallback = fallback = flow.get_fallback(context)
        context = flow.with_scores(context, fallback.module, fallback.macs)
        whole = flow.whole_models(context, fallback)
        samples = flow.augmented_rows(context, fallback, whole)
        self.members = [part.member for part in whole]
        self.compressed = [*flow.trained_models(context, fallback, whole, samples), *whole]
        self.context = replace(flow.with_features(context, samples), checkpoints=Checkpoints())
        self.teacher = flow.get_teacher(self.context, fallback)

    def searched(self, arm: str, seed: int, *changes: str) -> Searched:
        """Run one arm's search with these overrides, or load it if an earlier call finished it."""
        folder = self.folder / f"{arm}{seed}"
        folder.mkdir(exist_ok=True)
        kept = Checkpoints(folder)
        of_task = Checkpoints(self.folder)
        if not (seconds := kept.load("seconds")):
            kept.discard(keep=[])
        context = replace(self.context_for(seed, *changes), checkpoints=kept)
        searches = flow.start_searches(context, self.fallback, self.teacher, self.members)
        train = ConvSearch.unrolled
        start = time.process_time()

        def shared_network(search: ConvSearch, _: np.random.Generator) -> Graph:
            nonlocal start
            if not (state := of_task.load(f"network{seed}")):
                state = train(search, generator(seed, "shared")).state_dict()
                of_task.save(f"network{seed}", state)
            start = time.process_time()
            return Graph(**state)

        with mock.patch.object(ConvSearch, "unrolled", shared_network):
            searches.evolve()
        evolved = time.process_time()
        searches.prune()
        graphs = searches.champions()
        seconds = seconds or {"trials": evolved - start, "pruning": time.process_time() - evolved}
        kept.save("seconds", seconds)
        return Searched(searches, graphs, seconds)

    def context_for(self, seed: int, *changes: str) -> Context:
        return replace(self.context, settings=configured([*self.overrides, f"seed={seed}", *changes])[1])

    def judged(self, searches: Any, graphs: list[Graph], *changes: str) -> dict[str, Any]:
        """Assemble a cascade from these nets, and return its stages and its expected latency."""
        context = self.context_for(searches.problem.seed, *changes)
        pool = flow.fill_pool(context, self.fallback, searches.problem, graphs)
        figures = {}

        def estimate(certifier: Any, plans: Any) -> Any:
            chosen = [plans[index] for index in certifier.choose(plans)[0].stages]
            unseen = context.splits.calibration, context.splits.test
            figures.update(expected(context, certifier.parts, chosen, unseen))
            cascade = certifier.parts.cascade(chosen)
            figures["stages"] = ", ".join(f"{stage.name} {stage.macs:,}" for stage in cascade.stages)
            return cascade, stages.Guarantee.none(context.budget, 0, "calibration is simulated"), None

        with mock.patch.object(stages.Certifier, "certify", estimate):
            flow.assemble(context, pool, flow.combine(context, pool), (), self.compressed)
        return figures

    def searches_of(self, seed: int, arms: Sequence[str]) -> dict[str, Searched]:
        """Run the evolved arm, and then the controls, which get about the same CPU time."""
        convolves = self.context.pooled(self.context.splits.validation).x.ndim == 4
        evolving = [f"search.generations={SIZE.generations}"] if convolves else []
        evolved = self.searched("evolved", seed, *evolving)
        spare = evolved.seconds["trials"] / evolved.seconds["pruning"]
        polish = self.context.settings.tuner.polish
        controls = {"random": [*evolving, "search.selection=random"]}
        if convolves:
            controls |= {"fixed": [f"tuner.polish={round(polish * (1 + spare))}"], "default": []}
        else:
            controls["fixed"] = ["search.population=2", "search.generations=1", "tuner.polish=360"]
        done = {arm: self.searched(arm, seed, *changes) for arm, changes in controls.items() if arm in arms}
        return {"evolved": evolved} | done

    def rows_of(self, done: dict[str, Searched], arms: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Judge each finished search, and the arm that reuses the default's nets."""
        for arm, (searches, graphs, seconds) in done.items():
            yield arm, self.judged(searches, graphs) | {"CPU seconds": sum(seconds.values())}
            if arm == "default" and "no GP" in arms:
                yield "no GP", self.judged(searches, graphs, "ensemble.members=1")


def ablation(
    data_dir: Path,
    work_dir: Path,
    *,
    tasks: Sequence[Literal[*TASKS]] = tuple(TASKS),
    arms: Sequence[Literal[*ARMS]] = ARMS,
    seeds: Seeds = range(5),
    overrides: Overrides = (),
) -> None:
    sys.path.append(str(EXAMPLES))
    for name in tasks:
        task_overrides = [word.format(data=data_dir) for word in TASKS[name].split()]
        study = Arms([*task_overrides, "device=cpu", *overrides], work_dir / name)
        rows = {}
        for seed in seeds:
            done = study.searches_of(seed, arms)
            rows |= {(arm, seed): row for arm, row in study.rows_of(done, arms)}
        show(f"{name}, by arm and seed", rows, decimals=3)
        logs = np.log(pd.DataFrame(rows).drop("stages").T.astype(float)).groupby(level=0, sort=False)
        table = np.exp(logs.mean())
        table["spread over seeds, %"] = 100 * logs["expected, µs a row"].std()
        show(f"{name}, geometric means", table, decimals=3)


if __name__ == "__main__":
    main(ablation)

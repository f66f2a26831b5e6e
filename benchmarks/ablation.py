"""What evolution earns: the evolved cascade beside its controls, at equal CPU time, by the ruler.

python benchmarks/ablation.py DATA_DIR WORK_DIR --tasks mnist fashion_mnist spoken_digits [--seeds 0 1 2 3 4]

All seeds share the fallback, its copies and its scores.
WORK_DIR keeps those, and each search, so give each `--set` a folder of its own. The arms of a seed share the
trained convolutional network, whose time is not counted.

evolved   the GA over whole cascades, and then the pruning that its winner prescribes
random    as many genomes, drawn from the same space
fixed     no trials; their time goes to longer pruning. With NEAT, one pair of nets trains for long
scan      for a signal: the fixed recipe, with a trial for each of 12 counts of its most important frames
default   no setting is changed
CMA-ES    the default's nets, with their outputs tuned on the cascade's cost
no GP     the default's nets, with no formula to join them
"""

import math
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
from common import configured, parser_for
from own_models import EXAMPLES, JOBS
from ruler import expected

from neuroevo.cascade.assemble import Components
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.seeds import generator
from neuroevo.evolve.conv import cascades
from neuroevo.evolve.conv.search import SIZE, ConvSearch
from neuroevo.evolve.tuners.hybrid import CMA_EVALUATIONS
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.pipeline import flow, stages
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.splitting import splitter_for

TASKS = {
    "mnist": "task=mnist data_dir={data} max_added_error=0.0017",
    "fashion_mnist": "task=fashion_mnist data_dir={data}",
    **{name: JOBS[name].overrides for name in ("spoken_digits", "resnet20", "distilbert")},
}
ARMS = ("evolved", "random", "fixed", "scan", "default", "CMA-ES", "no GP")


def scanned(evolution: cascades.CascadeEvolution, _: np.random.Generator) -> np.ndarray:
    """Genomes of one stage of 10,000 edges, with nothing favoured, that differ in the count of frames."""
    genomes = np.zeros_like(evolution.genes.coding.decode(evolution.genes.coding.sample(12, _)))
    genomes[:, :3] = 1, math.log2(10_000), 0.5
    genomes[:, 1 + 2 * evolution.genes.n_stages + len(cascades.SHAPING)] = np.linspace(
        *cascades.KEPT_FRAMES[:2], 12
    )
    return genomes


class Searched(NamedTuple):
    searches: Any
    graphs: list[Graph]
    seconds: dict[str, float]  # of the CPU, for the trials and for the pruning
    kept: Checkpoints


class Arms:
    def __init__(self, overrides: list[str], folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.overrides, (task, settings) = overrides, configured(overrides)
        splits = splitter_for(task, settings).whole(calibrate=True)
        context = flow.with_own_classes(Context(splits, settings, checkpoints=Checkpoints(folder)))
        self.fallback = fallback = flow.get_fallback(context)
        context = flow.with_scores(context, fallback.module, fallback.macs)
        self.copies = flow.whole_copies(context, fallback)
        views = flow.get_views(context, fallback, self.copies)
        self.slim = flow.slim_copy(context, fallback, self.copies, views)
        self.context = replace(flow.with_features(context, views), checkpoints=Checkpoints())
        self.teacher, self.folder = flow.get_teacher(self.context, fallback), folder

    def searched(self, arm: str, seed: int, *changes: str, ask: Any = None) -> Searched:
        """Or as an earlier call left it."""
        (folder := self.folder / f"{arm}{seed}").mkdir(exist_ok=True)
        settings, kept = configured([*self.overrides, f"seed={seed}", *changes])[1], Checkpoints(folder)
        context = replace(self.context, settings=settings, checkpoints=kept)
        if not (seconds := kept.load("seconds")):
            kept.discard(keep=[])
        searches = flow.start_searches(context, self.fallback, self.teacher, self.copies)
        clock, train, common = [time.process_time()], ConvSearch.unrolled, Checkpoints(self.folder)

        def shared(search: ConvSearch, _: np.random.Generator) -> Graph:
            if not (state := common.load(f"network{seed}")):
                common.save(f"network{seed}", state := train(search, generator(seed, "shared")).state_dict())
            clock[0] = time.process_time()
            return Graph(**state)

        evolution = cascades.CascadeEvolution
        with (
            mock.patch.object(ConvSearch, "unrolled", shared),
            mock.patch.object(evolution, "ask", ask or evolution.ask),
        ):
            searches.evolve()
        clock.append(time.process_time())
        searches.prune()
        graphs = searches.champions()
        kept.save(
            "seconds",
            seconds := seconds or {"trials": clock[1] - clock[0], "pruning": time.process_time() - clock[1]},
        )
        return Searched(searches, graphs, seconds, kept)

    def judged(self, searches: Any, graphs: list[Graph], *changes: str) -> dict[str, Any]:
        overrides = [*self.overrides, f"seed={searches.problem.seed}", *changes]
        context = replace(self.context, settings=configured(overrides)[1])
        pool, found = flow.fill_pool(context, self.fallback, searches.problem, graphs), dict[str, Any]()

        def ruled(certifier: Any, plans: Any) -> Any:
            parts: Components = certifier.parts
            chosen = [plans[one] for one in certifier.choose(plans)[0].stages]
            found.update(expected(context, parts, chosen, (context.splits.calibration, context.splits.test)))
            cascade = parts.cascade(chosen)
            found["stages"] = ", ".join(f"{one.name} {one.macs:,}" for one in cascade.stages)
            return cascade, stages.Guarantee.none(context.budget, 0, "the ruler certifies"), None

        with mock.patch.object(stages.Certifier, "certify", ruled):
            flow.assemble(context, pool, flow.combine(context, pool), (), [*self.slim, *self.copies])
        return found

    def searches_of(self, seed: int, arms: list[str]) -> dict[str, Searched]:
        convolves = self.context.pooled(self.context.splits.validation).x.ndim == 4
        evolving, polish = (
            [f"search.generations={SIZE.generations}"] * convolves,
            self.context.settings.tuner.polish,
        )
        found = {"evolved": (evolved := self.searched("evolved", seed, *evolving))}
        spare = evolved.seconds["trials"] / evolved.seconds["pruning"]
        wanted = {"random": [*evolving, "search.selection=random"]}
        if convolves:
            wanted |= {"fixed": [f"tuner.polish={round(polish * (1 + spare))}"], "default": []}
        else:
            wanted["fixed"] = ["search.population=2", "search.generations=1", "tuner.polish=360"]
        found |= {arm: self.searched(arm, seed, *changes) for arm, changes in wanted.items() if arm in arms}
        if "scan" in arms and evolved.searches.problem.serving.frames is not None:
            once = [
                "search.generations=1",
                "search.selection=random",
                f"tuner.polish={round(polish * (1 + 0.7 * spare))}",
            ]
            found["scan"] = self.searched("scan", seed, *once, ask=scanned)
        return found

    def rows_of(self, found: dict[str, Searched], arms: list[str]) -> Iterator[dict[str, Any]]:
        for arm, one in found.items():
            yield {
                "arm": arm,
                **self.judged(one.searches, one.graphs),
                "CPU seconds": sum(one.seconds.values()),
            }
        if "default" not in found:
            return
        searches, graphs, _, kept = found["default"]
        if "no GP" in arms:
            yield {"arm": "no GP", **self.judged(searches, graphs, "ensemble.members=1")}
        if "CMA-ES" in arms:
            (search,), profile = searches.searches, searches.problem.profile
            tuner = replace(search.tuner, polish=0, cma_evaluations=CMA_EVALUATIONS)
            scaled = GraphBatch.of(Graph(**one) for one in kept.load("search1")["champions"])
            tuned = tuner.finish(scaled, search.evaluator, generator(search.seed, "finish"))
            graphs = [one.reading_raw(profile.centre, profile.scale) for one in tuned]
            yield {"arm": "CMA-ES", **self.judged(searches, graphs)}


def main() -> None:
    parser = parser_for(__doc__, seeds=5)
    parser.add_argument("work_dir", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--fit-only", action="store_true")
    arguments = parser.parse_args()
    sys.path.append(str(EXAMPLES))
    for name in arguments.tasks:
        overrides = [one.format(data=arguments.data_dir) for one in TASKS[name].split()]
        arms, rows = Arms([*overrides, "device=cpu", *arguments.set], arguments.work_dir / name), []
        for seed in arguments.seeds:
            found = arms.searches_of(seed, arguments.arms)
            for row in () if arguments.fit_only else arms.rows_of(found, arguments.arms):
                rows.append(row)
                print(
                    name,
                    seed,
                    *(f"{one:.3f}" if isinstance(one, float) else one for one in row.values()),
                    sep=" | ",
                    flush=True,
                )
        if not rows:
            continue
        by_arm = pd.DataFrame(rows).drop(columns="stages").groupby("arm", sort=False)
        table = by_arm.agg(lambda column: np.exp(np.log(column).mean()))
        table["spread over seeds, %"] = by_arm["expected, µs a row"].agg(lambda own: 100 * np.log(own).std())
        print(f"{name}, geometric means:\n{table.round(3).to_string()}\n", flush=True)


if __name__ == "__main__":
    main()

"""Evolution on MNIST: one process against two ranks, each with one thread.

    python benchmarks/ranks.py DATA_DIR

It times the first generations of two searches, checkpoints included, and prints medians over the seeds.
Loading, the fallback and everything after the search are left out. The hybrid tuner learns from one augmented
sample of each row, whose target is its label. The benchmark needs two free cores.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import torch
from common import Overrides, Seeds, main, show, splits_of

from neuroevo.core import torchrun
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.process_group import joined
from neuroevo.core.ranks import Ranks
from neuroevo.evolve.search import Designer, Problem
from neuroevo.optim.minimize import minimize
from neuroevo.pipeline.context import Context
from neuroevo.pipeline.fallback import Fallback
from neuroevo.pipeline.searches import start_searches
from neuroevo.train.distillation import TeacherLogits

EVERY_WEIGHT = (  # CMA-ES tunes the whole net, where the preset solves for its last weights
    "experiment=gradient_free search.generations=40 "
    "tuner={least_squares:false,evaluations:6400,population_size:64,rows:1024,sigma:0.07} "
    "designer={initial_hidden:1,add_node:0.05,max_depth:null,max_edges:60000}"
)
CASES = {  # overrides, generations
    "gradient-free": (EVERY_WEIGHT.split(), 20),
    "neat": (["designer=neat"], 2),
}
FALLBACK_MACS = 2_293_000
FALLBACK_ERROR = 0.006


def problem_of(overrides: list[str]) -> tuple[Designer, Problem]:
    splits, settings = splits_of(overrides)
    teacher = None
    if settings.tuner.distils:
        train = splits.train
        maps = settings.augment.maps(len(train), train.x, np.random.default_rng(0))
        teacher = TeacherLogits(10 * torch.eye(10)[train.y][None], maps[None])
    fallback = Fallback(macs=FALLBACK_MACS, validation_error=FALLBACK_ERROR)
    return settings.designer, start_searches(Context(splits, settings), fallback, teacher).problem


def timed(designer: Designer, problem: Problem, generations: int) -> tuple[float, float]:
    """Return the wall seconds of some generations, and the fitness that they reach."""
    search = designer.searches(problem)[0]
    with tempfile.TemporaryDirectory() as folder:
        problem.ranks.gather(lambda: None)  # so that the ranks start together
        start = time.perf_counter()
        for _ in range(generations):
            row = search.step()
            if problem.ranks.leads:
                Checkpoints(Path(folder)).save("search", search.state_dict())
        return time.perf_counter() - start, row["fitness"]


def compare(designer: Designer, problem: Problem, generations: int, ranks: Ranks) -> dict[str, float]:
    alone, fitness = ranks.first(lambda: timed(designer, problem, generations))
    shared, shared_fitness = timed(designer, replace(problem, ranks=ranks), generations)
    return {"seconds alone": alone, "speed-up": alone / shared, "fitness gap": abs(fitness - shared_fitness)}


def two_ranks(
    data_dir: Path,
    *,
    cases: Sequence[Literal[*CASES]] = tuple(CASES),
    generations: int | None = None,
    seeds: Seeds = range(3),
    overrides: Overrides = (),
) -> None:
    if torchrun.world_size() == 1:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        loopback = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", "--master-port=29517"]
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        environment = os.environ | threads | {"GLOO_SOCKET_IFNAME": "lo"}
        sys.exit(subprocess.call([*launcher, *loopback, *sys.argv], env=environment))

    minimize(lambda x: x[:, 0], [(0, 1)], method="cma", max_evaluations=20)  # imports cma, which is slow
    with joined() as ranks:
        for name in cases:
            case, default_count = CASES[name]
            count = generations or default_count
            mnist = ["task=mnist", f"data_dir={data_dir}", "device=cpu"]
            designer, problem = problem_of([*mnist, *case, *overrides])
            problems = [replace(problem, seed=seed) for seed in seeds]
            runs = pd.DataFrame(compare(designer, seeded, count, ranks) for seeded in problems)
            if ranks.leads:
                show(f"{name}, {count} generations", runs.agg(["median", "max"]), decimals=6)


if __name__ == "__main__":
    main(two_ranks)

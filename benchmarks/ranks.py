"""Evolution on MNIST: one process against two ranks, each with one thread.

    python benchmarks/ranks.py DATA_DIR

It times the first generations of two searches, checkpoints included, and prints medians over the seeds.
Loading, the fallback and all that follows the generations are left out; the hybrid tuner learns from one view
of each row, scored as its label. Two free cores give the true figure. The ratio of CPU times, to the busier
rank, estimates it on a busy machine, but leaves out the ranks' waiting.
"""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from common import configured, parser_for

from neuroevo.core import torchrun
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.process_group import joined
from neuroevo.core.ranks import Ranks
from neuroevo.data.splitter import Splitter
from neuroevo.evolve.search import Designer, Problem
from neuroevo.optim.cmaes import CMAES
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
FALLBACK_MACS, FALLBACK_ERROR = 2_293_000, 0.006


def problem_of(overrides: list[str]) -> tuple[Designer, Problem]:
    task, settings = configured(overrides)
    splitter, teacher = Splitter(task, settings.split), None
    context = Context(splitter.splits(splitter.parts(calibrate=True, test=True)), settings)
    if settings.tuner.distils:
        train = context.splits.train
        maps = settings.augment.maps(len(train), train.x, np.random.default_rng(0))
        teacher = TeacherLogits(10 * torch.eye(10)[train.y][None], maps[None])
    fallback = Fallback(macs=FALLBACK_MACS, validation_error=FALLBACK_ERROR)
    return settings.designer, start_searches(context, fallback, teacher).problem


def timed(designer: Designer, problem: Problem, generations: int) -> tuple[float, float, float]:
    """Wall seconds, this process's CPU seconds, and the fitness reached."""
    search = designer.searches(problem)[0]
    with tempfile.TemporaryDirectory() as folder:
        problem.ranks.gather(lambda: None)
        wall, cpu = time.perf_counter(), time.process_time()
        for _ in range(generations):
            row = search.step()
            if problem.ranks.leads:
                Checkpoints(Path(folder)).save("search", search.state_dict())
        return time.perf_counter() - wall, time.process_time() - cpu, row["fitness"]


def compare(designer: Designer, problem: Problem, generations: int, ranks: Ranks) -> list[float]:
    one = ranks.first(lambda: timed(designer, problem, generations))
    own = timed(designer, replace(problem, ranks=ranks), generations)
    two = ranks.gather(lambda: own)
    busier = max(cpu for _, cpu, _ in two)
    return [one[0], two[0][0], one[0] / two[0][0], one[1] / busier, abs(one[2] - two[0][2])]


def main() -> None:
    parser = parser_for(__doc__, seeds=3)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--generations", type=int, help="in place of each case's own number")
    arguments = parser.parse_args()
    if torchrun.world_size() == 1:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        loopback = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", "--master-port=29517"]
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        environment = os.environ | threads | {"GLOO_SOCKET_IFNAME": "lo"}
        sys.exit(subprocess.call([*launcher, *loopback, *sys.argv], env=environment))

    CMAES([0.0], 1, np.random.default_rng(0))  # it imports cma, which takes seconds
    with joined() as ranks:
        for name in arguments.cases:
            overrides, generations = CASES[name][0], arguments.generations or CASES[name][1]
            data = ["task=mnist", f"data_dir={arguments.data_dir}", "device=cpu"]
            designer, problem = problem_of([*data, *overrides, *arguments.set])
            runs = [
                compare(designer, replace(problem, seed=seed), generations, ranks) for seed in arguments.seeds
            ]
            one, two, ratio, by_cpu, _ = np.median(runs, axis=0)
            if ranks.leads:
                print(
                    f"{name}, {generations} generations: {one:.1f} s in one process, {two:.1f} s in two: "
                    f"{ratio:.2f}x ({by_cpu:.2f}x by CPU time). "
                    f"The fitness differs by at most {max(run[-1] for run in runs):.2g}.",
                    flush=True,
                )


if __name__ == "__main__":
    main()

"""`task=gym` with its defaults: the mean return on 100 fresh episodes, and what the search took.

Each run is made in this process, without a run folder. With one worker, its CPU seconds are all of its work.

    python benchmarks/control.py LunarLander-v3 --seeds 0 1 2
"""

import time
from typing import Any

from common import parser_for

from neuroevo.cli.config import composed
from neuroevo.cli.control import prepared
from neuroevo.core.checkpoints import Checkpoints
from neuroevo.core.progress import Progress
from neuroevo.core.ranks import Ranks
from neuroevo.pipeline import control


def timed_run(env: str, seed: int, overrides: list[str]) -> tuple[dict[str, Any], float, float]:
    """The report, and the CPU and wall seconds from the first random episode to the last test episode."""
    overrides = ["task=gym", f"task.env={env}", f"seed={seed}", *overrides]
    job = prepared(composed(overrides), overrides)
    cpu, wall = time.process_time(), time.perf_counter()
    result = control.run(*job, Progress(), Checkpoints(), Ranks())
    return result.report, time.process_time() - cpu, time.perf_counter() - wall


def main() -> None:
    parser = parser_for(__doc__, seeds=3, data=False)
    parser.add_argument("envs", nargs="+")
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    for env in options.envs:
        for seed in options.seeds:
            report, cpu, wall = timed_run(env, seed, [f"task.workers={options.workers}", *options.set])
            test, search = report["test"], report["search"]
            seconds = f"{cpu:.1f} CPU seconds" if options.workers == 1 else f"{wall:.1f} seconds"
            print(
                f"{env} seed {seed}: return {test['mean_return']:.2f} (target {test['target_return']}); "
                f"{search['environment_steps']:,} steps, {search['generations']} generations, "
                f"{report['net']['edges']} edges, {seconds}",
                flush=True,
            )


if __name__ == "__main__":
    main()

"""How time and memory grow with ten times the rows, the population or the edges, on one thread.

python benchmarks/scaling.py

The base is the population of evaluator.py. `PopulationNet` is one call of a compiled population.
`losses` is scoring as evolution does it: compiling, running and the cross-entropy, chunk by chunk.

Working memory is the peak that one call holds from torch's allocator, plus that from NumPy's and Python's,
less the [P, N, outputs] result, which is printed beside it. `losses` holds that result for one chunk at a
time. The graphs and the inputs are not counted; compiling is counted for `losses` only.
"""

import argparse
import tracemalloc
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from evaluator import INPUTS, NETS, OUTPUTS, ROWS, benchmark_graph
from timing import add_timing_arguments, stopwatch
from torch.profiler import ProfilerActivity, profile

from neuroevo import PopulationNet
from neuroevo.data.augment import Augment
from neuroevo.data.inputs import profile_inputs
from neuroevo.data.rows import Rows
from neuroevo.evolve.evaluator import RowEvaluator
from neuroevo.evolve.fitness import Fitness, objectives_for
from neuroevo.evolve.objectives import ObjectiveSettings
from neuroevo.nets.batch import GraphBatch
from neuroevo.train.sampler import Sampler

ROUNDS = 3


class Arm(NamedTuple):
    work: Callable[[], object]
    results: Callable[[], Iterable[torch.Tensor]]  # those that the work holds, one after another


class Case(NamedTuple):
    rows: int = ROWS
    nets: int = NETS
    more_edges: int = 1
    widening: int = 1


CASES = {
    "10x rows": Case(rows=10 * ROWS),
    "10x population": Case(nets=10 * NETS),
    "10x edges": Case(more_edges=10),
    "10x edges and nodes": Case(more_edges=10, widening=10),
}


def arms(case: Case, seed: int) -> dict[str, Arm]:
    rng = np.random.default_rng(seed)
    graphs = GraphBatch.of(benchmark_graph(rng, case.more_edges, case.widening) for _ in range(case.nets))
    x = torch.from_numpy(rng.random((case.rows, INPUTS), dtype=np.float32))
    y = torch.from_numpy(rng.integers(OUTPUTS, size=case.rows))
    fitness = Fitness(*objectives_for(tuple(map(str, range(OUTPUTS))), ObjectiveSettings()))
    train, few = Rows(x, y, np.arange(case.rows)), Rows(x[:256], y[:256], np.arange(256))
    sampler = Sampler(train, profile_inputs(few.x), Augment())
    evaluator, net = RowEvaluator(sampler, few, fitness), PopulationNet(graphs)
    (batch,) = sampler.draws(1, case.rows, rng)
    return {
        "PopulationNet": Arm(lambda: net(x), lambda: [net(x)]),
        "RowEvaluator.losses": Arm(
            lambda: evaluator.losses(graphs, batch, fitness.objective), lambda: PopulationNet(graphs)(batch.x)
        ),
    }


def megabytes(arm: Arm) -> tuple[float, float]:
    """Working memory, and the result."""
    result = max(outputs.nbytes for outputs in arm.results())
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        arm.work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    tracemalloc.start()
    arm.work()
    _, outside_torch = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return (held.max() + outside_torch - result) / 1e6, result / 1e6


def paired_seconds(base: Arm, larger: Arm, cpu_time: bool) -> np.ndarray:
    """In turns, so that both meet the same machine. The base runs twice, and is timed with a warm cache."""
    rounds = [[stopwatch(arm.work, cpu_time) for arm in (base, base, larger)] for _ in range(ROUNDS)]
    return np.median(rounds, axis=0)[1:]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    arguments = add_timing_arguments(parser).parse_args()
    torch.set_num_threads(1)
    seconds: dict[tuple[str, str], list[np.ndarray]] = defaultdict(list)
    memory = {}
    for seed in arguments.seeds:
        base, last = arms(Case(), seed), seed == arguments.seeds[-1]
        for case_name, case in CASES.items():
            for name, arm in arms(case, seed).items():
                seconds[name, case_name].append(paired_seconds(base[name], arm, arguments.cpu_time))
                if last:
                    memory[name, case_name] = megabytes(arm)

    print(f"{'':36}{'ms':>8}{'x base':>8}{'working MB':>12}{'result MB':>11}")
    for name, arm in base.items():
        times = np.array([seconds[name, case_name] for case_name in CASES])  # [cases, seeds, base and larger]
        table = [("base", np.median(times[..., 0]), 1.0, *megabytes(arm))]
        for case_name, (small, large) in zip(CASES, times.transpose(0, 2, 1), strict=True):
            table.append((case_name, np.median(large), np.median(large / small), *memory[name, case_name]))
        for case_name, time, ratio, working, result in table:
            print(f"{name:15}{case_name:21}{1e3 * time:8.1f}{ratio:8.1f}{working:12.1f}{result:11.1f}")
    print(f"Medians of {len(arguments.seeds)} seeds, and the memory of the last. The target is at most 12x.")


if __name__ == "__main__":
    main()

"""CMA-ES against the GA as tuners of one net, by its number of weights: where `tuner=auto` should switch.

    python benchmarks/tuner_crossover.py

Nets with one hidden layer learn the digits' training rows from the same random start, in rounds of the
tuners' default budget, as in a run. The figure is the cross-entropy on the validation rows.
"""

import time

import numpy as np
from common import configured, parser_for

from neuroevo import Generation, Graph
from neuroevo.data.augment import Augment
from neuroevo.data.inputs import profile_inputs
from neuroevo.data.splitter import Splitter
from neuroevo.evolve.coded.base import fully_connected
from neuroevo.evolve.evaluator import RowEvaluator
from neuroevo.evolve.fitness import Fitness, objectives_for
from neuroevo.evolve.tuners.black_box import CMATuner, GATuner
from neuroevo.nets.batch import GraphBatch
from neuroevo.train.sampler import Sampler

SHAPES = [(2, 1), (6, 3), (12, 6), (24, 12), (48, 24), (48, 96), (48, 384), (48, 1536)]  # inputs, hidden
ROUNDS = 6


def random_net(usable: np.ndarray, n_read: int, n_hidden: int, rng: np.random.Generator) -> Graph:
    hidden = 74 + np.arange(n_hidden)
    source, target = np.hstack(
        [
            fully_connected(rng.choice(usable, n_read, replace=False), hidden),
            fully_connected(hidden, 64 + np.arange(10)),
        ]
    )
    return Graph.from_edges(
        64, 10, source, target, rng.normal(size=len(source)) / np.sqrt(np.bincount(target)[target])
    )


def main() -> None:
    seeds = parser_for(__doc__, seeds=3, data=False).parse_args().seeds
    task, settings = configured(["task=digits"])
    splitter = Splitter(task, settings.split)
    splits = splitter.splits(splitter.parts(calibrate=True, test=True))
    profile = profile_inputs(splits.train.x)
    fitness = Fitness(*objectives_for(task.classes, settings.objective))
    evaluator = RowEvaluator(Sampler(splits.train, profile, Augment()), splits.validation, fitness)
    print("numbers  CMA-ES loss  seconds  GA loss  seconds")
    for shape in SHAPES:
        figures = []
        for tuner in (CMATuner(), GATuner()):
            rng, start = np.random.default_rng(seeds), time.process_time()
            graphs = GraphBatch.of([random_net(profile.usable, *shape, rng) for _ in seeds])
            for done in range(ROUNDS):
                generation = Generation(graphs, np.zeros(len(graphs), dtype=bool), done / ROUNDS)
                graphs = tuner.tune(generation, evaluator, rng).graphs
            figures += [
                np.median(evaluator.validation_losses(graphs)),
                (time.process_time() - start) / len(seeds),
            ]
        print("{:7}  {:11.3f}  {:7.1f}  {:7.3f}  {:7.1f}".format(len(graphs[0].vector), *figures), flush=True)


if __name__ == "__main__":
    main()

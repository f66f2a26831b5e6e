"""The baseline: neat-python's configuration, and its runs on the tasks of fitness.py.

It has either the settings of its own XOR example, or tuned ones.
"""

import tempfile
import time
from collections.abc import Iterator
from configparser import ConfigParser
from pathlib import Path
from typing import Any

import neat
import poles

XOR = [((0.0, 0.0), 0.0), ((0.0, 1.0), 1.0), ((1.0, 0.0), 1.0), ((1.0, 1.0), 0.0)]


def gene(name: str, mean: float, stdev: float, power: float, rate: float, replace: float) -> dict[str, Any]:
    """Return the settings of a real-valued gene: its first distribution, and how it mutates."""
    values = {"init_mean": mean, "init_stdev": stdev, "init_type": "gaussian"}
    values |= {"min_value": -30, "max_value": 30}
    values |= {"mutate_power": power, "mutate_rate": rate, "replace_rate": replace}
    return {f"{name}_{key}": value for key, value in values.items()}


def choice(name: str, default: str, *options: str, rate: float = 0) -> dict[str, Any]:
    """Return the settings of a gene that names a function."""
    values = {"default": default, "options": " ".join(options) or default, "mutate_rate": rate}
    return {f"{name}_{key}": value for key, value in values.items()}


def structure(add_edge: float, delete_edge: float, add_node: float, delete_node: float) -> dict[str, float]:
    """Return the probabilities of the structural mutations."""
    names = ("conn_add_prob", "conn_delete_prob", "node_add_prob", "node_delete_prob")
    return dict(zip(names, (add_edge, delete_edge, add_node, delete_node), strict=True))


EXAMPLE = {
    "NEAT": {
        "fitness_criterion": "max",
        "fitness_threshold": 0,
        "no_fitness_termination": True,
        "pop_size": 150,
        "reset_on_extinction": True,
    },
    "DefaultGenome": {
        **choice("activation", "sigmoid"),
        **choice("aggregation", "sum"),
        **gene("bias", 0, 1, 0.5, 0.7, 0.1),
        **gene("response", 1, 0, 0, 0, 0),
        **gene("weight", 0, 1, 0.5, 0.8, 0.1),
        **structure(0.5, 0.5, 0.2, 0.2),
        "compatibility_disjoint_coefficient": 1,
        "compatibility_weight_coefficient": 0.5,
        "enabled_default": True,
        "enabled_mutate_rate": 0.01,
        "enabled_rate_to_true_add": 0,
        "enabled_rate_to_false_add": 0,
        "initial_connection": "full_direct",
        "num_hidden": 0,
        "single_structural_mutation": False,
        "structural_mutation_surer": "default",
    },
    "DefaultSpeciesSet": {"compatibility_threshold": 3},
    "DefaultStagnation": {"species_fitness_func": "max", "max_stagnation": 20, "species_elitism": 2},
    "DefaultReproduction": {"elitism": 2, "survival_threshold": 0.2, "min_species_size": 2},
}
# For each task, the best of four to ten settings that were tried, on seeds from 1000.
_CALM = structure(0.2, 0.02, 0.03, 0.01)
_ONE_SPECIES = {"compatibility_threshold": 100}
_BALANCING = _CALM | gene("bias", 0, 0, 0, 0, 0) | gene("weight", 0, 1, 0.3, 0.9, 0.02)
TUNED = {
    "xor": _CALM | _ONE_SPECIES | {"num_hidden": 2, "pop_size": 25},
    "poles": _BALANCING | {"pop_size": 50},
    "hidden": _BALANCING | _ONE_SPECIES | {"num_hidden": 2, "pop_size": 100},
}


def config_for(n_inputs: int, n_outputs: int, feed_forward: bool, **changes: Any) -> neat.Config:
    """Return the example's configuration, with some settings changed."""
    parser = ConfigParser()
    for name, section in EXAMPLE.items():
        parser[name] = {key: changes.get(key, value) for key, value in section.items()}
    shape = {"num_inputs": n_inputs, "num_outputs": n_outputs, "feed_forward": feed_forward}
    parser.read_dict({"DefaultGenome": shape})
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "config")).open("w") as file:
            parser.write(file)
        kinds = neat.DefaultGenome, neat.DefaultReproduction, neat.DefaultSpeciesSet, neat.DefaultStagnation
        return neat.Config(*kinds, path)


def episode(net: Any, s: poles.State, velocities: bool, limit: int) -> tuple[int, float]:
    """Return the actions that a net lasts and, without velocities, its damping fitness."""
    # Local names and written-out tuples keep this loop as fast as Python allows.
    activate, advance = net.activate, poles.advance
    a, b, c, d, e, f = poles.SCALES
    states, actions = [], 0
    if not velocities:
        net.reset()
    while actions < limit:
        if velocities:
            x = s[0] / a, s[1] / b, s[2] / c, s[3] / d, s[4] / e, s[5] / f
        else:
            x = s[0] / a, s[2] / c, s[4] / e
        s, standing = advance(s, 2 * activate(x)[0] - 1)  # the net's output is from 0 to 1
        if not standing:
            break
        if not velocities:
            states.append(s)
        actions += 1
    if velocities:
        return actions, 0.0
    return actions, poles.damping_fitness(actions, sum(map(poles.wobble, states[-poles.LAST :])))


# Each task sets the genomes' fitness, and yields for each genome whether it solves the task.
def xor(genomes: list, config: neat.Config) -> Iterator[bool]:
    for genome in genomes:
        net = neat.nn.FeedForwardNetwork.create(genome, config)
        errors = [abs(net.activate(x)[0] - y) for x, y in XOR]
        genome.fitness = 4 - sum(error**2 for error in errors)
        yield max(errors) < 0.5


def with_velocities(genomes: list, config: neat.Config) -> Iterator[bool]:
    for genome in genomes:
        net = neat.nn.FeedForwardNetwork.create(genome, config)
        genome.fitness, _ = episode(net, poles.start(1), True, poles.SOLVED)
        yield genome.fitness == poles.SOLVED


def without_velocities(genomes: list, config: neat.Config) -> Iterator[bool]:
    nets = [neat.nn.RecurrentNetwork.create(genome, config) for genome in genomes]
    results = [episode(net, poles.start(4.5), False, poles.SHORT_RUN) for net in nets]
    for genome, (_, fitness) in zip(genomes, results, strict=True):
        genome.fitness = fitness
    best = max(range(len(nets)), key=lambda member: results[member][1])
    yield from [False] * (len(nets) - 1)
    yield poles.passes(lambda s, limit: episode(nets[best], s, False, limit)[0], *results[best])


TASKS = {
    "xor": (2, False, xor),
    "poles": (6, False, with_velocities),
    "hidden": (3, True, without_velocities),
}


class _EndedError(Exception):
    """Raised to stop neat-python's loop. Its argument says whether the task was solved."""


def solve(task: str, seed: int, cap: int, tuned: bool) -> tuple[int, float, bool]:
    """Return the evaluations, the CPU seconds and whether it was solved. No net after the solution counts."""
    n_inputs, recurrent, score = TASKS[task]
    evaluations = 0

    def evaluate(genomes: list, config: neat.Config) -> None:
        nonlocal evaluations
        for solved in score([genome for _, genome in genomes], config):
            evaluations += 1
            if solved or evaluations >= cap:
                raise _EndedError(solved)

    config = config_for(n_inputs, 1, not recurrent, **(TUNED[task] if tuned else {}))
    begin = time.process_time()
    try:
        neat.Population(config, seed=seed).run(evaluate, cap)
    except _EndedError as ended:
        return evaluations, time.process_time() - begin, ended.args[0]

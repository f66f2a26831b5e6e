"""neat-python on the tasks of fitness.py, with the settings of its own XOR example or with tuned ones."""

import tempfile
import time
from configparser import ConfigParser
from pathlib import Path

import neat
import poles

XOR = [((0.0, 0.0), 0.0), ((0.0, 1.0), 1.0), ((1.0, 0.0), 1.0), ((1.0, 1.0), 0.0)]


def _gene(name, mean, stdev, power, rate, replace):
    values = {
        "init_mean": mean,
        "init_stdev": stdev,
        "init_type": "gaussian",
        "max_value": 30,
        "min_value": -30,
    }
    values |= {"mutate_power": power, "mutate_rate": rate, "replace_rate": replace}
    return {f"{name}_{key}": value for key, value in values.items()}


def _only(name, value):
    return {f"{name}_default": value, f"{name}_options": value, f"{name}_mutate_rate": 0}


def _structure(add_edge, delete_edge, add_node, delete_node):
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
        **_only("activation", "sigmoid"),
        **_only("aggregation", "sum"),
        **_gene("bias", 0, 1, 0.5, 0.7, 0.1),
        **_gene("response", 1, 0, 0, 0, 0),
        **_gene("weight", 0, 1, 0.5, 0.8, 0.1),
        **_structure(0.5, 0.5, 0.2, 0.2),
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
_CALM, _ONE_SPECIES = _structure(0.2, 0.02, 0.03, 0.01), {"compatibility_threshold": 100}
_BALANCING = _CALM | _gene("bias", 0, 0, 0, 0, 0) | _gene("weight", 0, 1, 0.3, 0.9, 0.02)
TUNED = {
    "xor": _CALM | _ONE_SPECIES | {"num_hidden": 2, "pop_size": 25},
    "poles": _BALANCING | {"pop_size": 50},
    "hidden": _BALANCING | _ONE_SPECIES | {"num_hidden": 2, "pop_size": 100},
}


def config_for(n_inputs, recurrent, changes):
    parser = ConfigParser()
    parser.read_dict(
        {
            name: {key: changes.get(key, value) for key, value in part.items()}
            for name, part in EXAMPLE.items()
        }
    )
    parser.read_dict(
        {"DefaultGenome": {"num_inputs": n_inputs, "num_outputs": 1, "feed_forward": not recurrent}}
    )
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "config")).open("w") as file:
            parser.write(file)
        kinds = neat.DefaultGenome, neat.DefaultReproduction, neat.DefaultSpeciesSet, neat.DefaultStagnation
        return neat.Config(*kinds, path)


def episode(net, s, velocities, most):
    """The actions that a net lasts, and without velocities its damping fitness. Its output is from 0 to 1."""
    activate, advance, (a, b, c, d, e, f) = net.activate, poles.advance, poles.SCALES
    states, actions = [], 0
    if not velocities:
        net.reset()
    while actions < most:
        x = (
            (s[0] / a, s[1] / b, s[2] / c, s[3] / d, s[4] / e, s[5] / f)
            if velocities
            else (s[0] / a, s[2] / c, s[4] / e)
        )
        s, standing = advance(s, 2 * activate(x)[0] - 1)
        if not standing:
            break
        if not velocities:
            states.append(s)
        actions += 1
    return actions, velocities or poles.damping_fitness(
        actions, sum(map(poles.wobble, states[-poles.LAST :]))
    )


def xor(genomes, config):
    for genome in genomes:
        net = neat.nn.FeedForwardNetwork.create(genome, config)
        errors = [abs(net.activate(x)[0] - y) for x, y in XOR]
        genome.fitness = 4 - sum(error**2 for error in errors)
        yield max(errors) < 0.5


def with_velocities(genomes, config):
    for genome in genomes:
        net = neat.nn.FeedForwardNetwork.create(genome, config)
        genome.fitness, _ = episode(net, poles.start(1), True, poles.SOLVED)
        yield genome.fitness == poles.SOLVED


def without_velocities(genomes, config):
    nets = [neat.nn.RecurrentNetwork.create(genome, config) for genome in genomes]
    results = [episode(net, poles.start(4.5), False, poles.SHORT_RUN) for net in nets]
    for genome, (_, fitness) in zip(genomes, results, strict=True):
        genome.fitness = fitness
    best = max(range(len(nets)), key=lambda member: results[member][1])
    yield from [False] * (len(nets) - 1)
    yield poles.passes(lambda s, most: episode(nets[best], s, False, most)[0], *results[best])


TASKS = {
    "xor": (2, False, xor),
    "poles": (6, False, with_velocities),
    "hidden": (3, True, without_velocities),
}


class _EndedError(Exception):
    pass


def solve(task, seed, cap, tuned):
    """Evaluations, CPU seconds, and whether it was solved. It is charged for no net after the solution."""
    (n_inputs, recurrent, score), evaluations = TASKS[task], 0

    def evaluate(genomes, config):
        nonlocal evaluations
        for solved in score([genome for _, genome in genomes], config):
            evaluations += 1
            if solved or evaluations >= cap:
                raise _EndedError(solved)

    config, begin = config_for(n_inputs, recurrent, TUNED[task] if tuned else {}), time.process_time()
    try:
        neat.Population(config, seed=seed).run(evaluate, cap)
    except _EndedError as ended:
        return evaluations, time.process_time() - begin, ended.args[0]

"""Whole NEAT generations against neat-python's: 1,000 genomes, about 10 species, wdbc's 569 rows, one thread.

python benchmarks/generations.py [--start 50]

neuroevo evolves for `--start` generations, and both arms go on from that population: neuroevo by
`Search.step` with tuner=mutation, neat-python by `Population.run`. Every genome is scored on every row, by
the cross-entropy plus a price for each edge. neuroevo also scores its leaders on validation rows.
"""

import argparse
import configparser
import itertools
import math
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import neat
import numpy as np
import torch
from sklearn.datasets import load_breast_cancer
from timing import add_timing_arguments, stopwatch

from neuroevo.data.inputs import profile_inputs
from neuroevo.data.rows import Rows
from neuroevo.evolve.fitness import Fitness, objectives_for
from neuroevo.evolve.loop import GraphSearch
from neuroevo.evolve.neat.designer import NeatDesigner
from neuroevo.evolve.neat.genomes import Genomes, number_of
from neuroevo.evolve.objectives import ObjectiveSettings
from neuroevo.evolve.search import Problem, SearchSettings, SelectionSettings
from neuroevo.evolve.tuners.mutation import MutationTuner
from neuroevo.nets.activations import NAMES

POPULATION, SPECIES = 1_000, 10
TIMED, PEER_TIMED = 20, 2  # generations
# neat-python's own tanh and sigmoid are steeper than neuroevo's, and no quicker than these.
PEER_ACTIVATIONS = {"tanh": lambda z: math.tanh(z), "sigmoid": lambda z: 0.5 + 0.5 * math.tanh(0.5 * z)}


class Arm(NamedTuple):
    """Means over the timed generations."""

    seconds: float
    edges: float  # of a genome, those that it runs
    hidden: float
    species: float


def evolution_for(seed: int, generations: int) -> GraphSearch:
    x, y = load_breast_cancer(return_X_y=True)
    rows = Rows(torch.tensor(x, dtype=torch.float32), torch.tensor(y), np.arange(len(y)))
    settings = SearchSettings(
        population=POPULATION, generations=generations, instance_selection=SelectionSettings(enabled=False)
    )
    problem = Problem(
        train=rows,
        validation=rows,
        profile=profile_inputs(rows.x),
        fitness=Fitness(*objectives_for(("0", "1"), ObjectiveSettings()), settings.edge_cost / len(y)),
        tuner=MutationTuner(),
        settings=settings,
        seed=seed,
    )
    return NeatDesigner(species=SPECIES).searches(problem)[0]


def peer_config(own: Any) -> neat.Config:
    """neuroevo's rates, where neat-python has the same setting."""
    settings, tuner, pruning = own.settings, MutationTuner(), own.phases.pruning
    numbers = {"init_mean": 0, "init_stdev": 1, "init_type": "gaussian", "min_value": -30, "max_value": 30}
    numbers |= {"mutate_rate": tuner.probability, "mutate_power": tuner.power / 2}
    numbers |= {"replace_rate": tuner.replace_share}
    fixed = numbers | {"init_mean": 1, "init_stdev": 0, "mutate_rate": 0, "replace_rate": 0}
    attributes = {
        "weight": numbers,
        "bias": numbers,
        "response": fixed,
        "activation": {"default": "relu", "options": " ".join(settings.activations)}
        | {"mutate_rate": settings.change_activation},
        "aggregation": {"default": "sum", "options": "sum", "mutate_rate": 0},
        "enabled": {"default": True, "mutate_rate": settings.toggle / own.genomes.n_edges.mean()}
        | {"rate_to_true_add": 0, "rate_to_false_add": 0},
    }
    genome = {
        "num_inputs": own.space.n_inputs,
        "num_outputs": own.space.n_outputs,
        "num_hidden": settings.initial_hidden,
        "initial_connection": "full_nodirect",
        "feed_forward": True,
        "compatibility_disjoint_coefficient": settings.disjoint_weight,
        "compatibility_weight_coefficient": settings.difference_weight,
        "conn_add_prob": settings.add_edge * (not pruning),
        "node_add_prob": settings.add_node * (not pruning),
        "conn_delete_prob": settings.delete_edge * pruning,
        "node_delete_prob": settings.delete_node * pruning,
        "single_structural_mutation": False,
        "structural_mutation_surer": "default",
    }
    genome |= {f"{name}_{key}": value for name, items in attributes.items() for key, value in items.items()}
    sections: dict[str, dict[str, Any]] = {
        "NEAT": {"pop_size": POPULATION, "fitness_criterion": "max", "fitness_threshold": 0}
        | {"reset_on_extinction": False, "no_fitness_termination": True},
        "DefaultGenome": genome,
        "DefaultSpeciesSet": {"compatibility_threshold": 10},
        "DefaultStagnation": {"species_fitness_func": "max", "max_stagnation": settings.stagnation}
        | {"species_elitism": 1},
        "DefaultReproduction": {"elitism": 1, "survival_threshold": settings.survival, "min_species_size": 1},
    }
    parser = configparser.ConfigParser()
    parser.read_dict(sections)
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder) / "neat.ini").open("w") as file:
            parser.write(file)
        parts = neat.DefaultGenome, neat.DefaultReproduction, neat.DefaultSpeciesSet, neat.DefaultStagnation
        config = neat.Config(*parts, str(path))
    for name, function in PEER_ACTIVATIONS.items():
        config.genome_config.add_activation(name, function)
    return config


def peer_genome(key: int, one: Genomes) -> neat.DefaultGenome:
    """neat-python numbers inputs downwards from -1, and the other nodes upwards from 0."""

    def node(number: int) -> int:
        return number - one.n_inputs if number >= one.n_inputs else -1 - number

    genome = neat.DefaultGenome(key)
    for number, bias, code in zip(*(column.tolist() for column in one.nodes), strict=True):
        gene = genome.nodes[node(number)] = neat.genes.DefaultNodeGene(node(number))
        gene.bias, gene.activation = bias, NAMES[code]
        gene.response, gene.time_constant, gene.aggregation = 1.0, 1.0, "sum"
    for number, source, target, weight, enabled in zip(*(c.tolist() for c in one.edges), strict=True):
        ends = node(source), node(target)
        link = genome.connections[ends] = neat.genes.DefaultConnectionGene(ends, number)
        link.weight, link.enabled = weight, enabled
    return genome


def peer_population(own: Any, seed: int) -> neat.Population:
    """neuroevo's genomes, in about `SPECIES` species of neat-python's own making."""
    config, genomes = peer_config(own), own.genomes
    members = {key + 1: peer_genome(key + 1, genomes.take(np.array([key]))) for key in range(genomes.size)}
    low, high = 0.0, 4.0
    for _ in range(12):
        config.species_set_config.compatibility_threshold = threshold = (low + high) / 2
        species = neat.DefaultSpeciesSet(config.species_set_config, neat.reporting.ReporterSet())
        species.speciate(config, members, 0)
        if SPECIES - 2 <= len(species.species) <= SPECIES:
            break
        low, high = (threshold, high) if len(species.species) > SPECIES else (low, threshold)
    # Its species live on at any threshold. A wider one stops new ones, each of which would cost it time.
    config.species_set_config.compatibility_threshold *= 2
    population = neat.Population(config, (members, species, 0), seed)
    population.reproduction.innovation_tracker.global_counter = int(number_of(genomes.edges.key).max())
    config.genome_config.node_indexer = itertools.count(len(own.registry.layer))
    return population


def peer_arm(evolution: GraphSearch, seed: int, cpu_time: bool) -> Arm:
    evaluator, population = evolution.evaluator, peer_population(evolution.population, seed)
    batch = evaluator.sampler.plain(evaluator.sampler.rows)
    rows, labels = batch.x.tolist(), batch.y.numpy()
    fitness, sizes = [], []

    def score(genomes: list[tuple[int, Any]], config: neat.Config) -> None:
        for _, genome in genomes:
            net = neat.nn.FeedForwardNetwork.create(genome, config)
            first, second = np.array([net.activate(row) for row in rows]).T
            loss = (np.logaddexp(first, second) - np.where(labels, second, first)).mean()
            edges = sum(len(step[-1]) for step in net.node_evals)
            genome.fitness = -(loss + evaluator.fitness.mac_price * edges)
            fitness.append(-genome.fitness)
            sizes.append((edges, len(genome.nodes) - 2, len(population.species.species)))

    seconds = stopwatch(lambda: population.run(score, PEER_TIMED), cpu_time) / PEER_TIMED
    # A median, as neat-python leaves out the rare node that has lost all its sources.
    gap = np.median(np.abs(fitness[:POPULATION] - evaluator.priced_losses(evolution.population.ask(), batch)))
    assert gap < 1e-5, f"The arms' fitness of the same genomes differs by {gap}."
    return Arm(seconds, *np.mean(sizes, axis=0))


def own_arm(evolution: GraphSearch, cpu_time: bool) -> Arm:
    history: list[dict[str, Any]] = []
    seconds = stopwatch(lambda: history.extend(evolution.step() for _ in range(TIMED)), cpu_time) / TIMED
    means = (np.mean([row[name] for row in history]) for name in ("mean_macs", "mean_hidden", "species"))
    return Arm(seconds, *map(float, means))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--start", type=int, default=50, help="the generation at which timing begins")
    arguments = add_timing_arguments(parser).parse_args()
    torch.set_num_threads(1)
    print(f"{'seed':6}{'arm':13}{'ms a generation':>16}{'edges':>8}{'hidden':>8}{'species':>9}")
    ratios = []
    for seed in arguments.seeds:
        evolution = evolution_for(seed, arguments.start + TIMED)
        for _ in range(arguments.start):
            evolution.step()
        peer = peer_arm(evolution, seed, arguments.cpu_time)
        own = own_arm(evolution, arguments.cpu_time)
        for name, arm in (("neuroevo", own), ("neat-python", peer)):
            sizes = f"{arm.edges:8.1f}{arm.hidden:8.2f}{arm.species:9.1f}"
            print(f"{seed:<6}{name:13}{1e3 * arm.seconds:16.1f}{sizes}", flush=True)
        ratios.append([peer.seconds / own.seconds, peer.seconds / peer.edges / (own.seconds / own.edges)])
    ratio, per_edge = np.median(ratios, axis=0)
    print(f"{ratio:.0f}x neat-python; {per_edge:.0f}x per edge (medians of {len(ratios)} seeds; target 100x)")


if __name__ == "__main__":
    main()

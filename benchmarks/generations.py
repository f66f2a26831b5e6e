"""Whole NEAT generations against neat-python's: 1,000 genomes, about 10 species, wdbc's 569 rows, one thread.

python benchmarks/generations.py [--start 50]

neuroevo evolves for `--start` generations, and both arms go on from that population: neuroevo by
`Search.step` with tuner=mutation, neat-python by `Population.run`. Every genome is scored on every row, by
the cross-entropy plus a penalty for each edge. neuroevo also scores its leaders on validation rows.
"""

import itertools
import math
from typing import Any

import neat
import numpy as np
import pandas as pd
import torch
from common import Seeds, main, show, stopwatch
from neat_python import choice, config_for, gene, structure
from sklearn.datasets import load_breast_cancer

from neuroevo.data.inputs import profile_inputs
from neuroevo.data.rows import Rows
from neuroevo.evolve.fitness import Fitness, objectives_for
from neuroevo.evolve.loop import GraphSearch
from neuroevo.evolve.neat.designer import NeatDesigner
from neuroevo.evolve.neat.genomes import Genomes, number_of
from neuroevo.evolve.objectives import ObjectiveSettings
from neuroevo.evolve.search import Problem, SearchSettings, SelectionSettings
from neuroevo.evolve.tuners.mutation import MutationTuner
from neuroevo.nets.operations import NAMES

POPULATION = 1_000
SPECIES = 10
TIMED = 20  # generations
PEER_TIMED = 2
# neat-python's own tanh and sigmoid are steeper than neuroevo's, and no quicker than these.
PEER_ACTIVATIONS = {"tanh": lambda z: math.tanh(z), "sigmoid": lambda z: 0.5 + 0.5 * math.tanh(0.5 * z)}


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


def peer_config(ours: Any) -> neat.Config:
    """Give neat-python the rates of neuroevo's population, wherever it has the same setting."""
    settings, tuner = ours.settings, MutationTuner()
    mutation = tuner.power / 2, tuner.probability, tuner.replace_share
    growing = structure(settings.add_edge, 0, settings.add_node, 0)
    pruning = structure(0, settings.delete_edge, 0, settings.delete_node)
    config = config_for(
        ours.space.n_inputs,
        ours.space.n_outputs,
        feed_forward=True,
        **gene("weight", 0, 1, *mutation),
        **gene("bias", 0, 1, *mutation),
        **gene("response", 1, 0, tuner.power / 2, 0, 0),
        **choice("activation", "relu", *settings.activations, rate=settings.change_activation),
        **(pruning if ours.phases.pruning else growing),
        enabled_mutate_rate=settings.toggle / ours.genomes.n_edges.mean(),
        num_hidden=settings.initial_hidden,
        initial_connection="full_nodirect",
        compatibility_disjoint_coefficient=settings.disjoint_weight,
        compatibility_weight_coefficient=settings.difference_weight,
        pop_size=POPULATION,
        reset_on_extinction=False,
        max_stagnation=settings.stagnation,
        survival_threshold=settings.survival,
        species_elitism=1,
        elitism=1,
        min_species_size=1,
    )
    for name, function in PEER_ACTIVATIONS.items():
        config.genome_config.add_activation(name, function)
    return config


def peer_genome(key: int, ours: Genomes) -> neat.DefaultGenome:
    """Convert one genome. neat-python numbers inputs down from -1, and the other nodes up from 0."""

    def node(number: int) -> int:
        return number - ours.n_inputs if number >= ours.n_inputs else -1 - number

    genome = neat.DefaultGenome(key)
    for number, bias, code in zip(*(column.tolist() for column in ours.nodes), strict=True):
        unit = genome.nodes[node(number)] = neat.genes.DefaultNodeGene(node(number))
        unit.bias, unit.activation = bias, NAMES[code]
        unit.response, unit.time_constant, unit.aggregation = 1.0, 1.0, "sum"
    for number, source, target, weight, enabled in zip(*(c.tolist() for c in ours.edges), strict=True):
        ends = node(source), node(target)
        link = genome.connections[ends] = neat.genes.DefaultConnectionGene(ends, number)
        link.weight, link.enabled = weight, enabled
    return genome


def peer_population(ours: Any, seed: int) -> neat.Population:
    """Convert neuroevo's population, and find the threshold at which neat-python makes about ten species."""
    config, genomes = peer_config(ours), ours.genomes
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
    config.genome_config.node_indexer = itertools.count(len(ours.registry.layer))
    return population


def peer_arm(evolution: GraphSearch, seed: int, cpu_time: bool) -> list[float]:
    evaluator = evolution.evaluator
    population = peer_population(evolution.population, seed)
    batch = evaluator.sampler.plain(evaluator.sampler.rows)
    rows, labels = batch.x.tolist(), batch.y.numpy()
    fitness, sizes = [], []

    def score(genomes: list[tuple[int, Any]], config: neat.Config) -> None:
        for _, genome in genomes:
            net = neat.nn.FeedForwardNetwork.create(genome, config)
            first, second = np.array([net.activate(row) for row in rows]).T
            loss = (np.logaddexp(first, second) - np.where(labels, second, first)).mean()
            edges = sum(len(step[-1]) for step in net.node_evals)
            genome.fitness = -(loss + evaluator.fitness.mac_penalty * edges)
            fitness.append(-genome.fitness)
            sizes.append((edges, len(genome.nodes) - 2, len(population.species.species)))

    seconds = stopwatch(lambda: population.run(score, PEER_TIMED), cpu_time) / PEER_TIMED
    # A median, as neat-python leaves out the rare node that has lost all its sources.
    gap = np.median(
        np.abs(fitness[:POPULATION] - evaluator.penalized_losses(evolution.population.ask(), batch))
    )
    assert gap < 1e-5, f"The arms' fitness of the same genomes differs by {gap}."
    return [1e3 * seconds, *np.mean(sizes, axis=0)]


def our_arm(evolution: GraphSearch, cpu_time: bool) -> list[float]:
    history: list[dict[str, Any]] = []
    seconds = stopwatch(lambda: history.append(evolution.step()), cpu_time, calls=TIMED)
    return [1e3 * seconds, *pd.DataFrame(history)[["mean_macs", "mean_hidden", "species"]].mean()]


def generations(*, start: int = 50, seeds: Seeds = range(3), cpu_time: bool = False) -> None:
    ratios = []
    for seed in seeds:
        evolution = evolution_for(seed, start + TIMED)
        for _ in range(start):
            evolution.step()
        arms = {"neat-python": peer_arm(evolution, seed, cpu_time), "neuroevo": our_arm(evolution, cpu_time)}
        table = pd.DataFrame(arms, index=["ms a generation", "live edges", "hidden nodes", "species"])
        show(f"Seed {seed}, means over the timed generations", table)
        time_ratio, edge_ratio, *_ = table["neat-python"] / table["neuroevo"]
        ratios.append([time_ratio, time_ratio / edge_ratio])
    print("Medians over the seeds: {:.0f}x neat-python; {:.0f}x per edge".format(*np.median(ratios, axis=0)))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(generations)

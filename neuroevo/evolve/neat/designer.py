"""The NEAT designer, and its classic population with species and crossover.

The nets grow until their mean complexity is well above its last low point, and are then pruned until it stops
falling. With `tuner=mutation`, one gene changes at a time. With a tuner that fits the weights, mutations come
in batches that grow with the genome, and a new node reads a patch of correlated inputs. With the hybrid
tuner, new edges go where gradients are steep, and deletions take small weights.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from neuroevo.evolve.loop import GraphDesigner
from neuroevo.evolve.neat import variation
from neuroevo.evolve.neat.founding import STEP
from neuroevo.evolve.neat.genomes import Genomes
from neuroevo.evolve.neat.growth import Growth, Registry
from neuroevo.evolve.neat.settings import NeatSettings
from neuroevo.evolve.neat.species import Species
from neuroevo.evolve.neat.strategies import StrategyPopulation
from neuroevo.evolve.population import Population, SearchSpace
from neuroevo.evolve.tuners.base import EdgeGradients
from neuroevo.nets.activation_codes import code_of
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.topology import starts_of
from neuroevo.optim.losses import as_losses
from neuroevo.optim.state import Stateful

ELITE_FROM = 5  # a species with this many offspring keeps its best genome unchanged
FULL = 0.95  # genomes count as full at this share of max_edges


@dataclass
class Phases:
    """Alternates between growing and pruning the genomes.

    They grow until their complexity is well above its last floor, and are then pruned until it stops falling.
    """

    margin: float
    patience: int
    floor: float  # the lowest mean complexity in the last phase of pruning
    pruning: bool = False
    idle: int = 0

    def update(self, complexity: float, smaller_won: bool | None = None, full: bool = False) -> None:
        """Take the mean complexity of a generation, and switch the phase if it is time.

        Args:
            complexity: The mean number of edges and hidden nodes.
            smaller_won: Whether the better half of the population was the smaller one. Batches of mutations
                change a small population faster than selection can resist. So if this is given, a phase also
                ends once selection has favoured the other direction for long.
            full: Whether the genomes have reached their size limit, which ends growth.
        """
        if self.pruning:
            self.idle = 0 if complexity < self.floor and smaller_won is not False else self.idle + 1
            self.floor = min(self.floor, complexity)
            if self.idle >= self.patience:
                self.pruning = False
                self.idle = 0
        else:
            self.idle = self.idle + 1 if smaller_won else 0
            if full or complexity > self.floor * (1 + self.margin) or self.idle >= 2 * self.patience:
                self.pruning = True
                self.floor = complexity
                self.idle = 0


@dataclass(kw_only=True)
class NeatDesigner(NeatSettings, GraphDesigner):
    """Evolves topologies from small nets by adding and deleting nodes and edges."""

    name = "neat"
    evolves_weights = True
    untuned_population = 32

    def population(self, space: SearchSpace, rng: np.random.Generator) -> Population:
        return (NeatPopulation if space.tuned else StrategyPopulation)(self, space, rng)

    def restructured(self, graph: Graph, space: SearchSpace, rng: np.random.Generator) -> Graph:
        settings = self.resolved(space)
        code = code_of(settings.activations[rng.integers(len(settings.activations))])
        growth = Growth(space, Registry(space.n_inputs, space.n_outputs, 0, settings.max_depth), code, rng)
        genome = growth.adopted(graph)
        one = np.ones(1, np.int64)
        chances = np.array([settings.add_node, settings.add_edge, settings.delete_edge, settings.delete_edge])
        change = rng.choice(len(chances), p=chances / chances.sum()) if chances.any() else None
        if change == 0 and graph.n_hidden < settings.max_hidden:
            genome = growth.wire_node(genome, code, STEP, 1.0)
        elif change == 1:
            genome = growth.add_edges(genome, one, None)
        elif change in (2, 3):
            genome = variation.drop_dead_ends(variation.delete_edges(genome, one, change == 2, rng))
        return genome.graphs()[0] if genome.n_edges[0] <= settings.max_edges else graph


class NeatPopulation(Stateful, Population):
    """The population of NEAT with a tuner. The best genome of a generation is always member 0 of the next."""

    settled: np.ndarray

    saved = ("genomes", "settled", "_kept", "registry", "species", "phases", "rng")
    rebuilt: ClassVar = {"genomes": Genomes, "_kept": Genomes, "phases": Phases}

    def __init__(self, settings: NeatSettings, space: SearchSpace, rng: np.random.Generator) -> None:
        self.settings = resolved = settings.resolved(space)
        self.space = space
        self.rng = rng
        self.registry = Registry(space.n_inputs, space.n_outputs, resolved.initial_hidden, resolved.max_depth)
        self.growth = Growth(space, self.registry, code_of(resolved.activations[0]), rng)
        self.genomes = self._within_limit(self.growth.first_genomes(resolved.initial_hidden))
        self.species = Species(resolved)
        self.phases = Phases(resolved.phase_margin, resolved.prune_patience, _complexity(self.genomes))
        self.settled = np.ones(space.population, dtype=bool)
        self._kept: Genomes | None = None

    def start_from(self, graph: Graph) -> None:
        self.genomes = self.growth.adopted(graph).take(np.zeros(self.space.population, dtype=np.int64))
        self.phases.floor = _complexity(self.genomes)
        self.settled = np.arange(self.space.population) == 0

    def ask(self) -> GraphBatch:
        return self.genomes.graphs()

    def tell(self, graphs: GraphBatch, losses: np.ndarray, gradients: EdgeGradients | None = None) -> None:
        losses = np.nan_to_num(as_losses(losses, self.genomes.size), nan=np.inf, posinf=np.inf)
        order = np.argsort(losses, kind="stable")
        ranked = self.genomes.with_numbers(graphs).take(order)
        losses = losses[order]
        if self.settings.phased:
            better, worse = (half.mean() for half in np.array_split(ranked.n_edges, 2))
            smaller_won = bool(better < worse) if self.settings.batch_share else None
            full = bool(ranked.n_edges.mean() > FULL * self.settings.max_edges)
            self.phases.update(_complexity(ranked), smaller_won, full)
        first, second, elite = self._parents(self.species.update(ranked, losses))

        joint_hidden = ranked.n_hidden[first] + ranked.n_hidden[second]
        joint_edges = ranked.n_edges[first] + ranked.n_edges[second]
        fits = (joint_hidden <= self.settings.max_hidden) & (joint_edges <= self.settings.max_edges)
        tied = fits & (losses[first] == losses[second])
        children = variation.crossover(ranked.take(first), ranked.take(second), tied, self.rng)

        def inherited(child: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
            """Return the gradients of each child's fitter parent, or 0 at nodes that the parent lacks."""
            assert gradients is not None
            source = ranked.local(first[child], source)
            target = ranked.local(first[child], target)
            known = (source >= 0) & (target >= 0)
            slopes = np.zeros(len(child))
            slopes[known] = gradients(order[first[child[known]]], source[known], target[known])
            return slopes

        self.settled = elite.copy()
        self.genomes = self._mutate(children, ~elite, inherited if gradients else None)

    def _parents(self, species: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Choose the parents, given the species of each genome in order of fitness.

        Returns:
            For each offspring, the rank of its fitter parent, that of its other parent, and whether it is an
                elite that stays unchanged.
        """
        counts = self.species.offspring(species, self.space.population)
        members = np.argsort(species, kind="stable")
        sizes = np.bincount(species)
        species_of_child = np.repeat(np.arange(len(counts)), counts)
        is_first = np.arange(len(species_of_child)) == starts_of(counts)[species_of_child]
        elite = is_first & ((counts[species_of_child] >= ELITE_FROM) | (species_of_child == species[0]))

        breeders = np.maximum(np.ceil(self.settings.survival * sizes), 1).astype(np.int64)
        picks = self.rng.integers(breeders[species_of_child], size=(2, len(species_of_child))) * ~elite
        crossed = (self.rng.random(len(species_of_child)) < self.settings.crossover) & (
            not self.phases.pruning
        )
        picks[1] = np.where(crossed, picks[1], picks[0])
        first, second = np.sort(members[starts_of(sizes)[species_of_child] + picks], axis=0)
        order = np.lexsort((first, ~elite))
        return first[order], second[order], elite[order]

    def _mutate(self, genomes: Genomes, mutable: np.ndarray, gradients: EdgeGradients | None) -> Genomes:
        """Change the structure of the genomes that are marked in `mutable`."""
        settings = self.settings
        rng = self.rng
        fitted = self.space.fitted

        def counts(chance: float, genes: np.ndarray | int = 0) -> np.ndarray:
            """Draw how many genes of each genome change: with `chance`, about `batch_share` of `genes`.

            Those genomes are marked as settled, so that their weights are not mutated as well.
            """
            chosen = mutable & (rng.random(genomes.size) < chance)
            self.settled |= chosen
            batch = np.ceil(2 * rng.random(genomes.size) * settings.batch_share * genes)
            return chosen * np.maximum(batch, 1).astype(np.int64)

        if self.phases.pruning or not settings.phased:
            lost_edges = counts(settings.delete_edge, genomes.n_edges / 2)
            genomes = variation.delete_edges(genomes, lost_edges, fitted, rng)
            lost_nodes = counts(settings.delete_node, genomes.n_hidden / 4)
            genomes = variation.delete_nodes(genomes, lost_nodes, fitted, rng)
            genomes = variation.drop_dead_ends(genomes)
        if not self.phases.pruning:
            room = np.maximum(settings.max_edges - genomes.n_edges, 0)
            new_edges = np.minimum(counts(settings.add_edge, genomes.n_edges), room)
            genomes = self.growth.add_edges(genomes, new_edges, gradients)
            room = (settings.max_hidden - genomes.n_hidden) * (genomes.n_edges < settings.max_edges)
            new = np.minimum(counts(settings.add_node, genomes.n_hidden), room)
            splits = new * (rng.random(genomes.size) < 0.1) > 0 if fitted else new
            genomes = self.growth.split_edges(genomes, splits.astype(np.int64))
            genomes = self._within_limit(self.growth.sprout_nodes(genomes, new - splits))
        genomes = variation.toggle_edges(genomes, counts(settings.toggle), rng)
        codes = [code_of(name) for name in settings.activations]
        return variation.change_activations(genomes, counts(settings.change_activation), codes, rng)

    def _within_limit(self, genomes: Genomes) -> Genomes:
        """Delete the weakest edges of genomes that new nodes have pushed beyond `max_edges`."""
        if not (excess := np.maximum(genomes.n_edges - self.settings.max_edges, 0)).any():
            return genomes
        return variation.drop_dead_ends(variation.delete_edges(genomes, excess, True, self.rng))

    def refresh(self, keep_best: bool) -> None:
        self.species.forget_losses()
        if keep_best:
            self._kept = self.genomes.take(np.array([0]))
        elif self._kept:
            self.genomes = self.genomes.take(np.arange(self.genomes.size - 1)).followed_by(self._kept)
            self.settled[-1] = True

    def record(self) -> dict[str, Any]:
        return {
            "species": len(self.species.best),
            "phase": "prune" if self.phases.pruning else "grow",
            "mean_hidden": float(self.genomes.n_hidden.mean()),
        }


def _complexity(genomes: Genomes) -> float:
    return float((genomes.n_edges + genomes.n_hidden).mean())

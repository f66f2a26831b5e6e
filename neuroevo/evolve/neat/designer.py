"""NEAT as a designer."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from neuroevo.evolve.loop import GraphDesigner
from neuroevo.evolve.neat import variation
from neuroevo.evolve.neat.genomes import Genomes
from neuroevo.evolve.neat.growth import Growth, Registry
from neuroevo.evolve.neat.settings import NeatSettings
from neuroevo.evolve.neat.species import Species
from neuroevo.evolve.neat.strategies import StrategyPopulation
from neuroevo.evolve.population import Population, SearchSpace
from neuroevo.evolve.tuners.base import EdgeGradients
from neuroevo.nets.activations import code_of
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.graph import Graph
from neuroevo.nets.topology import starts_of
from neuroevo.optim.losses import as_losses

ELITE_FROM = 5  # a species with this many offspring passes its best genome on unchanged
FULL = 0.95  # of max_edges


@dataclass
class Phases:
    """Grow until complexity is well above its last floor, then prune until it stops falling."""

    margin: float
    patience: int
    floor: float  # the lowest mean complexity of the last pruning
    pruning: bool = False
    idle: int = 0

    def update(self, complexity: float, smaller_won: bool | None = None, full: bool = False) -> None:
        """Batches of mutations move a small population faster than selection can resist. So where
        `smaller_won` is given, a phase also ends once selection has long favoured the other direction.
        Growth ends too when the genomes are `full`.
        """
        if self.pruning:
            self.idle = 0 if complexity < self.floor and smaller_won is not False else self.idle + 1
            self.floor = min(self.floor, complexity)
            if self.idle >= self.patience:
                self.pruning, self.idle = False, 0
        else:
            self.idle = self.idle + 1 if smaller_won else 0
            if full or complexity > self.floor * (1 + self.margin) or self.idle >= 2 * self.patience:
                self.pruning, self.floor, self.idle = True, complexity, 0


@dataclass(kw_only=True)
class NeatDesigner(NeatSettings, GraphDesigner):
    name, evolves_weights, untuned_population = "neat", True, 32

    def population(self, space: SearchSpace, rng: np.random.Generator) -> Population:
        return (NeatPopulation if space.tuned else StrategyPopulation)(self, space, rng)


class NeatPopulation(Population):
    """The champion of the last generation is always member 0 of the next."""

    settled: np.ndarray

    def __init__(self, settings: NeatSettings, space: SearchSpace, rng: np.random.Generator) -> None:
        self.settings = resolved = settings.resolved(space)
        self.space, self.rng = space, rng
        self.registry = Registry(space.n_inputs, space.n_outputs, resolved.initial_hidden, resolved.max_depth)
        self.growth = Growth(space, self.registry, code_of(resolved.activations[0]), rng)
        self.genomes = self._within_limit(self.growth.first_genomes(resolved.initial_hidden))
        self.species = Species(resolved)
        self.phases = Phases(resolved.phase_margin, resolved.prune_patience, _complexity(self.genomes))
        self.settled = np.ones(space.population, dtype=bool)
        self._kept: Genomes | None = None

    def start_from(self, graph: Graph) -> None:
        self.genomes = self.growth.adopted(graph).take(np.zeros(self.space.population, dtype=np.int64))
        self.phases.floor, self.settled = _complexity(self.genomes), np.arange(self.space.population) == 0

    def ask(self) -> GraphBatch:
        return self.genomes.graphs()

    def tell(self, graphs: GraphBatch, losses: np.ndarray, gradients: EdgeGradients | None = None) -> None:
        losses = np.nan_to_num(as_losses(losses, self.genomes.size), nan=np.inf, posinf=np.inf)
        order = np.argsort(losses, kind="stable")
        ranked, losses = self.genomes.with_numbers(graphs).take(order), losses[order]
        if self.settings.phased:
            better, worse = (half.mean() for half in np.array_split(ranked.n_edges, 2))
            smaller_won = bool(better < worse) if self.settings.batch_share else None
            full = bool(ranked.n_edges.mean() > FULL * self.settings.max_edges)
            self.phases.update(_complexity(ranked), smaller_won, full)
        first, second, elite = self._parents(self.species.update(ranked, losses))

        size = (
            ranked.n_hidden[first] + ranked.n_hidden[second],
            ranked.n_edges[first] + ranked.n_edges[second],
        )
        fits = (size[0] <= self.settings.max_hidden) & (size[1] <= self.settings.max_edges)
        tied = fits & (losses[first] == losses[second])
        children = variation.crossover(ranked.take(first), ranked.take(second), tied, self.rng)

        def inherited(child: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
            """The fitter parent's gradients, and 0 at nodes that it lacks."""
            assert gradients is not None
            source, target = ranked.local(first[child], source), ranked.local(first[child], target)
            known, slopes = (source >= 0) & (target >= 0), np.zeros(len(child))
            slopes[known] = gradients(order[first[child[known]]], source[known], target[known])
            return slopes

        self.settled = elite.copy()
        self.genomes = self._mutate(children, ~elite, inherited if gradients else None)

    def _parents(self, species: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each offspring: the ranks of its fitter and its other parent, and whether it is an elite."""
        counts = self.species.offspring(species, self.space.population)
        members, sizes = np.argsort(species, kind="stable"), np.bincount(species)
        home = np.repeat(np.arange(len(counts)), counts)
        eldest = np.arange(len(home)) == starts_of(counts)[home]
        elite = eldest & ((counts[home] >= ELITE_FROM) | (home == species[0]))

        breeders = np.maximum(np.ceil(self.settings.survival * sizes), 1).astype(np.int64)
        picks = self.rng.integers(breeders[home], size=(2, len(home))) * ~elite
        crossed = (self.rng.random(len(home)) < self.settings.crossover) & (not self.phases.pruning)
        picks[1] = np.where(crossed, picks[1], picks[0])
        first, second = np.sort(members[starts_of(sizes)[home] + picks], axis=0)
        order = np.lexsort((first, ~elite))
        return first[order], second[order], elite[order]

    def _mutate(self, genomes: Genomes, open_: np.ndarray, gradients: EdgeGradients | None) -> Genomes:
        settings, rng, fitted = self.settings, self.rng, self.space.fitted

        def counts(chance: float, genes: np.ndarray | int = 0) -> np.ndarray:
            """A batch of random size, `batch_share` of `genes` on average. Its genomes become settled."""
            chosen = open_ & (rng.random(genomes.size) < chance)
            self.settled |= chosen
            batch = np.ceil(2 * rng.random(genomes.size) * settings.batch_share * genes)
            return chosen * np.maximum(batch, 1).astype(np.int64)

        if self.phases.pruning or not settings.phased:
            genomes = variation.delete_edges(
                genomes, counts(settings.delete_edge, genomes.n_edges / 2), fitted, rng
            )
            genomes = variation.delete_nodes(
                genomes, counts(settings.delete_node, genomes.n_hidden / 4), fitted, rng
            )
            genomes = variation.drop_dead_ends(genomes)
        if not self.phases.pruning:
            room = np.maximum(settings.max_edges - genomes.n_edges, 0)
            genomes = self.growth.add_edges(
                genomes, np.minimum(counts(settings.add_edge, genomes.n_edges), room), gradients
            )
            room = (settings.max_hidden - genomes.n_hidden) * (genomes.n_edges < settings.max_edges)
            new = np.minimum(counts(settings.add_node, genomes.n_hidden), room)
            splits = new * (rng.random(genomes.size) < 0.1) > 0 if fitted else new
            genomes = self.growth.split_edges(genomes, splits.astype(np.int64))
            genomes = self._within_limit(self.growth.sprout_nodes(genomes, new - splits))
        genomes = variation.toggle_edges(genomes, counts(settings.toggle), rng)
        codes = [code_of(name) for name in settings.activations]
        return variation.change_activations(genomes, counts(settings.change_activation), codes, rng)

    def _within_limit(self, genomes: Genomes) -> Genomes:
        """New nodes bring edges with them, so the weakest may have to make room."""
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

    def state_dict(self) -> dict[str, Any]:
        return {
            "genomes": self.genomes.state_dict(),
            "settled": self.settled.copy(),
            "kept": self._kept.state_dict() if self._kept else None,
            "registry": self.registry.state_dict(),
            "species": self.species.state_dict(),
            "phases": asdict(self.phases),
            "rng": self.rng.bit_generator.state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.genomes, self.settled = Genomes.from_state(state["genomes"]), state["settled"].copy()
        self._kept = Genomes.from_state(state["kept"]) if state["kept"] else None
        self.registry.load_state_dict(state["registry"])
        self.species.load_state_dict(state["species"])
        self.phases = Phases(**state["phases"])
        self.rng.bit_generator.state = state["rng"]


def _complexity(genomes: Genomes) -> float:
    return float((genomes.n_edges + genomes.n_hidden).mean())

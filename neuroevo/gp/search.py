"""An adaptive search over trees, with an ask-and-tell interface, and its settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from neuroevo.core.errors import InputError, check_choice, check_choices, check_range
from neuroevo.gp.operators import CROSSOVERS, INITIALISATIONS, MUTATIONS, Variation, pick
from neuroevo.gp.tree import Primitives, Tree, check_tree, depth, from_json, to_json
from neuroevo.optim.adaptation import Adaptations, AdaptiveMutation, AdaptiveSize, SelfConfiguration
from neuroevo.optim.losses import as_losses
from neuroevo.optim.selection import SELECTIONS, select_pairs
from neuroevo.optim.state import Stateful, state_of

# A duplicate would waste an evaluation, but a small primitive set may have nothing new to offer.
_TRIES_FOR_A_NEW_TREE = 5


@dataclass(kw_only=True)
class GPOperators:
    """Each offspring draws one selection, one crossover and one mutation from the lists."""

    max_depth: int = 6  # the greatest depth of a tree
    initial_depth: int = 3  # the depth of the first trees; never more than max_depth
    initialisation: str = "half_and_half"  # how the first trees are made: half_and_half, full or grow
    # The selections that offspring draw from.
    selections: list[str] = field(default_factory=lambda: list(SELECTIONS))
    # The crossovers that they draw from.
    crossovers: list[str] = field(default_factory=lambda: list(CROSSOVERS))
    mutations: list[str] = field(default_factory=lambda: list(MUTATIONS))  # the mutations that they draw from
    elite_share: float = 0.2  # the share of the parents that compete with the offspring; at least one does
    node_penalty: float = 0.0  # added to the loss for each node
    distinct_losses: bool = False  # keep one tree per loss; for smooth losses, where ties are duplicates
    adaptations: Adaptations = field(default_factory=Adaptations)

    def __post_init__(self) -> None:
        check_range("max_depth", self.max_depth, 1)
        check_range("initial_depth", self.initial_depth, 1)
        check_choice("initialisation", self.initialisation, INITIALISATIONS)
        check_range("elite_share", self.elite_share, 0, 1)
        check_range("node_penalty", self.node_penalty, 0)
        for name, known in (("selections", SELECTIONS), ("crossovers", CROSSOVERS), ("mutations", MUTATIONS)):
            check_choices(name, getattr(self, name), known)

    def sized(self, population_size: int) -> "GPConfig":
        """Return these settings as a `GPConfig` with this population size."""
        return replace(GPConfig(**vars(self)), population_size=population_size)


@dataclass(kw_only=True)
class GPConfig(GPOperators):
    """All settings of a `TreeSearch`: the operators, and the size of the population."""

    population_size: int = 100  # trees in each generation

    def __post_init__(self) -> None:
        check_range("population_size", self.population_size, 2)
        super().__post_init__()


class _Asked(NamedTuple):
    """Trees that wait for their losses, and how they were made. The first generation has no parents."""

    trees: list[Tree]
    choices: dict[str, np.ndarray]
    parents: np.ndarray | None
    generator_before: dict[str, Any]


class TreeSearch(Stateful):
    """Genetic programming over any primitives. Lower losses are better, and NaN ranks last.

    Args:
        generations: about how many the caller will run; it sets the pace of the adaptations.
        seeds: trees for the first generation. All are asked for, even more than `population_size`.

    Attributes:
        population: the kept trees, best first by loss plus node penalty.
        losses: [len(population)] their losses as told, without that penalty.
    """

    saved = ("generation", "losses", "_generator", "_mutation", "_size")

    def __init__(
        self,
        primitives: Primitives,
        config: GPConfig,
        generator: np.random.Generator,
        *,
        generations: int,
        seeds: Sequence[Tree] = (),
    ) -> None:
        for seed in seeds:
            check_tree(seed)
            if depth(seed) > config.max_depth:
                raise InputError(f"A seed has depth {depth(seed)}: raise max_depth from {config.max_depth}.")
        self.config = config
        self.population: list[Tree] = []
        self.losses = np.empty(0)
        self.generation = 0
        self._variation = Variation(primitives, config.max_depth, generator)
        self._generator = generator
        self._seeds = list(seeds)
        self._groups = {
            "selection": SelfConfiguration(config.selections, generations),
            "crossover": SelfConfiguration(config.crossovers, generations),
            "mutation": SelfConfiguration(config.mutations, generations),
        }
        self._mutation = AdaptiveMutation(generations)
        self._size = AdaptiveSize(config.population_size)
        self._asked: _Asked | None = None

    @property
    def best(self) -> Tree:
        """The tree with the lowest loss plus node penalty."""
        self._require_population()
        return self.population[0]

    @property
    def best_loss(self) -> float:
        """The loss of `best`, without the node penalty."""
        self._require_population()
        return float(self.losses[0])

    def ask(self) -> list[Tree]:
        """Return the next generation's new trees. Asking again before `tell` gives the same ones."""
        if self._asked is None:
            self._asked = self._breed() if self.population else self._initialise()
        return list(self._asked.trees)

    def tell(self, losses: ArrayLike, trees: Sequence[Tree] | None = None) -> None:
        """Take the losses of the trees last asked for, and optionally those trees with tuned leaves."""
        asked = self._asked
        if asked is None:
            raise RuntimeError("Call ask() before tell().")
        offspring = asked.trees if trees is None else list(trees)
        if len(offspring) != len(asked.trees):
            raise InputError(f"Expected the {len(asked.trees)} trees back, but got {len(offspring)}.")
        values = as_losses(losses, len(offspring))
        if asked.parents is not None:
            # The population is sorted, so the better parent is the earlier one.
            parent_scores = self._scores(self.population, self.losses)[asked.parents.min(axis=1)]
            self._adapt(asked.choices, self._scores(offspring, values), parent_scores)
        elites = max(1, round(self.config.elite_share * len(self.population)))
        self._keep(offspring + self.population[:elites], np.concatenate([values, self.losses[:elites]]))
        self._asked = None
        self.generation += 1

    def rescore(self, losses: ArrayLike, extra: Sequence[Tree] = ()) -> None:
        """Take new losses for `population` followed by `extra`, when the rows behind the loss have changed.

        The `extra` trees, such as the best one on all rows, compete for a place.
        """
        if self._asked is not None:
            raise RuntimeError("Call rescore() after tell() and before the next ask().")
        trees = self.population + list(extra)
        self._keep(trees, as_losses(losses, len(trees)))

    def record(self) -> dict[str, float]:
        """Return a row for a run's history, which describes the state after the last `tell`."""
        record = {
            "generation": self.generation,
            "best_loss": self.best_loss,
            "population_size": self._size.size,
            "mean_nodes": sum(map(len, self.population)) / len(self.population),
            "mutation_level": self._mutation.level,
        }
        for name, group in self._groups.items():
            record |= group.record(name)
        return record

    def state_dict(self) -> dict[str, Any]:
        """Return the state to resume from. Between `ask` and `tell`, it is the state before `ask`."""
        state = super().state_dict()
        if self._asked:
            state["generator"] = self._asked.generator_before
        return state | {"population": list(map(to_json, self.population)), "groups": state_of(self._groups)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from the result of `state_dict`. Its arrays may have become lists, as in JSON."""
        super().load_state_dict(state | {"losses": np.array(state["losses"], dtype=np.float64)})
        self.population = [from_json(nodes) for nodes in state["population"]]
        for name, group in self._groups.items():
            group.load_state_dict({key: np.array(value) for key, value in state["groups"][name].items()})
        self._asked = None

    def _initialise(self) -> _Asked:
        config = self.config
        before = state_of(self._generator)
        max_depth = min(config.initial_depth, config.max_depth)
        trees, known = list(self._seeds), set(self._seeds)
        while len(trees) < config.population_size:
            for _ in range(_TRIES_FOR_A_NEW_TREE):
                tree = self._variation.initial_tree(config.initialisation, max_depth)
                if tree not in known:
                    break
            trees.append(tree)
            known.add(tree)
        return _Asked(trees, {}, None, before)

    def _breed(self) -> _Asked:
        config = self.config
        generator = self._generator
        before = state_of(self._generator)
        choices = {name: group.draw(self._size.size, generator) for name, group in self._groups.items()}
        scores = self._scores(self.population, self.losses)
        parents = select_pairs(config.selections, choices["selection"], scores, generator)
        trees = []
        known = set(self.population)
        for (first, second), crossover, mutation in zip(
            parents.tolist(), choices["crossover"].tolist(), choices["mutation"].tolist(), strict=True
        ):
            cross, mutate = CROSSOVERS[config.crossovers[crossover]], MUTATIONS[config.mutations[mutation]]
            child = cross(self._variation, self.population[first], self.population[second])
            places = (generator.random(len(child)) < self._mutation.rate(len(child))).nonzero()[0].tolist()
            for _ in range(_TRIES_FOR_A_NEW_TREE):
                if places:
                    child = mutate(self._variation, child, places)
                if child not in known:
                    break
                places = [pick(range(len(child)), generator)]
            trees.append(child)
            known.add(child)
        return _Asked(trees, choices, parents, before)

    def _adapt(self, choices: dict[str, np.ndarray], scores: np.ndarray, parent_scores: np.ndarray) -> None:
        adaptations = self.config.adaptations
        if adaptations.self_configuration:
            for name, group in self._groups.items():
                group.update(choices[name], scores)
        if adaptations.adaptive_mutation:
            self._mutation.update(scores, parent_scores)
        if adaptations.adaptive_size:
            self._size.update(scores, parent_scores)

    def _keep(self, trees: list[Tree], losses: np.ndarray) -> None:
        """Make the best of these trees the population, in order."""
        # On a tie the smaller tree wins, and then the offspring, so that the search can drift.
        sizes = np.array([len(tree) for tree in trees])
        order = np.lexsort((sizes, self._scores(trees, losses)))
        if self.config.distinct_losses:
            # Single precision, because two ways to write one formula round differently.
            with np.errstate(over="ignore"):
                _, firsts = np.unique(losses[order].astype(np.float32), return_index=True)
            order = order[np.sort(firsts)]
        order = order[: self._size.size]
        self.population = [trees[index] for index in order]
        self.losses = losses[order]

    def _scores(self, trees: Sequence[Tree], losses: np.ndarray) -> np.ndarray:
        return losses + self.config.node_penalty * np.array([len(tree) for tree in trees])

    def _require_population(self) -> None:
        if not self.population:
            raise RuntimeError("There is no best tree before the first tell().")

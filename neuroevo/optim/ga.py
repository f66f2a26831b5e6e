"""The adaptive genetic algorithm."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np

from neuroevo.core.errors import InputError, check_choices, check_range
from neuroevo.optim.adaptation import Adaptations, AdaptiveMutation, AdaptiveSize, SelfConfiguration
from neuroevo.optim.coding import MIXING_CROSSOVERS, NUMERIC_CROSSOVERS, Coding
from neuroevo.optim.losses import is_better
from neuroevo.optim.optimizer import Asked, Optimizer
from neuroevo.optim.selection import SELECTIONS, select_pairs

# The best operators change as a search narrows. So their probabilities can change completely within this many
# generations, however long the run is, and only a small reserve is kept for the other operators.
_OPERATOR_HORIZON = 20
_OPERATOR_RESERVE = 0.1


@dataclass(kw_only=True)
class GAOperators:
    """The settings of the GA other than its population size."""

    # The selection operators that offspring may use. A single name fixes the operator. None: all of them.
    selection: list[str] | None = None
    # The crossover operators that offspring may use. None: all that the coding has.
    crossover: list[str] | None = None
    # The mutation operators that offspring may use. None: all that the coding has.
    mutation: list[str] | None = None
    # The share of the population, best first, that competes with its offspring for survival.
    elitism: float = 1.0
    # The share of each generation's evaluations spent on single changes to the best individual.
    local_descent: float = 0.04
    adaptations: Adaptations = field(default_factory=Adaptations)

    def __post_init__(self) -> None:
        check_range("elitism", self.elitism, 0, 1)
        check_range("local_descent", self.local_descent, 0, 0.5)
        _variants("selection", self.selection, SELECTIONS)
        _variants("crossover", self.crossover, MIXING_CROSSOVERS + NUMERIC_CROSSOVERS)

    def sized(self, population_size: int) -> "GAConfig":
        """Return these settings together with a population size."""
        return replace(GAConfig(**vars(self)), population_size=population_size)


@dataclass(kw_only=True)
class GAConfig(GAOperators):
    """All the settings of the GA."""

    population_size: int = 50  # individuals in each generation

    def __post_init__(self) -> None:
        if not isinstance(self.population_size, Integral):
            raise InputError(f"population_size must be a whole number, not {self.population_size!r}.")
        check_range("population_size", self.population_size, 2)
        super().__post_init__()


class GA(Optimizer):
    """A genetic algorithm that adapts its choice of operators while it runs.

    The number of candidates in an `ask` may change, but never exceeds `config.population_size`.

    Args:
        coding: How candidates are written as genomes, crossed and mutated.
        config: The operators and the population size.
        generations: The expected length of the run, which sets how fast the adaptations move.
        rng: The source of all random numbers.
    """

    saved = (*Optimizer.saved, "generation", "evaluations", "_genomes", "_losses", "_joined")

    def __init__(self, coding: Coding, config: GAConfig, generations: int, rng: np.random.Generator) -> None:
        self.generation = 0
        self.evaluations = 0
        self._coding = coding
        self._config = config
        offered = {"selection": SELECTIONS, "crossover": coding.crossovers, "mutation": coding.mutations}
        self._operators = {
            group: SelfConfiguration(
                _variants(group, getattr(config, group), names),
                min(generations, _OPERATOR_HORIZON),
                _OPERATOR_RESERVE,
            )
            for group, names in offered.items()
        }
        self._mutation = AdaptiveMutation(generations)
        self._size = AdaptiveSize(config.population_size)
        self._genomes = coding.sample(config.population_size, rng)
        # The population is sorted by these losses. They are None until it has been scored.
        self._losses: np.ndarray | None = None
        # One genome that joins all the improvements of the last local descent. It is tried next.
        self._joined: np.ndarray | None = None
        super().__init__(self._genomes[0], rng)

    def _decode(self, genomes: np.ndarray) -> np.ndarray:
        return self._coding.decode(genomes)

    def _sample(self) -> Asked:
        return {"genomes": self._genomes} if self._losses is None else self._breed(self._losses)

    def _update(self, asked: Asked, losses: np.ndarray) -> None:
        genomes = asked["genomes"]
        self.generation += 1
        self.evaluations += len(losses)
        if self._losses is not None:
            count = len(asked["parent_losses"])
            self._adapt(asked, losses[:count], self._losses[-1])
            self._descend(genomes[count:], losses[count:], self._losses)
            # The elite also fills the places that local descent took from the offspring.
            elite = max(math.ceil(self._config.elitism * len(self._losses)), len(losses) - count)
            # Offspring come first, so that they win ties and the search can drift across a plateau.
            genomes = np.concatenate([genomes[:count], self._genomes[:elite]])
            losses = np.concatenate([losses[:count], self._losses[:elite]])
        survivors = losses.argsort(kind="stable")[: self._size.size]
        self._genomes = genomes[survivors]
        self._losses = losses[survivors]
        if not is_better(self.best_loss, self._losses[0]):  # `best` follows that drift
            self._best = self._genomes[0].copy()

    def forget(self) -> None:
        """Discard all losses, because the objective has changed. The next `ask` returns the population."""
        self._losses = self._joined = self._asked = None
        self.best_loss = math.nan

    def record(self) -> dict[str, float]:
        """Return a row for the history of a run, with the probability of each operator."""
        row = {
            "generation": self.generation,
            "evaluations": self.evaluations,
            "best_loss": self.best_loss,
            "median_loss": math.nan if self._losses is None else float(self._losses[len(self._losses) // 2]),
            "population_size": self._size.size,
            "mutation_rate": self._mutation.rate(self._coding.length),
        }
        for group, operators in self._operators.items():
            row.update(operators.record(group))
        return row

    def state_dict(self) -> dict[str, Any]:
        rules = {name: rule.state_dict() for name, rule in self._rules().items()}
        return super().state_dict() | {"rules": rules}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for name, rule in self._rules().items():
            rule.load_state_dict(state["rules"][name])

    def _rules(self) -> dict[str, SelfConfiguration | AdaptiveMutation | AdaptiveSize]:
        return {**self._operators, "mutation_rate": self._mutation, "size": self._size}

    def _breed(self, losses: np.ndarray) -> Asked:
        """Create the offspring, followed by the neighbours of the leader that local descent tries."""
        coding = self._coding
        rng = self._rng
        population = self._genomes
        trials = math.ceil(self._config.local_descent * self._size.size)
        count = self._size.size - trials
        choices = {group: operators.draw(count, rng) for group, operators in self._operators.items()}

        # The population is sorted, so the lower index is the better parent.
        parents = select_pairs(self._operators["selection"].variants, choices["selection"], losses, rng)
        parents.sort(axis=1)
        children = np.empty((count, population.shape[1]), dtype=population.dtype)
        for method, rows in self._offspring_by_operator("crossover", choices):
            children[rows] = coding.cross(method, population, parents[rows], rng)
        rate = self._mutation.rate(coding.length)
        for method, rows in self._offspring_by_operator("mutation", choices):
            children[rows] = coding.mutate(method, children[rows], rate, rng)

        # A duplicate of a parent would waste an evaluation and crowd out the others.
        novelty = coding.distance(children, population[parents.T]).min(axis=0)
        duplicates = np.flatnonzero(novelty == 0)
        children[duplicates] = coding.change_one(children[duplicates], rng)

        neighbours = coding.change_one(np.repeat(population[:1], trials, axis=0), rng)
        if self._joined is not None:
            neighbours[0] = self._joined
        genomes = np.concatenate([children, neighbours])
        return {"genomes": genomes, "parent_losses": losses[parents[:, 0]], "novelty": novelty, **choices}

    def _offspring_by_operator(
        self, group: str, choices: dict[str, np.ndarray]
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each operator of a group, with the rows of the offspring that chose it."""
        for index, method in enumerate(self._operators[group].variants):
            if (rows := (choices[group] == index).nonzero()[0]).size:
                yield method, rows

    def _adapt(self, asked: Asked, losses: np.ndarray, worst_loss: float) -> None:
        adaptations = self._config.adaptations
        if adaptations.self_configuration:
            # Rewarding low loss alone favours operators that duplicate good parents, which ends diversity.
            # So a child that is good enough to survive earns its distance from the nearer parent.
            rewards = np.where(is_better(losses, worst_loss), asked["novelty"], 0.0)
            for group, operators in self._operators.items():
                operators.reward(asked[group], rewards)
        if adaptations.adaptive_mutation:
            self._mutation.update(losses, asked["parent_losses"])
        if adaptations.adaptive_size:
            self._size.update(losses, asked["parent_losses"])

    def _descend(self, neighbours: np.ndarray, losses: np.ndarray, population_losses: np.ndarray) -> None:
        """Replace the leader by its best neighbour if that is better, and join all the improvements.

        The other neighbours stay out of the population, which would soon hold only near-duplicates of the
        leader.
        """
        gains = np.flatnonzero(is_better(losses, population_losses[0]))
        gains = gains[np.argsort(-losses[gains], kind="stable")]
        leader = joined = self._genomes[0].copy()
        for gain in gains:
            joined = np.where(neighbours[gain] != leader, neighbours[gain], joined)
            self._genomes[0] = neighbours[gain]
            population_losses[0] = losses[gain]
        self._joined = joined if (joined != self._genomes[0]).any() else None


def _variants(group: str, chosen: Sequence[str] | None, offered: Sequence[str]) -> Sequence[str]:
    if chosen is None:
        return offered
    check_choices(group, chosen, offered)
    return chosen

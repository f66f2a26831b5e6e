"""The adaptive genetic algorithm."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from neuroevo.core.errors import InputError, check_choices, check_range
from neuroevo.optim.adaptation import Adaptations, AdaptiveMutation, AdaptiveSize, SelfConfiguration
from neuroevo.optim.coding import MIXING_CROSSOVERS, NUMERIC_CROSSOVERS, Coding
from neuroevo.optim.losses import as_losses, is_better
from neuroevo.optim.selection import SELECTIONS, select_pairs

# The best operators change as a search narrows, so their probabilities turn over within this many
# generations however long the run is, and little is held back for the losers.
_OPERATOR_HORIZON = 20
_OPERATOR_RESERVE = 0.1


@dataclass(kw_only=True)
class GAOperators:
    # The selections that offspring draw from. One name fixes the operator. None: all.
    selection: list[str] | None = None
    crossover: list[str] | None = None  # the crossovers that they draw from; None: all that the coding has
    mutation: list[str] | None = None  # the mutations that they draw from; None: all that the coding has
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
        return replace(GAConfig(**vars(self)), population_size=population_size)


@dataclass(kw_only=True)
class GAConfig(GAOperators):
    population_size: int = 50  # individuals in each generation

    def __post_init__(self) -> None:
        if not isinstance(self.population_size, Integral):
            raise InputError(f"population_size must be a whole number, not {self.population_size!r}.")
        check_range("population_size", self.population_size, 2)
        super().__post_init__()


class GA:
    """A search over `coding`, whose adaptations are paced for a run of about `generations`.

    `ask` never gives more than `config.population_size` candidates, local descent's included. `best` is the
    best candidate told so far, and `best_loss` its loss, NaN before the first `tell`.
    """

    def __init__(self, coding: Coding, config: GAConfig, generations: int, rng: np.random.Generator) -> None:
        self.generation = 0
        self.evaluations = 0
        self.best_loss = math.nan
        self._coding = coding
        self._config = config
        self._rng = rng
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
        # Sorted, as the genomes are with them; None while the population is still to be scored.
        self._losses: np.ndarray | None = None
        self._best = self._genomes[0].copy()
        # Local descent's gains of the last generation, joined into one genome that is still to be tried.
        self._joined: np.ndarray | None = None
        # Between ask and tell: the genomes, and for offspring their operators, novelty and parent's loss.
        self._asked: dict[str, np.ndarray] | None = None

    @property
    def best(self) -> np.ndarray:
        return self._coding.decode(self._best[None])[0]

    def ask(self) -> np.ndarray:
        """[P, D] candidates; P may change between generations. Asking again before `tell` gives the same."""
        if self._asked is None:
            self._asked = {"genomes": self._genomes} if self._losses is None else self._breed(self._losses)
        return self._coding.decode(self._asked["genomes"])

    def tell(self, losses: ArrayLike) -> None:
        """Take the [P] losses of the candidates last asked for."""
        if self._asked is None:
            raise RuntimeError("Call ask() before tell().")
        asked, genomes = self._asked, self._asked["genomes"]
        values = as_losses(losses, len(genomes))
        self._asked = None
        self.generation += 1
        self.evaluations += len(values)
        if self._losses is not None:
            count = len(asked["parent_losses"])
            self._adapt(asked, values[:count], self._losses[-1])
            self._descend(genomes[count:], values[count:], self._losses)
            # The places that local descent took from the offspring go to the elite too.
            elite = max(math.ceil(self._config.elitism * len(self._losses)), len(values) - count)
            # Offspring stand first, so that they win ties and the search can drift across a plateau.
            genomes = np.concatenate([genomes[:count], self._genomes[:elite]])
            values = np.concatenate([values[:count], self._losses[:elite]])
        survivors = values.argsort(kind="stable")[: self._size.size]
        self._genomes, self._losses = genomes[survivors], values[survivors]
        if not is_better(self.best_loss, self._losses[0]):
            self._best, self.best_loss = self._genomes[0].copy(), float(self._losses[0])

    def forget(self) -> None:
        """Drop every loss, because the objective has changed: the next `ask` gives the current population."""
        self._losses = self._joined = self._asked = None
        self.best_loss = math.nan

    def record(self) -> dict[str, float]:
        """One flat row for a run's history."""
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
        """Arrays and JSON values, the generator's state among them, from which a like-built GA continues."""
        state = {
            "generation": self.generation,
            "evaluations": self.evaluations,
            "genomes": self._genomes,
            "losses": self._losses,
            "best": self._best,
            "best_loss": np.array([self.best_loss]),  # JSON has no NaN
            "joined": self._joined,
            "asked": self._asked,
            "rules": {name: rule.state_dict() for name, rule in self._rules().items()},
            "rng": self._rng.bit_generator.state,
        }
        return copy.deepcopy(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = copy.deepcopy(state)
        self.generation, self.evaluations = state["generation"], state["evaluations"]
        self._genomes, self._losses = state["genomes"], state["losses"]
        self._best, self.best_loss = state["best"], float(state["best_loss"][0])
        self._joined, self._asked = state["joined"], state["asked"]
        for name, rule in self._rules().items():
            rule.load_state_dict(state["rules"][name])
        self._rng.bit_generator.state = state["rng"]

    def _rules(self) -> dict[str, SelfConfiguration | AdaptiveMutation | AdaptiveSize]:
        return {**self._operators, "mutation_rate": self._mutation, "size": self._size}

    def _breed(self, losses: np.ndarray) -> dict[str, np.ndarray]:
        coding, rng, population = self._coding, self._rng, self._genomes
        trials = math.ceil(self._config.local_descent * self._size.size)
        count = self._size.size - trials
        choices = {group: operators.draw(count, rng) for group, operators in self._operators.items()}

        # The population is sorted, so the lower index is the better parent.
        parents = select_pairs(self._operators["selection"].variants, choices["selection"], losses, rng)
        parents.sort(axis=1)
        children = np.empty((count, population.shape[1]), dtype=population.dtype)
        for method, rows in self._users("crossover", choices):
            children[rows] = coding.cross(method, population, parents[rows], rng)
        rate = self._mutation.rate(coding.length)
        for method, rows in self._users("mutation", choices):
            children[rows] = coding.mutate(method, children[rows], rate, rng)

        # A copy of a parent would waste an evaluation and crowd out the rest.
        novelty = coding.distance(children, population[parents.T]).min(axis=0)
        copies = np.flatnonzero(novelty == 0)
        children[copies] = coding.change_one(children[copies], rng)

        neighbours = coding.change_one(np.repeat(population[:1], trials, axis=0), rng)
        if self._joined is not None:
            neighbours[0] = self._joined
        genomes = np.concatenate([children, neighbours])
        return {"genomes": genomes, "parent_losses": losses[parents[:, 0]], "novelty": novelty, **choices}

    def _users(self, group: str, choices: dict[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
        for index, method in enumerate(self._operators[group].variants):
            if (rows := (choices[group] == index).nonzero()[0]).size:
                yield method, rows

    def _adapt(self, asked: dict[str, np.ndarray], losses: np.ndarray, worst_loss: float) -> None:
        adaptations = self._config.adaptations
        if adaptations.self_configuration:
            # Rewarding low loss alone favours the operators that copy good parents, and the population
            # collapses. So a child that is good enough to live earns its distance from the nearer parent.
            rewards = np.where(is_better(losses, worst_loss), asked["novelty"], 0.0)
            for group, operators in self._operators.items():
                operators.reward(asked[group], rewards)
        if adaptations.adaptive_mutation:
            self._mutation.update(losses, asked["parent_losses"])
        if adaptations.adaptive_size:
            self._size.update(losses, asked["parent_losses"])

    def _descend(self, neighbours: np.ndarray, losses: np.ndarray, population_losses: np.ndarray) -> None:
        """Put the best neighbour in the leader's place, if better, and join the gains for the next trial.

        The others stay out of the population, which would soon hold nothing but near copies of the leader.
        """
        gains = np.flatnonzero(is_better(losses, population_losses[0]))
        gains = gains[np.argsort(-losses[gains], kind="stable")]
        leader = joined = self._genomes[0].copy()
        for gain in gains:
            joined = np.where(neighbours[gain] != leader, neighbours[gain], joined)
            self._genomes[0], population_losses[0] = neighbours[gain], losses[gain]
        self._joined = joined if (joined != self._genomes[0]).any() else None


def _variants(group: str, chosen: Sequence[str] | None, offered: Sequence[str]) -> Sequence[str]:
    if chosen is None:
        return offered
    check_choices(group, chosen, offered)
    return chosen

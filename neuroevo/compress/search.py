"""Searching a plan space with the adaptive genetic algorithm.

For each size, the search starts from the best uniform plan, and from the best plan that the statistics of the
layers predict. Every offspring gets a short trial, and the best quarter a longer one. In the end the leaders
meet the uniform plan on rows that have selected none of them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from neuroevo.compress.coding import PlanCoding
from neuroevo.compress.space import PlanSpace
from neuroevo.compress.trials import ROUND_ROWS, Trials
from neuroevo.core.seeds import generator
from neuroevo.optim.ga import GA, GAConfig
from neuroevo.optim.race import Race

SECONDS = 80.0  # the default time for the trials of all sizes, on one thread
POPULATION = 8
MAX_GENERATIONS = 40
WANTED_TRIALS = 200  # for each size; a trial gets as many rows as that allows
FIRST_ROWS = (16, 256)  # the limits on the rows of a short trial
SURVIVORS = 0.25  # the share of the offspring that get a longer trial
FINALISTS = 2


@dataclass(frozen=True, kw_only=True)
class PlanEffort:
    """How to search. None means a default.

    Attributes:
        seconds: the limit on the trials of all sizes, as the latency table estimates them. With 0, the best
            uniform plans are taken. By default that is so in a space that does not gain from a search, unless
            another attribute is set.
        population: the plans in each generation.
        generations: the most generations for each size.
        selects: whether to evolve. Otherwise all plans are drawn at random, as a control.
    """

    seconds: float | None = None
    population: int | None = None
    generations: int | None = None
    selects: bool = True

    @property
    def is_requested(self) -> bool:
        """Whether a search was asked for, even where it would be skipped by default."""
        return self != PlanEffort() and self.seconds != 0


class Found(NamedTuple):
    """The winner of one size.

    Attributes:
        genome: its `[genes]` levels.
        record: what the report shows of the search, as JSON values.
    """

    genome: np.ndarray
    record: dict[str, Any]


Method = Callable[["SizeSearch"], None]


def search_plans(
    space: PlanSpace, effort: PlanEffort | None = None, method: Method | None = None
) -> list[Found]:
    """Return the best genome for each of `space.sizes`. A `method` takes the place of evolution."""
    effort = effort or PlanEffort()
    seconds = effort.seconds
    if seconds is None:
        seconds = SECONDS if space.gains_from_search or effort.is_requested else 0
    method = method or (SizeSearch.evolve if effort.selects else SizeSearch.draw_at_random)
    found = []
    with space.job.progress.phase("Searching plans", len(space.sizes)) as advance:
        for number, size in enumerate(space.sizes):
            rng = generator(space.job.seed, f"{space.name} search {number}")
            search = SizeSearch(space, size, seconds / len(space.sizes), effort, rng)
            if search.has_time:
                method(search)
            found.append(search.winner())
            advance(f"{found[-1].record['trials']} plans were tried")
    return found


class SizeSearch:
    """The search for the best plan of one size.

    Attributes:
        trials: all its trials so far.
        start: the best uniform genome.
        size: the seconds per row of that genome, which no other may exceed; None if the size is free.
        coding: makes genomes of that size.
    """

    def __init__(
        self,
        space: PlanSpace,
        size: float | None,
        seconds: float,
        effort: PlanEffort,
        rng: np.random.Generator,
    ) -> None:
        self.rng = rng
        self._seconds = seconds
        self._population = effort.population or POPULATION
        self._generations = effort.generations or MAX_GENERATIONS
        uniform = space.uniform(size)
        rows_per_trial = 1 + SURVIVORS * ROUND_ROWS[1]  # in units of a short trial's rows
        affordable = (seconds or SECONDS) / (WANTED_TRIALS * rows_per_trial * space.trial_seconds(uniform[0]))
        self.trials = Trials(space, int(np.clip(affordable, *FIRST_ROWS)), rng)
        self.start = uniform[self.race(uniform, size).argmin()] if len(uniform) > 1 else uniform[0]
        self.size = size and float(space.seconds(self.start[None])[0])
        self.coding = PlanCoding(self.trials, self.start, self.size)

    @property
    def has_time(self) -> bool:
        """Whether the trials are still within their time."""
        return self.trials.spent < self._seconds

    def try_predicted(self) -> None:
        """Try the plans that the space predicts, and let the best join the first population."""
        if len(predicted := self.trials.space.predicted(self.size)):
            self.coding.starts.append(predicted[self.race(predicted, self.size).argmin()])

    def evolve(self) -> None:
        """Run the genetic algorithm."""
        self.try_predicted()
        ga = GA(self.coding, GAConfig(population_size=self._population), self._generations, self.rng)
        while self.has_time and ga.generation < self._generations:
            ga.tell(self.race(ga.ask(), self.size))

    def draw_at_random(self) -> None:
        """Try as many random genomes as evolution would try."""
        for _ in range(self._generations):
            if self.has_time:
                self.race(self.coding.random(self._population, self.rng), self.size)

    def race(self, genomes: np.ndarray, size: float | None) -> np.ndarray:
        """Return the `[P]` losses in the longer trial. For a genome that dropped out, that is an estimate."""
        losses = self.trials.losses(genomes, 0, size)
        race = Race.of(len(genomes))
        race.tell(losses[:, None])
        race.keep_best(max(round(SURVIVORS * len(genomes)), 1))
        longer = self.trials.losses(genomes[race.running], 1, size)
        with np.errstate(invalid="ignore"):  # all of them may have failed
            losses = longer.max() + (losses - losses[race.running].max())
        losses[race.running] = longer
        return losses

    def winner(self) -> Found:
        """Return the best of the uniform genome and the leaders, as judged on new rows."""
        trials = self.trials
        space = trials.space
        genome = self.start
        record: dict[str, Any] = {"space": space.name, "trials": len(trials.results[0]), "tried": []}
        if self._seconds:
            survivors = np.array([*trials.results[1], tuple(self.start)])
            leaders = survivors[trials.losses(survivors, 1, self.size).argsort(kind="stable")[:FINALISTS]]
            finalists = np.concatenate([self.start[None], leaders])
            losses = np.nan_to_num(trials.losses(finalists, 2, self.size))
            genome = finalists[losses.argmin()]
            record |= {
                "tried": [list(trial) for trial in trials.results[0].values() if np.isfinite(trial.error)],
                "uniform": list(trials.run(self.start, 0)),
                "winner": list(trials.run(genome, 0)),
                "uniform_expected_seconds": float(losses[0]),
                "expected_seconds": float(losses.min()),
            }
        record["seconds"], record["whole_seconds"] = space.seconds(
            np.stack([genome, trials.highest])
        ).tolist()
        record["layers"] = [
            {"layer": gene.layer, "kind": gene.kind, "kept": gene.levels[level]}
            for gene, level in zip(space.genes, genome, strict=True)
        ]
        return Found(genome, record)

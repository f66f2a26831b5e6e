"""The fitness of a plan: the expected time per row of a cascade that has it as a stage.

A trial runs a plan with inherited weights on a few training rows. So few rows hold almost no confident
mistakes, but each of them shows the error of the scores. That error, and the fallback's margins on all the
training rows, give the share of the rows that the stage would have to defer.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neuroevo.cascade.harm import flip_chance
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.space import PlanSpace
from neuroevo.data.inputs import subsample

CLOSE_CLASSES = 5  # an answer seldom changes to a class that the fallback ranks lower than this
BUDGET_SHARE = 0.5  # of the budget, one stage may use about this much; the test and other stages use the rest
MAX_MARGINS = 4096
ROUND_ROWS = (1, 4, 12)  # the rows of each round, as multiples of the first round's


class Trial(NamedTuple):
    """The result of running one genome on the rows of one round."""

    seconds: float  # per row, of the plan itself
    error: float  # the mean error of its margin, before any training


class Trials:
    """Runs the genomes of a space in rounds of growing size, and remembers the results.

    The second round includes the rows of the first. The last has only new rows, so it is a fair judge of
    genomes that the others have selected.

    Attributes:
        spent: the seconds that all trials have taken, as the space estimates them.
        results: for each round, the trial of each genome that has run in it.
    """

    def __init__(self, space: PlanSpace, first_rows: int, rng: np.random.Generator) -> None:
        job = space.job
        self.space = space
        self.spent = 0.0
        self.results: list[dict[tuple[int, ...], Trial]] = [{} for _ in ROUND_ROWS]
        self.highest = space.highest
        self._deferred_share = deferred_shares(job)

        _, second, last = (first_rows * multiple for multiple in ROUND_ROWS)
        drawn = rng.permutation(len(job.x))[: second + last]
        shared, fresh = np.split(drawn, [len(drawn) * second // (second + last)])
        self._rows = [np.sort(rows) for rows in (shared[:first_rows], shared, fresh)]

    def run(self, genome: np.ndarray, round_number: int) -> Trial:
        """Return the trial of a genome in one round."""
        known = self.results[round_number]
        key = tuple(genome.tolist())
        if key not in known:
            rows = self._rows[round_number]
            with torch.no_grad():
                scores = self.space.scores(genome, rows)
            error = margin_error(scores.float().cpu(), self.space.job.scores[rows].float().cpu())
            known[key] = Trial(float(self.space.seconds(genome[None])[0]), error)
            self.spent += self.space.trial_seconds(genome) * len(rows)
        return known[key]

    def losses(self, genomes: np.ndarray, round_number: int, size: float | None) -> np.ndarray:
        """Return the `[P]` expected seconds per row of the cascades of `[P, genes]` genomes.

        A plan counts as taking at least `size` seconds. An untrained plan may defer nearly every row, and the
        search would otherwise shrink it to nothing.
        """
        seconds, errors = np.array([self.run(genome, round_number) for genome in genomes]).T
        return seconds.clip(min=size or 0) + self.deferred_seconds(genomes, errors)

    def deferred_seconds(self, genomes: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Return the `[P]` expected seconds per row that go to the rows which each genome defers."""
        left = errors * self.space.error_after_recovery
        shares = [self._deferred_share(error) if np.isfinite(error) else np.inf for error in left]
        return np.array(shares) * self.space.deferral_seconds(genomes)


def deferred_shares(job: CompressionJob) -> Callable[[float], float]:
    """Return the function that gives the share of the rows that a stage defers, from its `margin_error`."""
    scores = job.scores[subsample(len(job.scores), MAX_MARGINS)].float().cpu()
    margins = job.output.confidence(scores).sort(descending=True).values.double().numpy()
    spread = margin_error(torch.zeros_like(scores), scores)
    count = len(margins)

    def deferred_share(error: float) -> float:
        # A stage's own margins hold only the part of the fallback's that it explains.
        explained = max(1 - (error / max(spread, 1e-30)) ** 2, 0) ** 0.5
        flips = flip_chance(explained * margins, error).cumsum()
        answered = np.interp(BUDGET_SHARE * job.budget * count, np.append(0, flips), np.arange(count + 1))
        return float(1 - answered / count)

    return deferred_share


def margin_error(scores: Tensor, teacher: Tensor) -> float:
    """Return the mean error of the lead of one close class over another. Both are `[N, classes]`.

    A common scale and a constant for each class are fitted first, as they are the first things that training
    corrects. So scores that say nothing about the teacher's have the error of its whole spread.
    """
    close = teacher.topk(min(CLOSE_CLASSES, teacher.shape[1])).indices

    def centred(values: Tensor) -> Tensor:
        values = (values - values.mean(0)).gather(1, close)
        return values - values.mean(1, keepdim=True)

    scores = centred(scores)
    teacher = centred(teacher)
    scale = ((scores * teacher).sum() / scores.square().sum().clamp(min=1e-30)).clamp(min=0)
    errors = scale * scores - teacher
    return (errors[:, 1:] - errors[:, :1]).abs().mean().item()

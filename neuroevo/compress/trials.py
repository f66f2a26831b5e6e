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
from neuroevo.cascade.outputs import OutputSpec, Ranking, Tagging
from neuroevo.cascade.query_answers import HARMS_PER_QUERY
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.space import PlanSpace
from neuroevo.data.inputs import subsample

CLOSE_CLASSES = 5  # an answer seldom changes to a class that the fallback ranks lower than this
BUDGET_SHARE = 0.5  # of the budget, one stage may use about this much; the test and other stages use the rest
MAX_MARGINS = 4096
# A stage without a margin answers all the rows or none. The search gets a smooth step in place of that.
STEEPNESS = 10
ROW_SPREAD = 0.3  # the standard deviation, over the rows, of the logarithm of such a stage's error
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
            error = margin_error(
                scores.float().cpu(), self.space.job.scores[rows].float().cpu(), self.space.job.spec
            )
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
    spec = job.spec
    budget = BUDGET_SHARE * job.budget
    if not job.output.has_margin:
        limit = _tolerated_error(job.output, scores, budget)
        return lambda error: 1 / (1 + (limit / max(error, 1e-6 * limit)) ** STEEPNESS)
    if isinstance(spec, Ranking) and job.present is not None:
        present = job.present.cpu()
        by_query = torch.full(present.shape, -torch.inf).masked_scatter_(present, job.scores.float().cpu())
        found = spec.leads(by_query)[present].abs()
        found = found[subsample(len(found), MAX_MARGINS)]
        budget *= HARMS_PER_QUERY * len(present) / int(present.sum())
    else:
        found = job.output.confidence(scores)
    margins = found.sort(descending=True).values.double().numpy()
    spread = margin_error(torch.zeros_like(scores), scores, spec)
    count = len(margins)

    def deferred_share(error: float) -> float:
        # A stage's own margins hold only the part of the fallback's that it explains.
        explained = max(1 - (error / max(spread, 1e-30)) ** 2, 0) ** 0.5
        flips = flip_chance(explained * margins, error).cumsum()
        answered = np.interp(budget * count, np.append(0, flips), np.arange(count + 1))
        return float(1 - answered / count)

    return deferred_share


def _tolerated_error(spec: OutputSpec, scores: Tensor, budget: float) -> float:
    """Return the largest `margin_error` with which a stage could answer every row, from made-up errors."""
    rng = np.random.default_rng(0)
    noise = scores.new_tensor(
        rng.standard_normal(scores.shape) * rng.lognormal(0, ROW_SPREAD, (len(scores), 1))
    )
    noise *= scores.std(0) / (noise * scores.std(0)).abs().mean().clamp(min=1e-30)
    errors = margin_error(torch.zeros_like(scores), scores, spec) * np.geomspace(1e-5, 1, 80)
    answers = spec.decode(scores)
    passing = [
        error
        for error in errors
        if spec.differ(spec.decode(scores + error * noise), answers).float().mean() <= budget
    ]
    return max(passing, default=errors[0]) or 1e-30


def margin_error(scores: Tensor, teacher: Tensor, spec: OutputSpec | None = None) -> float:
    """Return the mean error of the lead of one close class over another. Both are `[N, classes]`.

    A common scale and a constant for each class are fitted first, as they are the first things that training
    corrects. So scores that say nothing about the teacher's have the error of its whole spread.
    With a `spec`, this is the mean error of a single score. For a tagger, it is that of each row's least sure
    token.
    """
    if isinstance(spec, Tagging):
        scores, teacher = spec.least_sure(scores, teacher)
    elif spec:
        scores, teacher = scores - scores.mean(0), teacher - teacher.mean(0)
        return (_best_scale(scores, teacher) * scores - teacher).abs().mean().item()
    close = teacher.topk(min(CLOSE_CLASSES, teacher.shape[1])).indices

    def centred(values: Tensor) -> Tensor:
        values = (values - values.mean(0)).gather(1, close)
        return values - values.mean(1, keepdim=True)

    scores = centred(scores)
    teacher = centred(teacher)
    errors = _best_scale(scores, teacher) * scores - teacher
    return (errors[:, 1:] - errors[:, :1]).abs().mean().item()


def _best_scale(scores: Tensor, teacher: Tensor) -> Tensor:
    return ((scores * teacher).sum() / scores.square().sum().clamp(min=1e-30)).clamp(min=0)

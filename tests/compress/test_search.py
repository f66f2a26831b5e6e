"""The search over plans, on a space whose best plan is known."""

from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

from neuroevo.compress.job import CompressionJob
from neuroevo.compress.search import PlanEffort, search_plans
from neuroevo.compress.space import Gene, PlanSpace
from neuroevo.compress.trials import Trials, deferred_shares, margin_error

LEVELS = (0.1, 0.2, 0.4, 0.7, 1.0)
NEEDS = np.array([3.0, 0.02, 1.0, 0.02, 0.02, 2.0, 0.02])  # the variance that each layer adds when it is thin


class NoisyLayers(PlanSpace):
    """Each layer costs the share that it keeps, and adds noise of its own to the scores."""

    name = "noisy"

    def __init__(self, sizes=(2.8e-4,), seed=0):
        rng = torch.Generator().manual_seed(0)
        x = 6 * torch.randn(3000, 2, generator=rng)
        super().__init__(CompressionJob(nn.Identity(), x, budget=0.01, seed=seed))
        self.genes = [Gene(f"layer {number}", "neurons", LEVELS) for number in range(len(NEEDS))]
        self.sizes = sizes
        self.noise = torch.randn(len(NEEDS), *x.shape, generator=rng)
        self.rows_scored = 0

    def seconds(self, genomes):
        return 1e-4 * np.array(LEVELS)[genomes].sum(1)

    def trial_seconds(self, genome):
        return 1e-3

    def variances(self, genomes):
        return NEEDS * (1 / np.array(LEVELS)[genomes] - 1)

    def scores(self, genome, rows):
        self.rows_scored += len(rows)
        deviations = torch.tensor(self.variances(genome) ** 0.5).float()
        return self.job.x[rows] + torch.einsum("g,gnc->nc", deviations, self.noise[:, rows])

    def plans(self, genomes):
        return []


def test_evolution_comes_close_to_the_best_plan_of_the_size_and_beats_its_controls():
    space = NoisyLayers()
    every = np.array(list(product(range(len(LEVELS)), repeat=len(NEEDS))))
    (uniform,) = search_plans(space, PlanEffort(seconds=0))
    assert len(set(uniform.genome)) == 1 and not space.rows_scored
    size = space.seconds(uniform.genome[None])[0]
    least = space.variances(every[space.seconds(every) <= size]).sum(1).min()

    (evolved,) = search_plans(space, PlanEffort(seconds=20, generations=8))
    (random,) = search_plans(space, PlanEffort(seconds=20, generations=8, selects=False))
    assert space.seconds(evolved.genome[None])[0] <= size
    variance = space.variances(evolved.genome).sum()
    assert variance < 1.25 * least and variance < space.variances(random.genome).sum()
    assert evolved.record["expected_seconds"] < 0.9 * evolved.record["uniform_expected_seconds"]
    assert [layer["kept"] for layer in evolved.record["layers"]] == [
        LEVELS[level] for level in evolved.genome
    ]


def test_evolution_builds_on_a_predicted_plan():
    space = NoisyLayers()
    predicted = np.array([[4, 0, 3, 0, 0, 3, 0]])
    space.predicted = lambda size: predicted
    (found,) = search_plans(space, PlanEffort(generations=1, population=2))
    assert space.variances(found.genome).sum() <= space.variances(predicted).sum()


def test_a_search_with_no_size_keeps_the_layers_that_matter_and_thins_the_others():
    (found,) = search_plans(NoisyLayers(sizes=(None,)), PlanEffort(generations=10))
    assert found.genome[NEEDS >= 1].min() >= 3 and found.genome[NEEDS < 1].max() <= 2


def test_a_search_keeps_its_time_and_one_seed_gives_one_result():
    def searched(seed):
        space = NoisyLayers(sizes=(2.8e-4, 1.4e-4), seed=seed)
        return [found.record for found in search_plans(space, PlanEffort(seconds=3))], space.rows_scored

    records, rows = searched(0)
    assert 3000 < rows < 5000  # the last generation and the final round come on top
    assert records[0]["seconds"] > records[1]["seconds"]
    assert searched(0)[0] == records != searched(1)[0]


def test_a_space_that_gains_nothing_is_searched_only_on_request():
    space = NoisyLayers()
    space.gains_from_search = False
    assert search_plans(space)[0].record["trials"] == 0
    assert search_plans(space, PlanEffort(generations=2))[0].record["trials"] > 8


def test_the_error_ignores_scale_and_offset_and_predicts_the_rows_to_defer():
    space = NoisyLayers()
    teacher = space.job.x
    assert margin_error(0.1 * teacher + torch.tensor([5.0, -1.0]), teacher) == pytest.approx(0, abs=1e-4)
    lead = teacher.diff()
    assert margin_error(-teacher, teacher) == pytest.approx((lead - lead.mean()).abs().mean().item(), 1e-4)

    scores = teacher + 1.5 * space.noise[0]
    by_margin = scores.diff().abs()[:, 0].argsort(descending=True)
    wrong = (scores.argmax(1) != teacher.argmax(1))[by_margin]
    must_defer = (wrong.cumsum(0) > 0.005 * len(wrong)).float().mean().item()
    trials = Trials(space, 16, np.random.default_rng(0))
    predicted = (
        trials.deferred_seconds(space.highest[None], np.array([margin_error(scores, teacher)]))[0] / 7e-4
    )
    assert must_defer < predicted < 1.5 * must_defer  # it allows for longer tails than this noise has


def test_a_plan_that_explains_nothing_is_expected_to_defer_almost_every_row():
    job = NoisyLayers().job
    assert deferred_shares(job)(margin_error(torch.zeros_like(job.x), job.x)) > 0.98


def test_a_plan_whose_scores_are_not_finite_never_wins():
    class Breaking(NoisyLayers):
        def scores(self, genome, rows):
            return super().scores(genome, rows) * (1 if genome[1] >= 2 else torch.nan)

    (found,) = search_plans(Breaking(), PlanEffort(generations=4))
    assert found.genome[1] >= 2

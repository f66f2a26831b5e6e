import numpy as np
import pytest
import torch

from neuroevo.gp.formula import constants_of, variable, weighted_sum
from neuroevo.gp.tuning import tune_constants

MEMBERS = torch.randn(2, 60, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
TRUTH = (2 * MEMBERS[0] - 0.5 * MEMBERS[1]).softmax(-1)


def cross_entropy(scores):
    return -(TRUTH * scores.log_softmax(-1)).sum(-1).mean(-1)


def tune(tree, max_evaluations, loss=cross_entropy):
    return tune_constants(tree, MEMBERS, loss, np.random.default_rng(0), max_evaluations=max_evaluations)


def vote(*weights):
    return weighted_sum([variable(0), variable(1)], weights)


def test_the_weights_of_a_vote_are_recovered():
    assert constants_of(tune(vote(0.5, 0.0), 500).tree) == pytest.approx([2, -0.5], abs=0.01)


@pytest.mark.parametrize("budget", [1, 6, 7, 40])
def test_the_budget_holds_and_good_constants_are_kept(budget):
    seen = []

    def counting(scores):
        seen.append(len(scores))
        return cross_entropy(scores)

    tuned = tune(vote(2, -0.5), budget, counting)
    assert tuned.evaluations == sum(seen) <= budget
    assert tuned.tree == vote(2, -0.5)


def test_a_formula_without_constants_is_only_scored():
    assert tune(variable(1), 100) == (variable(1), pytest.approx(cross_entropy(MEMBERS[1]).item()), 1)

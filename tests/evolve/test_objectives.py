import math

import pytest
import torch

from neuroevo import InputError
from neuroevo.cascade.harm import deferred_share, harm_chance
from neuroevo.evolve.objectives import (
    Arithmetic,
    Competitive,
    CrossEntropy,
    ObjectiveSettings,
    SoftCompetitive,
)

# Outputs for classes a, b, c and "don't know"; the true class is a.
TIE, RIGHT, UNSURE, SECOND, WRONG = [3, 3, 0, 0], [3, 1, 0, 0], [0, 1, 0, 3], [1, 3, 0, 0], [0, 3, 1, 0]


def loss(rows, scoring=Competitive, targets=None, **settings):
    objective = scoring(("a", "b", "c"), True, ObjectiveSettings(**{"unknown_cost": 0.25, **settings}))
    return objective(torch.tensor([rows]).float(), torch.tensor(targets or [0] * len(rows))).item()


@pytest.mark.parametrize(
    ("row", "expected"), [(TIE, 1), (RIGHT, 0), (UNSURE, 0.25), (SECOND, 0.9), (WRONG, 1)]
)
def test_each_competitive_case(row, expected):
    assert loss([row]) == pytest.approx(expected)


def test_a_small_margin_counts_as_dont_know_but_a_tie_does_not():
    # sigmoid(3) - sigmoid(1) = 0.22
    assert loss([RIGHT], min_margin=0.3) == loss([SECOND], min_margin=0.3) == 0.25
    assert (loss([RIGHT], min_margin=0.2), loss([TIE], min_margin=0.3)) == (0, 1)


def test_the_quota_does_not_depend_on_row_order():
    rows = [UNSURE, [1, 0, 0, 3], RIGHT, RIGHT]  # unexcused, the first costs 1 and the second 0.9
    expected = ((0.25 + 1) / 2 + (0.25 + 0.9) / 2) / 4
    assert loss(rows, max_unknown=0.25) == loss(rows[::-1], max_unknown=0.25) == pytest.approx(expected)


def test_dont_know_unlocks_with_enough_right_answers_wherever_they_stand():
    assert loss([UNSURE, RIGHT], min_correct=0.5) == loss([RIGHT, UNSURE], min_correct=0.5) == 0.125
    assert loss([RIGHT, UNSURE], min_correct=0.6) == 0.5


def test_arithmetic_and_soft_competitive_by_hand():
    distance = sum(1 / (1 + math.exp(z)) for z in (1, -3, 0, 0))
    assert loss([SECOND], Arithmetic) == pytest.approx(distance)
    assert loss([SECOND], SoftCompetitive) == pytest.approx(0.9 * distance)
    assert loss([RIGHT], SoftCompetitive) == 0


def test_class_weights_make_one_error_dearer():
    rows, weights = [[0, 0, 3, 1]], {"a": 4.0}
    assert loss(rows, class_weights=weights) == 4 * loss(rows, targets=[1], class_weights=weights)
    with pytest.raises(InputError, match="'z'"):
        loss(rows, class_weights={"z": 1.0})


@pytest.mark.parametrize(("wrong", "defers"), [(20, False), (30, True)])
def test_the_surrogate_prefers_dont_know_just_where_errors_cost_more(wrong, defers):
    objective = CrossEntropy(("a", "b"), True, ObjectiveSettings(unknown_cost=0.25))
    lead = torch.linspace(-2, 2, 101)
    outputs = torch.stack([torch.zeros(101), -torch.ones(101), lead], 1)[:, None].expand(-1, 100, -1)
    best = lead[objective(outputs, (torch.arange(100) < wrong).long()).argmin()]
    assert (best > 0) == defers


def test_the_smooth_deferred_share_matches_a_known_curve_at_any_scale():
    rng = torch.Generator().manual_seed(0)
    margins = 10 * torch.rand(1, 200_000, generator=rng)
    wrong = torch.rand(1, 200_000, generator=rng) < torch.sigmoid(-margins)
    # Mistakes above margin t are log(1 + exp(-t)) / 10 of the rows, and t / 10 of the rows lie below it.
    allowed = math.log1p(math.exp(-3)) / 10
    for scale in (1, 1000):
        assert deferred_share(scale * margins, wrong, allowed).item() == pytest.approx(0.3, abs=0.01)
    assert (harm_chance(margins, wrong) - torch.sigmoid(-margins)).abs().max() < 0.01
    assert deferred_share(-margins, wrong, allowed).item() == 1

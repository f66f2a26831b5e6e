import math

import numpy as np
import pytest

from neuroevo.gp.formula import call, constant, constants_of, evaluate, total, variable
from neuroevo.gp.least_squares import LeastSquares, has_pole, join_terms, split_terms
from neuroevo.gp.printing import format_formula
from neuroevo.gp.tree import depth

X, Y, Z = map(variable, range(3))
DATA = np.random.default_rng(0).uniform(-2, 2, (3, 40))
NOISE = np.random.default_rng(1).normal(0, 0.1, 40)


def wave(frequency, phase):
    return call("sin", call("add", call("mul", constant(frequency), X), constant(phase)))


def test_only_the_top_sum_is_split_and_joining_is_shallow():
    deep = call("sin", call("add", X, Y))
    assert split_terms(call("sub", deep, call("add", Y, Z))) == [deep, Y, Z]
    assert depth(join_terms([deep, X, Y, Z, X])) == 3


def test_a_pole_is_a_divisor_that_changes_sign():
    assert has_pole(call("sin", call("div", Y, X)), DATA)
    assert not has_pole(call("div", Y, call("add", X, constant(3))), DATA)


def test_weights_are_solved_and_idle_repeated_or_unbounded_terms_dropped():
    scorer = LeastSquares(DATA, 3 * DATA[0] * DATA[1] - 0.5 * DATA[2] + 7, node_penalty=0.01)
    idle = [call("cos", X), call("mul", Z, constant(2)), constant(4), call("div", X, Y)]
    fit = scorer.fit(total([call("mul", X, Y), Z, *idle]))
    assert fit.exact and len(fit.tree) == 5
    assert format_formula(scorer.formula(fit), digits=10) == "3*x0*x1 - 0.5*x2 + 7"


def test_the_loss_is_the_error_of_leaving_each_row_out_in_turn():
    targets = DATA[0] - DATA[1] + NOISE
    design = np.column_stack([DATA[0], DATA[1], np.ones(40)])
    errors = [
        targets[row] - design[row] @ np.linalg.lstsq(np.delete(design, row, 0), np.delete(targets, row))[0]
        for row in range(40)
    ]
    expected = math.log(np.linalg.norm(errors) / np.linalg.norm(targets - targets.mean()))
    for unused_penalty in (0, 0.25):
        scorer = LeastSquares(DATA, targets, node_penalty=0, unused_penalty=unused_penalty)
        assert scorer.fit(call("add", X, Y)).loss == pytest.approx(expected + unused_penalty)


def test_inner_constants_are_recovered():
    targets = 5 * np.sin(2.3 * DATA[0] + 0.4) + DATA[1]
    scorer = LeastSquares(DATA, targets, node_penalty=0.001)
    fit = scorer.tune(scorer.fit(call("add", wave(2, 0), Y)), steps=20, max_evaluations=100)
    assert constants_of(fit.tree) == pytest.approx([2.3, 0.4], abs=1e-5)
    assert evaluate(scorer.formula(fit), DATA) == pytest.approx(targets, abs=1e-4)


@pytest.mark.parametrize(("budget", "spent"), [(0, 0), (2, 0), (3, 3), (7, 6)])
def test_a_tuning_step_is_taken_only_if_it_fits_the_budget(budget, spent):
    scorer = LeastSquares(DATA, np.sin(2.3 * DATA[0] + 0.4), node_penalty=0)
    scorer.tune(scorer.fit(wave(2, 0)), steps=20, max_evaluations=budget)
    assert scorer.evaluations == 1 + spent


def test_a_tree_with_no_usable_term_predicts_the_mean():
    scorer = LeastSquares(DATA, NOISE, node_penalty=0)
    fit = scorer.tune(scorer.fit(call("sin", constant(1))), steps=3, max_evaluations=10)
    assert constants_of(scorer.formula(fit)) == pytest.approx([NOISE.mean()])

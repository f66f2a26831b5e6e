import itertools
import math
import re
from dataclasses import replace

import numpy as np
import pytest
from scipy import optimize, stats

from neuroevo import InputError
from neuroevo.cascade import risk
from neuroevo.cascade.certify import Budget, certify, check_feasible, choose_test, rare_classes
from neuroevo.cascade.routing import Answers


def test_the_harm_test_at_known_points():
    assert risk.rows_needed(0.0017, 0.05) == 1761
    assert [risk.harms_allowed(n, 0.0017, 0.05) for n in (1760, 1761, 10_000)] == [-1, 0, 10]


@pytest.mark.parametrize(("harms", "rescues"), list(itertools.product([2, 14, 19, 22, 30], [1, 10, 15])))
def test_the_net_test_equals_a_score_test_with_a_numerical_maximum(harms, rescues):
    n, budget, h = 10_000, 0.0017, harms + 0.5

    def surprise(q):
        return -(
            h * math.log(q + budget)
            + rescues * math.log(q)
            + (n - h - rescues) * math.log(1 - 2 * q - budget)
        )

    q = optimize.minimize_scalar(surprise, bounds=(1e-9, 0.1), options={"xatol": 1e-10}).x
    z = (h - rescues - n * budget) / math.sqrt(n * (2 * q + budget - budget**2))
    assert risk.net_test(harms, rescues, n, budget, 0.05) == (z <= -1.645)


def test_the_net_tests_size_equals_a_sum_over_every_outcome():
    n, budget = 40, 0.15
    outcomes = np.array([(h, r, n - h - r) for h in range(n + 1) for r in range(n + 1 - h)])
    passing = outcomes[risk.net_test(outcomes[:, 0], outcomes[:, 1], n, budget, 0.05)]
    rates = np.linspace(1e-9, 0.4249, 200)
    worst = max(stats.multinomial.pmf(passing, n, [q + budget, q, 1 - 2 * q - budget]).sum() for q in rates)
    assert risk.net_test_size(n, budget, 0.05) == pytest.approx(worst, abs=2e-4)


def test_the_net_test_is_used_only_where_it_is_valid_and_allows_more():
    def chosen(fallback_wrong, rescued):
        row = np.arange(5000)
        right = (row < rescued) | (row >= fallback_wrong)
        validation = Answers(np.ones((1, 5000)), right[None], row >= fallback_wrong, row * 0)
        return choose_test({10_000}, Budget(max_added_error=0.0017), validation)

    assert chosen(30, 0) == ("harm", 11 / 10_000)
    assert chosen(30, 10)[0] == "net"
    # Where the two may differ on nearly every row, the net test passes too often.
    assert risk.net_test_size(10_000, 0.0017, 0.05) > 0.05
    assert chosen(2500, 10) == ("harm", 11 / 10_000)


def test_the_walk_stops_at_the_first_failure_even_if_later_settings_would_pass():
    margin = np.repeat([3.0, 2, 1], [900, 50, 50])
    # The middle rows are harms, and the last ones rescues that would make up for them.
    answers = Answers(margin[None], (margin != 2)[None], margin != 1, np.zeros(1000, int))
    assert risk.net_test(50, 50, 1000, 0.03, 0.05)
    assert certify(answers, np.array([[3.0], [2], [1]]), "net", Budget(max_added_error=0.03)).setting == 0


def test_always_fine_is_not_certified_where_defects_are_rare():
    label = (np.arange(10_000) < 300).astype(int)
    fallback_right = (label == 1) | (np.arange(10_000) % 20 > 0)
    answers, answer_all = (
        Answers(np.ones((1, 10_000)), (label == 0)[None], fallback_right, label),
        np.zeros((1, 1)),
    )
    assert certify(answers, answer_all, "net", Budget(max_added_error=0.005)).setting == 0
    guarded = Budget(max_added_error=0.005, rare_classes=rare_classes(label, 2))
    assert certify(answers, answer_all, "net", guarded) == (None, 0, 0, 1)


def test_few_calibrations_break_the_budget_where_the_true_risk_is_known():
    """Margins are even on 0..1 and harm has chance 0.2 (1 - margin), so threshold t risks 0.1 (1 - t)^2."""
    rng, thresholds, budget = np.random.default_rng(0), np.linspace(1, 0, 60), Budget(max_added_error=0.02)
    kept = []
    for _ in range(400):
        margin = rng.random((1, 1000))
        answers = Answers(
            margin, rng.random((1, 1000)) > 0.2 * (1 - margin), np.ones(1000, bool), np.zeros(1000)
        )
        kept.append(thresholds[certify(answers, thresholds[:, None], "harm", budget).setting])
    assert np.mean(0.1 * (1 - np.array(kept)) ** 2 > 0.02) <= 0.05
    assert np.median(kept) < 0.7


@pytest.mark.parametrize("class_rows", [[150, 150], [950, 50], [280, 20]])
def test_the_printed_overrides_make_certification_possible(class_rows):
    rows, names = np.array(class_rows), ("fine", "defect")
    asked = {"max_added_error": 0.005, "rare_classes": rare_classes(np.repeat([0, 1], rows), 2)}
    with pytest.raises(InputError, match="Too few rows") as refusal:
        check_feasible(rows, 10 * rows, names, Budget(**asked))
    overrides = dict(re.findall(r"([\w.]+)=([\d.]*\d)", str(refusal.value).split("Run with")[1]))
    larger = rows * int(overrides.pop("split.calibration")) // rows.sum()
    larger[0] += 1  # the row lost to rounding
    check_feasible(larger, 10 * rows, names, Budget(**asked))
    check_feasible(rows, 10 * rows, names, Budget(**asked | {key: float(v) for key, v in overrides.items()}))


def test_repeated_rows_must_pass_as_they_come_and_counted_once():
    def passes(copies, harmed):
        """Of 300 inputs, the first `harmed` are. A budget of 0.03 allows 3 in 300."""
        row = np.repeat(np.arange(300), copies)
        answers = Answers(np.ones((1, len(row))), row[None] >= harmed, row >= 0, row * 0)
        answers = replace(answers, independent=np.unique(row, return_index=True)[1])
        return certify(answers, np.zeros((1, 1)), "harm", Budget(max_added_error=0.03)).setting == 0

    assert passes(16, harmed=3) and not passes(16, harmed=4)  # though 64 in 4,800 would
    assert not passes([100] + [1] * 299, harmed=1)

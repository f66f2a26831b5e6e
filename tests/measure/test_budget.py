import numpy as np
import pytest

from neuroevo.measure.scores import added_error_bounds, check_budget

GUARANTEE = {"max_added_error": 0.01, "confidence": 0.95, "rare_classes": ["b"], "max_class_loss": 0.05}


def test_the_bounds_meet_the_normal_ones_on_many_rows():
    reach = 1.645 * np.sqrt((0.04 + 0.01 - 0.03**2) / 100_000)
    assert added_error_bounds(4000, 1000, 100_000, 0.05) == pytest.approx(
        [0.03 - reach, 0.03 + reach], abs=3e-5
    )


@pytest.mark.parametrize(("harms", "rescues", "n"), [(0, 0, 1), (1, 0, 1), (0, 5, 5), (0, 0, 1000)])
def test_the_bounds_hold_the_estimate_at_the_extremes(harms, rescues, n):
    low, high = added_error_bounds(harms, rescues, n, 0.05)
    assert -1 <= low <= (harms - rescues) / n <= high <= 1 and low < high


@pytest.mark.parametrize(
    ("n", "harms", "rescues", "rare_rows", "verdict"),
    [
        (5000, 20, 0, 0, "holds"),
        (5000, 100, 90, 0, "holds"),
        (5000, 55, 0, 0, "undecided"),
        (50, 0, 0, 0, "undecided"),
        (5000, 100, 0, 0, "broken"),
        (5000, 20, 0, 100, "broken"),  # every harm falls on the rare class
    ],
)
def test_verdicts(n, harms, rescues, rare_rows, verdict):
    row = np.arange(n)
    result = check_budget(row >= harms, row < n - rescues, (row < rare_rows) * 1, ("a", "b"), GUARANTEE)
    assert (result["verdict"], result["harms"], result["rescues"]) == (verdict, harms, rescues)
    assert result["rare_classes_over_budget"] == ["b"] * bool(rare_rows)


def test_copies_do_not_show_that_a_budget_holds():
    right, guarantee = np.ones(2400, bool), {"max_added_error": 0.005, "confidence": 0.95, "rare_classes": []}
    for distinct, verdict in {2400: "holds", 150: "undecided"}.items():
        found = check_budget(right, right, np.zeros(2400), "a", guarantee, np.arange(2400) % distinct)
        assert found["verdict"] == verdict

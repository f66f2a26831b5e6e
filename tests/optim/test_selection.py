import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from neuroevo.core.errors import InputError
from neuroevo.optim.losses import is_better, ranks
from neuroevo.optim.selection import SELECTIONS, select_pairs

LOSSES = np.array([3.0, 1.0, 7.0, 5.0])
PLACES = np.array([1, 0, 3, 2])


def select(method, losses, count, rng):
    return select_pairs([method], np.zeros(-(-count // 2), dtype=int), losses, rng).ravel()[:count]


def shares(method, losses):
    return (
        np.bincount(select(method, losses, 40_000, np.random.default_rng(0)), minlength=len(losses)) / 40_000
    )


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("proportional", np.array([4, 6, 0, 2]) / 12),
        ("stochastic_universal", np.array([4, 6, 0, 2]) / 12),
        ("rank", np.array([3, 4, 1, 2]) / 10),
        # The winner has place p when all k entrants are at p or worse, but not all worse.
        *[(f"tournament_{k}", ((4 - PLACES) / 4) ** k - ((3 - PLACES) / 4) ** k) for k in (2, 3, 5, 7)],
    ],
)
def test_parents_are_drawn_in_the_worked_proportions(method, expected):
    np.testing.assert_allclose(shares(method, LOSSES), expected, atol=0.01)


def test_stochastic_universal_sampling_has_no_spread():
    for seed in range(20):
        parents = select("stochastic_universal", LOSSES, 6, np.random.default_rng(seed))
        assert np.bincount(parents, minlength=4).tolist() == [2, 3, 0, 1]


@pytest.mark.parametrize("method", SELECTIONS)
def test_nan_ranks_last_and_equals_are_treated_alike(method):
    nan, good, infinite, fair = shares(method, np.array([np.nan, 1.0, np.inf, 2.0]))
    assert nan <= infinite <= fair < good
    for value in (2.0, np.nan, np.inf):
        np.testing.assert_allclose(shares(method, np.full(4, value)), 0.25, atol=0.01)


def test_each_offspring_selects_by_its_own_method():
    choices = np.array([1, 0] * 500)
    pairs = select_pairs(["proportional", "rank"], choices, np.array([0.0, 1.0]), np.random.default_rng(0))
    assert not pairs[choices == 0].any()
    assert pairs[choices == 1].mean() == pytest.approx(1 / 3, abs=0.05)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.floats(), min_size=1, max_size=8))
def test_any_losses_give_naive_ranks_and_valid_parents(values):
    losses = np.array(values)
    keys = [(1, 0.0) if np.isnan(value) else (0, value) for value in values]
    naive = [sum(other < key for other in keys) + (keys.count(key) - 1) / 2 for key in keys]
    assert ranks(losses).tolist() == naive
    assert is_better(losses, losses[0]).tolist() == [key < keys[0] for key in keys]
    for method in SELECTIONS:
        assert set(select(method, losses, 5, np.random.default_rng(0))) <= set(range(len(values)))


def test_an_unknown_selection_is_refused():
    with pytest.raises(InputError, match="tournament_2"):
        select("lottery", LOSSES, 2, np.random.default_rng(0))

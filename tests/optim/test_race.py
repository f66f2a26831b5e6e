import numpy as np
from scipy import stats

from neuroevo.optim.race import Race, standard_error


def test_the_best_of_the_last_round_stay_and_nan_is_left_out():
    race = Race.of(4)
    race.tell(np.array([[3.0, 3], [np.nan, np.nan], [-90, np.nan], [2, 2]]))
    race.keep_best(3)
    assert race.running.tolist() == [2, 3, 0]
    race.tell(np.array([[5.0], [4], [1]]))
    race.keep_best(2)
    assert race.running.tolist() == [0, 3] and race.losses.tolist() == [[3, 3, 1], [2, 2, 4]]


def test_a_candidate_drops_out_when_a_paired_t_test_says_that_it_is_behind():
    rng = np.random.default_rng(0)
    incumbent = rng.normal(0, 10, 12)
    losses = incumbent + rng.normal(0.3, 1, (50, 12))
    race = Race.of(50)
    race.tell(losses[:, :5], incumbent[:5])
    race.tell(losses[:, 5:], incumbent[5:])
    race.drop_behind(standard_errors=1)
    behind = stats.ttest_rel(losses, np.tile(incumbent, (50, 1)), axis=1).statistic > 1
    assert race.running.tolist() == np.flatnonzero(~behind).tolist() and 0 < behind.sum() < 50
    np.testing.assert_allclose(standard_error(losses), stats.sem(losses, axis=1))


def test_any_finite_loss_beats_a_failed_incumbent_and_a_failure_can_only_tie():
    race = Race.of(4)
    race.tell(np.array([[1e30, 1e30], [np.inf, 1], [np.nan, 0], [0, np.inf]]), np.array([np.inf, 1]))
    race.drop_behind(standard_errors=1)
    assert race.running.tolist() == [0, 1]

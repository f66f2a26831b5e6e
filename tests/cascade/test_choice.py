import numpy as np

from neuroevo.cascade.choice import Option, choose_stages
from neuroevo.cascade.routing import Work

RNG = np.random.default_rng(0)
EASE = RNG.random(5000)


def option(reads, skill, combiner=0):
    """Its margin grows with a row's ease and its skill, and it errs as a calibrated model would."""
    margin = skill * EASE
    return Option(Work(reads, combiner), margin, RNG.random(len(EASE)) < 1 / (1 + np.exp(margin)))


def test_a_cheap_stage_goes_first_and_one_that_does_not_pay_is_dropped():
    strong, cheap, dear_and_weak = option({0: 10_000}, 200), option({1: 500}, 20), option({2: 20_000}, 10)
    choice = choose_stages([strong, cheap, dear_and_weak], 1_000_000, 0.002, max_stages=3)
    assert choice.stages == (1, 0)
    assert (np.diff(choice.settings, axis=0)[1:] <= 0).all()
    first, second = choice.settings[len(choice.settings) // 2]
    reach = cheap.margin < first
    by_hand = 500 + 10_000 * reach.mean() + 1_000_000 * (reach & (strong.margin < second)).mean()
    assert np.isclose(choice.macs[len(choice.settings) // 2], by_hand)


def test_a_member_already_computed_is_paid_for_once():
    single, ensemble = option({0: 10_000}, 30), option({0: 10_000, 1: 10_000}, 100, combiner=20)
    choice = choose_stages([single, ensemble], 1_000_000, 0.002, max_stages=2)
    reach = single.margin < choice.settings[0, 0]
    left = reach & (ensemble.margin < choice.settings[0, 1])
    assert choice.stages == (0, 1)
    assert np.isclose(choice.macs[0], 10_000 + 10_020 * reach.mean() + 1_000_000 * left.mean())


def test_no_stage_is_chosen_if_none_is_cheaper_than_the_fallback():
    assert choose_stages([option({0: 900}, 3)], 1000, 0.002, max_stages=2).stages == ()


def test_thresholds_keep_clear_of_the_margins_of_inputs_with_few_values():
    """Only the even levels are seen, each with the rounding that another batch would give it."""
    level = 2 * RNG.integers(1, 12, 5000)
    margin = (level * (1 + 1e-7 * RNG.normal(size=5000))).astype(np.float32)
    stage = Option(Work({0: 100}), margin, RNG.random(5000) < np.exp(-level / 2))
    thresholds = choose_stages([stage], 100_000, 0.002, max_stages=1).settings
    assert len(thresholds) > 3 and np.abs(thresholds - np.arange(24)).min() > 0.1

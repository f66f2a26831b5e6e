import numpy as np
import pytest
import torch

from neuroevo.cascade.choice import Option, choose_stages
from neuroevo.cascade.cost import MacCost, StageCost, TimeCost, costs_in_turn, mean_cost
from neuroevo.cascade.routing import Work
from neuroevo.runtimes.cost import Cost

RNG = np.random.default_rng(0)
EASE = RNG.random(5000)


def by_macs(options, fallback_macs, max_stages):
    return choose_stages(options, Cost(fallback_macs), fallback_macs, MacCost(), 0.002, max_stages)


def option(reads, skill, combiner=0, call=0):
    """Its margin grows with a row's ease and its skill, and it errs as a calibrated model would."""
    margin = skill * EASE
    return Option(
        StageCost(Work(reads, combiner), Work({}, call), call > 0),
        margin,
        RNG.random(len(EASE)) < 1 / (1 + np.exp(margin)),
    )


def test_a_cheap_stage_goes_first_and_one_that_does_not_pay_is_dropped():
    strong, cheap, expensive_and_weak = (
        option({0: 10_000}, 200),
        option({1: 500}, 20),
        option({2: 20_000}, 10),
    )
    choice = by_macs([strong, cheap, expensive_and_weak], 1_000_000, max_stages=3)
    assert choice.stages == (1, 0)
    assert (np.diff(choice.thresholds, axis=0)[1:] <= 0).all()
    assert choice.saves[1:].all() and set(choice.answering_stage) == {0, 1, 2}


def test_a_member_already_computed_is_paid_for_once():
    single, ensemble = option({0: 10_000}, 30), option({0: 10_000, 1: 10_000}, 100, combiner=20)
    choice = by_macs([single, ensemble], 1_000_000, max_stages=2)
    assert choice.stages == (0, 1)
    assert costs_in_turn([single.cost, ensemble.cost]) == [(10_000, 0), (10_020, 0)]


def test_the_mean_cost_is_that_of_simulated_batches():
    costs, stage = (
        [Cost(1, 10), Cost(5, 100), Cost(20, 1000)],
        RNG.choice(3, 80_000, p=[0.85, 0.13, 0.02]),
    )
    paid = [(stage.reshape(-1, 8) >= number).sum(1) for number in range(3)]
    total = sum((one.row * rows + one.call * (rows > 0)).sum() for one, rows in zip(costs, paid, strict=True))
    assert mean_cost(costs, stage, 8) == pytest.approx(total / len(stage), rel=0.02)


def test_the_batch_size_decides_whether_a_stage_saves_time():
    def stages(options, fallback, batch_size):
        return choose_stages(
            options, fallback, fallback.mean(1, batch_size), TimeCost(batch_size, torch.zeros(1)), 0.002, 2
        ).stages

    # All the fallback's time is in its call, which a large batch makes whatever a stage answers.
    half = option({0: 1}, 10)
    assert (stages([half], Cost(1, 1000), 1), stages([half], Cost(1, 1000), 256)) == ((0,), ())
    # A stage with an expensive call of its own pays only where many rows share that.
    eager = option({0: 1}, 100, call=1000)
    assert (stages([eager], Cost(100, 100), 1), stages([eager], Cost(100, 100), 256)) == ((), (0,))


def test_no_stage_is_chosen_if_none_is_cheaper_than_the_fallback():
    assert by_macs([option({0: 900}, 3)], 1000, max_stages=2).stages == ()


def test_thresholds_keep_clear_of_the_margins_of_inputs_with_few_values():
    """Only the even levels are seen, each with the rounding that another batch would give it."""
    level = 2 * RNG.integers(1, 12, 5000)
    margin = (level * (1 + 1e-7 * RNG.normal(size=5000))).astype(np.float32)
    stage = Option(StageCost(Work({0: 100})), margin, RNG.random(5000) < np.exp(-level / 2))
    thresholds = by_macs([stage], 100_000, max_stages=1).thresholds
    assert len(thresholds) > 3 and np.abs(thresholds - np.arange(24)).min() > 0.1


@pytest.mark.parametrize(
    ("eager", "alone", "expected"), [(False, 50, (0, 1)), (True, 50, (0,)), (True, 0.5, (1,))]
)
def test_an_exact_copy_stands_in_for_the_fallback_down_to_near_ties(eager, alone, expected):
    margin, unharmed = np.linspace(1, 10, 500), np.zeros(500, bool)
    net = Option(StageCost(Work({0: 1})), margin, unharmed)
    copy = Option(StageCost(Work({1: 60}), eager=eager), margin, unharmed, noise=0.0)
    choice = choose_stages([net, copy], Cost(100), alone, MacCost(), 0.05, 3)
    assert choice.stages == expected and choice.saves[-1]
    assert (choice.thresholds[-1, -1] < 0.01) == (1 in expected)


def test_the_list_begins_with_a_net_that_answers_nothing_in_front_of_a_copy_that_does():
    margin, unharmed = np.linspace(1, 10, 600), np.zeros(600, bool)
    net = Option(StageCost(Work({0: 1})), margin, margin < 1.5)
    copy = Option(StageCost(Work({1: 30})), margin[::-1], unharmed, noise=0.1)
    choice = choose_stages([net, copy], Cost(100), 100, MacCost(), 0.01, 2)
    answered = (margin >= choice.thresholds[:, :1]).mean(1)
    assert choice.stages == (0, 1) and choice.saves.all()
    assert answered[0] == 0 and np.diff(answered).max() < 0.1 and answered[-1] > 0.9


def test_the_parts_of_two_chains_are_never_interleaved():
    def part(reads, answerable):
        margin = np.where(answerable > EASE, 20 - EASE, -np.inf)
        return Option(StageCost(Work(reads), eager=True), margin, np.zeros(len(EASE)))

    # By their own costs, the exit of the second chain would lie between the parts of the first.
    first = [part({0: 100}, 0.3), part({0: 100, 1: 2900}, 0.8)]
    second = [part({2: 900}, 0.6), part({2: 900, 3: 9000}, 0.999)]
    stages = by_macs([*second, *first], 10**6, 4).stages
    assert len(stages) > 1 and list(stages) == [stage for stage in (2, 3, 0, 1) if stage in stages]


def test_the_beam_finds_what_trying_every_sequence_finds(monkeypatch):
    options = [option({number: 40 * 2**number}, 5 * 1.6**number) for number in range(10)]
    found = by_macs(options, 10**5, 3).stages
    monkeypatch.setattr("neuroevo.cascade.choice.BEAM_WIDTH", 10**6)
    assert len(found) == 3 and found == by_macs(options, 10**5, 3).stages

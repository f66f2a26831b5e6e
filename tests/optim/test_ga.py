import json

import numpy as np
import pytest

from neuroevo.core.errors import InputError
from neuroevo.optim.adaptation import Adaptations
from neuroevo.optim.coding import BinaryCoding, BitStrings, RealCoding
from neuroevo.optim.ga import GA, GAConfig

CODINGS = [BinaryCoding([(-3, 3)] * 5), BitStrings([0.5] * 40), RealCoding(np.ones(5), 0.5)]
RULES = ("self_configuration", "adaptive_mutation", "adaptive_size")


def build(coding, seed=0, **settings):
    return GA(coding, GAConfig(**{"population_size": 20} | settings), 10, np.random.default_rng(seed))


def sphere(x):
    return (x.astype(float) ** 2).sum(axis=1)


def advance(ga, generations, f=sphere):
    rows = []
    for _ in range(generations):
        ga.tell(f(ga.ask()))
        rows.append(ga.record())
    return rows


def through_json(state):
    """A round trip that only arrays and strict JSON values survive."""
    arrays = []

    def set_aside(array):
        assert isinstance(array, np.ndarray) and array.dtype != object
        arrays.append(array)
        return {"array": len(arrays) - 1}

    text = json.dumps(state, default=set_aside, allow_nan=False)
    return json.loads(text, object_hook=lambda item: arrays[item["array"]] if "array" in item else item)


@pytest.mark.parametrize("coding", CODINGS)
@pytest.mark.parametrize(("stop", "after_ask"), [(0, False), (5, False), (5, True)])
def test_stopping_and_resuming_changes_nothing(coding, stop, after_ask):
    whole, first = build(coding, local_descent=0.3), build(coding, local_descent=0.3)
    expected = advance(whole, 10)
    rows = advance(first, stop)
    if after_ask:
        first.ask()
    state = first.state_dict()
    advance(first, 2)  # the state must not alias the live search
    second = build(coding, seed=99, local_descent=0.3)
    second.load_state_dict(through_json(state))
    assert rows + advance(second, 10 - stop) == expected
    np.testing.assert_array_equal(second.ask(), whole.ask())


def test_forget_rescores_the_survivors():
    ga = build(CODINGS[2], local_descent=0, adaptations=Adaptations(adaptive_size=False))
    seen = []
    for _ in range(4):
        seen.extend(ga.ask())
        ga.tell(sphere(ga.ask()))
    ga.forget()
    kept = ga.ask()
    np.testing.assert_array_equal(sphere(kept), np.sort(sphere(np.array(seen)))[:20])
    ga.tell(1000 - sphere(kept))
    assert ga.best_loss == 1000 - sphere(kept).max()
    np.testing.assert_array_equal(ga.best, kept[-1])


@pytest.mark.parametrize(("elitism", "survivors"), [(0, 0), (0.1, 2), (1, 20)])
def test_elitism_keeps_that_share_from_worse_offspring(elitism, survivors):
    ga = build(CODINGS[2], elitism=elitism, local_descent=0, adaptations=Adaptations(adaptive_size=False))
    parents = ga.ask()
    ga.tell(np.arange(20))
    ga.tell(np.full(len(ga.ask()), 100))
    assert ga.best_loss == 0
    ga.forget()
    same = (ga.ask() == parents).all(axis=1)
    assert same.tolist() == [True] * survivors + [False] * (20 - survivors)


def test_local_descent_tries_single_changes_and_joins_the_gains():
    ga = build(BitStrings([1.0] * 200), local_descent=0.25, adaptations=Adaptations(adaptive_size=False))
    advance(ga, 1)
    candidates = ga.ask()
    trials = candidates[-5:]
    assert len(candidates) == 20 and (trials.sum(axis=1) == 199).all()
    ga.tell(np.r_[np.full(15, 500), 199, 198, 500, 197, 500])
    np.testing.assert_array_equal(ga.best, trials[3])
    np.testing.assert_array_equal(ga.ask()[-5], trials[0] & trials[1] & trials[3])


@pytest.mark.parametrize("rule", [None, *RULES])
def test_each_switch_moves_its_own_columns_only(rule):
    ga = build(CODINGS[0], adaptations=Adaptations(**{name: name == rule for name in RULES}))
    rows = advance(ga, 30)
    columns = dict(zip(RULES, ["crossover/uniform", "mutation_rate", "population_size"], strict=True))
    for name, column in columns.items():
        assert (len({row[column] for row in rows}) > 1) == (name == rule)
    for group in ("selection/", "crossover/", "mutation/"):
        assert sum(value for key, value in rows[-1].items() if key.startswith(group)) == pytest.approx(1)


def test_self_configuration_finds_the_crossover_for_a_slanted_valley():
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(6, 6)))[0] * np.logspace(0, 3, 6)
    ga = GA(
        BinaryCoding([(-3, 3)] * 6),
        GAConfig(population_size=100, adaptations=Adaptations(adaptive_mutation=True, adaptive_size=True)),
        60,
        np.random.default_rng(0),
    )
    rows = advance(ga, 60, lambda x: sphere((x - 1) @ rotation))
    assert np.mean([row["crossover/differential"] for row in rows]) > 2 / 7


def test_candidates_stay_within_bounds():
    coding = BinaryCoding([(1, 2), (-5, -4)])

    def slope(x):
        assert (x >= [1, -5]).all() and (x <= [2, -4]).all()
        return x[:, 0] - x[:, 1]

    assert advance(build(coding), 40, slope)[-1]["best_loss"] == pytest.approx(5, abs=0.01)


@pytest.mark.parametrize(
    "coding", [BitStrings([0.5]), RealCoding([1.0], 0.5), BinaryCoding([(0, 1)], step=2)]
)
@pytest.mark.parametrize("elitism", [0, 1])
def test_the_smallest_search_runs(coding, elitism):
    ga = build(coding, population_size=2, elitism=elitism)
    assert advance(ga, 30)[-1]["best_loss"] < 0.5 and ga.evaluations == 60


def test_a_long_weight_vector_improves_on_its_start():
    ga = build(RealCoding(np.zeros(20_000), 0.01), population_size=12)
    assert advance(ga, 8, lambda x: x.sum(axis=1))[-1]["best_loss"] < -4


@pytest.mark.parametrize(
    "settings",
    [
        {"population_size": 1},
        {"elitism": 2},
        {"local_descent": -1},
        {"selection": "rank"},
        {"selection": ["rank", "rank"]},
        {"crossover": []},
        {"crossover": ["arithmetic"]},
        {"mutation": ["additive"]},
    ],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        build(CODINGS[1], **settings)

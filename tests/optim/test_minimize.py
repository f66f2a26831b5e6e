import subprocess
import sys

import numpy as np
import pytest

from neuroevo import InputError, minimize
from neuroevo.optim.adaptation import Adaptations
from neuroevo.optim.ga import GAConfig

both_methods = pytest.mark.parametrize("method", ["ga", "cma"])
BOX = [(-5, 5)] * 2


def rastrigin(x):
    return (10 + (x - 1) ** 2 - 10 * np.cos(2 * np.pi * (x - 1))).sum(axis=1)


@both_methods
@pytest.mark.parametrize("budget", [1, 5, 31, 200])
def test_the_budget_is_met_exactly_and_the_best_point_returned(method, budget):
    seen = []

    def spoiling(x):
        seen.extend(x.copy())
        values = rastrigin(x)
        x[:] = 0
        return values.tolist()

    result = minimize(spoiling, BOX, method, max_evaluations=budget)
    assert result.nfev == len(seen) == budget == result.history[-1]["evaluations"]
    values = rastrigin(np.array(seen))
    assert result.fun == values.min() == result.history[-1]["best_loss"]
    np.testing.assert_array_equal(result.x, seen[values.argmin()])


@both_methods
def test_a_function_with_many_minima_is_solved_and_the_target_ends_the_search(method):
    result = minimize(rastrigin, BOX, method, target=1e-8)
    np.testing.assert_allclose(result.x, 1, atol=1e-4)
    assert result.history[-2]["best_loss"] > 1e-8 >= result.fun


@both_methods
@pytest.mark.parametrize("target", [None, 0.3])
def test_a_noisy_function_is_not_reported_at_its_luckiest_value(method, target):
    rng, calls = np.random.default_rng(0), []

    def noisy(x):
        calls.append(len(x))
        return np.square(x).sum(axis=1) + rng.normal(0, 0.5, len(x))

    result = minimize(noisy, BOX, method, 2000, target=target)
    true = np.square(result.x).sum()
    assert true < 0.3 and result.fun == pytest.approx(true, abs=0.3)
    assert result.nfev == sum(calls) and (result.nfev < 2000 if target else result.nfev == 2000)


@both_methods
@pytest.mark.parametrize("budget", [7, 8, 9, 32, 33, 60])
def test_a_small_budget_is_met_exactly_under_noise(method, budget):
    rng = np.random.default_rng(0)
    result = minimize(lambda x: rng.normal(size=len(x)), BOX, method, budget, target=-1)
    assert result.nfev == budget and np.isfinite(result.fun)


@both_methods
def test_ranges_of_very_different_size(method):
    result = minimize(lambda x: rastrigin(x / [1e-6, 1e6]), [(6e-7, 1.3e-6), (6e5, 1.3e6)], method, 1500)
    np.testing.assert_allclose(result.x, [1e-6, 1e6], rtol=1e-4)


@both_methods
@pytest.mark.parametrize("value", [1.0, np.nan])
def test_a_stalled_search_restarts(method, value):
    result = minimize(lambda x: np.full(len(x), value), [(2, 3)], method, max_evaluations=1200)
    assert result.history[-1]["restart"] > 0 and 2 <= result.x[0] <= 3
    np.testing.assert_equal(result.fun, value)


@both_methods
def test_the_seed_decides_the_result(method):
    first, again, other = (minimize(rastrigin, BOX, method, 100, seed).fun for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize(
    "bounds",
    [[], (0, 1), [(1, 0)], [(1, 1)], [(0, np.inf)], [(0, None)], [(0, 1, 2)], [(0, 1), (0,)], "wide"],
)
def test_bad_bounds_are_refused(bounds):
    with pytest.raises(InputError, match="bounds"):
        minimize(rastrigin, bounds)


@both_methods
@pytest.mark.parametrize(
    ("f", "message"),
    [(lambda x: x, r"shape \(\d+, 2\)"), (np.sum, r"shape \(\)"), (lambda x: ["low"] * len(x), "not real")],
)
def test_a_misshapen_objective_is_named(method, f, message):
    with pytest.raises(InputError, match=message):
        minimize(f, BOX, method)


def test_a_function_of_one_point_is_refused_even_when_the_batch_is_square():
    def one_point(x):
        return x[0] ** 2 + x[1] ** 2

    box, config = [(-5, 5)] * 10, GAConfig(population_size=10)
    with pytest.raises(InputError, match="single point"):
        minimize(one_point, box, max_evaluations=100, config=config)
    result = minimize(lambda points: [one_point(x) for x in points], box, max_evaluations=10, config=config)
    assert result.nfev == 10 and result.fun == one_point(result.x)


@pytest.mark.parametrize("figure", ["mutation_rate", "population_size"])
def test_rate_and_size_adapt_only_when_a_config_asks(figure):
    for config in (None, GAConfig(adaptations=Adaptations(adaptive_mutation=True, adaptive_size=True))):
        history = minimize(rastrigin, BOX, max_evaluations=600, config=config).history
        assert (len({row[figure] for row in history}) > 1) == (config is not None)


def test_swapped_arguments_are_refused():
    with pytest.raises(InputError, match="f must be a function"):
        minimize(BOX, rastrigin)


def test_the_result_prints_without_its_history():
    assert len(repr(minimize(rastrigin, BOX, max_evaluations=300))) < 200


@pytest.mark.parametrize(
    "arguments",
    [
        {"method": "newton"},
        {"max_evaluations": 0},
        {"max_evaluations": 2.5},
        {"seed": -1},
        {"target": np.nan},
        {"config": {"population_size": 10}},
        {"config": GAConfig(), "method": "cma"},
    ],
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises(InputError, match=next(iter(arguments))):
        minimize(rastrigin, BOX, **arguments)


def test_the_ga_loads_neither_torch_nor_cma():
    script = (
        "import sys, neuroevo; neuroevo.minimize(lambda x: x[:, 0], [(0, 1)], max_evaluations=50);"
        "assert not {'torch', 'cma'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)

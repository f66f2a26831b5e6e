import pickle

import numpy as np
import pytest

from neuroevo.core.errors import InputError
from neuroevo.optim.cmaes import CMAES


def converge(search, f):
    for _ in range(1000):
        search.tell(f(search.ask()))
        if search.done:
            return search
    pytest.fail("CMA-ES never reported that it was done")


@pytest.mark.parametrize("options", [{}, {"bounds": [(-5, 5)]}, {"diagonal": True}])
def test_one_variable(options):
    search = converge(CMAES([0.0], 3.0, np.random.default_rng(0), **options), lambda x: (x[:, 0] - 2) ** 2)
    np.testing.assert_allclose([search.best, search.mean], 2, atol=1e-5)


def test_a_long_vector_goes_diagonal():
    search = CMAES(np.ones(100_000), 0.1, np.random.default_rng(0), population_size=6)
    before = pickle.dumps(np.random.get_state())  # noqa: NPY002
    for _ in range(5):
        search.tell(search.ask().sum(axis=1))
    assert search.diagonal and search.mean.sum() < 100_000
    assert pickle.dumps(np.random.get_state()) == before  # noqa: NPY002


def test_nan_acts_as_the_worst_loss():
    means = []
    for worst in (np.nan, 1e9):
        search = CMAES(np.zeros(3), 1.0, np.random.default_rng(0), population_size=6)
        search.ask()
        search.tell([worst, 5.0, worst, 4.0, np.inf if np.isnan(worst) else 1e8, -3.0])
        means.append(search.mean)
    np.testing.assert_array_equal(*means)


def test_an_optimum_outside_the_box_is_found_on_its_corner():
    def slope(x):
        assert (x >= [0, -3]).all() and (x <= [1, 5]).all()
        return x[:, 0] - x[:, 1]

    search = converge(CMAES([0.5, 0], 1.0, np.random.default_rng(0), bounds=[(0, 1), (-3, 5)]), slope)
    np.testing.assert_allclose([search.best, search.mean], [[0, 5]] * 2, atol=1e-6)


@pytest.mark.parametrize(
    "change",
    [
        {"mean": []},
        {"mean": [np.nan, 0]},
        {"sigma": 0},
        {"population_size": 1},
        {"bounds": [(1, 2), (1, 2)]},
        {"bounds": [(-1, 1)]},
    ],
)
def test_bad_arguments_are_named(change):
    with pytest.raises(InputError, match=next(iter(change))):
        CMAES(**{"mean": [0, 0], "sigma": 1.0, "rng": np.random.default_rng(0)} | change)

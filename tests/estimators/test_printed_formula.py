import numpy as np
import pytest

from neuroevo import SymbolicRegressor

NUMPY = {name: getattr(np, name) for name in ("sin", "cos", "log", "exp", "tanh", "abs")}
YEARS = np.arange(2000.0, 2026)
A = np.random.default_rng(0).uniform(-2, 2, 60)
WHOLE = np.arange(-9.0, 10)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (YEARS, (YEARS - 2010) ** 3 - 40 * (YEARS - 2010)),
        (1.7e9 + 40 * A, 1.7e9 + 40 * A**2),
        (1e-30 * A, 1e-40 * (A**2 + A)),
        (1e30 * A, 1e40 * (A**2 + A)),
        (A, np.log(abs(A))),
        (WHOLE, np.log(np.maximum(abs(WHOLE), 1))),
        (WHOLE + 9, 3 / np.maximum(WHOLE + 9, 1)),
    ],
)
def test_plain_numpy_evaluates_the_printed_formula_to_the_predictions(x, y):
    model = SymbolicRegressor(max_evaluations=1500, random_state=0).fit(x[:, None], y)
    assert model.score(x[:, None], y) > 0.99
    printed = eval(model.formula_, {"x0": x, **NUMPY})
    assert np.abs(printed - model.predict(x[:, None])).max() < 1e-6 * y.std()


def test_the_rows_of_xor_are_fitted():
    x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    assert SymbolicRegressor(random_state=0).fit(x, y).predict(x) == pytest.approx(y, abs=1e-6)

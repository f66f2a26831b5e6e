from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch

from neuroevo import minimize
from neuroevo.core.errors import InputError
from neuroevo.gp.formula import formula_primitives
from neuroevo.gp.search import GPConfig, TreeSearch
from neuroevo.optim.losses import as_losses


def listed(mark):
    return lambda values, bad: [mark if wrong else value for value, wrong in zip(values, bad, strict=True)]


MARKINGS = {
    "masked array": np.ma.masked_array,
    "masked constant": listed(np.ma.masked),
    "masked scalars": lambda values, bad: list(map(np.ma.masked_array, values, bad)),
    "masked objects": lambda values, bad: np.ma.masked_array(values.astype(object), bad),
    "None": listed(None),
    "objects": lambda values, bad: np.where(bad, None, values),
    "complex": lambda values, bad: values + 1j * bad,
    "NA": listed(pd.NA),
    "nullable series": lambda values, bad: pd.Series(values, dtype="Float64").mask(bad),
    "object series": lambda values, bad: pd.Series(listed(pd.NA)(values, bad), dtype=object),
    "tensor": lambda values, bad: torch.tensor(np.where(bad, np.nan, values), requires_grad=True),
    "tensors": lambda values, bad: listed(None)(torch.tensor(values, requires_grad=True), bad),
}


@pytest.mark.parametrize("mark", MARKINGS.values(), ids=MARKINGS)
def test_a_loss_that_is_marked_invalid_becomes_nan(mark):
    losses = as_losses(mark(np.array([2.0, -5, 0]), np.array([False, True, False])), 3)
    np.testing.assert_array_equal(losses, [2, np.nan, 0])


@pytest.mark.parametrize("method", ["ga", "cma"])
def test_minimize_stays_where_the_function_is_defined(method):
    result = minimize(lambda x: np.ma.sqrt(x[:, 0]), [(-1, 1)], method, 400)
    assert 0 <= result.x[0] < 0.05 and result.fun == np.sqrt(result.x[0])


def test_the_tree_search_ranks_masked_losses_last():
    search = TreeSearch(formula_primitives(2), GPConfig(), np.random.default_rng(0), generations=1)
    trees = search.ask()
    search.tell(np.ma.masked_less(np.arange(len(trees)), len(trees) - 1))
    assert search.best == trees[-1]


def test_any_kind_of_number_is_a_loss():
    assert as_losses([Decimal(1), True, -np.inf], 3).tolist() == [1, 1, -np.inf]
    assert as_losses(torch.ones(1, dtype=torch.bfloat16), 1).tolist() == [1]


@pytest.mark.parametrize("values", [["1", "2"], [None, "2"], [1, [2]], None, [{}, {}], (n for n in (1, 2))])
def test_what_is_no_number_is_refused(values):
    with pytest.raises(InputError, match="Expected one loss"):
        as_losses(values, 2)

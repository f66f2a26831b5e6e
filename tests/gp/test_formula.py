import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from neuroevo.core.errors import InputError
from neuroevo.gp.formula import (
    FUNCTIONS,
    call,
    check_formula,
    constant,
    constants_of,
    count_operations,
    evaluate,
    formula_primitives,
    total,
    variable,
    variables_of,
    weighted_sum,
    with_constants,
)
from neuroevo.gp.operators import Variation
from neuroevo.gp.printing import format_formula
from neuroevo.gp.tree import Node, depth, from_json, to_json

X, Y = variable(0), variable(1)
NAIVE = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b if b else a,
    "log": lambda a: math.log(abs(a)) if a else 0.0,
    "exp": lambda a: math.exp(min(a, 700)),
    **{"sin": math.sin, "cos": math.cos, "tanh": math.tanh, "abs": abs, "min": min, "max": max},
}
seeds = given(seed=st.integers(0, 10**6))
quick = settings(derandomize=True, deadline=None, max_examples=100, database=None)


def random_formula(seed, max_depth=3, functions=tuple(FUNCTIONS)):
    variation = Variation(formula_primitives(2, functions), max_depth, np.random.default_rng(seed))
    return variation.initial_tree("half_and_half", max_depth)


def interpret(nodes, row):
    symbol, arity, value = next(nodes)
    if arity:
        return NAIVE[symbol](*[interpret(nodes, row) for _ in range(arity)])
    return row[value] if symbol == "variable" else value


@quick
@seeds
def test_arrays_and_tensors_match_a_naive_interpreter(seed):
    tree, rows = random_formula(seed), [(0.0, 0.0), (0.5, -1.25), (-0.75, 0.0), (1.0, 1.0)]
    expected = pytest.approx([interpret(iter(tree), row) for row in rows], rel=1e-6, abs=1e-9)
    assert evaluate(tree, np.array(rows).T).tolist() == expected
    assert evaluate(tree, torch.tensor(rows, dtype=torch.float64).T).tolist() == expected


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@quick
@seeds
def test_formulas_are_closed_and_keep_the_type(dtype, seed):
    limits = np.finfo(dtype)
    extremes = np.array([0, 1, -1, limits.max, limits.min, limits.smallest_subnormal], dtype=dtype)
    grid = np.stack(np.meshgrid(extremes, extremes))
    tree = random_formula(seed, max_depth=5)
    for result in (evaluate(tree, grid), evaluate(tree, torch.from_numpy(grid)).numpy()):
        assert result.shape == (6, 6) and result.dtype == dtype and np.isfinite(result).all()


def test_a_constant_too_large_for_the_type_saturates():
    for ones in (np.ones((1, 2), np.float32), torch.ones(1, 2)):
        assert evaluate(call("sub", constant(1e300), constant(1e300)), ones).tolist() == [0, 0]


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_many_sets_of_constants_in_one_pass(convert):
    tree = call("sub", call("mul", constant(9), X), constant(9))
    result = evaluate(tree, convert([[[1.0, 2.0]]]), np.array([[2.0, 1.0], [3.0, 0.0]]))
    assert result.tolist() == [[[1, 3]], [[3, 6]]]
    assert evaluate(X, convert([[1.0, 2.0]]), np.empty((3, 0))).shape == (3, 2)


def test_results_stay_on_the_variables_device():
    members = [torch.empty(5, 3, device="meta")] * 2
    tree = call("max", constant(1), call("div", X, call("log", constant(2))))
    assert evaluate(tree, members).device.type == "meta"
    assert evaluate(tree, members, np.ones((4, 2))).shape == (4, 5, 3)


def test_printing():
    tree = weighted_sum([call("mul", X, call("sin", Y)), call("sub", X, Y)], [0.123456, -2])
    assert format_formula(tree, ["net1", "net2"]) == "0.123456*net1*sin(net2) - 2*(net1 - net2)"
    assert (
        format_formula(call("div", X, call("mul", Y, constant(-1))), variables=np.ones((2, 1)))
        == "x0/(x1*(-1))"
    )
    assert format_formula(call("div", X, Y), ["a b", "class"]) == "`a b`/(`class` + (`class` == 0))"


@quick
@seeds
def test_the_printed_formula_means_what_the_tree_does(seed):
    tree = random_formula(seed, 4, ("add", "sub", "mul", "div", "log", "sin", "max"))
    plain = {"log": math.log, "sin": math.sin}
    for row in ((0.7, -1.3), (0.0, 2.0)):
        printed = eval(format_formula(tree, digits=17), {"x0": row[0], "x1": row[1], **plain})
        assert printed == pytest.approx(evaluate(tree, np.array(row)[:, None])[0], rel=1e-6, abs=1e-9)


@quick
@seeds
def test_json_round_trip(seed):
    tree = random_formula(seed)
    loaded = from_json(json.loads(json.dumps(to_json(tree))))
    check_formula(loaded, 2)
    assert loaded == tree


@pytest.mark.parametrize(
    "tree", [variable(2), constant(math.nan), (Node("pow", 2), *X, *Y), (Node("add", 1), *X)]
)
def test_what_is_not_a_formula_is_refused(tree):
    with pytest.raises(InputError, match="cannot be part of a formula"):
        check_formula(tree, 2)


def test_counting_and_constants():
    tree = call("add", call("mul", call("cos", constant(2)), Y), call("sin", call("sub", Y, constant(3))))
    assert (count_operations(tree), count_operations(X), count_operations(constant(1))) == (4, 0, 0)
    assert variables_of(tree) == [1]
    assert constants_of(tree).tolist() == [2, 3]
    assert format_formula(with_constants(tree, [4, 5])) == "cos(4)*x1 + sin(x1 - 5)"
    assert depth(total([X] * 8)) == 3

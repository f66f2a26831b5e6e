"""Trees as arithmetic formulas over variables and constants, evaluated on NumPy arrays or torch tensors."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from neuroevo.core.errors import InputError, check_choice, check_range
from neuroevo.gp.operators import pick
from neuroevo.gp.tree import Node, Primitives, Tree, check_tree, fold

Array = Any  # a numpy array or a torch tensor; torch is imported only when a tensor arrives
VARIABLE = "variable"
CONSTANT = "constant"


class Function(NamedTuple):
    arity: int
    apply: Callable[..., Array]  # takes the module numpy or torch, and then the arguments


# Finite arguments never give NaN, and `evaluate` clamps overflow, so every formula has a finite value.
# Only an exact zero is protected: a threshold would break data that is measured in small units.
FUNCTIONS = {
    "add": Function(2, lambda _, a, b: a + b),
    "sub": Function(2, lambda _, a, b: a - b),
    "mul": Function(2, lambda _, a, b: a * b),
    "div": Function(2, lambda _, a, b: a / (b + (b == 0))),
    "sin": Function(1, lambda module, a: module.sin(a)),
    "cos": Function(1, lambda module, a: module.cos(a)),
    "log": Function(1, lambda module, a: module.log(abs(a) + (a == 0))),
    "exp": Function(1, lambda module, a: module.exp(a)),
    "tanh": Function(1, lambda module, a: module.tanh(a)),
    "abs": Function(1, lambda _, a: abs(a)),
    "min": Function(2, lambda module, a, b: module.minimum(a, b)),
    "max": Function(2, lambda module, a, b: module.maximum(a, b)),
}
DEFAULT_FUNCTIONS = ("add", "sub", "mul", "div", "sin", "cos", "log")
_CONSTANT_CHANCE = 0.25  # the probability that a random leaf is a constant


def variable(index: int) -> Tree:
    """Return the formula that is just the variable with this number."""
    return (Node(VARIABLE, 0, int(index)),)


def constant(value: float) -> Tree:
    """Return the formula that is just this constant."""
    return (Node(CONSTANT, 0, float(value)),)


def call(name: str, *arguments: Tree) -> Tree:
    """Return the formula `name(*arguments)`, where `name` is a key of `FUNCTIONS`."""
    check_choice("A formula's function", name, FUNCTIONS)
    if len(arguments) != FUNCTIONS[name].arity:
        raise InputError(f"{name} takes {FUNCTIONS[name].arity} arguments, not {len(arguments)}.")
    return sum(arguments, (Node(name, len(arguments)),))


def total(terms: Sequence[Tree]) -> Tree:
    """Return the sum of one or more terms, as a balanced tree so that it uses little of the depth limit."""
    half = len(terms) // 2
    return call("add", total(terms[:half]), total(terms[half:])) if half else terms[0]


def weighted_sum(terms: Sequence[Tree], weights: Sequence[float] | np.ndarray) -> Tree:
    """Return the formula that multiplies each term by its weight and adds the products."""
    return total([call("mul", constant(weight), term) for term, weight in zip(terms, weights, strict=True)])


def formula_primitives(n_variables: int, functions: Sequence[str] = DEFAULT_FUNCTIONS) -> Primitives:
    """Return the primitives for formulas over constants and the variables 0 to `n_variables - 1`."""
    check_range("The number of variables", n_variables, 1)
    for name in functions:
        check_choice("Each of functions", name, FUNCTIONS)
    nodes = tuple(Node(name, function.arity) for name, function in FUNCTIONS.items() if name in functions)
    draw_leaf = partial(_draw_leaf, n_variables)
    return Primitives(functions=nodes, draw_leaf=draw_leaf, vary_leaf=partial(_vary_leaf, n_variables))


def _draw_leaf(n_variables: int, generator: np.random.Generator) -> Node:
    if generator.random() < _CONSTANT_CHANCE:
        return Node(CONSTANT, 0, generator.normal(0, 3))
    return Node(VARIABLE, 0, pick(range(n_variables), generator))


def _vary_leaf(n_variables: int, leaf: Node, generator: np.random.Generator) -> Node:
    if leaf.symbol == CONSTANT and generator.random() < 0.5:
        return Node(CONSTANT, 0, leaf.value * math.exp(generator.normal(0, 0.5)))
    return _draw_leaf(n_variables, generator)


def check_formula(tree: Tree, n_variables: int) -> None:
    """Raise `InputError` unless the tree, which may come from a file, is a formula over these variables."""
    check_tree(tree)
    for node in tree:
        if node.symbol == VARIABLE:
            valid = node.arity == 0 and isinstance(node.value, int) and 0 <= node.value < n_variables
        elif node.symbol == CONSTANT:
            valid = node.arity == 0 and isinstance(node.value, int | float) and math.isfinite(node.value)
        else:
            valid = node.symbol in FUNCTIONS and node.arity == FUNCTIONS[node.symbol].arity
        if not valid:
            raise InputError(f"{node} cannot be part of a formula over {n_variables} variables.")


def constants_of(tree: Tree) -> np.ndarray:
    """Return the formula's C constants as an array, from left to right."""
    return np.array([node.value for node in tree if node.symbol == CONSTANT], dtype=np.float64)


def with_constants(tree: Tree, values: Sequence[float] | np.ndarray) -> Tree:
    """Return the formula with other constants, which are given in the order of `constants_of`."""
    remaining = iter(values)
    return tuple(constant(next(remaining))[0] if node.symbol == CONSTANT else node for node in tree)


def variables_of(tree: Tree) -> list[int]:
    """Return the sorted numbers of the variables that the formula reads."""
    return sorted({node.value for node in tree if node.symbol == VARIABLE})


def count_operations(tree: Tree) -> int:
    """Count the function calls for each element of the result, except those on constants alone."""

    def visit(node: Node, arguments: list[int | None]) -> int | None:
        varying = [count for count in arguments if count is not None]
        if varying:
            return 1 + sum(varying)
        return 0 if node.symbol == VARIABLE else None  # None marks a subtree without variables

    return fold(tree, visit) or 0


def evaluate(tree: Tree, variables: Array, constants: np.ndarray | None = None) -> Array:
    """Compute the formula at every element. The result is finite wherever the variables are.

    Args:
        tree: the formula.
        variables: [V, ...] floats, or a sequence of V arrays of one shape; numpy, or torch on any device.
        constants: [P, C] other values for the constants, all tried in one pass.

    Returns:
        [...], or [P, ...] with `constants`, of the variables' type. It may be a view of them.
    """
    like = variables[0]
    if isinstance(like, np.ndarray | np.generic):
        # Overflow is rare and clamping doubles the cost, so the first try is without it.
        try:
            return evaluate_plainly(tree, variables, constants)
        except FloatingPointError:
            with np.errstate(over="ignore", under="ignore"):
                return _interpret(tree, variables, constants, np, saturate=True)
    import torch

    return _interpret(tree, variables, constants, torch, saturate=True)


def evaluate_plainly(tree: Tree, variables: Array, constants: np.ndarray | None = None) -> np.ndarray:
    """Do what `evaluate` does for NumPy arrays, but raise `FloatingPointError` on overflow."""
    with np.errstate(over="raise", under="ignore"):
        return _interpret(tree, variables, constants, np, saturate=False)


def _interpret(
    tree: Tree, variables: Array, constants: np.ndarray | None, module: Any, saturate: bool
) -> Array:
    like = variables[0]
    shape = tuple(like.shape)
    largest = float(module.finfo(like.dtype).max) if saturate else math.inf
    columns = []
    if constants is not None:
        table = module.asarray(constants.T.clip(-largest, largest), dtype=like.dtype, device=like.device)
        columns = [column.reshape(-1, *[1] * len(shape)) for column in table]
        shape = (len(constants), *shape)
    scalar = like.dtype.type if module is np else partial(like.new_full, ())

    stack: list[Array] = []
    for symbol, arity, value in reversed(tree):
        if arity:
            apply = FUNCTIONS[symbol].apply
            result = apply(module, stack.pop(), stack.pop()) if arity == 2 else apply(module, stack.pop())
            stack.append(result.clip(-largest, largest) if saturate else result)
        elif symbol == VARIABLE:
            stack.append(variables[value])
        else:
            stack.append(columns.pop() if columns else scalar(min(max(value, -largest), largest)))
    return stack[0] if stack[0].shape == shape else module.broadcast_to(stack[0], shape)

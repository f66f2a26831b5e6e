"""Printing a formula as text that computes the same values as the tree."""

import keyword
from collections.abc import Sequence

import numpy as np

from neuroevo.gp.formula import CONSTANT, VARIABLE, constants_of, evaluate, variables_of, with_constants
from neuroevo.gp.tree import Tree, children, subtree

_SUM, _PRODUCT, _ATOM = range(3)  # how tightly an expression binds
FLOAT32_DIGITS = 9  # significant digits that always give the same number back
FLOAT64_DIGITS = 17
_LEAST_DIGITS = 6


def format_formula(
    tree: Tree,
    names: Sequence[str] | None = None,
    digits: int = FLOAT32_DIGITS,
    variables: np.ndarray | None = None,
) -> str:
    """Write the formula in Python's notation, such as `0.5*net1*sin(net2) - 2*net3`.

    Variables are x0, x1, ... unless named, and constants are rounded to `digits` significant digits.
    A name that is not an identifier is put in backticks, as in `pandas.eval`. The protection against zero,
    `+ (b == 0)`, is written for each divisor and each logarithm's argument, unless that stays on one side of
    zero over the rows of `variables` [V, N].
    """

    def may_be_zero(part: Tree) -> bool:
        if variables is None and variables_of(part):
            return True
        values = evaluate(part, np.zeros((1, 1)) if variables is None else variables)
        return bool(values.min() <= 0 <= values.max())

    def text_of(part: Tree, needed: int = _SUM, in_order: bool = True) -> str:
        text, binding = visit(part, in_order)
        return text if binding >= needed else f"({text})"

    def visit(part: Tree, in_order: bool) -> tuple[str, int]:
        """Return the text of a subtree and how tightly it binds.

        With `in_order`, brackets keep the tree's order of operations. A function's argument needs that,
        because the function can magnify a difference in rounding without limit.
        """
        symbol, _, value = part[0]
        if symbol == VARIABLE:
            name = f"x{value}" if names is None else str(names[value])
            return (name if name.isidentifier() and not keyword.iskeyword(name) else f"`{name}`"), _ATOM
        if symbol == CONSTANT:
            return repr(_rounded(value, digits)).removesuffix(".0"), _ATOM
        arguments = [subtree(part, start) for start in children(part, 0)]
        first = arguments[0]
        last = arguments[-1]
        if symbol in ("add", "sub"):
            right = text_of(last, _PRODUCT if symbol == "sub" or in_order else _SUM, in_order)
            negative = right.startswith("-")
            sign = "-" if negative != (symbol == "sub") else "+"
            return f"{text_of(first, _SUM, in_order)} {sign} {right[negative:]}", _SUM
        if symbol in ("mul", "div"):
            # A sum within a product may cancel, which magnifies rounding too.
            left = text_of(first, _PRODUCT, in_order or first[0].symbol in ("add", "sub"))
            if symbol == "div" and may_be_zero(last):
                return f"{left}/({text_of(last)} + ({text_of(last)} == 0))", _PRODUCT
            strict = in_order or symbol == "div"
            right = text_of(last, _ATOM if strict else _PRODUCT, strict or last[0].symbol in ("add", "sub"))
            right = f"({right})" if right.startswith("-") else right
            if symbol == "mul" and left in ("1", "-1"):
                return left[:-1] + right, _PRODUCT
            return f"{left}{'*' if symbol == 'mul' else '/'}{right}", _PRODUCT
        inside = ", ".join(map(text_of, arguments))
        if symbol == "log":
            inside = f"abs({inside})" + f" + ({inside} == 0)" * may_be_zero(first)
        return f"{symbol}({inside})", _ATOM

    return text_of(tree, in_order=False)


def with_short_constants(tree: Tree, variables: np.ndarray, tolerance: float) -> Tree:
    """Round each constant to as few digits as possible, but at least six.

    The formula's value on each row of `variables`, `[V, N]`, stays within `tolerance`.
    """
    exact = evaluate(tree, variables)
    constants = constants_of(tree)
    for index, value in enumerate(constants.tolist()):
        trials = np.tile(constants, (FLOAT64_DIGITS + 1 - _LEAST_DIGITS, 1))
        trials[:, index] = [_rounded(value, digits) for digits in range(_LEAST_DIGITS, FLOAT64_DIGITS + 1)]
        with np.errstate(over="ignore"):
            close = np.abs(evaluate(tree, variables, trials) - exact).max(axis=1) <= tolerance
        constants = trials[close.argmax() if close.any() else -1]
    return with_constants(tree, constants)


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")

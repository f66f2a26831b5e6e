"""Formulas as text that evaluates to what the formula does."""

import keyword
from collections.abc import Sequence

import numpy as np

from neuroevo.gp.formula import CONSTANT, VARIABLE, constants_of, evaluate, variables_of, with_constants
from neuroevo.gp.tree import Tree, children, subtree

_SUM, _PRODUCT, _ATOM = range(3)  # how tightly an expression binds
FLOAT32_DIGITS, FLOAT64_DIGITS = 9, 17  # significant digits that always give the same number back
_LEAST_DIGITS = 6


def format_formula(
    tree: Tree,
    names: Sequence[str] | None = None,
    digits: int = FLOAT32_DIGITS,
    variables: np.ndarray | None = None,
) -> str:
    """The formula in Python's notation, such as `0.5*net1*sin(net2) - 2*net3`.

    Variables are x0, x1, ... unless named, and constants are rounded to `digits` significant digits.
    A name that is no identifier stands in backticks, as in `pandas.eval`. A divisor or a logarithm's argument
    gets its guard, `+ (b == 0)`, unless it stays on one side of zero over the rows of `variables` [V, N].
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
        """A function can magnify rounding without limit, so its argument is computed `in_order`."""
        symbol, _, value = part[0]
        if symbol == VARIABLE:
            name = f"x{value}" if names is None else str(names[value])
            return (name if name.isidentifier() and not keyword.iskeyword(name) else f"`{name}`"), _ATOM
        if symbol == CONSTANT:
            return repr(_rounded(value, digits)).removesuffix(".0"), _ATOM
        arguments = [subtree(part, start) for start in children(part, 0)]
        first, last = arguments[0], arguments[-1]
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
    """Each constant with the fewest digits, from six, that keep every row's value within `tolerance`."""
    exact, constants = evaluate(tree, variables), constants_of(tree)
    for index, value in enumerate(constants.tolist()):
        trials = np.tile(constants, (FLOAT64_DIGITS + 1 - _LEAST_DIGITS, 1))
        trials[:, index] = [_rounded(value, digits) for digits in range(_LEAST_DIGITS, FLOAT64_DIGITS + 1)]
        with np.errstate(over="ignore"):
            close = np.abs(evaluate(tree, variables, trials) - exact).max(axis=1) <= tolerance
        constants = trials[close.argmax() if close.any() else -1]
    return with_constants(tree, constants)


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")

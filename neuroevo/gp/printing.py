"""Formulas as text."""

from collections.abc import Sequence

from neuroevo.gp.formula import CONSTANT, VARIABLE
from neuroevo.gp.tree import Node, Tree, fold

_SUM, _PRODUCT, _ATOM = range(3)  # how tightly an expression binds


def format_formula(tree: Tree, names: Sequence[str] | None = None, digits: int = 4) -> str:
    """The formula in Python's notation, such as `0.5*net1*sin(net2) - 2*net3`.

    Variables are x0, x1, ... unless named, and constants are rounded to `digits` significant digits.
    A name that is no identifier stands in backticks, as in `pandas.eval`.
    """

    def visit(node: Node, arguments: list[tuple[str, int]]) -> tuple[str, int]:
        if node.symbol == VARIABLE:
            name = f"x{node.value}" if names is None else str(names[node.value])
            return (name if name.isidentifier() else f"`{name}`"), _ATOM
        if node.symbol == CONSTANT:
            return f"{node.value:.{digits}g}", _ATOM
        if node.symbol in ("add", "sub"):
            left, right = arguments[0][0], _bracket(arguments[1], _PRODUCT if node.symbol == "sub" else _SUM)
            negative = right.startswith("-")
            sign = "-" if negative != (node.symbol == "sub") else "+"
            return f"{left} {sign} {right[negative:]}", _SUM
        if node.symbol in ("mul", "div"):
            left = _bracket(arguments[0], _PRODUCT)
            right = _bracket(arguments[1], _ATOM if node.symbol == "div" else _PRODUCT)
            right = f"({right})" if right.startswith("-") else right
            if node.symbol == "mul" and left in ("1", "-1"):
                return left[:-1] + right, _PRODUCT
            return f"{left}{'*' if node.symbol == 'mul' else '/'}{right}", _PRODUCT
        return f"{node.symbol}({', '.join(text for text, _ in arguments)})", _ATOM

    return fold(tree, visit)[0]


def _bracket(expression: tuple[str, int], needed: int) -> str:
    text, binding = expression
    return text if binding >= needed else f"({text})"

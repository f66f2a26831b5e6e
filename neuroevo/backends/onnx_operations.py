"""Translating activations and formulas into ONNX operators.

Each operation is a list of steps in `nets/operations.py`: Python expressions in `a` and `b`, from which all
back ends are generated.
"""

import ast
from collections.abc import Sequence

from neuroevo.backends.c_text import LARGEST
from neuroevo.backends.onnx_builder import Builder
from neuroevo.gp.formula import CONSTANT, VARIABLE, variables_of
from neuroevo.gp.tree import Node, Tree, fold
from neuroevo.nets.operations import ACTIVATIONS, FUNCTION_CODES, FUNCTIONS, OPERATIONS, SATURATE, UNIT

# Python's operators whose names differ in ONNX.
RENAMED = {"Mult": "Mul", "Lt": "Less", "LtE": "LessOrEqual", "Gt": "Greater", "Eq": "Equal"}
# The steps that are a single ONNX operator, each with that operator's operands after `a`.
SINGLE: dict[str, tuple[str, *tuple[float | str, ...]]] = {
    ACTIVATIONS["relu"][0]: ("Relu",),
    ACTIVATIONS["sigmoid"][0]: ("Sigmoid",),
    ACTIVATIONS["ramp"][0]: ("Clip", 0.0, 1.0),
    UNIT: ("Clip", -1.0, 1.0),
    SATURATE: ("Clip", -LARGEST, LARGEST),
    FUNCTIONS["min"]: ("Min", "b"),
    FUNCTIONS["max"]: ("Max", "b"),
}


def operated(op: Builder, code: int, a: str, b: str = "") -> str:
    """Apply the operation `OPERATIONS[code]` to the values `a` and `b`, and return the result."""

    def value(node: ast.AST) -> str:
        match node:
            case ast.Name(name):
                return a if name == "a" else b
            case ast.Constant(int(number)):
                return op.constant(float(number))
            case ast.UnaryOp(ast.USub(), operand):
                return op("Neg", value(operand))
            case ast.Call(ast.Name(function), arguments):
                return op(function.capitalize(), *map(value, arguments))
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return op(RENAMED.get(name := type(operator).__name__, name), value(left), value(right))
        raise NotImplementedError(ast.unparse(node))

    for step in OPERATIONS[code]:
        if step in SINGLE:
            a = op(SINGLE[step][0], a, *(b if operand == "b" else operand for operand in SINGLE[step][1:]))
        else:
            a = value(ast.parse(step, mode="eval").body)
    return a


def run_formula(op: Builder, formula: Tree, variables: Sequence[str]) -> str:
    """Evaluate `formula` on the values in `variables`. The result has the shape of a variable."""

    def visit(node: Node, arguments: list[str]) -> str:
        if node.symbol == VARIABLE:
            return variables[node.value]
        if node.symbol == CONSTANT:
            return op.constant(min(max(float(node.value), -LARGEST), LARGEST))
        return operated(op, FUNCTION_CODES[node.symbol], *arguments)

    result = fold(formula, visit)
    return result if variables_of(formula) else op("Expand", result, op("Shape", variables[0]))

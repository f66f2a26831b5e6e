"""The ONNX operators that decide whether a stage may answer a row: range check, margin and threshold.

Results are floats, in which 0 means "passes". Booleans are avoided, because onnxruntime is slow on them.
"""

import math

import numpy as np

from neuroevo.backends.c_text import LARGEST
from neuroevo.backends.onnx_builder import Builder
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import StageSpec

MANY_VALUES = 256  # from this row size on, reading the values takes longer than starting more operators


def veto(op: Builder, x: str, guard: Guard, n_values: int) -> str:
    """Return `[N, 1]`: 0 for the rows of `[N, n_values]` that pass the range check, and NaN for the others.

    The NaN is the square root of a negative number. Added to a stage's outputs, it stops the stage from
    answering.
    """
    low, high = guard.low.cpu().numpy(), guard.high.cpu().numpy()
    if len(low) == 1 and n_values >= MANY_VALUES and max(-low[0], high[0]) < LARGEST / 2 / n_values:
        # Reductions make no large tensor. A runtime's Min and Max may skip NaN, so the sum is added too.
        least, most, total = (op(f"Reduce{kind}", x, [1]) for kind in ("Min", "Max", "Sum"))
        x = op("Add", op("Concat", least, most, axis=1), op("Sub", total, total))
    nearest = op("Min", op("Max", x, low), high) if len(low) > 1 else op("Clip", x, low[0], high[0])
    excess = op("ReduceSum", op("Abs", op("Sub", x, nearest)), [1])
    return op("Sqrt", op("Neg", excess))


def scores_and_margin(op: Builder, outputs: str, n_outputs: int, n_classes: int) -> tuple[str, str]:
    """Return the `[N, classes]` scores without the "don't know" output, and `[N, 1]` margins.

    The margin is NaN for a regression, and for a row whose outputs are not finite.
    """
    if not n_classes:
        return outputs, op("Add", outputs, math.nan)
    scores, *unknown = op.split(outputs, [n_classes, 1]) if n_outputs > n_classes else [outputs]
    top, _ = op.several(2, "TopK", scores, [2])
    if unknown:  # "don't know" can be the runner-up, but never the best class
        best, second = op.split(top, [1, 1])
        top = op("Concat", best, op("Max", second, *unknown), axis=1)
    # A runtime's TopK may skip NaN.
    return scores, op("Gemm", top, np.array([[1.0], [-1.0]]), nan_unless_finite(op, outputs, n_outputs))


def doubt(op: Builder, spec: StageSpec, outputs: str, margin: str, signature: Signature) -> str:
    """Return `[N, 1]`: 0 for the rows that the stage answers, and anything else for those that it defers."""
    if not signature.classes:
        return nan_unless_finite(op, outputs, 1)
    short = shortfall(op, margin, spec.threshold)
    if not spec.min_margin:
        return short
    _, lead = scores_and_margin(op, op("Sigmoid", outputs), signature.n_outputs, len(signature.classes))
    return op("Add", op("Abs", short), op("Abs", shortfall(op, lead, spec.min_margin)))


def shortfall(op: Builder, value: str, least: float) -> str:
    """Return 0 where `value` is finite and at least `least`, and something else elsewhere."""
    if least > LARGEST:
        return op("Add", value, math.nan)
    return op("Sub", op("Clip", value, max(float(least), -LARGEST), LARGEST), value)


def nan_unless_finite(op: Builder, matrix: str, width: int) -> str:
    """Return `[N, 1]`: 0 for a finite row and NaN otherwise, by multiplying the row with zeros."""
    return op("MatMul", matrix, np.zeros((width, 1)))

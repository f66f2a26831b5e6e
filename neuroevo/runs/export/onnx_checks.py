"""In ONNX, whether a stage may answer a row: the guard, the margin and the threshold."""

import math

import numpy as np

from neuroevo.backends.onnx_builder import Builder
from neuroevo.backends.onnx_operations import LARGEST
from neuroevo.cascade.guard import Guard
from neuroevo.cascade.signature import Signature
from neuroevo.cascade.stage import StageSpec

MANY_VALUES = 256  # from this size of input on, passes over it take longer than starting operators


def veto(op: Builder, x: str, guard: Guard, n_values: int) -> str:
    """`[N, 1]`: 0 inside the guard, and outside it NaN, as the root of a negative number."""
    low, high = guard.low.cpu().numpy(), guard.high.cpu().numpy()
    if len(low) == 1 and n_values >= MANY_VALUES and max(-low[0], high[0]) < LARGEST / 2 / n_values:
        # These three passes write nothing. A runtime's extremes may skip NaN, which the sum keeps.
        least, most, total = (op(f"Reduce{kind}", x, [1]) for kind in ("Min", "Max", "Sum"))
        x = op("Add", op("Concat", least, most, axis=1), op("Sub", total, total))
    nearest = op("Min", op("Max", x, low), high) if len(low) > 1 else op("Clip", x, low[0], high[0])
    excess = op("ReduceSum", op("Abs", op("Sub", x, nearest)), [1])
    return op("Sqrt", op("Neg", excess))


def scores_and_margin(op: Builder, outputs: str, n_outputs: int, n_classes: int) -> tuple[str, str]:
    """The scores without "don't know", and the `[N, 1]` margins."""
    if not n_classes:
        return outputs, op("Add", outputs, math.nan)
    scores, *unknown = op.split(outputs, [n_classes, 1]) if n_outputs > n_classes else [outputs]
    top, _ = op.several(2, "TopK", scores, [2])
    if unknown:  # a rival, but never the best
        best, second = op.split(top, [1, 1])
        top = op("Concat", best, op("Max", second, *unknown), axis=1)
    # A runtime's TopK may skip NaN.
    return scores, op("Gemm", top, np.array([[1.0], [-1.0]]), nan_unless_finite(op, outputs, n_outputs))


def doubt(op: Builder, spec: StageSpec, outputs: str, margin: str, signature: Signature) -> str:
    """`[N, 1]`: zero where the stage answers."""
    if not signature.classes:
        return nan_unless_finite(op, outputs, 1)
    short = _shortfall(op, margin, spec.threshold)
    if not spec.min_margin:
        return short
    _, lead = scores_and_margin(op, op("Sigmoid", outputs), signature.n_outputs, len(signature.classes))
    return op("Add", op("Abs", short), op("Abs", _shortfall(op, lead, spec.min_margin)))


def _shortfall(op: Builder, value: str, least: float) -> str:
    """Zero only where `value` is finite and at least `least`."""
    if least > LARGEST:
        return op("Add", value, math.nan)
    return op("Sub", op("Clip", value, max(float(least), -LARGEST), LARGEST), value)


def nan_unless_finite(op: Builder, matrix: str, width: int) -> str:
    """`[N, 1]`: 0 for a finite row, since only a finite number times 0 is 0."""
    return op("MatMul", matrix, np.zeros((width, 1)))

"""The whole cascade as one ONNX model.

Each later model stands inside an `If` of the one before. It gets only the deferred rows, and a batch with
none of them never enters it. A small batch's time goes mostly into starting operators, so they are few.
"""

import json
import math
from collections.abc import Callable, Sequence
from functools import cache
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper
from torch import nn

from neuroevo.backends.onnx_builder import IR_VERSION, OPSET, Builder
from neuroevo.backends.onnx_modules import exported_module, run_module
from neuroevo.backends.onnx_networks import pooled, run_graphs
from neuroevo.backends.onnx_operations import LARGEST, run_formula
from neuroevo.cascade.group import ModelGroup
from neuroevo.cascade.models.protocol import is_external
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.stage import StageSpec

PRODUCER = "neuroevo"
MANY_VALUES = 256  # from this size of input on, passes over it take longer than starting operators
FLOAT, DOUBLE, INTEGER = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT64
Take = Callable[[str], str]  # from a value to its chosen rows


class Arriving(NamedTuple):
    """What the rows that reach a stage bring along."""

    x: str | None  # flattened; None if only graphs follow
    features: str  # `x` itself without pooling
    veto: str  # the guard's verdict, which is added to the outputs
    known: dict[int, str]  # the outputs of the members that have run


def to_onnx(cascade: Cascade) -> ModelProto:
    """A model from float32 `x` `[N, *shape]` to the fields of `cascade.predict(x)`.

    They are `label`, `stage`, `margin` and `scores`; in regression, `value` and `stage`.
    """
    router, signature = _Router(cascade), cascade.signature
    graph = router.graph()
    opsets = {"": OPSET} | {one.domain: one.version for part in router.exported for one in part.opset_import}
    functions = {(one.domain, one.name): one for part in router.exported for one in part.functions}
    model = helper.make_model(
        graph,
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid(domain, number) for domain, number in opsets.items()],
        functions=list(functions.values()),
        producer_name=PRODUCER,
        producer_version=version("neuroevo"),
    )
    names = {
        "classes": cascade.classes,
        "stages": [stage.name for stage in cascade.stages],
        "features": signature.encoding.features if signature.encoding else (),
    }
    helper.set_model_props(model, {key: json.dumps(value) for key, value in names.items() if value})
    return model


class _Router:
    """A row's result is its scores, its margin and its stage, in one matrix that is merged in one step.

    The stage is one more than the fallback's where no model answers.
    """

    def __init__(self, cascade: Cascade) -> None:
        self.cascade, self.signature, self.n_classes = cascade, cascade.signature, len(cascade.classes)
        self.width, self.last = max(self.n_classes, 1), len(cascade.stages)
        self.exported: list[ModelProto] = []  # the modules that PyTorch's exporter has given
        # The raw rows go along for as long as a model may still read them.
        self.keeps_raw = cascade.fallback is not None or any(map(is_external, cascade.modules()))

    def graph(self) -> GraphProto:
        op = Builder()
        # An empty batch enters no model, as TopK on zero rows kills the process in onnxruntime 1.30.
        some, none = op.branch(), op.branch()
        nothing = none.constant(np.zeros((0, self.width + 2)))
        results = self._if_any(op, "x", (some, self._from_start(some)), (none, none("Identity", nothing)))
        outputs = []
        for name, (value, kind, shape) in self._fields(op, results).items():
            op.nodes.append(helper.make_node("Identity", [value], [name]))
            outputs.append(helper.make_tensor_value_info(name, kind, ["N", *shape]))
        inputs = [helper.make_tensor_value_info("x", FLOAT, ["N", *self.signature.shape])]
        return op.graph("cascade", inputs, outputs)

    def _from_start(self, op: Builder) -> str:
        flat = op("Flatten", "x", axis=1)
        x = flat if self.keeps_raw else None
        if not self.cascade.stages:
            return self._from_fallback(op, x, op.filled(np.full(self.width + 1, np.nan), flat))
        pooling = self.signature.pooling
        features = pooled(op, "x", pooling, self.signature.shape[1:]) if pooling else flat
        # The guard only vetoes answers. Taking out the rare rows outside it would copy the rest.
        return self._from_stage(op, 0, Arriving(x, features, self._guard(op, flat), {}))

    def _fields(self, op: Builder, results: str) -> dict[str, tuple[str, int, list[int]]]:
        """Each output's value, its type and its shape for one row."""
        code = op("Cast", op("Gather", results, self.width + 1, axis=1), to=INTEGER)
        stage, unanswered = op("Min", code, self.last), op("Greater", code, self.last)
        if not self.n_classes:
            value = op("Where", unanswered, math.nan, op("Gather", results, 0, axis=1))
            if offset := self.signature.target_offset:
                exact = op("Constant", value=numpy_helper.from_array(np.array(offset)))
                value = op("Add", op("Cast", value, to=DOUBLE), exact)
            return {"value": (value, DOUBLE if offset else FLOAT, []), "stage": (stage, INTEGER, [])}
        scores = op("Slice", results, [0], [self.width], [1])
        return {
            "label": (op("Where", unanswered, -1, op("ArgMax", scores, axis=1, keepdims=0)), INTEGER, []),
            "stage": (stage, INTEGER, []),
            "margin": (op("Gather", results, self.width, axis=1), FLOAT, []),
            "scores": (scores, FLOAT, [self.width]),
        }

    def _guard(self, op: Builder, x: str) -> str:
        """`[N, 1]`: 0 inside the guard, and outside it NaN, as the root of a negative number."""
        low, high = self.cascade.guard.low.cpu().numpy(), self.cascade.guard.high.cpu().numpy()
        n_values = math.prod(self.signature.shape)
        if len(low) == 1 and n_values >= MANY_VALUES and max(-low[0], high[0]) < LARGEST / 2 / n_values:
            # These three passes write nothing. A runtime's extremes may skip NaN, which the sum keeps.
            least, most, total = (op(f"Reduce{kind}", x, [1]) for kind in ("Min", "Max", "Sum"))
            x = op("Add", op("Concat", least, most, axis=1), op("Sub", total, total))
        nearest = op("Min", op("Max", x, low), high) if len(low) > 1 else op("Clip", x, low[0], high[0])
        excess = op("ReduceSum", op("Abs", op("Sub", x, nearest)), [1])
        return op("Sqrt", op("Neg", excess))

    def _from_stage(self, op: Builder, number: int, rows: Arriving) -> str:
        stages, known = self.cascade.stages, dict(rows.known)
        if group := stages[number].group:
            first = sum(len(stage.group.names) for stage in stages[:number] if stage.group)
            known |= enumerate(self._group(op, group, rows), first)
        spec = stages[number].plan
        outputs = run_formula(
            op, spec.combination.formula, [known[model] for model in spec.combination.reads]
        )
        outputs = op("Add", outputs, rows.veto)
        scores, margin = self._reading(op, outputs, self.signature.n_outputs)
        seen = op("Concat", scores, margin, axis=1)

        def onward(op: Builder, take: Take) -> str:
            x = rows.x and take(rows.x)
            if number + 1 == self.last:
                return self._from_fallback(op, x, take(seen))
            needed = {model for stage in stages[number + 1 :] for model in stage.plan.combination.reads}
            kept = {model: take(value) for model, value in known.items() if model in needed}
            return self._from_stage(op, number + 1, Arriving(x, take(rows.features), take(rows.veto), kept))

        return self._routed(op, self._doubt(op, spec, outputs, margin), _stamped(op, seen, number), onward)

    def _group(self, op: Builder, group: ModelGroup, rows: Arriving) -> list[str]:
        """Each member's `[N, outputs]`."""
        signature, members, outputs = self.signature, group.members, []
        if graphs := [member.model for member in members if member.is_graph]:
            outputs = op.split(run_graphs(op, graphs, rows.features), [signature.n_outputs] * len(graphs))
        for place, member in enumerate(members):
            if not member.is_graph:
                raw = rows.x if is_external(member.model) else None
                shape = signature.shape if raw else signature.pooled_shape
                scores = self._module(op, member.model, raw or rows.features, shape, member.name)
                if signature.n_outputs > self.width:  # as in `ModelGroup`
                    scores = op("Concat", scores, op("ReduceMin", scores, [1]), axis=1)
                outputs.insert(place, scores)
        return outputs

    def _module(
        self, op: Builder, module: nn.Module, flat: str, shape: Sequence[int], name: str | None = None
    ) -> str:
        self.exported.append(exported_module(module, self.cascade.guard.low.new_zeros(2, *shape), name))
        return run_module(op, self.exported[-1], op("Reshape", flat, [-1, *shape]))

    def _from_fallback(self, op: Builder, x: str | None, seen: str) -> str:
        """`seen`, the scores and margins so far, stands for the rows that the fallback does not get."""
        unanswered = _stamped(op, seen, self.last + 1)
        if x is None or (fallback := self.cascade.fallback) is None:
            return unanswered

        def onward(op: Builder, take: Take) -> str:
            outputs = self._module(op, fallback, take(x), self.signature.shape)
            broken = op("IsNaN", _nan_unless_finite(op, outputs, self.width))
            stage = op("Where", broken, self.last + 1.0, float(self.last))
            return op("Concat", *self._reading(op, outputs, self.width), stage, axis=1)

        finite = op("Equal", _nan_unless_finite(op, x, math.prod(self.signature.shape)), 0.0)
        return self._routed(op, finite, unanswered, onward)

    def _routed(self, op: Builder, chosen: str, results: str, onward: Callable[[Builder, Take], str]) -> str:
        """`results`, with those of `onward` in the rows where `chosen`, `[N, 1]`, is not zero."""
        found, some, none = op("NonZero", chosen), op.branch(), op.branch()
        positions = some("Gather", found, 0, axis=0)
        later = onward(some, cache(lambda value: some("Gather", value, positions, axis=0)))
        merged = some("ScatterND", results, some("Unsqueeze", positions, [1]), later)
        return self._if_any(op, found, (some, merged), (none, none("Identity", results)))

    def _if_any(self, op: Builder, value: str, some: tuple[Builder, str], none: tuple[Builder, str]) -> str:
        """The results of the branch `some`, or of `none` if `value` is empty."""
        return op(
            "If",
            op("Cast", op("Size", value), to=TensorProto.BOOL),
            then_branch=self._branch(*some),
            else_branch=self._branch(*none),
        )

    def _branch(self, op: Builder, results: str) -> GraphProto:
        output = helper.make_tensor_value_info(results, FLOAT, [None, self.width + 2])
        return op.graph(f"branch_{results}", [], [output])

    def _reading(self, op: Builder, outputs: str, n_outputs: int) -> tuple[str, str]:
        """The scores without "don't know", and the `[N, 1]` margins."""
        if not self.n_classes:
            return outputs, op("Add", outputs, math.nan)
        scores, *unknown = op.split(outputs, [self.n_classes, 1]) if n_outputs > self.n_classes else [outputs]
        top, _ = op.several(2, "TopK", scores, [2])
        if unknown:  # a rival, but never the best
            best, second = op.split(top, [1, 1])
            top = op("Concat", best, op("Max", second, *unknown), axis=1)
        # A runtime's TopK may skip NaN.
        return scores, op("Gemm", top, np.array([[1.0], [-1.0]]), _nan_unless_finite(op, outputs, n_outputs))

    def _doubt(self, op: Builder, spec: StageSpec, outputs: str, margin: str) -> str:
        """`[N, 1]`: zero where the stage answers."""
        if not self.n_classes:
            return _nan_unless_finite(op, outputs, 1)
        doubt = _shortfall(op, margin, spec.threshold)
        if not spec.min_margin:
            return doubt
        _, lead = self._reading(op, op("Sigmoid", outputs), self.signature.n_outputs)
        return op("Add", op("Abs", doubt), op("Abs", _shortfall(op, lead, spec.min_margin)))


def _stamped(op: Builder, matrix: str, stage: int) -> str:
    return op("Pad", matrix, [0, 0, 0, 1], float(stage))


def _shortfall(op: Builder, value: str, least: float) -> str:
    """Zero only where `value` is finite and at least `least`."""
    if least > LARGEST:
        return op("Add", value, math.nan)
    return op("Sub", op("Clip", value, max(float(least), -LARGEST), LARGEST), value)


def _nan_unless_finite(op: Builder, matrix: str, width: int) -> str:
    """`[N, 1]`: 0 for a finite row, since only a finite number times 0 is 0."""
    return op("MatMul", matrix, np.zeros((width, 1)))

"""The whole cascade as one ONNX model.

Each later model stands inside an `If` of the one before. It gets only the deferred rows, and a batch with
none of them never enters it.
"""

import json
import math
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper

from neuroevo.cascade.module import Cascade
from neuroevo.cascade.stage import Plan
from neuroevo.runs.export.networks import check_networks, layers_of
from neuroevo.runs.export.onnx_builder import IR_VERSION, OPSET, Builder
from neuroevo.runs.export.onnx_fallback import exported_fallback, run_fallback
from neuroevo.runs.export.onnx_networks import features_of, run_formula, run_layers

PRODUCER = "neuroevo"
FLOAT, INTEGER = TensorProto.FLOAT, TensorProto.INT64
Results = list[str]  # label, stage, margin and scores; in regression, value and stage


class Rows(NamedTuple):
    """What the rows that reach a stage bring along."""

    x: str | None  # None without a fallback
    features: str
    inside: str  # the guard's verdict
    known: list[str]  # the outputs of the members that have run


def to_onnx(cascade: Cascade) -> ModelProto:
    """A model from float32 `x` `[N, *shape]` to the fields of `cascade.predict(x)`.

    They are `label`, `stage`, `margin` and `scores`; in regression, `value` and `stage`.
    """
    check_networks(cascade)
    router, signature = _Router(cascade), cascade.signature
    opsets = {"": OPSET} | {one.domain: one.version for one in router.fallback.opset_import}
    model = helper.make_model(
        router.graph(),
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid(domain, number) for domain, number in opsets.items()],
        functions=router.fallback.functions,
        producer_name=PRODUCER,
        producer_version=version("neuroevo"),
    )
    names = {
        "classes": cascade.classes,
        "stages": [stage.name for stage in cascade.evolved],
        "features": signature.encoding.features if signature.encoding else (),
    }
    helper.set_model_props(model, {key: json.dumps(value) for key, value in names.items() if value})
    return model


class _Router:
    def __init__(self, cascade: Cascade) -> None:
        self.cascade, self.signature, self.n_classes = cascade, cascade.signature, len(cascade.classes)
        self.fields: dict[str, tuple[int, list[int]]] = {"value": (FLOAT, []), "stage": (INTEGER, [])}
        if self.n_classes:
            self.fields = {"label": (INTEGER, []), "stage": (INTEGER, []), "margin": (FLOAT, [])}
            self.fields["scores"] = (FLOAT, [self.n_classes])
        self.fallback = ModelProto()
        if cascade.fallback is not None:
            example = cascade.guard.low.new_zeros(2, *self.signature.shape)
            self.fallback = exported_fallback(cascade.fallback, example)

    def graph(self) -> GraphProto:
        op, x = Builder(), None if self.cascade.fallback is None else "x"
        if self.cascade.evolved:
            # The guard only vetoes answers. Taking out the rare rows outside it would copy the rest.
            rows = Rows(x, features_of(op, "x", self.signature), self._guard(op), [])
            results = self._from_stage(op, 0, rows)
        else:
            unseen = op.filled(np.full(max(self.n_classes, 1), np.nan), "x")
            results = self._from_fallback(op, x, unseen, op.filled(math.nan, "x"))
        pairs = zip(results, self.fields, strict=True)
        op.nodes += [helper.make_node("Identity", [result], [name]) for result, name in pairs]
        return op.graph(
            "cascade",
            [helper.make_tensor_value_info("x", FLOAT, ["N", *self.signature.shape])],
            [
                helper.make_tensor_value_info(name, kind, ["N", *shape])
                for name, (kind, shape) in self.fields.items()
            ],
        )

    def _guard(self, op: Builder) -> str:
        """A runtime's minimum and maximum may skip NaN, so it is found by sums."""
        x = op("Flatten", "x", axis=1)
        low, high = self.cascade.guard.low.cpu().numpy(), self.cascade.guard.high.cpu().numpy()
        if len(low) > 1:
            excess = op("Abs", op("Sub", x, op("Min", op("Max", x, low), high)))
            return op("Equal", op.across("ReduceSum", excess), 0.0)
        above = op("GreaterOrEqual", op.across("ReduceMin", x), low[0])
        below = op("LessOrEqual", op.across("ReduceMax", x), high[0])
        return op("And", op("And", above, below), op("Not", op("IsNaN", op.across("ReduceSum", x))))

    def _from_stage(self, op: Builder, number: int, rows: Rows) -> Results:
        stage, known = self.cascade.evolved[number], rows.known
        if stage.bank:
            together = run_layers(op, layers_of(stage.bank), rows.features)
            known = known + op.split(together, [self.signature.n_outputs] * len(stage.bank.names))
        recipe = stage.plan.recipe
        outputs = run_formula(op, recipe.formula, [known[model] for model in recipe.reads])
        answer, margin, scores = self._reading(op, outputs, self.signature.n_outputs)
        sure = self._sure(op, stage.plan, outputs, margin) if self.n_classes else _finite(op, outputs)

        def onward(op: Builder, take: Callable[[str], str]) -> Results:
            x, inside = rows.x and take(rows.x), take(rows.inside)
            if number + 1 < len(self.cascade.evolved):
                return self._from_stage(
                    op, number + 1, Rows(x, take(rows.features), inside, [*map(take, known)])
                )
            seen = op("Where", op("Unsqueeze", inside, [1]), take(scores), math.nan)
            return self._from_fallback(op, x, seen, op("Where", inside, take(margin), math.nan))

        results = [answer, op.filled(number, answer), margin, scores]
        return self._routed(op, op("Not", op("And", sure, rows.inside)), results, onward)

    def _from_fallback(self, op: Builder, x: str | None, scores: str, margin: str) -> Results:
        """`scores` and `margin` stand for the rows that the fallback does not see."""
        last, no_answer = len(self.cascade.evolved), -1 if self.n_classes else math.nan

        def onward(op: Builder, take: Callable[[str], str]) -> Results:
            assert x is not None
            outputs = run_fallback(op, self.fallback, take(x))
            answer, margin, _ = self._reading(op, outputs, self.n_classes)
            return [
                op("Where", _finite(op, outputs), answer, no_answer),
                op.filled(last, answer),
                margin,
                outputs,
            ]

        unanswered = [op.filled(no_answer, margin), op.filled(last, margin), margin, scores]
        if x is None:
            return unanswered
        return self._routed(op, _finite(op, op("Flatten", x, axis=1)), unanswered, onward)

    def _routed(
        self,
        op: Builder,
        chosen: str,
        results: Results,
        onward: Callable[[Builder, Callable[[str], str]], Results],
    ) -> Results:
        """`results`, with those of `onward` in the `chosen` rows. It is given a function that takes them."""
        found, some, none = op("NonZero", chosen), op.branch(), op.branch()
        positions, column = some("Squeeze", found, [0]), some("Transpose", found)
        later = onward(some, lambda value: some("Gather", value, positions, axis=0))
        kept = results[: len(self.fields)]
        merged = [some("ScatterND", old, column, new) for old, new in zip(kept, later, strict=False)]
        return op.several(
            len(kept),
            "If",
            op("Cast", op("Size", found), to=TensorProto.BOOL),
            then_branch=self._branch(some, merged),
            else_branch=self._branch(none, [none("Identity", old) for old in kept]),
        )

    def _branch(self, op: Builder, results: Sequence[str]) -> GraphProto:
        outputs = [
            helper.make_tensor_value_info(name, kind, [None, *shape])
            for name, (kind, shape) in zip(results, self.fields.values(), strict=True)
        ]
        return op.graph(f"branch_{results[0]}", [], outputs)

    def _reading(self, op: Builder, outputs: str, width: int) -> tuple[str, str, str]:
        """The label or value, the margin, and the scores without "don't know"."""
        if not self.n_classes:
            return op("Gather", outputs, 0, axis=1), op.filled(math.nan, outputs), outputs
        scores = op("Slice", outputs, [0], [self.n_classes], [1]) if width > self.n_classes else outputs
        label = op("ArgMax", scores, axis=1, keepdims=1)
        rivals = op("ScatterElements", outputs, label, op.filled(np.array([-np.inf]), label), axis=1)
        lead = op("Sub", op.across("ReduceMax", scores), op.across("ReduceMax", rivals))
        broken = op("IsNaN", op.across("ReduceSum", op("Abs", outputs)))
        return op("Squeeze", label, [1]), op("Where", broken, math.nan, lead), scores

    def _sure(self, op: Builder, plan: Plan, outputs: str, margin: str) -> str:
        sure = op("And", op("GreaterOrEqual", margin, float(plan.threshold)), op("Less", margin, math.inf))
        if not plan.min_margin:
            return sure
        _, lead, _ = self._reading(op, op("Sigmoid", outputs), self.signature.n_outputs)
        return op("And", sure, op("GreaterOrEqual", lead, float(plan.min_margin)))


def _finite(op: Builder, matrix: str) -> str:
    """`[N]`: whether all of a row is finite, since only a finite number less itself is 0."""
    return op("Equal", op.across("ReduceSum", op("Sub", matrix, matrix)), 0.0)

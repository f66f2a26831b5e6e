"""The whole cascade as one ONNX model.

Each later model stands inside an `If` of the one before. It gets only the deferred rows, and a batch with
none of them never enters it. A small batch's time goes mostly into starting operators, so they are few.
"""

import json
import math
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper
from torch import nn

from neuroevo.backends.onnx_builder import IR_VERSION, OPSET, Builder
from neuroevo.backends.onnx_modules import exported_module, run_module
from neuroevo.backends.onnx_networks import pooled, run_graphs
from neuroevo.backends.onnx_operations import run_formula
from neuroevo.cascade.group import ModelGroup
from neuroevo.cascade.models.frozen import Frozen
from neuroevo.cascade.module import Cascade
from neuroevo.core.batches import ONLY
from neuroevo.core.errors import InputError
from neuroevo.runs.export.onnx_checks import doubt, nan_unless_finite, scores_and_margin, veto
from neuroevo.runs.export.onnx_inputs import ROWS, declared, example_for, layout_for
from neuroevo.runs.export.onnx_lengths import for_stages
from neuroevo.runs.export.onnx_traces import check_trace
from neuroevo.runtimes.model import is_external
from neuroevo.runtimes.onnx.model import STATE
from neuroevo.runtimes.onnx.tracing import MAX_BYTES

PRODUCER = "neuroevo"
FLOAT, DOUBLE, INTEGER = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT64
Take = Callable[[str], str]  # from a value to its chosen rows


class Arriving(NamedTuple):
    """What the rows that reach a stage bring along."""

    raw: dict[str, str]  # the inputs by name, flat unless they have a layout; none if only graphs follow
    features: str  # flat; a plain input itself, without pooling
    veto: str  # the guard's verdict, which is added to the outputs
    known: dict[int, str]  # the outputs of the members that have run
    state: dict[str, str]  # the hidden state that the last model to have one handed on


def to_onnx(cascade: Cascade) -> ModelProto:
    """A model from float32 `x` `[N, *shape]`, or the tensors of a layout, to the fields of `predict`.

    They are `label`, `stage`, `margin` and `scores`; in regression, `value` and `stage`.
    """
    if cascade.is_outdated():
        raise InputError("The fallback has changed since this cascade was certified. Recalibrate it first.")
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
        self.example = example_for(self.signature, cascade.guard.low.device)
        # The raw rows go along for as long as a model may still read them.
        self.keeps_raw = cascade.fallback is not None or any(map(is_external, cascade.modules()))

    def graph(self) -> GraphProto:
        op, inputs = Builder(), declared(self.signature)
        # An empty batch enters no model, as TopK on zero rows kills the process in onnxruntime 1.30.
        some, none = op.branch(), op.branch()
        nothing = none.constant(np.zeros((0, self.width + 2)))
        results = self._if_any(
            op, inputs[0].name, (some, self._from_start(some)), (none, none("Identity", nothing))
        )
        outputs = []
        for name, (value, kind, shape) in self._fields(op, results).items():
            if any(one.name == name for one in inputs):
                raise InputError(f"An input is called {name!r}, like an output of the ONNX file. Rename it.")
            op.nodes.append(helper.make_node("Identity", [value], [name]))
            outputs.append(helper.make_tensor_value_info(name, kind, ["N", *shape]))
        return op.graph("cascade", inputs, outputs)

    def _from_start(self, op: Builder) -> str:
        signature = self.signature
        raw = {field.name: field.name for field in layout_for(signature).fields}
        if not signature.layout:
            raw = {ONLY: op("Flatten", ONLY, axis=1)}
        if featurizer := signature.featurizer:
            made = self._module(op, featurizer, raw, "neuroevo.featurizer")[0]
            guarded = features = op("Flatten", made, axis=1)
        else:
            guarded, pooling = raw[ONLY], signature.pooling
            features = pooled(op, ONLY, pooling, signature.shape[1:]) if pooling else guarded
        raw = raw if self.keeps_raw else {}
        if not self.cascade.stages:
            return self._from_fallback(op, raw, guarded, op.filled(np.full(self.width + 1, np.nan), guarded))
        # The guard only vetoes answers. Taking out the rare rows outside it would copy the rest.
        outside = veto(op, guarded, self.cascade.guard, math.prod(signature.guarded_shape))
        return self._from_stage(op, 0, Arriving(raw, features, outside, {}, {}))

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

    def _from_stage(self, op: Builder, number: int, rows: Arriving) -> str:
        stages, known, state = self.cascade.stages, dict(rows.known), rows.state
        if group := stages[number].group:
            first = sum(len(stage.group.names) for stage in stages[:number] if stage.group)
            found, state = self._group(op, group, rows)
            known |= enumerate(found, first)
        spec = stages[number].plan
        outputs = run_formula(
            op, spec.combination.formula, [known[model] for model in spec.combination.reads]
        )
        outputs = op("Add", outputs, rows.veto)
        scores, margin = scores_and_margin(op, outputs, self.signature.n_outputs, self.n_classes)
        seen = op("Concat", scores, margin, axis=1)

        def onward(op: Builder, take: Take) -> str:
            raw = {name: take(value) for name, value in rows.raw.items()}
            if number + 1 == self.last:
                guarded = take(rows.features) if self.signature.featurizer else raw.get(ONLY, "")
                return self._from_fallback(op, raw, guarded, take(seen))
            needed = {model for stage in stages[number + 1 :] for model in stage.plan.combination.reads}
            kept = {model: take(value) for model, value in known.items() if model in needed}
            later = [model for stage in stages[number + 1 :] if stage.group for model in stage.group.others]
            resumed = any(model.reads_state for model in later)
            handed = {name: take(value) for name, value in state.items() if resumed}
            return self._from_stage(
                op, number + 1, Arriving(raw, take(rows.features), take(rows.veto), kept, handed)
            )

        unsure = doubt(op, spec, outputs, margin, self.signature)
        return self._routed(op, unsure, _stamped(op, seen, number), onward)

    def _group(self, op: Builder, group: ModelGroup, rows: Arriving) -> tuple[list[str], dict[str, str]]:
        """Each member's `[N, outputs]`, and the hidden state after them."""
        signature, members, outputs, state = self.signature, group.members, [], rows.state
        if graphs := [member.model for member in members if member.is_graph]:
            outputs = op.split(run_graphs(op, graphs, rows.features), [signature.n_outputs] * len(graphs))
        for place, member in enumerate(members):
            if member.is_graph:
                continue
            if is_external(member.model):
                values = for_stages(op, rows.raw, signature) | state
                scores, handed = self._module(op, member.model, values, member.name)
            else:
                scores, handed = self._module(op, member.model, {ONLY: rows.features}, member.name, raw=False)
            if signature.n_outputs > self.width:  # as in `ModelGroup`
                scores = op("Concat", scores, op("ReduceMin", scores, [1]), axis=1)
            outputs.insert(place, scores)
            state = handed or state
        return outputs, state

    def _module(
        self,
        op: Builder,
        module: nn.Module,
        values: dict[str, str],
        name: str | None = None,
        raw: bool = True,
    ) -> tuple[str, dict[str, str]]:
        """Its float32 output, and any hidden state. Unless the `values` are `raw`, they are the features."""
        signature, example = self.signature, self.example
        layout = signature.layout if raw else None
        if not raw:
            example = self.cascade.guard.low.new_zeros(ROWS, *signature.pooled_shape)
        if not layout:
            values = values | {ONLY: op("Reshape", values[ONLY], [-1, *example.shape[1:]])}
        self.exported.append(exported_module(module, example, name, layout))
        if layout and layout.is_ragged and isinstance(module, Frozen):
            check_trace(self.exported[-1], module, example, layout)
        if sum(model.ByteSize() for model in self.exported) > MAX_BYTES:
            raise InputError(
                "Together, the models pass 2 GB, the limit of one ONNX file. Use neuroevo predict."
            )
        (_, output), *rest = run_module(op, self.exported[-1], values).items()
        return op("Cast", output, to=FLOAT), {key: value for key, value in rest if key.startswith(STATE)}

    def _from_fallback(self, op: Builder, raw: dict[str, str], guarded: str, seen: str) -> str:
        """`seen`, the scores and margins so far, stands for the rows that the fallback does not get."""
        unanswered, signature = _stamped(op, seen, self.last + 1), self.signature
        if (fallback := self.cascade.fallback) is None:
            return unanswered

        def onward(op: Builder, take: Take) -> str:
            outputs = self._module(op, fallback, {name: take(value) for name, value in raw.items()})[0]
            broken = op("IsNaN", nan_unless_finite(op, outputs, self.width))
            stage = op("Where", broken, self.last + 1.0, float(self.last))
            return op("Concat", *scores_and_margin(op, outputs, self.width, self.n_classes), stage, axis=1)

        finite = op("Equal", nan_unless_finite(op, guarded, math.prod(signature.guarded_shape)), 0.0)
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


def _stamped(op: Builder, matrix: str, stage: int) -> str:
    return op("Pad", matrix, [0, 0, 0, 1], float(stage))

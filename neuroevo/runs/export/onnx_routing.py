"""Writing the ONNX graph that routes rows through a cascade.

Each later model is placed inside an `If` that follows the model before it. It gets only the deferred rows,
and does not run if there are none. For a small batch, most of the time goes into starting operators, so the
graph uses few of them.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper
from torch import nn

from neuroevo.backends.onnx_builder import Builder
from neuroevo.backends.onnx_modules import exported_module, run_module
from neuroevo.backends.onnx_networks import pooled, run_graphs
from neuroevo.backends.onnx_operations import run_formula
from neuroevo.cascade.group import ModelGroup
from neuroevo.cascade.models.frozen import Frozen
from neuroevo.cascade.module import Cascade
from neuroevo.core.batches import ONLY
from neuroevo.core.errors import InputError
from neuroevo.runs.export.onnx_checks import doubt, nan_unless_finite, scores_and_margin, veto
from neuroevo.runs.export.onnx_inputs import ROWS, declared, example_for
from neuroevo.runs.export.onnx_lengths import for_stages
from neuroevo.runs.export.onnx_traces import check_trace
from neuroevo.runtimes.model import is_external
from neuroevo.runtimes.onnx.tracing import MAX_BYTES
from neuroevo.runtimes.relay import STATE

FLOAT, DOUBLE, INTEGER = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT64
LARGE_MACS = 10_000_000  # beside a model with this much work for a row, a few more operators do not count
Fields = dict[str, tuple[str, int, list[Any]]]  # each output's value, its type, and its shape for one row
Take = Callable[[str], str]  # selects the deferred rows of a value


class Arriving(NamedTuple):
    """The ONNX values for the rows that reach a stage."""

    raw: dict[str, str]  # the inputs by name, flattened unless they have a layout; empty if none is needed
    features: str  # [N, inputs]: what the evolved networks read
    veto: str  # [N, 1]: NaN for the rows that fail the range check, and otherwise 0
    known: dict[int, str]  # the outputs of the models that have already run, by their index
    state: dict[str, str]  # the hidden state from the last early exit, by name
    places: str = ""  # [N, 2], in a ranking: the query of each document, and its position there
    standing: str = ""  # in a ranking: that of all the documents


class RoutingWriter:
    """Builds the graph that routes rows through the stages and the fallback.

    The results are one `[N, width + 2]` matrix of the scores, the margin and the stage, so that one operator
    can merge those of a later stage into it. For a row that no model answers, the stage is one more than the
    fallback's.
    """

    def __init__(self, cascade: Cascade) -> None:
        self.cascade = cascade
        self.signature = cascade.signature
        self.n_classes = len(cascade.classes)
        self.width = self.signature.output.n_scores
        self.last = len(cascade.stages)  # the stage number of the fallback
        self.exported: list[ModelProto] = []  # the modules that have been exported so far
        self.example = example_for(self.signature, cascade.guard.low.device)
        # The raw inputs are passed from stage to stage only if some model reads them.
        self.keeps_raw = cascade.fallback is not None or any(map(is_external, cascade.modules()))

    def graph(self) -> GraphProto:
        """Build and return the whole graph."""
        op = Builder()
        inputs = declared(self.signature)
        # An empty batch enters no model, as TopK on zero rows kills the process in onnxruntime 1.30.
        some, none = op.branch(), op.branch()
        nothing = none.constant(np.zeros((0, self.width + 2)))
        raw = {declaration.name: declaration.name for declaration in inputs}
        branches = (some, self._of_inputs(some, raw)), (none, none("Identity", nothing))
        results = self._if_any(op, inputs[0].name, *branches)
        outputs = []
        for name, (value, kind, shape) in self._fields(op, results).items():
            if any(declaration.name == name for declaration in inputs):
                raise InputError(f"An input is called {name!r}, like an output of the ONNX file. Rename it.")
            outputs.append(op.output(name, value, shape, kind))
        return op.graph("cascade", inputs, outputs)

    def _of_inputs(self, op: Builder, raw: dict[str, str]) -> str:
        """Return the results for the model's inputs, of which there is at least one row."""
        return self._from_start(op, raw)

    def _from_start(self, op: Builder, given: dict[str, str], **ranking: str) -> str:
        """Add the features, the range check and all the models, and return the results."""
        signature = self.signature
        raw = given if signature.layout else {ONLY: op("Flatten", given[ONLY], axis=1)}
        if featurizer := signature.featurizer:
            made = self._module(op, featurizer, raw, "neuroevo.featurizer")[0]
            guarded = features = op("Flatten", made, axis=1)
        else:
            guarded, pooling = raw[ONLY], signature.pooling
            features = pooled(op, given[ONLY], pooling, signature.shape[1:]) if pooling else guarded
        raw = raw if self.keeps_raw else {}
        if not self.cascade.stages:
            return self._from_fallback(op, raw, guarded, self._unseen(op, raw, guarded))
        # The stages also run on the rare rows that fail the check, as removing those would copy the rest.
        outside = veto(op, guarded, self.cascade.guard, math.prod(signature.guarded_shape))
        return self._from_stage(op, 0, Arriving(raw, features, outside, {}, {}, **ranking))

    def _unseen(self, op: Builder, raw: dict[str, str], like: str) -> str:
        """Return the scores and the margin of rows that no model has seen."""
        return op.filled(np.full(self.width + 1, np.nan), like)

    def _stage_of(self, op: Builder, results: str) -> tuple[str, str]:
        """Return the `[N]` stages, and whether each row has no answer."""
        code = op("Cast", op("Gather", results, -1, axis=1), to=INTEGER)
        return op("Min", code, self.last), op("Greater", code, self.last)

    def _fields(self, op: Builder, results: str) -> Fields:
        """Return the outputs of the model, by name."""
        stage, unanswered = self._stage_of(op, results)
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
        """Add this stage and everything after it, and return the results for `rows`."""
        stages = self.cascade.stages
        known, state = dict(rows.known), rows.state
        if group := stages[number].group:
            first = sum(len(stage.group.names) for stage in stages[:number] if stage.group)
            found, state = self._group(op, group, rows)
            known |= enumerate(found, first)
        spec = stages[number].plan
        variables = [known[model] for model in spec.combination.reads]
        outputs = run_formula(op, spec.combination.formula, variables)
        seen, unsure, rows = self._decided(op, number, outputs, rows)
        is_large = group and sum(member.model.macs for member in group.members) >= LARGE_MACS
        if number + 1 == self.last and is_large and self.cascade.fallback is not None:
            return self._after_large_stage(op, rows, seen, unsure)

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
            places = rows.places and take(rows.places)
            deferred = Arriving(
                raw, take(rows.features), take(rows.veto), kept, handed, places, rows.standing
            )
            return self._from_stage(op, number + 1, deferred)

        return self._routed(op, unsure, with_stage(op, seen, number), onward)

    def _decided(self, op: Builder, number: int, outputs: str, rows: Arriving) -> tuple[str, str, Arriving]:
        """Return a stage's scores with its margin, `[N, 1]` that is 0 where it answers, and the new rows."""
        outputs = op("Add", outputs, rows.veto)
        scores, margin = scores_and_margin(op, outputs, self.signature.n_outputs, self.n_classes)
        unsure = doubt(op, self.cascade.stages[number].plan, outputs, margin, self.signature)
        return op("Concat", scores, margin, axis=1), unsure, rows

    def _of_fallback(self, op: Builder, outputs: str, raw: dict[str, str]) -> tuple[str, str]:
        """Return the fallback's scores with its margin, and `[N, 1]`: whether they give no answer."""
        broken = op("IsNaN", nan_unless_finite(op, outputs, self.width))
        return op("Concat", *scores_and_margin(op, outputs, self.width, self.n_classes), axis=1), broken

    def _group(self, op: Builder, group: ModelGroup, rows: Arriving) -> tuple[list[str], dict[str, str]]:
        """Add the models of a group. Return the `[N, outputs]` of each, and the latest hidden state."""
        signature = self.signature
        state = rows.state
        outputs = []
        if graphs := [member.model for member in group.members if member.is_graph]:
            outputs = op.split(run_graphs(op, graphs, rows.features), [signature.n_outputs] * len(graphs))
        for place, member in enumerate(group.members):
            if member.is_graph:
                continue
            if is_external(member.model):
                values = for_stages(op, rows.raw, signature) | state
                scores, handed = self._module(op, member.model, values, member.name)
            else:
                scores, handed = self._module(op, member.model, {ONLY: rows.features}, member.name, raw=False)
            if not signature.output.has_margin:  # the last output is as in `ModelGroup`
                scores = op("Pad", scores, [0, 0, 0, 1])
            elif signature.n_outputs > self.width:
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
        """Export a module into the graph, and return its float32 output and its hidden state.

        The `values` are its inputs: the raw inputs if `raw`, and otherwise the features.
        """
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
            raise InputError("Together, the models exceed ONNX's limit of 2 GB. Use neuroevo predict.")
        (_, output), *rest = run_module(op, self.exported[-1], values).items()
        return op("Cast", output, to=FLOAT), {key: value for key, value in rest if key.startswith(STATE)}

    def _from_fallback(self, op: Builder, raw: dict[str, str], guarded: str, seen: str) -> str:
        """Add the fallback, which runs on the rows whose `guarded` values are finite.

        The other rows get no answer, and keep `seen`: the scores and the margin from the last stage.
        """
        unanswered = with_stage(op, seen, self.last + 1)
        if self.cascade.fallback is None:
            return unanswered
        return self._to_fallback(op, raw, self._is_finite(op, guarded), unanswered)

    def _after_large_stage(self, op: Builder, rows: Arriving, seen: str, unsure: str) -> str:
        """Add the fallback after the last stage, and return the results of both.

        The finite check runs on all rows of that stage, so one `If` is enough. If the stage is a float
        version of the fallback, the two are then near enough to share their weights: see `share_weights`.
        """
        deferred = op("Cast", unsure, to=TensorProto.BOOL)
        results = op("Concat", seen, op("Where", deferred, self.last + 1.0, self.last - 1.0), axis=1)
        guarded = rows.features if self.signature.featurizer else rows.raw[ONLY]
        return self._to_fallback(op, rows.raw, op("And", deferred, self._is_finite(op, guarded)), results)

    def _is_finite(self, op: Builder, guarded: str) -> str:
        """Return `[N, 1]` booleans: whether all `guarded` values of a row are finite."""
        return op("Equal", nan_unless_finite(op, guarded, math.prod(self.signature.guarded_shape)), 0.0)

    def _to_fallback(self, op: Builder, raw: dict[str, str], chosen: str, results: str) -> str:
        """Run the fallback on the `chosen` rows, and replace their `results`."""
        fallback = self.cascade.fallback
        assert fallback is not None

        def onward(op: Builder, take: Take) -> str:
            own = {name: take(value) for name, value in raw.items()}
            found, broken = self._of_fallback(op, self._module(op, fallback, own)[0], own)
            return op("Concat", found, op("Where", broken, self.last + 1.0, float(self.last)), axis=1)

        return self._routed(op, chosen, results, onward)

    def _routed(self, op: Builder, chosen: str, results: str, onward: Callable[[Builder, Take], str]) -> str:
        """Run `onward` on the rows where `[N, 1]` `chosen` is not 0, and replace their `results`."""
        found = op("NonZero", chosen)
        some, none = op.branch(), op.branch()
        positions = some("Gather", found, 0, axis=0)
        later = onward(some, cache(lambda value: some("Gather", value, positions, axis=0)))
        merged = some("ScatterND", results, some("Unsqueeze", positions, [1]), later)
        return self._if_any(op, found, (some, merged), (none, none("Identity", results)))

    def _if_any(self, op: Builder, value: str, some: tuple[Builder, str], none: tuple[Builder, str]) -> str:
        """Return the results of the branch `some`, or those of `none` if `value` has no elements."""
        has_elements = op("Cast", op("Size", value), to=TensorProto.BOOL)
        return op("If", has_elements, then_branch=self._branch(*some), else_branch=self._branch(*none))

    def _branch(self, op: Builder, results: str) -> GraphProto:
        output = helper.make_tensor_value_info(results, FLOAT, [None, None])
        return op.graph(f"branch_{results}", [], [output])


def with_stage(op: Builder, matrix: str, stage: int) -> str:
    """Append a column that holds the number of the stage."""
    return op("Pad", matrix, [0, 0, 0, 1], float(stage))

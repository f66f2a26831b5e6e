"""Exporting a cascade whose answer is not a top class. Its rules are traced from its `OutputSpec`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper
from torch import Tensor

from neuroevo.backends.onnx_builder import Builder
from neuroevo.backends.onnx_modules import exported_module, run_module
from neuroevo.cascade.module import Cascade
from neuroevo.cascade.outputs import Tagging
from neuroevo.data.document_batches import MASK
from neuroevo.runs.export.onnx_checks import shortfall
from neuroevo.runs.export.onnx_inputs import LENGTH, OTHER_LENGTH, ROWS, layout_of_arguments
from neuroevo.runs.export.onnx_routing import FLOAT, INTEGER, Arriving, Fields, RoutingWriter
from neuroevo.runtimes.exporting import Applied

Argument = tuple[str, Tensor]  # the name of a value, and an example of it


class KindWriter(RoutingWriter):
    """The scores of a tagger are flattened, so the width of its results varies."""

    def __init__(self, cascade: Cascade) -> None:
        super().__init__(cascade)
        self.spec: Any = self.signature.spec
        self.is_tagger = isinstance(self.spec, Tagging)

    def _traced(self, op: Builder, function: Callable[..., Tensor], *arguments: Argument) -> str:
        """Add the operators of a function of some values, and return its result."""
        examples = tuple(example for _, example in arguments)
        layout = layout_of_arguments(examples, self.spec)
        name = f"{type(self.spec).__name__} {len(self.exported)}"
        self.exported.append(
            exported_module(Applied(lambda tensors: function(*tensors)), examples, name, layout)
        )
        values = {field.name: value for field, (value, _) in zip(layout.fields, arguments, strict=True)}
        return next(iter(run_module(op, self.exported[-1], values).values()))

    def _real_tokens(self, op: Builder, raw: dict[str, str]) -> str:
        """Return a tagger's `[N, tokens]` floats: 1 for a real token, and 0 for padding."""
        if not self.spec.padding:
            return op.filled(np.ones(self.spec.n_tokens), next(iter(raw.values())))
        name, value = self.spec.padding
        real = op("Cast", op("Not", op("Equal", op("Cast", raw[name], to=FLOAT), float(value))), to=FLOAT)
        rank = 1 + next(
            len(field.shape) for field in self.signature.input_layout.fields if field.name == name
        )
        return op("ReduceMax", real, list(range(2, rank)), keepdims=0) if rank > 2 else real

    def _judged(self, op: Builder, outputs: str, raw: dict[str, str], width: int) -> str:
        """Return the flat scores of a model, followed by its margin. That is NaN if they give no answer.

        `width` is the number of its outputs for a row, and 0 for a tagger's own shape.
        """
        spec = self.spec

        def judged(outputs: Tensor) -> Tensor:
            margin = torch.where(spec.is_valid(outputs), spec.confidence(outputs), torch.nan)
            return torch.cat([outputs[..., : spec.n_scores].flatten(1), margin[:, None]], 1)

        if not self.is_tagger:
            return self._traced(op, judged, (outputs, torch.ones(ROWS, width)))
        masked = Tagging(("real", 0), usual=spec.usual).sized(spec.n_scores)
        example = torch.ones(ROWS, width) if width else torch.ones(ROWS, LENGTH, spec.n_scores)
        real = self._real_tokens(op, raw), torch.ones(ROWS, OTHER_LENGTH)
        return self._traced(
            op, lambda own, real: judged(masked.of_stage(own, {"real": real})), (outputs, example), real
        )

    def _decided(self, op: Builder, number: int, outputs: str, rows: Arriving) -> tuple[str, str, Arriving]:
        stage = self.cascade.stages[number]
        is_net = self.cascade.members[stage.plan.combination.reads[0]].is_graph
        seen = self._judged(
            op, outputs, rows.raw, 0 if self.is_tagger and not is_net else self.signature.n_outputs
        )
        margin = op("Add", op("Slice", seen, [-1], [2**62], [1]), rows.veto)
        return seen, shortfall(op, margin, stage.threshold), rows

    def _of_fallback(self, op: Builder, outputs: str, raw: dict[str, str]) -> tuple[str, str]:
        seen = self._judged(op, outputs, raw, 0 if self.is_tagger else self.width)
        return seen, op("IsNaN", op("Slice", seen, [-1], [2**62], [1]))

    def _unseen(self, op: Builder, raw: dict[str, str], like: str) -> str:
        if not self.is_tagger:
            return super()._unseen(op, raw, like)
        shape = op("Add", op("Mul", op("Shape", self._real_tokens(op, raw)), [1, self.width]), [0, 1])
        return op("Expand", math.nan, shape)

    def _fields(self, op: Builder, results: str) -> Fields:
        spec = self.spec
        stage, unanswered = self._stage_of(op, results)
        scores = op("Slice", results, [0], [-2], [1])
        example = torch.ones(ROWS, *[LENGTH] * self.is_tagger, spec.n_scores)
        if self.is_tagger:
            raw = {field.name: field.name for field in self.signature.input_layout.fields}
            shape = op("Concat", op("Shape", self._real_tokens(op, raw)), [self.width], axis=0)
            scores = op("Reshape", scores, shape, allowzero=1)
        valid = op("Not", unanswered), torch.ones(ROWS, dtype=torch.bool)
        answers = spec.answers(example, valid[1])
        found = _with_a_row(
            op, lambda *values: self._traced(op, spec.answers, *values), (scores, example), valid
        )
        kind = helper.np_dtype_to_tensor_dtype(answers.numpy().dtype)
        sizes = ["tokens"] if self.is_tagger else list(answers.shape[1:])
        fields: Fields = {spec.field: (found, kind, sizes), "stage": (stage, INTEGER, [])}
        if spec.field == "value":
            return fields
        margin = op("Gather", results, -2, axis=1)
        return fields | {
            "margin": (margin, FLOAT, []),
            "scores": (scores, FLOAT, [*["tokens"] * self.is_tagger, self.width]),
        }


class RankingWriter(KindWriter):
    """The rows that are routed are the documents. In their results, the standing replaces the margin."""

    def _of_inputs(self, op: Builder, raw: dict[str, str]) -> str:
        """Return `[N, documents x 3]` results. An absent document is out, and has the stage -1."""
        fields = self.signature.input_layout.fields
        grid = op("Shape", raw[fields[0].name], end=2)
        present = op("Expand", 1.0, grid)
        if self.spec.padded:
            shown = [field.name for field in fields if field.name == MASK] or list(raw)
            sizes = (op("Reshape", op("Abs", op("Cast", raw[name], to=FLOAT)), [0, 0, -1]) for name in shown)
            present = op("Sum", *(op("ReduceSum", size, [2], keepdims=0) for size in sizes))
        present = op("Cast", present, to=TensorProto.BOOL)
        places = op("Transpose", op("NonZero", present))
        documents = {name: op("GatherND", value, places) for name, value in raw.items()}
        found = self._from_start(
            op, documents, places=places, standing=op("Where", present, math.nan, -math.inf)
        )
        absent = op("Expand", np.array([-math.inf, -math.inf, -1]), op("Concat", grid, [3], axis=0))
        return op("Flatten", op("ScatterND", absent, places, found))

    def _decided(self, op: Builder, number: int, outputs: str, rows: Arriving) -> tuple[str, str, Arriving]:
        score = op("Sum", outputs, op("Sub", outputs, outputs), rows.veto)  # NaN unless it is finite
        scores = op("ScatterND", op("Add", rows.standing, math.nan), rows.places, op("Squeeze", score, [1]))
        threshold = self.cascade.stages[number].threshold
        examples = torch.ones(ROWS, LENGTH), torch.zeros(ROWS, LENGTH)
        standing = self._traced(
            op,
            lambda *values: self.spec.settled(*values, threshold),
            *zip((rows.standing, scores), examples, strict=True),
        )
        own = op("Unsqueeze", op("GatherND", standing, rows.places), [1])
        return op("Concat", score, own, axis=1), op("IsNaN", own), rows._replace(standing=standing)

    def _of_fallback(self, op: Builder, outputs: str, raw: dict[str, str]) -> tuple[str, str]:
        broken = op("IsNaN", op("Sub", outputs, outputs))
        return op("Concat", outputs, op("Add", outputs, math.nan), axis=1), broken

    def _fields(self, op: Builder, results: str) -> Fields:
        grid = op("Shape", self.signature.input_layout.fields[0].name, end=2)
        by_document = op("Reshape", results, op("Concat", grid, [3], axis=0), allowzero=1)
        scores, standing, stages = (op("Gather", by_document, column, axis=2) for column in range(3))
        matrix = scores, torch.ones(ROWS, LENGTH)
        stage, unanswered = self._stage_of(op, op("ReduceMax", stages, [1]))

        def traced(function: Callable[..., Tensor], *arguments: Argument) -> str:
            return _with_a_row(op, lambda *values: self._traced(op, function, *values), *arguments)

        label = traced(self.spec.chosen, (standing, torch.zeros(ROWS, LENGTH)), matrix)
        return {
            "label": (op("Where", op("Unsqueeze", unanswered, [1]), -1, label), INTEGER, [self.spec.top_k]),
            "stage": (stage, INTEGER, []),
            "margin": (traced(self.spec.confidence, matrix), FLOAT, []),
            "scores": (scores, FLOAT, ["documents"]),
        }


def _with_a_row(op: Builder, function: Callable[..., str], *arguments: Argument) -> str:
    """Apply a function with one more row, and drop that again, as TopK crashes on an empty batch."""
    longer = [(op("Pad", value, [0, 1], "", [0]), example) for value, example in arguments]
    return op("Slice", function(*longer), [0], [-1], [0])

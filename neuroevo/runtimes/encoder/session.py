"""A session that runs the encoder layers of a graph in the fused kernel, and the rest in onnxruntime."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from onnx import ModelProto, ValueInfoProto

from neuroevo.runtimes.encoder.graph import Tokens, stored_layers
from neuroevo.runtimes.encoder.lookups import LookupKernel, Lookups
from neuroevo.runtimes.encoder.patches import Patches, PatchKernel
from neuroevo.runtimes.encoder.support import has_instructions
from neuroevo.runtimes.onnx.graph import OnnxGraph
from neuroevo.runtimes.onnx.sessions import session_of
from neuroevo.runtimes.onnx.weight_file import WeightFile

Arrays = dict[Any, np.ndarray]


class EncoderSession:
    """Runs a graph from `graph.LayerWriter` like an onnxruntime session. Threads may call it at once.

    Attributes:
        row_by_row: set it to give a row the same bits in any batch. The kernel always does, but onnxruntime
            orders the sums of the head by the shape of the batch, so the head must then run for each row.

    Raises:
        ImportError: if the kernel cannot run on this machine.
        ValueError: if the graph has no single stack of such layers.
    """

    row_by_row = False

    def __init__(self, model: ModelProto, threads: int, weights: WeightFile | None = None) -> None:
        if not has_instructions():
            raise ImportError("The kernel for encoders needs numba, and a processor with AVX-512 VNNI.")
        from neuroevo.kernels.encoder_stack import Stack  # it imports numba

        graph = OnnxGraph(model, weights)
        stored = stored_layers(graph)
        if not stored or any(first.outputs != second.inputs for first, second in pairwise(stored)):
            raise ValueError("it has no stack of encoder layers")
        # If there is a hidden state, the layers after it only serve this part's own exit.
        outputs = [value.name for value in model.graph.output]
        n_shared = next((n for n, found in enumerate(stored, 1) if found.outputs.x in outputs), len(stored))
        layers = [found.layer for found in stored]
        self._embeddings = _embeddings_of(graph, stored[0].inputs)
        self._stacks = [Stack(part, threads) for part in (layers[:n_shared], layers[n_shared:]) if part]
        self._results = [stored[n_shared - 1].outputs, stored[-1].outputs]
        self._head = _Piece(graph, [graph.output], stored[-1].outputs.declared(layers[-1].width))

    def run(self, outputs: Sequence[str], feeds: Arrays) -> list[np.ndarray]:
        """Return the scores, and any hidden state. A row that the kernel refuses gets NaN scores."""
        x, mask = self._embeddings.run(feeds)
        values: Arrays = {}
        for stack, names in zip(self._stacks, self._results, strict=False):
            x, mask, refused = stack.run(x, mask)
            values |= {names.x: x, names.mask: mask}
        (scores,) = [self._head_by_row(x, mask)] if self.row_by_row else self._head.run(values)
        if refused is not None:
            scores[refused] = np.nan
        return [scores, *(values[name] for name in outputs[1:])]

    def _head_by_row(self, x: np.ndarray, mask: Any) -> np.ndarray:
        """Run the head on each row, without its padding. A tagger's scores are padded again with zeros."""
        names = self._results[-1]
        lengths = x.shape[1] - mask[:, ::-1, 0].argmax(1)
        rows = [
            self._head.run({names.x: x[row, None, :length], names.mask: mask[row, None, :length]})[0]
            for row, length in enumerate(lengths)
        ]
        if rows[0].ndim == 2:
            return np.concatenate(rows)
        return np.concatenate([np.pad(row, [(0, 0), (0, x.shape[1] - row.shape[1]), (0, 0)]) for row in rows])


def _embeddings_of(graph: OnnxGraph, tokens: Tokens) -> "LookupKernel | PatchKernel | _GraphStart":
    """Return what computes the `tokens` that enter the first layer."""
    if lookups := Lookups.stored_in(graph):
        return LookupKernel(lookups)
    if patches := Patches.stored_in(graph):
        return PatchKernel(patches)
    return _GraphStart(graph, tokens)


class _Piece:
    """The part of a graph that computes some values from its inputs, or from `given` inner values."""

    def __init__(self, graph: OnnxGraph, outputs: list[str], given: dict[str, ValueInfoProto]) -> None:
        self._session = session_of(graph.model(outputs, given))
        self._inputs = [value.name for value in self._session.get_inputs()]
        self._outputs = outputs

    def run(self, values: Arrays) -> list[np.ndarray]:
        return self._session.run(self._outputs, {name: values[name] for name in self._inputs})


class _GraphStart:
    """Gives the tokens that enter the first layer. In a later part of a chain, they are its inputs."""

    def __init__(self, graph: OnnxGraph, tokens: Tokens) -> None:
        self._names = [name for name in tokens if name]
        self._piece = None if tokens.x in graph.inputs else _Piece(graph, self._names, {})

    def run(self, feeds: Arrays) -> tuple[np.ndarray, np.ndarray | None]:
        x, *mask = self._piece.run(feeds) if self._piece else (feeds[name] for name in self._names)
        return x, mask[0] if mask else None

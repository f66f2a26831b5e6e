"""The usual embeddings of a text encoder: a sum of table rows, and a layer norm.

The kernel computes them for the real tokens only, which saves a tenth of a small model's time.
"""

from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from neuroevo.kernels.encoder_weights import Norm
from neuroevo.runtimes.encoder.graph import (
    LAST,
    Tokens,
    described,
    descriptions,
    with_arrays,
    with_names,
    write_norm,
)
from neuroevo.runtimes.onnx.graph import OnnxGraph


class Tables(NamedTuple):
    """The rows that are added up for each token. The large table is in int8, which saves only memory."""

    levels: np.ndarray  # [vocabulary, W]
    scales: np.ndarray  # [vocabulary, 1]
    feature_scales: np.ndarray  # [W]
    positions: np.ndarray  # [longest row, W]
    types: np.ndarray  # [token types, W]; empty if the model reads none


class Lookups(NamedTuple):
    """Embeddings that read the `[N, T]` inputs of these names. A token is real where `mask` is not `pad`."""

    ids: str
    type_ids: str | None
    mask: str
    pad: int
    tables: Tables
    norm: Norm

    def write(self, op: OnnxGraph) -> Tokens:
        """Add the nodes that compute the embeddings and their mask."""
        named = with_names(op, self)
        tables = named.tables
        ids = op("Cast", self.ids, to=TensorProto.INT64)
        levels = op("Cast", op("Gather", tables.levels, ids), to=TensorProto.FLOAT)
        x = op("Mul", op("Mul", levels, op("Gather", tables.scales, ids)), tables.feature_scales)
        places = op("Range", 0, op("Squeeze", op("Shape", ids, start=1)), 1)
        x = op("Add", x, op("Gather", tables.positions, places))
        if self.type_ids:
            x = op("Add", x, op("Gather", tables.types, op("Cast", self.type_ids, to=TensorProto.INT64)))
        is_padding = op("Equal", op("Cast", self.mask, to=TensorProto.INT64), self.pad)
        mask = op("Unsqueeze", op("Not", is_padding), LAST)
        return Tokens(described(op, write_norm(op, named.norm, x), {"lookups": named}), mask)

    @classmethod
    def stored_in(cls, graph: OnnxGraph) -> "Lookups | None":
        """Return the embeddings that `write` has added to the graph, if there are any."""
        for _, description in descriptions(graph, "lookups"):
            *names, tables, norm = description["lookups"]
            return cls._make([*names, with_arrays(graph, Tables, tables), with_arrays(graph, Norm, norm)])
        return None


class LookupKernel:
    """Computes `Lookups` in compiled code.

    Raises:
        ValueError: if the tables do not fit together. The compiled code relies on that.
    """

    def __init__(self, lookups: Lookups) -> None:
        from neuroevo.kernels.encoder_inputs import look_up

        levels, scales, feature_scales, positions, types = lookups.tables
        n_words, self._width = levels.shape
        types = types if lookups.type_ids else np.zeros((1, self._width))
        weights, biases, epsilon = lookups.norm
        by_feature = np.stack([feature_scales, weights, biases])
        rows = [array.reshape(len(array), self._width) for array in (positions, types, by_feature)]
        floats = [np.array(array, np.float32) for array in (scales.reshape(n_words), *rows)]
        self._tables = np.require(levels, np.int8, ["C", "W"]), *floats, float(epsilon)
        self._inputs = lookups[:4]
        self._look_up = look_up

    def run(self, feeds: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return the `[N, T, W]` states, of which only the real ones are set, and their `[N, T, 1]` mask."""
        ids_name, type_name, mask_name, pad = self._inputs
        ids = np.ascontiguousarray(feeds[ids_name], np.int64)
        type_ids: Any = np.ascontiguousarray(feeds[type_name], np.int64) if type_name else np.zeros_like(ids)
        mask = feeds[mask_name] != pad
        x = np.empty((*ids.shape, self._width), np.float32)
        if not (
            ids.shape == type_ids.shape == mask.shape and self._look_up(ids, type_ids, mask, x, *self._tables)
        ):
            raise IndexError("A token, its type or its position is outside its embedding table.")
        return x, mask[:, :, None]

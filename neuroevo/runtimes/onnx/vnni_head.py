"""Computing the levels that the VNNI kernel reads, from the input of a graph."""

from collections.abc import Callable
from typing import Any

import numpy as np

from neuroevo.runtimes.onnx.graph import OnnxGraph, attributes_of
from neuroevo.runtimes.onnx.sessions import session_of


class LevelsOfInput:
    """The nodes of a graph that lead to the value named `levels`.

    The quantiser ends them with Pad, Sub, Mul and QuantizeLinear, each of which is a pass over the batch in
    onnxruntime. The kernel `quantise` does those four in one pass, and onnxruntime runs any before them.

    Args:
        example: one row of the graph's input.
    """

    def __init__(
        self, graph: OnnxGraph, levels: str, example: np.ndarray, quantise: Callable[..., None]
    ) -> None:
        (self._input,) = graph.inputs
        self._quantise = quantise
        self._rounding = None
        self._session = self._session_for(graph, levels)
        expected = self(example)
        is_one_image = len(expected) == 1 and expected.ndim in (3, 4)
        if is_one_image and (found := _rounding_of(graph, levels, expected.shape[1])):
            source, low, factor, corner = found
            session = self._session_for(graph, source)
            values = session.run(None, {self._input: example})[0] if session else example
            if values.shape[:2] == expected.shape[:2] and values.ndim == expected.ndim:
                self._session = session
                self._rounding = low, factor, corner
                self._shape = values.shape[1:]
                self._template = expected  # its padding is the same for every row

    def _session_for(self, graph: OnnxGraph, value: str) -> Any:
        return None if value == self._input else session_of(graph.model([value]))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if self._session:
            x = self._session.run(None, {self._input: x})[0]
        if self._rounding is None:
            return x
        if x.shape[1:] != self._shape:  # the kernel checks no bounds
            raise ValueError(f"Expected rows of shape {list(self._shape)}, not {list(x.shape[1:])}.")
        low, factor, corner = self._rounding
        levels = self._template.repeat(len(x), 0)
        self._quantise(_as_images(np.ascontiguousarray(x)), low, factor, _as_images(levels), corner)
        return levels


def _as_images(x: np.ndarray) -> np.ndarray:
    return x.reshape(*x.shape[:2], -1, x.shape[-1])


def _rounding_of(
    graph: OnnxGraph, levels: str, n_channels: int
) -> tuple[str, np.ndarray, np.ndarray, tuple[int, int]] | None:
    """Return the name of the float value that becomes `levels`, and the arguments of the kernel for it."""
    producers = {node.output[0]: node for node in graph.nodes}
    arguments = []
    value = levels
    for op_type, count in (("QuantizeLinear", 2), ("Mul", 1), ("Sub", 1)):
        node = producers.get(value)
        if node is None or node.op_type != op_type or len(node.input) != 1 + count:
            return None
        arguments += [graph.constants.get(name) for name in node.input[1:]]
        value = node.input[0]
    if any(argument is None for argument in arguments):
        return None
    scale, zero, factor, low = map(np.asarray, arguments)
    is_by_channel = all(
        array.ndim > 1 and array.size == len(array) == n_channels and array.dtype == np.float32
        for array in (factor, low)
    )
    if not is_by_channel or (scale != 1).any() or zero.any():
        return None
    corner = [0, 0]
    if (node := producers.get(value)) and node.op_type == "Pad" and len(node.input) == 2:
        pads = graph.constants.get(node.input[1])
        is_constant = attributes_of(node).get("mode", b"constant") == b"constant"
        if is_constant and pads is not None and pads.min() >= 0:
            corner += pads[2 : len(pads) // 2].tolist()
            value = node.input[0]
    return value, low.ravel(), factor.ravel(), (corner[-2], corner[-1])

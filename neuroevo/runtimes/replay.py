"""Replaying a function as a CUDA graph, which launches all its kernels in one call.

On a few rows, launching a model's kernels from Python takes longer than running them. A graph has fixed
shapes, so the number of rows is rounded up to one of a few sizes.
"""

import logging
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Tensors = tuple[Tensor, ...]
Function = Callable[..., Tensors]  # the first axis of each input and output is the row

MAX_GRAPHS = 256  # for one function. Rows that differ in length need a graph for each length.
FEW_ROWS = 64  # on so few rows, the launches of a small network take longer than its kernels
MAX_SEEN = 4096  # the shapes that are remembered as having come once


def bucket_of(count: int) -> int:
    """Return the first of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on that is at least `count`."""
    power = 1 << (count - 1).bit_length()
    return 3 * power // 4 if count <= 3 * power // 4 else power


class CapturedCall(NamedTuple):
    """A captured call. `replay` reads the `inputs` and overwrites the `outputs`."""

    inputs: Tensors
    replay: Callable[[], object]
    outputs: Tensors


class CudaCapture:
    """Captures the graphs of one function on one GPU. They share their working memory."""

    def __init__(self) -> None:
        self._pool: Any = None

    def is_possible(self, x: Tensor) -> bool:
        """Return whether a graph can run on `x`. On several streams, its calls would overwrite each other."""
        return x.is_cuda and torch.cuda.current_stream(x.device) == torch.cuda.default_stream(x.device)

    def graph(self, function: Function, inputs: Tensors) -> CapturedCall:
        """Capture `function(*inputs)`. This raises an error if the function waits for the GPU."""
        device = inputs[0].device
        graph = torch.cuda.CUDAGraph()
        stream = _capturing_stream(device)
        torch.cuda.synchronize(device)
        with _CAPTURING, torch.cuda.device(device), torch.cuda.stream(stream):
            function(*inputs)  # libraries allocate their workspaces in the first call on a stream
            stream.synchronize()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                outputs = function(*inputs)
            finally:
                graph.capture_end()
        self._pool = graph.pool()
        return CapturedCall(inputs, graph.replay, outputs)


_CAPTURING = threading.Lock()


@cache
def _capturing_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


class Replayed:
    """Calls a function through CUDA graphs where it can, and directly otherwise. Threads may share it.

    A shape is captured when it comes for the second time. If a capture fails, none is tried again.

    Args:
        function: it must treat each row on its own, and do the same work for all inputs of one shape.
        max_rows: larger batches call the function directly.
    """

    def __init__(self, function: Function, max_rows: int) -> None:
        self._function = function
        self._max_rows = max_rows
        self._capture = CudaCapture()
        self._graphs: dict[Any, CapturedCall] = {}
        self._seen: set[Any] = set()
        self._lock = threading.Lock()

    def __call__(self, *inputs: Tensor) -> Tensors:
        count = inputs[0].shape[0]
        if 0 < count <= self._max_rows and self._capture.is_possible(inputs[0]):
            with self._lock:
                if graph := self._graph_for(inputs, bucket_of(count)):
                    for buffer, x in zip(graph.inputs, inputs, strict=True):
                        buffer[:count].copy_(x)
                    graph.replay()
                    return tuple(output[:count].clone() for output in graph.outputs)
        return self._function(*inputs)

    def _graph_for(self, inputs: Tensors, size: int) -> CapturedCall | None:
        key = (size, *((x.shape[1:], x.dtype) for x in inputs))
        if key in self._graphs or len(self._graphs) == MAX_GRAPHS:
            return self._graphs.get(key)
        if key not in self._seen:
            if len(self._seen) < MAX_SEEN:
                self._seen.add(key)
            return None
        try:
            with torch.inference_mode(False), torch.no_grad():  # the buffers are also written outside it
                buffers = tuple(
                    x[:1].expand(size, *x.shape[1:]).clone(memory_format=torch.contiguous_format)
                    for x in inputs
                )
                self._graphs[key] = self._capture.graph(self._function, buffers)
        except RuntimeError:  # this includes running out of memory, as a direct call needs less
            logging.getLogger(__name__).debug("The model runs without CUDA graphs.", exc_info=True)
            self._max_rows = 0
        return self._graphs.get(key)


def replayed(module: nn.Module) -> Callable[[Tensor], Tensor]:
    """Return a function that calls a module from one tensor to one tensor, through graphs on few rows."""
    # A graph holds the addresses of the weights, so their memory must outlive it even if they are replaced.
    weights = list(module.state_dict().values())
    function = Replayed(lambda x, _=weights: (module(x),), FEW_ROWS)
    return lambda x: function(x)[0]

"""The ways to run one stored ONNX graph."""

from typing import NamedTuple

ONNXRUNTIME = "onnxruntime"
OPENVINO = "openvino"
ENCODER_KERNEL = "neuroevo-encoder"  # it runs only the graphs that `runtimes.encoder` has written
DOMAINS = ("", "ai.onnx", "ai.onnx.ml")  # of the standard operators, which are all that a graph may hold
PRECISIONS = ("float32", "bfloat16")


class RunOptions(NamedTuple):
    """How a graph runs. The defaults give the *portable* form, whose scores are alike on any processor.

    Attributes:
        runtime: `ONNXRUNTIME`, `OPENVINO` or `ENCODER_KERNEL`.
        precision: one of `PRECISIONS`, for the layers that the graph itself does not round to int8.
        call_rows: the most rows in one call. With None, the size of the input decides.
    """

    runtime: str = ONNXRUNTIME
    precision: str = "float32"
    call_rows: int | None = None

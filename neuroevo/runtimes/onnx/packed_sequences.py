"""Packed sequences, which PyTorch's exporter cannot follow, as ONNX's recurrent operators with lengths.

While a model is traced, a PackedSequence holds the padded `[steps, rows, ...]` as its data, and a mask of
`[steps, rows]` in the place of its batch sizes.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from neuroevo.core.torch_state import overridden

# For each mode: ONNX's operator, its gates by their places in PyTorch, and its attributes.
OPERATORS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "LSTM": ("LSTM", [0, 3, 1, 2], {}),
    "GRU": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "RNN_TANH": ("RNN", [0], {}),
}


@contextmanager
def traceable_packing(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for kind in (nn.LSTM, nn.GRU, nn.RNN):
            if any(isinstance(one, kind) for one in model.modules()):
                packing = SimpleNamespace(_pack_padded_sequence=_packed, _pad_packed_sequence=_padded)
                stack.enter_context(overridden(rnn, _VF=packing))
                stack.enter_context(overridden(kind, forward=_taking_packed(kind.forward)))
        yield


def _packed(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    return x, torch.arange(x.shape[0], device=lengths.device)[:, None] < lengths


def _padded(x: Tensor, real: Tensor, batch_first: bool, padding: float, steps: int) -> tuple[Tensor, Tensor]:
    x = torch.where(real.to(x.device).view(*real.shape, *[1] * (x.ndim - 2)), x, padding)
    x = nn.functional.pad(x, (*[0, 0] * (x.ndim - 1), 0, steps - x.shape[0]), value=padding)
    return x.transpose(0, 1) if batch_first else x, real.sum(0)


def _taking_packed(usual: Any) -> Any:
    def forward(self: nn.RNNBase, input: Any, hx: Any = None) -> Any:
        return (_recurrent if isinstance(input, rnn.PackedSequence) else usual)(self, input, hx)

    return forward


def _recurrent(net: Any, packed: rnn.PackedSequence, start: Any) -> Any:
    if net.proj_size or net.mode not in OPERATORS:
        raise ValueError("of packed sequences, only a plain LSTM, GRU or tanh RNN is exported")
    (operator, gates, options), (x, real, order, back) = OPERATORS[net.mode], packed
    sides, units, (steps, rows) = 1 + net.bidirectional, net.hidden_size, real.shape
    start = () if start is None else net.permute_hidden(start, order)
    starts, ends = [start] if isinstance(start, Tensor) else start, []
    options = options | {"hidden_size": units, "direction": "bidirectional" if sides > 1 else "forward"}
    shapes = [(steps, sides, rows, units), *[(sides, rows, units)] * (1 + (operator == "LSTM"))]
    for first in range(0, sides * net.num_layers, sides):
        weights, recurrent, *biases = (
            torch.stack([torch.cat([one.chunk(len(gates))[gate] for gate in gates]) for one in by_side])
            for by_side in zip(*net.all_weights[first : first + sides], strict=True)
        )
        inputs = [x, weights, recurrent, torch.cat(biases, 1) if biases else None, real.sum(0).int()]
        x, *end = torch.onnx.ops.symbolic_multi_out(
            operator,
            [*inputs, *(one[first : first + sides] for one in starts)],
            options,
            dtypes=[x.dtype] * len(shapes),
            shapes=shapes,
        )
        x = x.transpose(1, 2).flatten(2)
        ends.append(end)
    last = tuple(map(torch.cat, zip(*ends, strict=True)))
    return packed._replace(data=x), net.permute_hidden(last if operator == "LSTM" else last[0], back)

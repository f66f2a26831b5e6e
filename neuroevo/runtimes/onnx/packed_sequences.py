"""Tracing packed sequences, which PyTorch's exporter cannot follow, to ONNX's recurrent operators.

While a model is traced, a PackedSequence is not really packed. Its data is the padded `[steps, rows, ...]`
tensor, and a `[steps, rows]` mask takes the place of its batch sizes.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from neuroevo.core.torch_state import overridden

# For each mode: ONNX's operator, PyTorch's numbers of the gates in ONNX's order, and its attributes.
OPERATORS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "LSTM": ("LSTM", [0, 3, 1, 2], {}),
    "GRU": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "RNN_TANH": ("RNN", [0], {}),
}


@contextmanager
def traceable_packing(model: nn.Module) -> Iterator[None]:
    """Within this context, packing and the recurrent layers of `model` can be traced."""
    with ExitStack() as stack:
        for kind in (nn.LSTM, nn.GRU, nn.RNN):
            if any(isinstance(module, kind) for module in model.modules()):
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


def _taking_packed(original: Any) -> Any:
    def forward(self: nn.RNNBase, input: Any, hx: Any = None) -> Any:
        return (_recurrent if isinstance(input, rnn.PackedSequence) else original)(self, input, hx)

    return forward


def _recurrent(net: Any, packed: rnn.PackedSequence, initial: Any) -> Any:
    """Do what `net.forward` does, with one ONNX operator for each layer."""
    if net.proj_size or net.mode not in OPERATORS:
        raise ValueError("with packed sequences, only a plain LSTM, GRU or tanh RNN can be exported")
    operator, gate_order, options = OPERATORS[net.mode]
    x, real, sorted_indices, unsorted_indices = packed
    steps, rows = real.shape
    directions = 1 + net.bidirectional
    options = options | {
        "hidden_size": net.hidden_size,
        "direction": "bidirectional" if net.bidirectional else "forward",
    }
    initial = () if initial is None else net.permute_hidden(initial, sorted_indices)
    initial_states = [initial] if isinstance(initial, Tensor) else initial
    state_shapes = [(directions, rows, net.hidden_size)] * (2 if operator == "LSTM" else 1)
    shapes = [(steps, directions, rows, net.hidden_size), *state_shapes]

    def in_onnx_order(weight: Tensor) -> Tensor:
        return torch.cat([weight.chunk(len(gate_order))[gate] for gate in gate_order])

    final_states = []
    for first in range(0, directions * net.num_layers, directions):
        layer = slice(first, first + directions)
        weights, recurrent, *biases = (
            torch.stack(list(map(in_onnx_order, by_direction)))
            for by_direction in zip(*net.all_weights[layer], strict=True)
        )
        inputs = [x, weights, recurrent, torch.cat(biases, 1) if biases else None, real.sum(0).int()]
        inputs += [state[layer] for state in initial_states]
        x, *states = torch.onnx.ops.symbolic_multi_out(
            operator, inputs, options, dtypes=[x.dtype] * len(shapes), shapes=shapes
        )
        x = x.transpose(1, 2).flatten(2)
        final_states.append(states)
    final = tuple(map(torch.cat, zip(*final_states, strict=True)))
    return packed._replace(data=x), net.permute_hidden(
        final if operator == "LSTM" else final[0], unsorted_indices
    )

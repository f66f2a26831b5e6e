"""PyTorch's recurrent layers, written in operations that `torch.vmap` can batch over their weights."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

State = Sequence[Tensor]  # the hidden values, and for an LSTM also the cell's
# Takes the weighted sums of the input and of the hidden values, and the state. It returns the next state.
Cell = Callable[[Tensor, Tensor, State], State]


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    admit, keep, candidate, emit = (from_input + from_hidden).chunk(4, -1)
    cell = keep.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    inputs = from_input.chunk(3, -1)
    hidden = from_hidden.chunk(3, -1)
    reset = (inputs[0] + hidden[0]).sigmoid()
    keep = (inputs[1] + hidden[1]).sigmoid()
    candidate = (inputs[2] + reset * hidden[2]).tanh()
    return (candidate + keep * (state[0] - candidate),)


CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_input, from_hidden, state: ((from_input + from_hidden).tanh(),),
    "rnn_relu": lambda from_input, from_hidden, state: ((from_input + from_hidden).relu(),),
}


def _one_step(cell: Cell, x: Tensor, given: Any, on_input: Tensor, on_hidden: Tensor, *biases: Any) -> Any:
    """Do what `torch.lstm_cell` and its like do."""
    state = [given] if isinstance(given, Tensor) else given
    state = cell(linear(x, on_input, biases[0]), linear(state[0], on_hidden, biases[1]), state)
    return state[0] if isinstance(given, Tensor) else state


def _sequence(cell: Cell, x: Tensor, given: Any, weights: Sequence[Tensor], *options: Any) -> Any:
    """Do what `torch.lstm` and its like do in eval mode, where there is no dropout."""
    has_biases, n_layers, _, _, bidirectional, batch_first = options
    first_states = [given] if isinstance(given, Tensor) else given
    directions = 1 + bidirectional
    count = len(weights) // (n_layers * directions)
    x = x.transpose(0, 1) if batch_first else x
    last_states = []
    for layer in range(n_layers):
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            on_input, on_hidden, *others = weights[index * count : (index + 1) * count]
            input_bias, hidden_bias, *projection = others if has_biases else (None, None, *others)
            state: State = [part[index] for part in first_states]
            order = -1 if direction else 1
            hidden = []
            for values in x.unbind()[::order]:
                state = _one_step(cell, values, state, on_input, on_hidden, input_bias, hidden_bias)
                for matrix in projection:
                    state = (linear(state[0], matrix), state[1])  # type: ignore[arg-type]
                hidden.append(state[0])
            outputs.append(torch.stack(hidden[::order]))
            last_states.append(state)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last_states, strict=True))


REPLACED: dict[Any, Callable[..., Any]] = {
    **{getattr(torch, name): partial(_sequence, cell) for name, cell in CELLS.items()},
    **{getattr(torch, f"{name}_cell"): partial(_one_step, cell) for name, cell in CELLS.items()},
}


class BatchableRecurrence(TorchFunctionMode):
    """Inside this mode, `nn.LSTM`, `nn.GRU`, `nn.RNN` and their cells work under `torch.vmap`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return REPLACED.get(function, function)(*args, **(kwargs or {}))

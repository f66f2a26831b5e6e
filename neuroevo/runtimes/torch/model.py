"""The stage models that PyTorch runs in a low precision, on the device of their batch."""

from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from neuroevo.core.batches import ONLY, Batch, first_of, mapped, n_rows, tensors_of
from neuroevo.core.errors import check_choice
from neuroevo.core.failures import raise_if_transient
from neuroevo.data.layout import Layout
from neuroevo.data.log import CPU
from neuroevo.runtimes.machine_cache import digest
from neuroevo.runtimes.model import Saved, StageModel, exported, run_in_pieces
from neuroevo.runtimes.onnx.unpadding import Padding
from neuroevo.runtimes.relay import STATE, Relay, Scores, State
from neuroevo.runtimes.replay import Function, Replayed, Tensors
from neuroevo.runtimes.torch.precision import (
    PRECISIONS,
    TorchOptions,
    duplicate,
    wide_layers,
)
from neuroevo.runtimes.torch.program import TorchProgram, from_bytes, to_bytes

if TYPE_CHECKING:
    from onnx import ModelProto

SCORES = "scores"  # the name of a program's first output
GPU_LENGTH_STEP = 8  # on a GPU, the length of a group is a multiple of this, so that few graphs are needed


class TorchStage(StageModel):
    """A stage model whose weights are converted to its `options` when it first runs on a device."""

    runtime = "torch"
    external = True
    differentiable = False
    _n_scores: int | None = None  # known once a stage holds the model
    _fallback: tuple[nn.Module, ...] = ()  # if it shares those weights; a tuple, so that it is no submodule

    def __init__(self, macs: int, options: TorchOptions) -> None:
        super().__init__()
        check_choice("The precision of a stage", options.precision, PRECISIONS)
        self.macs = macs
        self.options = options
        self._running: dict[torch.device, Any] = {}

    def with_options(self, options: TorchOptions) -> Self:
        """Return the same weights in another form. It has the same `before`."""
        changed = copy(self)
        changed.options = options
        changed._fallback = self._fallback
        return changed

    def portable(self) -> StageModel:
        in_float32 = self.options.in_float32()
        return self if in_float32 == self.options else self.with_options(in_float32)

    def forward(self, x: Batch) -> Tensor:
        """Return the `[N, classes]` scores. The earlier parts of its chain are run first."""
        if not n_rows(x):  # some operators refuse an empty batch
            return self(mapped(x, lambda tensor: tensor.new_ones(1, *tensor.shape[1:])))[:0]
        relay = Relay(x)
        rows = np.arange(n_rows(x))
        for part in (*self.before, self):
            scores: Any = relay.scores(part, rows)
        return scores

    def run(self, batch: Batch, rows: np.ndarray, state: State | None = None) -> tuple[Scores, State | None]:
        device = first_of(batch).device
        try:
            with torch.no_grad():
                if device not in self._running:
                    with torch.inference_mode(False), torch.no_grad():
                        self._running = {device: self._built(self.options.on(device), device)}
                return self._outputs(self._running[device], batch, rows, state or {})
        except Exception as error:  # the user's code may raise anything
            raise_if_transient(error)
            if self._n_scores is None:
                raise
            # In a stage, NaN defers the rows. The empty state makes the later parts of the chain fail too.
            scores = torch.full((len(rows), self._n_scores), torch.nan, dtype=torch.float32, device=device)
            return scores, {} if self.writes_state else None

    def has_wide_layers(self) -> bool:
        """Return whether the scope "dense" would change any layer."""
        raise NotImplementedError

    def _built(self, options: TorchOptions, device: torch.device) -> Any:
        """Return what `_outputs` calls on this device."""
        raise NotImplementedError

    def _outputs(
        self, built: Any, batch: Batch, rows: np.ndarray, state: State
    ) -> tuple[Tensor, State | None]:
        raise NotImplementedError

    def serve_in_stage(self, n_scores: int) -> None:
        self._n_scores = n_scores

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "_running": {},
            "_fallback": (),
        }  # a user's model may not be picklable


def _rows_of(batch: Batch, rows: np.ndarray) -> Batch:
    """Select rows without making the host wait for the device."""
    if len(rows) == n_rows(batch):
        return batch
    places = torch.from_numpy(rows).to(first_of(batch).device, non_blocking=True)
    return mapped(batch, lambda tensor: tensor.index_select(0, places))


def _in_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


class RoundedFallback(TorchStage):
    """The fallback itself in a low precision. It needs no tracing, and no weights of its own are saved."""

    kind = "rounded"

    def beside(self, fallback: nn.Module) -> StageModel:
        bound = copy(self)  # another cascade may hold this object, with another fallback
        bound._fallback = (fallback,)
        return bound

    @property
    def structure(self) -> str:  # type: ignore[override]
        layers = [type(layer).__name__ for fallback in self._fallback for layer in fallback.modules()]
        return digest([layers, self.macs, self.options])

    @property
    def fallback(self) -> nn.Module:
        """The model that `beside` has given it."""
        return self._fallback[0]

    def has_wide_layers(self) -> bool:
        return bool(wide_layers(self.fallback))

    def _built(self, options: TorchOptions, device: torch.device) -> Any:
        module = duplicate(self.fallback, options, device)

        def scores(batch: Batch) -> Tensor:
            with options.autocast(device):
                return module(mapped(batch, partial(_in_dtype, dtype=options.dtype))).float()

        return scores

    def _outputs(
        self, built: Any, batch: Batch, rows: np.ndarray, state: State
    ) -> tuple[Tensor, State | None]:
        return run_in_pieces(built, _rows_of(batch, rows)), None

    def exported(self, example: Batch, layout: Layout | None = None) -> "ModelProto":
        return exported(self.fallback, example, layout)

    def saved(self) -> Saved:
        return Saved({"options": self.options._asdict()}, {})

    @classmethod
    def restored(cls, saved: Saved) -> "RoundedFallback":
        """Rebuild a model from the result of `saved`. The cascade that holds it gives it the fallback."""
        return cls(int(saved.data["macs"]), TorchOptions(**saved.data["options"]))


class ProgramModel(TorchStage):
    """An exported model, or one part of a chain. Its hidden state stays on the device.

    Attributes:
        programs: they run in turn, and each reads the state of the one before it. There are several only if
            exits were removed from the chain.
        padding: how its inputs are padded, if cutting the padding off changes no score.
    """

    kind = "program"

    def __init__(
        self,
        programs: Sequence[TorchProgram],
        macs: int,
        options: TorchOptions,
        padding: Padding | None = None,
    ) -> None:
        super().__init__(macs, options)
        self.padding = padding
        self._open(programs)

    def _open(self, programs: Sequence[TorchProgram]) -> None:
        self.programs = list(programs)
        self._inputs = [field.name for field in programs[0].inputs.fields]
        self._ragged = [1 in field.ragged_axes for field in programs[0].inputs.fields]
        self._states = list(programs[-1].outputs)[1:]
        self.reads_state = self._inputs[0].startswith(STATE)
        self.writes_state = bool(self._states)
        self._running = {}

    @property
    def structure(self) -> str:  # type: ignore[override]
        return digest([[program.outline() for program in self.programs], self.options, bool(self.padding)])

    def module(self, options: TorchOptions, device: torch.device) -> nn.Module:
        """Return the plain module, which maps the input tensors to the scores and any hidden state."""
        convert = partial(options.converted, device=device)
        module = _InTurn([program.module(device, options.dtype, convert) for program in self.programs])
        return options.with_dense_layers(module)

    def has_wide_layers(self) -> bool:
        return bool(wide_layers(self.module(TorchOptions(), CPU)))

    def _built(self, options: TorchOptions, device: torch.device) -> Function:
        module = self.module(options, device)

        def outputs(*inputs: Tensor) -> Tensors:
            with options.autocast(device):
                scores, *state = module(*(_in_dtype(tensor, options.dtype) for tensor in inputs))
            return scores.float(), *state

        return Replayed(outputs, options.replay_rows)

    def _outputs(
        self, built: Any, batch: Batch, rows: np.ndarray, state: State
    ) -> tuple[Tensor, State | None]:
        tensors = state if self.reads_state else tensors_of(_rows_of(batch, rows))
        inputs = [tensors[name if name in tensors else ONLY] for name in self._inputs]
        if self.padding and (call_tokens := self.options.call_tokens) is not None:
            scores, *hidden = self._in_groups(built, inputs, self.padding._replace(call_tokens=call_tokens))
        else:
            scores, *hidden = built(*inputs)
        return scores, dict(zip(self._states, hidden, strict=True)) if hidden else None

    def _in_groups(self, function: Function, inputs: list[Tensor], padding: Padding) -> Tensors:
        """Run rows of like length together. The host waits for the device once, to learn the lengths."""
        named = dict(zip(self._inputs, inputs, strict=True))
        lengths = padding.lengths(
            {name: named[name].numpy(force=True) for name in (padding.name, *padding.masks)}
        )
        groups = list(padding.groups(lengths))
        order = np.concatenate(groups)
        device = inputs[0].device
        step = 1 if device == CPU else GPU_LENGTH_STEP
        forth, back = torch.from_numpy(np.stack([order, order.argsort()])).to(device, non_blocking=True)
        parts = []
        for group, places in zip(groups, forth.split(list(map(len, groups))), strict=True):
            length = -(-int(lengths[group[0]]) // step) * step
            cut = (
                x[:, :length] if is_ragged else x for x, is_ragged in zip(inputs, self._ragged, strict=True)
            )
            parts.append(function(*(x.index_select(0, places) for x in cut)))
        return tuple(_joined(column).index_select(0, back) for column in zip(*parts, strict=True))

    def joined_with(self, earlier: Sequence[Any]) -> "ProgramModel":
        chain = [*earlier, self]
        programs = [program for part in chain for program in part.programs]
        return ProgramModel(programs, sum(part.macs for part in chain), chain[0].options, chain[0].padding)

    def exported(self, example: Batch, layout: Layout | None = None) -> "ModelProto":
        """Return the model in float32. A later part of a chain has the hidden state as its inputs."""
        from onnx import helper

        from neuroevo.runtimes.onnx.tracing import traced

        example = mapped(example, lambda tensor: _in_dtype(tensor.cpu(), torch.float32))
        state: Any = None
        for part in self.before:
            state = part.portable().run(example, np.arange(n_rows(example)), state)[1]
        module = _OnBatch(self.module(TorchOptions(), CPU), self._inputs)
        model = traced(module, state or example, self.programs[0].inputs)
        for output, name in zip(model.graph.output[1:], self._states, strict=True):
            model.graph.node.append(helper.make_node("Identity", [output.name], [name]))
            output.name = name
        return model

    def saved(self) -> Saved:
        data = {"options": self.options._asdict(), "padding": self.padding}
        return Saved(data, {"programs": self.get_extra_state()})

    @classmethod
    def restored(cls, saved: Saved) -> "ProgramModel":
        """Rebuild a model from the result of `saved`, to which the run folder has added its MACs."""
        data, tensors = saved
        programs = from_bytes(tensors["programs"].numpy().tobytes())
        padding = data["padding"] and Padding(*data["padding"])
        return cls(programs, int(data["macs"]), TorchOptions(**data["options"]), padding)

    def get_extra_state(self) -> Tensor:
        return torch.frombuffer(bytearray(to_bytes(self.programs)), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self._open(from_bytes(state.cpu().numpy().tobytes()))


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """Join the results of groups. The first is the longest, and the others are padded with zeros or False."""
    if len(parts) == 1:
        return parts[0]
    longest = parts[0].shape[1]
    later_axes = (0, 0) * (parts[0].ndim - 2)
    return torch.cat(
        [x if x.shape[1] == longest else F.pad(x, (*later_axes, 0, longest - x.shape[1])) for x in parts]
    )


class _InTurn(nn.ModuleList):
    """Runs the modules of programs, each on the hidden state of the one before it."""

    def forward(self, *inputs: Tensor) -> Tensors:
        for module in self:
            outputs = module(*inputs)
            inputs = outputs[1:]
        return outputs


class _OnBatch(nn.Module):
    def __init__(self, module: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.module = module
        self.names = names

    def forward(self, batch: Batch) -> Tensors:
        return self.module(*map(tensors_of(batch).get, self.names))

"""The last steps of a plan that PyTorch serves: exporting the module, and choosing its precision."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.compress.encoders.model import Encoder
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.plan import AUTO, TRACED, GraphTransform, Plan, Transform
from neuroevo.core.batches import Batch, tensors_of
from neuroevo.core.failures import tolerating_errors
from neuroevo.core.torch_state import without_tf32
from neuroevo.data.layout import Layout
from neuroevo.data.log import as_log, collated, spread_sample, typical
from neuroevo.nets.macs import counted
from neuroevo.runtimes.chains import link
from neuroevo.runtimes.model import TorchModel
from neuroevo.runtimes.onnx.fidelity import batches_to_check, differing_shape
from neuroevo.runtimes.onnx.unpadding import Padding, padding_in
from neuroevo.runtimes.relay import STATE
from neuroevo.runtimes.replay import bucket_of
from neuroevo.runtimes.runtime import Compilation, NotApplicable, TorchRuntime
from neuroevo.runtimes.torch.model import SCORES, ProgramModel, RoundedFallback, TorchStage
from neuroevo.runtimes.torch.precision import HALF, TorchOptions
from neuroevo.runtimes.torch.tracing import program_of

CHECKED_ROWS = 4  # the scores of each form are compared with the float32 ones on so many rows
MAX_ERROR = 0.2  # the mean error that rounding can explain, as a share of the scores' spread
ERROR_FACTOR = 2  # a quicker form of one precision may have this many times the error of the most exact
CLEAR_GAIN = 0.95  # a later precision, or a CUDA graph, must take at most this share of the time
FEW_ROWS_SHARE = 0.25  # of a batch. Up to this, graphs are used if they only speed up a single row.


@dataclass(frozen=True)
class Export(GraphTransform):
    """Turns the module into a stage model in float32. An encoder with exits becomes a chain.

    The fallback itself needs no export. If that fails, or is not tried, the stage uses its code and weights.
    """

    tries_fallback: bool = True
    only_rounds = True

    def apply(self, model: Any, job: CompressionJob, rng: np.random.Generator) -> Any:
        (module,) = model.models
        is_fallback = module is job.model
        if not is_fallback:
            return Compilation(_exported(module, job))
        if self.tries_fallback:
            with tolerating_errors():
                is_wrapped = isinstance(module, TorchModel)
                return Compilation(_exported(module.traceable(job.sample) if is_wrapped else module, job))
        return Compilation([RoundedFallback(module.macs, TorchOptions()).beside(module)])


@dataclass(frozen=True)
class Round(GraphTransform):
    """Gives an exported model the fastest of some precisions that keeps its scores.

    Attributes:
        precisions: the preferred one first.
    """

    precisions: tuple[str, ...]
    only_rounds = True

    @property
    def precision(self) -> str:  # type: ignore[override]
        if len(self.precisions) > 1:
            return "low-precision"
        return "float" if self.precisions == ("float32",) else self.precisions[0]

    def apply(self, model: Any, job: CompressionJob, rng: np.random.Generator) -> Any:
        best: Any = None
        seconds_to_beat = np.inf
        for options in _accurate_options(model.models, self.precisions, job):
            parts = _in_form(model.models, options)
            if (seconds := sum(map(job.row_seconds, parts))) < seconds_to_beat:
                best = parts
                seconds_to_beat = CLEAR_GAIN * seconds
        if best is None:
            raise NotApplicable(f"PyTorch cannot run it in {' or '.join(self.precisions)}")
        if isinstance(best[0], ProgramModel):
            best = [_tuned(part, job) for part in best]
            link(best)
        return Compilation(best)


def in_torch(plan: Plan, on_gpu: bool) -> Plan:
    """Return the plan with PyTorch in place of its runtime and its graph transforms."""
    precisions: tuple[str, ...] = ("float32", "bfloat16")
    if on_gpu:
        precisions = (*HALF, "float32")
    elif plan.precision == "int8" or plan.runtime not in TRACED:
        precisions = (*precisions, "int8")
    if plan.float_precision != AUTO:
        precisions = tuple(name for name in precisions if name in (plan.float_precision, "int8"))
    on_module = [transform for transform in plan.transforms if not isinstance(transform, GraphTransform)]
    return replace(plan, transforms=(*on_module, Export(), Round(precisions)), runtime=TorchRuntime.name)


def whole_plans(on_gpu: bool, *first: Transform) -> list[Plan]:
    """Return a plan for each low precision of the device, the most exact first. `first` ends in `Export`."""
    precisions = HALF if on_gpu else ("bfloat16", "int8")
    return [Plan(f"{name} copy", (*first, Round((name,))), TorchRuntime.name) for name in precisions]


class _EncoderPart(nn.Module):
    """Some layers of an encoder, and the exit or the head after them. It returns the scores and its state."""

    def __init__(self, encoder: Encoder, start: int, end: int) -> None:
        super().__init__()
        self.is_last = end == len(encoder.layers)
        self.embeddings = None if start else encoder.embeddings
        self.layers = encoder.layers[start:end]
        self.head = encoder.head if self.is_last else encoder.exits[str(end)]

    def forward(self, batch: Batch) -> tuple[Tensor, ...]:
        x, mask = self.embeddings(batch) if self.embeddings else (*batch.values(), None)[:2]
        for layer in self.layers:
            x, mask = layer(x, mask)
        state = () if self.is_last else (x,) if mask is None else (x, mask)
        return self.head(x, mask), *state


def _parts_of(module: nn.Module) -> list[nn.Module]:
    if not isinstance(module, Encoder) or not module.exits:
        return [module]
    cuts = sorted(map(int, module.exits))
    return [
        _EncoderPart(module, start, end)
        for start, end in zip([0, *cuts], [*cuts, len(module.layers)], strict=True)
    ]


@torch.no_grad()
def _exported(module: nn.Module, job: CompressionJob) -> list[ProgramModel]:
    """Export a module, and raise a ValueError unless it keeps its scores at every length and batch size."""
    layout = as_log(job.x).layout
    example = job.sample  # its rows differ in length if any do, so the code for padding is exported
    mean_row = typical(job.x)
    padding = padding_in(example, layout, job.tokens)
    parts = []
    for number, part in enumerate(_parts_of(module), 1):
        state = _state_after(part, example, number)
        program = program_of(part, example, layout, [SCORES, *state])
        macs = max(counted(part, mean_row, 2).macs // 2, 1)
        parts.append(ProgramModel([program], macs, TorchOptions(call_tokens=0), padding))
        example = state
        mean_row = _state_after(part, mean_row, number)
        layout = _layout_of(state, layout.is_ragged)
        padding = Padding(list(state)[1], 0) if padding and len(state) > 1 else None
    link(parts)

    def failing_shape() -> list[int] | None:
        batches = batches_to_check(job.x, job.cost(job.model))
        with without_tf32():
            return differing_shape(parts[-1], module, batches, job.spread)

    shape = failing_shape()
    if shape and parts[0].padding:  # the module may depend on the padded length
        for part in parts:
            part.padding = None
        shape = failing_shape()
    if shape:
        raise ValueError(f"its exported form gives other scores on inputs of shape {shape}")
    return parts


def _state_after(part: nn.Module, batch: Batch, number: int) -> dict[str, Tensor]:
    tensors = part(batch)[1:] if isinstance(part, _EncoderPart) else ()
    return {f"{STATE}{number}/{name}": x for name, x in zip(("tokens", "mask"), tensors, strict=False)}


def _layout_of(state: dict[str, Tensor], is_ragged: bool) -> Layout:
    fields = Layout.of(state).fields if state else ()
    return Layout("dict", tuple(f._replace(shape=(None, *f.shape[1:])) if is_ragged else f for f in fields))


def _in_form(parts: Sequence[TorchStage], options: TorchOptions) -> list[TorchStage]:
    parts = [part.with_options(options) for part in parts]
    link(parts)
    return parts


def _options(precision: str, batch: Batch, has_wide_layers: bool) -> Iterator[TorchOptions]:
    """Yield the ways to run in one precision, those that are usually quicker first."""
    has_images = any(tensor.ndim == 4 for tensor in tensors_of(batch).values())
    scopes = {"float32": ["all"], "int8": ["dense"]}.get(precision, ["all", "autocast", "dense"])
    for scope in (scope for scope in scopes if has_wide_layers or scope != "dense"):
        for channels_last in (True, False) if has_images else (False,):
            yield TorchOptions(precision, scope, channels_last)


def _accurate_options(
    parts: Sequence[TorchStage], precisions: Sequence[str], job: CompressionJob
) -> Iterator[TorchOptions]:
    """Yield the options with these precisions that give about the scores of float32."""
    batch = collated(spread_sample(job.x, CHECKED_ROWS))
    expected = _in_form(parts, TorchOptions())[-1](batch)
    has_wide_layers = any(part.has_wide_layers() for part in parts)
    for precision in precisions:
        errors = {}
        for options in _options(precision, batch, has_wide_layers):
            with tolerating_errors():  # the user's code may refuse a dtype or a layout
                error = (_in_form(parts, options)[-1](batch) - expected).abs().mean().item()
                if error <= MAX_ERROR * job.spread:
                    errors[options] = error
        least = min(errors.values(), default=0)
        yield from (options for options, error in errors.items() if error <= ERROR_FACTOR * least)


def _tuned(part: ProgramModel, job: CompressionJob) -> ProgramModel:
    """Return the part with CUDA graphs if they pay, and with groups of like length unless they cost time."""
    if not job.x.is_cpu:
        part = with_graphs_that_pay(part, job)
    if not (part.padding and job.tokens):
        return part
    cost = job.cost(part)
    width = tensors_of(job.timer.batch)[job.tokens[0]].shape[1]
    grouped = part.with_options(part.options._replace(call_tokens=round(width * cost.call / cost.row)))
    return grouped if CLEAR_GAIN * job.row_seconds(grouped) < job.row_seconds(part) else part


def with_graphs_that_pay(part: ProgramModel, job: CompressionJob) -> ProgramModel:
    """Return the part with the largest `replay_rows` at which the latency table shows a gain."""
    whole_batch = bucket_of(job.batch_size)
    direct = job.cost(part)
    replayed = job.cost(part.with_options(part.options._replace(replay_rows=whole_batch)))
    for timed_rows, limit in ((job.batch_size, whole_batch), (1, int(FEW_ROWS_SHARE * whole_batch))):
        if replayed.mean(1, timed_rows) < CLEAR_GAIN * direct.mean(1, timed_rows):
            return part.with_options(part.options._replace(replay_rows=limit))
    return part

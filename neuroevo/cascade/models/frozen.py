"""`Frozen`, which wraps a user's model so that a cascade can call it: a batch in, logits out."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from itertools import chain, product
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from neuroevo.cascade.guard import made_up
from neuroevo.cascade.models.reading import Reading, picked
from neuroevo.cascade.models.settings import FALLBACK, Role
from neuroevo.cascade.outputs import OutputSpec, Ranking, Tagging
from neuroevo.core.batches import Batch, first_of, mapped, n_rows, take, tensors_of
from neuroevo.core.errors import InputError, one_line
from neuroevo.core.failures import raise_if_transient
from neuroevo.core.torch_state import default_tensors
from neuroevo.data.layout import Layout
from neuroevo.nets.side_effects import EvalMode, side_effects_undone
from neuroevo.runtimes.model import Bare, Saved, TorchModel

if TYPE_CHECKING:
    from onnx import ModelProto

CPU = torch.device("cpu")
COMPARED_ROWS = 32  # the made-up rows on which a bfloat16 model is compared with its float32 version
BFLOAT16_TOLERANCE = 0.05  # their mean difference may be this share of the scores' spread


WeightPlace = tuple[nn.Module, str]  # the module that owns a weight, and the weight's name in it


class Feed(NamedTuple):
    """How batches must be passed to a model. The default passes them unchanged. Run folders store it."""

    on_cpu: bool = False  # whether a model or transform without visible weights needs its inputs on the CPU
    # "rows" keeps the batch's dtype, "weights" converts it to that of the weights, and "long" to integers.
    # "default" is like "weights", and also makes the weights' dtype and device PyTorch's defaults.
    dtype: str = "rows"
    least: int = 1  # the fewest rows that one call takes; smaller batches are padded
    most: int | None = None  # the most rows that one call takes; larger batches are split
    writes_weights: bool = False  # whether a call changes its parameters, which must then be restored
    unpacked: bool = False  # whether a dict's or a tuple's tensors are passed as separate arguments
    as_queries: bool = False  # in a ranking, whether each document is passed as a query with one document

    @property
    def is_plain(self) -> bool:
        """Whether a batch only has to be moved to the model's device."""
        return self.dtype == "rows" and self.least == 1 and self.most is None


class Frozen(TorchModel):
    """A user's transform and model, called in eval mode and without gradients, on their own device.

    Only an explicit `to()` changes them. Call `adapt` once to find out how the model takes its batches.

    Attributes:
        reading: How the outputs become logits.
        role: What messages call the model.
        spec: The kind of its outputs, unless its answer is the top class.
        feed: How batches are passed to the model.
        has_side_effects: Whether a call changes the model or draws random numbers, which is then undone.
        probe: The tensors by which `probe.check_probe` recognises this model when a run is loaded.
        names: The class name of each output, if the model came with any.
    """

    kind = "custom"
    external = True

    def __init__(
        self,
        model: nn.Module,
        transform: Callable[[Tensor], Tensor] | None,
        reading: Reading,
        role: Role = FALLBACK,
        spec: OutputSpec | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.transform = transform
        self.reading = reading
        self.role = role
        self.spec = spec
        self.probe: dict[str, Tensor] = {}
        self.names: Sequence[str] = ()
        self.feed = Feed()
        self.has_side_effects = False
        self.training = False
        self.eval_mode = EvalMode(*self.children())
        self._transform_weight = _first_weight(transform)
        self._model_weight = _first_weight(model)

    def train(self, mode: bool = True) -> Self:
        """Do nothing, so that the mode of the user's model never changes."""
        return self

    @property
    def device(self) -> torch.device | None:
        """The device of the model's weights, or None if it has no floating-point tensors."""
        return getattr(*self._model_weight).device if self._model_weight else None

    def weights(self) -> Iterator[Tensor]:
        """Yield the weights as real, dense tensors. A quantised layer keeps its own in a tuple."""
        for entry in self.state_dict().values():
            for value in entry if isinstance(entry, tuple) else [entry]:
                if isinstance(value, Tensor) and not is_lazy(value) and not value.is_meta:
                    dense = value.dequantize() if value.is_quantized else value.to_dense()
                    yield torch.view_as_real(dense) if dense.is_complex() else dense

    def adapt(self, x: Batch) -> Tensor:
        """Find the first `Feed` with which the model takes the batch `x` and a single row.

        Return the model's `[N, outputs]` for `x`. If no feed works, raise an InputError.
        """
        errors = []
        for feed in self._feeds(x):
            self.feed = feed
            try:
                with torch.no_grad(), side_effects_undone(self, x, self._working_device(x)) as changed:
                    outputs = self.raw(x)
                    self.raw(take(x, slice(1)))
            except Exception as error:  # the user's code may raise anything
                raise_if_transient(error)
                errors.append(error)
                continue
            self.feed = feed._replace(writes_weights="parameters" in changed)
            self.has_side_effects = bool(changed)
            return outputs
        if explained := [error for error in errors if isinstance(error, InputError)]:
            raise explained[0]
        given = f"inputs of shape {list(x.shape)}" if isinstance(x, Tensor) else Layout.of(x)
        raise InputError(
            f"The {self.role.noun} fails on {given}: {one_line(errors[0])}. "
            "Give it a transform from those to what it expects."
        ) from errors[0]

    def _working_device(self, x: Batch) -> torch.device:
        return self.device or first_of(x).device

    def _feeds(self, x: Batch) -> Iterator[Feed]:
        """Yield the feeds to try for the batch `x`, the most likely first."""
        # Quantised layers hide their weights, and run only on the CPU.
        on_cpu_choices = (
            [True, False] if self.device is None else [False] if self.device == CPU else [False, True]
        )
        dtypes = ["rows", "weights", "default"]
        if _is_float(x) and (x == x.round()).all():
            dtypes.append("long")
        limits = _exported_batch_sizes(self.model) or [(1, None), (2, None), (1, 1)]
        unpacking = [False] if isinstance(x, Tensor) else [True, False]
        nesting = [False, True] if isinstance(self.spec, Ranking) else [False]
        for as_queries, on_cpu, (least, most), dtype, unpacked in product(
            nesting, on_cpu_choices, limits, dtypes, unpacking
        ):
            yield Feed(on_cpu, dtype, least, most, unpacked=unpacked, as_queries=as_queries)

    def call(self, x: Batch) -> Tensor:
        """Call the transform and the model once. They get a copy of `x`, as they may work in place."""
        if self.feed.as_queries and isinstance(self.spec, Ranking) and not self.spec.holds_queries(x):
            x = mapped(x, lambda tensor: tensor[:, None])
        if self.transform is None:
            x = self._fed(x, self._model_weight, copy=True)
        else:
            x = self.transform(self._fed(x, self._transform_weight, copy=True))
            x = self._fed(x, self._model_weight)
        if self.feed.unpacked and not isinstance(x, Tensor):
            outputs = self.model(**x) if isinstance(x, Mapping) else self.model(*x)
        else:
            outputs = self.model(x.long() if self.feed.dtype == "long" else x)
        return picked(outputs, self.reading.output, self.role)

    def _fed(self, x: Any, first_weight: WeightPlace | None, copy: bool = False) -> Any:
        """Move and convert `x` to suit the transform or the model, whichever has this `first_weight`."""
        if isinstance(x, Tensor):
            if not first_weight:
                return x.to(CPU if self.feed.on_cpu else self.device or x.device, copy=copy)
            weight = getattr(*first_weight)
            converts = self.feed.dtype in ("weights", "default") and x.is_floating_point()
            return x.to(weight.device, weight.dtype if converts else x.dtype, copy=copy)
        is_container = isinstance(x, Mapping | tuple | list)
        return mapped(x, lambda part: self._fed(part, first_weight, copy)) if is_container else x

    @torch.no_grad()
    def raw(self, x: Batch) -> Tensor:
        """Return the model's own `[N, outputs]`, on the device of `x`."""
        with self._untouched(x) if self.has_side_effects else self.eval_mode:
            return self._checked(x) if self.feed.is_plain else self._in_parts(x)

    @torch.no_grad()
    def with_draws_of(self, seed_rows: Batch, x: Batch) -> Tensor:
        """Return the logits for `x`, with the random numbers that the batch `seed_rows` would get."""
        with self._untouched(seed_rows):
            return self._scores(self._in_parts, x)

    @contextmanager
    def _untouched(self, x: Batch) -> Iterator[None]:
        """Put the model in eval mode inside the block, and undo any side effects of its calls after it."""
        undone = side_effects_undone(self, x, self._working_device(x), self.feed.writes_weights)
        with self.eval_mode, undone if self.has_side_effects else nullcontext():
            yield

    def _default_tensors(self) -> AbstractContextManager:
        if self.feed.dtype != "default" or not self._model_weight:
            return nullcontext()
        weight = getattr(*self._model_weight)
        return default_tensors(weight.dtype, weight.device)

    def _in_parts(self, x: Batch) -> Tensor:
        """Run `x` in batches of the sizes that the feed allows. A short batch repeats its first row."""
        with self._default_tensors():
            outputs = []
            for rows in torch.arange(n_rows(x), device="cpu").split(self.feed.most or n_rows(x)):
                padded = torch.cat([rows, rows[:1].expand(max(self.feed.least - len(rows), 0))])
                outputs.append(self._checked(take(x, padded))[: len(rows)])
            return torch.cat(outputs)

    def _checked(self, x: Batch) -> Tensor:
        outputs = self.call(x)
        n = n_rows(x)
        if isinstance(self.spec, Tagging):
            wanted = [*self.spec.real_tokens(x).shape] if self.spec.padding else [n]
            if outputs.ndim != 3 or list(outputs.shape[: len(wanted)]) != wanted:
                raise InputError(
                    f"A tagger must give scores of shape [N, tokens, tags]. For a batch of {wanted}, the "
                    f"{self.role.noun} gives {list(outputs.shape)}."
                )
            return _like(outputs, x)
        # A single row is not checked, as a final squeeze() in the model would drop its batch axis.
        if n > 1 and (outputs.shape[:1] != (n,) or outputs.shape[2:].numel() != 1):
            raise InputError(
                f"The {self.role.noun} must give scores of shape [N, outputs], not {list(outputs.shape)}."
                + ' If it tags tokens, set task.kind=tagging (kind="tagging" in Python).'
                * (outputs.ndim == 3 and not self.spec)
            )
        return _like(outputs.reshape(n, -1), x)

    @torch.no_grad()
    def output_shape(self, row: Batch) -> tuple[int, ...]:
        """Return the shape of the model's outputs for one `row`, before they are flattened into scores."""
        if self.feed.most != 1:  # `adapt` has then seen several rows, and has checked the shape
            return tuple(self.raw(row).shape)
        with self._untouched(row), self._default_tensors():
            return tuple(self.call(row).shape)

    def forward(self, x: Batch) -> Tensor:
        return self._scores(self.raw, x)

    def _scores(self, run: Callable[[Batch], Tensor], x: Batch) -> Tensor:
        if self.spec is None:
            return self.reading.logits(run(x))
        return self.spec.scores_of(lambda batch: self.reading.logits(run(batch)), x)

    def identity(self) -> list[Tensor]:
        """Return tensors that tell this model from others: its weights or, if it shows none, its probe."""
        return list(self.weights()) or list(self.probe.values())

    def saved(self) -> Saved:
        # A model that was passed as an object must be passed again on loading, so its weights are not saved.
        weights = self.model.state_dict() if self.reading.model or self.reading.hub else {}
        tensors = {f"probe.{name}": tensor for name, tensor in self.probe.items()}
        tensors |= {f"weights.{name}": tensor for name, tensor in weights.items()}
        return Saved({"reading": asdict(self.reading)}, tensors)

    def bare(self, x: Batch) -> Bare:
        devices = {tensor.device for tensor in (*tensors_of(x).values(), *self.parameters(), *self.buffers())}
        model = self.model
        transform = self.transform
        mode = partial(self._untouched, x)
        if isinstance(self.spec, Ranking):
            return Bare(partial(self.spec.scores_of, self._in_parts), mode)
        if len(devices) > 1 or (self.feed.on_cpu and not first_of(x).is_cpu) or not self.feed.is_plain:
            return Bare(self._in_parts, mode)
        if self.feed.unpacked:
            return Bare(self.call, mode)
        return Bare(model if transform is None else lambda x: model(transform(x)), mode)

    def exported(self, example: Batch, layout: Layout | None = None) -> "ModelProto":
        if self.reading.needs_float64:
            raise ValueError(
                "it gives other answers in float32, as with large numbers or a scaler before trees"
            )
        return super().exported(example, layout)

    def traceable(self, example: Batch) -> nn.Module:
        """Return a module with the same scores that can be traced for export, or raise a ValueError."""
        if self.feed.least == self.feed.most:
            raise ValueError("its code fixes its batch size, which routing must vary")
        if not any(tensor.dtype == torch.bfloat16 for tensor in chain(self.parameters(), self.buffers())):
            return self._traced(self.model, self.transform)
        # onnxruntime has hardly any operators for bfloat16, so a float32 version is traced.
        try:
            traced = self._traced(*copy.deepcopy((self.model, self.transform)))
        except Exception as error:  # the user's objects may raise anything
            raise_if_transient(error)
            raise ValueError(f"it is in bfloat16, and cannot be copied: {one_line(error)}") from error
        x = example
        if "centre" in self.probe:
            x = made_up(self.probe, (COMPARED_ROWS, *example.shape[1:])).to(example.device)
        expected = self(x)
        in_float32 = self._scores(partial(Frozen.raw, traced.float()), x)
        if not (in_float32 - expected).abs().mean() <= BFLOAT16_TOLERANCE * expected.std():
            raise ValueError("it is in bfloat16, and gives different scores in float32")
        return traced

    def _traced(self, model: nn.Module, transform: Callable[[Tensor], Tensor] | None) -> "_Traced":
        # A stage that is made from it may compute in float32, because it is certified as it runs.
        traced = _Traced(model, transform, replace(self.reading, needs_float64=False), self.role, self.spec)
        traced.feed = self.feed
        return traced


class _Traced(Frozen):
    """A `Frozen` that does not check the shape of the scores, as that would fix the traced batch size."""

    def raw(self, x: Batch) -> Tensor:
        outputs = self.call(x)
        return _like(outputs if isinstance(self.spec, Tagging) else outputs.reshape(n_rows(x), -1), x)


def _is_float(x: Batch) -> bool:
    return isinstance(x, Tensor) and x.dtype in (torch.float32, torch.float64)


def _like(scores: Tensor, x: Batch) -> Tensor:
    """Return `scores` on the device of the batch `x`, in float64 if `x` is, and otherwise in float32."""
    return scores.to(x.device, x.dtype) if _is_float(x) else scores.to(first_of(x).device, torch.float32)


def _first_weight(part: Any) -> WeightPlace | None:
    """Locate the first floating-point tensor of a module, in a way that survives moving or replacing it."""
    if not isinstance(part, nn.Module):
        return None
    for name, tensor in chain(part.named_parameters(), part.named_buffers()):
        if tensor.is_floating_point():
            path, _, leaf = name.rpartition(".")
            return dict(part.named_modules())[path], leaf
    return None


def _exported_batch_sizes(model: nn.Module) -> list[tuple[int, int | None]]:
    """Return the `(least, most)` batch sizes to try if `model` holds an exported program, or `[]`."""
    for module in model.modules():
        if isinstance(module, torch.fx.GraphModule):
            inputs = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
            if not inputs or not isinstance(example := inputs[0], Tensor) or not example.ndim:
                continue
            if isinstance(size := example.shape[0], int):
                return [(1, None), (size, size)]
            if bounds := getattr(module, "range_constraints", {}).get(size.node.expr):
                return [(max(int(bounds.lower), 1), int(bounds.upper) if bounds.upper < 2**31 else None)]
    return []

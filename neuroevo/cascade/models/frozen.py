"""A user's model behind the call that a cascade makes: rows in, a logit for each class out."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from itertools import chain, product
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from neuroevo.cascade.guard import made_up
from neuroevo.cascade.models.reading import Reading, picked
from neuroevo.cascade.models.settings import FALLBACK, Role
from neuroevo.core.batches import Batch, first_of, mapped, n_rows, take, tensors_of
from neuroevo.core.errors import InputError, one_line
from neuroevo.core.failures import raise_if_transient
from neuroevo.core.torch_state import default_tensors
from neuroevo.data.layout import Layout
from neuroevo.nets.side_effects import EvalMode, side_effects_undone
from neuroevo.runtimes.model import Bare, Saved, TorchModel

CPU = torch.device("cpu")
COMPARED_ROWS, BFLOAT16_TOLERANCE = 32, 0.05  # the latter is a share of the scores' spread


class Feed(NamedTuple):
    """How the rows must be handed to the model. The default is as they come."""

    on_cpu: bool = False  # whether a model or transform without tensors of its own needs its rows there
    # "weights": the dtype of those; "default": also as PyTorch's default, with their device; "long": integers
    dtype: str = "rows"
    least: int = 1  # rows in one call
    most: int | None = None
    writes_weights: bool = False  # whether a call changes its parameters, which must then be put back
    unpacked: bool = False  # whether a dict's or a tuple's tensors are the model's arguments

    @property
    def is_plain(self) -> bool:
        """Whether the rows need no more than moving."""
        return self.dtype == "rows" and self.least == 1 and self.most is None


class Frozen(TorchModel):
    """The user's transform and model, called in eval mode and without gradients, wherever they are.

    Only an explicit `to()` changes them. `probe` is how a model passed in later is known to be the same.
    """

    kind, external = "custom", True

    def __init__(
        self,
        model: nn.Module,
        transform: Callable[[Tensor], Tensor] | None,
        reading: Reading,
        role: Role = FALLBACK,
    ) -> None:
        super().__init__()
        self.model, self.transform, self.reading, self.role = model, transform, reading, role
        self.probe: dict[str, Tensor] = {}
        self.names: Sequence[str] = ()  # of its outputs, if it came with any
        self.feed, self.has_side_effects, self.training = Feed(), False, False
        self.eval_mode = EvalMode(*self.children())
        self._first_weights = _first_weight(transform), _first_weight(model)

    def train(self, mode: bool = True) -> Self:
        return self

    @property
    def device(self) -> torch.device | None:
        """Of the model; None if it has no tensors."""
        return getattr(*place).device if (place := self._first_weights[1]) else None

    def weights(self) -> Iterator[Tensor]:
        """As plain dense tensors. A quantised layer keeps its own in a tuple, beside a dtype."""
        for entry in self.state_dict().values():
            for one in entry if isinstance(entry, tuple) else [entry]:
                if isinstance(one, Tensor) and not is_lazy(one) and not one.is_meta:
                    one = one.dequantize() if one.is_quantized else one.to_dense()
                    yield torch.view_as_real(one) if one.is_complex() else one

    def adapt(self, x: Batch) -> Tensor:
        """Find the first feed on which the model takes the rows `x`, and one alone. Returns its outputs."""
        errors = []
        for feed in self._feeds(x):
            self.feed = feed
            try:
                with torch.no_grad(), side_effects_undone(self, x, self._home(x)) as changed:
                    outputs = self.raw(x)
                    self.raw(take(x, slice(1)))
            except Exception as error:  # the user's code may raise anything
                raise_if_transient(error)
                errors.append(error)
                continue
            self.feed = feed._replace(writes_weights="parameters" in changed)
            self.has_side_effects = bool(changed)
            return outputs
        if ours := [error for error in errors if isinstance(error, InputError)]:
            raise ours[0]
        given = f"inputs of shape {list(x.shape)}" if isinstance(x, Tensor) else Layout.of(x)
        raise InputError(
            f"The {self.role.noun} fails on {given}: {one_line(errors[0])}. "
            "Give it a transform from those to what it expects."
        ) from errors[0]

    def _home(self, x: Batch) -> torch.device:
        return self.device or first_of(x).device

    def _feeds(self, x: Batch) -> Iterator[Feed]:
        # Quantised layers hide their weights, and run on the CPU alone.
        places = [True, False] if self.device is None else [False, True] if self.device != CPU else [False]
        dtypes = ["rows", "weights", "default"] + ["long"] * (_is_float(x) and bool((x == x.round()).all()))
        limits = _exported_batch_sizes(self.model) or [(1, None), (2, None), (1, 1)]
        ways = [False] if isinstance(x, Tensor) else [True, False]
        for on_cpu, (least, most), dtype, unpacked in product(places, limits, dtypes, ways):
            yield Feed(on_cpu, dtype, least, most, unpacked=unpacked)

    def call(self, x: Batch) -> Tensor:
        """One call of the transform and the model, on a copy, as they may work in place."""
        if self.transform is None:
            x = self._fed(x, 1, copy=True)
        else:
            x = self._fed(self.transform(self._fed(x, 0, copy=True)), 1)
        if self.feed.unpacked and not isinstance(x, Tensor):
            outputs = self.model(**x) if isinstance(x, Mapping) else self.model(*x)
        else:
            outputs = self.model(x.long() if self.feed.dtype == "long" else x)
        return picked(outputs, self.reading.output, self.role)

    def _fed(self, x: Any, part: int, copy: bool = False) -> Any:
        """`x` for the transform (part 0) or the model (1)."""
        if not isinstance(x, Tensor):
            several = isinstance(x, Mapping | tuple | list)
            return mapped(x, lambda one: self._fed(one, part, copy)) if several else x
        if not (place := self._first_weights[part]):
            return x.to(CPU if self.feed.on_cpu else self.device or x.device, copy=copy)
        weight = getattr(*place)
        cast = self.feed.dtype in ("weights", "default") and x.is_floating_point()
        return x.to(weight.device, weight.dtype if cast else x.dtype, copy=copy)

    @torch.no_grad()
    def raw(self, x: Batch) -> Tensor:
        """The model's own outputs, `[N, outputs]`, on the device of `x`."""
        with self._untouched(x) if self.has_side_effects else self.eval_mode:
            return self._checked(x) if self.feed.is_plain else self._in_parts(x)

    @torch.no_grad()
    def with_draws_of(self, seed_rows: Batch, x: Batch) -> Tensor:
        """The logits for `x`, with the random draws that `seed_rows` would get."""
        with self._untouched(seed_rows):
            return self.reading.logits(self._in_parts(x))

    @contextmanager
    def _untouched(self, x: Batch) -> Iterator[None]:
        undone = side_effects_undone(self, x, self._home(x), self.feed.writes_weights)
        with self.eval_mode, undone if self.has_side_effects else nullcontext():
            yield

    def _default_tensors(self) -> AbstractContextManager:
        place = self.feed.dtype == "default" and self._first_weights[1]
        return default_tensors(getattr(*place).dtype, getattr(*place).device) if place else nullcontext()

    def _in_parts(self, x: Batch) -> Tensor:
        with self._default_tensors():
            rows = torch.arange(n_rows(x), device="cpu").split(self.feed.most or n_rows(x))
            padded = (torch.cat([one, one[:1].expand(max(self.feed.least - len(one), 0))]) for one in rows)
            parts = zip(rows, padded, strict=True)
            return torch.cat([self._checked(take(x, fed))[: len(own)] for own, fed in parts])

    def _checked(self, x: Batch) -> Tensor:
        outputs, n = self.call(x), n_rows(x)
        # A closing squeeze() drops the batch of a single row.
        if n > 1 and (outputs.shape[:1] != (n,) or outputs.shape[2:].numel() != 1):
            raise InputError(
                f"The {self.role.noun} must give scores of shape [N, classes], not {list(outputs.shape)}."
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
        return self.reading.logits(self.raw(x))

    def saved(self) -> Saved:
        # A model that came as an object can only come back as one, so its weights would be of no use here.
        weights = self.model.state_dict() if self.reading.model or self.reading.hub else {}
        tensors = {f"probe.{name}": one for name, one in self.probe.items()}
        tensors |= {f"weights.{name}": one for name, one in weights.items()}
        return Saved({"reading": asdict(self.reading)}, tensors)

    def bare(self, x: Batch) -> Bare:
        devices = {tensor.device for tensor in (*tensors_of(x).values(), *self.parameters(), *self.buffers())}
        model, transform, mode = self.model, self.transform, partial(self._untouched, x)
        if len(devices) > 1 or (self.feed.on_cpu and not first_of(x).is_cpu) or not self.feed.is_plain:
            return Bare(self._in_parts, mode)
        if self.feed.unpacked:
            return Bare(self.call, mode)
        return Bare(model if transform is None else lambda x: model(transform(x)), mode)

    def traceable(self, example: Batch) -> nn.Module:
        if self.feed.least == self.feed.most:
            raise ValueError("its code fixes its batch size, which routing must vary")
        parts: Any = self.model, self.transform
        rounded = any(tensor.dtype == torch.bfloat16 for tensor in chain(self.parameters(), self.buffers()))
        if rounded:  # onnxruntime has hardly an operator for that type
            try:
                parts = copy.deepcopy(parts)
            except Exception as error:  # the user's objects may raise anything
                raise_if_transient(error)
                raise ValueError(f"it is in bfloat16, and cannot be copied: {one_line(error)}") from error
        twin = _Traced(parts[0], parts[1], self.reading, self.role)
        twin.feed = self.feed
        if rounded:
            x = example
            if "centre" in self.probe:
                x = made_up(self.probe, (COMPARED_ROWS, *example.shape[1:])).to(example.device)
            ours, theirs = self(x), Frozen.raw(twin.float(), x)
            if not (self.reading.logits(theirs) - ours).abs().mean() <= BFLOAT16_TOLERANCE * ours.std():
                raise ValueError("it is in bfloat16, and gives other scores in float32")
        return twin


class _Traced(Frozen):
    """Loading has checked the shape of the scores, and a check while tracing would fix the batch size."""

    def raw(self, x: Batch) -> Tensor:
        return _like(self.call(x).reshape(n_rows(x), -1), x)


def _is_float(x: Batch) -> bool:
    return isinstance(x, Tensor) and x.dtype in (torch.float32, torch.float64)


def _like(scores: Tensor, x: Batch) -> Tensor:
    return scores.to(x.device, x.dtype) if _is_float(x) else scores.to(first_of(x).device, torch.float32)


def _first_weight(part: Any) -> tuple[nn.Module, str] | None:
    """Its owner and name, by which it is found quickly even after the user has moved or replaced it."""
    if not isinstance(part, nn.Module):
        return None
    for name, tensor in chain(part.named_parameters(), part.named_buffers()):
        if tensor.is_floating_point():
            path, _, leaf = name.rpartition(".")
            return dict(part.named_modules())[path], leaf
    return None


def _exported_batch_sizes(model: nn.Module) -> list[tuple[int, int | None]]:
    """The least and the most rows that an exported program within `model` takes."""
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

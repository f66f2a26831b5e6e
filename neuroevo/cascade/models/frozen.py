"""A user's model behind the call that a cascade makes: rows in, a logit for each class out."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, product
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from neuroevo.core.errors import InputError, one_line
from neuroevo.core.torch_state import default_tensors
from neuroevo.data.tables.names import listing
from neuroevo.nets.side_effects import EvalMode, side_effects_undone

LEAST_PROBABILITY = 1e-30
CPU = torch.device("cpu")


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How the model's outputs become a logit for each of the task's classes."""

    columns: list[int]  # the model's output for each class; -1 for a class that it lacks
    probabilities: bool
    threshold: float  # for a model with one output: the probability from which the second class is chosen
    output: str | None = None  # where the scores are in a tuple, dict or object that the model returns
    transformed: bool = False  # whether it was certified with a transform
    feed: Sequence[Any] = ()  # the `Feed` that it was certified with
    # How to build the model and its transform, as {_target_, arguments}; None if they came as objects.
    model: dict[str, Any] | None = None
    transform: dict[str, Any] | None = None


class Feed(NamedTuple):
    """How the rows must be handed to the model. The default is as they come."""

    on_cpu: bool = False  # whether a model or transform without tensors of its own needs its rows there
    # "weights": the dtype of those; "default": also as PyTorch's default, with their device; "long": integers
    dtype: str = "rows"
    least: int = 1  # rows in one call
    most: int | None = None

    @property
    def is_plain(self) -> bool:
        """Whether the rows need no more than moving."""
        return self.dtype == "rows" and self.least == 1 and self.most is None


class Frozen(nn.Module):
    """The user's transform and model, called in eval mode and without gradients, wherever they are.

    Only an explicit `to()` changes them. `probe` is how a model passed in later is known to be the same.
    """

    def __init__(
        self, model: nn.Module, transform: Callable[[Tensor], Tensor] | None, reading: Reading
    ) -> None:
        super().__init__()
        self.model, self.transform, self.reading = model, transform, reading
        self.probe: dict[str, Tensor] = {}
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

    def adapt(self, x: Tensor) -> Tensor:
        """Find the first feed on which the model takes the rows `x`, and one alone. Returns its outputs."""
        errors = []
        for feed in self._feeds(x):
            self.feed = feed
            try:
                with torch.no_grad(), side_effects_undone(self, x, self.device or x.device) as changed:
                    outputs = self.raw(x)
                    self.raw(x[:1])
            except Exception as error:  # the user's code may raise anything
                errors.append(error)
                continue
            self.has_side_effects = bool(changed)
            return outputs
        if ours := [error for error in errors if isinstance(error, InputError)]:
            raise ours[0]
        raise InputError(
            f"The fallback fails on inputs of shape {list(x.shape)}: {one_line(errors[0])}. "
            "Give it a transform from those to what it expects."
        ) from errors[0]

    def _feeds(self, x: Tensor) -> Iterator[Feed]:
        # Quantised layers hide their weights, and run on the CPU alone.
        places = [True, False] if self.device is None else [False, True] if self.device != CPU else [False]
        dtypes = ["rows", "weights", "default"] + ["long"] * bool((x == x.round()).all())
        limits = _exported_batch_sizes(self.model) or [(1, None), (2, None), (1, 1)]
        for on_cpu, (least, most), dtype in product(places, limits, dtypes):
            yield Feed(on_cpu, dtype, least, most)

    def call(self, x: Tensor) -> Tensor:
        """One call of the transform and the model, on a copy, as they may work in place."""
        if self.transform is None:
            x = self._fed(x, 1, copy=True)
        else:
            x = self._fed(self.transform(self._fed(x, 0, copy=True)), 1)
        return _picked(self.model(x.long() if self.feed.dtype == "long" else x), self.reading.output)

    def _fed(self, x: Any, part: int, copy: bool = False) -> Any:
        """`x` for the transform (part 0) or the model (1)."""
        if not isinstance(x, Tensor):
            return x
        if not (place := self._first_weights[part]):
            return x.to(CPU if self.feed.on_cpu else self.device or x.device, copy=copy)
        weight = getattr(*place)
        cast = self.feed.dtype in ("weights", "default") and x.is_floating_point()
        return x.to(weight.device, weight.dtype if cast else x.dtype, copy=copy)

    @torch.no_grad()
    def raw(self, x: Tensor) -> Tensor:
        """The model's own outputs, `[N, outputs]`, on the device and in the dtype of `x`."""
        with self.eval_mode:
            if not self.has_side_effects and self.feed.is_plain:
                return self._checked(x)
            with ExitStack() as stack:
                if self.has_side_effects:
                    stack.enter_context(side_effects_undone(self, x, self.device or x.device))
                if self.feed.dtype == "default" and (place := self._first_weights[1]):
                    stack.enter_context(default_tensors(getattr(*place).dtype, getattr(*place).device))
                parts = x.split(self.feed.most or len(x))
                return torch.cat(
                    [self._checked(_padded(part, self.feed.least))[: len(part)] for part in parts]
                )

    def _checked(self, x: Tensor) -> Tensor:
        outputs, n = self.call(x), x.shape[0]
        # A closing squeeze() drops the batch of a single row.
        if n > 1 and (outputs.shape[:1] != (n,) or outputs.shape[2:].numel() != 1):
            raise InputError(
                f"The fallback must give scores of shape [N, classes], not {list(outputs.shape)}."
            )
        return outputs.reshape(n, -1).to(x.device, x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        scores, reading = self.raw(x), self.reading
        if scores.shape[1] == 1:
            if reading.probabilities:
                scores = _log(scores) - _log(1 - scores)
            lead = (scores - math.log(reading.threshold / (1 - reading.threshold))) / 2
            scores = torch.cat([-lead, lead], dim=1)
        elif reading.probabilities:
            scores = _log(scores)
        # A class that is masked out, or that the model lacks, gets the finite logit of a negligible chance.
        never = scores.amax(1, keepdim=True) + math.log(LEAST_PROBABILITY)
        scores = torch.where(scores == -math.inf, never, scores)
        if -1 in reading.columns:
            scores = torch.cat([scores, never], dim=1)
        width = scores.shape[1]
        if reading.columns == list(range(width)):
            return scores
        return scores[:, [column % width for column in reading.columns]]


def _log(probabilities: Tensor) -> Tensor:
    return probabilities.clamp(min=LEAST_PROBABILITY).log()


def _padded(x: Tensor, least: int) -> Tensor:
    return x if len(x) >= least else torch.cat([x, x[:1].expand(least - len(x), *x.shape[1:])])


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


def _picked(outputs: Any, where: str | None) -> Tensor:
    """The scores among what a model returns."""
    if where is None and isinstance(outputs, Tensor):
        return outputs
    for step in [] if where is None else where.split("."):
        if step not in (parts := _parts(outputs)):
            held = f"holds {listing(list(parts), 8)}" if parts else f"is a {type(outputs).__name__}"
            raise InputError(f"fallback.output={where} is not in what the fallback returns, which {held}.")
        outputs = parts[step]
    if isinstance(outputs := getattr(outputs, "logits", outputs), Tensor):
        return outputs
    parts = _parts(outputs)
    if "logits" in parts or len({id(part) for part in parts.values()}) == 1:
        return _picked(parts.get("logits", next(iter(parts.values()))), None)
    returned = f"The fallback returns a {type(outputs).__name__}"
    if not parts:
        raise InputError(f"{returned}, not a tensor of scores.")
    raise InputError(
        f"{returned} that holds {listing(list(parts), 8)}. "
        "Name the scores in fallback.output (output= in Python)."
    )


def _parts(outputs: Any) -> dict[str, Any]:
    if isinstance(outputs, tuple | list):
        named = [*zip(getattr(outputs, "_fields", ()), outputs, strict=False), *enumerate(outputs)]
    else:
        named = list((outputs if isinstance(outputs, Mapping) else getattr(outputs, "__dict__", {})).items())
    return {str(name): part for name, part in named if part is not None}

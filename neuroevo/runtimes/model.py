"""The interface of the models that a cascade runs, in its stages and as its fallback."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.core.batches import Batch, first_of, n_rows, take
from neuroevo.data.layout import Layout
from neuroevo.data.log import Inputs, batch_size_for, map_batches
from neuroevo.runtimes.relay import Scores, State

if TYPE_CHECKING:
    from onnx import ModelProto


class Model(Protocol):
    """Anything that can be in a stage: a `StageModel`, or an evolved `Graph`.

    A graph is plain data with no methods to run it, because many graphs run together in one kernel.
    """

    @property
    def kind(self) -> str:
        """The key in `runs.kinds.KINDS` under which the model is saved and loaded."""

    @property
    def macs(self) -> int:
        """The multiply-accumulate operations for one row."""


class Saved(NamedTuple):
    """A model in the form in which a run folder stores it: JSON values and named tensors."""

    data: dict[str, Any]
    tensors: dict[str, Tensor]


class Bare(NamedTuple):
    """A model as its owner would call it without a cascade, and the context manager to call it in."""

    run: Callable[[Batch], object]
    mode: Callable[[], AbstractContextManager] = nullcontext


class StageModel(nn.Module):
    """A model that can run on a batch, and save and export itself.

    Calling it maps a batch to `[N, outputs]` scores. A model that was cut at early exits is a *chain* of
    stage models. Each part passes a hidden state to the next one, so that no layer runs twice.

    Attributes:
        kind: the key in `runs.kinds.KINDS` under which the model is saved and loaded.
        macs: the multiply-accumulate operations for one row, without those of earlier parts.
        runtime: the key in `registry.RUNTIMES` of the runtime that runs the model.
        structure: all that its time depends on, without weights. With None, its attributes describe that.
        external: whether the model reads the task's raw input and stays on its own device. Other models
            read the pooled features, like the evolved nets, and move with the cascade.
        differentiable: False if it gives no gradients although its runtime could.
        before: the earlier parts of its chain, in the order in which they run.
        reads_state: whether it continues from the hidden state of the part before it.
        writes_state: whether it produces a hidden state for a later part.
    """

    kind: str
    macs: int
    runtime: str
    structure: str | None = None
    external = False
    differentiable = True
    before: "tuple[StageModel, ...]" = ()
    reads_state = False
    writes_state = False

    def run(self, batch: Batch, rows: np.ndarray, state: State | None = None) -> tuple[Scores, State | None]:
        """Score some rows of a batch, without gradients.

        Args:
            batch: the whole batch. The model selects the rows, so that it copies only the inputs it reads.
            rows: the sorted positions of the rows to score.
            state: the hidden state of exactly these rows, if the model `reads_state`.

        Returns:
            The `[len(rows), outputs]` scores, and the hidden state of these rows if it `writes_state`.
        """
        raise NotImplementedError

    def saved(self) -> Saved:
        """Return what a run folder stores of this model."""
        return Saved({}, self.state_dict())

    def exported(self, example: Batch, layout: Layout | None = None) -> "ModelProto":
        """Return the model in ONNX, or raise a ValueError that says why that is not possible.

        `example` is a batch of at least two rows. `layout` describes inputs that are not one float tensor.
        """
        raise NotImplementedError

    def joined_with(self, earlier: "Sequence[StageModel]") -> "StageModel":
        """Return one model that runs these `earlier` parts of its chain and then itself."""
        raise NotImplementedError

    def beside(self, fallback: nn.Module) -> "StageModel":
        """Return the model to use in a cascade with this fallback. It differs if the two share weights."""
        return self

    def portable(self) -> "StageModel":
        """Return the form of this model whose scores hardly depend on the processor. Most models are that."""
        return self

    def serve_in_stage(self, n_scores: int) -> None:
        """Tell the model that a stage holds it, so that a row whose `n_scores` scores are NaN is deferred."""

    def weights(self) -> Iterable[Tensor]:
        """Return the tensors that decide the model's scores."""
        return self.state_dict().values()

    def bare(self, x: Batch) -> Bare:
        """Return what to time on rows like `x`: the model without the work that only a cascade needs."""
        return Bare(self)


class TorchModel(StageModel):
    """A stage model that PyTorch runs. A subclass sets `kind` and `macs`, and defines `forward`."""

    runtime = "torch"

    def run(self, batch: Batch, rows: np.ndarray, state: State | None = None) -> tuple[Scores, State | None]:
        return run_on_rows(lambda x: run_in_pieces(self, x), batch, rows), None

    def exported(self, example: Batch, layout: Layout | None = None) -> "ModelProto":
        from neuroevo.runtimes.onnx.tracing import traced  # onnx is slow to import

        return traced(self.traceable(example), example, layout)

    def traceable(self, example: Batch) -> nn.Module:
        """Return the module that PyTorch's exporter should trace. A ValueError says why there is none."""
        return self


class OnRows:
    """Lets a `Relay` run any module, such as a whole stage or a fallback."""

    reads_state = False

    def __init__(self, module: Callable[[Batch], Tensor]) -> None:
        self.module = module

    def run(self, batch: Batch, rows: np.ndarray, state: State | None = None) -> tuple[Scores, State | None]:
        return run_on_rows(self.module, batch, rows), None


def exported(module: nn.Module, example: Batch, layout: Layout | None = None) -> "ModelProto":
    """Return any module in ONNX. The arguments are those of `StageModel.exported`."""
    from neuroevo.runtimes.onnx.tracing import traced

    if isinstance(module, StageModel):
        return module.exported(example, layout)
    return traced(module, example, layout)


def bare(module: Callable[[Batch], object], x: Batch) -> Bare:
    """Return any module as its owner would call it without a cascade."""
    return module.bare(x) if isinstance(module, StageModel) else Bare(module)


def is_external(model: object) -> bool:
    """Return whether `model` reads the task's raw input. See `StageModel.external`."""
    return getattr(model, "external", False)


def spread_of(scores: Tensor) -> float:
    """Return the standard deviation of some scores. A tagger's zeros for padding are left out."""
    return (scores[scores != 0] if scores.ndim == 3 else scores).float().std().item()


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose names begin with `prefix` and a dot, with that part of the name removed."""
    start = f"{prefix}."
    return {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}


def run_on_rows(module: Callable[[Batch], Tensor], batch: Batch, rows: np.ndarray) -> Tensor:
    """Return the float32 outputs of `module` for the rows at these sorted positions, without gradients."""
    device_type = "cuda" if first_of(batch).is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        with torch.autocast(device_type, enabled=False):  # it would change the answers that were certified
            return run_on_rows(module, batch, rows)
    with torch.set_grad_enabled(False):
        return module(batch if len(rows) == n_rows(batch) else take(batch, torch.from_numpy(rows))).float()


def run_in_pieces(module: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
    """Call `module` on a batch. A very large tensor is split first, to limit the memory that is needed."""
    if isinstance(batch, Tensor) and len(batch) > batch_size_for(batch):
        return run_batched(module, batch)
    return module(batch)


@torch.no_grad()
def run_batched(module: Callable[[Batch], Tensor], x: Inputs) -> Tensor:
    """Return the `[len(x), ...]` outputs of `module`, computed a batch at a time and without gradients."""
    return map_batches(module, x)

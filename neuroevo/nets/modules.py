"""Graphs as torch modules."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from neuroevo.core.checkpoints import read_state, write_state
from neuroevo.core.errors import InputError
from neuroevo.core.files import with_folder, write_whole
from neuroevo.nets.activations import NAMES, code_of
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.drawing import drawing
from neuroevo.nets.graph import Graph
from neuroevo.nets.schedule import Schedule
from neuroevo.nets.step import Array, Stepper, as_array
from neuroevo.nets.structured import Structured


class _Run(torch.autograd.Function):
    """`[N, inputs]` to `[P * outputs, N]`. Of several tiles it keeps none, and backward runs them again."""

    @staticmethod
    def forward(ctx: Any, numbers: Tensor, x: Tensor, schedule: Schedule) -> Tensor:
        ctx.save_for_backward(numbers, x)
        ctx.schedule, ctx.kept = schedule, None
        if not 0 < len(x) <= schedule.tile:
            return schedule.forward(numbers.detach(), x)
        ctx.kept = values, _ = schedule.trace(numbers.detach(), x)
        return values.index_select(0, schedule.outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        numbers, x = (tensor.detach() for tensor in ctx.saved_tensors)
        schedule, tile = ctx.schedule, ctx.schedule.tile
        for_numbers = None if len(x) else torch.zeros_like(numbers)
        for_x = torch.empty_like(x) if ctx.needs_input_grad[1] else None
        for start in range(0, len(x), tile):
            span = slice(start, start + tile)
            values, sums = ctx.kept or schedule.trace(numbers, x[span])
            delta = schedule.deltas(numbers, values, sums, upstream[:, span])
            gradient = schedule.number_gradient(values, delta)
            for_numbers = gradient if for_numbers is None else for_numbers.add_(gradient)
            if for_x is not None:
                for_x[span] = schedule.input_gradient(numbers, delta)
        return for_numbers, for_x, None


class PopulationNet(Structured):
    """Different topologies in one pass: `[N, inputs]` to `[P, N, outputs]`.

    Its one parameter, `numbers`, holds every weight and bias in the order of execution.
    Calling it takes a recurrent net's first step, and `step` goes on from there. Arrays in give arrays out.
    Images may come unflattened. On a CPU a member's outputs do not depend on the others, to the last bit.
    """

    _alone = False

    def __init__(self, graphs: Iterable[Graph], device: torch.device | str = "cpu") -> None:
        super().__init__()
        self._structure = batch = GraphBatch.of(graphs)
        self.n_outputs = batch.n_outputs
        # Delayed edges read 0 in a first step, so `forward` runs without them, and their weights stand last.
        late = np.flatnonzero(batch.delayed)
        self._immediate = batch.with_edges(~batch.delayed) if len(late) else batch
        self._schedule = Schedule(self._immediate, torch.empty(0, device=device).device, self._alone)
        self._order = self._schedule.order
        if len(late):
            others = np.flatnonzero(~np.append(batch.delayed, np.zeros(len(batch.bias), dtype=bool)))
            self._order = np.append(others[self._order], late)
        self._stepper = Stepper(batch, self._order)
        numbers = np.concatenate([batch.weight, batch.bias])[self._order]
        self.numbers = nn.Parameter(torch.as_tensor(numbers, dtype=torch.float32, device=device))

    @property
    def schedule(self) -> Schedule:
        if self._schedule.device != self.numbers.device:
            # The parts decide the order of `numbers`, so they stay as they were.
            self._schedule = Schedule(
                self._immediate, self.numbers.device, self._alone, self._schedule.in_parts
            )
        return self._schedule

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._schedule = self.schedule  # now, or its tensors would stay on the device that was left
        return self

    def structure(self) -> list[Any]:
        batch = self._structure
        *arrays, delayed = batch.topologies()
        joined = np.concatenate([*arrays, self._order, np.flatnonzero(delayed)]).astype("<i8")
        return [int(batch.n_inputs), int(batch.n_outputs), hashlib.sha256(joined.data).hexdigest()]

    @property
    def macs(self) -> int:
        """Multiply-accumulates per sample, over all members."""
        return int(self._structure.macs.sum())

    @property
    def graphs(self) -> GraphBatch:
        """The members, with their present weights."""
        weight, bias = self.split(self.numbers)
        return replace(self._structure, weight=weight, bias=bias)

    def split(self, like_numbers: Tensor) -> list[np.ndarray]:
        """Reorder `numbers`, or its gradient, as the graphs' `weight` and `bias`."""
        natural = np.empty(len(like_numbers), dtype=np.float32)
        natural[self._order] = like_numbers.detach().float().cpu().numpy()
        return np.split(natural, [len(self._structure.weight)])

    def load_numbers(self, weight: np.ndarray, bias: np.ndarray) -> None:
        """Give the same topologies other weights and biases, the members' end to end."""
        natural = np.concatenate([weight.ravel(), bias.ravel()], dtype=np.float32)
        self.numbers.detach().copy_(torch.from_numpy(natural[self._order]))

    def with_graphs(self, graphs: GraphBatch) -> "PopulationNet":
        """A new module for other graphs, without gradients. Far cheaper if only their numbers differ."""
        ends = (graphs.n_inputs, graphs.n_outputs) == (self._structure.n_inputs, self.n_outputs)
        pairs = zip(graphs.topologies(), self._structure.topologies(), strict=True)
        if not (ends and all(np.array_equal(*pair) for pair in pairs)):
            return PopulationNet(graphs, self.numbers.device).requires_grad_(False)
        net = PopulationNet.__new__(PopulationNet)
        Structured.__init__(net)
        vars(net).update({name: one for name, one in vars(self).items() if name not in vars(net)})
        numbers = torch.from_numpy(
            np.concatenate([graphs.weight, graphs.bias], dtype=np.float32)[self._order]
        )
        net._parameters["numbers"] = nn.Parameter(numbers.to(self.numbers.device), requires_grad=False)
        return net

    def __len__(self) -> int:
        return len(self._structure)

    def step(self, x: Array, state: Array | None = None) -> tuple[Array, Array]:
        """One step of each net on its own rows: `[P, N, inputs]` to `[P, N, outputs]`, and the next state.

        A state is `[P, N, values]`, and starts as None, or as zeros.
        """
        return self._stepper(self.numbers, x, state, self._alone)

    def compiled(self) -> Any:
        """These nets as an argument for a numba function, which runs them with `neuroevo.step_one`."""
        return self._stepper.compiled(self.numbers)

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            rows = as_array("The inputs", x, np.float64 if self.numbers.dtype is torch.double else np.float32)
            # A copy, as torch takes no array that is flipped or read-only.
            return PopulationNet.forward(self, torch.from_numpy(rows.copy())).numpy(force=True)
        batch, numbers = self._structure, cast(Tensor, self.numbers)
        schedule = self._schedule if self._schedule.device == numbers.device else self.schedule
        if self._immediate is not batch:
            numbers = numbers[: len(schedule.order)]
        if x.ndim < 2 or x.shape[1:].numel() != batch.n_inputs:
            own = x.ndim == 3 and len(x) == len(batch) and not self._alone
            raise InputError(
                f"Expected inputs of shape [N, {batch.n_inputs}], not {list(x.shape)}."
                + " For each net's own rows, use nets.step(x)." * own
            )
        x, n = x.flatten(1), x.shape[0]
        if not (numbers.requires_grad or x.requires_grad):
            outputs = schedule.forward(numbers, x)
        elif torch.is_grad_enabled():
            outputs = _Run.apply(numbers, x, schedule)
        else:  # embedding_bag prepares for a backward pass whenever its weights require a gradient
            outputs = schedule.forward(numbers.detach(), x)
        # Samples stay the innermost axis in memory, which keeps reductions over the outputs vectorised.
        return outputs.view(len(batch), batch.n_outputs, n).mT


class SparseNet(PopulationNet):
    """One graph, trainable: `[N, inputs]` to `[N, outputs]`. `step` has no `P` axis either."""

    _alone = True

    def __init__(self, graph: Graph, device: torch.device | str = "cpu") -> None:
        super().__init__([graph], device)

    @property
    def graph(self) -> Graph:
        return self.graphs[0]

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            return self.step(x.flatten(1))[0]
        return super().forward(x)[0]

    def draw(self, path: str | Path | None = None, names: Sequence[str] | None = None) -> str:
        """The net as SVG, which is also written to `path`. `names` are of the inputs and then the outputs."""
        svg = drawing(self.graph, names)
        if path is not None:
            if Path(path).suffix.lower() != ".svg":
                raise InputError(f"A drawing is SVG, so its file's name must end in .svg, unlike {path}.")
            write_whole(with_folder(path), svg.encode())
        return svg

    def _repr_svg_(self) -> str:
        return self.draw()

    def extra_repr(self) -> str:
        graph = self.graph
        sizes = f"inputs={graph.n_inputs}, outputs={graph.n_outputs}, hidden={graph.n_hidden}"
        return f"{sizes}, edges={len(graph.weight)}, delayed={graph.delayed.sum()}"

    def save(self, path: str | Path) -> None:
        """Its topology and weights, as one safetensors file."""
        graph = self.graph
        names = [NAMES[code] for code in graph.activation]
        sizes = {"n_inputs": int(graph.n_inputs), "n_outputs": int(graph.n_outputs)}
        write_state(with_folder(path), {"net": graph.state_dict() | sizes | {"activation": names}})

    @classmethod
    def load(cls, path: str | Path, device: torch.device | str = "cpu") -> Self:
        try:
            saved = read_state(Path(path))["net"]
            codes = np.array([code_of(name) for name in saved.pop("activation")], np.uint8)
            graph = replace(Graph.from_edges(**saved), activation=codes)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is not a net that SparseNet.save wrote ({error}).") from None
        return cls(graph, device)

"""The PyTorch modules that run graphs: `PopulationNet` for many at once, and `SparseNet` for one."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from neuroevo.nets.activation_codes import code_of
from neuroevo.nets.activations import name_of_code
from neuroevo.nets.batch import GraphBatch
from neuroevo.nets.drawing import drawing
from neuroevo.nets.graph import Graph
from neuroevo.nets.schedule import Schedule
from neuroevo.nets.step import Array, Stepper, as_array
from neuroevo.nets.structured import Structured


class _Run(torch.autograd.Function):
    """The differentiable forward pass, from `[N, inputs]` to `[P * outputs, N]`.

    A batch that fits in one tile keeps its node values for the backward pass. A larger batch saves memory:
    the backward pass computes them again, one tile at a time.
    """

    @staticmethod
    def forward(ctx: Any, numbers: Tensor, x: Tensor, schedule: Schedule) -> Tensor:
        ctx.save_for_backward(numbers, x)
        ctx.schedule = schedule
        ctx.kept = None
        if not 0 < len(x) <= schedule.tile:
            return schedule.forward(numbers.detach(), x)
        ctx.kept = values, _ = schedule.trace(numbers.detach(), x)
        return values.index_select(0, schedule.outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        numbers, x = (tensor.detach() for tensor in ctx.saved_tensors)
        schedule = ctx.schedule
        tile = ctx.schedule.tile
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
    """Runs P nets with different topologies in one pass, from `[N, inputs]` to `[P, N, outputs]`.

    Inputs may be tensors or NumPy arrays, and the outputs are of the same kind. Images need not be flattened.
    `nets[i]` is one member, and iterating gives all of them.

    For recurrent nets, a call computes only the first step: use `step` to carry a state. On a CPU, a member's
    outputs do not depend on the other members, to the last bit.

    Attributes:
        numbers: the only parameter. It holds every weight and bias, in the order in which they are used.
    """

    _alone = False  # whether this is a single net, whose results have no P axis

    def __init__(self, graphs: Iterable[Graph], device: torch.device | str = "cpu") -> None:
        super().__init__()
        self._structure = batch = GraphBatch.of(graphs)
        self.n_outputs = batch.n_outputs
        # Delayed edges read 0 in a first step, so `forward` runs without them, and their weights come last.
        delayed_edges = np.flatnonzero(batch.delayed)
        self._immediate = batch.with_edges(~batch.delayed) if len(delayed_edges) else batch
        self._schedule = Schedule(self._immediate, torch.empty(0, device=device).device, self._alone)
        self._order = self._schedule.order
        if len(delayed_edges):
            others = np.flatnonzero(~np.append(batch.delayed, np.zeros(len(batch.bias), dtype=bool)))
            self._order = np.append(others[self._order], delayed_edges)
        self._stepper = Stepper(batch, self._order)
        self.numbers = nn.Parameter(self._ordered(batch.weight, batch.bias).to(device))

    def _ordered(self, weight: np.ndarray, bias: np.ndarray) -> Tensor:
        """Arrange the graphs' weights and biases in the order of `numbers`."""
        return torch.from_numpy(np.concatenate([weight.ravel(), bias.ravel()], dtype=np.float32)[self._order])

    @property
    def schedule(self) -> Schedule:
        """The plan of execution, on the device of the weights."""
        if self._schedule.device != self.numbers.device:
            # The parts decide the order of `numbers`, so they stay as they were.
            in_parts = self._schedule.in_parts
            self._schedule = Schedule(self._immediate, self.numbers.device, self._alone, in_parts)
        return self._schedule

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._schedule = self.schedule  # rebuilds it at once, to free the memory on the old device
        return self

    def structure(self) -> list[Any]:
        """Return the sizes and a hash of the topologies, which a loaded state dict must match."""
        batch = self._structure
        *arrays, delayed = batch.topologies()
        joined = np.concatenate([*arrays, self._order, np.flatnonzero(delayed)]).astype("<i8")
        return [int(batch.n_inputs), int(batch.n_outputs), hashlib.sha256(joined.data).hexdigest()]

    @property
    def macs(self) -> int:
        """The multiply-accumulates per sample, summed over all members."""
        return int(self._structure.macs.sum())

    @property
    def graphs(self) -> GraphBatch:
        """The members as graphs, with their current weights."""
        weight, bias = self.split(self.numbers)
        return replace(self._structure, weight=weight, bias=bias)

    def split(self, like_numbers: Tensor) -> list[np.ndarray]:
        """Reorder `numbers`, or its gradient, into two arrays like the `weight` and `bias` of `graphs`."""
        natural = np.empty(len(like_numbers), dtype=np.float32)
        natural[self._order] = like_numbers.detach().float().cpu().numpy()
        return np.split(natural, [len(self._structure.weight)])

    def load_numbers(self, weight: np.ndarray, bias: np.ndarray) -> None:
        """Replace the weights and biases in place. Each array is the concatenation of all members'."""
        self.numbers.detach().copy_(self._ordered(weight, bias))

    def with_graphs(self, graphs: GraphBatch) -> "PopulationNet":
        """Return a new module for other graphs, with gradients switched off.

        If the topologies are the same as this module's, the schedule is shared, which saves most of the time.
        """
        same_sizes = (graphs.n_inputs, graphs.n_outputs) == (self._structure.n_inputs, self.n_outputs)
        pairs = zip(graphs.topologies(), self._structure.topologies(), strict=True)
        if not (same_sizes and all(np.array_equal(*pair) for pair in pairs)):
            return PopulationNet(graphs, self.numbers.device).requires_grad_(False)
        net = PopulationNet.__new__(PopulationNet)
        Structured.__init__(net)
        vars(net).update({name: value for name, value in vars(self).items() if name not in vars(net)})
        numbers = self._ordered(graphs.weight, graphs.bias)
        net._parameters["numbers"] = nn.Parameter(numbers.to(self.numbers.device), requires_grad=False)
        return net

    def __len__(self) -> int:
        return len(self._structure)

    def __getitem__(self, member: int) -> "SparseNet":
        """Return one member as a module of its own, with a copy of its weights."""
        return self._member(self.graphs[member])

    def __iter__(self) -> Iterator["SparseNet"]:
        return map(self._member, self.graphs)

    def _member(self, graph: Graph) -> "SparseNet":
        return SparseNet(graph, self.numbers.device).requires_grad_(self.numbers.requires_grad)

    def step(self, x: Array, state: Array | None = None) -> tuple[Array, Array]:
        """Take one step of each net, on its own rows.

        Args:
            x: `[P, N, inputs]`, a tensor or a NumPy array.
            state: `[P, N, state values]`, from the step before. None or zeros start an episode.

        Returns:
            The outputs, `[P, N, outputs]`, and the next state.
        """
        return self._stepper(self.numbers, x, state, self._alone)

    def compiled(self) -> Any:
        """Return the nets as an argument for a numba function, which runs them with `neuroevo.step_one`."""
        return self._stepper.compiled(self.numbers)

    def forward(self, x: Tensor) -> Tensor:
        """Run all nets on the same rows, from `[N, inputs]` to `[P, N, outputs]`."""
        if not isinstance(x, Tensor):
            rows = as_array("The inputs", x, np.float64 if self.numbers.dtype is torch.double else np.float32)
            # The array is copied because torch refuses one that is flipped or read-only.
            return PopulationNet.forward(self, torch.from_numpy(rows.copy())).numpy(force=True)
        batch = self._structure
        numbers = cast(Tensor, self.numbers)
        schedule = self._schedule if self._schedule.device == numbers.device else self.schedule
        if self._immediate is not batch:
            numbers = numbers[: len(schedule.order)]
        if x.ndim < 2 or x.shape[1:].numel() != batch.n_inputs:
            per_net = x.ndim == 3 and len(x) == len(batch) and not self._alone
            raise InputError(
                f"Expected inputs of shape [N, {batch.n_inputs}], not {list(x.shape)}."
                + " For each net's own rows, use nets.step(x)." * per_net
            )
        x = x.flatten(1)
        if not (numbers.requires_grad or x.requires_grad):
            outputs = schedule.forward(numbers, x)
        elif torch.is_grad_enabled():
            outputs = _Run.apply(numbers, x, schedule)
        else:  # embedding_bag prepares for a backward pass whenever its weights require a gradient
            outputs = schedule.forward(numbers.detach(), x)
        # Samples stay the innermost axis in memory, which keeps reductions over the outputs vectorised.
        return outputs.view(len(batch), batch.n_outputs, x.shape[0]).mT


class SparseNet(PopulationNet):
    """Runs one graph as a trainable module, from `[N, inputs]` to `[N, outputs]`.

    The arguments and results of `step` have no P axis either.
    """

    _alone = True

    def __init__(self, graph: Graph, device: torch.device | str = "cpu") -> None:
        super().__init__([graph], device)

    @property
    def graph(self) -> Graph:
        """The graph, with its current weights."""
        return self.graphs[0]

    def forward(self, x: Tensor) -> Tensor:
        """Run the net, from `[N, inputs]` to `[N, outputs]`."""
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            return self.step(x.flatten(1))[0]
        return super().forward(x)[0]

    def draw(self, path: str | Path | None = None, names: Sequence[str] | None = None) -> str:
        """Return a picture of the net as SVG text, and write it to `path` if one is given.

        `names` label the inputs and then the outputs.
        """
        svg = drawing(self.graph, names)
        if path is not None:
            if Path(path).suffix.lower() != ".svg":
                raise InputError(f"A drawing is SVG, so the file name must end in .svg. Got {path}.")
            write_whole(with_folder(path), svg.encode())
        return svg

    def _repr_svg_(self) -> str:
        return self.draw()

    def extra_repr(self) -> str:
        graph = self.graph
        sizes = f"inputs={graph.n_inputs}, outputs={graph.n_outputs}, hidden={graph.n_hidden}"
        return f"{sizes}, edges={len(graph.weight)}, delayed={graph.delayed.sum()}"

    def save(self, path: str | Path) -> None:
        """Write the topology and the weights to one safetensors file."""
        graph = self.graph
        names = [name_of_code(code) for code in graph.activation]
        sizes = {"n_inputs": int(graph.n_inputs), "n_outputs": int(graph.n_outputs)}
        write_state(with_folder(path), {"net": graph.state_dict() | sizes | {"activation": names}})

    @classmethod
    def load(cls, path: str | Path, device: torch.device | str = "cpu") -> Self:
        """Read a net that `save` wrote. Any other file raises `InputError`."""
        try:
            saved = read_state(Path(path))["net"]
            codes = np.array([code_of(name) for name in saved.pop("activation")], np.uint8)
            graph = replace(Graph.from_edges(**saved), activation=codes)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is not a net that SparseNet.save wrote ({error}).") from None
        return cls(graph, device)

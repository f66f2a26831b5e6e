"""A sparse network as flat NumPy arrays. Every designer produces this one representation."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from neuroevo.core.errors import InputError
from neuroevo.nets.activation_codes import IDENTITY, code_of
from neuroevo.nets.topology import depths, reaches

EDGE_ARRAYS = ("source", "target", "weight", "delayed")
NODE_ARRAYS = ("bias", "activation")


def fill_delayed(graph: Any) -> None:
    """Mark all edges of a `Graph` or `GraphBatch` as not delayed, if `delayed` was left out."""
    if len(graph.delayed) != len(graph.source):
        if graph.delayed.any():
            raise InputError(f"delayed has {len(graph.delayed)} entries for {len(graph.source)} edges.")
        object.__setattr__(graph, "delayed", np.zeros(len(graph.source), dtype=bool))


@dataclass(frozen=True, eq=False)
class Graph:
    """The topology and weights of one network. `SparseNet` runs it as a PyTorch module.

    Nodes are numbered from 0: first the inputs, then the outputs, then the hidden nodes. A node's value is
    `activation(bias + weighted sum of its sources)`. Build a graph with `from_edges`, which checks its
    arguments. The plain constructor does not.

    Attributes:
        source: `[edges]`, the node at which each edge starts.
        target: `[edges]`, the node at which each edge ends.
        weight: `[edges]`, in float32.
        bias: `[outputs + hidden]`, in float32. Inputs have no bias.
        activation: `[outputs + hidden]`, positions in `neuroevo.nets.operations.NAMES`.
        delayed: `[edges]` booleans. A delayed edge reads its source's value from the step before, or 0 in the
            first step. The other edges must not form a cycle.
    """

    kind: ClassVar[str] = "graph"  # the name under which a cascade saves this type of model

    n_inputs: int
    n_outputs: int
    source: np.ndarray
    target: np.ndarray
    weight: np.ndarray
    bias: np.ndarray
    activation: np.ndarray
    delayed: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=bool))

    def __post_init__(self) -> None:
        fill_delayed(self)

    @classmethod
    def from_edges(
        cls,
        n_inputs: int,
        n_outputs: int,
        source: ArrayLike,
        target: ArrayLike,
        weight: ArrayLike,
        activation: str | Sequence[str] = "relu",
        bias: ArrayLike | None = None,
        delayed: ArrayLike | None = None,
    ) -> Self:
        """Build a graph from a list of edges, and raise `InputError` if they are not a valid network.

        Args:
            n_inputs: the number of inputs.
            n_outputs: the number of outputs. Outputs have no activation function.
            source: `[edges]`, the node at which each edge starts.
            target: `[edges]`, the node at which each edge ends.
            weight: `[edges]`.
            activation: one name for all hidden nodes, or a name for each.
            bias: `[outputs + hidden]`. The default is zeros.
            delayed: `[edges]` booleans. By default no edge is delayed.
        """
        if n_inputs < 1 or n_outputs < 1:
            raise InputError(f"A graph needs an input and an output, not {n_inputs} and {n_outputs}.")
        sources, targets = _node_numbers("source", source), _node_numbers("target", target)
        weights = np.asarray(weight, dtype=np.float32).copy()
        if not sources.shape == targets.shape == weights.shape:
            raise InputError(
                "source, target and weight need one entry for each edge, but their shapes are "
                f"{sources.shape}, {targets.shape} and {weights.shape}."
            )
        is_delayed = np.zeros(len(sources), dtype=bool) if delayed is None else np.array(delayed)
        if is_delayed.shape != sources.shape or not np.isin(is_delayed, (0, 1)).all():
            raise InputError(f"delayed needs True or False for each of the {len(sources)} edges.")
        is_delayed = is_delayed.astype(bool)
        if (targets < n_inputs).any():
            raise InputError(f"An edge ends at input {targets.min()}; targets start at {n_inputs}.")

        biases = None if bias is None else np.asarray(bias, dtype=np.float32).copy()
        n_nodes = max(
            n_outputs + (0 if isinstance(activation, str) else len(activation)),
            int(max(sources.max(initial=0), targets.max(initial=0))) + 1 - n_inputs,
            0 if biases is None else biases.size,
        )
        codes = np.full(n_nodes, IDENTITY, dtype=np.uint8)
        if isinstance(activation, str):
            codes[n_outputs:] = code_of(activation)
        elif len(activation) == n_nodes - n_outputs:
            codes[n_outputs:] = [code_of(name) for name in activation]
        else:
            raise InputError(f"Got {len(activation)} activations for {n_nodes - n_outputs} hidden nodes.")
        if biases is None:
            biases = np.zeros(n_nodes, dtype=np.float32)
        if biases.shape != (n_nodes,):
            raise InputError(f"bias needs {n_nodes} entries (outputs, then hidden), not {biases.shape}.")
        if not (np.isfinite(weights).all() and np.isfinite(biases).all()):
            raise InputError("Weights and biases must be finite.")
        if len(np.unique(2 * (sources * (n_inputs + n_nodes) + targets) + is_delayed)) < len(sources):
            raise InputError("Two edges join the same pair of nodes; add their weights into one.")
        depths(sources[~is_delayed], targets[~is_delayed], n_inputs + n_nodes)  # refuses cycles
        return cls(n_inputs, n_outputs, sources, targets, weights, biases, codes, is_delayed)

    @property
    def n_hidden(self) -> int:
        """The number of hidden nodes, including those that no output depends on."""
        return len(self.bias) - self.n_outputs

    @property
    def recurrent(self) -> bool:
        """Whether any edge is delayed."""
        return bool(self.delayed.any())

    @cached_property
    def _live_nodes(self) -> np.ndarray:
        """A mask over all nodes, which is true for those on a path to an output."""
        outputs = np.zeros(self.n_inputs + len(self.bias), dtype=bool)
        outputs[self.n_inputs : self.n_inputs + self.n_outputs] = True
        return reaches(self.source, self.target, outputs)

    @property
    def live_edges(self) -> np.ndarray:
        """A mask of the edges on a path to an output."""
        return self._live_nodes[self.target]

    @property
    def macs(self) -> int:
        """The multiply-accumulates per sample: one for each edge on a path to an output."""
        return int(self.live_edges.sum())

    @property
    def inputs_read(self) -> np.ndarray:
        """The sorted numbers of the inputs that some output depends on."""
        return np.flatnonzero(self._live_nodes[: self.n_inputs])

    @property
    def vector(self) -> np.ndarray:
        """All parameters in one array: the weights, and then the biases."""
        return np.concatenate([self.weight, self.bias])

    def with_vector(self, vector: np.ndarray) -> Self:
        """Return the same topology with other parameters, which are laid out as in `vector`."""
        vector = vector.astype(np.float32)
        return replace(self, weight=vector[: len(self.weight)], bias=vector[len(self.weight) :])

    def with_edges(self, kept: np.ndarray) -> Self:
        """Return a graph with all the nodes but only the `kept` edges, given as positions or a mask."""
        return replace(self, **{name: getattr(self, name)[kept] for name in EDGE_ARRAYS})

    def state_dict(self) -> dict[str, Any]:
        """Return the constructor's arguments, so that `Graph(**state)` rebuilds the graph."""
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}

    def pruned(self) -> Self:
        """Return an equivalent graph without the nodes and edges that no output depends on."""
        kept = self._live_nodes.copy()
        kept[: self.n_inputs] = True
        number = np.cumsum(kept) - 1
        nodes = kept[self.n_inputs :]
        graph = self.with_edges(kept[self.target])
        renumbered = replace(graph, source=number[graph.source], target=number[graph.target])
        return replace(renumbered, bias=self.bias[nodes], activation=self.activation[nodes])

    def reading_raw(self, centre: np.ndarray, scale: np.ndarray) -> Self:
        """Fold the input scaling `(x - centre) / scale` into the weights and biases, where it is free.

        `centre` and `scale` are `[inputs]`. In the first step, a delayed edge from an input then reads a raw
        value of 0 rather than `centre`.
        """
        reads = self.source < self.n_inputs
        weight = self.weight.astype(np.float64)
        weight[reads] /= scale[self.source[reads]]
        shift = weight[reads] * centre[self.source[reads]]
        bias = self.bias - np.bincount(self.target[reads] - self.n_inputs, shift, len(self.bias))
        return self.with_vector(np.concatenate([weight, bias]))

    def with_outputs(self, gain: np.ndarray, offset: np.ndarray) -> Self:
        """Fold `outputs * gain + offset` into the weights and biases.

        `gain` and `offset` are `[outputs]`. No edge may start at an output.
        """
        gains = np.concatenate([gain, np.ones(self.n_hidden)])
        bias = self.bias * gains + np.concatenate([offset, np.zeros(self.n_hidden)])
        return self.with_vector(np.concatenate([self.weight * gains[self.target - self.n_inputs], bias]))


def _node_numbers(name: str, values: ArrayLike) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or array.min() < 0)):
        raise InputError(f"{name} must be a flat list of node numbers, which are integers from 0.")
    return array.astype(np.int64)

"""The net that the critic improves. Its inputs feed its outputs directly, and through one layer of ReLUs."""

import numpy as np

from neuroevo.control.dense import TrainedArrays
from neuroevo.control.policy import InputScaling
from neuroevo.nets.activation_codes import IDENTITY, code_of
from neuroevo.nets.graph import Graph

NEGLIGIBLE = 0.005  # a weight on a standardised input


class Actor(TrainedArrays):
    """A dense net from standardised inputs to outputs, whose tanh is the action. It starts at 0."""

    def __init__(self, n_inputs: int, n_hidden: int, n_outputs: int, rng: np.random.Generator) -> None:
        to_hidden = rng.standard_normal((n_inputs, n_hidden)) / np.sqrt(n_inputs)
        direct = np.zeros((n_inputs, n_outputs))
        from_hidden = np.zeros((n_hidden, n_outputs))
        super().__init__([direct, to_hidden, from_hidden, np.zeros(n_outputs), np.zeros(n_hidden)])
        inputs = np.arange(n_inputs)
        outputs = n_inputs + np.arange(n_outputs)
        hidden = n_inputs + n_outputs + np.arange(n_hidden)
        blocks = [(inputs, outputs), (inputs, hidden), (hidden, outputs)]
        source = np.concatenate([sources.repeat(len(targets)) for sources, targets in blocks])
        target = np.concatenate([np.tile(targets, len(sources)) for sources, targets in blocks])
        codes = np.repeat([IDENTITY, code_of("relu")], [n_outputs, n_hidden]).astype(np.uint8)
        zeros = np.zeros(len(source), np.float32)
        self._topology = Graph(n_inputs, n_outputs, source, target, zeros, np.zeros(len(codes)), codes)

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the `[B, outputs]` outputs and the `[B, hidden]` hidden values for `[B, inputs]` inputs."""
        direct, to_hidden, from_hidden, output_bias, hidden_bias = self.weights
        hidden = np.maximum(x @ to_hidden + hidden_bias, 0)
        return x @ direct + hidden @ from_hidden + output_bias, hidden

    def set_gradients(self, x: np.ndarray, hidden: np.ndarray, at_outputs: np.ndarray) -> None:
        """Compute the gradient of the weights from the `[B, outputs]` gradient at the outputs."""
        at_hidden = at_outputs @ self.weights[2].T * (hidden > 0)
        parts = (
            x.T @ at_outputs,
            x.T @ at_hidden,
            hidden.T @ at_outputs,
            at_outputs.sum(0),
            at_hidden.sum(0),
        )
        for gradient, part in zip(self.gradients, parts, strict=True):
            gradient[:] = part

    def shrink(self, amount: float) -> None:
        """Move the weight of each edge towards 0 by `amount`, so that those which do not help stay at 0."""
        for weights in self.weights[:3]:
            weights -= weights.clip(-amount, amount)

    @property
    def n_edges(self) -> int:
        """The number of edges whose averaged weight is not negligible."""
        return sum(int((np.abs(weights) > NEGLIGIBLE).sum()) for weights in self.averages[:3])

    def graph(self, scaling: InputScaling, max_edges: int, spread: float, rng: np.random.Generator) -> Graph:
        """Return the averaged net as a graph that reads inputs which `scaling` has not yet standardised.

        The weights into its outputs are mutated, so that each output changes by about `spread`. It then keeps
        its strongest edges, at most `max_edges`, and none that is negligible.
        """
        vector = np.concatenate([array.ravel() for array in self.averages])
        graph = self._topology
        node = np.append(graph.target, graph.n_inputs + np.arange(len(graph.bias)))
        into_outputs = node < graph.n_inputs + graph.n_outputs
        step = spread / np.sqrt(graph.n_inputs + graph.n_hidden / 2 + 1)  # half of the ReLUs are active
        mutated = vector + step * into_outputs * rng.standard_normal(len(vector))
        strength = np.abs(mutated[: len(graph.weight)])
        strongest = np.argsort(-strength, kind="stable")[:max_edges]
        kept = np.sort(strongest[strength[strongest] > NEGLIGIBLE])
        return graph.with_vector(mutated).with_edges(kept).pruned().reading_raw(*scaling)

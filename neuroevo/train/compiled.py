"""`AdamW` for pruned sparse nets, with whole training runs inside one compiled CPU kernel.

It covers only the usual case: the hidden nodes are ReLUs, no output feeds another node, and the targets are a
teacher's logits.
"""

from dataclasses import dataclass, replace
from importlib import import_module
from typing import NamedTuple, Self

import numpy as np
import torch

from neuroevo.nets.activation_codes import IDENTITY
from neuroevo.nets.graph import Graph
from neuroevo.nets.topology import depths, stable_order, starts_of
from neuroevo.train.sampler import HARD_SHARE, Sampler, hard_or_easy
from neuroevo.train.trainer import BETAS, PROBE_ROWS, AdamW, NodeStatistics, rates_of

ROWS = 64  # the samples in one tile, as in the kernel
MAX_VALUES = 2**27  # the input values that are kept, in two bytes each
TILES_AT_ONCE = 4  # that are augmented together


class Tiles(NamedTuple):
    """Augmented training samples, computed once and laid out as the kernel reads them."""

    x: np.ndarray  # [tiles, inputs, ROWS], the bits of bfloat16
    taught: np.ndarray  # [tiles, classes, ROWS], the teacher's probabilities at the temperature
    n_hard: int  # so many tiles at the start hold the samples with the teacher's lowest margins
    temperature: float

    @classmethod
    def drawn(cls, sampler: Sampler, temperature: float, rng: np.random.Generator) -> "Tiles":
        """Draw as many of the sampler's samples as fit in memory. Up to half of that is for hard ones."""
        n_inputs = sampler.train.x[0].numel()
        room = MAX_VALUES // n_inputs
        hard, easy = (rng.permutation(part) for part in np.split(sampler.by_hardness, [sampler.n_hard]))
        hard = hard[: room // 2]
        # The last tile of each part is filled up by repeating its first samples.
        parts = [np.resize(part, (-(-len(part) // ROWS), ROWS)) for part in (hard, easy[: room - len(hard)])]
        numbers = np.concatenate(parts)
        x = torch.empty(len(numbers), n_inputs, ROWS, dtype=torch.bfloat16)
        taught = []
        for start in range(0, len(numbers), TILES_AT_ONCE):
            span = slice(start, start + TILES_AT_ONCE)
            samples = sampler.samples(numbers[span].ravel())
            x[span], logits = (values.unflatten(0, (-1, ROWS)).mT for values in samples)
            taught.append((logits.float() / temperature).softmax(1).cpu())
        bits = x.view(torch.uint16).numpy()
        return cls(bits, torch.cat(taught).contiguous().numpy(), len(parts[0]), temperature)

    def batches(self, steps: int, size: int, focus: float, rng: np.random.Generator) -> np.ndarray:
        """Draw the numbers of `[steps, size]` tiles. The share `focus` are hard ones, evenly spread."""
        is_hard = np.diff(np.floor(rng.random() + focus * np.arange(steps * size + 1))).astype(bool)
        return hard_or_easy(is_hard, self.n_hard, len(self.x), rng).reshape(steps, size)


class SlottedGraph(NamedTuple):
    """A graph as the kernel reads it.

    Each value has a *slot*: first the inputs that are read, and then the nodes in an order in which they can
    be computed. The edges are sorted by their targets.
    """

    read: np.ndarray  # the input in each of the first slots
    rectified: np.ndarray  # [nodes]: whether each is a ReLU; the others are the outputs
    outputs: np.ndarray  # their slots
    source: np.ndarray  # [edges]: the slot that each reads
    first_entering: np.ndarray  # [nodes + 1]: where the edges into each node begin
    leaving: np.ndarray  # the edges, sorted by their sources
    leaving_target: np.ndarray  # the slot that each of those writes
    first_leaving: np.ndarray  # [slots + 1]: where the edges out of each slot begin in `leaving`


def _wired(graph: Graph) -> tuple[SlottedGraph, np.ndarray, np.ndarray]:
    """Return the kernel's form of a graph, the slot of each input and node, and its order of the numbers."""
    n_inputs = graph.n_inputs
    n_nodes = len(graph.bias)
    read = np.flatnonzero(np.bincount(graph.source, minlength=n_inputs)[:n_inputs])
    nodes = stable_order(depths(graph.source, graph.target, n_inputs + n_nodes)[n_inputs:])
    n_slots = len(read) + n_nodes
    slot = np.zeros(n_inputs + n_nodes, np.int32)
    slot[np.r_[read, n_inputs + nodes]] = np.arange(n_slots)
    edges = stable_order(slot[graph.target].astype(np.int64) * n_slots + slot[graph.source])
    source = slot[graph.source[edges]]
    target = slot[graph.target[edges]]
    leaving = stable_order(source.astype(np.int64)).astype(np.int32)
    wiring = SlottedGraph(
        read,
        graph.activation[nodes] != IDENTITY,
        slot[n_inputs : n_inputs + graph.n_outputs],
        source,
        starts_of(np.bincount(target - len(read), minlength=n_nodes)),
        leaving,
        target[leaving],
        starts_of(np.bincount(source, minlength=n_slots)),
    )
    return wiring, slot, np.r_[edges, len(edges) + nodes]


@dataclass(frozen=True)
class CompiledAdamW(AdamW):
    """An `AdamW` whose batches are whole tiles. The share `focus` of those hold hard samples."""

    tiles: Tiles
    focus: float = HARD_SHARE

    def focused(self, share: float) -> Self:
        return replace(self, focus=share)

    def trained(self, graph: Graph, steps: int, rng: np.random.Generator, steady: float = 0) -> Graph:
        wiring, _, order = _wired(graph)
        vector = graph.vector
        batches = self.tiles.batches(steps, -(-self.batch_size // ROWS), self.focus, rng)
        numbers = vector[order]
        rates = rates_of(self.learning_rate, steps, steady)
        self._descend(wiring, numbers, batches, rates, np.zeros((3, 0)))
        vector[order] = numbers
        return graph.with_vector(vector)

    def statistics(self, graph: Graph, rng: np.random.Generator) -> NodeStatistics:
        wiring, slot, order = _wired(graph)
        batch = self.tiles.batches(1, PROBE_ROWS // ROWS, self.focus, rng)
        sums = np.zeros((3, slot.max() + 1))
        self._descend(wiring, graph.vector[order], batch, np.zeros(1), sums)
        squared_gradient, mean, square = sums[:, slot] / PROBE_ROWS
        return NodeStatistics(squared_gradient, mean, (square - mean**2).clip(min=0))

    def _descend(
        self,
        wiring: SlottedGraph,
        numbers: np.ndarray,
        batches: np.ndarray,
        rates: np.ndarray,
        sums: np.ndarray,
    ) -> None:
        """Train `numbers` in place. Unless `sums` is empty, add the statistics of each slot to it."""
        x, taught, _, temperature = self.tiles
        settings = (float(temperature), float(self.weight_decay), *BETAS)
        import_module("neuroevo.kernels.descent").descend(
            wiring, numbers, x, taught, batches, rates, settings, sums
        )
        self.trainer.counter.count += batches.size * ROWS

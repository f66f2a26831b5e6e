"""`AdamW` for the nets that pruning makes, through a compiled kernel on the CPU.

It covers the usual case alone: ReLUs as hidden nodes, outputs that feed nothing, and a teacher's logits.
"""

from dataclasses import dataclass, replace
from importlib import import_module
from typing import NamedTuple, Self

import numpy as np
import torch

from neuroevo.nets.activations import IDENTITY
from neuroevo.nets.graph import Graph
from neuroevo.nets.topology import depths, stable_order, starts_of
from neuroevo.train.sampler import HARD_SHARE, Sampler
from neuroevo.train.trainer import BETAS, PROBE_ROWS, AdamW, NodeStatistics, rates_of

ROWS = 64  # of a tile, as in the kernel
MAX_VALUES = 2**27  # that are kept, in two bytes each


class Tiles(NamedTuple):
    """Views of the training rows, laid out once as the kernel reads them."""

    x: np.ndarray  # [tiles, inputs, ROWS], the bits of bfloat16
    taught: np.ndarray  # [tiles, classes, ROWS]
    n_hard: int  # the first so many hold the views of which the teacher is least sure
    temperature: float

    @classmethod
    def drawn(cls, sampler: Sampler, temperature: float, rng: np.random.Generator) -> "Tiles":
        order, room = sampler.by_hardness, MAX_VALUES // sampler.train.x[0].numel()
        hard, easy = (rng.permutation(part) for part in np.split(order, [sampler.n_hard]))
        hard = hard[: room // 2]
        # A part's last tile is filled up with its first views.
        parts = [np.resize(part, (-(-len(part) // ROWS), ROWS)) for part in (hard, easy[: room - len(hard)])]
        views = np.concatenate(parts)
        x = torch.empty(len(views), sampler.train.x[0].numel(), ROWS, dtype=torch.bfloat16)
        taught = []
        for start in range(0, len(views), 4):
            own, logits = (
                one.unflatten(0, (-1, ROWS)).mT for one in sampler.views(views[start : start + 4].ravel())
            )
            x[start : start + 4] = own
            taught.append((logits.float() / temperature).softmax(1).cpu())
        bits = x.view(torch.uint16).numpy()
        return cls(bits, torch.cat(taught).contiguous().numpy(), len(parts[0]), temperature)

    def batches(self, steps: int, size: int, focus: float, rng: np.random.Generator) -> np.ndarray:
        """`[steps, size]` tiles. The share `focus` are hard ones, evenly spread."""
        is_hard = np.diff(np.floor(rng.random() + focus * np.arange(steps * size + 1))).astype(bool)
        low, high = np.where(is_hard, 0, self.n_hard), np.where(is_hard, self.n_hard, len(self.x))
        return rng.integers(np.minimum(low, high - 1), high).reshape(steps, size)


class SlottedGraph(NamedTuple):
    """A graph by slots. Its edges are sorted by their targets."""

    read: np.ndarray  # the input in each of the first slots
    rectified: np.ndarray  # [nodes]; the others are the outputs
    outputs: np.ndarray
    source: np.ndarray
    first_entering: np.ndarray  # [nodes + 1]
    leaving: np.ndarray  # the edges, sorted by their sources
    leaving_target: np.ndarray
    first_leaving: np.ndarray  # [slots + 1]


def _wired(graph: Graph) -> tuple[SlottedGraph, np.ndarray, np.ndarray]:
    """With the slot of each input and node, and the order of `graph.vector` in the kernel."""
    n_inputs, n_nodes = graph.n_inputs, len(graph.bias)
    read = np.flatnonzero(np.bincount(graph.source, minlength=n_inputs)[:n_inputs])
    nodes = stable_order(depths(graph.source, graph.target, n_inputs + n_nodes)[n_inputs:])
    slot, n_slots = np.zeros(n_inputs + n_nodes, np.int32), len(read) + n_nodes
    slot[np.r_[read, n_inputs + nodes]] = np.arange(n_slots)
    edges = stable_order(slot[graph.target].astype(np.int64) * n_slots + slot[graph.source])
    source, target = slot[graph.source[edges]], slot[graph.target[edges]]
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
    """Its batches are whole tiles."""

    tiles: Tiles
    focus: float = HARD_SHARE

    def focused(self, share: float) -> Self:
        return replace(self, focus=share)

    def trained(self, graph: Graph, steps: int, rng: np.random.Generator, steady: float = 0) -> Graph:
        (wiring, _, order), vector = _wired(graph), graph.vector
        batches = self.tiles.batches(steps, -(-self.batch_size // ROWS), self.focus, rng)
        numbers, rates = vector[order], rates_of(self.learning_rate, steps, steady)
        self._descend(wiring, numbers, batches, rates, np.zeros((3, 0)))
        vector[order] = numbers
        return graph.with_vector(vector)

    def statistics(self, graph: Graph, rng: np.random.Generator) -> NodeStatistics:
        wiring, slot, order = _wired(graph)
        batch, sums = (
            self.tiles.batches(1, PROBE_ROWS // ROWS, self.focus, rng),
            np.zeros((3, slot.max() + 1)),
        )
        self._descend(wiring, graph.vector[order], batch, np.zeros(1), sums)
        felt, mean, square = sums[:, slot] / PROBE_ROWS
        return NodeStatistics(felt, mean, (square - mean**2).clip(min=0))

    def _descend(
        self,
        wiring: SlottedGraph,
        numbers: np.ndarray,
        batches: np.ndarray,
        rates: np.ndarray,
        sums: np.ndarray,
    ) -> None:
        x, taught, _, temperature = self.tiles
        settings = (float(temperature), float(self.weight_decay), *BETAS)
        import_module("neuroevo.kernels.descent").descend(
            wiring, numbers, x, taught, batches, rates, settings, sums
        )
        self.trainer.counter.count += batches.size * ROWS

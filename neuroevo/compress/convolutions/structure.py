"""What can be changed in a network: the channels that are pruned together, the blocks, and the resolution."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor, nn

from neuroevo.compress.convolutions.network import Call, Network, is_depthwise, name_of
from neuroevo.core.failures import tolerating_errors
from neuroevo.runtimes.runtime import NotApplicable


class Block(NamedTuple):
    """The steps after `start`, up to and including `end`. Later steps read only the result of `end`."""

    start: int
    end: int

    @property
    def steps(self) -> range:
        return range(self.start + 1, self.end + 1)


class Structure:
    """The structure of a network, found by probing its steps with the batch `x`.

    A *group* is a set of steps whose results must keep the same channels, such as a convolution and its
    activation, or all the sums along a chain of residual blocks. Its number is that of its first step.

    Attributes:
        shapes: for each step, the shape of one row of its result.
        group_of: for each step, its group.
        widths: for each group whose channels can be pruned, their number.
        blocks: the layers with their activations, and the residual blocks, in order.
        removable: the blocks whose result can be replaced by their input.
        stem: the number of the first layer.
        stem_pool: the size of a max pool after the stem whose windows do not overlap, or else 1.
    """

    @torch.no_grad()
    def __init__(self, network: Network, x: Tensor) -> None:
        self.network = network
        values = network.values(x)
        self.shapes = [value.shape[1:] for value in values]
        self.group_of, self.widths = _groups(network, values)
        self.blocks = _blocks(network, self.shapes)
        if len(self.blocks) < 2:
            raise NotApplicable
        self.removable = [block for block in self.blocks[1:-1] if self._is_removable(block)]
        self.stem = min(network.layers())
        self.stem_pool = self._pool_size(self.blocks[0].end + 1)

    def label(self, steps: Sequence[int]) -> str:
        """Return what the names of the layers among these steps have in common, or else the first name."""
        names = [self.network.labels[step].split(".") for step in steps if step in self.network.labels]
        depth = next((n for n, parts in enumerate(zip(*names, strict=False)) if len(set(parts)) > 1), 0)
        return ".".join(names[0][:depth] if depth else names[0])

    def _is_removable(self, block: Block) -> bool:
        first, second = self.group_of[block.start], self.group_of[block.end]
        can_share_channels = (first in self.widths) == (second in self.widths)
        return self.shapes[block.start] == self.shapes[block.end] and can_share_channels

    def _pool_size(self, number: int) -> int:
        step = self.network.steps[number]
        if not isinstance(step, Call) or not step.name.startswith("max_pool"):
            return 1
        _, size, *others = step.arguments
        return size[0] if others in ([], [size]) and len(set(size)) == 1 else 1


def _groups(network: Network, values: list[Tensor]) -> tuple[list[int], dict[int, int]]:
    """Return the group of each step, and the width of each group that only suitable steps touch."""
    steps = range(len(values))
    sets = DisjointSet(steps)
    fixed = {0, steps[-1]}
    for number in steps[1:]:
        step = network.steps[number]
        inputs = network.inputs[number]
        if isinstance(step, Call):
            if _treats_channels_alike(step, [values[source] for source in inputs], values[number]):
                # An input of one channel, such as a spatial mask, is shared by all the channels.
                for source in inputs:
                    if values[source].shape[1] > 1 or len(inputs) == 1:
                        sets.merge(number, source)
                continue
        elif is_depthwise(step):
            sets.merge(number, inputs[0])
            continue
        elif isinstance(step, nn.Linear) or step.groups == 1:
            continue
        fixed.update((number, *inputs))
    group_of = [min(sets.subset(number)) for number in steps]
    prunable = set(group_of) - {group_of[number] for number in fixed}
    return group_of, {group: values[group].shape[1] for group in sorted(prunable)}


def _treats_channels_alike(call: Call, inputs: list[Tensor], result: Tensor) -> bool:
    """Return whether the call, given only some channels in another order, returns just those channels."""
    with tolerating_errors():
        n_channels = max(x.shape[1] for x in inputs)
        kept = torch.arange(n_channels - 1, n_channels // 3 - 1, -1, device=result.device)
        narrow = call.narrowed(kept, n_channels)(*[x[:, kept] if x.shape[1] > 1 else x for x in inputs])
        expected = channels_of(result, kept, n_channels)
        return narrow.shape == expected.shape and torch.allclose(narrow, expected, rtol=1e-3, atol=1e-5)
    return False


def channels_of(values: Tensor, kept: Tensor, n_channels: int) -> Tensor:
    """Select channels along the second axis, which may also hold the flattened pixels of each channel."""
    return values.unflatten(1, (n_channels, -1)).index_select(1, kept).flatten(1, 2)


def _blocks(network: Network, shapes: list[torch.Size]) -> list[Block]:
    """Cut the network after each step that nothing bypasses, and return the parts that have a layer."""
    names = list(map(name_of, network.steps))
    last = len(names) - 1
    bypassed = {
        step for reader, inputs in enumerate(network.inputs[1:], 1) for step in range(min(inputs) + 1, reader)
    }

    def keeps_next(step: int) -> bool:
        """Whether the next step is this one's activation, and so belongs to its block."""
        if not names[step + 1] or shapes[step + 1] != shapes[step]:
            return False
        if names[step] == "add":  # the block can go as a whole if its input has had the same activation
            return names[min(network.inputs[step])] == names[step + 1] == "relu"
        return names[network.readers(step)[-1]] != "add"

    cuts = [step for step in range(last) if step not in bypassed and not keeps_next(step)]
    blocks = map(Block._make, pairwise(sorted({0, *cuts, last})))
    return [block for block in blocks if not all(names[step] for step in block.steps)]

"""The genes of a convolutional network, and the architecture and the work that a genome stands for."""

from itertools import product

import numpy as np
from torch import nn

from neuroevo.compress.convolutions.network import is_depthwise, name_of
from neuroevo.compress.convolutions.pruning import SlimShape
from neuroevo.compress.convolutions.structure import Structure
from neuroevo.compress.space import Gene

CHANNEL_STEP = 16  # the int8 sums in one 512-bit register; fewer channels take as long
WIDTH_SHARES = (1 / 16, 1 / 8, 3 / 16, 1 / 4, 3 / 8, 1 / 2, 5 / 8, 3 / 4, 7 / 8)
INPUT_SCALES = (1 / 4, 1 / 3, 3 / 7, 1 / 2, 4 / 7, 5 / 7, 6 / 7)
MIN_INPUT_SIDE = 64  # pixels, after scaling; a smaller image loses too much, so only its feature maps shrink
STEM_STRIDES = (4, 2)
MIN_POOLED_SIDE = 4  # pixels or samples, after an added pool
FREE_STEPS = ("relu", "relu6", "hardtanh", "add", "flatten", "unflatten")  # runtimes fuse or skip these


class SlimGenes:
    """The choices that a network offers. Genomes are `[P, genes]`, in the order of `genes`.

    Attributes:
        genes: the input's scale, the stem's stride, the added pools, the blocks, and then the channels.
        highest: the `[genes]` genome of the whole network.
    """

    def __init__(self, structure: Structure) -> None:
        self._structure = structure
        shapes = structure.shapes
        stem = structure.network.steps[structure.stem]
        sides = shapes[structure.network.inputs[structure.stem][0]][1:]
        scales = [scale for scale in INPUT_SCALES if len(sides) == 2 and scale * min(sides) >= MIN_INPUT_SIDE]
        strides = [] if isinstance(stem, nn.Linear) else list(filter(self._suits_stem, STEM_STRIDES))
        # A pool pays most where the work is about to grow: after the stem, and before a change of shape.
        self._pools = [
            block.start
            for block in structure.blocks[1:]
            if block == structure.blocks[1] or shapes[block.start][0] < shapes[block.end][0]
            if min(shapes[block.end][1:], default=0) >= 2 * MIN_POOLED_SIDE
        ]
        starts = {block.start: block for block in structure.blocks}
        self.genes = [
            Gene("input", "resolution", (*scales, 1)),
            Gene(structure.label([structure.stem]), "stride", (*(1 / stride for stride in strides), 1)),
            *(Gene(structure.label(starts[step].steps), "resolution", (1 / 2, 1)) for step in self._pools),
            *(Gene(structure.label(block.steps), "block", (0, 1)) for block in structure.removable),
            *(
                Gene(structure.label([n]), "channels", _shares(width))
                for n, width in structure.widths.items()
            ),
        ]
        self.highest = np.array([len(gene.levels) - 1 for gene in self.genes])
        self._levels = np.array(
            [np.resize(gene.levels, self.highest.max() + 1) for gene in self.genes], float
        )
        self._ends = np.cumsum([1, 1, len(self._pools), len(structure.removable)])

    def _suits_stem(self, stride: int) -> bool:
        """Return whether the stem still reads every input with this factor on its stride."""
        structure = self._structure
        stem = structure.network.steps[structure.stem]
        overlaps = all(
            stride * step <= size for step, size in zip(stem.stride, stem.kernel_size, strict=True)
        )
        return overlaps and (structure.stem_pool == 1 or structure.stem_pool % stride == 0)

    def _shares(self, genomes: np.ndarray) -> list[np.ndarray]:
        """Return the shares that are kept, for each of the five kinds of genes."""
        return np.split(self._levels[np.arange(len(self.genes)), genomes], self._ends, axis=-1)

    def architecture(self, genome: np.ndarray) -> SlimShape:
        """Return the architecture of one genome."""
        structure = self._structure
        (scale,), (stride_share,), pools, blocks, channels = self._shares(genome)
        widths = zip(structure.widths.items(), channels, strict=True)
        return SlimShape(
            widths={group: round(width * share) for (group, width), share in widths if share < 1},
            removed=frozenset(
                block for block, kept in zip(structure.removable, blocks, strict=True) if not kept
            ),
            input_scale=float(scale),
            stem_stride=round(1 / stride_share),
            pools={
                step: round(1 / share) for step, share in zip(self._pools, pools, strict=True) if share < 1
            },
        )

    def work(self, genomes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the `[P, 4]` work for one row, and the `[P]` numbers of weights.

        The kinds of work are plain MACs, depthwise MACs, values that are written, and a constant 1.
        """
        structure = self._structure
        network = structure.network
        scale, stride_share, pools, blocks, channels = self._shares(genomes)
        # These three are [P, steps], and hold shares of the whole network's.
        side, runs, width = np.ones((3, len(genomes), len(network.inputs)))
        group_of = np.array(structure.group_of)
        for group, shares in zip(structure.widths, channels.T, strict=True):
            width[:, group_of == group] = shares[:, None]
        for block, kept in zip(structure.removable, blocks.T, strict=True):
            runs[:, block.steps] = kept[:, None]
            width[np.ix_(kept == 0, group_of == group_of[block.end])] = width[kept == 0, block.start, None]
        side[:, structure.stem :] = scale
        side[:, structure.stem : structure.blocks[0].end + 1 if structure.stem_pool > 1 else None] *= (
            stride_share
        )
        for step, shares in zip(self._pools, pools.T, strict=True):
            side[:, step + 1 :] *= shares[:, None]

        sizes = np.array([(shape[0], shape[1:].numel(), len(shape) - 1) for shape in structure.shapes]).T
        pixels = np.maximum(sizes[1] * side ** sizes[2], 1)
        for step, (source, *_) in enumerate(network.inputs[1:], 1):
            if sizes[2, step] < sizes[2, source] and sizes[0, step] == sizes[:2, source].prod():
                flattened = (group_of == group_of[step]) & (np.arange(len(group_of)) >= step)
                width[:, flattened] *= pixels[:, source, None] / sizes[1, source]
        values = runs * sizes[0] * width * pixels
        work = np.zeros((len(genomes), 4))
        weights = np.zeros(len(genomes))
        for number, layer in network.layers().items():
            inputs = 1 if is_depthwise(layer) else width[:, network.inputs[number][0]]
            macs = values[:, number] * layer.weight[0].numel() * inputs
            work[:, int(is_depthwise(layer))] += macs
            weights += macs / pixels[:, number]
        is_written = [name_of(step) not in FREE_STEPS for step in network.steps]
        work[:, 2] = values[:, structure.stem :] @ is_written[structure.stem :]
        work[:, 3] = 1
        return work, weights

    def uniform(self) -> np.ndarray:
        """Return the `[K, genes]` genomes with one share of all channels and at most one lower resolution."""
        first_block, first_channel = self._ends[2:]
        whole = self.highest[:first_block]
        resolutions = [whole] + [
            np.where(np.arange(first_block) == gene, level, whole)
            for gene in range(first_block)
            for level in range(whole[gene])
        ]
        # Blocks go either from the end of every sequence of like blocks, or a sequence at a time.
        shapes = [self._structure.shapes[block.end] for block in self._structure.removable]
        place = np.array([shapes[:n].count(shape) / shapes.count(shape) for n, shape in enumerate(shapes)])
        sequence = np.array([shapes.index(shape) for shape in shapes])
        depths = [place < limit for limit in (*np.unique(place), 1)]
        depths += [sequence > limit for limit in np.unique(sequence)]
        widths = [(self._levels[first_channel:] >= share).argmax(1) for share in (*WIDTH_SHARES, 1)]
        return np.unique([np.concatenate(parts) for parts in product(resolutions, depths, widths)], axis=0)


def _shares(width: int) -> tuple[float, ...]:
    """Return the shares of the channels that a group may keep."""
    counts = {CHANNEL_STEP * max(round(share * width / CHANNEL_STEP), 1) for share in WIDTH_SHARES}
    return (*(count / width for count in sorted(counts) if count < width), 1)

"""Building a smaller network from the weights of a larger one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from scipy.linalg.lapack import dpstrf
from torch import Tensor, nn

from neuroevo.cascade.outputs.labels import TEMPERATURE
from neuroevo.compress.convolutions.network import (
    Call,
    Layer,
    Network,
    by_channel,
    channels_last,
    layer_with,
    name_of,
)
from neuroevo.compress.convolutions.refit import refit
from neuroevo.compress.convolutions.structure import Block, Structure, channels_of
from neuroevo.core.seeds import generator

MAX_RANKING_SAMPLES = 8192  # positions, for the covariance of one step's channels
# At a lower resolution, layers can be fitted to averaged feature maps. But that changes what the maps mean,
# and with fewer rows than this the late layers could not adapt.
MIN_ROWS_TO_AVERAGE = 128


@dataclass(frozen=True)
class SlimShape:
    """The shape of a smaller network. The default is the whole network.

    Attributes:
        widths: the channels that are kept, for each group that is pruned.
        removed: the blocks that are left out.
        input_scale: the factor on each side of the stem's input.
        stem_stride: the factor on the stem's stride. A max pool after the stem shrinks to make up for it.
        pools: the size of an added max pool, by the step after which it stands.
    """

    widths: Mapping[int, int] = field(default_factory=dict)
    removed: frozenset[Block] = frozenset()
    input_scale: float = 1
    stem_stride: int = 1
    pools: Mapping[int, int] = field(default_factory=dict)


class Pruner:
    """Builds smaller versions of a network, and fits them to its results on the rows `x`.

    The layers are fitted in order, each to the inputs that it really gets. So a layer also makes up for the
    errors of those before it, whether they come from lost channels, lost blocks or a lower resolution.
    """

    def __init__(self, structure: Structure, x: Tensor, seed: int, of_classes: bool = True) -> None:
        self._of_classes = of_classes
        self.structure = structure
        self._network = structure.network
        self._x = channels_last(x)
        self._seed = seed

    @cached_property
    def _targets(self) -> dict[int, Tensor]:
        """The results of the layers and of the sums."""
        with torch.no_grad():
            values = self._network.values(self._x)
        return {n: values[n] for n, step in enumerate(self._network.steps) if name_of(step) in ("", "add")}

    @cached_property
    @torch.enable_grad()
    def rankings(self) -> dict[int, Tensor]:
        """For each group, its channels from the most to the least important.

        The next channel is always the one whose part that the earlier ones cannot predict, weighted by its
        gradient, is largest. That is the order of the pivots in a Cholesky factorisation of their covariance.
        """
        structure = self.structure
        rng = generator(self._seed, "channel ranking")
        layers = self._network.layers()
        sources = {self._network.inputs[number][0] for number in layers}
        read = [number for number in sorted(sources) if structure.group_of[number] in structure.widths]
        if not read:
            return {}
        values = self._network.values(self._x.clone().requires_grad_())
        # In expectation, this gives the squared gradient of the distillation loss.
        direction = values[-1].new_tensor(rng.standard_normal(values[-1].shape))
        if self._of_classes:
            chances = values[-1].detach().div(TEMPERATURE).softmax(1)
            noise = chances.sqrt() * direction
            direction = noise - chances * noise.sum(1, keepdim=True)
        gradients = torch.autograd.grad(values[-1], [values[number] for number in read], direction)
        covariances = {group: np.zeros((width, width)) for group, width in structure.widths.items()}
        for number, gradient in zip(read, gradients, strict=True):
            group = structure.group_of[number]
            shape = (len(gradient), structure.widths[group], -1)
            weight = gradient.reshape(shape).square().sum((0, 2)).sqrt()
            samples = by_channel(values[number].detach().reshape(shape))
            samples = samples[rng.permutation(len(samples))[:MAX_RANKING_SAMPLES]]
            samples = (samples - samples.mean(0)) * weight
            covariances[group] += (samples.T @ samples / len(samples)).cpu().numpy()
        return {group: _pivots(covariance).to(self._x.device) for group, covariance in covariances.items()}

    @torch.no_grad()
    def built(self, architecture: SlimShape, fitted: bool = True) -> Network:
        """Return the smaller network. Unless it is `fitted`, it has the right shape but poor scores.

        Raises:
            RuntimeError: if the resolution does not suit the network's steps.
        """
        structure = self.structure
        rng = generator(self._seed, "refit")
        kept = {
            group: self.rankings[group][:width].sort().values for group, width in architecture.widths.items()
        }
        for block in sorted(architecture.removed):
            first, last = (structure.group_of[step] for step in block)
            if last in structure.widths:  # what follows the block gets the channels that came before it
                kept[last] = kept.get(first, torch.arange(structure.widths[last], device=self._x.device))
        skipped = {step: block.start for block in architecture.removed for step in block.steps}
        if structure.stem_pool > 1 and architecture.stem_stride >= structure.stem_pool:
            skipped[structure.blocks[0].end + 1] = structure.blocks[0].end

        small = Network()
        values = [self._x if fitted else self._x[:1]]
        place = {0: 0}  # for each step of the whole network, the step that stands for it

        def add(step: nn.Module, inputs: list[int]) -> int:
            values.append(step(*[values[source] for source in inputs]))
            return small.add(step, inputs)

        for number in range(1, len(self._network.steps)):
            if number in skipped:
                place[number] = place[skipped[number]]
            else:
                inputs = [place[source] for source in self._network.inputs[number]]
                if number == structure.stem and architecture.input_scale < 1:
                    size = [round(side * architecture.input_scale) for side in values[inputs[0]].shape[2:]]
                    inputs = [add(_resize(size, architecture.input_scale), inputs)]
                x = values[inputs[0]]
                step = self._narrowed(number, kept, architecture.stem_stride, x)
                if (
                    fitted
                    and isinstance(step, Layer)
                    and (number != structure.stem or architecture.input_scale < 1)
                ):
                    known = {source: values[position] for source, position in place.items()}
                    refit(step, x, self._target(number, kept, known, step(x[:1]).shape[2:]), rng)
                place[number] = add(step, inputs)
            if architecture.pools.get(number, 1) > 1:
                place[number] = add(
                    _max_pool(architecture.pools[number], values[place[number]]), [place[number]]
                )
        small.labels = {place[n]: label for n, label in self._network.labels.items() if n not in skipped}
        return small.eval()

    def _selected(self, values: Tensor, number: int, kept: dict[int, Tensor]) -> Tensor:
        """Return the kept channels, along the second axis, of something with the channels of this step."""
        group = self.structure.group_of[number]
        return channels_of(values, kept[group], self.structure.widths[group]) if group in kept else values

    def _narrowed(self, number: int, kept: dict[int, Tensor], stem_stride: int, x: Tensor) -> nn.Module:
        """Return a step with only the kept channels, for the input `x`."""
        structure = self.structure
        step = self._network.steps[number]
        group = structure.group_of[number]
        if isinstance(step, Call):
            if structure.stem_pool > 1 and number == structure.blocks[0].end + 1:
                return _max_pool(structure.stem_pool // stem_stride, x)
            return step.narrowed(kept[group], structure.widths[group]) if group in kept else step
        outputs = kept.get(group, slice(None))
        weight = step.weight[outputs]
        groups = getattr(step, "groups", 1)
        if groups == 1:
            weight = self._selected(weight, self._network.inputs[number][0], kept)
        if isinstance(step, nn.Linear):
            if weight.shape[1] != x.shape[1]:  # it reads the pixels of a map that has become smaller
                weight = F.adaptive_avg_pool1d(weight, x.shape[1])
            return layer_with(weight, step.bias[outputs])
        stride = [size * (stem_stride if number == structure.stem else 1) for size in step.stride]
        geometry = {"stride": stride, "padding": step.padding, "dilation": step.dilation}
        return layer_with(weight, step.bias[outputs], groups=x.shape[1] // weight.shape[1], **geometry)

    def _target(
        self, number: int, kept: dict[int, Tensor], known: dict[int, Tensor], size: torch.Size
    ) -> Tensor:
        """Return what a layer should give. If that is added to a `known` result, it corrects the sum."""
        target = self._targets[number]
        if target.shape[2:] != size and len(self._x) < MIN_ROWS_TO_AVERAGE:
            return self._selected(target, number, kept)
        readers = self._network.readers(number)
        reader = self._network.steps[readers[0]] if len(readers) == 1 else None
        addend: Tensor | float = 0
        if isinstance(reader, Call) and reader.name == "add" and not reader.options:
            others = [known.get(source) for source in self._network.inputs[readers[0]] if source != number]
            if others and others[0] is not None and self._targets[readers[0]].shape == target.shape:
                addend = others[0]
                target = self._targets[readers[0]]
        if target.shape[2:] != size:
            target = F.interpolate(target, size, mode="area")
        return self._selected(target, number, kept) - addend


def _pivots(covariance: np.ndarray) -> Tensor:
    return torch.from_numpy(dpstrf(covariance, tol=0)[1] - 1).long()


def _max_pool(size: int, x: Tensor) -> nn.Module:
    return nn.MaxPool1d(size) if x.ndim == 3 else nn.MaxPool2d(size)


def _resize(size: list[int], scale: float) -> nn.Module:
    """Return an average pool if the scale allows that, because it is faster and reads every pixel."""
    window = round(1 / scale)
    return (
        nn.AvgPool2d(window) if np.isclose(window * scale, 1) else nn.Upsample(tuple(size), mode="bilinear")
    )

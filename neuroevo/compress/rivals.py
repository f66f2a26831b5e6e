"""The plans of the rivals: simple networks that an evolved first stage must beat to be worth its search.

Rivals get the same rows, pooling, distillation and certification as the evolved nets. Their `family` is one
of:

- `linear`, and `mlp` with 16, 32 or 64 hidden units.
- `pruned_mlp`: 192 and 64 hidden units, pruned to 40, 20, 10 and 5 edges for each input. Only these can be
  exported to C.
- `cnn` and `pruned_cnn`, for images. The second loses whole channels. A CNN is also tested `alone`, with no
  fallback.
- `int8`: the fallback in 8-bit integers.
- `sequence`: the best cascade of several rivals.

Each rival's certificate stands alone, and none covers picking the best of them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from neuroevo.cascade.models.dense import RELU, LayerSpec, convolution, max_pool, perceptron
from neuroevo.compress.plan import Plan, Transform
from neuroevo.compress.transforms.channels import PruneChannels
from neuroevo.compress.transforms.distil import Distil
from neuroevo.compress.transforms.edges import PruneEdges
from neuroevo.compress.transforms.fine_tune import FineTune
from neuroevo.compress.transforms.quantise import Quantise
from neuroevo.compress.transforms.student import FoldScaling, Student
from neuroevo.runtimes.runtime import TorchRuntime
from neuroevo.runtimes.sparse import SparseRuntime

MLP_WIDTHS = (16, 32, 64)
PRUNED_MLP_WIDTHS = (192, 64)  # the hidden layers of the perceptron that pruning starts from
EDGES_PER_INPUT = (40, 20, 10, 5)
# The filters of two convolutions, the dense units, and whether strides replace pooling to save MACs.
SMALL_CNNS = ((4, 8, 64, True), (8, 12, 48, True), (4, 8, 64, False))
# Filters, filters and dense units. onnxruntime works on blocks of 8 or 16 channels, so fewer save little.
PRUNED_CNN_WIDTHS = ((32, 64, 128), (32, 32, 96), (16, 32, 64), (16, 16, 48))

BATCH_SIZE = 128
WEIGHT_DECAY = 0.1
MLP_RATE = 0.005
PRUNING_RATE = 0.01
SMALL_CNN_RATE = 0.01
PRUNED_CNN_RATE = 0.005
PRUNING_STEP_FACTOR = 1.5  # the steps to each sparser MLP, relative to those of training from scratch
NARROWING_STEP_FACTOR = 0.6  # the same for each narrower CNN
FINE_TUNING_STEP_FACTOR = 0.15  # the same for the end on the plain rows, which has half the learning rate


class Rival(NamedTuple):
    """A plan, and the family under which the report lists it."""

    family: str  # linear, mlp, pruned_mlp, cnn, pruned_cnn or int8
    plan: Plan


INT8_RIVAL = Rival("int8", Plan("int8 copy", (Quantise(),)))


@dataclass(frozen=True, kw_only=True)
class RivalPlans:
    """Lists the rivals that are trained from scratch, for one task.

    Attributes:
        shape: the shape of one row of the evolved nets' features, which the rivals read too.
        n_classes: the number of classes.
        max_macs: the fallback's MACs per row. A network that needs as many is left out.
        steps: the training steps of each network.
        augmented: whether the samples are augmented. Each network then ends its training on the plain rows.
        on_cpu: whether the run is on a CPU. There, PyTorch's overhead would be several times a small dense
            network's arithmetic, so those run in onnxruntime.
    """

    shape: Sequence[int]
    n_classes: int
    max_macs: int
    steps: int
    augmented: bool
    on_cpu: bool

    def __iter__(self) -> Iterator[Rival]:
        n_inputs = math.prod(self.shape)
        yield self._dense("linear", "linear", perceptron(n_inputs, self.n_classes), MLP_RATE)
        for width in MLP_WIDTHS:
            yield self._dense("mlp", f"MLP {width}", perceptron(n_inputs, width, self.n_classes), MLP_RATE)
        yield from self._pruned_mlps(n_inputs)
        if len(self.shape) == 3:
            for name, layers in small_cnns(self.shape, self.n_classes).items():
                yield self._dense("cnn", name, layers, SMALL_CNN_RATE)
            yield from self._pruned_cnns()

    def _dense(self, family: str, name: str, layers: list[LayerSpec], rate: float) -> Rival:
        return Rival(
            family, self._dense_plan(name, (Student(layers, self.max_macs), self._distil(rate)), rate)
        )

    def _pruned_mlps(self, n_inputs: int) -> Iterator[Rival]:
        """Each is pruned from the one before it, and so benefits from all its training."""
        wide = Student(perceptron(n_inputs, *PRUNED_MLP_WIDTHS, self.n_classes))
        transforms: list[Transform] = [wide, self._distil(MLP_RATE)]
        steps = math.ceil(PRUNING_STEP_FACTOR * self.steps)
        for edges_per_input in EDGES_PER_INPUT:
            edges = edges_per_input * max(n_inputs, 2 * self.n_classes)
            if edges < self.max_macs:
                transforms.append(PruneEdges(edges, steps, BATCH_SIZE, PRUNING_RATE, WEIGHT_DECAY))
                plan = Plan(
                    f"pruned MLP {edges:,}",
                    (*transforms, *self._fine_tuning(MLP_RATE), FoldScaling()),
                    SparseRuntime.name,
                )
                yield Rival("pruned_mlp", plan)

    def _pruned_cnns(self) -> Iterator[Rival]:
        """Each is narrowed from the one before it, and so benefits from all its training."""
        transforms: list[Transform] = []
        for widths in PRUNED_CNN_WIDTHS:
            layers = fast_cnn(self.shape, widths, self.n_classes)
            if transforms:
                transforms += [PruneChannels(layers), self._distil(PRUNED_CNN_RATE, NARROWING_STEP_FACTOR)]
            else:
                transforms += [Student(layers), self._distil(PRUNED_CNN_RATE)]
            name = f"pruned CNN {'-'.join(map(str, widths))}"
            yield Rival("pruned_cnn", self._dense_plan(name, transforms, PRUNED_CNN_RATE))

    def _distil(self, rate: float, step_factor: float = 1) -> Distil:
        return Distil(math.ceil(step_factor * self.steps), BATCH_SIZE, rate, WEIGHT_DECAY)

    def _fine_tuning(self, rate: float) -> list[Transform]:
        steps = math.ceil(FINE_TUNING_STEP_FACTOR * self.steps)
        return [FineTune(steps, BATCH_SIZE, rate / 2, WEIGHT_DECAY)] if self.augmented else []

    def _dense_plan(self, name: str, transforms: Sequence[Transform], rate: float) -> Plan:
        transforms = (*transforms, *self._fine_tuning(rate))
        if self.on_cpu:
            return Plan(name, (*transforms, FoldScaling()))
        return Plan(name, transforms, TorchRuntime.name)


def small_cnns(shape: Sequence[int], n_classes: int) -> dict[str, list[LayerSpec]]:
    """Return the layers of the small CNNs for images of this `[channels, height, width]` shape, by name."""
    cnns = {}
    for *filter_counts, units, strided in SMALL_CNNS:
        channels, height, width = shape
        layers: list[LayerSpec] = []
        for filters in filter_counts:
            kernel = min(5 if min(shape[1:]) >= 16 else 3, height, width)
            step = 2 if min(height, width) - kernel + 1 >= 4 else 1
            layers.append(convolution(channels, filters, kernel, stride=step if strided else 1))
            layers += [RELU] if strided else [max_pool(step, ceil_mode=True), RELU]
            channels = filters
            height, width = (math.ceil((side - kernel + 1) / step) for side in (height, width))
        name = f"{'strided ' if strided else ''}CNN {filter_counts[0]}-{filter_counts[1]}-{units}"
        cnns[name] = layers + perceptron(channels * height * width, units, n_classes)
    return cnns


def fast_cnn(shape: Sequence[int], widths: Sequence[int], n_classes: int) -> list[LayerSpec]:
    """Return the layers of a CNN that is built for speed, with strides in place of pooling.

    Each kernel is enlarged until its windows end exactly at the image's edge, so that no pixel is left out.
    """
    channels, *sides = shape
    first_stride = max(round(min(sides) / 10), 1)
    layers: list[LayerSpec] = []
    for filters, stride, min_kernel in (
        (widths[0], first_stride, max(2 * first_stride, 3)),
        (widths[1], 2, 3),
    ):
        kernel = [min(side, min_kernel + (side - min_kernel) % stride) for side in sides]
        layers += [convolution(channels, filters, 0, stride=stride) | {"kernel_size": kernel}, RELU]
        channels = filters
        sides = [(side - size) // stride + 1 for side, size in zip(sides, kernel, strict=True)]
    return layers + perceptron(channels * math.prod(sides), widths[2], n_classes)

"""Training a pruned network on the fallback's scores and on its last hidden state."""

import math
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from neuroevo.compress.convolutions.network import (
    Layer,
    Network,
    by_channel,
    channels_last,
    layer_with,
    moments,
    rescale,
)
from neuroevo.compress.convolutions.refit import refit
from neuroevo.compress.job import CompressionJob
from neuroevo.compress.speed import faster_precision, products_in
from neuroevo.runtimes.timing import Work
from neuroevo.train.augmented import new_samples
from neuroevo.train.distillation import rate_factor
from neuroevo.train.muon import Muon

MAX_EPOCHS = 400  # each of which sees other augmented samples
BATCH_ROWS = (16, 96)  # the fewest and the most
BATCH_VALUES = 2**21  # in the inputs of one batch
POOL_VALUES = 2**24  # in the inputs of the samples that are kept for another pass
TEACHER_SHARE = 0.6  # samples are used again until scoring them takes at most this share of the steps' time
MAX_PASSES = 6
MUON_RATE = 0.012
MUON_DECAY = 0.02
ADAM_RATE = 0.005  # for the batch norms and the biases, relative to the size of the layer's outputs
HIDDEN_WEIGHT = 120.0  # on the share of the hidden state's variance that the student does not explain
HIDDEN_POSITIONS = 16  # the hidden state is averaged down to so many pixels


class SlimLesson(NamedTuple):
    """A batch `x`, with the teacher's `[N, classes]` scores and its `[N, channels, ...]` hidden state."""

    x: Tensor
    scores: Tensor
    hidden: Tensor


class SlimTeacher:
    """Trains pruned networks on the whole network's results for ever new augmented samples.

    A student soon memorises a fixed set of samples, so scoring new ones is worth a part of the time.
    """

    def __init__(self, network: Network, job: CompressionJob) -> None:
        self._job = job
        self._network = network
        self._batch_size = int(np.clip(BATCH_VALUES // job.x.shape[1:].numel(), *BATCH_ROWS))

    def train(self, network: Network, seconds: float, rng: np.random.Generator) -> Network:
        """Return a trained duplicate of a pruned network. The `seconds` are those of one core."""
        job = self._job
        first = self._lesson(False, rng)
        sizes = f"on {self._batch_size} rows"

        def scoring(in_bfloat16: bool) -> Work:
            return partial(self._lesson, in_bfloat16, np.random.default_rng(0))

        def learning(in_bfloat16: bool) -> Work:
            return partial(
                _SlimStudent(network, job, first, in_bfloat16, np.random.default_rng(0)).learn, first, 0
            )

        teacher = faster_precision(job, f"scoring with {self._network.signature(first.x)} {sizes}", scoring)
        learner = faster_precision(job, f"training {network.signature(first.x)} {sizes}", learning)
        passes = min(math.ceil(teacher.seconds / (TEACHER_SHARE * learner.seconds)), MAX_PASSES)
        affordable = seconds / (learner.seconds + teacher.seconds / passes)
        steps = math.ceil(min(affordable, MAX_EPOCHS * len(job.x) / self._batch_size))
        student = _SlimStudent(network, job, first, learner.in_bfloat16, rng)
        with job.progress.phase("Distilling", steps) as advance:
            for step, lesson in enumerate(self._lessons(steps, passes, teacher.in_bfloat16, rng)):
                student.learn(lesson, rate_factor(step, steps))
                advance("learning the fallback's scores")
        return student.finished()

    def _lessons(
        self, steps: int, passes: int, in_bfloat16: bool, rng: np.random.Generator
    ) -> Iterator[SlimLesson]:
        """Yield a lesson for each step. Each comes `passes` times, with many others between."""
        pool_size = max(POOL_VALUES // (self._batch_size * self._job.x.shape[1:].numel()), 1)
        for start in range(0, steps, pool_size * passes):
            count = min(pool_size * passes, steps - start)
            pool = [self._lesson(in_bfloat16, rng) for _ in range(math.ceil(count / passes))]
            yield from islice(cycle(pool), count)

    @torch.no_grad()
    def _lesson(self, in_bfloat16: bool, rng: np.random.Generator) -> SlimLesson:
        x = channels_last(new_samples(self._job.x, self._batch_size, rng))
        with products_in(x.device, in_bfloat16):
            values = self._network.values(x)
        hidden = values[_hidden_step(self._network, values)]
        size = [min(side, int(HIDDEN_POSITIONS ** (1 / (hidden.ndim - 2)))) for side in hidden.shape[2:]]
        return SlimLesson(x, values[-1].float(), _pooled(hidden, size).float())


class _SlimStudent:
    """A network in training. Each hidden layer has a batch norm, which at first changes nothing.

    Its hidden state may have fewer channels than the teacher's, so a linear map leads from one to the other.
    """

    @torch.no_grad()
    def __init__(
        self,
        network: Network,
        job: CompressionJob,
        first: SlimLesson,
        in_bfloat16: bool,
        rng: np.random.Generator,
    ) -> None:
        self._job = job
        x, scores, hidden = first
        self._network = network = deepcopy(network).requires_grad_(True)
        self._in_bfloat16 = in_bfloat16
        values = network.values(x)
        self._hidden_step = _hidden_step(network, values)
        own, wanted = _aligned(values[self._hidden_step], hidden)
        self._hidden_variance = moments(wanted)[0].mean()
        weight = own.new_tensor(rng.standard_normal((wanted.shape[1], own.shape[1])))
        self._projection = layer_with(weight, wanted.mean(0))
        refit(self._projection, own, wanted, rng)

        layers = network.layers()
        *hidden_layers, last = layers
        groups = [
            _relative([layers[last].bias], scores),
            _relative([self._projection.bias], wanted),
        ]
        for number in hidden_layers:
            norm = _normalised(layers[number], values[number])
            network.steps[number] = nn.Sequential(layers[number], norm)
            groups.append(_relative(list(norm.parameters()), norm.weight))
        self._adam = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
        if x.ndim == 4:
            network.to(memory_format=torch.channels_last)
        self._muon = Muon([layer.weight for layer in (*layers.values(), self._projection)], MUON_DECAY)

    @torch.enable_grad()
    def learn(self, lesson: SlimLesson, rate_factor: float) -> None:
        """Take one training step, with this factor on the learning rates."""
        x, scores, hidden = lesson
        self._network.zero_grad()
        self._projection.zero_grad()
        with products_in(x.device, self._in_bfloat16):
            values = self._network.values(x)
        own, wanted = _aligned(values[self._hidden_step].float(), hidden)
        unexplained = F.mse_loss(self._projection(own), wanted) / self._hidden_variance
        (self._job.loss(values[-1].float(), scores) + HIDDEN_WEIGHT * unexplained).backward()
        for group in self._adam.param_groups:
            group["lr"] = rate_factor * group["peak_rate"]
        self._adam.step()
        with products_in(x.device, self._in_bfloat16):
            self._muon.step(rate_factor * MUON_RATE)

    @torch.no_grad()
    def finished(self) -> Network:
        """Return the network, with the batch norms folded into their layers."""
        network = self._network
        for number, step in enumerate(network.steps):
            if isinstance(step, nn.Sequential):
                layer: Any = step[0]
                norm: Any = step[1]
                gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
                layer.bias = nn.Parameter(torch.zeros_like(gain))
                rescale(layer, gain, norm.bias - gain * norm.running_mean)
                network.steps[number] = layer
        network.zero_grad()
        return network.to(memory_format=torch.contiguous_format).eval()


def _normalised(layer: Layer, outputs: Tensor) -> nn.BatchNorm1d | nn.BatchNorm2d:
    """Give all rows of the layer's weights one size, and return a batch norm that restores its `outputs`."""
    variance, mean = moments(by_channel(outputs))
    sizes = layer.weight.flatten(1).square().mean(1).sqrt()
    rescale(layer, 1 / (sizes + 1e-3 * sizes.mean() + 1e-30), torch.zeros_like(mean))
    layer.bias = None
    norm = (nn.BatchNorm2d if outputs.ndim == 4 else nn.BatchNorm1d)(len(mean), device=mean.device)
    norm.weight.copy_(variance.sqrt())
    norm.bias.copy_(mean)
    return norm


def _relative(parameters: list, like: Tensor) -> dict:
    """Return a parameter group for Adam whose learning rate suits values of the size of `like`."""
    return {"params": parameters, "peak_rate": ADAM_RATE * like.square().mean().sqrt().item()}


def _hidden_step(network: Network, values: list[Tensor]) -> int:
    """Return the last feature map or, in a perceptron, the input of the last layer."""
    layers = network.layers()
    last_input = network.inputs[max(layers)][0]
    maps = [step for step in range(min(layers), last_input + 1) if values[step].shape[2:].numel() > 1]
    return max(maps, default=last_input)


def _aligned(own: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Average two hidden states down to the same pixels, and return both as `[N * pixels, channels]`."""
    size = list(map(min, own.shape[2:], wanted.shape[2:])) if own.ndim == wanted.ndim else []
    return by_channel(_pooled(own, size)), by_channel(_pooled(wanted, size))


def _pooled(values: Tensor, size: list[int]) -> Tensor:
    if list(values.shape[2:]) == size:
        return values
    return F.interpolate(values, size, mode="area") if size else values.flatten(2).mean(2)

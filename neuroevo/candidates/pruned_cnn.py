"""A CNN made for speed, and cutting whole channels out of it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from neuroevo.cascade.models.dense import RELU, DenseNetwork, LayerSpec, convolution, perceptron
from neuroevo.train.trainer import PROBE_ROWS, Trainer

# Filters, filters and dense units. onnxruntime works on blocks of 8 or 16 channels, so fewer save little.
WIDTHS = ((32, 64, 128), (32, 32, 96), (16, 32, 64), (16, 16, 48))


def fast_cnn(shape: Sequence[int], widths: Sequence[int], n_classes: int) -> list[LayerSpec]:
    """Strides take the place of pooling, and each kernel is stretched so that no pixel is left out."""
    (channels, height, width), layers = shape, list[LayerSpec]()
    first = max(round(min(height, width) / 10), 1)
    for filters, stride, least in zip(widths[:2], (first, 2), (max(2 * first, 3), 3), strict=True):
        kernel = [min(side, least + (side - least) % stride) for side in (height, width)]
        layers += [convolution(channels, filters, 0, stride=stride) | {"kernel_size": kernel}, RELU]
        channels, height, width = (
            filters,
            (height - kernel[0]) // stride + 1,
            (width - kernel[1]) // stride + 1,
        )
    return layers + perceptron(channels * height * width, widths[2], n_classes)


def _weighted(network: DenseNetwork) -> list[nn.Conv2d | nn.Linear]:
    return [layer for layer in network.layers if isinstance(layer, nn.Conv2d | nn.Linear)]


@torch.enable_grad()
def importances(network: DenseNetwork, x: Tensor, y: Tensor, trainer: Trainer) -> list[Tensor]:
    """For each hidden layer, the mean squared change of a row's loss without each channel, to first order."""
    values, outputs = [], (x - network.centre) / network.scale
    for layer in network.layers:
        outputs = layer(outputs)
        values += [outputs] * isinstance(layer, nn.ReLU)
    gradients = torch.autograd.grad(trainer.loss(outputs[None], y).sum(), values)
    changes = (value.detach() * gradient for value, gradient in zip(values, gradients, strict=True))
    return [change.reshape(*change.shape[:2], -1).sum(2).square().mean(0) for change in changes]


@torch.no_grad()
def keep_strongest(
    wide: DenseNetwork, narrow: DenseNetwork, trainer: Trainer, rng: np.random.Generator
) -> None:
    """Give `narrow` the weights of those channels of `wide` that matter most."""
    sampler = trainer.sampler
    scaled, y = sampler.draw(PROBE_ROWS, rng)
    x = scaled * scaled.new_tensor(sampler.profile.scale) + scaled.new_tensor(sampler.profile.centre)
    ranked = [
        one.argsort(descending=True, stable=True)
        for one in importances(wide, x.view(-1, *wide.shape), y, trainer)
    ]
    inputs: Tensor | slice = slice(None)
    channels = wide.shape[0]
    for source, target, order in zip(_weighted(wide), _weighted(narrow), [*ranked, None], strict=True):
        assert source.bias is not None and target.bias is not None
        kept = slice(None) if order is None else order[: len(target.bias)]
        by_channel = source.weight.reshape(len(source.bias), channels, -1)
        target.weight.copy_(by_channel[kept][:, inputs].reshape(target.weight.shape))
        target.bias.copy_(source.bias[kept])
        inputs, channels = kept, len(source.bias)

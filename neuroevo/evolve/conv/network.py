"""A convolutional network that trains with shared weights, and then becomes a `Graph` without them."""

import math

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

from neuroevo.evolve.conv.architecture import Architecture
from neuroevo.nets.activations import IDENTITY, code_of
from neuroevo.nets.graph import Graph

NO_NODE = -1


class ConvNet(nn.Module):
    """`[N, inputs]` to `[1, N, outputs]`, like a population of one. It reads only the `usable` inputs."""

    mask: Tensor

    def __init__(
        self,
        layout: Architecture,
        shape: tuple[int, ...],
        n_outputs: int,
        usable: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        super().__init__()
        self.shape, (channels, height, width) = shape, shape
        self.register_buffer("mask", torch.as_tensor(np.isin(np.arange(math.prod(shape)), usable)).float())
        self.convolutions: list[tuple[nn.Conv2d, nn.BatchNorm2d]] = []
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(rng.integers(2**62)))
            for one in layout.convolutions:
                convolution = nn.Conv2d(channels, *one, bias=False)
                self.convolutions.append((convolution, nn.BatchNorm2d(one.filters)))
                channels, height, width = one.filters, one.side(height), one.side(width)
            self.dense = (
                nn.Linear(channels * height * width, layout.units),
                nn.Linear(layout.units, n_outputs),
            )
        self.layers = nn.Sequential(
            *(layer for pair in self.convolutions for layer in (*pair, nn.ReLU(inplace=True))),
            *(nn.Flatten(), self.dense[0], nn.ReLU(), self.dense[1]),
        )
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        images = (x * self.mask).view(-1, *self.shape)
        return self.layers(images.to(memory_format=torch.channels_last))[None]

    @torch.no_grad()
    def unrolled(self) -> Graph:
        """The function of eval mode. Each place of each filter is a node with weights of its own."""
        n_inputs, n_outputs = len(self.mask), self.dense[-1].out_features
        nodes = np.where(_array(self.mask), np.arange(n_inputs), NO_NODE).reshape(self.shape)
        edges, biases = [], []

        def add(windows: np.ndarray, weight: Tensor, bias: Tensor, first: int) -> np.ndarray:
            """A node for each of `[filters]` at each of `[places, sources]`, numbered from `first`."""
            new = first + np.arange(len(weight) * len(windows)).reshape(len(weight), len(windows))
            ends = np.broadcast_arrays(windows, new[:, :, None], _array(weight.flatten(1))[:, None])
            edges.append([column[ends[0] != NO_NODE] for column in ends])
            biases.append(np.repeat(_array(bias), len(windows)))
            return new

        first = n_inputs + n_outputs
        for convolution, norm in self.convolutions:
            fused = nn.utils.fuse_conv_bn_eval(convolution, norm)
            assert fused.bias is not None
            padding, stride = int(convolution.padding[0]), convolution.stride[0]
            padded = np.pad(nodes, ((0,), (padding,), (padding,)), constant_values=NO_NODE)
            windows = sliding_window_view(padded, convolution.kernel_size, (1, 2))[:, ::stride, ::stride]
            height, width = windows.shape[1:3]
            windows = windows.transpose(1, 2, 0, 3, 4).reshape(height * width, -1)
            nodes = add(windows, fused.weight, fused.bias, first).reshape(-1, height, width)
            first += nodes.size
        for dense, start in zip(self.dense, (first, n_inputs), strict=True):
            nodes = add(nodes.reshape(1, -1), dense.weight, dense.bias, start)

        source, target, weights = map(np.concatenate, zip(*edges, strict=True))
        all_biases = np.concatenate([biases.pop(), *biases])
        codes = np.where(np.arange(len(all_biases)) < n_outputs, IDENTITY, code_of("relu")).astype(np.uint8)
        return Graph(n_inputs, n_outputs, source, target, weights, all_biases, codes).pruned()


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()

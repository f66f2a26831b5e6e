"""A CNN that trains with shared weights, and is then unrolled into a `Graph` in which each edge has its own
weight.
"""

import math

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

from neuroevo.evolve.conv.architecture import Architecture
from neuroevo.nets.activation_codes import IDENTITY, code_of
from neuroevo.nets.graph import Graph

NO_NODE = -1


class ConvNet(nn.Module):
    """Maps `[N, inputs]` to `[1, N, outputs]`, like a population of one net. It reads only the `usable`
    inputs.
    """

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
        self.shape = shape
        channels, height, width = shape
        self.register_buffer("mask", torch.as_tensor(np.isin(np.arange(math.prod(shape)), usable)).float())
        self.convolutions: list[tuple[nn.Conv2d, nn.BatchNorm2d]] = []
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(rng.integers(2**62)))
            for layer in layout.convolutions:
                convolution = nn.Conv2d(channels, *layer, bias=False)
                self.convolutions.append((convolution, nn.BatchNorm2d(layer.filters)))
                channels = layer.filters
                height = layer.side(height)
                width = layer.side(width)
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
        """Return a graph that computes what this net does in eval mode, with a node for each filter and
        position.
        """
        n_inputs = len(self.mask)
        n_outputs = self.dense[-1].out_features
        nodes = np.where(_array(self.mask), np.arange(n_inputs), NO_NODE).reshape(self.shape)
        edges = []
        biases = []

        def add(windows: np.ndarray, weight: Tensor, bias: Tensor, first: int) -> np.ndarray:
            """Add a node for each filter and window, numbered from `first`, and return those numbers.

            `windows` is `[positions, sources]`, and the result is `[filters, positions]`.
            """
            new = first + np.arange(len(weight) * len(windows)).reshape(len(weight), len(windows))
            ends = np.broadcast_arrays(windows, new[:, :, None], _array(weight.flatten(1))[:, None])
            edges.append([column[ends[0] != NO_NODE] for column in ends])
            biases.append(np.repeat(_array(bias), len(windows)))
            return new

        first = n_inputs + n_outputs
        for convolution, norm in self.convolutions:
            fused = nn.utils.fuse_conv_bn_eval(convolution, norm)
            assert fused.bias is not None
            padding = int(convolution.padding[0])
            stride = convolution.stride[0]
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

"""Rounding weights to int8 in such a way that their errors cancel on typical inputs, as in GPTQ.

The weights of one output are rounded one after another. Each error is passed on to the weights whose inputs
are correlated with its own, such as those of neighbouring pixels.

Neighbouring weights are kept small enough that their products cannot saturate on any processor. That costs
less than the whole bit which 7-bit weights give up, because two neighbours are seldom both large.
"""

import math

import numpy as np
import torch
from torch import Tensor

from neuroevo.runtimes.onnx.saturation import MAX_PAIR, in_product_order

MAX_LEVEL = 127
MAX_BLOCK = 600  # errors are only passed on within blocks of so many inputs, to limit time and memory
LAZY_COLUMNS = 32  # the errors of so many inputs are passed on to the later ones in one matrix product
BUFFERED_WINDOWS = 512
MIN_DAMPING = 0.0003  # added to each input's variance, as a share of it
SAMPLING_DAMPING = 0.02  # and this much more, times the inputs of a block for each window that was seen


class Covariance:
    """The covariance of the inputs that one output of a layer reads: a window of all its channels.

    Args:
        groups: the groups of a convolution, each of which reads its own channels.
    """

    def __init__(self, groups: int = 1) -> None:
        self.groups = groups
        self._buffer: list[np.ndarray] = []
        self._count = 0
        self._products = torch.zeros(())

    def add(self, windows: np.ndarray) -> None:
        """Add `[windows, inputs]` values, in the order of a weight's axes after its first."""
        self._buffer.append(windows)
        if sum(map(len, self._buffer)) >= BUFFERED_WINDOWS:
            self._flush()

    def _flush(self) -> None:
        if self._buffer:
            windows = torch.from_numpy(np.concatenate(self._buffer))
            blocks = _in_blocks(windows.view(len(windows), self.groups, -1).transpose(0, 1))
            self._products = self._products + blocks.mT @ blocks
            self._count += len(windows)
            self._buffer = []

    def damped(self, factors: np.ndarray) -> Tensor:
        """Return the `[blocks, size, size]` covariance of the inputs divided by the `[inputs]` factors."""
        self._flush()
        covariance = self._products / self._count
        inverse = _in_blocks(torch.tensor(1 / factors, dtype=torch.float32).view(self.groups, 1, -1))
        covariance *= inverse.mT * inverse
        variances = covariance.diagonal(dim1=1, dim2=2)
        damping = MIN_DAMPING + SAMPLING_DAMPING * covariance.shape[1] / self._count
        variances += damping * (variances.abs() + variances.abs().mean(1, keepdim=True)) + 1e-20
        return covariance


def rounded_table(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `[rows, columns]` values as their nearest int8 levels, and the `[rows]` scales of those."""
    scales = _positive(np.abs(table).max(1) / MAX_LEVEL)
    return (table / scales[:, None]).round().astype(np.int8), scales


def rounded_weights(
    weights: np.ndarray, covariance: Covariance, factors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `[outputs, inputs, ...]` weights as int8 levels, and the `[outputs]` scales of those levels.

    Args:
        weights: those of a dense layer or a convolution.
        covariance: that of the layer's inputs.
        factors: for each channel of the input, a number by which it is divided before these weights read it.
    """
    groups = covariance.groups
    ordered = in_product_order(weights, groups)
    largest_pairs = np.abs(ordered[..., 1:] + ordered[..., :-1]).max((1, 2), initial=0)
    scales = _positive(np.maximum(np.abs(ordered).max((1, 2)) / MAX_LEVEL, largest_pairs / MAX_PAIR))
    exact = (ordered / scales[:, None, None]).astype(np.float32)

    def in_blocks(values: np.ndarray) -> Tensor:
        channels_first = values.reshape(len(weights), -1, weights.shape[1]).transpose(0, 2, 1)
        return _in_blocks(torch.from_numpy(channels_first.reshape(groups, len(weights) // groups, -1)))

    damped = covariance.damped(factors.repeat(math.prod(weights.shape[2:])))
    blocks = _compensated(in_blocks(exact), in_blocks(-_highest(-exact)), in_blocks(_highest(exact)), damped)
    by_output = blocks.view(groups, -1, *blocks.shape[1:]).transpose(1, 2).reshape(len(weights), -1)
    return by_output[:, : weights[0].size].numpy().astype(np.int8).reshape(weights.shape), scales


def _positive(scales: np.ndarray) -> np.ndarray:
    return np.maximum(scales, max(1e-6 * scales.max(), 1e-20)).astype(np.float32)


def _highest(exact: np.ndarray) -> np.ndarray:
    """Return the highest level that each weight may get. Two neighbours share the room that they leave."""
    half_steps = np.diff(exact.clip(min=0)) / 2
    highest = np.full_like(exact, MAX_LEVEL)
    highest[..., 1:] = np.minimum(highest[..., 1:], MAX_PAIR / 2 + half_steps)
    highest[..., :-1] = np.minimum(highest[..., :-1], MAX_PAIR / 2 - half_steps)
    return np.floor(highest)


def _in_blocks(values: Tensor) -> Tensor:
    """Cut `[groups, N, inputs]` into `[groups * blocks, N, size]`. The last block is filled with zeros."""
    n_blocks = math.ceil(values.shape[2] / MAX_BLOCK)
    padded = torch.nn.functional.pad(values, (0, -values.shape[2] % n_blocks))
    return padded.unflatten(2, (n_blocks, -1)).transpose(1, 2).flatten(0, 1).contiguous()


def _compensated(exact: Tensor, lowest: Tensor, highest: Tensor, covariance: Tensor) -> Tensor:
    """Return the levels for `[blocks, outputs, size]` weights within their bounds, given each covariance."""
    order = covariance.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
    block = torch.arange(len(order))[:, None]
    backwards = order.flip(1)
    factor, failed = torch.linalg.cholesky_ex(
        covariance[block[..., None], backwards[:, :, None], backwards[:, None]]
    )
    factor[(failed > 0) | ~factor.isfinite().all((1, 2))] = torch.eye(order.shape[1])
    # Row i of this strictly lower triangle says how much of each earlier error weight i should make up for.
    shares = (factor / factor.diagonal(dim1=1, dim2=2)[:, None]).flip(1, 2).mT.tril(-1).contiguous()
    weights, lowest, highest = (values.mT[block, order] for values in (exact, lowest, highest))
    errors = torch.zeros_like(weights)  # [blocks, size, outputs]
    for start in range(0, order.shape[1], LAZY_COLUMNS):
        span = slice(start, start + LAZY_COLUMNS)
        wanted = weights[:, span] + shares[:, span, :start] @ errors[:, :start]
        for row, target in enumerate(wanted.unbind(1), start):
            target = target + (shares[:, row : row + 1, start:row] @ errors[:, start:row])[:, 0]
            errors[:, row] = weights[:, row] - target.round().clamp(lowest[:, row], highest[:, row])
    return (weights - errors).round()[block, order.argsort(1)].mT.contiguous()

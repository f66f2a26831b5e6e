"""Rounding weights to int8 in such a way that their errors cancel on typical inputs, as in GPTQ.

The weights of one output are rounded one after another. Each error is passed on to the weights whose inputs
are correlated with its own, such as those of neighbouring pixels.
"""

import math

import numpy as np
import torch
from torch import Tensor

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


def rounded_weights(
    weights: np.ndarray, covariance: Covariance | None = None, factors: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return `[outputs, inputs, ...]` weights as int8 levels, and the `[outputs]` scales of those levels.

    Args:
        weights: those of a dense layer or a convolution.
        covariance: that of the layer's inputs. Without it, each weight goes to the nearest level.
        factors: for each channel of the input, a number by which it is divided before these weights read it.
    """
    flat = weights.reshape(len(weights), -1)
    scales = np.abs(flat).max(1) / np.float32(127)
    scales = np.maximum(scales, max(1e-6 * scales.max(), 1e-20)).astype(np.float32)
    levels = (flat / scales[:, None]).astype(np.float32)
    if covariance:
        groups = covariance.groups
        factors = np.ones(groups * weights.shape[1]) if factors is None else factors
        blocks = _in_blocks(torch.from_numpy(levels).view(groups, -1, flat.shape[1]))
        blocks = _compensated(blocks, covariance.damped(factors.repeat(math.prod(weights.shape[2:]))))
        by_output = blocks.view(groups, -1, *blocks.shape[1:]).transpose(1, 2).reshape(len(flat), -1)
        levels = by_output[:, : flat.shape[1]].numpy()
    return levels.round().clip(-127, 127).astype(np.int8).reshape(weights.shape), scales


def _in_blocks(values: Tensor) -> Tensor:
    """Cut `[groups, N, inputs]` into `[groups * blocks, N, size]`. The last block is filled with zeros."""
    n_blocks = math.ceil(values.shape[2] / MAX_BLOCK)
    padded = torch.nn.functional.pad(values, (0, -values.shape[2] % n_blocks))
    return padded.unflatten(2, (n_blocks, -1)).transpose(1, 2).flatten(0, 1).contiguous()


def _compensated(exact: Tensor, covariance: Tensor) -> Tensor:
    """Return the levels for `[blocks, outputs, size]` weights, given the covariance of each block."""
    order = covariance.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
    block = torch.arange(len(order))[:, None]
    backwards = order.flip(1)
    factor, failed = torch.linalg.cholesky_ex(
        covariance[block[..., None], backwards[:, :, None], backwards[:, None]]
    )
    factor[(failed > 0) | ~factor.isfinite().all((1, 2))] = torch.eye(order.shape[1])
    # Row i of this strictly lower triangle says how much of each earlier error weight i should make up for.
    shares = (factor / factor.diagonal(dim1=1, dim2=2)[:, None]).flip(1, 2).mT.tril(-1).contiguous()
    weights = exact.mT[block, order]  # [blocks, size, outputs]
    errors = torch.zeros_like(weights)
    for start in range(0, order.shape[1], LAZY_COLUMNS):
        span = slice(start, start + LAZY_COLUMNS)
        wanted = weights[:, span] + shares[:, span, :start] @ errors[:, :start]
        for row, target in enumerate(wanted.unbind(1), start):
            target = target + (shares[:, row : row + 1, start:row] @ errors[:, start:row])[:, 0]
            errors[:, row] = weights[:, row] - target.round().clamp(-127, 127)
    return (weights - errors)[block, order.argsort(1)].mT.contiguous()

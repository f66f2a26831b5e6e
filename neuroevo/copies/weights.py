"""A layer's weights in 8 bits."""

from typing import Any

import numpy as np

FULL_WIDTH = 64  # the outputs that onnxruntime's 8-bit convolution computes at once
MAX_WASTE = 2.0  # how many times the MACs a wider layer may have


def rounded_weights(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`[outputs, ...]` as int8, and each output's scale.

    Neighbouring pixels are alike, so each tap of a kernel takes up the rounding error of the one before.
    """
    flat = weights.reshape(*weights.shape[:2], -1)
    scales = np.abs(flat).max((1, 2)) / np.float32(127)
    scales = np.maximum(scales, max(1e-6 * scales.max(), 1e-20)).astype(np.float32)
    exact = flat / scales[:, None, None]
    levels = exact.round()
    if flat.shape[2] > 1:
        error = exact - levels
        total = error.sum(2, keepdims=True).round()
        rank = (-np.sign(total) * error).argsort(2, kind="stable").argsort(2, kind="stable")
        levels += np.sign(total) * (rank < np.abs(total))
    return levels.clip(-127, 127).astype(np.int8).reshape(weights.shape), scales


def widened(
    weights: np.ndarray, options: dict[str, Any], width: int
) -> tuple[np.ndarray, dict[str, Any], int]:
    """A narrow convolution as one that makes several neighbouring pixels at once, and how many.

    Its outputs are the first pixel's channels, then the next one's. `width` is that of the original's output.
    """
    outputs, inputs, *kernel = weights.shape
    strides = options.get("strides", [1] * len(kernel))
    plain = options.get("group", 1) == 1 and set(options.get("dilations", [1])) == {1}
    limit = FULL_WIDTH * 2 if inputs < 4 else FULL_WIDTH // 2
    fitting = [
        times
        for times in (2, 4, 8)
        if times * outputs <= limit
        and not width % times
        and (times - 1) * strides[-1] <= (MAX_WASTE - 1) * kernel[-1]
    ]
    if not fitting or not plain or options.get("auto_pad", b"NOTSET") != b"NOTSET":
        return weights, options, 1
    times, stride, untouched = fitting[-1], strides[-1], [(0, 0)] * (weights.ndim - 1)
    wide = np.concatenate(
        [np.pad(weights, [*untouched, (n * stride, (times - 1 - n) * stride)]) for n in range(times)]
    )
    return wide, options | {"kernel_shape": wide.shape[2:], "strides": [*strides[:-1], times * stride]}, times

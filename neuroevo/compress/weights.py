"""A layer's weights in 8 bits."""

import numpy as np


def rounded_weights(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`[outputs, ...]` as int8, and each output's scale.

    Neighbouring pixels are alike, so a kernel's taps are rounded such that their errors nearly cancel.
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

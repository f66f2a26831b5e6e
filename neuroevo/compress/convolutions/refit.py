"""Fitting one layer to given outputs in closed form, which takes far less time than training."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from neuroevo.compress.convolutions.network import Layer, by_channel, moments, rescale

MAX_FEATURES = 1200  # the most weights of one output that least squares refits; its time grows with the cube
SAMPLES_PER_FEATURE = (2, 12)  # the fewest that it needs, and the most that it uses
MIN_SAMPLES = 2048  # it uses so many in any case, if there are enough
RIDGE = 0.3  # the inherited weights count as this many samples for each feature
MIN_MOMENT_SAMPLES = 64  # the mean and the spread of fewer are too noisy to help
MAX_GAIN = 4.0  # an output that has almost died must not be blown up
TINY = 1e-12


@torch.no_grad()
def refit(layer: Layer, x: Tensor, target: Tensor, rng: np.random.Generator) -> None:
    """Change the layer so that `layer(x)` comes close to `target`.

    Each output first gets the target's mean and spread, as refitted batch norm would give it. If the target
    has the same pixels, and the layer is small enough for its samples, ridge regression then corrects all the
    weights.
    """
    outputs = by_channel(layer(x))
    wanted = by_channel(target)
    if len(outputs) < MIN_MOMENT_SAMPLES:
        return
    variance, mean = moments(outputs)
    wanted_variance, wanted_mean = moments(wanted)
    gain = torch.where(variance > TINY, wanted_variance / variance, 1).sqrt().clamp(max=MAX_GAIN)
    shift = wanted_mean - gain * mean
    rescale(layer, gain, shift)

    n_features = layer.weight[0].numel()
    fewest, most = (n_features * factor for factor in SAMPLES_PER_FEATURE)
    is_plain = getattr(layer, "groups", 1) == 1
    if not (is_plain and n_features <= MAX_FEATURES and len(wanted) == len(outputs) >= fewest):
        return
    count = min(max(most, MIN_SAMPLES), len(outputs))
    chosen = torch.from_numpy(rng.choice(len(outputs), count, replace=False)).to(x.device)
    features = _windows(layer, x, chosen)
    errors = wanted[chosen] - (gain * outputs[chosen] + shift)
    centre = features.mean(0)
    features = features - centre
    covariance = features.T @ features
    covariance.diagonal().add_(RIDGE * covariance.trace() / count + TINY)
    factor, failed = torch.linalg.cholesky_ex(covariance)
    if not failed:
        change = torch.cholesky_solve(features.T @ errors, factor).T
        layer.weight += change.reshape(layer.weight.shape)
        assert layer.bias is not None
        layer.bias += errors.mean(0) - change @ centre


def _windows(layer: Layer, x: Tensor, chosen: Tensor) -> Tensor:
    """Return the `[len(chosen), features]` inputs of these outputs, numbered as `by_channel` orders them."""
    if isinstance(layer, nn.Linear):
        return x[chosen]
    windows = F.pad(x, layer._reversed_padding_repeated_twice)
    geometry = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(geometry, 2):
        windows = windows.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    windows = windows.movedim(1, x.ndim - 1)  # [N, positions..., channels, kernel...]
    return windows[torch.unravel_index(chosen, windows.shape[: x.ndim - 1])].flatten(1)

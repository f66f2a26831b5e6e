"""Running an image model at a lower resolution."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from neuroevo.compress.job import CompressionJob
from neuroevo.compress.plan import Transform
from neuroevo.core.failures import tolerating_errors

MIN_SIDE = 12  # pixels, after downsampling
LARGE_SIDE = 192  # from this size on, a side shrinks to a third and not to a half


class Downsampled(nn.Module):
    """Wraps a model so that it gets smaller images."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        side = min(x.shape[2:])
        if side < 2 * MIN_SIDE or x.ndim != 4:
            raise ValueError("The input is not an image, or is too small to downsample.")
        return self.model(F.avg_pool2d(x, 3 if side >= LARGE_SIDE else 2))


class _Replacement(NamedTuple):
    parent: nn.Module
    name: str
    module: nn.Module


@dataclass(frozen=True)
class LowerResolution(Transform):
    """Halves the resolution, if that saves at least half of the MACs. Otherwise it changes nothing.

    The fine detail of an image decides many close answers. So if the first convolution (the stem) is cheap,
    it keeps the full image, and its output is pooled. Otherwise the input of a user's model is pooled.

    Attributes:
        max_stem_share: the share of the model's MACs up to which the stem counts as cheap.
    """

    max_stem_share: float = 0.03

    @torch.no_grad()
    def apply(self, model: Any, job: CompressionJob, rng: np.random.Generator) -> nn.Module:
        options = []
        with tolerating_errors():  # the model may have no such stem
            options.append(self._pool_after_stem(model, job))
        if hasattr(model, "model"):  # a user's model, inside its wrapper and behind its input transform
            options.append(_Replacement(model, "model", Downsampled(model.model)))
        for parent, name, replacement in options:
            original = parent._modules[name]
            parent._modules[name] = replacement
            if job.count_macs(model) <= job.macs / 2:
                break
            parent._modules[name] = original  # the model fails, or resizes its input itself
        return model

    def _pool_after_stem(self, model: nn.Module, job: CompressionJob) -> _Replacement:
        """Put a max pool after the first convolution, or after its batch normalisation if it has one."""
        calls: list[tuple[Any, Tensor]] = []
        hooks = [
            layer.register_forward_hook(lambda called, _, output: calls.append((called, output)))
            for layer in model.modules()
            if isinstance(layer, nn.Conv2d | _BatchNorm)
        ]
        model(job.sample)
        for hook in hooks:
            hook.remove()
        (stem, features), (second, _) = calls[:2]
        stem_macs = features[0].numel() * stem.weight[0].numel()
        if stem_macs > self.max_stem_share * job.macs or min(features.shape[2:]) < 2 * MIN_SIDE:
            raise ValueError("The stem is too expensive, or its feature map is too small to downsample.")
        last = second if isinstance(second, _BatchNorm) else stem
        children = ((parent, *child) for parent in model.modules() for child in parent.named_children())
        parent, name = next((parent, name) for parent, name, child in children if child is last)
        return _Replacement(parent, name, nn.Sequential(last, nn.MaxPool2d(2)))
